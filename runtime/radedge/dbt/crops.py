"""Cutting the square that the classifier sees."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.contrast import Span, equalise, stretch
from radedge.dbt.merge import Merged, leaders, placed, whole_pixels
from radedge.dbt.settings import Settings
from radedge.frames import Pixels
from radedge.geometry import Box, Size
from radedge.running.feed import feed
from radedge.volumes import DECODERS, Slice, Stored, Volume

HELD_BYTES = 64 << 20  # About 500 squares of a typical lesion.


def square_around(box: Box, shape: Size) -> Box:
    """At a border the square is shifted, never padded. One that cannot fit is cut short."""
    side = max(box.width, box.height)
    left = max(min(box.x0 + box.width // 2 - side // 2, shape[1] - side), 0)
    top = max(min(box.y0 + box.height // 2 - side // 2, shape[0] - side), 0)
    return Box(left, top, min(left + side, shape[1]), min(top + side, shape[0]))


class _Square(NamedTuple):
    row: NDArray[np.float64]
    """Its box, as ``leaders`` takes it."""
    values: Stored
    span: Span


class Cutter:
    """Which boxes become findings is known only after the last slice, and by then the slices are gone.

    So squares are held, in bounded memory: the best findings' so far, and then those of the boxes which these
    absorb, since a later slice can set one free. Any other is decoded again.
    """

    def __init__(self, volume: Volume, settings: Settings) -> None:
        self._volume, self._settings = volume, settings
        self._held: dict[tuple[int, Box], _Square] = {}

    def offer(self, index: int, values: Stored, span: Span, boxes: NDArray[np.float64]) -> None:
        if self._settings.crop_clahe:  # After CLAHE, a crop depends on its whole slice.
            return
        shape, offered = values.shape[:2], {}
        for row in placed(boxes, index, self._volume.depths):
            box = whole_pixels(row, shape)
            offered[index, box] = _Square(row, values[square_around(box, shape).slices], span)
        self._held |= offered
        if sum(square.values.nbytes for square in self._held.values()) > HELD_BYTES:
            self._make_room()
        for key in offered.keys() & self._held.keys():
            self._held[key] = offered[key]._replace(values=offered[key].values.copy())

    def _make_room(self) -> None:
        settings, squares = self._settings, list(self._held.items())
        rows = np.array([(*square.row, number) for number, (_, square) in enumerate(squares)])
        reach = settings.merge_reach * len(self._volume)
        best = [int(row[-1]) for row, _ in leaders(rows, settings.merge_iou, reach)]
        others = sorted({*range(len(rows))} - {*best}, key=lambda number: -rows[number, 4])
        self._held, used = {}, 0
        # The others leave some room, or this would be done again for every slice.
        for numbers, limit in ((best, HELD_BYTES), (others, HELD_BYTES * 3 // 4)):
            for key, square in (squares[number] for number in numbers):
                if used + square.values.nbytes <= limit:
                    self._held[key], used = square, used + square.values.nbytes

    def crops(self, findings: Sequence[Merged], *, turned: bool) -> Iterator[tuple[int, Pixels]]:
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
