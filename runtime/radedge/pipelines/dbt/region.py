"""The window of a detector's canvas that holds the breast.

A window is cut from the canvas that the whole slice would have had, on its coarsest grid. So every
pixel and every cell in it is the whole slice's, and only the context differs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from radedge.bundle import Bundle
from radedge.core.geometry import Box, Letterbox, Size, Window
from radedge.errors import UsageError
from radedge.pipelines.dbt.settings import Settings

# In fortieths of the detector's size, which at 1280 are its steps. Least first. Of all sets of five,
# this one searches least of 103 real slices, and a sixth shape would save only 1% more.
_UNITS, _MARGIN = 40, 1
_SHAPES = ((40, 16), (34, 19), (40, 20), (40, 23), (40, 28))
# For a second look, with 128 pixels around the breast, these search 71%. Each is held in two precisions.
_FEWER_SHAPES = ((40, 16), (40, 19), (40, 22), (40, 26))


@dataclass(frozen=True)
class Regions:
    limit: Size
    step: int
    margin: int = 0
    """How many of the detectors' pixels a window has around the tissue, if more than a fortieth."""
    units: tuple[Size, ...] = _SHAPES

    @property
    def shapes(self) -> list[Size]:
        def side(units: int, limit: int) -> int:
            return -(-units * limit // (_UNITS * self.step)) * self.step

        shapes = {(side(rows, self.limit[0]), side(columns, self.limit[1])) for rows, columns in self.units}
        return sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape))

    def for_second_look(self, margin: int = 0) -> Regions:
        return replace(self, margin=margin, units=_FEWER_SHAPES)

    def around(self, tissue: Box, shape: Size) -> Region | None:
        """The least window that holds ``tissue`` and a margin, in a slice of ``shape``. None if none does."""
        canvas = Letterbox.least_canvas(shape, self.limit, self.step)
        place = Letterbox.fit(shape, self.limit, canvas)
        margin, step = max(-(-_MARGIN * max(self.limit) // _UNITS), self.margin), self.step

        def needed(low: int, high: int, size: int, scaled: int, offset: int, end: int) -> range:
            """In steps. Resizing spreads a pixel as far as its neighbours' centres."""
            first = (2 * low - 1) * scaled // (2 * size) + offset - margin
            last = -(-(2 * high + 1) * scaled // (2 * size)) + offset + margin
            return range(max(first, 0) // step, -(-min(last, end) // step))

        def start(steps: range, side: int, end: int) -> int:
            return min(max(steps.start - (side // step - len(steps)) // 2, 0) * step, end - side)

        down = needed(tissue.y0, tissue.y1, shape[0], place.height, place.top, canvas[0])
        across = needed(tissue.x0, tissue.x1, shape[1], place.width, place.left, canvas[1])
        for rows, columns in self.shapes:
            fits = len(down) * step <= rows <= canvas[0] and len(across) * step <= columns <= canvas[1]
            if fits and (rows, columns) != canvas:
                left = start(across, columns, canvas[1]) - place.left
                top = start(down, rows, canvas[0]) - place.top
                return Region(
                    (rows, columns), Window(Box.whole(shape), place.width, place.height, left, top, rows)
                )
        return None


@dataclass(frozen=True)
class Region:
    size: Size
    """The rows and columns of the detectors' input."""
    window: Window
    """Where that starts in the resized slice: before it, if it takes in padding. ``side`` is not read."""

    @property
    def area(self) -> Box:
        """The slice's pixels that it covers."""
        box, whole = self.window.box_to_frame(Box.whole(self.size)), self.window.region
        return box.within((whole.height, whole.width))


def regions_of(bundle: Bundle) -> Regions:
    """Refuses detectors that cannot share a window."""
    detectors = Settings.of(bundle).detectors
    if any(detector.fixed for detector in detectors):
        raise UsageError(
            f"{bundle.path}: a detector takes one size of input, so it cannot search the breast region. "
            "Leave out --region, or build the bundle from .pt files."
        )
    first, *others = {Regions(detector.limit, detector.step) for detector in detectors}
    if others:
        raise UsageError(
            f"{bundle.path}: the detectors differ in size, so they cannot share the breast region. "
            "Leave out --region, or build the bundle with one --size."
        )
    return first
