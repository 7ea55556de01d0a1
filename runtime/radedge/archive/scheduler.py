"""Hands jobs to workers, and decides what a lost worker means for each."""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from radedge.archive.jobs import (
    Done,
    Loaded,
    More,
    RunConfig,
    Worker,
    WorkerKilledError,
    WorkerLostError,
    WorkerPool,
    WorkerStoppedError,
)
from radedge.core.results import Line, Unanswered
from radedge.errors import BundleError, DeviceError, MachineError, RadedgeError
from radedge.pipelines.base import Job

log = logging.getLogger(__name__)

_TRIES = 2  # A worker can be lost for reasons of its own, or through another job that it had.
_MORE, _MORE_SECONDS = "more", 0.05  # A busy worker's request for a further job, and how long it waits.

Loss = WorkerLostError | MachineError


class Scheduler:
    """Used from one thread. ``open_pool`` is called when a worker is first needed."""

    def __init__(
        self, config: RunConfig, open_pool: Callable[[], WorkerPool], beat: Callable[[int], None]
    ) -> None:
        self.config, self._open_pool, self._beat = config, open_pool, beat
        self._pool: WorkerPool | None = None
        self._waiting: deque[int] = deque()
        self._suspects: deque[int] = deque()  # They were on a worker that was lost, and now go one by one.
        self._losses: Counter[int] = Counter()
        self._busy: dict[str, dict[int, Job]] = {}
        self._further: dict[str, queue.SimpleQueue[Job]] = {}  # For busy workers that may take more.
        self._asking: set[str] = set()
        self._retired: dict[str, RadedgeError] = {}
        self._events: queue.SimpleQueue[tuple[str, Done | BaseException | str | None]] = queue.SimpleQueue()
        self._had_workers = True

    def __len__(self) -> int:
        """How many jobs are not done."""
        return len(self._waiting) + len(self._suspects) + sum(map(len, self._busy.values()))

    def load(self) -> Loaded:
        """On the first worker that can."""
        while True:
            for worker in self._usable():
                try:
                    return worker.load(self.config)
                except (DeviceError, BundleError) as error:
                    self._retire(worker.name, error)
            if not self._usable():
                time.sleep(0.2)

    def add(self, job: int) -> None:
        self._waiting.append(job)

    def dispatch(self, job_of: Callable[[int], Job | None]) -> None:
        """``job_of`` gives None for a job that is no longer wanted."""
        if not (self._waiting or self._suspects):
            return
        workers, chunk = self._usable(), self.config.pipeline.chunk(self.config.batch)
        for worker in (each for each in workers if each.name not in self._busy):
            if jobs := _take(self._suspects, 1, job_of):
                self._start(worker, jobs, None)
            elif jobs := _take(
                self._waiting, min(chunk, math.ceil(len(self._waiting) / len(workers))), job_of
            ):
                further = self._further[worker.name] = queue.SimpleQueue()
                self._start(worker, jobs, partial(self._more, worker.name, further))
        # While a suspect waits, workers run dry, so that one can take it alone.
        while self._asking and self._waiting and not self._suspects:
            name = self._asking.pop()
            room = 1 if self._further[name].empty() else 0
            for job in _take(self._waiting, room, job_of):
                self._busy[name][job.id] = job
                self._further[name].put(job)

    def collect(self, wait: float) -> Iterator[Done]:
        """What has been done, after waiting this long for something."""
        while True:
            try:
                name, event = self._events.get(timeout=wait)
            except queue.Empty:
                return
            wait = 0
            if isinstance(event, str):
                self._asking.add(name)
                continue
            if isinstance(event, Done):
                del self._busy[name][event.id]
                self._losses.pop(event.id, None)
                yield event
                continue
            left, further = self._busy.pop(name), self._further.pop(name, None)
            self._asking.discard(name)
            while further and not further.empty():  # It came too late for the worker to take it.
                self._waiting.appendleft(left.pop(further.get().id).id)
            if isinstance(event, Loss):
                yield from self._retry(name, event, left)
            elif isinstance(event, RadedgeError):  # Its device or its bundle is at fault.
                self._waiting.extendleft(reversed(left))
                self._retire(name, event)
            elif event is not None:
                raise event

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _workers(self) -> list[Worker]:
        self._pool = self._pool or self._open_pool()
        workers = list(self._pool.workers())
        if self._had_workers and not workers:
            log.warning("The cluster has no workers. Waiting for one.")
        self._had_workers = bool(workers)
        return workers

    def _usable(self) -> list[Worker]:
        """Raises the last fault once every worker that is there has had one."""
        present = self._workers()
        usable = [each for each in present if each.name not in self._retired]
        if present and not usable and not self._busy:
            raise next(reversed(self._retired.values()))
        return usable

    def _start(self, worker: Worker, jobs: list[Job], more: More | None) -> None:
        def watch() -> None:
            try:
                for done in worker.run(self.config, jobs, self._beat, more):
                    self._events.put((worker.name, done))
            except BaseException as error:
                self._events.put((worker.name, error))
            else:
                self._events.put((worker.name, None))

        self._busy[worker.name] = {job.id: job for job in jobs}
        threading.Thread(target=watch, daemon=True).start()

    def _more(self, name: str, further: queue.SimpleQueue[Job]) -> Job | None:
        """On the worker's thread, which may not read the ledger."""
        if further.empty():
            self._events.put((name, _MORE))
        with suppress(queue.Empty):
            return further.get(timeout=_MORE_SECONDS)
        return None

    def _retire(self, name: str, fault: RadedgeError) -> None:
        self._retired[name] = fault
        if any(each.name not in self._retired for each in self._workers()):
            log.warning("Going on without %s: %s", name, fault)

    def _retry(self, name: str, loss: Loss, jobs: dict[int, Job]) -> Iterator[Done]:
        outcomes = {job.id: _after_loss(job, loss, self._losses) for job in jobs.values()}
        again = [number for number, done in outcomes.items() if done is None]
        self._suspects.extend(again)
        if again and isinstance(loss, WorkerLostError):
            log.warning("%s %s. What it had is tried again, one input at a time.", name, loss)
        return filter(None, outcomes.values())


def run_with_retry(worker: Worker, config: RunConfig, job: Job) -> list[Line]:
    """One job's lines, for a caller with one worker. Raises ``MachineError`` if the job is to wait."""
    losses: Counter[int] = Counter()
    while True:
        try:
            (done,) = worker.run(config, [job], lambda count: None)
        except WorkerLostError as loss:
            if (outcome := _after_loss(job, loss, losses)) is None:
                log.warning("%s %s. It tries again.", worker.name, loss)
                continue
            done = outcome
        if done.machine_fault:
            raise MachineError(done.machine_fault)
        return done.lines


def _after_loss(job: Job, loss: Loss, losses: Counter[int]) -> Done | None:
    """The retry policy. Gives the job's outcome, or None if it is to be tried again."""
    if isinstance(loss, WorkerStoppedError):
        raise loss
    losses[job.id] += 1
    if losses[job.id] < _TRIES + isinstance(loss, WorkerKilledError):  # Nodes leave a cluster all the time.
        return None
    del losses[job.id]
    source = job.source
    if isinstance(loss, MachineError):
        return Done(job.id, [], machine_fault=f"{source}: {str(loss).removeprefix(f'{source}: ')}")
    if isinstance(loss, WorkerKilledError):
        return Done(job.id, [], machine_fault=f"{source}: its worker {loss}. Check the machine.")
    reason = f"{source}: the worker {loss} on it, and had been lost on it before. Export it again."
    return Done(job.id, [Unanswered.failure(source, reason).to_dict()])


def _take(numbers: deque[int], count: int, job_of: Callable[[int], Job | None]) -> list[Job]:
    jobs: list[Job] = []
    while numbers and len(jobs) < count:
        if job := job_of(numbers.popleft()):
            jobs.append(job)
    return jobs
