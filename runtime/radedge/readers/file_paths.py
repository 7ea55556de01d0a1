"""BCS-DBT's file-paths table, which gives each file the IDs and the view that the other tables use."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from radedge.core.volumes import Identity, Volume
from radedge.errors import InputError, UsageError
from radedge.readers.files import discover
from radedge.readers.tables import read_table

Tail = tuple[str, ...]

_PATH_COLUMNS = ("descriptive_path", "classic_path")
_COLLECTION = "Breast-Cancer-Screening-DBT"
_FROM_PATIENT = 4  # patient, study, series, file
_FROM_SERIES = 2


@dataclass(frozen=True)
class FilePaths:
    source: str
    tails: dict[Tail, set[Identity]] = field(repr=False)

    @classmethod
    def read(cls, csv_path: str | os.PathLike[str]) -> FilePaths:
        """Needs PatientID, StudyUID, View, and descriptive_path or classic_path. Raises ``UsageError``."""
        tails: defaultdict[Tail, set[Identity]] = defaultdict(set)
        for row in read_table(csv_path, ("PatientID", "StudyUID", "View"), optional=_PATH_COLUMNS):
            identity = Identity(row["PatientID"], row["StudyUID"], row["View"].lower())
            if not identity.view.startswith(("l", "r")):
                raise row.error("View", "it names no side. Write views like lcc or rmlo.")
            for column in _PATH_COLUMNS:
                if parts := _parts(row[column]):
                    for tail in _telling_tails(parts):
                        tails[tail].add(identity)
        if not tails:
            raise UsageError(
                f"{csv_path}: the table has no paths. Fill in a column named {' or '.join(_PATH_COLUMNS)}."
            )
        return cls(os.fspath(csv_path), dict(tails))

    def apply(self, volume: Volume) -> Volume:
        """The volume with the table's IDs, view and side; or with a note, if its file is not listed.

        A relative ``source`` is taken from the working folder. Raises ``InputError`` if rows that
        disagree match it equally well.
        """
        matches = self._matches(volume.source) if volume.source else set()
        if len(matches) > 1:
            rows = " and ".join("/".join(each) for each in sorted(matches)[:2])
            raise InputError(
                f"{volume.source}: it matches {len(matches)} rows of {self.source}, such as {rows}. "
                "Give longer paths in the table, or remove the wrong rows."
            )
        if not matches:
            note = "The file is not in the file-paths table; IDs and view come from its header, if any."
            return replace(volume, notes=(*volume.notes, note))
        (identity,) = matches
        return replace(volume, identity=identity, laterality=identity.view[0].upper())

    def identity_of(self, source: str) -> Identity | None:
        """If one row matches. The file is not opened."""
        return matches.pop() if len(matches := self._matches(source)) == 1 else None

    def locate(self, root: Path) -> dict[Identity, list[Path]]:
        """The files under ``root`` that each match one row. None is opened."""
        files = defaultdict(list)
        for found in discover([root]):
            if identity := self.identity_of(str(found.path)):
                files[identity].append(found.path)
        return dict(files)

    def _matches(self, source: str) -> set[Identity]:
        """The rows with the longest tail of the path, as it was given or with its links followed."""
        paths = [_parts(os.path.abspath(source)), _parts(os.path.realpath(source))]  # noqa: PTH100
        for length in range(max(map(len, paths)), 0, -1):
            tails = [parts[-length:] for parts in paths if len(parts) >= length]
            if matches := {each for tail in tails for each in self.tails.get(tail, ())}:
                return matches
        return set()


def _parts(path: str) -> Tail:
    # The downloader writes "-NA" into a folder's name where a description is empty.
    parts = re.split(r"[/\\]", re.sub(r"-NA(?=[-/\\])", "", path))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _telling_tails(parts: Tail) -> set[Tail]:
    """The folders above the patient's may be renamed. Only in BCS-DBT does a series' folder name it alone."""
    return {parts, parts[-_FROM_PATIENT:], parts[-_FROM_SERIES:] if _COLLECTION in parts else parts}
