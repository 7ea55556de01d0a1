"""The CPU engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.engines.openvino.compiling import Request, core, import_openvino
from radedge.engines.openvino.int8 import lower_int8
from radedge.engines.openvino.sparse_boxes import SparseBoxes, find_branches


def openvino_engine(graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> Request | SparseBoxes:
    model, signature = core().read_model(graph.path), graph.signature
    _widen_weights(model)
    model.reshape({name: buffers[name].shape for name in signature.inputs})
    if graph.precision == "int8":
        lower_int8(model, import_openvino().opset13)
    if graph.floor is not None:
        names = [*signature.inputs, *sorted(signature.outputs)]  # Image, boxes, confidence.
        if branches := find_branches(model, *names[1:]):
            return SparseBoxes(model, branches, {name: buffers[name] for name in names}, graph.floor)

    def bound(ports: Any) -> list[NDArray[Any]]:
        return [buffers[next(iter(port.get_names() & signature.tensors.keys()))] for port in ports]

    return Request(model, bound(model.inputs), bound(model.outputs))


def _widen_weights(model: Any) -> None:
    """Weights stored in half precision become plain constants, which is what the rewrites look for."""
    for node in model.get_ops():
        if node.get_type_name() == "Convert" and node.get_output_element_type(0).get_type_name() == "f32":
            stored = node.input_value(0).get_node()
            if stored.get_type_name() == "Constant" and stored.get_element_type().get_type_name() == "f16":
                wide = import_openvino().opset13.constant(stored.get_data().astype(np.float32))
                node.output(0).replace(wide.output(0))
