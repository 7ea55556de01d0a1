"""Pictures as their files hold them, and their reduction to 8 bits."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from radedge.core.frames import Pixels
from radedge.core.geometry import Orientation
from radedge.errors import InputError
from radedge.readers.faults import reading

Histogram = NDArray[np.intp]

DEPTH_NOTE = (
    "The file does not say how many of its bits are in use, so its values decided. That can be ambiguous: "
    "a very dark picture may be taken for a brighter one of fewer bits."
)

# By the value of the EXIF or TIFF tag.
ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transposed=True),
    6: Orientation(transposed=True, flip_x=True),
    7: Orientation(transposed=True, flip_x=True, flip_y=True),
    8: Orientation(transposed=True, flip_y=True),
}

_SHIFTS = (2, 4, 6, 8)  # 10, 12, 14 and 16 bits
_WHITE = 250  # A picture that reaches this grey level shows where its scale ends.
_SAMPLED_FRAMES = 5
_MAX_ASPECT = 8


class Samples(NamedTuple):
    """A picture at the depth of its file: H×W or H×W×3."""

    values: NDArray[Any]
    inverted: bool = False
    """Zero is white."""
    bits: int | None = None
    """How many are in use, if the file says."""

    def narrow(self, others: Callable[[], Histogram] | None = None) -> Pixels:
        if self.bits:
            pixels: Pixels = (self.values >> (self.bits - 8)).astype(np.uint8)
        else:
            pixels = self.values if self.values.dtype == np.uint8 else to_eight_bits(self.values, others)
        return ~pixels if self.inverted else pixels


class Layout(NamedTuple):
    """A stored picture's size, and how a viewer shows it."""

    width: int
    height: int
    orientation: Orientation = Orientation()
    aspect: float = 1.0
    """A stored pixel's height over its width."""


class Pictures(NamedTuple):
    """The pages or the frames of one file."""

    layouts: Sequence[Layout]
    decode: Callable[[int], Samples]
    notes: tuple[str, ...] = ()
    times: Sequence[float] = ()
    """Each frame's, in seconds from the first. Empty if the file gives none."""
    deep: bool = False
    """Whether samples have more than 8 bits, of which the file does not say how many are in use."""


def pixel_aspect(height: float, width: float) -> float:
    """1 if the two differ only by rounding, or by so much that one is a placeholder."""
    ratio = height / width if width else 0
    return ratio if 1 / _MAX_ASPECT <= ratio <= _MAX_ASPECT and abs(ratio - 1) > 0.005 else 1.0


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


def to_eight_bits(samples: NDArray[Any], others: Callable[[], Histogram] | None = None) -> Pixels:
    """Drops low bits. There is no contrast stretch, so a widened 8-bit picture comes back exactly.

    ``others`` is from ``sampled_histogram``, and keeps a dark frame at the depth of its neighbours.
    """
    values = _sixteen_bits(samples)
    counts = _histogram(values)
    shift = _spare_bits(counts + others() if others else counts)
    return np.asarray(np.minimum(values >> shift, 255), np.uint8)


def sampled_histogram(count: int, decode: Callable[[int], NDArray[Any]]) -> Callable[[], Histogram] | None:
    """Of a few frames from all over a file, which are decoded once, when it is first asked for."""

    def histogram() -> Histogram:
        counts = np.zeros(1 << 16, np.intp)
        for index in {(count - 1) * step // (_SAMPLED_FRAMES - 1) for step in range(_SAMPLED_FRAMES)}:
            with suppress(InputError), reading(f"frame {index}"):  # A damaged frame fails alone.
                if (values := decode(index)).dtype != np.uint8:
                    counts += _histogram(_sixteen_bits(values))
        return counts

    return cache(histogram) if count > 1 else None


def _sixteen_bits(samples: NDArray[Any]) -> NDArray[np.uint16]:
    low, high = samples.min(), samples.max()
    if not (low >= 0 and high <= 0xFFFF):  # NaN fails too
        raise InputError(
            f"pixel values run from {low} to {high}, outside 0 to 65535. Save the image with 8 or 16 bits."
        )
    if samples.dtype.kind == "f":
        samples = np.rint(samples * 255 if high <= 1 else samples)
    return samples.astype(np.uint16, copy=False)


def _histogram(values: NDArray[np.uint16]) -> Histogram:
    return np.bincount(values.ravel(), minlength=1 << 16)


def _spare_bits(counts: Histogram) -> int:
    levels = np.flatnonzero(counts)
    if (shift := _exact_shift(levels)) is not None:
        return shift
    levels = _without_outliers(levels, counts)
    if (shift := _exact_shift(levels)) is not None:
        return shift
    peak = int(levels[-1])
    shift = next(shift for shift in _SHIFTS if peak >> shift < 256)
    # 14-bit ultrasound is too rare to be likelier than a dark picture of 16 bits.
    if shift <= 4 and peak >> shift >= _WHITE:
        return shift
    if shift == 8 and 1000 * counts[1 << 14 :].sum() > counts.sum():
        return shift
    fewer, more = (14, 16) if shift == 8 else (8 + shift, 10 + shift)
    raise InputError(
        f"its bit depth is ambiguous: with values up to {peak:,}, it could be a picture of {fewer} bits or "
        f"a darker one of {more}. Save it with 8 bits, or as DICOM with a window or its true Bits Stored."
    )


def _exact_shift(levels: NDArray[np.intp]) -> int | None:
    """Where every level is an 8-bit value: as it was, shifted left, or scaled to the full range."""
    if levels[-1] < 256:
        return 0
    for shift in reversed(_SHIFTS):
        mask = (1 << shift) - 1
        top, rest = levels >> shift, levels & mask
        if top[-1] < 256 and (not rest.any() or (np.abs(rest - top * mask / 255) < 1).all()):
            return shift
    return None


def _without_outliers(levels: NDArray[np.intp], counts: Histogram) -> NDArray[np.intp]:
    """Hot pixels and burned-in text lie far above the picture, in few pixels or at few levels."""
    for end in np.flatnonzero(levels[1:] > 1.5 * np.maximum(levels[:-1], 255)) + 1:
        share = counts[levels[end] :].sum() / counts.sum()
        if share < (0.2 if len(levels) - end <= 4 < end else 0.001):
            return levels[:end]
    return levels


def orientation_of(image: Image.Image) -> Orientation:
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # Viewers pass over bad EXIF too.
        return ORIENTATIONS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1), Orientation())
    return Orientation()
