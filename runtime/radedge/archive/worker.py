"""The worker that holds the model and runs jobs on it, in whichever process it is."""

from __future__ import annotations

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from radedge.archive.jobs import Done, Loaded, More, RunConfig, WorkerStoppedError
from radedge.core.results import Line, Provenance, status_of
from radedge.errors import BundleError, DeviceError, InputError, MachineError, RadedgeError
from radedge.outputs.writer import Writer
from radedge.pipelines.base import Job
from radedge.pipelines.loading import load
from radedge.readers.faults import is_out_of_memory, reading

_LOOK_SECONDS = 0.01  # Between requests for a further job.
_PIECE = 1 << 20
_FILE_META = b"DICM\2\0\0\0UL\4\0"  # After a preamble of 128 bytes. The length of the group follows.


class InlineWorker:
    name = "this process"

    def __init__(self) -> None:
        self._model: Any = None
        self._closing = threading.Event()
        self._in_use = threading.Lock()

    def load(self, config: RunConfig) -> Loaded:
        if self._model is None:
            options = {"engine": config.engine, "batch": config.batch, **config.options}
            try:
                self._model = load(config.bundle, config.device, **options)
            except Exception as error:
                if isinstance(error, RadedgeError) or not is_out_of_memory(error):
                    raise
                raise DeviceError(f"{config.bundle}: memory ran out while loading it. Free some.") from None
        model, origin = self._model, self._model.provenance
        if origin.bundle_hash != config.bundle_hash:
            raise BundleError(f"{config.bundle}: the bundle changed during the run. Put the first one back.")
        pipeline = config.pipeline
        chosen = {name: getattr(model, name) for name in pipeline.left_to_model}
        options = {**config.options, "precision": origin.precision, **chosen}
        settings = pipeline.describe(model)
        settings |= {name: value for name, value in options.items() if name != "precision"}
        settings |= {"decision": origin.decision.to_dict()} if origin.decision else {}
        description = {"command": config.command, **origin.to_dict(), "settings": settings}
        description["model"] = model.bundle.model_hash
        return Loaded(options, description, pipeline.in_flight(model))

    def run(
        self, config: RunConfig, jobs: Sequence[Job], beat: Callable[[int], None], more: More | None = None
    ) -> Iterator[Done]:
        def go_on(count: int) -> None:
            if self._closing.is_set():
                raise WorkerStoppedError("was stopped")
            beat(count)

        def work(jobs: Sequence[Job]) -> Iterator[Done]:
            hasher = ThreadPoolExecutor(1, "radedge-hash")  # Beside inference, which does not wait for it.
            try:
                digests = {job.source: hasher.submit(digest, job.files, go_on) for job in jobs}
                writer = Writer(
                    Path(config.output),
                    {job.source: job.id for job in jobs},
                    config.pictures,
                    config.arrays,
                    config.dicom,
                    loaded.options,
                    lambda source: digests[source].result(),
                    review=config.pictures and config.review,
                )
                for job, lines in zip(
                    jobs, config.pipeline.run(self._model, jobs, writer, go_on), strict=True
                ):
                    if config.dicom and status_of(lines) == "declined":
                        _report_declined(writer, job, lines, self._model.provenance)
                    yield _done(job, lines, digests[job.source])
            except Exception as error:
                # A GPU that is full is its worker's fault, and another worker can take the jobs.
                on_gpu = isinstance(error, DeviceError) and self._model.target.gpu
                if on_gpu or isinstance(error, MachineError) or not is_out_of_memory(error):
                    raise
                raise MachineError("memory ran out. Free some, or use fewer --workers.") from None
            finally:
                hasher.shutdown(cancel_futures=True)

        with self._in_use:
            loaded = self.load(config)
            if loaded.in_flight > 1:
                yield from _overlapped(lambda job: list(work([job])), deque(jobs), more, loaded.in_flight)
            else:
                yield from work(jobs)

    def close(self) -> None:
        self._closing.set()
        with self._in_use:
            if self._model is not None:
                self._model.close()


def digest(files: Sequence[str], beat: Callable[[int], None] = lambda count: None) -> str:
    """Of DICOM, only the data set counts: the file meta information changes with each transfer."""
    content = hashlib.sha256()
    for name in files:
        for piece in _pieces(name):
            content.update(piece)
            beat(0)
    return content.hexdigest()


def _pieces(name: str) -> Iterator[bytes]:
    with reading(name), Path(name).open("rb") as file:
        piece = file.read(_PIECE)
        start = 144 + int.from_bytes(piece[140:144], "little")
        # A data set begins with group 8. If none is there the length is wrong, and the whole file counts.
        yield piece[start:] if piece[128:140] == _FILE_META and 8 in piece[start : start + 2] else piece
        while piece := file.read(_PIECE):
            yield piece


def _report_declined(writer: Writer, job: Job, lines: list[Line], origin: Provenance) -> None:
    first = next(line for line in lines if line["status"] == "declined")
    with suppress(InputError):  # The file has changed since it was read, which the run will notice.
        first |= writer.add_no_result(job.files, origin, "declined", first["reason"])


def _done(job: Job, lines: list[Line], hashing: Future[str]) -> Done:
    try:
        return Done(job.id, lines, hashing.result())
    except (InputError, MachineError) as error:  # Discovery could read it, so the disk has failed.
        return Done(job.id, lines, machine_fault=str(error))


def _overlapped(
    work: Callable[[Job], list[Done]], jobs: deque[Job], more: More | None, limit: int
) -> Iterator[Done]:
    """In order, so that a job which hangs soon holds up the rest, and the run's timeout notices."""
    under_way: deque[Future[list[Done]]] = deque()
    with ThreadPoolExecutor(limit, "radedge-job") as pool:
        while jobs or under_way:
            while len(under_way) < limit and (job := jobs.popleft() if jobs else more and more()):
                under_way.append(pool.submit(work, job))
            wait([under_way[0]], _LOOK_SECONDS if more and len(under_way) < limit else None)
            while under_way and under_way[0].done():
                yield from under_way.popleft().result()
