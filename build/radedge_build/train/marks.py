"""Boxed lesions in tomosynthesis, from BCS-DBT's tables, a table of slices or a worklist's marks."""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from radedge.core.classes import MALIGNANT
from radedge.core.contrast import stretch
from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.volumes import Identity, Volume
from radedge.errors import InputError, UsageError
from radedge.pipelines.dbt.tissue import is_turned, read_slice
from radedge.readers import FilePaths, InputFile, labels, read_volume
from radedge.readers.labels import BOX, LABEL, MARK, PATH, PATIENT, STUDY, Case
from radedge.readers.series import SeriesGrouper
from radedge.readers.tables import Row, read_table
from radedge.readers.volumes import reopen
from radedge_build.train import splits
from radedge_build.train.loop import batches

log = logging.getLogger(__name__)

SHARES = {"train": 0.64, "val": 0.16, "test": 0.2}
UNLABELLED = "lesion"
_FINDING = ("finding", "findings")  # The number of a marked finding, and how many its view has.


T = TypeVar("T")


@dataclass(frozen=True)
class Mark(Case):
    """With no box, it is a slice that has no lesion."""

    slice: int = 0
    depths: tuple[int, ...] = (0,)
    view_side: str | None = None
    """Set if the box is in the turned slice, as BCS-DBT's are, and not in the stored one."""
    series: tuple[str, ...] = ()
    """Its volume's files in order, if each holds one slice."""

    def to_row(self) -> dict[str, Any]:
        """Tables have stored pixels, so a box in the turned slice is left out."""
        return Case.to_row(replace(self, box=None) if self.view_side else self) | {"slice": self.slice}

    def spans(self, index: int) -> bool:
        """By DBTex's rule, a lesion reaches a quarter of the slices each way."""
        return abs(self.depths[index] - self.depths[self.slice]) <= len(self.depths) / 4

    @property
    def slices(self) -> list[int]:
        """The paper's inter-slice augmentation: 7, or 9 of a cancer, and not adjacent if there is room."""
        wanted = 1 if not self.box else 9 if self.label.casefold() in MALIGNANT else 7
        apart = [depth - self.depths[self.slice] for depth in self.depths]
        near = sorted(filter(self.spans, range(len(apart))), key=lambda index: abs(apart[index]))
        spaced = [index for index in near if apart[index] % 2 == 0]
        return sorted((spaced if len(spaced) >= wanted else near)[:wanted])


Maker = Callable[[Pixels, int, Sequence[Mark]], T]
"""Takes a stretched slice, its index, and all the marks of its volume."""


def read_marks(
    table: Path, paths: Path | None, images: Path | None, classes: Sequence[str] | None = None
) -> tuple[list[Mark], tuple[str, ...]]:
    """The marks, each checked against its file's header, and their classes."""
    if paths:
        rows = read_table(table, ("PatientID", "StudyUID", "View", "slice", *BOX, LABEL), ("split", PATH))
        root = images or paths.parent
        files = FilePaths.read(paths).locate(root)
        marks = [_in_collection(row, files, f"{paths} names under {root}") for row in rows]
    else:
        rows = read_table(table, BOX, (PATH, LABEL, PATIENT, "split", "slice", STUDY, MARK, *_FINDING))
        if not any(row[PATH] for row in rows):
            studies = any(row[STUDY] for row in rows)
            remedy = "Give BCS-DBT's file-paths table with --paths." if studies else "Add one."
            raise UsageError(f"{table}: it has no column named path, with each slice's file. {remedy}")
        series, marks = cache(_series_in), []
        for row in _teaching(rows):
            mark = _mark(row, labels.image_of(row, images), row[PATIENT], series if row[MARK] else None)
            marks.append(replace(mark, study=row[STUDY], finding=row["finding"]) if row[MARK] else mark)
    if not any(mark.box for mark in marks):
        raise UsageError(f"{table}: it has no boxes. Give a table with lesions.")
    labelled = {mark for mark in marks if mark.box and mark.label != UNLABELLED}
    names = tuple(classes or labels.classes_of([mark for mark in marks if mark in labelled]))
    marks = [labels.with_classes([mark], names)[0][0] if mark in labelled else mark for mark in marks]
    kept: dict[object, Mark] = {}
    for mark in marks:
        first = kept.setdefault((os.path.realpath(mark.path), mark.slice, mark.box), mark)
        if first.label != mark.label:
            raise UsageError(f"{mark.where}: the same box has another label at {first.where}. Remove one.")
    return list(kept.values()), names


def split_marks(marks: Sequence[Mark], seed: int) -> list[Mark]:
    """The same table and seed give the detectors and the classifier the same patients."""
    plan = splits.split(marks, SHARES, seed)
    splits.announce(marks, plan, "rows")
    return [replace(mark, split=split) for mark, split in zip(marks, plan, strict=True)]


def facts_of(marks: Sequence[Mark]) -> list[tuple[Path, object]]:
    return [(mark.path, (mark.label, mark.split, mark.slice, mark.box, mark.view_side)) for mark in marks]


def from_slices(
    marks: Sequence[Mark], choose: Callable[[Sequence[Mark]], set[int]], make: Maker[T]
) -> list[T]:
    """Decodes, once, the slices that ``choose`` picks from all the marks of each volume."""
    by_file = defaultdict(list)
    for mark in marks:
        by_file[os.path.realpath(mark.path)].append(mark)
    made = batches(
        list(by_file.values()), lambda own: list(_from_file(own, choose(own), make)), 4, "decoding"
    )
    return [item for batch in made for items in batch for item in items]


def _in_collection(row: Row, files: dict[Identity, list[Path]], place: str) -> Mark:
    identity = Identity(row["PatientID"], row["StudyUID"], row["View"].lower())
    if identity not in files:
        raise row.error(
            "StudyUID",
            f"its view {identity.view} is none of the files that {place}. Mend it, or give --images.",
        )
    return replace(_mark(row, files[identity][0], identity.patient), view_side=identity.view[0].upper())


def _teaching(rows: Sequence[Row]) -> list[Row]:
    """Of a reader's marks, those that box a lesion or show that a slice has none."""

    def is_clear(row: Row) -> bool:
        return row[LABEL].casefold() == "normal"

    decided = labels.decided_rows(rows)
    kept = {row.where for row in decided if not row[MARK] or row[BOX[0]] or is_clear(row)}
    # A lesion that was missed, or that is in doubt, may lie on the very slice that has a false finding.
    doubtful = {row[PATH] for row in rows if row.where not in kept}
    # So may a finding that has no mark, unless the reader has cleared the whole view.
    marked = defaultdict(set)
    for row in rows:
        marked[row[PATH]].add(row["finding"])
    for row in rows:
        own = marked[row[PATH]]
        if row[MARK] and row["findings"] and "" not in own and len(own) < row.number("findings"):
            doubtful.add(row[PATH])
    taught = [
        row
        for row in decided
        if row.where in kept and not (row[MARK] and is_clear(row) and row[PATH] in doubtful)
    ]
    if left := len(decided) - len(taught):
        log.info(
            "%s: %d marks with no box, on views that may have a lesion, are left out.", rows[0].table, left
        )
    return taught


def _series_in(folder: Path) -> dict[Path, Volume]:
    """By its first file, each volume that is stored there one file a slice."""
    grouper = SeriesGrouper(for_pixels=True)
    for path in sorted(folder.iterdir()):
        grouper.add(InputFile(path, False))
    return {each.found.path: each.result for each in grouper.close() if isinstance(each.result, Volume)}


def _mark(
    row: Row, path: Path, patient: str, series: Callable[[Path], dict[Path, Volume]] | None = None
) -> Mark:
    """Given ``series``, a file stands for the whole series that it begins, as it does in results."""
    try:
        volume = read_volume(path)
        if series and len(volume) == 1:
            volume = series(path.parent).get(path, volume)
    except InputError as error:
        raise UsageError(f"{row.where}: {error}") from None
    # Slices exported from BCS-DBT are commonly named for their patient.
    patient = patient or volume.identity.patient or next(iter(re.findall(r"DBT-P\d+", row[PATH])), "")
    depths = volume.depths
    index = (
        row.number("slice") if row["slice"] and (series or len(depths) > 1) else 0 if len(depths) == 1 else -1
    )
    if index not in range(len(depths)):
        raise row.error("slice", f"{path.name} has slices 0 to {len(depths) - 1}. Give the lesion's own.")
    files = tuple(str(file.path) for file in volume.files) if len(volume.files) > 1 else ()
    # A finding that was dismissed in a spreadsheet still has its box, which is no lesion's.
    box = None if series and row[LABEL].casefold() == "normal" else labels.box_of(row)
    label = row[LABEL] or (UNLABELLED if box else "normal")
    if not box and label.casefold() != "normal":
        raise row.error(LABEL, "a lesion needs its box. Fill that in, or remove the row.")
    return Mark(
        path,
        label if box else "normal",
        row.where,
        patient,
        labels.split_of(row),
        box,
        int(index),
        depths,
        series=files,
    )


def _from_file(marks: Sequence[Mark], chosen: set[int], make: Maker[T]) -> Iterator[T]:
    first = marks[0]
    try:
        volume = reopen(first.series or [str(first.path)])
        turned = is_turned(volume, first.view_side)
        for index in sorted(chosen):
            item = read_slice(volume, index)
            for mark in (mark for mark in marks if mark.slice == index):
                _check(mark, Box.whole(item.shape), blank=item.blank)
            if not item.blank:
                values = item.values[::-1, ::-1] if turned else item.values
                yield make(stretch(values, item.survey.span), index, marks)
    except InputError as error:
        raise UsageError(f"{first.where}: {error}") from None


def _check(mark: Mark, whole: Box, *, blank: bool) -> None:
    if blank:
        raise UsageError(f"{mark.where}: its slice of {mark.path} is blank. Check the export, or the row.")
    # Real boxes may overhang an edge a little.
    if mark.box and not (
        0 <= mark.box.x0 + mark.box.x1 < 2 * whole.x1 and 0 <= mark.box.y0 + mark.box.y1 < 2 * whole.y1
    ):
        raise UsageError(
            f"{mark.where}: the box lies outside the {whole.x1}×{whole.y1} slice. Give it in pixels."
        )
