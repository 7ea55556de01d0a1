"""The CPU engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.bundle.manifest import Shape
from radedge.engines import HostEngine
from radedge.engines.openvino.compiling import Request, channels_last, compile_model, core, import_openvino
from radedge.engines.openvino.int8 import lower_int8
from radedge.engines.openvino.plans import Plan, cached_plan
from radedge.engines.openvino.sparse_boxes import SparseBoxes, find_branches, split_detector


class OpenVinoEngine(HostEngine):
    """Buffers are contiguous, but that an N×C×H×W output may have its channels last in memory."""

    narrows = False

    def __init__(self, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> None:
        signature = graph.signature
        shapes = {name: buffers[name].shape for name in signature.inputs}
        turned = [name for name in signature.outputs if not buffers[name].flags.c_contiguous]
        buffers = {**buffers, **{name: buffers[name].transpose(0, 2, 3, 1) for name in turned}}
        key = graph.sha256, graph.precision, shapes, turned, graph.floor is None
        plan = cached_plan(graph.name, key, lambda: _compile(graph, shapes, turned))
        self.compiled, self.identity = plan.parts[0], plan.identity

        def bound(ports: Any) -> list[NDArray[Any]]:
            return [buffers[next(iter(port.get_names() & signature.tensors.keys()))] for port in ports]

        if graph.floor is not None and plan.reaches:
            image, *outputs = (buffers[name] for name in (*shapes, *sorted(signature.outputs)))
            self._run = SparseBoxes(plan, image, outputs, graph.floor)
        else:
            self._run = Request(self.compiled, bound(self.compiled.inputs), bound(self.compiled.outputs))

    def complete(self) -> None:
        if isinstance(self._run, SparseBoxes):
            self._run.complete()


def _compile(graph: GraphFile, shapes: Mapping[str, Shape], turned: Sequence[str]) -> Plan:
    model = core().read_model(graph.path)
    graph.confirm()
    _widen_weights(model)
    model.reshape(shapes)
    if graph.precision == "int8":
        lower_int8(model, import_openvino().opset13)
    for name in turned:
        result = model.output(name).get_node()
        value = result.input_value(0)
        result.input(0).replace_source_output(last := channels_last(value))
        value.get_tensor().set_names(set())
        last.get_tensor().set_names({name})
        model.validate_nodes_and_infer_types()
    if graph.floor is not None:
        boxes, confidence, *others = sorted(graph.signature.outputs)
        if branches := find_branches(model, boxes, confidence):
            return split_detector(model, branches, boxes, [confidence, *others])
    return Plan([compile_model(model)])


def _widen_weights(model: Any) -> None:
    """Weights stored in half precision become plain constants, which is what the rewrites look for."""
    for node in model.get_ops():
        if node.get_type_name() == "Convert" and node.get_output_element_type(0).get_type_name() == "f32":
            stored = node.input_value(0).get_node()
            if stored.get_type_name() == "Constant" and stored.get_element_type().get_type_name() == "f16":
                wide = import_openvino().opset13.constant(stored.get_data().astype(np.float32))
                node.output(0).replace(wide.output(0))
