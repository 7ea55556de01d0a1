"""Takes the contenders through each measurement. Only one works at a time while a clock runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any

import numpy as np

from radedge.cuda.driver import Device
from radedge.system.cores import usable_cores
from radedge_bench.lineup import EAGER, OURS, TUNED, Entry
from radedge_bench.seat import Job, Lap, Seat
from radedge_bench.worker import FailedError, Worker
from radedge_calibration.timing import Laps

log = logging.getLogger(__name__)

_PAUSE = 0.02  # Lets the last contender's threads stop spinning.
_GRACE = 5.0


@dataclass
class Contender:
    entry: Entry
    worker: Worker | None = None
    failure: str = ""
    laps: list[Lap] = field(default_factory=list)
    traced: list[Lap] = field(default_factory=list)
    """The laps that have stages. In a CUDA graph, they are further ones."""
    figures: dict[str, Any] = field(default_factory=dict)

    def ask(self, method: str, *arguments: object, patience: float | None = None) -> Any:
        """None if it is out, or is so now. What it has done is kept."""
        try:
            return self.worker and self.worker.ask(method, *arguments, patience=patience)
        except FailedError as error:
            self.failure = str(error)
            log.warning("%s failed: %s", self.entry.name, error)
            self.leave()
            return None

    def leave(self, grace: float = 0) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.close(grace)


class Contest:
    def __init__(self, seat: type[Seat], job: Job, entries: Sequence[Entry], gpu: Device | None) -> None:
        self._seat, self._job, self._gpu = seat, job, gpu
        self.contenders = [Contender(entry) for entry in entries]
        self.reference: tuple[str, list[Any]] | None = None
        """Whose answers are taken for FP32's, and those."""

    @property
    def present(self) -> list[Contender]:
        return [each for each in self.contenders if each.worker]

    def get_ready(self, patience: float | None) -> None:
        def prepare(each: Contender) -> None:
            start, each.worker = time.perf_counter(), Worker(self._seat, self._job, each.entry)
            each.ask("get_ready", patience=patience)
            if each.worker:
                log.info("%s is ready after %.0f s", each.entry.name, time.perf_counter() - start)

        able = [each for each in self.contenders if not each.entry.missing]
        log.info("Preparing %s", ", ".join(each.entry.name for each in able))
        _side_by_side(prepare, able)

    def race(self, runs: int, block: int, budget: float | None, done: Callable[[], None]) -> None:
        """Turns of ``block`` runs. A longer turn starts with two more, which wake the GPU and the core."""
        for number, first in enumerate(range(0, runs, block)):
            order = self.present
            shift = number % max(len(order), 1)  # Nobody always goes first.
            for each in order[shift:] + order[:shift]:
                if budget is None or not each.laps or sum(lap.seconds for lap in each.laps) < budget:
                    time.sleep(_PAUSE)
                    traced = not self._replays(each)
                    laps = each.ask("turn", range(first, min(first + block, runs)), 2 * (block > 1), traced)
                    each.laps += laps or []
                    each.traced += laps if laps and traced else []
            done()
        for each in self.present:
            each.figures["peak_host_mib"] = each.ask("peak_mib")
            if self._replays(each):
                # The first run records the graph that has events in it.
                each.traced = (each.ask("turn", range(-1, min(runs, block)), 0, True) or [])[1:]

    def speed_up(self, each: Contender, other: Contender) -> float:
        """At the median. Inputs differ in size, so those that a budget kept from either are left out."""
        inputs, shared = len(self._job.inputs), min(len(each.laps), len(other.laps))

        def median(laps: list[Lap]) -> float:
            seconds = [lap.seconds for run, lap in enumerate(laps) if run % inputs < shared]
            return Laps[None](seconds).milliseconds()["p50"]

        return median(other.laps) / median(each.laps)

    def settle_reference(self, count: int) -> None:
        """The baseline's answers, or failing that those of the first contender in FP32."""
        for each in self.contenders:
            if each.entry.precision == "tf32" and each.entry.kind == EAGER:
                answers = each.ask("reference", count)
            else:
                answers = [lap.answer for lap in each.laps[:count] if each.entry.precision == "fp32"]
            if answers:
                self.reference = each.entry.name, answers
                return

    def stream(self, batches: Sequence[int], frames: int, seconds: float, patience: float | None) -> None:
        """Each size is prepared, and then timed in two turns of at least so many frames and seconds."""
        for batch in batches:
            # torch.compile would start again for each size.
            able = [each for each in self.present if batch == 1 or each.entry.kind != "compiled"]
            _side_by_side(methodcaller("ask", "stream", batch, batch, 0, patience=patience), able)
            totals = {each.entry: np.zeros(2) for each in able}
            for each in (*able, *reversed(able)):
                time.sleep(_PAUSE)
                totals[each.entry] += each.ask("stream", batch, frames, seconds) or 0
            for each in able:
                if each.worker:
                    count, took = totals[each.entry].tolist()
                    each.figures.setdefault("frames_per_second", {})[str(batch)] = count / took

    def dismiss(self) -> None:
        """What a process gives back is its peak on the GPU, since no contender frees memory as it goes."""
        for each in self.present:
            free = self._free_mib()
            each.leave(_GRACE)
            if self._gpu:
                time.sleep(0.1)  # The driver may free it just after the process has gone.
                each.figures["peak_gpu_mib"] = self._free_mib() - free

    def start_afresh(self, each: Contender, patience: float | None) -> None:
        job, start = replace(self._job, inputs=self._job.inputs[:1], nvtx=False), time.perf_counter()
        each.worker = Worker(self._seat, job, each.entry)
        each.ask("first_result", patience=patience)
        if each.worker:
            each.figures["start_up_seconds"] = time.perf_counter() - start
        each.leave(_GRACE)

    def close(self) -> None:
        for each in self.contenders:
            each.leave()

    def _replays(self, each: Contender) -> bool:
        """Whether a trace would change what is timed."""
        return self._job.on_gpu and each.entry.kind in (OURS, *TUNED)

    def _free_mib(self) -> float:
        if not self._gpu:
            return 0
        with self._gpu.current():
            return self._gpu.free_memory() / 2**20


def _side_by_side(prepare: Callable[[Contender], object], contenders: Sequence[Contender]) -> None:
    """Compiling takes minutes and few cores."""
    pool = ThreadPoolExecutor(max(usable_cores() - 1, 1))
    try:
        list(pool.map(prepare, contenders))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, the workers must be ended first.
