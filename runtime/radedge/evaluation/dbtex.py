"""The DBTex tables: predictions, true boxes and labels."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from radedge.errors import UsageError
from radedge.evaluation.intervals import Floats
from radedge.readers.tables import Row, read_table

Volume = tuple[str, str]  # StudyUID, View

_VOLUME = ("StudyUID", "View")
_PREDICTION = ("X", "Y", "Width", "Height", "Z", "Depth", "Score")
_BOX = ("X", "Y", "Width", "Height", "Slice", "VolumeSlices")
_BIOPSIED = ("Benign", "Cancer")


def read_predictions(path: Path) -> dict[Volume, Floats]:
    """Rows of X, Y, Width, Height, Z, Depth, Score. An ID may be empty: not every scan has one."""
    rows = read_table(path, _VOLUME + _PREDICTION)
    values = _numbers(rows, _PREDICTION)
    for column in ("Width", "Height", "Depth"):
        for bad in np.flatnonzero(values[:, _PREDICTION.index(column)] < 0):
            raise rows[bad].error(column, "a size cannot be negative. Correct it.")
    return _by_volume([(row["StudyUID"], row["View"]) for row in rows], values)


def read_boxes(path: Path) -> dict[Volume, Floats]:
    """Rows of X, Y, Width, Height, Slice, VolumeSlices."""
    rows = read_table(path, _VOLUME + _BOX)
    if not rows:
        raise UsageError(f"{path}: it has no boxes, so there is no sensitivity. Give a table with lesions.")
    for row in rows:
        for column in ("Width", "Height", "VolumeSlices"):
            if row.number(column) <= 0:
                raise row.error(column, "a size must be above 0. Correct it.")
        if not 0 <= row.number("Slice") <= row.number("VolumeSlices"):
            raise row.error("Slice", f"the volume has {row['VolumeSlices']} slices. Correct it.")
    return _by_volume([_named_volume(row) for row in rows], _numbers(rows, _BOX))


def read_box_classes(path: Path) -> dict[tuple[Volume, tuple[float, ...]], set[str]]:
    """What the Class column calls each row of ``read_boxes``. A repeated box may have several names."""
    rows = [row for row in read_table(path, _VOLUME + _BOX, ("Class",)) if row["Class"]]
    classes = defaultdict(set)
    for row in rows:
        classes[_named_volume(row), tuple(map(row.number, _BOX))].add(row["Class"])
    return dict(classes)


def read_labels(path: Path) -> list[tuple[Volume, bool]]:
    """Each row's volume, and whether it was biopsied, which in DBTex means that it has boxes."""
    return [
        (_named_volume(row), any(row[column] and row.number(column) for column in _BIOPSIED))
        for row in read_table(path, _VOLUME, _BIOPSIED)
    ]


def _named_volume(row: Row) -> Volume:
    for column in _VOLUME:
        if not row[column]:
            raise row.error(column, "a volume is known by its StudyUID and View. Fill in both.")
    return row["StudyUID"], row["View"]


def _numbers(rows: list[Row], columns: tuple[str, ...]) -> Floats:
    cells = (row.number(column) for row in rows for column in columns)
    return np.fromiter(cells, np.float64).reshape(-1, len(columns))


def _by_volume(volumes: list[Volume], values: Floats) -> dict[Volume, Floats]:
    places = defaultdict(list)
    for place, volume in enumerate(volumes):
        places[volume].append(place)
    return {volume: values[own] for volume, own in places.items()}


MIN_RADIUS = 100  # Pixels.
MIN_IOU = 0.1  # Berti et al. 2025, section 2.5.


def nearest_hits(predictions: Floats, boxes: Floats) -> NDArray[np.intp]:
    """The DBTex rule. For each prediction, the index of the box that it hits, or -1."""
    found, true = predictions[:, None], boxes[None]
    offsets = (found[..., :2] + found[..., 2:4] / 2) - (true[..., :2] + true[..., 2:4] / 2)
    in_plane = (offsets**2).sum(axis=-1)  # Squares keep a centre right on the limit exact.
    radius = np.maximum(MIN_RADIUS**2, (true[..., 2:4] ** 2).sum(axis=-1) / 4)
    depth, within = _depths(predictions, boxes)
    hits = (in_plane <= radius) & within
    return np.where(hits.any(axis=1), np.where(hits, in_plane + depth**2, np.inf).argmin(axis=1), -1)


def count_overlapped(predictions: Floats, boxes: Floats) -> int:
    """The paper's rule. Best score first, each prediction takes the free box that it overlaps most."""
    predictions = predictions[np.argsort(-predictions[:, -1], kind="stable")]
    found, true = predictions[:, None], boxes[None]
    ends = np.minimum(found[..., :2] + found[..., 2:4], true[..., :2] + true[..., 2:4])
    shared = (ends - np.maximum(found[..., :2], true[..., :2])).clip(0).prod(axis=-1)
    iou = shared / (found[..., 2:4].prod(axis=-1) + true[..., 2:4].prod(axis=-1) - shared)
    iou *= (iou > MIN_IOU) & _depths(predictions, boxes)[1]
    free = np.ones(len(boxes), bool)
    for overlaps in iou[iou.any(axis=1)]:
        if (offers := overlaps * free).any():
            free[offers.argmax()] = False
    return int((~free).sum())


def _depths(predictions: Floats, boxes: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Slices between each centre and each box, and whether that is within a quarter of the volume."""
    depth = np.abs((predictions[:, 4] + predictions[:, 5] / 2)[:, None] - boxes[:, 4])
    # A centre is half a slice from its own slice, so in a lone image nothing would ever hit.
    return depth, depth <= np.maximum(boxes[:, 5] / 4, 0.5)
