"""DBT's networks in PyTorch at its best, as engines among radedge's decoders and host steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from radedge.bundle import GraphFile
from radedge.dbt.settings import CLASSIFIER
from radedge.engines import Custom, Engine
from radedge_bench.networks import TYPES, Array, Function, Tuned, channels_last, convert, fold_norms
from radedge_build.dbt.offline import import_ultralytics
from radedge_build.dbt.restore import restore_protopnet, restore_yolo


def tuned_dbt(device: str, precision: str, *, compiled: bool) -> Custom:
    return Custom("PyTorch", partial(_engine, device, TYPES[precision], compiled), proved=False)


def _engine(
    device: str, dtype: torch.dtype, compiled: bool, graph: GraphFile, buffers: Mapping[str, Array]
) -> Engine:
    (image,) = (buffers[name] for name in graph.signature.inputs)
    if graph.name == CLASSIFIER:
        function = _classifier(graph, device, dtype)
    else:
        function = _detector(graph, device, dtype, image.shape)
    network = Tuned(function, device, compiled=compiled)

    def run() -> None:
        for name, value in zip(sorted(graph.signature.outputs), network(image), strict=True):
            buffers[name][...] = value

    if graph.name == CLASSIFIER:  # A warm-up with no findings would not reach it.
        run()
    return run


def _classifier(graph: GraphFile, device: str, dtype: torch.dtype) -> Function:
    model = restore_protopnet(graph).to(device)
    fold_norms(model.features, model.features.conv1)
    for part in (model.features, model.add_on_layers):
        convert(part, device, dtype)

    def classify(crops: Tensor) -> Sequence[Tensor]:
        patches = model.patches(channels_last(crops.expand(-1, 3, -1, -1), dtype)).float()
        maps = model.similarity((patches[:, None] - model.prototype_vectors).square().sum(dim=2))
        return model.last_layer(maps.amax(dim=(2, 3))), maps

    return classify


def _detector(graph: GraphFile, device: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Function:
    model = restore_yolo(graph)
    if model is None:
        raise ValueError("a detector that came as ONNX has no PyTorch model")
    model, channels = model.eval().fuse(verbose=False), model.yaml["channels"]
    convert(model, device, dtype)
    head = model.model[-1]
    # The anchors are made here, once, and stay in FP32: 16 bits would move boxes by pixels.
    strides = head.stride.tolist()
    grids = [torch.empty(1, 1, shape[2] // int(s), shape[3] // int(s), device=device) for s in strides]
    anchors, scales = (each.T for each in import_ultralytics().utils.tal.make_anchors(grids, strides))
    head._get_decode_boxes = lambda x: head.decode_bboxes(head.dfl(x["boxes"]), anchors[None]) * scales

    def detect(image: Tensor) -> Sequence[Tensor]:
        found = model(channels_last(image.expand(-1, channels, -1, -1), dtype))[0].float()
        return found[:, :4], found[:, 4:].amax(dim=1)

    return detect
