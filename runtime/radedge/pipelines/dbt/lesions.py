"""From each slice's boxes to findings in three dimensions."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.bundle import Bundle
from radedge.core.classes import softmax
from radedge.core.contrast import Span, equalise, stretch
from radedge.core.findings import Example, Lesion, Prototype
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size, overlaps
from radedge.core.volumes import Stored, Volume
from radedge.errors import NonFiniteError
from radedge.execution.sequence import Outputs
from radedge.pipelines.dbt.settings import Settings, picture_file
from radedge.pipelines.dbt.slices import on_cpu

HELD_BYTES = 64 << 20  # About 500 squares of a typical lesion.
_PAIRS = 1 << 13  # Pairs of boxes compared at once. With fewer, the time goes on calling NumPy.


class Detection(NamedTuple):
    """A finding that is not yet classified."""

    box: Box
    """In the turned slice."""
    slice: int
    slice_range: tuple[int, int]
    score: float


class NamedBox(NamedTuple):
    row: NDArray[np.float64]
    """x0, y0, x1, y1 in the turned slice, and confidence."""
    name: str
    """The class that its detector gave it."""


def detector_class(box: Box, named: Sequence[NamedBox]) -> str | None:
    """That of the box, among those of a finding's slice, which counts most by overlap × confidence.

    None if none overlaps it, as when only a one-class detector saw it.
    """
    rows = np.reshape([each.row for each in named], (-1, 5))
    weights = overlaps(np.array(box), rows) * rows[:, 4]
    return named[int(weights.argmax())].name if weights.any() else None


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


def nms_3d(
    by_slice: Sequence[NDArray[np.float64]], depths: Sequence[int], shape: Size, iou: float, reach: float
) -> Iterator[Detection]:
    """Best first. Each absorbs the boxes that overlap it within ``reach``, a share of the slices."""
    rows = np.concatenate([_with_depth(boxes, index, depths) for index, boxes in enumerate(by_slice)])
    for best, absorbed in _suppress(rows, iou, reach * len(depths)):
        seen = int(absorbed[:, 5].min()), int(absorbed[:, 5].max()) + 1
        yield Detection(whole_pixels(best, shape), int(best[5]), seen, float(best[4]))


def link_reach(slices: int) -> int:
    """How many slices apart a lesion's next box may be, since detectors miss the odd slice."""
    return 1 + max(slices // 20, 1)


def link_3d(
    by_slice: Sequence[NDArray[np.float64]],
    depths: Sequence[int],
    shape: Size,
    iou: float,
    blank: Collection[int] = (),
) -> Iterator[Detection]:
    """Best first. Each is followed up and down from its best box, until it is missing from several slices.

    A ``blank`` slice does not count as one of those.
    """
    order = sorted(set(range(len(depths))).difference(blank), key=depths.__getitem__)
    layers, reach = [by_slice[index] for index in order], link_reach(len(depths))
    free = [np.ones(len(boxes), bool) for boxes in layers]

    def absorb(layer: int, ends: NDArray[np.float64]) -> bool:
        """``ends`` is the best box and the latest, which this moves on, since a lesion may lie at a slant."""
        if not free[layer].any():
            return False
        shared = overlaps(ends, layers[layer]) * free[layer]
        if not (taken := (shared >= iou).any(axis=0) & free[layer]).any():
            return False
        free[layer] ^= taken
        ends[1] = layers[layer][(shared.sum(axis=0) + taken).argmax()]
        return True

    scores = [
        (-score, n, row) for n, boxes in enumerate(layers) for row, score in enumerate(boxes[:, 4].tolist())
    ]
    for _, start, row in sorted(scores):
        if not free[start][row]:
            continue
        best, seen = layers[start][row], [order[start]]
        free[start][row] = False
        absorb(start, np.stack([best, best]))
        for way in (-1, 1):
            ends, last, layer = np.stack([best, best]), start, start + way
            while 0 <= layer < len(layers) and abs(layer - last) <= reach:
                if absorb(layer, ends):
                    seen.append(order[last := layer])
                layer += way
        yield Detection(whole_pixels(best, shape), order[start], (min(seen), max(seen) + 1), float(best[4]))


def square_around(box: Box, shape: Size) -> Box:
    """At a border the square is shifted, never padded. One that cannot fit is cut short."""
    side = max(box.width, box.height)
    left = max(min(box.x0 + box.width // 2 - side // 2, shape[1] - side), 0)
    top = max(min(box.y0 + box.height // 2 - side // 2, shape[0] - side), 0)
    return Box(left, top, min(left + side, shape[1]), min(top + side, shape[0]))


class _Square(NamedTuple):
    row: NDArray[np.float64]
    """Its box, score, slice and depth."""
    values: Stored
    span: Span


class CropCache:
    """Keeps the squares that may become crops, as the findings are known only after the slices are gone.

    It holds those of the best findings so far, then former ones, which a later slice may bring back.
    A square that it lacks costs decoding its slice again.
    """

    def __init__(self, volume: Volume, settings: Settings, as_published: bool) -> None:
        self._volume, self._settings, self._as_published = volume, settings, as_published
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

        with closing(on_cpu(self._volume, list(missing), self._as_published)) as slices:
            for index, item in slices:
                image = stretch(item.values[::-1, ::-1] if turned else item.values, item.survey.span)
                image = equalise(image) if self._settings.crop_clahe else image
                for number in missing[index]:
                    yield number, stretch(image[square_around(findings[number].box, item.shape).slices])


class Explainer:
    """Turns the classifier's outputs for a crop into a ``Lesion``."""

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._settings = settings
        self._examples: dict[int, Example] = {}
        for number, box in enumerate(settings.classifier.source_boxes if settings.classifier else ()):
            with Image.open(bundle.file(picture_file(number))) as picture:
                self._examples[number] = Example(np.asarray(picture), box)

    def __call__(self, outputs: Outputs) -> Lesion:
        classes, classifier = self._settings.classes, self._settings.classifier
        crop = np.rint((outputs["crop"][0] + 1) * 127.5).astype(np.uint8)
        if classifier is None:
            return Lesion.unclassified(crop)
        logits, maps = outputs["logits"], outputs["similarity_maps"]
        if not (np.isfinite(logits).all() and np.isfinite(maps).all()):
            raise NonFiniteError("the classifier's output is not finite")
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
        return Lesion(classes, logits, softmax(logits), prototypes, maps, crop)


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
