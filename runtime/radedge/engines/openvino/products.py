"""Products of a few rows with large weights, which are bound by how fast those can be read."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np

_COLUMNS = 64  # What one pass of oneDNN's kernel keeps in registers.
_LEAST_WEIGHTS = 1 << 20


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


def _gains(node: Any) -> bool:
    weight = node.input_value(1).get_node()
    if weight.get_type_name() != "Constant" or weight.get_element_type().get_type_name() != "f32":
        return False
    shape = list(weight.get_output_shape(0))
    return (
        len(shape) == 2
        and not any(node.get_attributes().values())  # Neither side is transposed.
        and shape[0] * shape[1] >= _LEAST_WEIGHTS
        and shape[1] % (2 * _COLUMNS) == 0
    )
