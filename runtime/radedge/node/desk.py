"""Takes one bundle's jobs from the spool to its worker, and puts back their results."""

from __future__ import annotations

import logging
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from radedge.archive.jobs import RunConfig, Worker
from radedge.archive.scheduler import run_with_retry
from radedge.errors import InputError, WrongKindError
from radedge.node.instances import COMMANDS, SERIES, kind_of
from radedge.node.spool import Spool, images_of
from radedge.pipelines.base import Job
from radedge.readers import InputFile
from radedge.readers.series import SeriesGrouper

log = logging.getLogger(__name__)

_LATE = "Other slices of this series came earlier and have their own report, so this may be part of a volume."


class Desk:
    """A series is taken once no slice of it has come for ``settle`` seconds."""

    def __init__(
        self, config: RunConfig, worker: Worker, spool: Spool, settle: float, stopping: threading.Event
    ) -> None:
        self._config, self._worker, self._spool = config, worker, spool
        self._settle, self._stopping = settle, stopping
        self._opened = time.time()  # No slice could come while the node was down.
        self._job: Path | None = None

    def step(self) -> bool:
        """Whether there was a job. After an error that is not the job's fault, it waits for another turn."""
        if self._job and self._job.exists():
            self._spool.give_back(self._job)
        self._job = None
        for changed, waiting in self._spool.waiting():
            kind = kind_of(waiting)
            # A clock that was set back must not hold a series until it catches up.
            settled = kind != SERIES or abs(time.time() - max(changed, self._opened)) >= self._settle
            if COMMANDS.get(kind) == self._config.command and settled:
                self._job = self._spool.take(waiting)
                self._do(self._job)
                return True
        return False

    def _do(self, job: Path) -> None:
        output = Path(self._config.output)
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(mode=0o700)
        results: list[Path] = []
        failures: list[tuple[Sequence[str], str]] = []
        for task, fault in self._tasks(job):
            lines = [] if fault else run_with_retry(self._worker, self._config, task)
            if names := next((line["dicom"] for line in lines if line.get("dicom")), None):
                results += [output / name for name in names]
                log.info("%s: analysed, with %d objects to deliver", job.name, len(names))
            else:
                causes = (line.get("reason") or line.get("no_dicom") for line in lines)
                failures.append((task.files, fault or next(filter(None, causes))))
        for files, reason in failures:
            failed = self._spool.set_aside(job, list(map(Path, files)), reason)
            log.warning("%s: failed: %s It is kept in %s", job.name, reason.replace(f"{job}/", ""), failed)
        self._spool.post(job, results)

    def _tasks(self, job: Path) -> Iterator[tuple[Job, str | None]]:
        """Each image or volume, and why it cannot be analysed. A series may hold several views."""
        if self._config.command == "classify":
            yield from ((Job(0, [str(image)]), None) for image in images_of(job))
            return
        pool, late = SeriesGrouper(), [_LATE] * self._spool.was_reported(job)
        outcomes = [each for image in images_of(job) for each in pool.add(InputFile(image, False))]
        for number, (found, volume, members) in enumerate((*outcomes, *pool.close())):
            files = list(map(str, members or [found.path]))
            if isinstance(volume, WrongKindError):
                log.info("%s: ignored %s", job.name, str(volume).replace(f"{job}/", ""))
            elif isinstance(volume, InputError):
                yield Job(number, files), str(volume)
            else:
                yield Job(number, files, volume.laterality, [*volume.notes, *late]), None
