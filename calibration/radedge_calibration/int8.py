"""The INT8 variant of a graph: explicit Q/DQ by TensorRT's rules, with FP32 scales."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from radedge.engines.graphs import TRANSPOSED, Index, emptied
from radedge_calibration.placement import SIGNED_TOP, Placement, is_unsigned

_TOP = 127


@dataclass(frozen=True)
class Activations:
    """What calibration saw, by tensor."""

    ranges: Mapping[str, float]
    """The largest magnitude to keep."""
    means: Mapping[str, NDArray[np.float64]]
    """By channel."""


def to_int8(model: onnx.ModelProto, layers: Collection[str], seen: Activations) -> onnx.ModelProto:
    """Convolutions get INT8 inputs and weights. Products, which are bound by memory, get weights alone."""
    return _Writer(model, layers, seen).result


def quantised(
    weight: NDArray[Any], axis: int, top: int = _TOP
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Whole numbers, and a scale for each index of ``axis`` that broadcasts against them."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scale = _scale(np.abs(weight).max(axis=others, keepdims=True), top)
    return np.rint(weight / scale).astype(np.int8), scale


def _scale(largest: Any, top: int = _TOP) -> NDArray[np.float32]:
    # TensorRT refuses a scale of zero, which a dead channel would have.
    return np.asarray(np.maximum(largest, 1e-9) / top, np.float32)


class _Writer:
    def __init__(self, model: onnx.ModelProto, layers: Collection[str], seen: Activations) -> None:
        self.result, self._index, self._seen = emptied(model), Index(model), seen
        self._graph, self._placement = self.result.graph, Placement(self._index, layers)
        self._made: set[str] = set()
        for node in self._index.nodes:
            inputs = list(node.input)
            for place in self._placement.inputs.get(node.output[0], ()):
                inputs[place] = self._paired(inputs[place])
            if node.output[0] in self._placement.weighted:
                inputs[1:] = self._filters(node) if node.op_type == "Conv" else [self._matrix(inputs[1])]
            self._graph.node.append(node)
            self._graph.node[-1].input[:] = inputs
        used = {name for node in self._graph.node for name in node.input}
        self._graph.initializer.extend(each for name, each in self._index.stored.items() if name in used)

    def _paired(self, name: str) -> str:
        if (result := f"{name}.rounded") not in self._made:
            largest = max(self._seen.ranges[each] for each in self._placement.sharing_scale(name))
            grid = self._grid(name, _scale(largest))
            self._node(
                "DequantizeLinear",
                [self._node("QuantizeLinear", [name, *grid], f"{name}.int8"), *grid],
                result,
            )
        return result

    def _filters(self, conv: NodeProto) -> list[str]:
        """Rounding the weights shifts each filter's mean output, so its bias takes that back."""
        weight, name = self._index.array(conv.input[1]), conv.output[0]
        whole, scale = quantised(weight, 0, _TOP if is_unsigned(self._index, conv.input[0]) else SIGNED_TOP)
        error = (weight - whole * scale).sum(axis=(2, 3), dtype=np.float64)
        means = self._seen.means[conv.input[0]].reshape(-1, 1, weight.shape[1])  # By group.
        bias = (error.reshape(len(means), -1, weight.shape[1]) * means).sum(axis=2).ravel()
        if len(conv.input) > 2:
            bias += self._index.array(conv.input[2])
        return [
            self._dequantised(conv.input[1], whole, scale, 0),
            self._store(f"{name}.bias", bias.astype(np.float32)),
        ]

    def _matrix(self, name: str) -> str:
        """The gradient reads the forward pass's weights, so it is the rounded model's own gradient."""
        if (forward := name + TRANSPOSED) in self._index.stored:
            return self._node("Transpose", [self._matrix(forward)], f"{name}.rounded", perm=[1, 0])
        if (result := f"{name}.rounded") in self._made:
            return result
        return self._dequantised(name, *quantised(self._index.array(name), 1), 1)

    def _dequantised(self, name: str, whole: NDArray[Any], scale: NDArray[Any], axis: int) -> str:
        inputs = [self._store(f"{name}.int8", whole), *self._grid(name, scale.ravel())]
        return self._node("DequantizeLinear", inputs, f"{name}.rounded", axis=axis)

    def _grid(self, name: str, scale: NDArray[Any]) -> list[str]:
        return [
            self._store(f"{name}.scale", scale),
            self._store(f"{name}.zero", np.zeros(scale.shape, np.int8)),
        ]

    def _store(self, name: str, value: NDArray[Any]) -> str:
        if name not in self._made:
            self._made.add(name)
            self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        if output not in self._made:
            self._made.add(output)
            self._graph.node.append(helper.make_node(kind, inputs, [output], output, **attributes))
        return output
