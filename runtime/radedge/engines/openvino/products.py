"""Products of a few rows with large weights, which are bound by how fast those can be read."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np
from numpy.typing import NDArray

_COLUMNS = 32  # Measured: the quickest to read, with AVX2 and with AVX-512.
LEAST_WEIGHTS = 1 << 20
_BASE, _DIGITS = 128, 3  # With 8 bits each, a float could not hold the half that rounds them.


def tile_products(model: Any, opset: Any) -> int:
    """Stores FP32 weights in the order in which they are read. Returns how many products that changes.

    OpenVINO would pack a copy on every load, which for RadFormer's fusion takes a second. A stack of
    narrow matrices it reads where it lies: in the cache's file, which all workers then share.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 0
    suitable = [node for node in model.get_ops() if node.get_type_name() == "MatMul" and _gains(node)]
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


def by_digits(opset: Any, x: Any, whole: NDArray[np.int8], scale: NDArray[np.float32]) -> Any:
    """``x`` times INT8 weights, times a scale for each column. It is right to about 1e-6 of its size.

    Turning each weight into a float takes longer than reading it. So each row of ``x`` becomes whole numbers
    of 21 bits, and their three digits are multiplied as integers.
    """

    def constant(value: Any) -> Any:
        return opset.constant(np.asarray(value, np.float32))

    (depth, width), middle = whole.shape, _BASE**_DIGITS // 2
    places = np.reshape(float(_BASE) ** np.arange(_DIGITS), (-1, 1, 1))
    rows = opset.reshape(x, [1, -1, depth], False)
    largest = opset.maximum(opset.reduce_max(opset.absolute(rows), [2], True), constant(1e-30))
    step = opset.multiply(largest, constant(1 / (middle - 2)))  # With room for the division's rounding.
    numbers = opset.add(opset.divide(rows, step), constant(middle + 0.5))
    own, higher = (opset.floor(opset.multiply(numbers, constant(1 / (places * n)))) for n in (1, _BASE))
    digits = opset.subtract(own, opset.multiply(higher, constant(_BASE)))
    digits = opset.fake_quantize(digits, *map(constant, (0, 255, 0, 255)), 256)
    weight = opset.multiply(opset.convert(opset.constant(whole.T.copy()), np.float32), constant(scale.T))
    y = opset.reshape(opset.matmul(digits, weight, False, True), [_DIGITS, -1], False)
    # As a product: OpenVINO 2026.5 would take a Multiply for part of the weights' scale, and misapply it.
    y = opset.reshape(opset.matmul(constant(places.reshape(1, -1)), y, False, False), [1, -1, width], False)
    y = opset.subtract(y, constant(middle * whole.sum(0, np.float64) * scale))
    return opset.reshape(opset.multiply(y, step), [*list(x.get_shape())[:-1], width], False)


def _gains(node: Any) -> bool:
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
