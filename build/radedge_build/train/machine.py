"""Where and how a training runs, whatever its model."""

from __future__ import annotations

import ctypes
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from radedge.engines.selection import ordinal_of
from radedge.errors import DeviceError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Setup:
    output: Path
    device: torch.device
    seed: int
    force: bool

    @classmethod
    def of(cls, output: Path, device: str, seed: int, force: bool) -> Setup:
        """Also readies this process for training."""
        keep_freed_memory()
        return cls(output, _device(device), seed, force)


def _device(name: str) -> torch.device:
    ordinal = ordinal_of(name)
    if name != "cpu" and ordinal < torch.cuda.device_count():
        # With TF32, a prototype would not be the patch that the runtime computes.
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        return torch.device("cuda", ordinal)
    if name.startswith("cuda"):
        raise DeviceError(f"PyTorch has no GPU {ordinal}. Install its CUDA build, or use --device cpu.")
    return torch.device("cpu")


def keep_freed_memory() -> None:
    """For the rest of the process. glibc unmaps each large tensor, and BagNet then spends a third of
    its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
