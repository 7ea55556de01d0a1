"""This machine's workers. Each is a process, so that a decoder which crashes or hangs costs nothing else."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, cast

from radedge.archive.jobs import (
    Done,
    Loaded,
    More,
    RunConfig,
    Worker,
    WorkerKilledError,
    WorkerLostError,
    WorkerStoppedError,
)
from radedge.archive.worker import InlineWorker
from radedge.cuda import driver
from radedge.engines.selection import choose
from radedge.errors import DeviceError, RadedgeError
from radedge.pipelines.base import Job
from radedge.system.cores import usable_cores

log = logging.getLogger(__name__)

T = TypeVar("T")

# With this process's search path, and not the working folder, which may be the archive.
_START = "import sys; sys.path[:] = sys.argv[2:]; from radedge.archive.pool import serve; serve()"
_THREAD_LIMITS = ("RADEDGE_THREADS", "OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_BEAT_SECONDS = 0.1
# No input causes these. SIGBUS comes from a mapped file whose disk has gone.
_OUTSIDE_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGBUS, signal.SIGXCPU)
_CORES = 4  # For each worker. Each holds its own model, so fewer would cost memory.
_MEMORY = 4 << 30  # For each worker. Full-size detectors with every shape of region take 3.3 GB in FP32.


class ProcessWorker:
    """Started on first use, and again after each loss. ``device`` replaces the config's."""

    def __init__(self, name: str, threads: int | None, device: str | None = None) -> None:
        self.name, self._threads, self._device = name, threads, device
        self.tell: Callable[[int, str], None] = log.log
        """Takes the process's messages, with their levels."""
        self._child: subprocess.Popen[bytes] | None = None
        self._loaded: Loaded | None = None
        self._lock, self._closed = threading.Lock(), False

    def load(self, config: RunConfig) -> Loaded:
        if self._child and self._child.poll() is not None:  # It ended while idle, which is no input's fault.
            self._stop()
        if self._loaded is None:
            self._start(config)
            try:  # Building engines can take any time.
                (self._loaded,) = self._ask(replace(config, device=self._device or config.device), None, None)
            except WorkerLostError as loss:
                raise DeviceError(
                    f"{config.bundle}: {self.name} {loss} while loading it. Check that it has enough memory."
                ) from None
        assert self._loaded is not None
        self._device = self._loaded.description["device"]  # After a loss, it must not fall back.
        return self._loaded

    def run(
        self, config: RunConfig, jobs: Sequence[Job], beat: Callable[[int], None], more: More | None = None
    ) -> Iterator[Done]:
        self.load(config)
        yield from self._ask(list(jobs), config.timeout, beat, more)

    def call(self, config: RunConfig, task: Callable[[Worker, RunConfig, Callable[[int], None]], T]) -> T:
        """Runs a task in the process. It is given the worker there, the config and the ``beat``."""
        self.load(config)
        (answer,) = self._ask(task, config.timeout, None)
        return cast(T, answer)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()
                self._child.wait()
                assert self._child.stdin
                self._child.stdin.close()

    def _start(self, config: RunConfig) -> None:
        limits = dict.fromkeys(_THREAD_LIMITS, str(self._threads)) if self._threads else {}
        self._pipe, theirs = Pipe()
        with self._lock, theirs:
            if self._closed:
                raise WorkerStoppedError("was stopped")
            try:
                self._child = subprocess.Popen(
                    [sys.executable, "-c", _START, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                    cwd=config.working_folder,
                    env=os.environ | limits,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the run, which then stops its workers.
                )
            except OSError as error:
                raise DeviceError(
                    f"{self.name} cannot start in {config.working_folder}: {error.strerror}. "
                    "Every worker must see the same folders."
                ) from None

    def _ask(
        self,
        request: object,
        timeout: float | None,
        beat: Callable[[int], None] | None,
        more: More | None = None,
    ) -> Iterator[Any]:
        try:
            self._pipe.send(request)
            heard = time.monotonic()
            while True:
                left = None if timeout is None else heard + timeout - time.monotonic()
                if (left is not None and left < 0) or not self._pipe.poll(left):
                    self._stop()
                    raise WorkerLostError(f"made no progress for {timeout:g} s")
                kind, content = self._pipe.recv()
                if kind == "more":  # Asking for work is no progress.
                    self._pipe.send(more and more())
                    continue
                if kind == "answer":
                    yield content
                elif kind == "beat" and beat:
                    beat(content)
                elif kind == "log":
                    self.tell(*content)
                elif kind == "end":
                    break
                heard = time.monotonic()
        except (EOFError, OSError):
            code = self._stop(wait=5)
            raise (WorkerStoppedError("was stopped") if self._closed else _loss(code)) from None
        if content is not None:
            self._stop()
            raise content

    def _stop(self, wait: float = 0) -> int | None:
        child, self._loaded = self._child, None
        assert child
        assert child.stdin
        with suppress(subprocess.TimeoutExpired):
            child.wait(wait)
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # One that is stuck on a dead disk cannot be killed.
            child.wait(5)
        child.stdin.close()
        self._pipe.close()
        self._child = None
        return child.returncode


def _loss(code: int | None) -> WorkerLostError:
    if not code or code > 0:
        return WorkerLostError(f"crashed (exit status {code})")
    if code == -signal.SIGKILL:
        return WorkerKilledError("was killed, perhaps for lack of memory")
    if -code in _OUTSIDE_SIGNALS:
        return WorkerKilledError(f"was ended ({signal.strsignal(-code)})")
    return WorkerLostError(f"crashed ({signal.strsignal(-code)})")


def serve() -> None:
    """The other end: a config comes first, and then lists of jobs or tasks."""
    pipe, lock, worker = Connection(int(sys.argv[1])), threading.Lock(), InlineWorker()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    unsent, due = 0, 0.0

    def send(kind: str, content: object) -> None:
        with lock:
            pipe.send((kind, content))

    def beat(count: int) -> None:
        nonlocal unsent, due
        with lock:
            unsent += count
            if time.monotonic() > due:
                pipe.send(("beat", unsent))
                unsent, due = 0, time.monotonic() + _BEAT_SECONDS

    def more() -> Job | None:
        send("more", None)
        job: Job | None = pipe.recv()
        return job

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send("log", (record.levelno, record.getMessage()))

    logging.getLogger("radedge").addHandler(Forward())
    logging.getLogger("radedge").setLevel(logging.INFO)
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        request = config = pipe.recv()
        while True:
            try:
                if isinstance(request, list):
                    for done in worker.run(config, request, beat, more):
                        send("answer", done)
                else:
                    send(
                        "answer", worker.load(config) if request is config else request(worker, config, beat)
                    )
            except (RadedgeError, OSError) as error:  # An input's own faults are answers.
                send("end", error)
            else:
                send("end", None)
            request = pipe.recv()


def _end_with_parent() -> None:
    """Or after ``kill -9`` it would go on writing pictures beside the next run."""
    os.read(0, 1)
    os._exit(1)


class LocalPool:
    """``wanted`` workers, where 0 is this process itself; or as many as pay, up to ``most``."""

    def __init__(self, config: RunConfig, wanted: int | None, most: int) -> None:
        self._workers: list[Worker]
        if wanted == 0:
            self._workers = [InlineWorker()]
            return
        if (wanted or most) <= 1:  # There is nothing to share out, so only the worker need open the device.
            self._workers = [ProcessWorker("worker 1", None, config.device)]
            return
        place, cores = choose(config.device, config.engine), usable_cores()
        devices = _gpus() if place.gpu and ":" not in config.device else [place.device]
        fitting = len(devices) if place.gpu else min(cores // _CORES, _memory() // _MEMORY)
        number = wanted or max(min(fitting, most), 1)
        if number == 1:  # A lone worker may go on to the CPU if no engine works on the GPU.
            devices = [config.device]
        shares = [max(len(range(index, cores, number)), 1) for index in range(number)]
        self._workers = [
            ProcessWorker(f"worker {index + 1}", share if number > 1 else None, devices[index % len(devices)])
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
