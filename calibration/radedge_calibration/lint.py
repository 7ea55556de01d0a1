"""Rules that a graph must keep to run on TensorRT 10.3 to 11 inside a CUDA graph.

A graph that breaks them may still build, and then run in float or wrongly.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from radedge.engines.graphs import KEEP_FP32, Index
from radedge_calibration.graphs import attribute
from radedge_calibration.int8 import is_unsigned, residual
from radedge_calibration.rounding import PAIR_TOP, largest_pair

OPSET = 19
FREE_AXES = ("rows", "columns", "cells")  # A detector's, which the runtime gives a range or a size.

# Their outputs' shapes depend on the data, which makes TensorRT wait for the device.
_DATA_DEPENDENT = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}

Q, DQ = "QuantizeLinear", "DequantizeLinear"

_WEIGHT_AXES = {"Conv": 0, "MatMul": 1}  # Of the output channels.
_READERS = {"Add", "Concat", "Conv", "MaxPool", "Resize", "Slice", "Split"}  # Of a rounded activation.


def lint(model: onnx.ModelProto) -> list[str]:
    """What is wrong with the graph; empty if nothing is."""
    faults = [
        f"it imports opset {entry.version} of {entry.domain or 'ONNX'}, not ONNX's {OPSET} alone"
        for entry in model.opset_import
        if (entry.domain, entry.version) != ("", OPSET)
    ]
    faults += [
        f"{node.name} ({node.op_type}) has a data-dependent shape"
        for node in model.graph.node
        if node.op_type in _DATA_DEPENDENT
    ]
    for value in (*model.graph.input, *model.graph.output):
        tensor = value.type.tensor_type
        if tensor.elem_type != onnx.TensorProto.FLOAT:
            faults.append(f"{value.name} is not float32")
        if not all(axis.dim_value > 0 or axis.dim_param in FREE_AXES for axis in tensor.shape.dim[1:]):
            faults.append(f"{value.name} has a free axis besides the batch")
    return faults + list(_int8_faults(model))


def _int8_faults(model: onnx.ModelProto) -> Iterator[str]:
    index = Index(model)
    for node in index.nodes:
        if node.op_type in (Q, DQ):
            faults = list(_grid(index, node)) or (_weight if node.input[0] in index.stored else _pair)(
                index, node
            )
        elif node.op_type == "Conv":
            faults = _convolution(index, node)
        elif node.op_type == "Add":
            faults = _sum(index, node)
        else:
            continue
        yield from (f"{node.name} ({node.op_type}) {fault}" for fault in faults)


def _grid(index: Index, node: NodeProto) -> Iterator[str]:
    if len(node.input) < 3 or not all(name in index.stored for name in node.input[1:]):
        yield "has no stored scale and zero point"
        return
    scale, zero = map(index.array, node.input[1:])
    if zero.any() or zero.dtype not in (np.int8, np.uint8):
        yield "is not symmetric"
    # A scale has its tensor's type, and FP16 scales are reported to fail on Orin.
    if scale.dtype != np.float32 or not (np.isfinite(scale) & (scale > 0)).all():
        yield "has a scale that is not a positive float32"


def _weight(index: Index, node: NodeProto) -> Iterator[str]:
    weight, axis = index.stored[node.input[0]], attribute(node, "axis", 1)
    if node.op_type != DQ or weight.data_type != TensorProto.INT8:
        yield "does not read INT8 weights"
    axes = {_WEIGHT_AXES.get(reader.op_type, axis) for reader in index.readers[node.output[0]]}
    if axes != {axis} or list(index.stored[node.input[1]].dims) != [weight.dims[axis]]:
        yield "does not scale its weights by output channel"


def _pair(index: Index, node: NodeProto) -> Iterator[str]:
    if index.stored[node.input[1]].dims:
        yield "scales an activation by channel"
    if node.op_type == DQ:
        first = index.made_by(node.input[0], Q)
        if first is None or first.input[1:] != node.input[1:]:
            yield "does not undo a QuantizeLinear"
        readers = index.readers[node.output[0]]
        if node.output[0] in index.outputs or any(
            each.op_type not in _READERS or each.doc_string == KEEP_FP32 for each in readers
        ):
            yield "rounds a value that must stay in float"


def _convolution(index: Index, node: NodeProto) -> Iterator[str]:
    data, weight = (index.made_by(name, DQ) is not None for name in node.input[:2])
    if data != weight:
        yield "has only one of its input and its weights in INT8"
    if weight and not all(
        n in index.stored and index.stored[n].data_type == TensorProto.FLOAT for n in node.input[2:]
    ):
        yield "has a bias that is not float32"
    source = index.maker[node.input[1]].input[0] if weight else ""
    if not (data and source in index.stored):
        return
    all_bits = index.stored[index.maker[node.input[0]].input[2]].data_type == TensorProto.UINT8
    if all_bits and any(attribute(node, "pads", ())):
        yield "pads an unsigned input, which a GPU holds less 128"
    largest = largest_pair(index.array(source)).max()
    if largest > PAIR_TOP and (all_bits or not is_unsigned(index, node.input[0])):
        yield f"has two weights that sum to {largest:g}, which overflows on a CPU without VNNI"


def _sum(index: Index, node: NodeProto) -> Iterator[str]:
    rounded = [index.made_by(name, DQ) is not None for name in node.input]
    if all(rounded):
        yield "has Q/DQ on both inputs, so it cannot join its convolution"
    elif (sides := residual(index, node)) and index.made_by(sides[0].input[1], DQ) and not rounded[sides[1]]:
        yield "has no Q/DQ on its skip input"
