"""An ONNX graph as a flat list of PyTorch calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from radedge.engines.torch.operators import OPERATORS, Attributes, Operation, conv_relu


@dataclass
class Call:
    operation: Operation
    inputs: list[str]
    output: str
    spent: list[str] = field(default_factory=list)
    """Values that nothing later reads. Dropping them lets the allocator reuse their memory."""


class Program:
    def __init__(self, path: Path, device: torch.device) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        self._constants = {stored.name: _constant(stored, device) for stored in graph.initializer}
        self._outputs = [output.name for output in graph.output]
        self.calls = _calls(graph)
        last_reader = {name: call for call in self.calls for name in call.inputs}
        for name, call in last_reader.items():
            if name not in self._outputs:
                call.spent.append(name)

    def run(self, buffers: Mapping[str, Tensor]) -> None:
        values = {**self._constants, **buffers}
        with torch.no_grad():
            for call in self.calls:
                values[call.output] = call.operation(*(values[name] for name in call.inputs))
                for name in call.spent:
                    del values[name]
            for name in self._outputs:
                buffers[name].copy_(values[name])


def _constant(stored: onnx.TensorProto, device: torch.device) -> Any:
    array = numpy_helper.to_array(stored)
    if array.dtype.kind == "i":
        return array.tolist()
    tensor = torch.tensor(array, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _calls(graph: onnx.GraphProto) -> list[Call]:
    """One call a node, but Conv → Relu and Conv → Add → Relu each become one."""
    readers = Counter(name for node in graph.node for name in node.input)
    readers.update(output.name for output in graph.output)
    makers = {node.output[0]: node for node in graph.node}

    def private(name: str, kind: str) -> onnx.NodeProto | None:
        node = makers.get(name)
        return node if node is not None and node.op_type == kind and readers[name] == 1 else None

    calls: dict[str, Call] = {}
    for node in graph.node:
        if node.op_type not in OPERATORS:
            raise ValueError(f"the operator {node.op_type} is not supported")
        operation, inputs = OPERATORS[node.op_type](_attributes(node)), list(node.input)
        if node.op_type == "Relu":
            add = private(inputs[0], "Add")
            main, *residual = add.input if add else inputs
            conv = private(main, "Conv")
            if conv and len(conv.input) == 3:
                for name in {main, inputs[0]}:
                    del calls[name]
                operation, inputs = conv_relu(_attributes(conv)), [*conv.input, *residual]
        calls[node.output[0]] = Call(operation, inputs, node.output[0])
    return list(calls.values())


def _attributes(node: onnx.NodeProto) -> Attributes:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
