"""Rewrites a Q/DQ graph so that OpenVINO computes what it says, on any CPU.

Left alone, OpenVINO adds 128 to every activation. Without VNNI, pairs of products then overflow their
16 bits, and a ResNet's output is off by a third. So what follows a ReLU gets no offset, and calibration
gives 7-bit weights to the convolutions that read anything else.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from radedge.engines.openvino.products import LEAST_WEIGHTS, by_digits
from radedge.engines.selection import cpu_info

_PICKERS = {"Concat": None} | dict.fromkeys(("Interpolate", "MaxPool", "Slice", "Split", "VariadicSplit"), 1)


class _Pair(NamedTuple):
    quantise: Any
    scale: float


def lower_int8(model: Any, opset: Any) -> None:
    """For a statically shaped model."""
    nodes = model.get_ordered_ops()
    # Readers first, so that the pairs before each are still as they were written.
    for node in reversed(nodes):
        if pair := _pair(node):
            x = pair.quantise.input_value(0)
            node.output(0).replace(x if _is_rounded(x, pair.scale) else _rounded(opset, x, pair.scale))
    for node in nodes:
        if node.get_type_name() == "MatMul":
            _lower_product(opset, node)


def _is_rounded(value: Any, scale: float) -> bool:
    """TensorRT needs a pair again after pooling or joining. OpenVINO would go through float for it."""
    node = value.get_node()
    if (kind := node.get_type_name()) in _PICKERS:
        return all(_is_rounded(each, scale) for each in node.input_values()[: _PICKERS[kind]])
    return (pair := _pair(node)) is not None and pair.scale == scale


def _is_unsigned(value: Any) -> bool:
    node = value.get_node()
    if (kind := node.get_type_name()) in _PICKERS:
        return all(map(_is_unsigned, node.input_values()[: _PICKERS[kind]]))
    return _is_unsigned(pair.quantise.input_value(0)) if (pair := _pair(node)) else kind == "Relu"


def _rounded(opset: Any, x: Any, scale: float) -> Any:
    levels = -128, 127
    if _is_unsigned(x):
        x, levels = opset.clamp(x, 0, 127 * scale), (0, 255)
    low, high = (opset.constant(np.float32(level * scale)) for level in levels)
    return opset.fake_quantize(x, low, high, low, high, 256).output(0)


def _lower_product(opset: Any, product: Any) -> None:
    chain = _chain(product.input_value(1), "Multiply", "Subtract", "Convert", "Constant")
    if not (chain and (scales := _chain(chain[0].input_value(1), "Reshape", "Constant"))):
        return
    x, whole, scale = product.input_value(0), chain[-1].get_data(), scales[-1].get_data()
    if product.get_attributes()["transpose_b"]:  # Reshaping sets it.
        # OpenVINO 2026.5 misreads INT8 weights that are also read transposed, so a gradient gets a copy.
        # Its scales lie along the axis that is summed, so they go on the other factor.
        x, whole = opset.multiply(x, opset.constant(scale / np.float32(2))).output(0), whole.T.copy()
        # Weights stay INT8 in memory only if they have a scale, and one of 1 would be folded away.
        scale = np.full(whole.shape[1], 2, np.float32)
    if whole.size >= LEAST_WEIGHTS and "vnni" in cpu_info()[1]:  # Measured: without it, floats are faster.
        y = by_digits(opset, x, whole, scale[None])
    else:
        y = opset.matmul(x, opset.multiply(opset.convert(whole, np.float32), scale[None]), False, False)
    product.output(0).replace(y.output(0))


def _pair(node: Any) -> _Pair | None:
    """The pair that ends in ``node``, as ONNX's QuantizeLinear and DequantizeLinear are read."""
    chain = _chain(node.output(0), "Multiply", "Subtract", "Convert", "Convert", "FakeQuantize")
    if chain is None:
        return None
    return _Pair(chain[-1], float(node.input_value(1).get_node().get_data()))


def _chain(value: Any, *kinds: str) -> list[Any] | None:
    """The node that makes ``value`` and those behind its first input, if they are of these kinds."""
    nodes: list[Any] = []
    for kind in kinds:
        nodes.append((nodes[-1].input_value(0) if nodes else value).get_node())
        if nodes[-1].get_type_name() != kind:
            return None
    return nodes
