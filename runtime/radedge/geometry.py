"""Boxes, and the changes of coordinates between a stored frame and a network's input.

Coordinates are continuous, with the origin at the top-left *corner* of pixel (0, 0), x to the
right and y down. Pixel (3, 5) is thus the box (3, 5, 4, 6).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Box(NamedTuple):
    """Whole pixels, with ``x1`` and ``y1`` exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def width(self) -> int:
        return self.x1 - self.x0

    @property
    def height(self) -> int:
        return self.y1 - self.y0

    @property
    def slices(self) -> tuple[slice, slice]:
        """Rows, then columns: ``image[box.slices]`` is the box's content."""
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    def shifted(self, dx: int, dy: int) -> Box:
        return Box(self.x0 + dx, self.y0 + dy, self.x1 + dx, self.y1 + dy)


@dataclass(frozen=True)
class Window:
    """A square cut from a resized region of a frame.

    ``region`` is resized to ``width`` × ``height``, and the square of ``side`` pixels at
    (``left``, ``top``) is kept. A 448×224 frame under ``centre_crop(region, 224)`` keeps its
    size and loses 112 columns on each side, so window point (0, 0) is frame point (112, 0).
    """

    region: Box
    width: int
    height: int
    left: int
    top: int
    side: int

    @classmethod
    def centre_crop(cls, region: Box, side: int) -> Window:
        """Scale the short side to ``side`` and keep the middle, as torchvision does."""
        short = min(region.width, region.height)
        width, height = side * region.width // short, side * region.height // short
        # round() takes halves to even, which is what the weights were trained with.
        return cls(region, width, height, round((width - side) / 2), round((height - side) / 2), side)

    def to_frame(self, x: float, y: float) -> tuple[float, float]:
        return (
            self.region.x0 + (x + self.left) * self.region.width / self.width,
            self.region.y0 + (y + self.top) * self.region.height / self.height,
        )

    def from_frame(self, x: float, y: float) -> tuple[float, float]:
        return (
            (x - self.region.x0) * self.width / self.region.width - self.left,
            (y - self.region.y0) * self.height / self.region.height - self.top,
        )

    def box_to_frame(self, box: Box) -> Box:
        """The least box of frame pixels that covers ``box``. Integers keep it equal to the kernel's."""
        return Box(
            (box.x0 + self.left) * self.region.width // self.width,
            (box.y0 + self.top) * self.region.height // self.height,
            -(-(box.x1 + self.left) * self.region.width // self.width),
            -(-(box.y1 + self.top) * self.region.height // self.height),
        ).shifted(self.region.x0, self.region.y0)

    @property
    def area(self) -> Box:
        """The frame pixels that the square covers."""
        return self.box_to_frame(Box(0, 0, self.side, self.side))
