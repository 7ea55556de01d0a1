"""One command's run over its inputs: begun, or taken up where the last one stopped."""

from __future__ import annotations

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from radedge.archive.jobs import RunConfig, WorkerPool
from radedge.archive.ledger import Ledger
from radedge.archive.records import Records
from radedge.archive.resume import Resumer, UnfinishedPaths, adopt, empty_inputs, request_of, walk
from radedge.archive.scheduler import Scheduler
from radedge.core.results import Line
from radedge.errors import RadedgeError, UsageError
from radedge.outputs.folder import LEDGER, RunFolder
from radedge.pipelines.base import Input
from radedge.readers import FilePaths

log = logging.getLogger(__name__)

_WALK_SECONDS = 0.02  # Between looks at the workers.
_MOST_WORKERS = 256


class Watcher(Protocol):
    def started(self, description: Mapping[str, Any], *, resumed: bool) -> None: ...

    def finished(self, lines: Sequence[Line]) -> None:
        """An input's outcome is in the ledger."""

    def beat(self, count: int) -> None:
        """Further frames or slices are done. Any thread may call it."""

    def stand(self, done: int, left: int, *, walking: bool) -> None:
        """How many jobs the workers have done and have left."""


@dataclass(frozen=True)
class Summary:
    tally: Counter[tuple[str, str]]
    """Lines by status and cause, over all of this command's inputs."""
    earlier: int
    """Inputs that an earlier run had done."""


@dataclass(frozen=True)
class Run:
    config: RunConfig
    inputs: Sequence[Path]
    table: FilePaths | None = None
    workers: int | None = None
    scheduler: str | None = None
    force: bool = False
    retry: bool = False

    def __call__(self, folder: RunFolder, watcher: Watcher) -> Summary:
        if self.force and not any(os.path.exists(path) for path in self.inputs):  # noqa: PTH110 (it never raises)
            raise UsageError(
                f"{self.inputs[0]}: no such file or folder, so nothing was replaced. Check the path."
            )
        with ExitStack() as stack:
            scheduler = Scheduler(self.config, lambda: self._pool(folder), watcher.beat)
            try:
                ledger = self._open(folder, scheduler, watcher, stack)
                promises = UnfinishedPaths(ledger, self.inputs, folder)
                records = Records(folder, ledger, watcher.finished, promises.make)
                resumer = Resumer(records, retry=self.retry)
                try:
                    self._work(self._survey(folder, resumer, ledger), resumer, records, scheduler, watcher)
                    resumer.sweep(ledger.get("description")["working_folder"])
                except BaseException:
                    scheduler.close()
                    with suppress(OSError, RadedgeError):  # The first fault is the one to tell.
                        records.publish(complete=False)
                    raise
            finally:
                scheduler.close()
            if owed := promises.keep():
                log.warning(
                    "The folder is not complete: an earlier command did not finish %s. Run that again.",
                    owed[0],
                )
            records.publish(complete=not owed)
            tally: Counter[tuple[str, str]] = Counter()
            for entries in ledger.tallies(resumer.seen):
                tally.update({(status, cause): count for (status, cause), count in entries})
            return Summary(tally, sum(ledger.row(n) is not None for n in resumer.seen - resumer.fresh))

    def _open(self, folder: RunFolder, scheduler: Scheduler, watcher: Watcher, stack: ExitStack) -> Ledger:
        """Nothing is made or replaced until the model has loaded. A finished run needs no model."""

        def open_ledger() -> Ledger:
            return stack.enter_context(closing(Ledger(folder.path / LEDGER)))

        ledger = open_ledger() if (folder.path / LEDGER).exists() else None
        stored = ledger.get("request") if ledger and not self.force else None
        if not self.force:
            folder.check_continues(has_ledger=stored is not None)
        if ledger and stored:
            scheduler.config = adopt(self.config, self.table, stored, folder.path)
        else:
            loaded = scheduler.load()
            scheduler.config = replace(self.config, options=loaded.options)
            folder.make()
            ledger = ledger or open_ledger()
            if not self.force:  # Another run may have come and gone meanwhile.
                folder.check_continues(has_ledger=False)
            ledger.clear()
            folder.clear()
            with ledger.transaction():
                ledger.set("request", request_of(scheduler.config, self.table))
                ledger.set(
                    "description", {**loaded.description, "working_folder": self.config.working_folder}
                )
        watcher.started(ledger.get("description"), resumed=stored is not None)
        return ledger

    def _survey(self, folder: RunFolder, resumer: Resumer, ledger: Ledger) -> Iterator[Input | None]:
        inputs = self.inputs
        if ledger.get("description")["working_folder"] != self.config.working_folder:
            inputs = [path.absolute() for path in inputs]  # Relative sources all start in one place.
        yield from self.config.pipeline.discover(inputs, walk(inputs, folder), resumer.recall, self.table)
        yield from empty_inputs(inputs, folder)

    def _work(
        self,
        survey: Iterator[Input | None],
        resumer: Resumer,
        records: Records,
        scheduler: Scheduler,
        watcher: Watcher,
    ) -> None:
        """The walk runs ahead of the workers, so that the time left is soon known."""
        walking, done = True, 0
        while walking or len(scheduler):
            until = time.monotonic() + _WALK_SECONDS
            for item in survey if walking else ():
                if item and (number := resumer.admit(item)) is not None:
                    scheduler.add(number)
                if time.monotonic() > until:
                    break
            else:
                walking = False
            scheduler.dispatch(resumer.job)
            for number, lines, digest in scheduler.collect(0.2 if len(scheduler) and not walking else 0):
                done += 1
                if resumer.job(number):
                    with records.changing():
                        records.ledger.set_digest(number, digest)
                        records.enter(number, lines)
            watcher.stand(done, len(scheduler), walking=walking)
            records.refresh()

    def _pool(self, folder: RunFolder) -> WorkerPool:
        if self.scheduler:
            from radedge.archive.cluster import ClusterPool

            return ClusterPool(self.scheduler)
        from radedge.archive.pool import LocalPool

        if self.workers is not None:
            return LocalPool(self.config, self.workers, self.workers)
        # A few files are done sooner by one worker with every core.
        chunk = self.config.pipeline.chunk(self.config.batch)
        files = sum(1 for _ in islice(walk(self.inputs, folder), _MOST_WORKERS * chunk))
        return LocalPool(self.config, None, files // chunk)
