"""Running a graph on ONNX Runtime, as a second opinion, and the changed copies of it that this needs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from radedge.bundle import GraphFile
from radedge.bundle.answers import Tensors
from radedge.engines.base import Engine, Executable, HostBuffers
from radedge.engines.graphs import TYPES, Index, emptied, gpu_model, halvable


def import_onnxruntime() -> Any:
    """It reports usage over the network unless told not to."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OrtRunner:
    def __init__(self, graph: Path | bytes, *, optimised: bool = False) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        if not optimised:  # The graph is judged as written, not as this runtime would rewrite it.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        options.intra_op_num_threads = min(os.cpu_count() or 1, 8)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    @classmethod
    def of(cls, model: onnx.ModelProto) -> OrtRunner:
        """For a graph of any precision, which it really rounds to."""
        return cls(with_rounding(model).SerializeToString())

    def __call__(self, inputs: Tensors) -> Tensors:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, dict(inputs)), strict=True))


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> bytes:
    """The graph, serialised with these values as further outputs."""
    outputs, count = model.graph.output, len(model.graph.output)
    known = {value.name for value in outputs}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in known)
    try:
        return bytes(model.SerializeToString())
    finally:
        del outputs[count:]


def only_for(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """The part of the graph that these values need, with those of its outputs that are among them."""
    result, needed, nodes = emptied(model), set(names), []
    del result.graph.output[:]
    result.graph.output.extend(value for value in model.graph.output if value.name in needed)
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            nodes.append(node)
    result.graph.node.extend(reversed(nodes))
    result.graph.initializer.extend(each for each in model.graph.initializer if each.name in needed)
    return result


def stored_in_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that still computes in FP32, with the weights that FP16 would round kept rounded."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    weights = {node.input[1] for node in halvable(Index(model), "fp16")}
    for tensor in result.graph.initializer:
        if (name := tensor.name) in weights and tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), f"{name}#half")
            )
            result.graph.node.insert(
                0, helper.make_node("Cast", [tensor.name], [name], f"Cast_{name}", to=TensorProto.FLOAT)
            )
    return result


def with_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A 16-bit graph as one that computes in FP32 and rounds each result, so it can be seen to overflow.

    On the CPU, ONNX Runtime has no BF16 operators, and drops the rounding between FP16 ones.
    """
    if not any(_narrow(node.output[0]) for node in model.graph.node):
        return model
    result = emptied(model)
    graph = result.graph
    for tensor in model.graph.initializer:
        if _narrow(tensor.name):
            tensor = numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
        graph.initializer.append(tensor)
    for node in model.graph.node:
        graph.node.append(node)
        copy = graph.node[-1]
        if node.op_type == "Cast" and _narrow(node.output[0]):
            copy.attribute[0].i = TensorProto.FLOAT
        for place, name in enumerate(node.output):
            if narrow := _narrow(name):
                copy.output[place] = f"{name}.0"
                graph.node.extend(
                    [
                        helper.make_node("Cast", [f"{name}.0"], [f"{name}.1"], to=narrow),
                        helper.make_node("Identity", [f"{name}.1"], [f"{name}.2"]),  # Or the casts cancel.
                        helper.make_node("Cast", [f"{name}.2"], [name], to=TensorProto.FLOAT),
                    ]
                )
    return result


def _narrow(name: str) -> int | None:
    """The type of a value that ``to_half`` made."""
    return TYPES.get(name.rpartition(".")[2])


class _Emulator(Engine):
    """The engine on which the gate runs a precision that the CPU lacks."""

    name, on_cpu, int8 = "onnxruntime", True, True

    def _describe(self, gpu: object) -> str:
        return "ONNX Runtime, emulating it"

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        runner = OrtRunner.of(gpu_model(graph))

        def run() -> None:
            for name, value in runner({name: buffers[name] for name in graph.signature.inputs}).items():
                buffers[name][...] = value

        return Executable(run)


EMULATOR = _Emulator()
