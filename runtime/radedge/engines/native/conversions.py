"""Casts and Q/DQ pairs, turned from nodes into the way that each value is stored.

Kernels read any type, and round as they write. So a widening needs no work, and a narrowing belongs to the
node before it. That is how an INT8 convolution comes to requantise its own result.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from radedge.engines.graphs import CONVERSIONS, Node, StaticGraph
from radedge.engines.native.values import ELEMENTS, FLOAT, HALF, INT8, Element

# Weights, and their steps, which broadcast against them.
Whole = tuple[NDArray[np.int8], NDArray[np.float32]]


def fold_conversions(graph: StaticGraph) -> dict[str, Element]:
    """Rewrites the graph, and gives each value's element. A narrowing stays if others need its source."""
    declared = _declared(graph)
    elements = dict(declared)
    if HALF in declared.values():  # An INT8 convolution's result is FP32 only because its steps are.
        for node in graph.nodes:
            if _follows_int8(graph, node, elements):
                elements.update(dict.fromkeys(node.outputs, HALF))
    for wide in (True, False):  # Widenings go first, so that a narrowing sees all of its source's readers.
        for node in [node for node in graph.nodes if node.kind in CONVERSIONS]:
            source, wanted = node.inputs[0], declared[node.outputs[0]]
            if wide != (wanted == FLOAT):
                continue
            alone = graph.only_reader(source, node.kind) and source not in graph.inputs
            if not wide and alone and elements[source].size > 1:
                elements[source] = wanted
            if wide or elements[source] == wanted:
                graph.bypass(node)
    return elements


def whole_weights(graph: StaticGraph, name: str) -> Whole | None:
    """The INT8 weights that a constant was worked out from, if it was."""
    node = graph.folded.get(name)
    if node is None:
        return None
    if node.kind == "DequantizeLinear":
        whole, steps = graph.constants[node.inputs[0]], _steps(graph, node)
        shape = [1] * whole.ndim
        shape[node.attributes.get("axis", 1)] = -1
        return whole, steps.reshape(shape)
    found = whole_weights(graph, node.inputs[0]) if node.kind in ("Cast", "Transpose") else None
    if found and node.kind == "Transpose":
        return found[0].transpose(node.attributes["perm"]), found[1].transpose(node.attributes["perm"])
    return found


def _declared(graph: StaticGraph) -> dict[str, Element]:
    elements = dict.fromkeys(graph.inputs, FLOAT)
    for node in graph.nodes:
        if node.kind == "Cast":
            element = ELEMENTS[helper.tensor_dtype_to_np_dtype(node.attributes["to"]).name]
        elif node.kind == "QuantizeLinear":
            element = INT8._replace(step=float(_steps(graph, node).item()))
        elif node.kind == "DequantizeLinear":
            element = FLOAT
        else:
            element = next(elements[name] for name in node.inputs if name in elements)
        elements.update(dict.fromkeys(node.outputs, element))
    return elements


def _follows_int8(graph: StaticGraph, node: Node, elements: dict[str, Element]) -> bool:
    """Whether it is an INT8 convolution, or a step between convolutions that carries on from one."""
    if node.kind == "Conv":
        return whole_weights(graph, node.inputs[1]) is not None
    between = node.kind in ("Add", "Concat", "MaxPool", "Mul", "Relu", "Resize", "Slice", "Split")
    picture = len(graph.shapes[node.outputs[0]]) == 4
    return between and picture and any(elements.get(name) == HALF for name in node.inputs)


def _steps(graph: StaticGraph, node: Node) -> NDArray[Any]:
    zero = graph.constants.get(node.inputs[2]) if len(node.inputs) > 2 else None
    if zero is None or zero.dtype != np.int8 or zero.any():
        raise ValueError(f"{node.kind} is supported only when signed and symmetric")
    return graph.constants[node.inputs[1]].astype(np.float32)
