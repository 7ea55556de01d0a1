"""An ONNX graph as a flat list of PyTorch calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radedge.bundle.manifest import Shape
from radedge.engines.graphs import Node, StaticGraph, check_supported
from radedge.engines.torch.operators import OPERATORS, Operation, conv_relu


@dataclass
class Call:
    operation: Operation
    inputs: list[str]
    outputs: list[str]
    spent: list[str] = field(default_factory=list)
    """Values that nothing later reads. Dropping them lets the allocator reuse their memory."""

    def run(self, values: dict[str, Any]) -> None:
        result = self.operation(*(values[name] if name else None for name in self.inputs))
        values.update(zip(self.outputs, result if isinstance(result, tuple) else [result], strict=True))


class Program:
    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, Shape], device: torch.device) -> None:
        graph = StaticGraph(model, shapes)
        self._outputs = graph.outputs
        self.calls = _calls(graph)
        last_reader = {name: call for call in self.calls for name in call.inputs if name}
        scales = {name for node in graph.nodes if node.kind == "Resize" for name in node.inputs[1:]}
        self._constants = {
            name: _constant(value, device, name in scales)
            for name, value in graph.constants.items()
            if name in last_reader
        }
        for name, call in last_reader.items():
            if name not in self._outputs:
                call.spent.append(name)

    def run(self, buffers: Mapping[str, Tensor]) -> None:
        values = {**self._constants, **buffers}
        with torch.no_grad():
            for call in self.calls:
                call.run(values)
                for name in call.spent:
                    del values[name]
            for name in self._outputs:
                buffers[name].copy_(values[name])


def _constant(array: NDArray[Any], device: torch.device, on_host: bool) -> Any:
    if on_host or array.dtype.kind == "i":
        return array.tolist()
    if array.dtype.name == "bfloat16":  # NumPy has no such type of its own, so PyTorch does not take it.
        tensor = torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    else:
        tensor = torch.tensor(array, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _calls(graph: StaticGraph) -> list[Call]:
    """One call a node, but Conv → Relu, Conv → Add → Relu and x·sigmoid(x) each become one."""
    makers = {node.outputs[0]: node for node in graph.nodes}

    def private(name: str, kind: str, reader: Node) -> Node | None:
        node = makers.get(name)
        return node if node and node.kind == kind and graph.only_reader(name, reader.kind) else None

    calls: dict[str, Call] = {}
    for node in graph.nodes:
        check_supported(node, OPERATORS)
        call = Call(OPERATORS[node.kind](node.attributes), node.inputs, node.outputs)
        if node.kind == "Relu":
            add = private(node.inputs[0], "Add", node)
            main, *residual = add.inputs if add else node.inputs
            conv = private(main, "Conv", add or node)
            if conv and len(conv.inputs) == 3:
                for name in {main, node.inputs[0]}:
                    del calls[name]
                call.operation, call.inputs = conv_relu(conv.attributes), [*conv.inputs, *residual]
        elif (
            node.kind == "Mul"
            and (gate := private(node.inputs[1], "Sigmoid", node))
            and gate.inputs[0] == node.inputs[0]
        ):
            del calls[gate.outputs[0]]
            call.operation, call.inputs = functional.silu, [node.inputs[0]]
        if any(graph.readers[name] or name in graph.outputs for name in call.outputs):
            calls[node.outputs[0]] = call
    return list(calls.values())
