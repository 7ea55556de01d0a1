"""The classification steps on the CPU. They define the answers that the kernels must give."""

from __future__ import annotations

import numpy as np

from radedge.dbt.host_detection import Array, HostSlices
from radedge.dbt.pipeline import LEVELS
from radedge.dbt.settings import MAP_SIDE, SIDE
from radedge.running.resample import resample

# The 95th percentile lies a quarter of the way to this place from the one before.
_FIRST_IN_BOX = 47_667


def _bicubic_taps() -> tuple[Array, Array]:
    """OpenCV's: a = −0.75, half-pixel centres, edges repeated. Every weight is exact in float32."""
    source = (np.arange(SIDE) + 0.5) * MAP_SIDE / SIDE - 0.5
    cells = np.floor(source).astype(int) + np.arange(-1, 3)[:, None]
    d = np.abs(cells - source)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((-0.75 * d + 3.75) * d - 6) * d + 3)
    return np.clip(cells, 0, MAP_SIDE - 1), weights.astype(np.float32)


_CELLS, _WEIGHTS = _bicubic_taps()


class HostClassification:
    def prepare_crops(self, crops: HostSlices, images: Array) -> None:
        for (pixels, window), image in zip(crops, images, strict=True):
            image[0] = LEVELS[0, resample(pixels, window)]

    def rank_prototypes(self, maps: Array, ids: Array) -> None:
        best = np.fmax.reduce(maps, axis=(2, 3), initial=-np.inf)
        ids[...] = np.argsort(-best, axis=1, kind="stable")[:, : ids.shape[1]]

    def box_prototypes(self, maps: Array, ids: Array, boxes: Array) -> None:
        for row, rank in np.ndindex(ids.shape):
            boxes[row, rank] = peak_box(maps[row, ids[row, rank]])


def peak_box(similarity: Array) -> tuple[int, int, int, int]:
    if not np.isfinite(similarity).all():
        return 0, 0, SIDE, SIDE
    # Measured from its least value, a flat map is exactly flat, and rounding cannot invent a peak.
    large = _enlarge(_enlarge((similarity - similarity.min()).T).T)
    inside = large >= np.partition(large, _FIRST_IN_BOX, axis=None)[_FIRST_IN_BOX]
    rows, columns = np.flatnonzero(inside.any(axis=1)), np.flatnonzero(inside.any(axis=0))
    return columns[0], rows[0], columns[-1] + 1, rows[-1] + 1


def _enlarge(rows: Array) -> Array:
    a, b, c, d = rows[_CELLS] * _WEIGHTS[:, :, None]
    return np.asarray((a + d) + (b + c))  # In an order that mirror images share, so equal peaks stay equal.
