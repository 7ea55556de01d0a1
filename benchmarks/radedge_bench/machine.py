"""What a benchmark ran on."""

from __future__ import annotations

import os
import platform
from typing import Any

import torch

from radedge._version import __version__
from radedge.engines.choice import cpu_name, describe
from radedge.running.model import Model


def machine(model: Model) -> dict[str, Any]:
    gpu, engine = model.place
    return {
        "cpu": cpu_name(),
        "cpu_threads": os.cpu_count(),
        "gpu": gpu.name if gpu else None,
        "radedge": __version__,
        "engine": describe(engine, gpu),
        "baseline": f"PyTorch {torch.__version__}, "
        + ("TF32 convolutions" if gpu else f"{torch.get_num_threads()} threads"),
        "python": platform.python_version(),
    }
