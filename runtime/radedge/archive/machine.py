"""This machine's workers: one for each GPU, or else for every few cores."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from radedge.archive.jobs import Recipe, Worker
from radedge.archive.process import Process
from radedge.cuda import driver
from radedge.engines.choice import choose
from radedge.errors import DeviceError
from radedge.volumes import usable_cores

_CORES = 4  # For each worker. Each holds its own model, so fewer would cost memory.
_MEMORY = 4 << 30  # For each worker. Full-size detectors with every shape of region take 3.3 GB in FP32.


class Machine:
    """``wanted`` workers, where 0 is this process itself; or as many as pay, up to ``most``."""

    def __init__(self, recipe: Recipe, wanted: int | None, most: int) -> None:
        self._workers: list[Worker]
        if wanted == 0:
            from radedge.archive.analyst import Analyst

            self._workers = [Analyst()]
            return
        if (wanted or most) <= 1:  # There is nothing to share out, so only the worker need open the device.
            self._workers = [Process("worker 1", None, recipe.device)]
            return
        place, cores = choose(recipe.device, recipe.engine), usable_cores()
        devices = _gpus() if place.gpu and ":" not in recipe.device else [place.device]
        fitting = len(devices) if place.gpu else min(cores // _CORES, _memory() // _MEMORY)
        number = wanted or max(min(fitting, most), 1)
        if number == 1:  # A lone worker may go on to the CPU if no engine works on the GPU.
            devices = [recipe.device]
        shares = [max(len(range(index, cores, number)), 1) for index in range(number)]
        self._workers = [
            Process(f"worker {index + 1}", share if number > 1 else None, devices[index % len(devices)])
            for index, share in enumerate(shares)
        ]

    def workers(self) -> list[Worker]:
        return self._workers

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _gpus() -> list[str]:
    found = []
    with suppress(DeviceError):
        for ordinal in count():
            driver.open_device(ordinal)
            found.append(f"cuda:{ordinal}")
    return found


def _memory() -> int:
    """A container may allow less than the machine has."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
