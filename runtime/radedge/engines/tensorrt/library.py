"""Finds a TensorRT that suits the GPU, and passes its messages on."""

from __future__ import annotations

import logging
from functools import cache
from importlib import import_module
from typing import Any

from radedge.cuda.driver import Device, is_jetson
from radedge.errors import DeviceError, UnavailableError

log = logging.getLogger(__name__)

OLDEST = (10, 3)
REMEDY = "Use another --engine, such as native."


def import_tensorrt(gpu: Device) -> Any:
    if trt := _imported("tensorrt", gpu):
        if tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
            raise UnavailableError(
                f"TensorRT {trt.__version__} is too old. Install 10.3 or later (JetPack 6.1)."
            )
        return trt
    target = "SM{}{}".format(*gpu.capability)
    if trt := _imported("tensorrt_rtx", gpu):
        if hasattr(trt.ComputeCapability, target):
            return trt
        raise UnavailableError(f"TensorRT-RTX has no code for {gpu.name} ({target}). {_remedy(gpu)}.")
    raise UnavailableError(f"TensorRT is not installed. {_remedy(gpu)}.")


def _imported(name: str, gpu: Device) -> Any:
    """None only if it is absent. One that is installed and broken gives its own cause."""
    try:
        return import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        lacks_dla = "libnvdla_compiler" in str(error)  # JetPack 6 links to it, and often leaves it out.
        remedy = "Run: sudo apt install nvidia-l4t-dla-compiler" if lacks_dla else _remedy(gpu)
        raise DeviceError(f"{name} is installed but cannot be imported ({error}). {remedy}.") from None


def _remedy(gpu: Device) -> str:
    if is_jetson(gpu):  # PyPI's wheels do not run there, and would hide JetPack's.
        return (
            "Use JetPack's TensorRT, not pip's: run `sudo apt install nvidia-jetpack`, "
            "and make the virtual environment with --system-site-packages"
        )
    return "Run: pip install " + ("'radedge[tensorrt]'" if gpu.cuda_version >= (13, 0) else "tensorrt-cu12")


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
