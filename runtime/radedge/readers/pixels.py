"""Reduce deep samples to 8 bits when nothing says how many bits are in use."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.core.frames import Pixels
from radedge.errors import InputError

_SHIFTS = (2, 4, 6, 8)  # 10, 12, 14 and 16 bits


class Samples(NamedTuple):
    """A picture at the depth of its file: H×W or H×W×3."""

    values: NDArray[Any]
    inverted: bool = False
    """Zero is white."""

    def narrow(self) -> Pixels:
        pixels = self.values if self.values.dtype == np.uint8 else to_eight_bits(self.values)
        return ~pixels if self.inverted else pixels


def to_eight_bits(samples: NDArray[Any]) -> Pixels:
    """Drop low bits. There is no contrast stretch, so a widened 8-bit picture comes back exactly."""
    low, high = samples.min(), samples.max()
    if not (low >= 0 and high <= 0xFFFF):  # NaN fails too
        raise InputError(
            f"pixel values run from {low} to {high}, outside 0 to 65535. Save the image with 8 or 16 bits."
        )
    if samples.dtype.kind == "f":
        samples = np.rint(samples * 255 if high <= 1 else samples)
    samples = samples.astype(np.uint16, copy=False)
    return np.asarray(samples >> _spare_bits(samples), np.uint8)


def _spare_bits(samples: NDArray[np.uint16]) -> int:
    present = np.zeros(1 << 16, bool)
    present[samples] = True
    levels = np.flatnonzero(present)
    if levels[-1] < 256:
        return 0
    possible = [shift for shift in _SHIFTS if levels[-1] >> shift < 256]
    # The maximum alone would take a dark 16-bit picture for a bright 12-bit one.
    return next((shift for shift in reversed(possible) if _widened(levels, shift)), possible[0])


def _widened(levels: NDArray[np.intp], shift: int) -> bool:
    """Whether every level is an 8-bit value shifted left, or scaled to the full range."""
    mask = (1 << shift) - 1
    top, rest = levels >> shift, levels & mask
    return not rest.any() or bool((np.abs(rest - top * mask / 255) < 1).all())


def from_pillow(image: Image.Image) -> Pixels:
    """A new array, H×W or H×W×3. For 8-bit modes it equals ``convert("RGB")``, which drops alpha."""
    return Samples(full_depth(image)).narrow()


def full_depth(image: Image.Image) -> NDArray[Any]:
    if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these at 255
        return np.asarray(image)
    if image.mode in ("L", "RGB"):
        return np.array(image)
    if image.mode in ("1", "LA", "La"):
        return np.array(image.getchannel(0).convert("L"))
    if image.mode == "P":  # straight to RGB, Pillow warns about a palette's transparency
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))
