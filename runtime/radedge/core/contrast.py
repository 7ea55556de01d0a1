"""The two changes of contrast that slices and crops go through on the host."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import Pixels

Span = tuple[int, int]


def span_of(values: NDArray[Any]) -> Span:
    return int(values.min()), int(values.max())


def is_blank(span: Span) -> bool:
    return span[1] - span[0] < 2


def stretch(values: NDArray[Any], span: Span | None = None) -> Pixels:
    """floor(255·(v − low)/(high − low)), exactly. ``span`` is that of the whole, if ``values`` is a part."""
    low, high = span or span_of(values)
    levels = np.arange(max(high + 1, 256))
    table = (255 * (np.clip(levels, low, high) - low) // max(high - low, 1)).astype(np.uint8)
    return look_up(table, values)


def look_up(table: Pixels, values: NDArray[Any]) -> Pixels:
    """Values past the table's end take its last entry."""
    if values.dtype == np.uint8:
        return np.asarray(cv2.LUT(values, table[:256]))
    result = np.empty(values.shape, np.uint8)
    for row in range(0, len(values), _BAND):
        table.take(values[row : row + _BAND], out=result[row : row + _BAND], mode="clip")
    return result


def equalise(stretched: Pixels) -> Pixels:
    return stretch(cv2.createCLAHE(clipLimit=2.0, tileGridSize=(8, 8)).apply(stretched))


_BAND = 32  # NumPy widens indices to 64 bits first. For this many rows, they stay in the cache.
