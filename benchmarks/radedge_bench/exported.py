"""The researcher's program, with Ultralytics' own OpenVINO or TensorRT export as its detectors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from radedge.bundle import Bundle, GraphFile
from radedge.core.geometry import Size
from radedge.pipelines.dbt.settings import Detector
from radedge_bench.researcher import Array, Researcher, open_yolo, read_in_parallel
from radedge_build.dbt.build import restore_yolo
from radedge_build.dbt.yolo import import_ultralytics


class Exported(Researcher):
    """It also has radedge's decoders. Each shape of slice gets its own export, with the least padding."""

    def __init__(self, bundle: Bundle, device: str, precision: str) -> None:
        self._precision = precision
        super().__init__(bundle, device)
        self.read = read_in_parallel

    def _detector(self, graph: GraphFile, detector: Detector) -> Callable[[Array], Array]:
        if (model := restore_yolo(graph)) is None:
            raise ValueError("Ultralytics cannot export a detector that came as ONNX")

        @cache
        def for_canvas(canvas: Size) -> Callable[[Array], Array]:
            with TemporaryDirectory() as folder, ExitStack() as stack:
                options: dict[str, Any] = {"format": "openvino"}
                if self._device == "cpu":
                    stack.enter_context(_openvino_in(self._precision))
                else:
                    options = {"format": "engine", "simplify": False, "quantize": int(self._precision[2:])}
                path = open_yolo(model, Path(folder)).export(imgsz=canvas, device=self._device, **options)
                detect = self._predictor(import_ultralytics().YOLO(path, task="detect"), canvas)
                detect(np.zeros((*canvas, 3), np.uint8))  # It loads the export only now.
            return detect

        return lambda image: for_canvas(detector.canvas(image.shape[:2]))(image)


def _openvino_in(precision: str) -> Any:
    """Gives OpenVINO its converter, with no telemetry. Left alone it would use BF16 wherever it can."""
    from radedge.engines.openvino.compiling import import_openvino

    openvino = import_openvino()
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    core = openvino.Core()
    core.set_property("CPU", {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f")})
    convert = import_module("openvino.tools.ovc").convert_model
    return patch.multiple(openvino, create=True, convert_model=convert, Core=lambda: core)
