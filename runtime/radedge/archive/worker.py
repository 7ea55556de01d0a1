"""The worker that does the work, in whichever process it is."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from radedge.archive.duplicates import digest
from radedge.archive.jobs import Done, Loaded, More, RunConfig, WorkerStoppedError
from radedge.errors import BundleError
from radedge.outputs.writer import Writer
from radedge.pipelines.base import Job
from radedge.pipelines.loading import load

_LOOK_SECONDS = 0.01  # Between requests for a further job.


class InlineWorker:
    name = "this process"

    def __init__(self) -> None:
        self._model: Any = None
        self._closing = threading.Event()
        self._in_use = threading.Lock()

    def load(self, config: RunConfig) -> Loaded:
        if self._model is None:
            options = {"engine": config.engine, "batch": config.batch, **config.options}
            self._model = load(config.bundle, config.device, **options)
        model, origin = self._model, self._model.provenance
        if origin.bundle_hash != config.bundle_hash:
            raise BundleError(f"{config.bundle}: the bundle changed during the run. Put the first one back.")
        pipeline = config.pipeline
        options = {**config.options, "precision": origin.precision, **pipeline.chosen(model)}
        settings = pipeline.describe(model)
        settings |= {name: value for name, value in options.items() if name != "precision"}
        description = {"command": config.command, **origin.to_dict(), "settings": settings}
        return Loaded(options, description, pipeline.in_flight(model))

    def run(
        self, config: RunConfig, jobs: Sequence[Job], beat: Callable[[int], None], more: More | None = None
    ) -> Iterator[Done]:
        def go_on(count: int) -> None:
            if self._closing.is_set():
                raise WorkerStoppedError("was stopped")
            beat(count)

        def work(jobs: Sequence[Job]) -> Iterator[Done]:
            # Hashed first, so that a file which changes while it is analysed cannot keep its result.
            digests = {job.source: digest(list(map(Path, job.files)), go_on) for job in jobs}
            numbers, wanted = (
                {job.source: job.id for job in jobs},
                (config.pictures, config.arrays, config.dicom),
            )
            writer = Writer(Path(config.output), numbers, *wanted, loaded.options, digests.get)
            for job, lines in zip(jobs, config.pipeline.run(self._model, jobs, writer, go_on), strict=True):
                yield Done(job.id, lines, digests[job.source])

        with self._in_use:
            loaded = self.load(config)
            if loaded.in_flight > 1:
                yield from _overlapped(lambda job: next(work([job])), deque(jobs), more, loaded.in_flight)
            else:
                yield from work(jobs)

    def close(self) -> None:
        self._closing.set()
        with self._in_use:
            if self._model is not None:
                self._model.close()


def _overlapped(
    work: Callable[[Job], Done], jobs: deque[Job], more: More | None, limit: int
) -> Iterator[Done]:
    """In order, so that a job which hangs soon holds up the rest, and the run's timeout notices."""
    under_way: deque[Future[Done]] = deque()
    with ThreadPoolExecutor(limit, "radedge-volume") as pool:
        while jobs or under_way:
            while len(under_way) < limit and (job := jobs.popleft() if jobs else more and more()):
                under_way.append(pool.submit(work, job))
            wait([under_way[0]], _LOOK_SECONDS if more and len(under_way) < limit else None)
            while under_way and under_way[0].done():
                yield under_way.popleft().result()
