"""One command's run over its inputs: begun, or taken up where the last one stopped."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from radedge.archive.jobs import RunConfig, WorkerPool
from radedge.archive.ledger import Ledger
from radedge.archive.pool import LocalPool
from radedge.archive.records import Records, UnfinishedPaths, cause_of
from radedge.archive.resume import VANISHED, Resumer
from radedge.archive.scheduler import Scheduler
from radedge.core.results import Line
from radedge.errors import RadedgeError, UsageError
from radedge.outputs.folder import LEDGER, RunFolder
from radedge.outputs.studies import counted_as
from radedge.outputs.writer import FOLDERS
from radedge.pipelines.base import SWITCHES, Input
from radedge.readers import FilePaths, InputFile, discover, empty_folders

if TYPE_CHECKING:
    from radedge.archive.delivery import Delivered, Destination

log = logging.getLogger(__name__)

IDLE = -1  # The next input has not arrived yet.

_WALK_SECONDS = 0.02  # Between looks at the workers.
_WALKS = 3  # A file that changes under this many is still being written.
_MOST_WORKERS = 256


class Watcher(Protocol):
    def started(self, description: Mapping[str, Any], *, resumed: bool) -> None: ...

    def finished(self, lines: Sequence[Line]) -> None:
        """An input's outcome is in the ledger."""

    def beat(self, count: int) -> None:
        """Further frames or slices are done. Any thread may call it."""

    def update(self, done: int, left: int, *, walking: bool) -> None:
        """How many jobs the workers have done and have left."""


@dataclass(frozen=True)
class Totals:
    tally: Counter[tuple[str, str]]
    """This command's inputs by status and cause, as the worklist counts them."""
    earlier: int
    """Inputs that an earlier run had done."""
    postponed: Collection[str]
    """Why, for each input that the machine kept from being done."""
    failed: bool
    """Whether any input failed, or any frame of one."""
    delivered: Delivered | None = None


class Walk(NamedTuple):
    records: Records
    resumer: Resumer
    jobs: Callable[[], Iterator[int | None]]
    """Goes through the inputs in short steps. Each gives an input that needs a worker, None or ``IDLE``."""


@dataclass(frozen=True)
class Run:
    config: RunConfig
    inputs: Sequence[Path]
    table: FilePaths | None = None
    workers: int | None = None
    scheduler: str | None = None
    """A Dask cluster's address."""
    force: bool = False
    retry: bool = False
    destination: Destination | None = None
    """Where its DICOM objects are stored."""

    def __call__(self, folder: RunFolder, watcher: Watcher) -> Totals:
        with ExitStack() as stack:
            if self.destination:
                stack.callback(self.destination.pacs.close)
                self.destination.check()
            self._check(stack)
            scheduler = Scheduler(self.config, lambda: self._pool(folder), watcher.beat)
            try:
                ledger = self._open(folder, scheduler, watcher, stack)
                return self._complete(folder, ledger, scheduler, watcher, stack)
            finally:
                scheduler.close()  # While the ledger still holds the folder.

    def _check(self, stack: ExitStack) -> None:
        """Before anything is made or replaced."""
        if self.force and not any(os.path.exists(path) for path in self.inputs):  # noqa: PTH110 (it never raises)
            raise UsageError(
                f"{self.inputs[0]}: no such file or folder, so nothing was replaced. Check the path."
            )

    def _count(self, folder: RunFolder, most: int) -> int:
        """About how many inputs there are."""
        return sum(1 for _ in islice(_walk(self.inputs, folder), most))

    def _begin(
        self, folder: RunFolder, ledger: Ledger, announce: Callable[[Sequence[Line]], None], stack: ExitStack
    ) -> Walk:
        inputs = self.inputs
        if ledger.get("description")["working_folder"] != self.config.working_folder:
            inputs = [path.absolute() for path in inputs]  # Relative sources all start in one place.
        present = {path for path in inputs if os.path.exists(path) and any(_walk([path], folder))}  # noqa: PTH110
        records = Records(folder, ledger, self.config, UnfinishedPaths(ledger, inputs, present), announce)
        resumer = Resumer(records, present, retry=self.retry)

        def jobs() -> Iterator[int | None]:
            for item in self._discover(inputs, present, folder, resumer):
                yield resumer.admit(item) if item else None

        return Walk(records, resumer, jobs)

    def _open(self, folder: RunFolder, scheduler: Scheduler, watcher: Watcher, stack: ExitStack) -> Ledger:
        """Nothing is made or replaced until the model has loaded. A finished run needs no model."""

        def open_ledger() -> Ledger:
            return stack.enter_context(closing(Ledger(folder.path / LEDGER)))

        ledger = open_ledger() if (folder.path / LEDGER).exists() else None
        stored = ledger.get("request") if ledger and not self.force else None
        if not self.force:
            folder.check_continues(has_ledger=stored is not None)
        if ledger and stored:
            scheduler.config = _resuming(self.config, self.table, stored, folder.path)
            if switches := _implied_switches(self.config, stored):
                log.info("An earlier release began this run, so it goes on with --as-published --any-image.")
                ledger.set("description", ledger.get("description") | switches)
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
                ledger.set("request", _request_of(scheduler.config, self.table))
                own = {"working_folder": self.config.working_folder, "id": uuid.uuid4().hex}
                ledger.set("description", loaded.description | own)
        watcher.started(ledger.get("description"), resumed=stored is not None)
        return ledger

    def _complete(
        self, folder: RunFolder, ledger: Ledger, scheduler: Scheduler, watcher: Watcher, stack: ExitStack
    ) -> Totals:
        def announce(lines: Sequence[Line]) -> None:
            watcher.finished(lines)
            if delivery:
                delivery.offer(lines)

        delivery = self.destination and stack.enter_context(
            closing(self.destination.open(folder.path, ledger))
        )
        records, resumer, jobs = self._begin(folder, ledger, announce, stack)
        done = 0
        try:
            for _ in range(_WALKS):
                resumer.begin_walk()
                for finished, walking in _work(jobs(), resumer, scheduler):
                    done += finished
                    watcher.update(done, len(scheduler) + resumer.backlog, walking=walking)
                    records.refresh()
                    if delivery:
                        delivery.record()
                if not resumer.unsettled:
                    break
            resumer.sweep()
        except BaseException:
            scheduler.close()
            with suppress(OSError, MemoryError, RadedgeError):  # The first fault is the one to tell.
                records.publish(complete=False)
            raise
        scheduler.close()
        complete = not (records.postponed or resumer.unsettled)
        if complete:
            records.unfinished.settle()
        if (left := records.unfinished.others()) and complete:
            log.warning(
                "The folder is not complete: an earlier command did not finish %s. Run that again.", left[0]
            )
            complete = False
        records.listed = resumer.lists_all and not left
        records.publish(complete=complete)

        tally = Counter(
            ("pending", cause_of({"source": s, "reason": r})) for s, r in records.postponed.items()
        )
        failed = False
        for entries in ledger.tallies(resumer.seen):
            tally[counted_as(key for key, _ in entries)] += 1
            failed |= any(status == "failed" for (status, _), _ in entries)
        earlier = sum(ledger.row(number) is not None for number in resumer.seen - resumer.fresh)
        delivered = delivery.finish() if delivery else None
        return Totals(tally, earlier, records.postponed.values(), failed, delivered)

    def _discover(
        self, inputs: Sequence[Path], present: Collection[Path], folder: RunFolder, resumer: Resumer
    ) -> Iterator[Input | None]:
        files = map(resumer.meet, _walk(inputs, folder))
        yield from self.config.pipeline.discover(inputs, files, resumer.recall, self.table)
        own = {folder.path.resolve() / name for name in FOLDERS}
        folders = [path for path in inputs if os.path.isdir(path) and path.resolve() not in own]  # noqa: PTH112
        for fault in empty_folders(folders, lambda paths: _walk(paths, folder)):
            path = resumer.meet(InputFile(Path(str(fault.source)), True)).path
            # A disk that was unmounted leaves an empty folder.
            yield Input([path], True, fault, machine_fault=f"{path}: {VANISHED}" if path in present else None)

    def _pool(self, folder: RunFolder) -> WorkerPool:
        if self.scheduler:
            from radedge.archive.cluster import ClusterPool

            return ClusterPool(self.scheduler)
        if self.workers is not None:
            return LocalPool(self.config, self.workers, self.workers)
        # A few files are done sooner by one worker with every core.
        chunk = self.config.pipeline.chunk(self.config.batch)
        return LocalPool(self.config, None, self._count(folder, _MOST_WORKERS * chunk) // chunk)


def _walk(inputs: Sequence[Path], folder: RunFolder) -> Iterator[InputFile]:
    """All but the output folder. If that is itself an input, all but the run's own files."""
    output = os.path.realpath(folder.path)
    excluded = [] if output in map(os.path.realpath, inputs) else [output]
    # Even if they are named: closing the ledger's file would let go of its lock.
    return (
        found for found in discover(inputs, excluded) if not folder.wrote(Path(os.path.realpath(found.path)))
    )


def _work(jobs: Iterator[int | None], resumer: Resumer, scheduler: Scheduler) -> Iterator[tuple[int, bool]]:
    """The walk runs ahead of the workers, so that the time left is soon known.

    After each turn, it gives how many more jobs are done, and whether the walk goes on.
    """
    walking = True
    while walking or len(scheduler):
        until, wait = time.monotonic() + _WALK_SECONDS, 0.0
        for number in jobs if walking else ():
            if number == IDLE:
                wait = 0.01
            elif number is not None:
                scheduler.add(number)
            if wait or time.monotonic() > until:
                break
        else:
            walking, wait = False, 0.2
        scheduler.dispatch(resumer.job)
        finished = 0
        for outcome in scheduler.collect(wait if walking or len(scheduler) else 0):
            resumer.finish(outcome)
            finished += 1
        yield finished, walking


def _request_of(config: RunConfig, table: FilePaths | None) -> dict[str, Any]:
    """All that a folder's results have in common. Each line gives its own device and engine."""
    rows = sorted((tail, sorted(names)) for tail, names in table.tails.items()) if table else None
    return {
        "command": config.command,
        "bundle": config.bundle_hash,
        **json.loads(json.dumps(dict(config.options))),  # As the ledger gives them back.
        "pictures": config.pictures,
        "npz": config.arrays,
        "dicom": config.dicom or None,  # As in the ledgers from before the option.
        "paths": rows and hashlib.sha256(repr(rows).encode()).hexdigest(),
    }


def _implied_switches(config: RunConfig, stored: Mapping[str, Any]) -> dict[str, bool]:
    """Releases before these options behaved as if both were on."""
    return {name: True for name in SWITCHES if name in config.options and name not in stored}


def _resuming(
    config: RunConfig, table: FilePaths | None, stored: Mapping[str, Any], folder: Path
) -> RunConfig:
    """The config that goes on with a stored request. Refuses one that would give other results."""
    pipeline, switches = config.pipeline, _implied_switches(config, stored)
    stored = {**pipeline.options, **stored, **switches}
    automatic = {"precision": "auto"} | {name: pipeline.options[name] for name in pipeline.left_to_model}
    chosen = {name: stored[name] for name, value in automatic.items() if config.options[name] == value}
    config = replace(config, options={**config.options, **chosen, **switches})
    for name, value in _request_of(config, table).items():
        if stored.get(name) != value:
            raise UsageError(
                f"{folder}: its results were made {_how(name, stored.get(name))}, and are never mixed with "
                "others. Do the same to resume, change -o, or replace them with --force."
            )
    return config


def _how(name: str, value: object) -> str:
    option = name.replace("_", "-")
    if name == "command":
        return f"by `radedge {value}`"
    if name == "bundle":
        return f"with another bundle ({value!s:.12})"
    if name == "paths" and value:
        return "with another --paths table"
    if value is None or (value is False and name in ("npz", *SWITCHES)):
        return f"without --{option}"
    if isinstance(value, bool):
        return f"with --{'' if value else 'no-'}{option}"
    return f"with --{option} {','.join(map(str, value)) if isinstance(value, list) else value}"
