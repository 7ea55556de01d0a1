"""Two rewrites of YOLO's layers that keep their results and need fewer multiplications."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.engines.openvino.winograd import PATCH, TILE, transforms

_LEAST_CHANNELS = 64  # Measured: with 32, Winograd's transforms cost what it saves.


class _Unit(NamedTuple):
    """A convolution with a stride of one that keeps the size, then a bias and SiLU."""

    input: Any
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    output: Any


def rewrite_yolo(model: Any, opset: Any) -> int:
    """Rewrites the layers of a statically shaped model that gain from it. Returns how many."""
    layers, count = _Layers(opset), 0
    for node in model.get_ordered_ops():
        if (unit := _unit(node)) and (output := layers.by_rows(unit) or layers.before_upsampling(unit)):
            unit.output.replace(output.output(0))
            count += 1
    return count


class _Layers:
    def __init__(self, opset: Any) -> None:
        self._op = opset
        self._transformed: dict[Any, list[Any]] = {}  # The head's two branches read the same input.

    def by_rows(self, unit: _Unit) -> Any:
        """Winograd's F(4, 3) down the columns: six 1×3 convolutions give four rows, which halves the work.

        On maps this large, transforming both axes moves more memory than it saves arithmetic.
        """
        op, (batch, channels, height, width) = self._op, unit.input.get_shape()
        if unit.weight.shape[2:] != (3, 3) or channels < _LEAST_CHANNELS or height % TILE:
            return None
        into, kernel, back = transforms()
        if unit.input not in self._transformed:
            self._transformed[unit.input] = [self._mix_rows(unit.input, channels, taps) for taps in into]
        weights = np.einsum("ir,kcrs->ikcs", kernel, unit.weight)[:, :, :, None]
        products = [
            self._conv(x, weight) for x, weight in zip(self._transformed[unit.input], weights, strict=True)
        ]
        products[1] = op.add(products[1], self._constant(unit.bias))  # Every row takes this one whole.
        rows = []
        for shares in back:
            first, *rest = (
                y if share == 1 else op.multiply(y, self._constant(share))
                for y, share in zip(products, shares, strict=True)
                if share
            )
            for term in rest:
                first = op.add(first, term)
            rows.append(op.swish(first))
        # Channels are last in memory, where four rows side by side are already in order: nothing moves.
        y = op.transpose(op.concat(rows, 3), [0, 2, 3, 1])
        return op.transpose(op.reshape(y, [batch, height, width, len(unit.weight)], False), [0, 3, 1, 2])

    def before_upsampling(self, unit: _Unit) -> Any:
        """Of a 1×1 convolution over an upsampled map and a skip, the first part is done while it is small."""
        op, joined = self._op, unit.input.get_node()
        if (
            unit.weight.shape[2:] != (1, 1)
            or joined.get_type_name() != "Concat"
            or joined.get_input_size() != 2
        ):
            return None
        resize = joined.input_value(0).get_node()
        if resize.get_type_name() != "Interpolate" or (rule := resize.get_attributes())["mode"] != "nearest":
            return None
        small, skip = resize.input_value(0), joined.input_value(1)
        channels, size = small.get_shape()[1], list(resize.get_output_shape(0))[2:]
        if size != [2 * side for side in list(small.get_shape())[2:]] or channels >= unit.weight.shape[1]:
            return None
        mapping = {name: rule[name] for name in ("coordinate_transformation_mode", "nearest_mode")}
        part = self._conv(small, unit.weight[:, :channels])
        large = op.interpolate(part, self._constant(np.array([1, 1, 2, 2])), "nearest", "scales", **mapping)
        rest = op.add(self._conv(skip, unit.weight[:, channels:]), self._constant(unit.bias))
        return op.swish(op.add(rest, large))

    def _mix_rows(self, x: Any, channels: int, taps: NDArray[Any]) -> Any:
        first, *_, last = np.flatnonzero(np.abs(taps) > 1e-9).tolist()  # An end or both are zero.
        weight = self._constant(np.tile(taps[first : last + 1, None], (channels, 1, 1, 1, 1)))
        return self._op.group_convolution(x, weight, [TILE, 1], [1 - first, 0], [last + 2 - PATCH, 0], [1, 1])

    def _conv(self, x: Any, weight: NDArray[Any]) -> Any:
        pads = [side // 2 for side in weight.shape[2:]]
        return self._op.convolution(x, self._constant(weight), [1, 1], pads, pads, [1, 1])

    def _constant(self, value: NDArray[Any]) -> Any:
        return self._op.constant(np.ascontiguousarray(value, np.float32))


def _unit(node: Any) -> _Unit | None:
    """The unit that ends in ``node``, as ONNX's Conv, Sigmoid and Mul are read."""

    def source(node: Any, index: int, kind: str) -> Any:
        found = node and node.input_value(index).get_node()
        return found if found and found.get_type_name() == kind else None

    if node.get_type_name() != "Multiply":
        return None
    biased, gate = source(node, 0, "Add"), source(node, 1, "Sigmoid")
    conv, reshaped = source(biased, 0, "Convolution"), source(biased, 1, "Reshape")
    weight, bias = source(conv, 1, "Constant"), source(reshaped or biased, 0 if reshaped else 1, "Constant")
    if not (gate and weight and bias) or gate.input_value(0) != biased.output(0):
        return None
    weights, biases = weight.get_data(), bias.get_data()
    pads = [side // 2 for side in weights.shape[2:]]
    geometry = [*conv.get_strides(), *conv.get_dilations(), *conv.get_pads_begin(), *conv.get_pads_end()]
    if weights.dtype != np.float32 or geometry != [1] * 4 + pads * 2 or biases.size != len(weights):
        return None
    return _Unit(conv.input_value(0), weights, biases.reshape(1, -1, 1, 1), node.output(0))
