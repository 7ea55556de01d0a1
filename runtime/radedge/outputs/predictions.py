"""The rows of ``predictions.csv``, in the format of the DBTex challenge."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from radedge.geometry import Box
from radedge.tables import as_text

_COLUMNS = ("PatientID", "StudyUID", "View", "X", "Width", "Y", "Height", "Z", "Depth", "Score")


def header(notice: str) -> bytes:
    return _encoded([[*_COLUMNS, *["Notice"] * bool(notice)]])


def rows(patient: str, line: Mapping[str, Any], notice: str) -> bytes:
    """One for each finding in a line of ``results.jsonl``."""
    names, end = list(map(as_text, (patient, line["study"], line["view"]))), [as_text(notice)] * bool(notice)

    boxes = ((finding, box_of(finding, line)) for finding in line["findings"])
    # The metric takes only the middle of Z and Depth.
    return _encoded(
        [*names, b.x0, b.width, b.y0, b.height, f["slice"], 1, f["score"], *end] for f, b in boxes
    )


def box_of(finding: Mapping[str, Any], line: Mapping[str, Any]) -> Box:
    """In the turned image, as BCS-DBT's boxes are."""
    return Box(*finding["box"]).turned(line["shape"]) if line["turned"] else Box(*finding["box"])


def _encoded(table: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(table)
    return text.getvalue().encode(errors="backslashreplace")
