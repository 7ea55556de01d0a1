"""Gives an exported detector the bundle's opset, input and outputs."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from radedge.engines.graphs import KEEP_FP32
from radedge.errors import CheckpointError
from radedge.pipelines.dbt.settings import Detector, detector_tensors
from radedge_build.dbt.detector import free_tensors
from radedge_build.graph import declare
from radedge_calibration.lint import OPSET, lint


def adapt(path: Path, original: onnx.ModelProto, detector: Detector, name: str) -> onnx.ModelProto:
    try:
        source = version_converter.convert_version(original, OPSET).graph
    except (RuntimeError, version_converter.ConvertError):
        raise CheckpointError(
            f"{path}: it cannot be converted to opset {OPSET}. Export it with opset 17."
        ) from None
    limit = detector.limit
    inputs, outputs = (
        detector_tensors(name, limit, detector.cells(limit)) if detector.fixed else free_tensors(name)
    )
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
    nodes = []
    for node in source.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        elif node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
        else:
            nodes.append(node)

    def constant(value: np.ndarray) -> str:
        stored[key := f"radedge/constant{len(stored)}"] = value
        return key

    def op(kind: str, *values: str, output: str | None = None, **attributes: object) -> str:
        output = output or f"radedge/{kind}{len(nodes)}"
        nodes.append(helper.make_node(kind, values, [output], output, **attributes))  # type: ignore[arg-type]
        return output

    def rows(x: str, start: int, stop: int, output: str | None = None) -> str:
        return op("Slice", x, *(constant(np.array([n], np.int64)) for n in (start, stop, 1)), output=output)

    (grey,), (boxes, confidence) = inputs, outputs
    image = next(value for value in source.input if value.name not in stored)
    readers = [node for node in nodes if image.name in node.input]
    if all(_is_plain_conv(node) and node.input[1] in stored for node in readers):
        for node in readers:
            summed = stored[node.input[1]].sum(axis=1, keepdims=True, dtype=np.float64)
            node.input[:2] = grey, constant(summed.astype(np.float32))
    else:
        copies = [grey] * image.type.tensor_type.shape.dim[1].dim_value
        nodes.insert(0, helper.make_node("Concat", copies, [image.name], "radedge/copies", axis=1))

    found, classic = source.output[0].name, detector.family == "yolov5"
    found = op("Transpose", found, perm=[0, 2, 1]) if classic else found
    rows(found, 0, 4, boxes)
    scores = op("Mul", rows(found, 4, 5), rows(found, 5, 6)) if classic else rows(found, 4, 5)
    op("Reshape", scores, constant(np.array([0, -1], np.int64)), output=confidence)

    nodes, used = _needed(nodes, set(outputs))
    _keep_decoding_in_fp32(nodes)
    tensors = [numpy_helper.from_array(value, key) for key, value in stored.items() if key in used]
    ends = ([declare(*item) for item in side.items()] for side in (inputs, outputs))
    model = helper.make_model(
        helper.make_graph(nodes, name, next(ends), next(ends), tensors),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=9,
    )
    if faults := lint(model) + [
        f"{node.op_type} is not a standard operator" for node in nodes if node.domain
    ]:
        raise CheckpointError(
            f"{path}: not a usable detector: {faults[0]}. Export it with no NMS or plugins."
        )
    return model


def _is_plain_conv(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and all(a.i == 1 for a in node.attribute if a.name == "group")


def _needed(nodes: list[onnx.NodeProto], used: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """Old exports have further outputs, which would still be computed."""
    needed = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            used.update(filter(None, node.input))
            needed.append(node)
    return needed[::-1], used


def _keep_decoding_in_fp32(nodes: list[onnx.NodeProto]) -> None:
    """A box's distances come from a convolution after a softmax."""
    decoded: set[str] = set()
    for node in nodes:
        if node.op_type == "Softmax" or decoded.intersection(node.input):
            node.doc_string = KEEP_FP32
            decoded.update(node.output)
