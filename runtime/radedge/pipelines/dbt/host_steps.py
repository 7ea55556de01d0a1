"""The DBT image steps on the CPU. They define the answers that the kernels must give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from radedge.core import contrast
from radedge.core.geometry import Letterbox, Size, Window, overlaps
from radedge.execution.host import resample
from radedge.pipelines.dbt.settings import FULL, LEVELS, MAP_SIDE, MAX_BOXES, NMS, NOT_FINITE, SIDE, Settings
from radedge.pipelines.dbt.tissue import SliceWindow

Array = NDArray[Any]
HostSlices = Sequence[tuple[Array, Window]]

PADDING = 114
_FIRST_IN_BOX = 47_667  # Of a crop's 224×224 values in rising order, the first above their 95th percentile.


def letterboxed(equalised: Array, limit: Size, canvas: Size) -> Array:
    return _placed(equalised, Letterbox.fit(equalised.shape[:2], limit, canvas), canvas)


def _placed(equalised: Array, place: Letterbox, canvas: Size) -> Array:
    image, shown = np.full(canvas, PADDING, np.uint8), place.box.within(canvas)
    resized = cv2.resize(equalised, (place.width, place.height))
    image[shown.slices] = resized[shown.shifted(-place.left, -place.top).slices]
    return image


def _place_of(slices: HostSlices, limit: Size | None, canvas: Size) -> Letterbox:
    ((values, window),) = slices
    return Letterbox.fit(values.shape[:2], limit, canvas) if limit else Letterbox.seen_from(window)


class HostDetection:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._equalised = np.zeros((1, 1), np.uint8)

    def equalise(self, slices: HostSlices) -> None:
        ((values, window),) = slices
        assert isinstance(window, SliceWindow)
        stretched, tissue = np.zeros(values.shape, np.uint8), window.tissue.slices
        stretched[tissue] = contrast.stretch(values[tissue], window.span)  # The rest is black.
        self._equalised = contrast.equalise(stretched)

    def letterbox(self, slices: HostSlices, limit: Size | None, image: Array) -> None:
        canvas = image.shape[2:]
        levels = _placed(self._equalised, _place_of(slices, limit, canvas), canvas)
        np.divide(levels, np.float32(255), out=image[0, 0])

    def select_boxes(
        self,
        slices: HostSlices,
        canvas: Size | None,
        boxes: Array,
        confidence: Array,
        kept: Array,
        flags: Array,
        nms: str = NMS[0],
        by_class: Array | None = None,
        kept_classes: Array | None = None,
    ) -> None:
        kept[...] = 0
        cells = np.flatnonzero(confidence[0] > np.float32(self._settings.confidence))
        cells = cells[np.argsort(-confidence[0, cells], kind="stable")]
        centres, halves = boxes[0, :2, cells], boxes[0, 2:, cells] / np.float32(2)
        scores = confidence[:, cells].T if by_class is None else by_class[0, :, cells]
        if not all(np.isfinite(values).all() for values in (confidence, centres, halves, scores)):
            flags[...] = NOT_FINITE
            return
        rest = np.column_stack([centres - halves, centres + halves, confidence[0, cells]])
        rest = np.column_stack([rest, scores.argmax(axis=1).astype(np.float32)])
        place, classes = _place_of(slices, canvas, canvas or (0, 0)), np.zeros(MAX_BOXES, np.int32)
        for row in range(MAX_BOXES):
            if not len(rest):
                break
            best, rest = rest[0], rest[1:]
            kept[0, row], classes[row] = (*place.to_fractions(best[:4]), best[4]), best[5]
            rivals = rest[:, 5] == best[5] if nms == "by class" else nms == "agnostic"
            rest = rest[~(rivals & (overlaps(best, rest) > np.float32(self._settings.nms_iou)))]
        flags[...] = FULL if len(rest) else 0
        if kept_classes is not None:
            kept_classes[0] = classes

    def ensemble(self, first: Array, second: Array, found: Array) -> None:
        found[0] = np.concatenate([second[0], first[0]])
        found[0, :, 4] /= 2
        seekers, partners, unused = second[0], first[0], first[0, :, 4] > 0
        for row in np.flatnonzero(seekers[:, 4]):
            box = seekers[row]
            apart = (partners[:, :2] + partners[:, 2:4]) - (box[:2] + box[2:4])
            nearest = np.where(unused, np.square(apart).sum(axis=1), np.inf).argmin()
            other = partners[nearest]
            if unused[nearest] and overlaps(box, other[None])[0] >= self._settings.ensemble_iou:
                unused[nearest], found[0, MAX_BOXES + nearest] = False, 0
                corners = np.minimum(box, other)[:2], np.maximum(box, other)[2:4]
                found[0, row] = (*corners[0], *corners[1], (box[4] + other[4]) / 2)
        found[found[:, :, 4] < self._settings.ensemble_confidence] = 0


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
