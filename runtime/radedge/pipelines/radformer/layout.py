"""What of a frame is analysed: its panes, and the square windows that cover each.

Everything here is in displayed pixels. Only results are turned back to stored ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from radedge.core.frames import Frame, Pixels
from radedge.core.geometry import Box, Window
from radedge.core.scan_area import find_panes
from radedge.core.tissue import untinted, why_not_a_scan
from radedge.cuda.arrays import GpuImage
from radedge.errors import BlankFrameError, DeclinedError, UsageError
from radedge.execution.sequence import Picture
from radedge.pipelines.inputs import check_region
from radedge.pipelines.radformer.host_steps import is_flat
from radedge.pipelines.radformer.settings import SIDE

BLANK = "the analysed area is blank, so it gets no verdict. Check the export or the probe."

_NEARLY_SQUARE = 1.25  # Up to 5:4, the centre square leaves out at most a tenth at each end.
_LONGEST_STEP = 0.6  # Of a window's side. Any lesion under 0.4 of it then lies whole in some window.
_NO_SCAN = "no scan was found in the picture; give its scan area with --region"


class Pane(NamedTuple):
    """One scan. A dual view has two."""

    pixels: Pixels | GpuImage
    """Just the scan, with no tint."""
    windows: tuple[Window, ...]
    """The centre square, and then any to its sides."""

    def picture(self, window: Window) -> Picture:
        return Picture(self.pixels, _at_origin(window))


class Layout(NamedTuple):
    shape: tuple[int, ...]
    panes: Sequence[Pane]
    notes: tuple[str, ...]


@lru_cache(maxsize=256)  # A stream's frames are alike.
def windows_over(pane: Box, aspect: float = 1) -> tuple[Window, ...]:
    """Squares in the scan's true shape, which overlap and reach both of its ends."""
    centre = Window.centre_crop(pane, SIDE, aspect)
    spare = max(centre.width, centre.height) - SIDE
    if spare <= (_NEARLY_SQUARE - 1) * SIDE:
        return (centre,)
    steps = 2 * math.ceil(spare / 2 / (_LONGEST_STEP * SIDE))
    starts = (round(spare * step / steps) for step in range(steps + 1) if 2 * step != steps)
    wide = centre.width > centre.height
    return centre, *(replace(centre, left=start) if wide else replace(centre, top=start) for start in starts)


@dataclass(frozen=True)
class Framing:
    """How a model prepares its frames."""

    region: Box | None
    """The user's, in stored pixels."""
    as_published: bool
    any_image: bool
    anatomy: str | None
    download: Callable[[GpuImage], Pixels]

    def __call__(
        self, frame: Frame, pixels: Pixels | GpuImage, find: Callable[[Pixels], Sequence[Box]] = find_panes
    ) -> Layout:
        """Raises ``InputError`` for a frame that the networks need not see."""
        if not self.any_image and self.anatomy and frame.anatomy not in (None, self.anatomy):
            raise DeclinedError(
                f"the header says that this is a scan of the {frame.anatomy}, and the model knows only the "
                f"{self.anatomy}. If the scanner's preset was wrong, use --any-image."
            )
        boxes, notes = self._given(frame, pixels.shape), frame.notes
        for box in boxes or [Box.whole(pixels.shape)]:
            check_region(box, pixels.shape, frame.aspect)
        if self.as_published:
            box = boxes[0] if boxes else Box.whole(pixels.shape)
            pane = Pane(_part(pixels, box), (_centre(box),))
            if not self.any_image and (error := _fault(self._on_host(pane.pixels))):
                raise error
            return Layout(pixels.shape, [pane], notes)

        seen = self._on_host(pixels)
        checked = self.any_image or (not boxes and find is find_panes)  # It returns only tissue.
        if not boxes and not (boxes := find(seen)):
            if not self.any_image:
                raise _fault(seen) or _declined(_NO_SCAN)
            boxes = [Box.whole(seen.shape)]
        panes, errors = [], []
        for box in boxes:
            check_region(box, seen.shape, frame.aspect)
            plain = untinted(shown := seen[box.slices])
            if not checked and (error := _fault(plain)):
                errors.append(error)
            else:  # A frame on a GPU is read there, unless it had a tint.
                own = _part(pixels, box) if plain is shown else plain
                panes.append(Pane(own, windows_over(box, frame.aspect)))
        if not panes:
            raise errors[0]
        if errors:
            notes += (f"{len(errors)} of the {len(boxes)} panes showed no tissue, and had no verdict.",)
        return Layout(seen.shape, panes, notes)

    def _given(self, frame: Frame, shape: Sequence[int]) -> Sequence[Box]:
        if self.region:
            return [Box(*frame.orientation.to_displayed(self.region, shape))]
        if frame.panes and not self.as_published:
            return frame.panes
        return [frame.region] if frame.region else []

    def _on_host(self, pixels: Pixels | GpuImage) -> Pixels:
        seen = self.download(pixels) if isinstance(pixels, GpuImage) else pixels
        return seen[:, :, 0] if seen.shape[2:] == (1,) else seen


def region_of(corners: Sequence[int] | None) -> Box | None:
    """From the option of ``load``."""
    if corners is None:
        return None
    if np.shape(corners) == (4,) and np.asarray(corners).dtype.kind in "iu":
        box = Box(*map(int, corners))
        if min(box) >= 0 and min(box.width, box.height) > 0:
            return box
    raise UsageError(f"The region {corners!r} is not a box. For ultrasound, give x0, y0, x1, y1 in pixels.")


def _fault(pixels: Pixels) -> BlankFrameError | DeclinedError | None:
    if (reason := why_not_a_scan(pixels)) is None:
        return None
    return BlankFrameError(BLANK) if is_flat(pixels) else _declined(reason)


def _declined(reason: str) -> DeclinedError:
    cause, _, remedy = reason.rstrip(".").partition("; ")
    return DeclinedError(f"{cause}. {remedy[0].upper()}{remedy[1:]}." if remedy else f"{cause}.")


def _part(pixels: Pixels | GpuImage, box: Box) -> Pixels | GpuImage:
    return pixels.part(box) if isinstance(pixels, GpuImage) else pixels[box.slices]


@lru_cache(maxsize=256)
def _centre(box: Box) -> Window:
    return Window.centre_crop(box, SIDE)


@lru_cache(maxsize=256)
def _at_origin(window: Window) -> Window:
    return replace(window, region=Box(0, 0, window.region.width, window.region.height))
