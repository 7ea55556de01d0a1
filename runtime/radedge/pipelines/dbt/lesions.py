"""From each slice's boxes to findings in three dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.bundle import Bundle
from radedge.core.contrast import Span, equalise, stretch
from radedge.core.findings import Example, Lesion, Prototype
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size, overlaps
from radedge.core.results import softmax
from radedge.core.volumes import DECODERS, Slice, Stored, Volume
from radedge.errors import NonFiniteError
from radedge.execution.sequence import Outputs
from radedge.execution.stream import feed
from radedge.pipelines.dbt.settings import Settings, picture_file

_PAIRS = 1 << 13  # Of boxes that are compared in one step. One box a step spends its time in NumPy's calls.


class Detection(NamedTuple):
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


def _with_depth(boxes: NDArray[np.float64], index: int, depths: Sequence[int]) -> NDArray[np.float64]:
    """One slice's boxes, with columns added for its index and its depth."""
    return np.column_stack([boxes, np.tile((index, depths[index]), (len(boxes), 1))])


def _suppress(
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


def nms_3d(
    by_slice: Sequence[NDArray[np.float64]], depths: Sequence[int], shape: Size, iou: float, reach: float
) -> Iterator[Detection]:
    """Best first. ``reach`` is a share of the slices."""
    rows = np.concatenate([_with_depth(boxes, index, depths) for index, boxes in enumerate(by_slice)])
    for best, absorbed in _suppress(rows, iou, reach * len(depths)):
        seen = int(absorbed[:, 5].min()), int(absorbed[:, 5].max()) + 1
        yield Detection(whole_pixels(best, shape), int(best[5]), seen, float(best[4]))


HELD_BYTES = 64 << 20  # About 500 squares of a typical lesion.


def square_around(box: Box, shape: Size) -> Box:
    """At a border the square is shifted, never padded. One that cannot fit is cut short."""
    side = max(box.width, box.height)
    left = max(min(box.x0 + box.width // 2 - side // 2, shape[1] - side), 0)
    top = max(min(box.y0 + box.height // 2 - side // 2, shape[0] - side), 0)
    return Box(left, top, min(left + side, shape[1]), min(top + side, shape[0]))


class _Square(NamedTuple):
    row: NDArray[np.float64]
    """Its box, as ``_suppress`` takes it."""
    values: Stored
    span: Span


class CropCache:
    """Which boxes become findings is known only after the last slice, and by then the slices are gone.

    So squares are held, in bounded memory: the best findings' so far, and then those of boxes that once were,
    since a later slice can absorb the box that absorbed them. Any other is decoded again.
    """

    def __init__(self, volume: Volume, settings: Settings) -> None:
        self._volume, self._settings = volume, settings
        self._held: dict[tuple[int, Box], _Square] = {}

    def offer(self, index: int, values: Stored, span: Span, boxes: NDArray[np.float64]) -> None:
        settings, depths, shape = self._settings, self._volume.depths, values.shape[:2]
        if settings.crop_clahe:  # After CLAHE, a crop depends on its whole slice.
            return
        former = sorted(self._held.items(), key=lambda item: -item[1].row[4])
        rivals = np.vstack([*(square.row for _, square in former), _with_depth(boxes, index, depths)])
        best = {
            (int(row[5]), whole_pixels(row, shape)): row
            for row, _ in _suppress(rivals, settings.merge_iou, settings.merge_reach * len(depths))
        }
        held, room = {}, HELD_BYTES
        for key in best | dict(former):
            square = self._held.get(key) or _Square(
                best[key], values[square_around(key[1], shape).slices].copy(), span
            )
            if (room := room - square.values.nbytes) < 0:
                break
            held[key] = square
        self._held = held

    def crops(self, findings: Sequence[Detection], *, turned: bool) -> Iterator[tuple[int, Pixels]]:
        """Each finding's number and its stretched square. No slice is decoded twice for them."""
        missing: dict[int, list[int]] = {}
        for number, finding in enumerate(findings):
            if held := self._held.get((finding.slice, finding.box)):
                yield number, stretch(stretch(held.values, held.span))
            else:
                missing.setdefault(finding.slice, []).append(number)

        def prepare(item: Slice, position: int) -> Pixels:
            stretched = stretch(np.asarray(item)[::-1, ::-1] if turned else np.asarray(item))
            return equalise(stretched) if self._settings.crop_clahe else stretched

        with closing(feed([self._volume[index] for index in missing], prepare, DECODERS)) as images:
            for numbers, image in zip(missing.values(), images, strict=True):
                for number in numbers:
                    yield number, stretch(image[square_around(findings[number].box, image.shape[:2]).slices])


class Explainer:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._settings = settings
        self._examples: dict[int, Example] = {}
        for number, box in enumerate(settings.classifier.source_boxes):
            with Image.open(bundle.file(picture_file(number))) as picture:
                self._examples[number] = Example(np.asarray(picture), box)

    def __call__(self, outputs: Outputs) -> Lesion:
        logits, maps = outputs["logits"], outputs["similarity_maps"]
        if not (np.isfinite(logits).all() and np.isfinite(maps).all()):
            raise NonFiniteError("the classifier's output is not finite")
        classes, classifier = self._settings.classes, self._settings.classifier
        weights = classifier.last_layer[int(logits.argmax())]
        prototypes = tuple(
            Prototype(
                number,
                classes[classifier.prototype_classes[number]],
                float(maps[number].max()),
                weights[number],
                Box(*box),
                self._examples.get(number),
            )
            for number, box in zip(
                outputs["prototype_ids"].tolist(), outputs["prototype_boxes"].tolist(), strict=True
            )
        )
        crop = np.rint((outputs["crop"][0] + 1) * 127.5).astype(np.uint8)
        return Lesion(classes, logits, softmax(logits), prototypes, maps, crop)
