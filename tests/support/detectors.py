"""Detectors and classifiers with made-up weights that really give boxes. Run as a program for full size."""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

from radedge.dbt import contrast
from radedge_build.dbt.offline import import_ultralytics


def breast(seed=0, shape=(307, 250), side="L"):
    """Ten bits of texture in a half-ellipse at one side, with a few bright lumps."""
    random = np.random.default_rng(seed)
    y, x = np.indices(shape) / np.array(shape)[:, None, None]
    tissue = 300 + cv2.resize(random.normal(0, 60, (24, 24)), shape[::-1]) + random.normal(0, 15, shape)
    for row, column in random.uniform((0.3, 0.1), (0.7, 0.5), (3, 2)):
        tissue += 400 * np.exp(-((y - row) ** 2 + (x - column) ** 2) / 0.002)
    values = (np.clip(tissue, 1, 1023) * ((x / 0.8) ** 2 + ((y - 0.5) / 0.48) ** 2 < 1)).astype(np.uint16)
    return np.ascontiguousarray(values if side == "L" else values[:, ::-1])


def as_detected(values):
    """A slice as the detectors are shown it."""
    return np.dstack([contrast.equalise(contrast.stretch(values))] * 3)


def make_yolo(name, path, slices, size, *, width=None, share=0.01, seed=0):
    """Saved as Ultralytics saves. About ``share`` of the cells of ``slices`` pass a confidence of 0.1."""
    library = import_ultralytics()
    layout = library.nn.tasks.yaml_model_load(f"{name}.yaml")
    if width:
        layout["scales"][layout["scale"]][1] = width
    torch.manual_seed(seed)
    model = library.nn.tasks.DetectionModel(layout, nc=1, verbose=False).requires_grad_(False)
    shown = [cv2.resize(as_detected(values), (size // 64 * 64,) * 2) for values in slices]
    images = torch.from_numpy(np.stack(shown)).permute(0, 3, 1, 2) / 255
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            # A small gain keeps a deep random network from magnifying every rounding.
            module.weight.uniform_(0.2, 0.4)
            module.bias.normal_(0, 0.2)
            module.momentum = 1.0
    model.train()(images)
    head = model.eval().model[-1]
    for branch in head.cv2:
        branch[-1].weight *= 8
        branch[-1].bias.copy_((-0.5 * torch.arange(16)).repeat(4))
    for branch in head.cv3:
        branch[-1].bias.zero_()
    logits = model(images)[0][:, 4].logit()
    gain = 1 / logits.std()
    for branch in head.cv3:
        branch[-1].weight *= gain
        branch[-1].bias.fill_(np.log(0.1 / 0.9) - gain * logits.quantile(1 - share))
    licence = "AGPL-3.0 (https://ultralytics.com/license)"
    torch.save({"model": model.half(), "train_args": {"imgsz": size}, "license": licence}, path)
    return path


def small_protopnet(seed=0, prototypes=6, classes=2, norms=True, activation="log"):
    from radedge_build.backbones import Backbone, ResNet, Stage
    from radedge_build.dbt.protopnet import ProtoPNet

    torch.manual_seed(seed)
    resnet = ResNet(Backbone(8, tuple(Stage(1, n, n) for n in (8, 8, 16, 16)), bottleneck=False), 0)
    shapes = {f"features.{key}": value.shape for key, value in resnet.state_dict().items()}
    for number in (0, 4) if norms else (0, 2):
        shapes[f"add_on_layers.{number}.weight"] = (12, 0, 1, 1)
        shapes |= {f"add_on_layers.{number + 1}.running_mean": (12,)} if norms else {}
    shapes |= {"prototype_vectors": (prototypes,), "last_layer.weight": (classes,)}
    model = ProtoPNet(shapes, activation).requires_grad_(False)
    owners = torch.arange(prototypes) * classes // prototypes
    model.last_layer.weight.copy_(torch.where(owners == torch.arange(classes)[:, None], 1, -0.5))
    model.prototype_vectors.uniform_(0.3, 0.7)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    crops = np.stack([contrast.stretch(breast(seed, (224, 224))) for seed in range(4)])
    model(torch.from_numpy(crops / np.float32(127.5) - 1)[:, None].expand(-1, 3, -1, -1))
    return model.eval()


if __name__ == "__main__":
    folder, *images = map(Path, sys.argv[1:])
    samples = [cv2.imread(str(image), cv2.IMREAD_GRAYSCALE) for image in images] or [breast(0, (2457, 1996))]
    for name in ("yolov5s", "yolov8s"):
        make_yolo(name, folder / f"{name}.pt", samples, 1280, share=0.0002)
