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
        rivals = np.vstack([*(square.row for _, square in former), placed(boxes, index, depths)])
        best = {
            (int(row[5]), whole_pixels(row, shape)): row
            for row, _ in leaders(rivals, settings.merge_iou, settings.merge_reach * len(depths))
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
