"""Pictures and arrays as volumes, with no bit of their depth lost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.contrast import stretch
from radedge.errors import InputError
from radedge.readers.depth import Samples
from radedge.readers.faults import check_volume, reading_frame
from radedge.readers.images import ImageFile
from radedge.volumes import Stored, Volume

# Pillow's weights. They sum to 2**16, so three equal channels give their own value.
_LUMA = np.array([19595, 38470, 7471], np.uint32)


def image_volume(source: str, image: ImageFile, pages: Sequence[int]) -> Volume:
    """Call it inside ``reading``."""
    size = image.size(pages[0])
    check_volume(len(pages), *size)
    if odd := next((page for page in pages[1:] if image.size(page) != size), None):
        raise InputError(f"frame {odd} differs in size from frame 0, so this is no volume. Split the pages.")
    return plain_volume(source, len(pages), partial(_page, source, image, pages), image.notes)


def plain_volume(
    source: str | None, count: int, decode: Callable[[int], Stored], notes: tuple[str, ...] = ()
) -> Volume:
    """A volume that has no header: slices are in order, and are shown from least to greatest."""
    return Volume(source, tuple(range(count)), decode, lambda index: stretch(decode(index)), notes=notes)


def _page(source: str, image: ImageFile, pages: Sequence[int], index: int) -> Stored:
    with reading_frame(source, pages[index]):
        return _grey(image.decode(pages[index]))


def _grey(samples: Samples) -> Stored:
    values = samples.values
    if values.dtype.kind != "u" or values.itemsize > 2:
        values = _fitted(values)
    if values.ndim == 3 and values.dtype == np.uint8:
        values = np.asarray(Image.fromarray(values).convert("L"))
    elif values.ndim == 3:
        values = (values @ _LUMA + 0x8000) >> 16
    grey: Stored = np.require(values, np.uint16, ["C", "W"])
    return ~grey if samples.inverted else grey


def _fitted(values: NDArray[Any]) -> Stored:
    """Signed, 32-bit and floating-point values. Whole numbers are only shifted, if they then fit."""
    wide = values.astype(np.float64)
    if not np.isfinite(wide).all():
        raise InputError("some pixels are NaN or infinite. Save the image with 8 or 16 bits.")
    wide -= wide.min()
    if wide.max() > 0xFFFF or (wide % 1).any():
        wide *= 0xFFFF / wide.max()
    return np.asarray(np.rint(wide), np.uint16)
