"""The CPU engine. compiling.py talks to OpenVINO, and the other modules spare it arithmetic."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.bundle.folder import Early, Sparse
from radedge.bundle.manifest import Shape
from radedge.cuda.driver import Device
from radedge.engines.base import Engine, Executable, HostBuffers, cached_plan
from radedge.engines.openvino.compiling import (
    Plan,
    Request,
    channels_last,
    compile_model,
    core,
    export_plan,
    import_openvino,
    import_plan,
)
from radedge.engines.openvino.int8 import lower_int8, narrow_raised
from radedge.engines.openvino.sparse_boxes import SparseBoxes, find_branches, split_detector
from radedge.system.cache import key_of_code
from radedge.system.cores import cpu_info

_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


class OpenVino(Engine):
    name = install = "openvino"
    on_cpu = int8 = loads_in_parallel = channels_last = True
    narrows = False

    def accelerates(self, gpu: Device | None, precision: str) -> bool:
        if precision == "int8":
            return platform.machine().lower() in ("x86_64", "amd64")
        return precision == "bf16" and _has_bf16()

    def installation(self) -> object:
        """Another OpenVINO, another CPU, or any change to the rewrites and their settings makes new plans."""
        code, limits = key_of_code(Path(__file__).parent), map(os.environ.get, _ISA_LIMITS)
        return code, import_openvino().__version__, cpu_info(), *limits

    def _describe(self, gpu: Device | None) -> str:
        return f"OpenVINO {import_openvino().__version__.split('-')[0]}"

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        """Buffers are contiguous, except that an N×C×H×W output may have its channels last in memory."""
        shapes = {name: buffers[name].shape for name in graph.signature.inputs}
        turned = [name for name in graph.signature.outputs if not buffers[name].flags.c_contiguous]
        parts = graph.sparse is None, graph.early, graph.raised
        key = graph.sha256, graph.precision, shapes, turned, parts, self.installation()
        plan = cached_plan(
            self.name,
            graph.name,
            key,
            graph,
            lambda: export_plan(_compile(graph, shapes, turned)),
            import_plan,
        )
        return _Compiled(graph, plan, {**buffers, **{n: buffers[n].transpose(0, 2, 3, 1) for n in turned}})


class _Compiled(Executable):
    def __init__(self, graph: GraphFile, plan: Plan, buffers: HostBuffers) -> None:
        self.compiled = plan.parts[0]

        def bound(ports: Any) -> list[NDArray[Any]]:
            return [buffers[next(iter(port.get_names() & graph.signature.tensors.keys()))] for port in ports]

        run: SparseBoxes | Request
        if (sparse := graph.sparse) and plan.reaches:
            (image,) = (buffers[name] for name in graph.signature.inputs)
            outputs = [buffers[name] for name in (sparse.output, *_dense_outputs(graph, sparse))]
            run = SparseBoxes(plan, image, outputs, sparse.threshold)
        else:
            run = Request(self.compiled, bound(self.compiled.inputs), bound(self.compiled.outputs))
        super().__init__(run, plan.identity)
        self._early: Callable[[], None] = run
        if graph.early and plan.parts[1:]:
            source, target = (buffers[name] for name in graph.early)
            self._early = Request(plan.parts[1], [source], [target[:, :1]])

    def early(self) -> None:
        self._early()

    def complete(self) -> None:
        if isinstance(self._run, SparseBoxes):
            self._run.complete()


def _has_bf16() -> bool:
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _compile(graph: GraphFile, shapes: Mapping[str, Shape], turned: Sequence[str]) -> Plan:
    model = core().read_model(graph.path)
    _widen_weights(model)
    model.reshape(shapes)
    if graph.precision == "int8":
        lower_int8(model, import_openvino().opset13)
        if graph.raised and _has_bf16():
            narrow_raised(model, import_openvino().opset13, graph.raised)
    for name in turned:
        result = model.output(name).get_node()
        value = result.input_value(0)
        result.input(0).replace_source_output(last := channels_last(value))
        value.get_tensor().set_names(set())
        last.get_tensor().set_names({name})
        model.validate_nodes_and_infer_types()
    if (sparse := graph.sparse) and (branches := find_branches(model, sparse.output, sparse.scores)):
        return split_detector(model, branches, sparse.output, _dense_outputs(graph, sparse))
    parts = [model, *_early_parts(model, graph.early)] if graph.early else [model]
    return Plan(list(map(compile_model, parts)))


def _early_parts(model: Any, early: Early) -> list[Any]:
    """Only with a batch of one is the first row in one piece, which an output must be."""
    copy = model.clone()
    rows, source = copy.output(early.output).get_node().input_value(0).get_node(), copy.input(early.input)
    if rows.get_type_name() != "Concat" or source.get_shape()[0] != 1:
        return []
    return [import_openvino().Model([rows.input_value(0)], [source.get_node()])]


def _dense_outputs(graph: GraphFile, sparse: Sparse) -> list[str]:
    return [sparse.scores, *sorted(graph.signature.outputs.keys() - {sparse.output, sparse.scores})]


def _widen_weights(model: Any) -> None:
    """Weights stored in half precision become plain constants, which is what the rewrites look for."""
    for node in model.get_ops():
        if node.get_type_name() == "Convert" and node.get_output_element_type(0).get_type_name() == "f32":
            stored = node.input_value(0).get_node()
            if stored.get_type_name() == "Constant" and stored.get_element_type().get_type_name() == "f16":
                wide = import_openvino().opset13.constant(stored.get_data().astype(np.float32))
                node.output(0).replace(wide.output(0))
