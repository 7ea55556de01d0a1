"""``predictions.csv``, in the format of the DBTex challenge."""

from __future__ import annotations

import csv
from collections import Counter
from pathlib import Path

from radedge.findings import Screening
from radedge.outputs.files import private
from radedge.tables import as_text
from radedge.volumes import Identity

_COLUMNS = ("PatientID", "StudyUID", "View", "X", "Width", "Y", "Height", "Z", "Depth", "Score")


class Predictions:
    def __init__(self, path: Path, notice: str = "") -> None:
        self._file = open(path, "x", encoding="utf-8", errors="backslashreplace", newline="", opener=private)  # noqa: SIM115
        self._table = csv.writer(self._file)
        self._notice = [as_text(notice)] if notice else []
        self._table.writerow([*_COLUMNS, *["Notice"] * len(self._notice)])
        self._seen: Counter[tuple[str, str]] = Counter()

    def add(self, identity: Identity, result: Screening) -> Identity:
        """Gives the names that were written. No two volumes share them, or their boxes would be pooled."""
        study, view = identity.study or str(result.source), identity.view or "unknown"
        self._seen[study, view] += 1
        repeat = self._seen[study, view]
        names = Identity(identity.patient, study, view if repeat == 1 else f"{view}-{repeat}")
        for finding in result.findings:
            # BCS-DBT's boxes are in the turned image. The metric takes only the middle of Z and Depth.
            box = result.as_seen(finding.box)
            place = box.x0, box.width, box.y0, box.height, finding.slice, 1
            self._table.writerow([*map(as_text, names), *place, finding.score, *self._notice])
        self._file.flush()
        return names

    def close(self) -> None:
        self._file.close()
