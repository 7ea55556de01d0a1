"""From a RadFormer checkpoint to a bundle, and from a bundle back to PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from radedge.bundle import Bundle
from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.radformer.pipeline import PIPELINE
from radedge.pipelines.radformer.settings import SIDE, Settings, tensors
from radedge_build.checkpoint import (
    Checkpoint,
    Notes,
    as_channels,
    as_size,
    as_text,
    filled,
    read_checkpoint,
    white_of,
)
from radedge_build.graph import Graph, unfolded
from radedge_build.radformer.export import write_fusion, write_global, write_local
from radedge_build.radformer.model import RELEASE_HEADS, Architecture, RadFormer
from radedge_build.writer import BundleWriter, arrays, staged, weights_of
from radedge_calibration.reference import carry_reference

PROBES = 2
_CANDIDATES = 64


def build_radformer(
    checkpoint: Path,
    output: Path,
    *,
    licence: str = "not stated",
    notice: str = "",
    half: bool = False,
    force: bool = False,
    **trained_with: Any,
) -> Bundle:
    """What ``radedge build radformer`` does. ``trained_with`` is as for ``load_radformer``."""
    model, settings = load_radformer(checkpoint, **trained_with)
    with staged(output, replace=force) as folder:
        pictures = probe_pictures(settings)
        whole, part = model.global_stage(pictures), model.local_stage(pictures)
        tokens = probe_tokens(model, whole["global_pooled"], part["local_pooled"])
        writer = BundleWriter(folder, PIPELINE, half=half)
        for name, inputs, outputs in [
            ("global", {"image": pictures}, whole),
            ("local", {"crop": pictures}, part),
            ("fusion", tokens, model.fusion_stage(**tokens)),
        ]:
            writer.add(name, export(model, name), arrays(inputs), arrays(outputs), checkpoint)
        writer.finish(output.resolve().name, asdict(settings), weights_of(checkpoint, licence), notice)
        carry_reference(folder, checkpoint)
    return Bundle.open(output)


def export(model: RadFormer, name: str) -> onnx.ModelProto:
    """The ``global``, ``local`` or ``fusion`` graph in FP32."""
    size = model.architecture
    inputs, outputs = tensors(size.resnet.width, size.classes, size.layers, size.heads)[name]
    graph = Graph(name, model, inputs)
    if name == "global":
        return graph.finish(write_global(graph, model.resnet), outputs)
    if name == "local":
        return graph.finish(write_local(graph, model.local_branch), outputs)
    return graph.finish(write_fusion(graph, model), outputs)


def load_radformer(
    path: Path,
    *,
    weights: str | None = None,
    crop: str | None = None,
    binarisation: str | None = None,
    classes: Sequence[str] | None = None,
    positive: str | None = None,
    anatomy: str | None = None,
    heads: int | None = None,
    notes: Notes | None = None,
) -> tuple[RadFormer, Settings]:
    """Options fill in what the checkpoint does not record. They cannot contradict what it does."""
    model, checkpoint = read_radformer(path, weights, heads, notes)
    names, positive = checkpoint.classes(model.architecture.classes, classes, positive, Settings.classes)
    try:
        return model, Settings(
            names,
            checkpoint.settle("crop", crop, Settings.crop, as_text),
            checkpoint.settle("binarisation", binarisation, Settings.binarisation),
            **normalisation_of(checkpoint),
            positive=positive,
            anatomy=checkpoint.settle("anatomy", anatomy, None),
        )
    except ValueError as error:
        raise UsageError(f"{path}: {error}. See `radedge build radformer --help`.") from None


def read_radformer(
    path: Path, weights: str | None, heads: int | None, notes: Notes | None = None
) -> tuple[RadFormer, Checkpoint]:
    checkpoint = read_checkpoint(path, "global_branch.net.conv1.weight", weights=weights, notes=notes)
    try:
        model = from_tensors(checkpoint.tensors, checkpoint.settle("heads", heads, RELEASE_HEADS, int))
    except ValueError as error:
        raise CheckpointError(
            f"{path}: not a usable RadFormer checkpoint: {error}. "
            "Give the whole trained model, with its global, local and fusion branches."
        ) from None
    size = model.architecture
    checkpoint.require("size", SIDE, as_size)
    checkpoint.require_plain_resnet()
    checkpoint.notes.read.append(
        f"{path.name}: a ResNet of {size.resnet}; a BagNet of {size.bagnet}; {size.layers} fusion layers"
    )
    checkpoint.notes.assumed.append(f"{path.name}: the authors' strides, activations and order of layers")
    return model, checkpoint


def normalisation_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The ``mean`` and ``std`` of its settings."""
    white = checkpoint.recorded("mean", white_of)
    return {
        "mean": checkpoint.settle("mean", None, Settings.mean, as_channels),
        "std": checkpoint.settle("std", None, Settings.std, partial(as_channels, white=white)),
    }


def from_tensors(tensors: Mapping[str, Tensor], heads: int) -> RadFormer:
    return filled(lambda shapes: RadFormer(Architecture.from_shapes(shapes, heads)), tensors, "RadFormer")


def restore_radformer(bundle: Bundle) -> RadFormer:
    state: dict[str, Tensor] = {}
    for graph in bundle.graphs("fp32").values():
        state |= unfolded(onnx.load(graph.path, load_external_data=False))
    for key in [key for key in state if key.endswith("W_q.weight")]:
        for name, part in zip(("W_q", "W_k", "W_v"), state[key].chunk(3), strict=True):
            state[key.replace("W_q", name)] = part
    stem = state["local_branch.conv2.weight"]
    state["local_branch.conv1.weight"] = torch.eye(len(stem), 3)[:, :, None, None]
    state["local_branch.conv2.weight"] = functional.pad(stem, (0, 0, 0, 0, 0, len(stem) - 3))
    return from_tensors(state, heads=bundle.manifest.graphs["fusion"].outputs["attention"][1])


def probe_pictures(settings: Settings) -> Tensor:
    """Speckle over smooth blobs, like a B-mode image, tinted so that swapped channels show."""
    random = np.random.default_rng(0)
    pictures = []
    for _ in range(PROBES):
        blobs = cv2.resize(random.uniform(10, 170, (6, 6)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
        tint = random.uniform(0.8, 1.2, (3, 1, 1))
        pixels = np.clip(blobs * random.rayleigh(0.8, (SIDE, SIDE)) * tint, 0, 255).astype(np.uint8)
        pictures.append(np.take_along_axis(settings.levels, pixels.reshape(3, -1), axis=1))
    return torch.from_numpy(np.stack(pictures).reshape(PROBES, 3, SIDE, SIDE))


def probe_tokens(model: RadFormer, global_pooled: Tensor, local_pooled: Tensor) -> dict[str, Tensor]:
    """Variations of the branches' outputs, chosen far from every kink of the fusion.

    At a kink (a ReLU at zero, a tied maximum) the gradient jumps, and a right engine would fail.
    """
    generator = torch.Generator().manual_seed(0)
    tokens = torch.stack([global_pooled, local_pooled]).repeat(1, _CANDIDATES // PROBES, 1)
    tokens = tokens * (0.5 + torch.rand(tokens.shape, generator=generator))
    fusion = model.fusion_branch
    margins: list[Tensor] = []

    def note(module: nn.Module, inputs: object, output: Tensor, *, across_tokens: bool) -> None:
        distance = (output[:, 0] - output[:, 1] if across_tokens else output).abs().flatten(1)
        # An exact tie, as from a dead unit, is the same on every engine.
        margins.append(distance.masked_fill(distance == 0, torch.inf).amin(dim=1) / output.std())

    watched = [(layer.cnn.k1convL1, False) for layer in fusion.layers]
    hooks = [
        module.register_forward_hook(partial(note, across_tokens=across))
        for module, across in [*watched, (fusion.layers[-1].layernorm2, True)]
    ]
    logits, _ = fusion(*tokens)
    for hook in hooks:
        hook.remove()
    # The predicted class decides whose gradient is taken, so it must hold in FP16 too.
    top = logits.topk(2).values
    margins.append((top[:, 0] - top[:, 1]) / logits.abs().max() * 1e-3)
    best = torch.stack(margins).nan_to_num().amin(dim=0).topk(PROBES).indices
    return {"global_pooled": tokens[0, best], "local_pooled": tokens[1, best]}
