"""Sets what the survey finds against the ledger: done, moved, changed, a duplicate, or new."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from radedge.archive import duplicates
from radedge.archive.jobs import RunConfig
from radedge.archive.ledger import Ledger, Row, Stamp
from radedge.archive.records import Records, duplicate_line
from radedge.errors import UsageError
from radedge.outputs.folder import RunFolder
from radedge.outputs.writer import FOLDERS
from radedge.pipelines.base import Input, Job
from radedge.readers import FilePaths, InputFile, discover, empty_folders


def walk(inputs: Sequence[Path], folder: RunFolder) -> Iterator[InputFile]:
    """All but the output folder. If that is itself an input, all but the run's own files."""
    output = os.path.realpath(folder.path)
    excluded = [] if output in map(os.path.realpath, inputs) else [output]
    # Even if they are named: closing the ledger's file would let go of its lock.
    return (
        found for found in discover(inputs, excluded) if not folder.wrote(Path(os.path.realpath(found.path)))
    )


def empty_inputs(inputs: Sequence[Path], folder: RunFolder) -> Iterator[Input]:
    own = {folder.path.resolve() / name for name in FOLDERS}
    folders = [path for path in inputs if os.path.isdir(path) and path.resolve() not in own]  # noqa: PTH112
    faults = empty_folders(folders, lambda paths: walk(paths, folder))
    return (Input([Path(str(fault.source))], True, fault) for fault in faults)


class Resumer:
    def __init__(self, records: Records, *, retry: bool) -> None:
        self._records, self._ledger, self._retry = records, records.ledger, retry
        self.seen: set[int] = set()
        """This command's inputs."""
        self.fresh: set[int] = set()
        """Those of them that no earlier run had done."""

    def recall(self, found: InputFile) -> Row | None:
        """The finished input that a file is part of, if that still stands."""
        now = Stamp.of(found.path)
        if (owner := self._ledger.owner(now.path)) is None:
            return None
        row, then = owner
        # A disk that is not mounted must not turn results into failures.
        if not (now == then or (now.is_missing and row.status == "ok")) or not self._stands(row, found.named):
            return None
        if row.status == "failed" and self._ledger.facts(row.id)["disputed"]:
            return None
        self.seen.add(row.id)
        return row

    def admit(self, item: Input) -> int | None:
        """Gives the input's number if it needs a worker."""
        ledger, stamps = self._ledger, [Stamp.of(path) for path in item.files]
        owners = sorted({owner[0] for stamp in stamps if (owner := ledger.owner(stamp.path))})
        if len(owners) == 1 and self._covers(owners[0], item, stamps):
            self.seen.add(owners[0].id)
            return None
        earlier = owners or self._departed(stamps[0])
        gone = [row.id for row in owners or [row for row in earlier if row.status != "ok"][:1]]
        if item.fault:
            with self._adding(item, stamps, gone, None) as number:
                self._records.enter(number, [item.fault.to_dict()])
            return None

        content = _Content(item)
        same = (row.id for row in earlier if row.status == "ok" and content.equals(*ledger.content(row.id)))
        kept, twin = next(same, None) if len(owners) < 2 else None, None
        if kept is None and (twin := self._original(content, gone)) is not None and not owners:
            kept = twin if ledger.stamps(twin)[0].now().is_missing else None  # It was renamed.
        if kept is not None:
            self._records.move(kept, list(map(str, item.files)), stamps)
            self.seen.add(kept)
            return None
        with self._adding(item, stamps, gone, content) as number:
            if twin is None:
                return number
            line = duplicate_line(str(item.files[0]), ledger.facts(twin)["files"][0])
            self._records.enter(number, [line], original=twin)
        return None

    def job(self, number: int) -> Job | None:
        if (row := self._ledger.row(number)) is None or row.status != "pending":
            return None
        facts = self._ledger.facts(number)
        return Job(number, facts["files"], facts["laterality"], facts["notes"])

    def sweep(self, working_folder: str) -> None:
        """After a whole walk, sees to the inputs that it did not meet."""
        dead = []
        for row in [row for row in self._ledger.rows() if row.id not in self.seen]:
            stamps = self._ledger.stamps(row.id)
            # A mistyped path, or a folder that was empty or could not be listed.
            never_was = stamps[0].is_missing or os.path.isdir(stamps[0].path)  # noqa: PTH112
            if row.status == "pending" or (row.status != "ok" and never_was):
                dead.append(row.id)
                continue
            now = Stamp.of(Path(working_folder, self._ledger.facts(row.id)["files"][0]))
            # A link in its name leads elsewhere now.
            if now.path != stamps[0].path and not (now.is_missing and stamps[0].now().is_missing):
                self._records.move(row.id, [os.fsdecode(stamp.path) for stamp in stamps], stamps)
        if dead:
            with self._records.changing(dead):
                pass

    def _covers(self, row: Row, item: Input, stamps: Sequence[Stamp]) -> bool:
        """Whether a finished input is this one, or the whole series of which these are some slices."""
        then = self._ledger.stamps(row.id)
        if row.status == "ok" and set(stamps) < set(then):
            return all(stamp.now() == stamp for stamp in then)
        if then != stamps or not self._stands(row, item.named):
            return False
        disputed = row.status == "failed" and self._ledger.facts(row.id)["disputed"]
        return not disputed or self._ledger.lines(row.id) == [item.fault and item.fault.to_dict()]

    def _stands(self, row: Row, named: bool) -> bool:
        if row.status == "pending" or (row.status == "failed" and self._retry and row.id not in self.fresh):
            return False
        if row.original is not None:
            return self._is_sound(row.original)
        return row.status == "ok" or row.named == named  # Another kind of file fails only when named.

    def _is_sound(self, number: int) -> bool:
        """Whether an input can answer for its copies: it has a result, or this command will tell of it."""
        ledger = self._ledger
        row = ledger.row(number)
        if row is None or (row.status != "ok" and number not in self.seen):
            return False
        then = ledger.stamps(number)
        now = [stamp.now() for stamp in then]
        if now == then or any(stamp.is_missing for stamp in now):
            return now == then or row.status == "ok"
        digest = ledger.content(number)[1]
        if row.status != "ok" or digest is None or digest != duplicates.digest(_paths(then)):
            return False
        with ledger.transaction():  # It was only touched.
            ledger.stamp(number, now)
        return True

    def _original(self, content: _Content, gone: Sequence[int]) -> int | None:
        """The input that this one copies. Contents are read only when headers agree."""
        ledger, likeness = self._ledger, content.likeness
        if not (likeness and ledger.has_like(likeness, min(gone, default=None)) and content.digest):
            return None
        for other in ledger.twins(likeness, None):  # No worker has read these yet.
            if other not in gone and self._is_sound(other):
                ledger.set_digest(other, duplicates.digest(_paths(ledger.stamps(other))))
        twins = ledger.twins(likeness, content.digest)
        return next((other for other in twins if other not in gone and self._is_sound(other)), None)

    def _departed(self, stamp: Stamp) -> list[Row]:
        """Inputs that had a file like this, which is gone, as after an archive is mounted elsewhere."""
        ledger = self._ledger
        others = (number for number in ledger.stamped_like(stamp) if number not in self.seen)
        gone = (number for number in others if ledger.stamps(number)[0].now().is_missing)
        return [row for row in map(ledger.row, gone) if row]

    @contextmanager
    def _adding(
        self, item: Input, stamps: Sequence[Stamp], gone: Sequence[int], content: _Content | None
    ) -> Iterator[int]:
        """The input takes the place of those that had its files."""
        facts = {name: getattr(item, name) for name in ("identity", "laterality", "notes", "disputed")}
        facts["files"] = list(map(str, item.files))
        place, likeness = min(gone, default=None), content.likeness if content else None
        with self._records.changing(gone):
            number = self._ledger.add(place, stamps, facts, named=item.named, likeness=likeness)
            if content and "digest" in vars(content):  # Only if it has been read.
                self._ledger.set_digest(number, content.digest)
            self.seen.add(number)
            self.fresh.add(number)
            yield number


class _Content:
    def __init__(self, item: Input) -> None:
        self._files = item.files
        self.likeness = duplicates.likeness(item.files, item.identity, item.laterality)

    @cached_property
    def digest(self) -> str | None:
        return duplicates.digest(self._files)

    def equals(self, likeness: str | None, digest: str | None) -> bool:
        return digest is not None and likeness == self.likeness and digest == self.digest


def _paths(stamps: Sequence[Stamp]) -> list[Path]:
    return [Path(os.fsdecode(stamp.path)) for stamp in stamps]


class UnfinishedPaths:
    def __init__(self, ledger: Ledger, inputs: Sequence[Path], folder: RunFolder) -> None:
        self._ledger = ledger
        there = [path for path in inputs if os.path.exists(path) and any(walk([path], folder))]  # noqa: PTH110
        self._own, self._all_there = set(map(os.path.realpath, there)), len(there) == len(inputs)
        self._earlier = set(ledger.get("promised") or ())

    def make(self) -> None:
        self._ledger.set("promised", sorted(self._earlier | self._own))

    def keep(self) -> list[str]:
        """Once this command's inputs are done. Gives the paths that are still owed."""
        owed = [
            path
            for path in sorted(self._earlier)
            if self._own.isdisjoint([path, *map(str, Path(path).parents)])
            # One that is gone has moved, unless this command missed an input too, as on a disk not mounted.
            and (os.path.exists(path) or not self._all_there)  # noqa: PTH110
        ]
        if owed != (self._ledger.get("promised") or []):
            self._ledger.set("promised", owed)
        return owed


_FREE = {"precision": "auto", "region": None}  # Left to the model, these are whatever the run began with.


def request_of(config: RunConfig, table: FilePaths | None) -> dict[str, Any]:
    """The device, the engine and the batch are not in it: each line says what gave it."""
    rows = sorted((tail, sorted(names)) for tail, names in table.tails.items()) if table else None
    return {
        "command": config.command,
        "bundle": config.bundle_hash,
        **config.options,
        "pictures": config.pictures,
        "npz": config.arrays,
        "dicom": config.dicom or None,  # As in the ledgers from before the option.
        "paths": rows and hashlib.sha256(repr(rows).encode()).hexdigest(),
    }


def adopt(config: RunConfig, table: FilePaths | None, stored: Mapping[str, Any], folder: Path) -> RunConfig:
    """The config that goes on with a stored request. Refuses one that would give other results."""
    free = {name for name, value in _FREE.items() if config.options.get(name, "") == value}
    config = replace(config, options={**config.options, **{name: stored.get(name) for name in free}})
    for name, value in request_of(config, table).items():
        if stored.get(name) != value:
            raise UsageError(
                f"{folder}: its results were made {_how(name, stored.get(name))}, and are never mixed with "
                "others. Do the same to resume, change -o, or replace them with --force."
            )
    return config


def _how(name: str, value: object) -> str:
    if name == "command":
        return f"by `radedge {value}`"
    if name == "bundle":
        return f"with another bundle ({value!s:.12})"
    if name == "paths":
        return "with another --paths table" if value else "without --paths"
    if name in ("npz", "dicom"):
        return f"with --{name}" if value else f"without --{name}"
    return f"with --{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"with --{name} {value}"
