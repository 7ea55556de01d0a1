"""Walks the inputs, reading headers only, and not even those of files that are already done."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from radedge.archive.ledger import Row
from radedge.core.results import Unanswered
from radedge.core.volumes import Identity
from radedge.errors import InputError
from radedge.outputs.explanations import FOLDERS
from radedge.outputs.folder import RunFolder
from radedge.readers import FilePaths, Found, discover, empty_folders
from radedge.readers.faults import reading
from radedge.readers.files import open_file
from radedge.readers.images import ImageFile
from radedge.readers.series import Outcome, Pool
from radedge.readers.volumes import pooled

Recall = Callable[[Found], Row | None]  # The finished input that an unchanged file is part of.


@dataclass(frozen=True)
class Sighting:
    """An input whose header has been read."""

    files: Sequence[Path]
    named: bool
    fault: Unanswered | None = None
    identity: Identity = Identity()  # noqa: RUF009 (a tuple)
    laterality: str | None = None
    notes: Sequence[str] = ()
    disputed: bool = False
    """Whether its fault is a series', which a file beside it may have caused."""


def walk(inputs: Sequence[Path], folder: RunFolder) -> Iterator[Found]:
    """All but the output folder. If that is itself an input, all but the run's own files."""
    output = os.path.realpath(folder.path)
    excluded = [] if output in map(os.path.realpath, inputs) else [output]
    # Even if they are named: closing the ledger's file would let go of its lock.
    return (
        found for found in discover(inputs, excluded) if not folder.wrote(Path(os.path.realpath(found.path)))
    )


def survey_files(inputs: Sequence[Path], folder: RunFolder, recall: Recall) -> Iterator[Sighting | None]:
    """For ``classify``. It yields None for a file that is done, so that no step is long."""
    for found in walk(inputs, folder):
        if recall(found):
            yield None
            continue
        try:
            sighting = Sighting([found.path], found.named, identity=found.read().identity)
        except InputError as error:
            sighting = _declined(found, [found.path], error, None)
        yield sighting
    yield from _empty(inputs, folder)


def survey_volumes(
    inputs: Sequence[Path], folder: RunFolder, recall: Recall, table: FilePaths | None
) -> Iterator[Sighting | None]:
    """For ``screen``."""
    for outcome in pooled(inputs, walk(inputs, folder), lambda: _ForgetfulPool(recall)):
        if outcome is None:
            yield None
            continue
        found, files = outcome.found, outcome.members or [outcome.found.path]
        try:
            volume = outcome.volume(table)
            sighting = Sighting(files, found.named, None, volume.identity, volume.laterality, volume.notes)
        except InputError as error:
            sighting = replace(_declined(found, files, error, table), disputed=bool(outcome.members))
        yield sighting
    yield from _empty(inputs, folder)


def _declined(found: Found, files: Sequence[Path], error: InputError, table: FilePaths | None) -> Sighting:
    """A failure names its study if it can, so that the study does not pass for whole."""
    fault, source = found.unanswered(error), str(found.path)
    identity = table.identity_of(source) if table and fault.status == "failed" else None
    if fault.status == "failed" and not identity:
        with suppress(InputError), reading(source):
            if not isinstance(header := open_file(source), ImageFile):
                from radedge.readers.dicom import placement

                identity = placement.identity(header.dataset)
    return Sighting(files, found.named, fault, identity or Identity())


def _empty(inputs: Sequence[Path], folder: RunFolder) -> Iterator[Sighting]:
    own = {folder.path.resolve() / name for name in FOLDERS}
    folders = [path for path in inputs if os.path.isdir(path) and path.resolve() not in own]  # noqa: PTH112
    faults = empty_folders(folders, lambda paths: walk(paths, folder))
    return (Sighting([Path(str(fault.source))], True, fault) for fault in faults)


class _ForgetfulPool(Pool):
    """Leaves finished files unread, unless something near them could change which slices go together."""

    def __init__(self, recall: Recall) -> None:
        super().__init__()
        self._recall, self._any_new = recall, False
        self._passed: list[Found] = []
        self._members: Counter[Row] = Counter()

    def add(self, found: Found) -> list[Outcome]:
        if (row := self._recall(found)) is None:
            self._any_new = True
            return super().add(found)
        self._passed.append(found)
        if row.files > 1:
            self._members[row] += 1
        return []

    def close(self) -> Iterator[Outcome]:
        whole = all(count == row.files for row, count in self._members.items())
        if self._groups or not whole or (self._members and self._any_new):
            for found in self._passed:
                super().add(found)
            yield from super().close()
