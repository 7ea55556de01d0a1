"""Rewrites of an INT8 graph, so that OpenVINO computes what it says, and as fast as this CPU can."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.engines.openvino.rewrites import LEAST_WEIGHTS
from radedge.system.cores import cpu_info

_BASE, _DIGITS = 128, 3  # With 8 bits each, a float could not hold the half that rounds them.

_PICKERS = {"Concat": None} | dict.fromkeys(("Interpolate", "MaxPool", "Slice", "Split", "VariadicSplit"), 1)


class _Pair(NamedTuple):
    quantise: Any
    scale: float
    unsigned: bool


def lower_int8(model: Any, opset: Any) -> None:
    """Rewrites a Q/DQ graph so that OpenVINO computes what it says, on any CPU.

    Left alone, OpenVINO adds 128 to every signed activation. Without VNNI, pairs of products then overflow
    their 16 bits, and a ResNet's output is off by a third. So what follows a ReLU gets no offset, and
    calibration bounds the weights of the convolutions that read all 8 bits.
    """
    nodes = model.get_ordered_ops()
    # Readers first, so that the pairs before each are still as they were written.
    for node in reversed(nodes):
        if pair := _pair(node):
            x = pair.quantise.input_value(0)
            node.output(0).replace(x if _is_rounded(x, pair.scale) else _rounded(opset, x, pair))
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


def _rounded(opset: Any, x: Any, pair: _Pair) -> Any:
    scale, levels = pair.scale, (0, 255) if pair.unsigned else (-128, 127)
    if not pair.unsigned and _is_unsigned(x):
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
    unsigned = chain[-2].get_element_type().get_type_name() == "u8"
    return _Pair(chain[-1], float(node.input_value(1).get_node().get_data()), unsigned)


def _chain(value: Any, *kinds: str) -> list[Any] | None:
    """The node that makes ``value`` and those behind its first input, if they are of these kinds."""
    nodes: list[Any] = []
    for kind in kinds:
        nodes.append((nodes[-1].input_value(0) if nodes else value).get_node())
        if nodes[-1].get_type_name() != kind:
            return None
    return nodes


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


def narrow_raised(model: Any, opset: Any, layers: Collection[str]) -> int:
    """Runs these float convolutions in BF16, with their biases and ReLUs. Returns how many there are."""
    count = 0
    for conv in model.get_ordered_ops():
        if conv.get_type_name() != "Convolution":
            continue
        if not any(name.replace(".weight", "") in layers for name in conv.input_value(1).get_names()):
            continue
        chain, count = [conv], count + 1
        for kind in ("Add", "Relu"):
            first, *others = (port.get_node() for port in chain[-1].output(0).get_target_inputs())
            if others or first.get_type_name() != kind:
                break
            chain.append(first)
        inside = {node.output(0) for node in chain}
        for port in (port for node in chain for port in node.inputs()):
            if port.get_source_output() not in inside:
                port.replace_source_output(opset.convert(port.get_source_output(), "bf16").output(0))
        readers = chain[-1].output(0).get_target_inputs()
        wide = opset.convert(chain[-1], np.float32).output(0)
        for port in readers:
            port.replace_source_output(wide)
    model.validate_nodes_and_infer_types()
    return count
