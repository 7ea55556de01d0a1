"""Boxes, and the changes of coordinates between a stored frame and a network's input.

Coordinates are continuous, with the origin at the top-left *corner* of pixel (0, 0), x to the
right and y down. Pixel (3, 5) is thus the box (3, 5, 4, 6).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
Corners = tuple[Any, Any, Any, Any]  # x0, y0, x1, y1, whole or not.


class Box(NamedTuple):
    """Whole pixels, with ``x1`` and ``y1`` exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        """All of an image of these rows and columns."""
        return cls(0, 0, shape[1], shape[0])

    @property
    def width(self) -> int:
        return self.x1 - self.x0

    @property
    def height(self) -> int:
        return self.y1 - self.y0

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """Rows, then columns: ``image[box.slices]`` is the box's content."""
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    def shifted(self, dx: int, dy: int) -> Box:
        return Box(self.x0 + dx, self.y0 + dy, self.x1 + dx, self.y1 + dy)

    def joined(self, other: Box) -> Box:
        """The least box around both."""
        return Box(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))

    def shared_area(self, other: Box) -> int:
        common = Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))
        return max(common.width, 0) * max(common.height, 0)

    def iou(self, other: Box) -> float:
        shared = self.shared_area(other)
        return 1.0 if self == other else shared / max(self.area + other.area - shared, 1)

    def within(self, shape: Size) -> Box:
        """The part that lies in an image of these rows and columns."""
        return Box(max(self.x0, 0), max(self.y0, 0), min(self.x1, shape[1]), min(self.y1, shape[0]))

    def turned(self, shape: Size) -> Box:
        """The same pixels after an image of these rows and columns is turned by 180°, or turned back."""
        return Box(shape[1] - self.x1, shape[0] - self.y1, shape[1] - self.x0, shape[0] - self.y0)


class Orientation(NamedTuple):
    """From stored pixels to displayed ones: first rows and columns change places, then axes are reversed."""

    transposed: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def displayed(self, stored: NDArray[Any]) -> NDArray[Any]:
        return self._flipped(stored.swapaxes(0, 1) if self.transposed else stored)

    def stored(self, displayed: NDArray[Any]) -> NDArray[Any]:
        flipped = self._flipped(displayed)
        return flipped.swapaxes(0, 1) if self.transposed else flipped

    def to_stored(self, box: Corners, shape: Sequence[int]) -> Corners:
        """``shape`` is the rows and columns of the displayed frame."""
        x0, y0, x1, y1 = box
        if self.flip_x:
            x0, x1 = shape[1] - x1, shape[1] - x0
        if self.flip_y:
            y0, y1 = shape[0] - y1, shape[0] - y0
        return (y0, x0, y1, x1) if self.transposed else (x0, y0, x1, y1)

    def to_displayed(self, box: Corners, shape: Sequence[int]) -> Corners:
        """``shape`` is again the displayed frame's."""
        x0, y0, x1, y1 = box
        swapped = (y0, x0, y1, x1) if self.transposed else box
        return self._replace(transposed=False).to_stored(swapped, shape)

    def _flipped(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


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
    def centre_crop(cls, region: Box, side: int, aspect: float = 1) -> Window:
        """Scale the short side to ``side`` and keep the middle, as torchvision does.

        ``aspect`` is a pixel's height over its width.
        """
        sides = region.width, region.height * aspect
        width, height = (max(int(side * each // min(sides)), side) for each in sides)
        # round() takes halves to even, which is what the weights were trained with.
        return cls(region, width, height, round((width - side) / 2), round((height - side) / 2), side)

    @classmethod
    def whole(cls, shape: Size, side: int) -> Window:
        """All of an image of these rows and columns, stretched to the square."""
        return cls(Box.whole(shape), side, side, 0, 0, side)

    def to_frame(self, x: float, y: float) -> tuple[float, float]:
        x0, y0, x1, y1 = self.region
        return x0 + (x + self.left) * (x1 - x0) / self.width, y0 + (y + self.top) * (y1 - y0) / self.height

    def from_frame(self, x: float, y: float) -> tuple[float, float]:
        return (
            (x - self.region.x0) * self.width / self.region.width - self.left,
            (y - self.region.y0) * self.height / self.region.height - self.top,
        )

    def box_to_frame(self, box: Box) -> Box:
        """The least box of frame pixels that covers ``box``. Integers keep it equal to the kernel's."""
        x, y, right, bottom = self.region
        x0, y0, x1, y1 = box
        return Box(
            x + (x0 + self.left) * (right - x) // self.width,
            y + (y0 + self.top) * (bottom - y) // self.height,
            x - (x1 + self.left) * (x - right) // self.width,
            y - (y1 + self.top) * (y - bottom) // self.height,
        )

    @cached_property
    def area(self) -> Box:
        """The frame pixels that the square covers."""
        return self.box_to_frame(Box(0, 0, self.side, self.side))


@dataclass(frozen=True)
class Letterbox:
    """A slice resized to ``width`` × ``height``, with its corner at (``left``, ``top``) of a canvas.

    Shapes are rows, then columns. A 2457×1996 slice under a limit of 1280 becomes 1280×1040, and
    starts at column 8 of a 1280×1056 canvas. The roundings are Ultralytics'.
    """

    width: int
    height: int
    left: int
    top: int

    @classmethod
    def fit(cls, shape: Size, limit: Size, canvas: Size) -> Letterbox:
        scale = min(limit[0] / shape[0], limit[1] / shape[1])
        height, width = (max(round(side * scale), 1) for side in shape)
        return cls(width, height, (canvas[1] - width) // 2, (canvas[0] - height) // 2)

    @classmethod
    def seen_from(cls, window: Window) -> Letterbox:
        """On a canvas whose corner is the window's. The slice may overhang it."""
        return cls(window.width, window.height, -window.left, -window.top)

    @classmethod
    def least_canvas(cls, shape: Size, limit: Size, step: int) -> Size:
        scaled = cls.fit(shape, limit, limit)
        return -(-scaled.height // step) * step, -(-scaled.width // step) * step

    @property
    def box(self) -> Box:
        return Box(0, 0, self.width, self.height).shifted(self.left, self.top)

    def to_fractions(self, corners: NDArray[Any]) -> NDArray[np.float64]:
        """Rows of x0, y0, x1, y1 on the canvas, as fractions of the slice, clipped to it."""
        origin, size = np.array([self.left, self.top] * 2), np.array([self.width, self.height] * 2)
        return np.asarray(np.clip((corners.astype(np.float64) - origin) / size, 0, 1))


def overlaps(box: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """The IoU of x0, y0, x1, y1 with each row of ``others``, in their precision. NaN if both are empty.

    Given several boxes, it has a row for each.
    """
    x0, y0, x1, y1 = (box[..., side, None] for side in range(4))
    left, top, right, bottom = others.T[:4]
    across = np.maximum(np.minimum(x1, right) - np.maximum(x0, left), 0)
    shared = across * np.maximum(np.minimum(y1, bottom) - np.maximum(y0, top), 0)
    with np.errstate(all="ignore"):
        return np.asarray(shared / ((x1 - x0) * (y1 - y0) + (right - left) * (bottom - top) - shared))
