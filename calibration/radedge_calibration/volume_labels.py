"""Which volumes hold a cancer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from radedge.core.volumes import Volume
from radedge.errors import UsageError
from radedge.readers import labels
from radedge.readers.tables import Row, read_table
from radedge_calibration.measures import malignant_classes

_TRUTH = f"{labels.LABEL}|Cancer"
_HARMLESS = ("normal", "benign", "actionable")


class Label(NamedTuple):
    cancer: int | None
    patient: str
    trained_on: bool


class VolumeLabels:
    """From the DBTex table of labels or of boxes, a table of paths, or a folder per class."""

    def __init__(self, source: Path | None, images: Path | None, classes: Sequence[str]) -> None:
        serious = {classes[index].casefold() for index in malignant_classes(classes)}
        self._names = dict.fromkeys((*_HARMLESS, *map(str.casefold, classes), "0"), 0)
        self._names |= dict.fromkeys((*serious, "malignant", "cancer", "1"), 1)
        self._known: dict[object, Label] = {}
        rows = read_table(source, (_TRUTH,), ("StudyUID", "View")) if source and not source.is_dir() else []
        if any(row["StudyUID"] and row["View"] for row in rows):
            for row in rows:
                self._add(_volume(row), row[_TRUTH] or "0", row.where)
        elif source:
            for case in labels.read_cases(source, images):
                self._add(os.path.realpath(case.path), case.label, case.where, case.patient, case.split)

    def of(self, volume: Volume) -> Label:
        patient, study, view = volume.identity
        label = self._known.get((study, view)) or self._known.get(os.path.realpath(volume.source or ""))
        return label._replace(patient=label.patient or patient) if label else Label(None, patient, False)

    def _add(self, key: object, name: str, where: str, patient: str = "", split: str = "") -> None:
        if (cancer := self._names.get(name.casefold())) is None:
            raise UsageError(
                f"{where}: the label {name[:60]!r} is unknown. Use one of {', '.join(self._names)}."
            )
        # A volume has a row for each of its lesions, and goes by the worst.
        worst = max(cancer, self._known[key].cancer or 0) if key in self._known else cancer
        self._known[key] = Label(worst, patient, split == "train")


def _volume(row: Row) -> tuple[str, str]:
    return row["StudyUID"], row["View"].casefold()
