"""From a RadFormer to a bundle."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx

from radedge.bundle import Bundle
from radedge.pipelines.radformer.settings import PIPELINE, tensors
from radedge_build.graph import Graph
from radedge_build.radformer.export_branches import write_global, write_local
from radedge_build.radformer.export_fusion import write_fusion
from radedge_build.radformer.load import load_radformer
from radedge_build.radformer.model import RadFormer
from radedge_build.radformer.probes import probe_pictures, probe_tokens
from radedge_build.writer import BundleWriter, arrays, staged, weights_of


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
        writer = BundleWriter(folder, half=half)
        for name, inputs, outputs in [
            ("global", {"image": pictures}, whole),
            ("local", {"crop": pictures}, part),
            ("fusion", tokens, model.fusion_stage(**tokens)),
        ]:
            writer.add(name, export(model, name), arrays(inputs), arrays(outputs), checkpoint)
        writer.finish(
            output.resolve().name, PIPELINE, asdict(settings), weights_of(checkpoint, licence), notice
        )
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
