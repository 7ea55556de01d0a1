"""Rewrites of an OpenVINO model that keep its results and spare arithmetic or memory traffic."""

from __future__ import annotations

import platform
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_COLUMNS = 32  # Measured: the quickest to read, with AVX2 and with AVX-512.
LEAST_WEIGHTS = 1 << 20

TILE, PATCH = 4, 6
_POINTS = (0, 1, -1, 2, -0.5)  # With infinity. They round less than the usual ±2.

# Measured: with fewer channels, or a wider map for them, the transforms cost what is saved. On a smaller map,
# reading four times the weights does. Of a ResNet, this leaves the two middle stages.
_LEAST_CHANNELS, _CHANNELS_PER_SIDE, _LEAST_SIDE = 128, 4, 12
_LEAST_ROW_CHANNELS = 64  # Measured: with 32, Winograd's transforms cost what it saves.


def tile_products(model: Any, opset: Any) -> int:
    """Stores FP32 weights in the order in which they are read. Returns how many products that changes.

    OpenVINO would pack a copy on every load, which takes a second for a few hundred megabytes.
    A stack of narrow matrices it reads where it lies: in the cache's file, which all workers then share.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 0
    suitable = [
        node for node in model.get_ops() if node.get_type_name() == "MatMul" and _gains_from_tiles(node)
    ]
    for node in suitable:
        weight = node.input_value(1).get_node().get_data()
        depth, width = weight.shape
        # In four dimensions: with three it would still be taken for a layer's weights.
        tiles = np.ascontiguousarray(weight.reshape(depth, 2, -1, _COLUMNS).transpose(1, 2, 0, 3))
        rows = opset.reshape(node.input_value(0), [-1, depth], False)
        y = opset.matmul(rows, opset.constant(tiles, shared_memory=True), False, False)
        y = opset.transpose(opset.reshape(y, [width // _COLUMNS, -1, _COLUMNS], False), [1, 0, 2])
        node.output(0).replace(opset.reshape(y, list(node.get_output_shape(0)), False).output(0))
    return len(suitable)


def _gains_from_tiles(node: Any) -> bool:
    weight = node.input_value(1).get_node()
    if weight.get_type_name() != "Constant" or weight.get_element_type().get_type_name() != "f32":
        return False
    shape = list(weight.get_output_shape(0))
    return (
        len(shape) == 2
        and not any(node.get_attributes().values())  # Neither side is transposed.
        and shape[0] * shape[1] >= LEAST_WEIGHTS
        and shape[1] % (2 * _COLUMNS) == 0
    )


def transforms() -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Along one axis: of six inputs, of three weights, and from six products to four outputs."""

    def evaluate(terms: int) -> NDArray[Any]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluate(PATCH)).T, evaluate(3), evaluate(TILE).T


def apply_winograd(model: Any, opset: Any) -> int:
    """Uses Winograd's F(4×4, 3×3) in the convolutions that gain from it. Returns how many.

    OpenVINO's FP32 convolutions are all direct, and near the CPU's peak rate, so only fewer multiplications
    make them faster. This needs a quarter as many, and differs from the direct result by about 2e-6.
    """
    suitable = [
        node
        for node in model.get_ops()
        if node.get_type_name() == "Convolution" and _gains_from_winograd(node)
    ]
    for node in suitable:
        weight = node.input_value(1).get_node().get_data()
        node.output(0).replace(
            _convolve(opset, node.input_value(0), weight, node.get_pads_begin()[0]).output(0)
        )
    return len(suitable)


def _gains_from_winograd(node: Any) -> bool:
    weight, (_, channels, height, width) = node.input_value(1).get_node(), node.input_value(0).get_shape()
    return (
        weight.get_type_name() == "Constant"
        and weight.get_data().dtype == np.float32
        and weight.get_data().shape[2:] == (3, 3)
        and [*node.get_strides(), *node.get_dilations()] == [1] * 4
        and [*node.get_pads_begin(), *node.get_pads_end()] in ([0] * 4, [1] * 4)
        and height == width >= _LEAST_SIDE
        and channels >= max(_LEAST_CHANNELS, _CHANNELS_PER_SIDE * width)
    )


def _convolve(opset: Any, x: Any, weight: NDArray[np.float32], pad: int) -> Any:
    """Tiling and transforming an axis is one product with a banded matrix, so nothing is gathered."""
    batch, channels, side, _ = x.get_shape()
    filters, out = len(weight), side + 2 * pad - 2
    tiles = -(-out // TILE)
    spread = PATCH * tiles

    spreading, kernel, gathering = transforms()

    def constant(value: NDArray[Any], *shape: int) -> Any:
        return opset.constant(np.ascontiguousarray(value.reshape(shape), np.float32))

    def reshape(y: Any, *shape: int) -> Any:
        return opset.reshape(y, list(shape), False)

    def product(a: Any, b: Any) -> Any:
        return opset.matmul(a, b, False, False)

    into, back = np.zeros((PATCH, tiles, TILE * tiles + 2)), np.zeros((TILE * tiles, PATCH, tiles))
    for tile, start in enumerate(range(0, out, TILE)):
        into[:, tile, start : start + PATCH] = spreading
        back[start : start + TILE, :, tile] = gathering
    into, back = into[:, :, pad : pad + side], back[:out]  # Padding, and a last tile that is cut short.
    kernels = np.kron(kernel, kernel).astype(np.float32) @ weight.transpose(2, 3, 1, 0).reshape(9, -1)

    y = reshape(opset.transpose(x, [0, 2, 3, 1]), batch, side, side * channels)
    y = reshape(product(constant(into, spread, side), y), batch * spread, side, channels)
    y = reshape(product(constant(into, spread, side), y), batch, PATCH, tiles, PATCH, tiles * channels)
    y = reshape(opset.transpose(y, [1, 3, 0, 2, 4]), PATCH**2, batch * tiles**2, channels)
    y = product(y, constant(kernels, PATCH**2, channels, filters))
    y = opset.transpose(reshape(y, PATCH, PATCH, batch, tiles, tiles * filters), [2, 0, 3, 1, 4])
    y = product(constant(back, out, spread), reshape(y, batch * spread, spread, filters))
    y = product(constant(back, out, spread), reshape(y, batch, spread, out * filters))
    return opset.transpose(reshape(y, batch, out, out, filters), [0, 3, 1, 2])


class _Unit(NamedTuple):
    """A convolution with a stride of one that keeps the size, then a bias and SiLU."""

    input: Any
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    output: Any


def rewrite_yolo(model: Any, opset: Any) -> int:
    """Rewrites the YOLO layers that can do with fewer multiplications. Returns how many."""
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
        if unit.weight.shape[2:] != (3, 3) or channels < _LEAST_ROW_CHANNELS or height % TILE:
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
