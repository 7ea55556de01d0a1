"""The CPU engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.engines.openvino.compiling import Request, core
from radedge.engines.openvino.sparse_boxes import SparseBoxes, find_branches


def openvino_engine(graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> Request | SparseBoxes:
    model, signature = core().read_model(graph.path), graph.signature
    model.reshape({name: buffers[name].shape for name in signature.inputs})
    if graph.floor is not None:
        names = [*signature.inputs, *sorted(signature.outputs)]  # Image, boxes, confidence.
        if branches := find_branches(model, *names[1:]):
            return SparseBoxes(model, branches, {name: buffers[name] for name in names}, graph.floor)

    def bound(ports: Any) -> list[NDArray[Any]]:
        return [buffers[next(iter(port.get_names() & signature.tensors.keys()))] for port in ports]

    return Request(model, bound(model.inputs), bound(model.outputs))
