"""A detector from an Ultralytics ``.pt`` file."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper

from radedge.errors import CheckpointError
from radedge.pipelines.dbt.settings import Detector
from radedge_build.dbt.detector import ASSUMED_LICENCE, PAPER_SIZE, Imported
from radedge_build.dbt.export_yolo import export_yolo
from radedge_build.dbt.load_yolo import load_yolo
from radedge_build.writer import weights_of

log = logging.getLogger(__name__)


def from_ultralytics(path: Path, size: int | None, licence: str | None) -> Imported:
    yolo = load_yolo(path)
    size = size or (yolo.trained_at if yolo.ours and isinstance(yolo.trained_at, int) else PAPER_SIZE)
    model, limit = yolo.model, (size, size)
    if isinstance(yolo.trained_at, int) and yolo.trained_at != size:
        log.warning(
            "%s records an image size of %d, and will run at %d. See --size.", path, yolo.trained_at, size
        )

    def original(image: NDArray[Any]) -> NDArray[Any]:
        with torch.no_grad():
            return np.asarray(
                model(torch.from_numpy(image).expand(-1, model.model[0].conv.in_channels, -1, -1))[0]
            )

    def export(name: str) -> onnx.ModelProto:
        try:
            original(np.zeros((1, 1, 64, 64), np.float32))  # Its tensors may not fit its layers.
            graph = export_yolo(model, name, limit)
        except (AttributeError, RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"{path}: not a YOLOv8 or YOLOv5u: {error}. Export it to ONNX instead."
            ) from None
        helper.set_model_props(graph, {"modules": json.dumps(yolo.tree)})
        return graph

    family = "yolov8" if any(type(layer).__name__ == "C2f" for layer in model.model) else "yolov5u"
    weights = weights_of(path, licence or yolo.licence or ASSUMED_LICENCE)
    strides = tuple(map(int, model.model[-1].stride))
    return Imported(path, Detector(family, weights, limit, False, strides), original, export)
