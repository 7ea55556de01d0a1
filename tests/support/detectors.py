"""Detectors and classifiers with made-up weights that really give boxes. Run as a program for full size."""

import sys
import warnings
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from radedge.core import contrast
from radedge.pipelines.dbt.settings import Settings
from radedge_build.dbt.yolo import import_ultralytics


def phantom(seed=0, shape=(307, 250), side="L"):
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


def make_yolo(name, path, slices, size, *, width=None, share=0.003, seed=0, classes=("lesion",)):
    """Saved as Ultralytics saves. At least ``share`` of the cells of each slice pass a confidence of 0.1."""
    # Given a file with a name like yolov5n.pt, Ultralytics would try to download its own.
    assert not path.name.startswith("yolo")
    library = import_ultralytics()
    layout = library.nn.tasks.yaml_model_load(f"{name}.yaml")
    if width:
        layout["scales"][layout["scale"]][1] = width
    torch.manual_seed(seed)
    model = library.nn.tasks.DetectionModel(layout, nc=len(classes), verbose=False).requires_grad_(False)
    model.names = dict(enumerate(classes))
    fitted = import_module("ultralytics.data.augment").LetterBox((size, -(-size * 1996 // 2457 // 32) * 32))
    images = torch.from_numpy(np.stack([fitted(image=as_detected(values)) for values in slices]))
    images = images.permute(0, 3, 1, 2) / 255
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            # A small gain keeps a deep random network from magnifying every rounding.
            module.weight.uniform_(0.2, 0.4)
            module.bias.normal_(0, 0.2)
            module.momentum = 1.0
    for module in (each for each in model.modules() if type(each).__name__ == "Attention"):
        module.qkv.bn.weight *= 4  # Or every cell would attend to all alike.
        if module.num_heads == 1:  # With one, their order could not be wrong.
            module.num_heads, module.head_dim, module.key_dim = 2, module.head_dim // 2, module.key_dim // 2
    model.train()(images)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # Or a quiet channel would explode on another image.
            module.running_var += module.running_var.mean() / 2
    head = model.eval().model[-1]
    for branch in head.cv2:
        branch[-1].weight *= 8 if head.reg_max > 1 else 2
        branch[-1].bias.copy_((-0.5 * torch.arange(16)).repeat(4) if head.reg_max > 1 else 1.5)
    # Fitted to brightness. A random head fires along the empty background, in ties that rounding decides.
    hooks = [branch[-1].register_forward_pre_hook(partial(_fit_to_brightness, images)) for branch in head.cv3]
    logits = model(images)[0][:, 4:].amax(1).logit()
    for hook in hooks:
        hook.remove()
    threshold = logits.quantile(1 - share, dim=1).min()
    gain = 3.5 / (logits.max() - threshold)  # The best is then 0.79, and none rounds to a tie at 1.
    for branch in head.cv3:
        branch[-1].weight *= gain
        branch[-1].bias.copy_(np.log(0.1 / 0.9) + gain * (branch[-1].bias - threshold))
    if hasattr(head, "one2one_cv2"):
        head.one2one_cv2, head.one2one_cv3 = deepcopy(head.cv2), deepcopy(head.cv3)
        for boxes, scores in zip(head.one2one_cv2, head.one2one_cv3, strict=True):
            boxes[-1].bias -= 0.3
            scores[-1].bias += 0.2
    licence = "AGPL-3.0 (https://ultralytics.com/license)"
    torch.save({"model": model.half(), "train_args": {"imgsz": size}, "license": licence}, path)
    return path


def _fit_to_brightness(images, conv, inputs):
    features = inputs[0].permute(0, 2, 3, 1).flatten(0, 2).double()
    target = nn.functional.adaptive_avg_pool2d(images[:, 0], inputs[0].shape[2:]).flatten().double()
    centred = features - features.mean(0)
    covariance = centred.T @ centred
    weight = torch.linalg.solve(
        covariance + torch.eye(len(covariance)) * covariance.trace() / 1000, centred.T @ target
    )
    weights = weight.repeat(len(conv.weight), 1)
    if len(weights) > 1:  # Each class is the likeliest somewhere.
        weights *= 1 + 0.1 * torch.randn(weights.shape)
    conv.weight.copy_(weights.view_as(conv.weight))
    conv.bias.copy_(target.mean() - weights @ features.mean(0))


class ClassicYolo(nn.Module):
    """An anchor-based head, written from YOLOv5's formulas, on three plain convolutions."""

    def __init__(self, focus=False, classes=1):
        super().__init__()
        torch.manual_seed(3)
        self.focus, self.row = focus, 5 + classes
        first = nn.Conv2d(12, 8, 4, 4) if focus else nn.Conv2d(3, 8, 8, 8)
        self.stages = nn.ModuleList([first, nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1)])
        self.heads = nn.ModuleList(nn.Conv2d(8, 3 * self.row, 1) for _ in range(3))
        for head in self.heads:
            head.weight.data *= 12
            head.bias.data[4 :: self.row] = -1.8

    def forward(self, x):
        if self.focus:
            x = torch.cat([x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)
        levels = []
        for stride, stage, head in zip((8, 16, 32), self.stages, self.heads, strict=True):
            x = nn.functional.silu(stage(x))
            batch, _, rows, columns = x.shape
            raw = head(x).view(batch, 3, self.row, rows, columns).permute(0, 1, 3, 4, 2).sigmoid()
            centre, size, confidences = raw.split((2, 2, self.row - 4), 4)
            down, across = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
            centre = (centre * 2 + (torch.stack([across, down], 2) - 0.5)) * stride
            size = (size * 2) ** 2 * (torch.tensor([[1, 2], [2, 1], [3, 3]]) * float(stride)).view(3, 1, 1, 2)
            levels.append(torch.cat([centre, size, confidences], 4).view(batch, -1, self.row))
        return torch.cat(levels, 1)


def export_onnx(model, path, shape=None, opset=12):
    """With no ``shape``, the graph takes any."""
    axes = None if shape else {"images": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        example = torch.zeros(1, 3, *(shape or (64, 96)))
        options = {"input_names": ["images"], "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
        torch.onnx.export(model.eval(), example, path, **options)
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
    crops = np.stack([contrast.stretch(phantom(seed, (224, 224))) for seed in range(4)])
    model(torch.from_numpy(crops / np.float32(127.5) - 1)[:, None].expand(-1, 3, -1, -1))
    return model.eval()


def assert_same_findings(found, expected):
    assert len(found.findings) == len(expected.findings) > 0
    scores = [finding.score for finding in found.findings]
    assert scores == sorted(scores, reverse=True)
    # By place, since two scores may tie to within rounding.
    placed = (sorted(each.findings, key=lambda f: (f.slice, f.box)) for each in (found, expected))
    for a, b in zip(*placed, strict=True):
        assert (a.slice, a.slice_range, a.label) == (b.slice, b.slice_range, b.label)
        assert (a.box, a.crop_area) == (b.box, b.crop_area)
        assert np.array_equal(a.crop, b.crop)
        assert [p.id for p in a.prototypes] == [p.id for p in b.prototypes]
        np.testing.assert_allclose(
            [p.crop_box for p in a.prototypes], [p.crop_box for p in b.prototypes], atol=1
        )
        np.testing.assert_allclose([a.score, *a.logits], [b.score, *b.logits], atol=1e-3)
        np.testing.assert_allclose(a.similarity_maps, b.similarity_maps, atol=1e-3)


def assert_rtx_builds(bundle, stage="detector0"):
    from radedge.engines.tensorrt import build_plan
    from radedge.pipelines.dbt.sequence import DetectionSequence
    from radedge.system import cache

    graphs = bundle.graphs("fp16")
    graph = {**graphs, **DetectionSequence(bundle, Settings.of(bundle), graphs, (9, 9)).graphs}[stage]
    assert build_plan(pytest.importorskip("tensorrt_rtx"), graph, 1, cache.Entry("rtx", "t"), target="SM86")


if __name__ == "__main__":
    folder, *images = map(Path, sys.argv[1:])
    samples = [cv2.imread(str(image), cv2.IMREAD_GRAYSCALE) for image in images] or [phantom(0, (2457, 1996))]
    for name in ("yolov5s", "yolov8s"):
        make_yolo(name, folder / f"{name[4:]}.pt", samples, 1280, share=0.0005)
