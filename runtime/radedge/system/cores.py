"""This machine's processor."""

from __future__ import annotations

import os
import platform
import re
from functools import cache
from pathlib import Path

_INSTRUCTIONS = {
    "AVX2": {"avx2"},
    "AVX-512": {"avx512f"},
    "VNNI": {"avx512_vnni", "avx_vnni"},
    "BF16": {"avx512_bf16"},
    "AMX": {"amx_int8"},
}


def usable_cores() -> int:
    """Those that this process may use, which a container or a scheduler can limit.

    A run that shares a machine between workers gives each its number in ``RADEDGE_THREADS``.
    """
    if (share := os.environ.get("RADEDGE_THREADS", "")).isdecimal():
        return max(int(share), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def cpu_info() -> tuple[str, str]:
    """The CPU's name and its flags, as far as the system tells them."""
    path = Path("/proc/cpuinfo")
    info = path.read_text() if path.exists() else ""
    named, flags = (
        re.search(r"model name\s*: (.+)", info),
        re.search(r"(?m)^(?:flags|Features)\s*: (.+)", info),
    )
    return named[1] if named else platform.machine(), flags[1] if flags else ""


def cpu_name() -> str:
    """With the instructions that decide its speed, since virtual machines name only the family."""
    name, flags = cpu_info()
    has = ", ".join(each for each, marks in _INSTRUCTIONS.items() if marks.intersection(flags.split()))
    return name + (f" ({has})" if has else "")
