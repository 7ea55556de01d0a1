"""Takes the contenders through each measurement. Only one works at a time while a clock runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from radedge.cuda.driver import Device
from radedge.system.cores import usable_cores
from radedge_bench.contender import EAGER, OURS, TUNED, Contender, FailedError, Job, Program, Run, Worker

log = logging.getLogger(__name__)

_PAUSE = 0.02  # Lets the last contender's threads stop spinning.
_GRACE = 5.0
BUSY = 0.1  # Above this share for other programs, times cannot be trusted.


class LoadMeter:
    """The load average cannot tell the contenders' own work from that of other programs."""

    def __init__(self) -> None:
        self._start = self._read()

    def share(self) -> float:
        """Since it was made. It is 0 for the first second, as the kernel counts in ticks."""
        others, total = self._read() - self._start
        return max(float(others / total), 0.0) if total >= (psutil.cpu_count() or 1) else 0.0

    @staticmethod
    def _read() -> NDArray[np.float64]:
        machine, own = psutil.cpu_times(), 0.0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                own += sum(process.cpu_times()[:4])  # With its children that have ended.
        # Time that a hypervisor gave to a neighbour counts as another program's.
        busy = machine.user + machine.nice + machine.system + getattr(machine, "steal", 0)
        return np.array([busy - own, busy + machine.idle + getattr(machine, "iowait", 0)])


@dataclass
class Trial:
    """One contender's process, and what has been measured of it."""

    contender: Contender
    worker: Worker | None = None
    failure: str = ""
    runs: list[Run] = field(default_factory=list)
    traced: list[Run] = field(default_factory=list)
    """The runs that have stages. In a CUDA graph, they are further ones."""
    figures: dict[str, Any] = field(default_factory=dict)

    def ask(self, method: str, *arguments: object, patience: float | None = None) -> Any:
        """None if it fails, or has failed before. What was measured until then is kept."""
        try:
            return self.worker and self.worker.ask(method, *arguments, patience=patience)
        except FailedError as error:
            self.failure = str(error)
            log.warning("%s failed: %s", self.contender.name, error)
            self.stop()
            return None

    def stop(self, grace: float = 0) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.close(grace)


class Trials:
    def __init__(
        self, program: type[Program], job: Job, contenders: Sequence[Contender], gpu: Device | None
    ) -> None:
        self._program, self._job, self._gpu = program, job, gpu
        self.all = [Trial(contender) for contender in contenders]
        self.reference: tuple[str, list[Any]] | None = None
        """The contender whose answers stand for FP32's, and its answers."""
        self.other_load = 0.0
        """The share of the machine's CPU time that other programs took during the timed runs."""

    @property
    def active(self) -> list[Trial]:
        return [each for each in self.all if each.worker]

    def get_ready(self, patience: float | None) -> None:
        def prepare(each: Trial) -> None:
            start, each.worker = time.perf_counter(), Worker(self._program, self._job, each.contender)
            each.ask("get_ready", patience=patience)
            if each.worker:
                log.info("%s is ready after %.0f s", each.contender.name, time.perf_counter() - start)

        able = [each for each in self.all if not each.contender.missing]
        log.info("Preparing %s", ", ".join(each.contender.name for each in able))
        _side_by_side(prepare, able)

    def time_runs(self, count: int, block: int, budget: float | None, done: Callable[[], None]) -> None:
        """Turns of ``block`` runs. A longer turn starts with two more, which wake the GPU and the core."""
        meter = LoadMeter()
        for number, first in enumerate(range(0, count, block)):
            order = self.active
            shift = number % max(len(order), 1)  # Nobody always goes first.
            for each in order[shift:] + order[:shift]:
                if budget is None or not each.runs or sum(run.seconds for run in each.runs) < budget:
                    time.sleep(_PAUSE)
                    traced = not self._replays(each)
                    runs = each.ask("turn", range(first, min(first + block, count)), 2 * (block > 1), traced)
                    each.runs += runs or []
                    each.traced += runs if runs and traced else []
            was_quiet, self.other_load = self.other_load <= BUSY, meter.share()
            if was_quiet and self.other_load > BUSY:
                log.warning("Other programs are using %.0f%% of the CPU.", 100 * self.other_load)
            done()
        for each in self.active:
            each.figures["peak_host_mib"] = each.ask("peak_mib")
            if self._replays(each):
                # The first run records the graph that has events in it.
                each.traced = (each.ask("turn", range(-1, min(count, block)), 0, True) or [])[1:]

    def choose_reference(self, count: int) -> None:
        """The baseline's answers, or failing that those of the first contender in FP32."""
        for each in self.all:
            if each.contender.precision == "tf32" and each.contender.kind == EAGER:
                answers = each.ask("reference", count)
            else:
                exact = each.contender.precision == "fp32" and not each.contender.defaults
                answers = [run.answer for run in each.runs[:count] if exact]
            if answers:
                self.reference = each.contender.name, answers
                return

    def stream(self, batches: Sequence[int], frames: int, seconds: float, patience: float | None) -> None:
        """Each size is prepared, and then timed in two turns of at least so many frames and seconds."""
        for batch in batches:
            # torch.compile would start again for each size.
            able = [each for each in self.active if batch == 1 or each.contender.kind != "compiled"]
            _side_by_side(methodcaller("ask", "stream", batch, batch, 0, patience=patience), able)
            totals = {each.contender: np.zeros(2) for each in able}
            for each in (*able, *reversed(able)):
                time.sleep(_PAUSE)
                totals[each.contender] += each.ask("stream", batch, frames, seconds) or 0
            for each in able:
                if each.worker:
                    count, took = totals[each.contender].tolist()
                    each.figures.setdefault("frames_per_second", {})[str(batch)] = count / took

    def stop(self) -> None:
        """What a process gives back is its peak on the GPU, since no contender frees memory as it goes."""
        for each in self.active:
            free = self._free_mib()
            each.stop(_GRACE)
            if self._gpu:
                time.sleep(0.1)  # The driver may free it just after the process has gone.
                each.figures["peak_gpu_mib"] = self._free_mib() - free

    def time_start_up(self, each: Trial, patience: float | None) -> None:
        job, start = replace(self._job, inputs=self._job.inputs[:1], nvtx=False), time.perf_counter()
        each.worker = Worker(self._program, job, each.contender)
        each.ask("first_result", patience=patience)
        if each.worker:
            each.figures["start_up_seconds"] = time.perf_counter() - start
        each.stop(_GRACE)

    def close(self) -> None:
        for each in self.all:
            each.stop()

    def _replays(self, each: Trial) -> bool:
        """Whether a trace would change what is timed."""
        return self._job.on_gpu and each.contender.kind in (OURS, *TUNED)

    def _free_mib(self) -> float:
        if not self._gpu:
            return 0
        with self._gpu.current():
            return self._gpu.free_memory() / 2**20


def _side_by_side(prepare: Callable[[Trial], object], trials: Sequence[Trial]) -> None:
    """Compiling takes minutes and few cores."""
    pool = ThreadPoolExecutor(max(usable_cores() - 1, 1))
    try:
        list(pool.map(prepare, trials))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, the workers must be ended first.
