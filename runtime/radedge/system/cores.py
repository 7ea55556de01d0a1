"""This machine's processor."""

from __future__ import annotations

import os


def usable_cores() -> int:
    """Those that this process may use, which a container or a scheduler can limit.

    A run that shares a machine between workers gives each its number in ``RADEDGE_THREADS``.
    """
    if (share := os.environ.get("RADEDGE_THREADS", "")).isdecimal():
        return max(int(share), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
