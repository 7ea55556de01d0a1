"""A detector from an ONNX file that YOLOv5 or Ultralytics exported."""

from __future__ import annotations

import logging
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
from radedge.engines.graphs import KEEP_FP32
from radedge.errors import CheckpointError
from radedge.pipelines.dbt.settings import USUAL_SLICE, Detector, detector_tensors
from radedge_build.checkpoint import Notes
from radedge_build.dbt.detector import ASSUMED_LICENCE, PAPER_SIZE, Imported, free_tensors, input_size
from radedge_build.graph import declare
from radedge_build.pickles import unreadable
from radedge_build.writer import weights_of
from radedge_calibration.graphs import OrtRunner
from radedge_calibration.lint import OPSET, lint

log = logging.getLogger(__name__)

_REMEDY = "Export a one-class YOLOv5, YOLOv5u or YOLOv8 detector in FP32, with dynamic shapes and no NMS."
_STRIDES = (4, 8, 16, 32, 64)


def from_onnx(path: Path, size: int | None, licence: str | None, notes: Notes) -> Imported:
    try:
        model = onnx.load(path, format="protobuf")
        runner = OrtRunner(model.SerializeToString())
    except Exception as error:  # Neither library's errors have a common base.
        raise unreadable(path, error) from None
    try:
        if any(node.op_type in ("NonMaxSuppression", "TopK") for node in model.graph.node):
            raise ValueError("it picks its own boxes")  # Its rows have six columns too, but other ones.
        image, channels, fixed = _input(model)

        def run(grey: NDArray[Any]) -> NDArray[Any]:
            try:
                return next(iter(runner({image: grey.repeat(channels, axis=1)}).values()))
            except Exception as error:
                raise ValueError(f"it does not run on an input of {grey.shape[2:]} ({error})") from None

        # A shape that every stride divides, and that is not square, so that a fixed grid shows.
        trial = fixed or (192, 320)
        classic, strides = _layout(run(np.zeros((1, 1, *trial), np.float32)).shape, trial)
    except ValueError as error:
        raise CheckpointError(f"{path}: not a usable detector: {error}. {_REMEDY}") from None

    def original(grey: NDArray[Any]) -> NDArray[Any]:
        found = run(grey).swapaxes(1, 2) if classic else run(grey)
        return np.concatenate([found[:, :4], found[:, 4:].prod(axis=1, keepdims=True)], axis=1)

    recorded = {entry.key: entry.value for entry in model.metadata_props}
    if fixed:
        notes.read.append(f"{path.name}: a fixed size of {fixed[0]}×{fixed[1]}")
        size = size or PAPER_SIZE
    else:
        size = input_size(path, recorded.get("imgsz"), size, notes)
    stated = recorded.get("license")
    family = "yolov5" if classic else "yolov8" if _has_c2f(model) else "yolov5u"
    settings = Detector(
        family, weights_of(path, licence or stated or ASSUMED_LICENCE), (size, size), False, strides
    )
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
    return Imported(path, settings, original, partial(adapt, path, model, settings))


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


def _layout(shape: tuple[int, ...], canvas: Size) -> tuple[bool, tuple[int, ...]]:
    """Whether the output is anchor-based, and its grids."""
    classic = len(shape) == 3 and shape[2] == 6
    if classic or (len(shape) == 3 and shape[1] == 5):
        for (first, last), anchors in product(
            combinations(range(len(_STRIDES) + 1), 2), (3, 1, 2, 4) if classic else (1,)
        ):
            strides = tuple(stride for stride in _STRIDES[first:last] for _ in range(anchors))
            if sum((canvas[0] // s) * (canvas[1] // s) for s in strides) == shape[1 if classic else 2]:
                return classic, strides
    raise ValueError(f"its output is {'×'.join(map(str, shape))}, not 1×5×cells or 1×(3·cells)×6")


def _has_c2f(model: onnx.ModelProto) -> bool:
    """Only YOLOv8 cuts an activation's channels in two."""
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    return any(
        node.op_type in ("Slice", "Split") and makers.get(node.input[0]) == "Mul" for node in model.graph.node
    )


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
