"""Labelled images: a folder per class, a CSV table, or one of GBCU's lists."""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError
from radedge.readers import Frames, InputFile, discover
from radedge.readers.tables import Row, files_named, read_table

log = logging.getLogger(__name__)

C = TypeVar("C", bound="Case")

# Columns, with the other names that they go by.
PATH = "path|file|filename|image|name"
LABEL = "label|class"
PATIENT = "patient|patient_id"
STUDY = "study|study_uid|study_instance_uid"
VIEW = "view|side|laterality"
MARK = "mark"  # What a reader made of a result, in the table that the worklist exports.
BOX = ("x", "y", "width", "height")

GBCU_CLASSES = ("normal", "benign", "malignant")
MARKS = ("right", "wrong", "unsure")
SPLITS = ("train", "val", "test")

_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SEVERITY = {"normal": -2, "benign": -1, "malignant": 1, "cancer": 1}
_GBCU_LINE = r".+\.\w+\"?\s*[,;\t]\s*\d+\s*"


@dataclass(frozen=True)
class Case:
    path: Path
    label: str
    where: str
    """For messages: the table and its line, or the class's folder."""
    patient: str = ""
    split: str = ""
    """One of ``SPLITS``, or empty."""
    box: Box | None = None
    """In stored pixels."""
    study: str = field(default="", kw_only=True)
    view: str = field(default="", kw_only=True)
    finding: str = field(default="", kw_only=True)
    """If the row is a reader's mark on one finding of a volume, that finding's number."""
    of_frame: str = field(default="", kw_only=True)
    """If the row is about one frame of a clip, its number from 0, as written."""

    def read(self) -> Frames:
        """Raises ``InputError``."""
        return InputFile(self.path, named=True).read()

    def to_row(self) -> dict[str, Any]:
        """Of a table that ``read_cases`` reads from any folder."""
        row = {
            "path": str(self.path.absolute()),
            "label": self.label,
            "patient": self.patient,
            "split": self.split,
        }
        return row | ({"frame": self.of_frame} if self.of_frame else {}) | cells_of(self.box)


def read_cases(source: Path, images: Path | None = None, gone: Mapping[str, str] | None = None) -> list[Case]:
    """The labels are as written: pass the cases to ``with_classes``. Paths start from ``images``.

    ``gone`` has the paths that need not exist, by how a table may write them.
    """
    if source.is_dir():
        cases = _from_folders(source)
    else:
        optional = (PATIENT, "split", *BOX, STUDY, VIEW, MARK, "finding", "frame")
        rows = decided_rows(read_table(source, (PATH, LABEL), optional, bare=_GBCU_LINE))
        # A mark with no class confirms a lesion that no classifier has seen.
        cases = [_case_of(row, images, gone or {}) for row in rows if row[LABEL] or not row[MARK]]
    if not cases:
        raise UsageError(f"{source}: it has no labelled images. Give a table, or a folder per class.")
    if {case.label for case in cases} == {"imgs"}:
        raise UsageError(
            f"{source}: its images are in imgs, not in classes. Give its lists, such as train.txt."
        )
    # As GBCU's test.txt, which must not be pooled with its train.txt.
    named = _split(re.split(r"[\W_]", source.stem)[0])
    if named in SPLITS and not any(case.split for case in cases):
        return [replace(case, split=named) for case in cases]
    return cases


def decided_rows(rows: Sequence[Row]) -> list[Row]:
    """Without a reader's marks that name no truth. The rows have the columns ``LABEL`` and ``MARK``."""
    kept = [row for row in rows if mark_of(row) != "unsure" and (row[LABEL] or mark_of(row) != "wrong")]
    if left := len(rows) - len(kept):
        log.info("%s: %d marks that are unsure, or wrong with no class, are left out.", rows[0].table, left)
    return kept


def mark_of(row: Row) -> str:
    if (mark := row[MARK].casefold()) not in ("", *MARKS):
        raise row.error(MARK, f"it is none of {', '.join(MARKS)}. Write one of those, or rename the column.")
    return mark


def _case_of(row: Row, images: Path | None, gone: Mapping[str, str]) -> Case:
    if not row[LABEL]:
        raise row.error(LABEL, "every image needs one. Fill it in, or remove the row.")
    try:
        path = image_of(row, images)
    except UsageError:
        if row[PATH] not in gone:
            raise
        path = Path(gone[row[PATH]])
    names = {"study": row[STUDY], "view": row[VIEW], "finding": row["finding"] if row[MARK] else ""}
    return Case(
        path, row[LABEL], row.where, row[PATIENT], split_of(row), box_of(row), **names, of_frame=row["frame"]
    )


def image_of(row: Row, images: Path | None) -> Path:
    """Without ``images``, it is looked for from the table's folder, then from ``imgs`` there, as in GBCU."""
    roots = [images] if images else [row.table.parent, row.table.parent / "imgs"]
    for root in roots:
        if len(files := files_named(row[PATH], root)) > 1:
            raise row.error(PATH, f"it could be {files[0]} or {files[1]}. Write it as one of those is.")
        if files:
            return files[0]
    raise row.error(PATH, f"there is no such file in {roots[0]}. Mend the row, or give --images DIR.")


def split_of(row: Row) -> str:
    if (split := _split(row["split"])) not in ("", *SPLITS):
        raise row.error("split", f"it is none of {', '.join(SPLITS)}. Write one of those.")
    return split


def box_of(row: Row) -> Box | None:
    if not any(row[column] for column in BOX):
        return None
    x, y, width, height = map(row.number, BOX)
    if max(x, y, width, height) <= 1 and min(width, height) > 0:
        raise row.error("width", "the box seems to be in fractions of the image. Give it in pixels.")
    box = Box(round(x), round(y), round(x + width), round(y + height))
    for column, size in (("width", box.width), ("height", box.height)):
        if size < 1:
            raise row.error(column, "a box needs a size. Give one, or leave all four of its cells empty.")
    return box


def cells_of(box: Box | None) -> dict[str, Any]:
    """What ``box_of`` reads back."""
    return dict(zip(BOX, (box.x0, box.y0, box.width, box.height), strict=True)) if box else {}


def with_classes(cases: Sequence[C], classes: Sequence[str] | None = None) -> tuple[list[C], tuple[str, ...]]:
    """Each image once, labelled with a class's own spelling; and the classes, from the data if not given.

    A label may also be a class's number, from 0.
    """
    names = tuple(classes or classes_of(cases))
    known = {str(number): name for number, name in enumerate(names)}
    if known.keys() & set(names):  # Classes named 1, 2 and 3 are not positions.
        known = {}
    known |= {name.casefold(): name for name in names}
    kept: dict[object, C] = {}
    for case in cases:
        if case.label.casefold() not in known:
            raise UsageError(
                f"{case.where}: the label {case.label[:60]!r} is unknown. Use one of {', '.join(names)}."
            )
        case = replace(case, label=known[case.label.casefold()])
        first = kept.setdefault((os.path.realpath(case.path), case.of_frame, case.box), case)
        if (first.label, first.patient, first.split) != (case.label, case.patient, case.split):
            raise UsageError(
                f"{case.where}: {case.path.name} has another label, patient or split at {first.where}. "
                "Remove one of the two."
            )
    return list(kept.values()), names


def classes_of(cases: Sequence[Case]) -> Sequence[str]:
    """From the least severe to the most, and otherwise by name."""
    counts = Counter(case.label.casefold() for case in cases)
    if counts.keys() == {"0", "1", "2"}:
        log.info("Labels 0, 1 and 2 are read as in GBCU: %s. See --classes.", ", ".join(GBCU_CLASSES))
        return GBCU_CLASSES
    first = {case.label.casefold(): case for case in reversed(cases)}
    for label, count in counts.items():
        # A slip of the keyboard must not become a class.
        alike = difflib.get_close_matches(label, [n for n in counts if counts[n] >= 5 * count], 1, 0.8)
        if alike or count == 1:
            cause = f"may be a misspelling of {alike[0]!r}" if alike else "is on no other row"
            raise UsageError(
                f"{first[label].where}: the label {first[label].label[:60]!r} {cause}. "
                "Mend it, or name every class with --classes."
            )
    order = sorted(counts, key=lambda label: (_SEVERITY.get(label, 0), label))
    return [label if label in _SEVERITY else first[label].label for label in order]


def is_mask(name: str) -> bool:
    """BUSI keeps its segmentations among the images."""
    return "_mask" in name.casefold()


def _from_folders(source: Path) -> list[Case]:
    """``CLASS/…`` or ``SPLIT/CLASS/…``."""
    cases, masks = [], 0
    for found in discover([source]):
        *folders, name = found.path.relative_to(source).parts or ("",)
        if any(part.startswith((".", "__MACOSX")) for part in (*folders, name)):
            continue
        try:
            found.inspect()
        except InputError as error:
            if found.is_skipped(error):
                continue
            if found.error:  # A damaged image is still a case, which fails when read, as in a table.
                raise
        split = _split(folders.pop(0)) if folders and _split(folders[0]) in SPLITS else ""
        if not folders:
            raise UsageError(f"{found.path}: it is in no class's folder. Move it into one, or give a table.")
        if is_mask(name):
            masks += 1
        else:
            cases.append(Case(found.path, folders[0], str(found.path.parent), split=split))
    if masks:
        log.info("%s: %d files with _mask in their names are left out.", source, masks)
    return cases


def _split(name: str) -> str:
    return _SPLIT_NAMES.get(name.casefold(), name.casefold())
