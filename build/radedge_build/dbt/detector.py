"""A detector as the build sees it, and how an Ultralytics ``.pt`` file becomes one."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper

from radedge.core.geometry import Size
from radedge.errors import CheckpointError
from radedge.pipelines.dbt.settings import MAX_INPUT_SIDE, NMS, Detector, detector_tensors
from radedge_build.checkpoint import Notes
from radedge_build.dbt.yolo import load_yolo
from radedge_build.graph import Axes, Graph, for_grey, write_conv
from radedge_build.writer import weights_of
from radedge_calibration.lint import FREE_AXES

PAPER_SIZE = 1280
ASSUMED_LICENCE = "AGPL-3.0 (assumed, as for YOLOv5 and Ultralytics)"


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Imported:
    path: Path
    settings: Detector
    original: Callable[[NDArray[Any]], NDArray[Any]]
    """From 1×1×H×W grey to 1×(4+classes)×cells: centre x, centre y, width, height and confidences."""
    export: Callable[[str], onnx.ModelProto]
    """The graph, given its name."""
    confidence: float | None = None
    """This and ``nms_iou`` are the thresholds that were built into the file, if any."""
    nms_iou: float | None = None


def free_tensors(name: str, classes: int) -> tuple[dict[str, Axes], dict[str, Axes]]:
    (image,), outputs = detector_tensors(name, (0, 0), 0, classes)
    rows, columns, cells = FREE_AXES
    return {image: (1, rows, columns)}, {key: (*shape[:-1], cells) for key, shape in outputs.items()}


def class_names(recorded: object, count: int) -> tuple[str, ...]:
    """As ``Detector.classes``, from Ultralytics' ``names``. Raises ``ValueError`` if they do not fit."""
    names = dict(enumerate(recorded)) if isinstance(recorded, list) else recorded or {}
    if not isinstance(names, Mapping) or (names and set(map(str, names)) != set(map(str, range(count)))):
        raise ValueError(f"it scores {count} classes, but their names are {recorded!r:.60}")
    given = {int(number): str(name).strip() for number, name in names.items()}
    # Ultralytics names a class that has no name by its number.
    named = (given.get(n, "") if given.get(n, "") not in ("", str(n)) else f"class {n}" for n in range(count))
    return tuple(named) if count > 1 else ()


def input_size(path: Path, recorded: object, given: int | None, notes: Notes) -> int:
    """A slice's long side. A YOLO runs at any size, so one that is given is taken, with a warning."""
    size = None
    if recorded is not None:
        sides = list(map(int, re.findall(r"\d+", str(recorded))))
        if not 0 < max(sides, default=0) <= MAX_INPUT_SIDE and not given:
            raise CheckpointError(f"{path}: its image size, {recorded!r:.40}, cannot be used. Give --size.")
        size = -(-max(sides, default=0) // 32) * 32  # Ultralytics rounds up too.
    if size and given and size != given:
        log.warning("%s records an image size of %d, and will run at %d, as --size says.", path, size, given)
    facts = notes.given if given else notes.read if size else notes.assumed
    size = given or size or PAPER_SIZE
    facts.append(f"{path.name}: size {size}")
    return size


def from_ultralytics(
    path: Path, size: int | None, licence: str | None, notes: Notes, nms_free: bool = False
) -> Imported:
    yolo = load_yolo(path, nms_free)
    size = input_size(path, yolo.trained_at, size, notes)
    model, limit = yolo.model, (size, size)
    if yolo.averaged:
        notes.read.append(f"{path.name}: the weights under ema, as Ultralytics takes them")

    def original(image: NDArray[Any]) -> NDArray[Any]:
        with torch.no_grad():
            return np.asarray(
                model(torch.from_numpy(image).expand(-1, model.model[0].conv.in_channels, -1, -1))[0]
            )

    def unusable(error: Exception) -> CheckpointError:
        return CheckpointError(f"{path}: not a YOLO that radedge knows: {error}. Export it to ONNX instead.")

    def export(name: str) -> onnx.ModelProto:
        try:
            original(np.zeros((1, 1, 64, 64), np.float32))  # Its tensors may not fit its layers.
            graph = export_yolo(model, name, limit)
        except (AttributeError, RuntimeError, ValueError) as error:
            raise unusable(error) from None
        helper.set_model_props(graph, {"modules": json.dumps(yolo.tree)})
        return graph

    head, kinds = model.model[-1], {type(layer).__name__ for layer in model.model}
    try:
        classes, strides = class_names(yolo.names, head.nc), tuple(map(int, head.stride))
        latest = "yolo26" if head.reg_max == 1 else "yolo11"
    except (AttributeError, TypeError, ValueError) as error:
        raise unusable(error) from None
    blocks = {"C3k2": latest, "C2f": "yolov8", "C3": "yolov5u"}
    family = next((name for block, name in blocks.items() if block in kinds), "yolov3u")
    weights = weights_of(path, licence or yolo.licence or ASSUMED_LICENCE)
    settings = Detector(family, weights, limit, False, strides, classes, "none" if yolo.nms_free else NMS[0])
    return Imported(path, settings, original, export)


def export_yolo(model: Any, name: str, limit: Size) -> onnx.ModelProto:
    stem, *body, head = model.model
    inputs, outputs = free_tensors(name, head.nc if head.nc > 1 else 0)
    graph = Graph(name, model, inputs)
    made = [_conv(graph, next(iter(inputs)), stem, weight=for_grey(stem.conv))]
    for layer in body:
        if isinstance(layer.f, int):
            made.append(_layer(graph, made[layer.f], layer))
        else:
            made.append(graph.op("Concat", *(made[index] for index in layer.f), axis=layer.d))
    levels = [_level(graph, made[index], head, level, limit) for level, index in enumerate(head.f)]
    boxes, *logits = (graph.op("Concat", *parts, axis=-1) for parts in zip(*levels, strict=True))
    values = boxes, *(graph.op("Sigmoid", each) for each in logits)
    return graph.finish(dict(zip(outputs, values, strict=True)), outputs)


def _layer(graph: Graph, x: str, layer: Any) -> str:
    match type(layer).__name__:
        case "Conv" | "DWConv":
            return _conv(graph, x, layer)
        case "Conv2d":
            return write_conv(graph, x, layer, None)
        case "Sequential":
            for child in layer:
                x = _layer(graph, x, child)
            return x
        case "Bottleneck":
            y = _conv(graph, _conv(graph, x, layer.cv1), layer.cv2)
            return graph.op("Add", y, x) if layer.add else y
        case "C3" | "C3k":
            parts = [_layer(graph, _conv(graph, x, layer.cv1), layer.m), _conv(graph, x, layer.cv2)]
            return _conv(graph, graph.op("Concat", *parts, axis=1), layer.cv3)
        case "C2f" | "C3k2":
            # Two convolutions in place of one that is then split: a split of channels is a copy.
            parts = [_conv(graph, x, layer.cv1, part=(half, 2)) for half in (0, 1)]
            for child in layer.m:
                parts.append(_layer(graph, parts[-1], child))
            return _conv(graph, graph.op("Concat", *parts, axis=1), layer.cv2)
        case "C2PSA":
            kept, x = (_conv(graph, x, layer.cv1, part=(half, 2)) for half in (0, 1))
            return _conv(graph, graph.op("Concat", kept, _layer(graph, x, layer.m), axis=1), layer.cv2)
        case "PSABlock":
            for child in (layer.attn, layer.ffn):
                y = _layer(graph, x, child)
                x = graph.op("Add", y, x) if layer.add else y
            return x
        case "Attention":
            return _attention(graph, x, layer)
        case "SPPF":
            parts, side = [_conv(graph, x, layer.cv1)], layer.m.kernel_size
            for _ in range(getattr(layer, "n", 3)):
                parts.append(
                    graph.op(
                        "MaxPool", parts[-1], kernel_shape=[side] * 2, strides=[1, 1], pads=[side // 2] * 4
                    )
                )
            y = _conv(graph, graph.op("Concat", *parts, axis=1), layer.cv2)
            return graph.op("Add", y, x) if getattr(layer, "add", False) else y
        case "Upsample":
            scales = graph.floats([1, 1, layer.scale_factor, layer.scale_factor])
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return graph.op("Resize", x, "", scales, mode=layer.mode, **rule)
        case kind:
            raise ValueError(f"a {kind} layer cannot be exported")


def _conv(graph: Graph, x: str, unit: Any, **options: Any) -> str:
    y = write_conv(graph, x, unit.conv, getattr(unit, "bn", None), **options)
    activation = type(unit.act).__name__
    if activation == "SiLU":
        return graph.op("Mul", y, graph.op("Sigmoid", y))
    return graph.op("Relu", y) if activation == "ReLU" else y


def _attention(graph: Graph, x: str, layer: Any) -> str:
    """Every cell attends to every other. The scores and their softmax stay in FP32."""
    key, whole = layer.key_dim, 2 * layer.key_dim + layer.head_dim
    heads = graph.reshape(_conv(graph, x, layer.qkv), layer.num_heads, whole, -1)
    q, k, v = (graph.slice(heads, [2], *ends) for ends in ((0, key), (key, 2 * key), (2 * key, whole)))
    q = graph.transpose(graph.op("Mul", q, graph.floats([[[[layer.scale]]]])), 0, 1, 3, 2)
    weights = graph.op("Softmax", graph.op("MatMul", q, k), axis=3)
    mixed = graph.transpose(graph.op("MatMul", weights, graph.transpose(v, 0, 1, 3, 2)), 0, 1, 3, 2)
    shape = graph.op("Shape", x)
    mixed, v = (graph.op("Reshape", each, shape) for each in (mixed, v))
    return _conv(graph, graph.op("Add", mixed, _conv(graph, v, layer.pe)), layer.proj)


def _level(graph: Graph, x: str, head: Any, level: int, limit: Size) -> tuple[str, ...]:
    """One grid's boxes, best logits, and logits by class if it has several classes.

    From the first Reshape on, all stays in FP32.
    """
    stride, bins = int(head.stride[level]), head.reg_max
    odds = _layer(graph, x, head.cv2[level])
    if bins > 1:
        odds = graph.op("Softmax", graph.reshape(odds, 4, bins, -1), axis=2)
    # With one bin, as in YOLO26, the head gives the distances themselves.
    shares, lengths = graph.reshape(odds, 4 * bins, -1), np.arange(bins) if bins > 1 else np.ones(1)
    # The expected distances to the left, top, right and bottom become a centre and a size in one product.
    sides = np.array([[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]])
    offsets = graph.op("MatMul", graph.floats(np.kron(sides, lengths)[None] * stride), shares)

    logits = _layer(graph, x, head.cv3[level])
    # The cells' centres for the largest input, cut to the size of this one.
    centres = np.zeros((1, 4, limit[0] // stride, limit[1] // stride))
    centres[0, 1::-1] = (np.indices(centres.shape[2:]) + 0.5) * stride
    grid = graph.op("Gather", graph.op("Shape", logits), graph.ints(2, 3))
    cut = graph.op("Slice", graph.floats(centres), graph.ints(0, 0), grid, graph.ints(2, 3))
    boxes = graph.op("Add", offsets, graph.reshape(cut, 4, -1))
    if head.nc == 1:
        return boxes, graph.reshape(logits, -1)
    by_class = graph.reshape(logits, head.nc, -1)
    return boxes, graph.reduce("Max", by_class, 1, keep=False), by_class
