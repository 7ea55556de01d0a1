"""Small copies of the slices around each finding, kept from the search so that none is decoded again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from radedge.core.contrast import Span, look_up, stretch
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size
from radedge.core.volumes import Stored, Volume
from radedge.pipelines.dbt.tissue import Surveyed, read_slice

REACH = 5  # Slices on each side of a finding's own.
_SIDE = 1000  # A slice is reduced by a whole factor, to no less than this.
_HELD_BYTES = 192 << 20  # About 150 full-size slices.


def reduction(shape: Size) -> int:
    """How many of a slice's pixels, each way, make one of its preview's."""
    return max(max(shape) // _SIDE, 1)


def mean_of_squares(pixels: Pixels, factor: int) -> Pixels:
    """What the GPU's ``reduce`` must give. Pillow's own rounds differently from one version to the next."""
    rows, columns = (np.arange(0, side, factor) for side in pixels.shape)
    sums, counts = (
        np.add.reduceat(np.add.reduceat(each, rows, dtype=np.int32), columns, axis=1)
        for each in (pixels, np.ones_like(pixels))
    )
    return np.asarray((sums + counts // 2) // counts, np.uint8)


def around(slices: Iterable[int], depths: Sequence[int]) -> list[int]:
    """The stored indices that a reader is shown, by depth: those near ``slices``, or else the middle one."""
    by_depth = sorted(range(len(depths)), key=depths.__getitem__)
    near = {depths[index] + step for index in slices for step in range(-REACH, REACH + 1)}
    return [index for index in by_depth if depths[index] in near] or [by_depth[len(depths) // 2]]


class _Held(NamedTuple):
    values: Stored
    """Within ``box``. The rest is air."""
    box: Box
    shape: Size
    span: Span
    cleaned: bool


class Previews:
    """Which slices matter is known only after the search, so it holds all that fit."""

    def __init__(self, volume: Volume) -> None:
        self._volume, self._room = volume, _HELD_BYTES
        self._held: dict[int, _Held] = {}

    def offer(self, index: int, item: Surveyed) -> None:
        """A slice on the host, at any scale."""
        if index not in self._held and self._room > 0:
            self._held[index] = _reduced(item)
            self._room -= self._held[index].values.nbytes

    def shown(self, indices: Iterable[int]) -> dict[int, Pixels]:
        """Those that are held, as a viewer shows them."""
        return {n: _shown(self._held[n], self._volume, n) for n in indices if n in self._held}


def decode_preview(volume: Volume, index: int) -> Pixels:
    """Of a slice that was not held."""
    return _shown(_reduced(read_slice(volume, index)), volume, index)


def _reduced(item: Surveyed) -> _Held:
    """Text and padding stay out, as they may name a patient. A clip in the breast is put back."""
    values, factor, span = item.values, reduction(item.shape), item.survey.span
    if item.excess is not None:
        values = np.where(values > span[0], values + item.excess, values)
    shape = max(item.shape[0] // factor, 1), max(item.shape[1] // factor, 1)
    x0, y0, x1, y1 = item.survey.tissue
    box = Box(x0 // factor, y0 // factor, -(-x1 // factor), -(-y1 // factor)).within(shape)
    part = values[Box(*(factor * end for end in box)).slices]
    if factor > 1 and part.size:
        part = np.asarray(cv2.resize(part, (box.width, box.height), interpolation=cv2.INTER_AREA))
    return _Held(part if part.base is None else part.copy(), box, shape, span, bool(item.set_aside))


def _shown(held: _Held, volume: Volume, index: int) -> Pixels:
    """A header's window may not suit a slice that was cleaned, whose values can have been shifted."""
    pixels = np.zeros(held.shape, np.uint8)
    if held.values.size:
        shades = volume.shades(index, held.span) if volume.shades and not held.cleaned else None
        part = stretch(held.values, held.span) if shades is None else look_up(shades, held.values)
        pixels[held.box.slices] = part
    return pixels
