"""From each slice's boxes to findings in three dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.geometry import Box, Size, overlaps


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
    x0, y0, x1, y1 = (round(value) for value in corners[:4].tolist())
    x0, y0 = min(x0, shape[1] - 1), min(y0, shape[0] - 1)
    return Box(x0, y0, max(x1, x0 + 1), max(y1, y0 + 1))


def merge(
    by_slice: Sequence[NDArray[np.float64]], depths: Sequence[int], shape: Size, iou: float, reach: float
) -> Iterator[Merged]:
    """The best remaining box absorbs those that overlap it within ``reach`` of the slices. Best first."""
    slices = np.repeat(np.arange(len(by_slice)), [len(boxes) for boxes in by_slice])
    rest = np.column_stack([np.concatenate(by_slice), slices, np.asarray(depths)[slices]])
    rest = rest[np.lexsort((rest[:, 6], -rest[:, 4]))]
    while len(rest):
        best = rest[0]
        absorbed = (overlaps(best, rest) >= iou) & (np.abs(rest[:, 6] - best[6]) <= reach * len(depths))
        absorbed[0] = True
        seen, rest = rest[absorbed, 5], rest[~absorbed]
        yield Merged(
            whole_pixels(best, shape), int(best[5]), (int(seen.min()), int(seen.max()) + 1), float(best[4])
        )
