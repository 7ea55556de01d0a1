"""Stored ultrasound values as the 8-bit grey or RGB that a viewer shows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image
from pydicom.dataset import Dataset

from radedge.errors import InputError
from radedge.frames import Pixels
from radedge.readers.depth import to_eight_bits
from radedge.readers.dicom.palette import read_palette
from radedge.readers.dicom.stored import Encoding, Values
from radedge.readers.dicom.voi import Rescale, inverted, read_window

# Rows are R, G and B; columns are Y, Cb and Cr (PS3.3, C.7.6.3.1.2).
_FROM_YBR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_YBR_RANGES = {"YBR_FULL": (0, 255, 255), "YBR_PARTIAL": (16, 219, 224)}  # black, luma span, chroma span


def display_for(dataset: Dataset, encoding: Encoding) -> Callable[[Values], Pixels]:
    """The function that shows one frame. It keeps tables, but nothing else of the header."""
    if encoding.bits_allocated > 16:
        raise InputError("samples of 32 bits are not supported. Export the file with 8 or 16 bits.")
    if encoding.samples == 3:
        return partial(_colour, encoding)
    # Every value that a sample can hold, ordered so that negative ones index from the end.
    levels = np.arange(1 << encoding.bits_allocated)
    if encoding.signed:
        levels[len(levels) // 2 :] -= len(levels)
    if encoding.photometric == "PALETTE COLOR":
        return partial(_look_up, read_palette(dataset, encoding.big_endian, levels))
    # 8-bit ultrasound is what the machine's own screen showed; windows apply to deeper data only.
    window = read_window(dataset) if encoding.bits_stored > 8 else None
    table = None if window is None else window(Rescale.read(dataset).apply(levels))
    return partial(_grey, encoding, table, inverted(dataset))


def _look_up(table: Pixels, values: Values) -> Pixels:
    return table.take(values, axis=0)


def _grey(encoding: Encoding, window: Pixels | None, invert: bool, values: Values) -> Pixels:
    pixels = _narrow(values, encoding) if window is None else _look_up(window, values)
    return ~pixels if invert else pixels


def _colour(encoding: Encoding, values: Values) -> Pixels:
    pixels = _narrow(values, encoding)
    if encoding.decoded_colours == "RGB":
        return pixels
    black, luma, chroma = _YBR_RANGES[encoding.decoded_colours]
    matrix = _FROM_YBR * 255 / (luma, chroma, chroma)
    affine = np.column_stack([matrix, -matrix @ (black, 128, 128)])
    return np.array(Image.fromarray(pixels).convert("RGB", tuple(affine.ravel().tolist())))


def _narrow(values: Values, encoding: Encoding) -> Pixels:
    bits = encoding.bits_stored
    if encoding.signed:
        values = values.astype(np.int32) + (1 << (bits - 1))
    if bits == 16 and not encoding.decoded_colours.startswith("YBR"):
        return to_eight_bits(values)  # 16 is also what writers put when they do not know
    if bits < 8:
        return np.asarray(np.rint(values * (255 / ((1 << bits) - 1))), np.uint8)
    return (values >> (bits - 8) if bits > 8 else values).astype(np.uint8, copy=False)
