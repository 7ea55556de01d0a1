"""From each slice's boxes to findings in three dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.geometry import Box, Size, overlaps

_PAIRS = 1 << 13  # Of boxes that are compared in one step. One box a step spends its time in NumPy's calls.


class Merged(NamedTuple):
    box: Box
    """In the turned slice."""
    slice: int
    slice_range: tuple[int, int]
    score: float


def in_pixels(found: NDArray[np.float64], shape: Size) -> NDArray[np.float64]:
    """A slice's list of boxes, less its empty rows and any box that lay wholly in the padding."""
    boxes = found * (shape[1], shape[0], shape[1], shape[0], 1)
    return boxes[(boxes[:, 4] > 0) & (boxes[:, 2:4] > boxes[:, :2]).all(axis=1)]


def whole_pixels(corners: NDArray[np.float64], shape: Size) -> Box:
    """The nearest box that has at least one pixel."""

    def ends(low: float, high: float, size: int) -> tuple[int, int]:
        middle = min(int((low + high) / 2), size - 1)
        return min(round(low), middle), max(round(high), middle + 1)

    left, top, right, bottom = corners[:4].tolist()
    (x0, x1), (y0, y1) = ends(left, right, shape[1]), ends(top, bottom, shape[0])
    return Box(x0, y0, x1, y1)


def placed(boxes: NDArray[np.float64], index: int, depths: Sequence[int]) -> NDArray[np.float64]:
    """One slice's boxes, with columns added for its index and its depth."""
    return np.column_stack([boxes, np.tile((index, depths[index]), (len(boxes), 1))])


def leaders(
    rows: NDArray[np.float64], iou: float, reach: float
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Each best remaining box in turn, and all that it absorbs within ``reach`` slices, itself included."""
    rest = rows[np.lexsort((rows[:, 6], -rows[:, 4]))]
    while len(rest):
        best = rest[: max(_PAIRS // len(rest), 1)]
        absorbs = (overlaps(best, rest) >= iou) & (np.abs(rest[:, 6] - best[:, 6, None]) <= reach)
        np.fill_diagonal(absorbs, True)
        free = np.ones(len(rest), bool)
        for row in range(len(best)):
            if free[row]:
                absorbed = absorbs[row] & free
                yield best[row].copy(), rest[absorbed]
                free ^= absorbed
        rest = rest[free]


def merge(
    by_slice: Sequence[NDArray[np.float64]], depths: Sequence[int], shape: Size, iou: float, reach: float
) -> Iterator[Merged]:
    """Best first. ``reach`` is a share of the slices."""
    rows = np.concatenate([placed(boxes, index, depths) for index, boxes in enumerate(by_slice)])
    for best, absorbed in leaders(rows, iou, reach * len(depths)):
        seen = int(absorbed[:, 5].min()), int(absorbed[:, 5].max()) + 1
        yield Merged(whole_pixels(best, shape), int(best[5]), seen, float(best[4]))
