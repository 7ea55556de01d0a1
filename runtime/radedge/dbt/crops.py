"""Cutting the square that the classifier sees."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from radedge.dbt.contrast import Span, equalise, stretch
from radedge.dbt.merge import Merged, whole_pixels
from radedge.frames import Pixels
from radedge.geometry import Box, Size
from radedge.running.feed import feed
from radedge.volumes import DECODERS, Slice, Stored, Volume

HELD_BYTES = 32 << 20  # About 250 squares of a typical lesion.


def square_around(box: Box, shape: Size) -> Box:
    """At a border the square is shifted, never padded. One that cannot fit is cut short."""
    side = max(box.width, box.height)
    left = max(min(box.x0 + box.width // 2 - side // 2, shape[1] - side), 0)
    top = max(min(box.y0 + box.height // 2 - side // 2, shape[0] - side), 0)
    return Box(left, top, min(left + side, shape[1]), min(top + side, shape[0]))


class Cutter:
    """Which boxes become findings is known only after the last slice, and by then the slices are gone.

    So the squares of the best boxes are held, in bounded memory, and any other is decoded again.
    """

    def __init__(self, volume: Volume, *, clahe: bool) -> None:
        self._volume = volume
        self._clahe = clahe
        self._held: dict[tuple[int, Box], tuple[Stored, Span]] = {}
        self._by_score: list[tuple[float, tuple[int, Box]]] = []
        self._bytes = 0

    def offer(self, index: int, values: Stored, span: Span, boxes: NDArray[np.float64]) -> None:
        if self._clahe:  # Such a crop depends on its whole slice.
            return
        for row in boxes:
            box = whole_pixels(row, values.shape[:2])
            square = values[square_around(box, values.shape[:2]).slices]
            room = self._bytes + square.nbytes <= HELD_BYTES
            if (index, box) in self._held or not (room or (self._by_score and row[4] > self._by_score[0][0])):
                continue
            self._held[index, box] = square.copy(), span
            heapq.heappush(self._by_score, (row[4], (index, box)))
            self._bytes += square.nbytes
            while self._bytes > HELD_BYTES:
                self._bytes -= self._held.pop(heapq.heappop(self._by_score)[1])[0].nbytes

    def crops(self, findings: Sequence[Merged], *, turned: bool) -> Iterator[tuple[int, Pixels]]:
        """Each finding's number and its stretched square. No slice is decoded twice for them."""
        missing: dict[int, list[int]] = {}
        for number, finding in enumerate(findings):
            if held := self._held.get((finding.slice, finding.box)):
                yield number, stretch(stretch(*held))
            else:
                missing.setdefault(finding.slice, []).append(number)

        def prepare(item: Slice, position: int) -> Pixels:
            stretched = stretch(np.asarray(item)[::-1, ::-1] if turned else np.asarray(item))
            return equalise(stretched) if self._clahe else stretched

        with closing(feed([self._volume[index] for index in missing], prepare, DECODERS)) as images:
            for numbers, image in zip(missing.values(), images, strict=True):
                for number in numbers:
                    yield number, stretch(image[square_around(findings[number].box, image.shape[:2]).slices])
