"""A detector from an ONNX file that YOLOv5 or Ultralytics exported."""

from __future__ import annotations

import ast
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, version_converter

from radedge.core.geometry import Size
from radedge.engines.graphs import KEEP_FP32, Index
from radedge.errors import CheckpointError
from radedge.pipelines.dbt.settings import MAX_BOXES, USUAL_SLICE, Detector
from radedge_build.checkpoint import Notes
from radedge_build.dbt.detector import (
    ASSUMED_LICENCE,
    PAPER_SIZE,
    Imported,
    class_names,
    free_tensors,
    input_size,
)
from radedge_build.dbt.end_to_end import before, cells_of, needed, rule_of, runner_of
from radedge_build.graph import declare
from radedge_build.pickles import unreadable
from radedge_build.writer import weights_of
from radedge_calibration.graphs import attribute
from radedge_calibration.lint import OPSET, lint

log = logging.getLogger(__name__)

_REMEDY = "Export a YOLO that detects boxes, in FP32 and with dynamic shapes."
_STRIDES = (4, 8, 16, 32, 64)
_CENTRE_AND_SIZE = np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]], np.float32)


def from_onnx(path: Path, size: int | None, licence: str | None, notes: Notes) -> Imported:
    try:
        model = onnx.load(path, format="protobuf")
        runner = runner_of(model)
    except Exception as error:  # Neither library's errors have a common base.
        raise unreadable(path, error) from None
    recorded, rule = {entry.key: entry.value for entry in model.metadata_props}, None
    try:
        if (task := recorded.get("task", "detect")) != "detect":
            raise ValueError(f"its task is {task}")
        image, channels, fixed = _input(model)
        whole = model
        if cells := cells_of(whole):
            model = before(whole, cells)
            runner = runner_of(model)

        def run(grey: NDArray[Any]) -> NDArray[Any]:
            return runner({image: grey.repeat(channels, axis=1)})

        # A shape that every stride divides, and that is not square, so that a fixed grid shows.
        trial = np.zeros((1, 1, *(fixed or (192, 320))), np.float32)
        classic, strides, count = _layout(found := run(trial), trial.shape[2:])
        classes = class_names(_literal(recorded.get("names", "{}")), count)
        if classes and not classic and _has_further_rows(model):
            raise ValueError("its last rows are not confidences, and may be angles")
        if cells:
            rule = rule_of(whole, cells, {image: trial.repeat(channels, axis=1)}, found)
    except ValueError as error:
        raise CheckpointError(f"{path}: not a usable detector: {error}. {_REMEDY}") from None
    corners = bool(rule and rule.corners)

    def original(grey: NDArray[Any]) -> NDArray[Any]:
        found = run(grey).swapaxes(1, 2) if classic else run(grey)
        boxes = _CENTRE_AND_SIZE @ found[:, :4] if corners else found[:, :4]
        return np.concatenate([boxes, found[:, 4:5] * found[:, 5:] if classic else found[:, 4:]], axis=1)

    if fixed:
        notes.read.append(f"{path.name}: a fixed size of {fixed[0]}×{fixed[1]}")
        size = size or PAPER_SIZE
    else:
        size = input_size(path, recorded.get("imgsz"), size, notes)
    weights = weights_of(path, licence or recorded.get("license") or ASSUMED_LICENCE)
    family, nms = "yolov5" if classic else _family(model), rule.nms if rule else Detector.nms
    settings = Detector(family, weights, (size, size), False, strides, classes, nms)
    if fixed:
        if fixed != (usual := settings.canvas(USUAL_SLICE)):
            log.warning(
                "%s takes only %d×%d, so slices are fitted to that and not to about %d×%d, "
                "and boxes may differ from the checkpoint's. An export with dynamic shapes avoids that.",
                path,
                *fixed,
                *usual,
            )
        settings = replace(settings, limit=fixed, fixed=True)
    imported = Imported(path, settings, original, partial(adapt, path, model, settings, corners))
    if rule is None:
        return imported
    if rule.most != MAX_BOXES:
        notes.read.append(f"{path.name}: at most {rule.most} boxes, where radedge keeps up to {MAX_BOXES}")
    return replace(imported, confidence=rule.confidence, nms_iou=rule.nms_iou)


def adapt(
    path: Path, original: onnx.ModelProto, detector: Detector, corners: bool, name: str
) -> onnx.ModelProto:
    """``corners`` says that its boxes are x0, y0, x1, y1."""
    try:
        source = version_converter.convert_version(original, OPSET).graph
    except (RuntimeError, version_converter.ConvertError):
        raise CheckpointError(
            f"{path}: it cannot be converted to opset {OPSET}. Export it with opset 17."
        ) from None
    classes = len(detector.classes)
    inputs, outputs = (
        detector.tensors(name, detector.limit) if detector.fixed else free_tensors(name, classes)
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

    def rows(x: str, start: int, count: int) -> str:
        return op("Slice", x, *(constant(np.array([n], np.int64)) for n in (start, start + count, 1)))

    (grey,), (boxes, confidence, *by_class) = inputs, outputs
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
    places, scores = rows(found, 0, 4), rows(found, 4 + classic, classes or 1)
    op(
        "Identity",
        op("MatMul", constant(_CENTRE_AND_SIZE[None]), places) if corners else places,
        output=boxes,
    )
    scores = op("Mul", rows(found, 4, 1), scores) if classic else scores
    op("ReduceMax", scores, constant(np.array([1], np.int64)), output=confidence, keepdims=0)
    for output in by_class:
        op("Identity", scores, output=output)

    nodes, used = needed(nodes, set(outputs))  # Old exports have further outputs.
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
        raise CheckpointError(f"{path}: not a usable detector: {faults[0]}. Export it with no plugins.")
    return model


def _input(model: onnx.ModelProto) -> tuple[str, int, Size | None]:
    """Its name, its channels, and its rows and columns if they are fixed."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    shapes = [[axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][0] > 1 or shapes[0][1] not in (1, 3):
        raise ValueError(f"it takes {shapes}, not one image of 1×3×H×W")
    if inputs[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
        raise ValueError("its input is not float32")
    _, channels, rows, columns = shapes[0]
    return inputs[0].name, channels, (rows, columns) if rows > 0 and columns > 0 else None


def _literal(text: str) -> object:
    """Exporters write their metadata with ``str``."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"its class names, {text!r:.60}, cannot be read") from None


def _layout(found: NDArray[Any], canvas: Sequence[int]) -> tuple[bool, tuple[int, ...], int]:
    """Whether the output is anchor-based, its grids, and how many classes it has."""
    spans = combinations(range(len(_STRIDES) + 1), 2) if found.ndim == 3 else ()
    for (first, last), (classic, anchors) in product(spans, [(False, 1), *product([True], (3, 1, 2, 4))]):
        strides = tuple(stride for stride in _STRIDES[first:last] for _ in range(anchors))
        scores = (found.swapaxes(1, 2) if classic else found)[0, 4:]
        cells = sum((canvas[0] // stride) * (canvas[1] // stride) for stride in strides)
        # Rows of masks or of key points are not confidences.
        if cells == scores.shape[1] and len(scores) > classic and (np.abs(scores - 0.5) < 0.5001).all():
            return classic, strides, len(scores) - classic
    shape = "×".join(map(str, found.shape))
    raise ValueError(f"its output is {shape}, not each cell's box and its confidences from 0 to 1")


def _has_further_rows(model: onnx.ModelProto) -> bool:
    index = Index(model)
    joined = index.made_by(model.graph.output[0].name, "Concat")
    return joined is not None and not index.made_by(joined.input[-1], "Sigmoid")


def _family(model: onnx.ModelProto) -> str:
    """Of an anchor-free YOLO, by the layers that set each apart. Files and nodes get renamed."""
    index = Index(model)
    kinds = {node.op_type for node in index.nodes}
    if "MatMul" in kinds:  # Attention.
        if any(attribute(n, "group", 1) > 1 and 2 in attribute(n, "strides", ()) for n in index.nodes):
            return "yolov10"
        if "MaxPool" not in kinds:
            return "yolo12"
        # YOLO26 has no softmax over a box's distances, which a convolution would then sum.
        readers = (each for n in index.nodes if n.op_type == "Softmax" for each in _readers(index, n))
        return "yolo11" if "Conv" in readers else "yolo26"
    if "AveragePool" in kinds:
        return "yolov9"
    if "ConvTranspose" in kinds:
        return "yolov6"
    if not any(n.op_type == "MaxPool" and index.made_by(n.input[0], "MaxPool") for n in index.nodes):
        return "yolov3u"  # It has no SPPF.
    # YOLOv8 cuts an activation's channels in two.
    halves = any(n.op_type in ("Slice", "Split") and index.made_by(n.input[0], "Mul") for n in index.nodes)
    return "yolov8" if halves else "yolov5u"


def _readers(index: Index, node: onnx.NodeProto) -> Iterator[str]:
    """Their kinds, looking through transposes."""
    for reader in index.readers[node.output[0]]:
        yield from _readers(index, reader) if reader.op_type == "Transpose" else [reader.op_type]


def _is_plain_conv(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and all(a.i == 1 for a in node.attribute if a.name == "group")


def _keep_decoding_in_fp32(nodes: list[onnx.NodeProto]) -> None:
    """A box's distances come from a convolution after the last softmax. Earlier ones are attention's."""
    last = next(
        (
            node
            for node in reversed(nodes)
            if node.op_type in ("Softmax", "MatMul") and not node.name.startswith("radedge/")
        ),
        None,
    )
    decoded: set[str] = set()
    for node in nodes:
        if (node is last and node.op_type == "Softmax") or decoded.intersection(node.input):
            node.doc_string = KEEP_FP32
            decoded.update(node.output)
