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

from radedge.core.geometry import Size
from radedge.errors import CheckpointError
from radedge.pipelines.dbt.settings import USUAL_SLICE, Detector
from radedge_build.dbt.adapt_onnx import adapt
from radedge_build.dbt.detector import ASSUMED_LICENCE, Imported
from radedge_build.pickles import unreadable
from radedge_build.writer import weights_of
from radedge_calibration.graphs import OrtRunner

log = logging.getLogger(__name__)

_REMEDY = "Export a one-class YOLOv5, YOLOv5u or YOLOv8 detector in FP32, with dynamic shapes and no NMS."
_STRIDES = (4, 8, 16, 32, 64)


def from_onnx(path: Path, size: int, licence: str | None) -> Imported:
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

    stated = {entry.key: entry.value for entry in model.metadata_props}.get("license")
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
