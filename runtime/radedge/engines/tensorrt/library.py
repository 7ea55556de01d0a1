"""Finds a TensorRT that suits the GPU, and passes its messages on."""

from __future__ import annotations

import logging
from functools import cache
from importlib import import_module
from typing import Any

from radedge.cuda.driver import Device
from radedge.errors import DeviceError

log = logging.getLogger(__name__)

OLDEST = (10, 3)


def import_tensorrt(gpu: Device) -> Any:
    # TensorRT-RTX has no code for Jetson or for data-centre GPUs.
    suits_rtx = not gpu.integrated and gpu.capability[0] not in (9, 10)
    for name in ("tensorrt", "tensorrt_rtx") if suits_rtx else ("tensorrt",):
        try:
            trt = import_module(name)
        except ModuleNotFoundError:
            continue
        if not is_rtx(trt) and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
            raise DeviceError(f"TensorRT {trt.__version__} is too old. Install 10.3 or later (JetPack 6.1).")
        return trt
    raise DeviceError(
        "TensorRT is not installed. Run: pip install 'radedge[tensorrt]'. "
        "On Jetson use JetPack's, from a virtual environment made with --system-site-packages."
    )


def describe_tensorrt(gpu: Device) -> str:
    trt = import_tensorrt(gpu)
    return f"{trt.__name__} {trt.__version__}"


def is_rtx(trt: Any) -> bool:
    return "rtx" in trt.__name__


@cache
def logger_of(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = "TensorRT gave no reason"

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message.strip().rstrip(".")
            log.debug("TensorRT: %s", message)

    return Logger()
