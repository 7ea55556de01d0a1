"""A Dask cluster's workers. Each keeps one process with the model, just as this machine's do.

Tasks are pinned to workers, one at a time. Left to the scheduler, a worker with many threads would
be given as many tasks, which would all wait for its one model.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from radedge._version import __version__
from radedge.archive.jobs import Done, Loaded, More, RunConfig, WorkerKilledError, WorkerLostError
from radedge.archive.pool import ProcessWorker
from radedge.errors import DeviceError, RadedgeError, UsageError
from radedge.pipelines.base import Job

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _LOOK_SECONDS = 30, 1.0
_TASK_ROUNDS = 4

# On a worker: its process, by the token of the run that it serves.
_held: dict[str, ProcessWorker] = {}
_one_task = threading.Lock()


class ClusterPool:
    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
            from distributed.comm import addressing, registry
        except ModuleNotFoundError:
            raise UsageError("--scheduler needs Dask. Run: pip install 'radedge[cluster]'") from None
        self.address, self.token = address, uuid.uuid4().hex
        try:
            registry.get_backend(
                addressing.parse_address(address)[0]
            )  # A client with an unknown scheme never ends.
            self.client: Any = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError):
            raise UsageError(f"{address}: no Dask scheduler answers there. Check the address.") from None
        self._workers: list[_ClusterWorker] = []
        self.in_flight: dict[str, int] = {}
        """By worker, once it has loaded the model."""
        self._looked = -_LOOK_SECONDS

    def workers(self) -> list[_ClusterWorker]:
        if time.monotonic() > self._looked + _LOOK_SECONDS:
            try:
                present = self.client.nthreads()
            except Exception:
                raise UsageError(
                    f"{self.address}: the scheduler is gone. Start it, and run this command again to resume."
                ) from None
            self._workers = [_ClusterWorker(self, name, threads) for name, threads in sorted(present.items())]
            self._looked = time.monotonic()
        return self._workers

    def close(self) -> None:
        with suppress(Exception):  # The cluster may be gone.
            self.client.run(_release, self.token, on_error="ignore", callback_timeout=5)
        with suppress(Exception):
            self.client.close(timeout=5)


class _ClusterWorker:
    def __init__(self, cluster: ClusterPool, name: str, threads: int) -> None:
        self._cluster, self.name, self._threads = cluster, name, threads

    def load(self, config: RunConfig) -> Loaded:
        try:
            (loaded,) = self._call(config, None)
        except WorkerLostError as loss:
            raise DeviceError(f"{self.name} {loss} while loading the bundle. Check its log.") from None
        assert isinstance(loaded, Loaded)
        return loaded

    def run(
        self, config: RunConfig, jobs: Sequence[Job], beat: Callable[[int], None], more: More | None = None
    ) -> Iterator[Done]:
        # A task cannot be added to, so it gets enough jobs to keep the GPU busy for most of its time.
        jobs, in_flight = list(jobs), self._cluster.in_flight.get(self.name, 1)
        while more and in_flight > 1 and len(jobs) < _TASK_ROUNDS * in_flight and (job := more()):
            jobs.append(job)
        return self._call(config, jobs)

    def close(self) -> None:
        """The cluster releases all at once."""

    def _call(self, config: RunConfig, jobs: Sequence[Job] | None) -> Iterator[Any]:
        cluster = self._cluster
        task = _Task(cluster.token, self.name, self._threads, config, jobs)
        future = cluster.client.submit(task, key=f"radedge-{uuid.uuid4().hex}", workers=[self.name])
        try:
            answers, messages, error = self._wait(future)
        finally:
            future.release()
        for level, message in messages:
            log.log(level, "%s", message)
        for answer in answers:
            if isinstance(answer, Loaded):
                cluster.in_flight[self.name] = answer.in_flight
            if jobs is None or isinstance(answer, Done):
                yield answer
        if error:
            raise error

    def _wait(self, future: Any) -> Any:
        from distributed import TimeoutError as StillRunningError

        while any(worker.name == self.name for worker in self._cluster.workers()):
            try:
                return future.result(timeout=_LOOK_SECONDS)
            except StillRunningError:
                continue
            except CancelledError:
                break
            except Exception as error:
                if type(error).__name__ == "KilledWorker":
                    break
                raise DeviceError(
                    f"{self.name} cannot take the work ({error}). Install radedge {__version__} there."
                ) from None
        raise WorkerKilledError("left the cluster")


class _Task:
    """One opaque object, so that Dask neither searches the jobs for its own keys nor prints their paths."""

    def __init__(
        self, token: str, name: str, threads: int, config: RunConfig, jobs: Sequence[Job] | None
    ) -> None:
        self._token, self._name, self._threads, self._config, self._jobs = token, name, threads, config, jobs
        self._version = __version__

    def __call__(self) -> tuple[list[Any], list[tuple[int, str]], Exception | None]:
        answers: list[Any] = []
        messages: list[tuple[int, str]] = []
        if self._version != __version__:
            fault = f"{self._name} has radedge {__version__}. Install {self._version} there."
            return answers, messages, DeviceError(fault)
        with _one_task:
            for token in _held.keys() - {self._token}:  # Of a run that was killed.
                _release(token)
            process = _held.setdefault(self._token, ProcessWorker(self._name, self._threads))
            process.tell = lambda level, message: messages.append((level, message))
            try:
                answers.append(process.load(self._config))
                if self._jobs is not None:
                    answers.extend(process.run(self._config, self._jobs, lambda count: None))
            except (RadedgeError, OSError, WorkerLostError) as error:
                return answers, messages, error
        return answers, messages, None


def _release(token: str) -> None:
    if process := _held.pop(token, None):
        process.close()
