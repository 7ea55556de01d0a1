"""An ONNX graph as a flat list of PyTorch calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor
from torch.nn import functional

from radedge.bundle.manifest import Shape
from radedge.engines.torch.operators import OPERATORS, Attributes, Operation, conv_relu

Constants = dict[str, NDArray[Any]]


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
    def __init__(self, path: Path, shapes: Mapping[str, Shape], device: torch.device) -> None:
        model = onnx.load(path, load_external_data=False)
        constants = {stored.name: numpy_helper.to_array(stored) for stored in model.graph.initializer}
        self._outputs = [output.name for output in model.graph.output]
        nodes = list(model.graph.node)
        if any(node.op_type == "Shape" or constants.keys() >= set(node.input) for node in nodes):
            nodes = _fold_shapes(model, shapes, constants)
        self.calls = _calls(nodes, self._outputs)
        last_reader = {name: call for call in self.calls for name in call.inputs if name}
        scales = _scales(nodes)
        self._constants = {
            name: _constant(value, device, name in scales)
            for name, value in constants.items()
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


def _fold_shapes(
    model: onnx.ModelProto, shapes: Mapping[str, Shape], constants: Constants
) -> list[onnx.NodeProto]:
    """Works out what follows from the inputs' shapes, such as a grid of anchors. Gives the other nodes."""
    meta, scales = torch.device("meta"), _scales(model.graph.node)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    traced: dict[str, Any] = {name: torch.empty(shape, device=meta) for name, shape in shapes.items()}
    nodes = []
    for node in model.graph.node:
        known = {name: constants[name] for name in node.input if name in constants}
        if node.op_type == "Shape" and not known:
            known = {node.input[0]: np.broadcast_to(np.float32(0), traced[node.input[0]].shape)}
        if known.keys() == set(filter(None, node.input)):
            results = ReferenceEvaluator(node, opsets).run(None, known)
            constants.update(zip(node.output, map(np.asarray, results), strict=True))
        else:
            traced |= {name: _constant(value, meta, name in scales) for name, value in known.items()}
            _call(node).run(traced)
            nodes.append(node)
    return nodes


def _scales(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes if node.op_type == "Resize" for name in node.input[1:]}


def _constant(array: NDArray[Any], device: torch.device, on_host: bool) -> Any:
    if on_host or array.dtype.kind == "i":
        return array.tolist()
    if array.dtype.name == "bfloat16":  # NumPy has no such type of its own, so PyTorch does not take it.
        tensor = torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    else:
        tensor = torch.tensor(array, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _calls(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Call]:
    """One call a node, but Conv → Relu, Conv → Add → Relu and x·sigmoid(x) each become one."""
    readers = Counter([*(name for node in nodes for name in node.input), *outputs])
    makers = {node.output[0]: node for node in nodes}

    def private(name: str, kind: str) -> onnx.NodeProto | None:
        node = makers.get(name)
        return node if node is not None and node.op_type == kind and readers[name] == 1 else None

    calls: dict[str, Call] = {}
    for node in nodes:
        call = _call(node)
        if node.op_type == "Relu":
            add = private(node.input[0], "Add")
            main, *residual = add.input if add else node.input
            conv = private(main, "Conv")
            if conv and len(conv.input) == 3:
                for name in {main, node.input[0]}:
                    del calls[name]
                call.operation, call.inputs = conv_relu(_attributes(conv)), [*conv.input, *residual]
        elif (
            node.op_type == "Mul"
            and (gate := private(node.input[1], "Sigmoid"))
            and gate.input[0] == node.input[0]
        ):
            del calls[gate.output[0]]
            call.operation, call.inputs = functional.silu, [node.input[0]]
        if any(readers[name] for name in call.outputs):
            calls[node.output[0]] = call
    return list(calls.values())


def _call(node: onnx.NodeProto) -> Call:
    if node.op_type not in OPERATORS:
        raise ValueError(f"the operator {node.op_type} is not supported")
    return Call(OPERATORS[node.op_type](_attributes(node)), list(node.input), list(node.output))


def _attributes(node: onnx.NodeProto) -> Attributes:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
