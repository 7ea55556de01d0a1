"""What a benchmark ran on."""

from __future__ import annotations

import os
import platform
from importlib.metadata import distributions
from typing import Any

import torch

from radedge._version import __version__
from radedge.execution.model import Model
from radedge.system.cores import cpu_name

_LIBRARIES = (
    "torch",
    "triton",
    "onnx",
    "openvino",
    "ultralytics",
    "tensorrt",
    "nvidia-cudnn",
    "nvidia-nvimg",
)


def machine(model: Model, threads: int) -> dict[str, Any]:
    gpu, engine = model.target
    installed = {str(each.name): each.version for each in distributions()}
    return {
        "cpu": cpu_name(),
        "cpu_threads": os.cpu_count(),
        "threads": threads,
        "load_before": os.getloadavg()[0],  # On a busy machine, threads that spin suffer most.
        "gpu": gpu.name if gpu else None,
        "radedge": __version__,
        "engine": engine.describe(gpu),
        "baseline": f"PyTorch {torch.__version__}, " + ("TF32 convolutions" if gpu else f"{threads} threads"),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(installed) if name.startswith(_LIBRARIES)},
    }
