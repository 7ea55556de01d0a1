"""What a detector is to the build, whichever kind of file it came from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from radedge.pipelines.dbt.settings import Detector, detector_tensors
from radedge_build.graph import Axes
from radedge_calibration.lint import FREE_AXES

PAPER_SIZE = 1280
ASSUMED_LICENCE = "AGPL-3.0 (assumed, as for YOLOv5 and Ultralytics)"


@dataclass(frozen=True)
class Imported:
    path: Path
    settings: Detector
    original: Callable[[NDArray[Any]], NDArray[Any]]
    """From 1×1×H×W grey to 1×5×cells: centre x, centre y, width, height and confidence."""
    export: Callable[[str], onnx.ModelProto]
    """The graph, given its name."""


def free_tensors(name: str) -> tuple[dict[str, Axes], dict[str, Axes]]:
    (image,), (boxes, confidence) = detector_tensors(name, (0, 0), 0)
    rows, columns, cells = FREE_AXES
    return {image: (1, rows, columns)}, {boxes: (4, cells), confidence: (cells,)}
