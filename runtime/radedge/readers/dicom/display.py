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
from radedge.readers.dicom.values import number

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
    # MONOCHROME1 and INVERSE say the same thing, so together they invert once.
    invert = encoding.photometric == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    # 8-bit ultrasound is what the machine's own screen showed; windows apply to deeper data only.
    window = _window(dataset, levels) if encoding.bits_stored > 8 else None
    return partial(_grey, encoding, window, invert)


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


def _window(dataset: Dataset, levels: Values) -> Pixels | None:
    """The first window as a table (PS3.3, C.11.2.1.2)."""
    centre, width = number(dataset, "WindowCenter"), number(dataset, "WindowWidth")
    if centre is None or width is None or width <= 1:
        return None
    values = levels * (number(dataset, "RescaleSlope") or 1) + (number(dataset, "RescaleIntercept") or 0)
    function = dataset.get("VOILUTFunction")
    if function == "SIGMOID":
        shown = 0.5 + np.tanh(2 * (values - centre) / width) / 2
    elif function == "LINEAR_EXACT":
        shown = 0.5 + (values - centre) / width
    else:
        shown = 0.5 + (values - centre + 0.5) / (width - 1)
    table: Pixels = np.rint(255 * np.clip(shown, 0, 1)).astype(np.uint8)
    return table
