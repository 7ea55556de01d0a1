"""Rules that a graph must keep to run on TensorRT 10.3 to 11 inside a CUDA graph.

TensorRT-RTX builds some graphs that break them, so a clean build does not prove them.
"""

from __future__ import annotations

import onnx

from radedge_calibration.lint_int8 import lint_int8

OPSET = 19
FREE_AXES = ("rows", "columns", "cells")  # A detector's, which the runtime gives a range or a size.

# Their outputs' shapes depend on the data, which makes TensorRT wait for the device.
_DATA_DEPENDENT = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}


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
    return faults + list(lint_int8(model))
