"""Stored values as the 8-bit grey or RGB that a viewer shows."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom.dataset import Dataset

from radedge.core.frames import Pixels
from radedge.errors import InputError
from radedge.readers.dicom.frame_index import FrameIndex
from radedge.readers.dicom.header import items, number, numbers, word
from radedge.readers.dicom.placement import Groups
from radedge.readers.dicom.stored import Encoding, Values, colour_space, decode_frame
from radedge.readers.faults import damaged
from radedge.readers.pixels import DEPTH_NOTE, sampled_histogram, to_eight_bits

# Rows are R, G and B; columns are Y, Cb and Cr (PS3.3, C.7.6.3.1.2).
_FROM_YBR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_YBR_RANGES = {"YBR_FULL": (0, 255, 255), "YBR_PARTIAL": (16, 219, 224)}  # black, luma span, chroma span
_DISCRETE, _LINEAR, _INDIRECT = range(3)

Voi = Callable[[NDArray[Any]], Pixels]


class Rescale(NamedTuple):
    slope: float = 1
    intercept: float = 0

    @classmethod
    def read(cls, dataset: Dataset) -> Rescale:
        return cls(number(dataset, "RescaleSlope") or 1, number(dataset, "RescaleIntercept") or 0)

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values * self.slope + self.intercept)


class Display:
    """Decodes the frames of an ultrasound file. It keeps tables, but nothing else of the header."""

    def __init__(self, dataset: Dataset, index: FrameIndex) -> None:
        encoding = index.encoding
        if encoding.bits_allocated > 16:
            raise InputError("samples of 32 bits are not supported. Export the file with 8 or 16 bits.")
        self._index, self._inverted = index, inverted(dataset)
        self._others = sampled_histogram(
            index.count, lambda at: _unsigned(decode_frame(index.fetch(at), encoding))
        )
        self._palette: Pixels | None = None
        self._vois: list[tuple[Rescale, Voi | None]] = [(Rescale(), None)]
        if encoding.photometric == "PALETTE COLOR":
            self._palette = read_palette(dataset, encoding.big_endian, _levels(encoding))
        elif encoding.samples == 1:
            groups = Groups(dataset)
            frames = range(index.count if groups.per_frame else 1)
            self._vois = [_ultrasound_voi(dataset, groups, frame, encoding) for frame in frames]
        guessed = encoding.bits_stored == 16 and self._palette is None and self._vois[0][1] is None
        self.notes = (DEPTH_NOTE,) if guessed else ()

    def __call__(self, frame: int) -> Pixels:
        data, encoding = self._index.fetch(frame), self._index.encoding
        values = decode_frame(data, encoding)
        if self._palette is not None:
            return self._palette.take(values, axis=0)
        if encoding.samples == 3:
            space = colour_space(data, values, encoding)
            return (
                self._narrow(values) if space == "RGB" else _from_ybr(self._narrow(values, exact=True), space)
            )
        rescale, voi = self._vois[frame if len(self._vois) > 1 else 0]
        pixels = _table(encoding, rescale, voi).take(values) if voi else self._narrow(values)
        return ~pixels if self._inverted else pixels

    def _narrow(self, values: Values, exact: bool = False) -> Pixels:
        bits = self._index.encoding.bits_stored
        values = _unsigned(values, bits)
        if bits == 16 and not exact:  # 16 is also what writers put when they do not know.
            return to_eight_bits(values, self._others)
        if bits < 8:
            return np.asarray(np.rint(values * (255 / ((1 << bits) - 1))), np.uint8)
        return (values >> (bits - 8) if bits > 8 else values).astype(np.uint8, copy=False)


def read_voi(groups: Groups, frame: int, big_endian: bool) -> tuple[Rescale, Voi | None]:
    """A frame's own window or table, else the shared one, else the one at the top level."""
    rescale = Rescale.read(groups.places(frame, "PixelValueTransformationSequence")[0])
    places = groups.places(frame, "FrameVOILUTSequence")
    return rescale, next(filter(None, (read_window(at) or read_table(at, big_endian) for at in places)), None)


def read_palette(dataset: Dataset, big_endian: bool, indices: NDArray[np.integer[Any]]) -> Pixels:
    """The 8-bit RGB colour of each of ``indices``, N×3."""
    channels = [_channel(dataset, colour, big_endian) for colour in ("Red", "Green", "Blue")]
    table = np.stack([entries.take(indices - first, mode="clip") for first, entries in channels], axis=1)
    # Some machines declare 16 bits and fill only the low 8, so the entries decide.
    deep = any(entries.max() > 255 for _, entries in channels)
    return (table >> 8 if deep else table).astype(np.uint8)


def inverted(dataset: Dataset) -> bool:
    """MONOCHROME1 and INVERSE say the same thing, so together they invert once."""
    return (
        word(dataset, "PhotometricInterpretation") == "MONOCHROME1"
        or word(dataset, "PresentationLUTShape") == "INVERSE"
    )


def read_window(dataset: Dataset) -> Voi | None:
    """The first window, if it has a usable width."""
    centre, width = number(dataset, "WindowCenter"), number(dataset, "WindowWidth")
    function = word(dataset, "VOILUTFunction")
    if centre is None or width is None or width <= (0 if function in ("SIGMOID", "LINEAR_EXACT") else 1):
        return None
    return partial(_windowed, function, centre, width)


def read_table(dataset: Dataset, big_endian: bool) -> Voi | None:
    """The first VOI LUT, if it is whole."""
    for item in items(dataset, "VOILUTSequence")[:1]:
        try:
            count, first, bits = map(int, numbers(item, "LUTDescriptor"))
            data = item.LUTData
            order = ">u2" if big_endian else "<u2"
            entries = np.frombuffer(data, order) if isinstance(data, bytes) else np.array(data, int, ndmin=1)
        except Exception:  # pydicom parses on access, and has no one error for a bad value
            return None
        count = count & 0xFFFF or 0x10000
        if len(entries) < count and bits == 8:  # two to a word
            entries = entries.astype("<u2").view(np.uint8)
        if len(entries) >= count and 1 <= bits <= 16:
            white = max((1 << bits) - 1, int(entries.max()))
            return partial(_looked_up, first, _eight_bits(entries[:count] / white))
    return None


def _ultrasound_voi(
    dataset: Dataset, groups: Groups, frame: int, encoding: Encoding
) -> tuple[Rescale, Voi | None]:
    # A plain 8-bit image is what the machine's own screen showed, whatever window it suggests.
    plain = encoding.bits_stored <= 8 and len(groups.places(frame, "FrameVOILUTSequence")) == 1
    return (
        (Rescale(), None) if plain and read_window(dataset) else read_voi(groups, frame, encoding.big_endian)
    )


def _levels(encoding: Encoding) -> Values:
    """Every value that a sample can hold, ordered so that negative ones index from the end."""
    levels = np.arange(1 << encoding.bits_allocated)
    if encoding.signed:
        levels[len(levels) // 2 :] -= len(levels)
    return levels


@lru_cache(4)  # Most cines have one window for all their frames.
def _table(encoding: Encoding, rescale: Rescale, voi: Voi) -> Pixels:
    return voi(rescale.apply(_levels(encoding)))


def _unsigned(values: Values, bits: int = 16) -> Values:
    return values.astype(np.int32) + (1 << (bits - 1)) if values.dtype.kind == "i" else values


def _from_ybr(pixels: Pixels, space: str) -> Pixels:
    black, luma, chroma = _YBR_RANGES[space]
    matrix = _FROM_YBR * 255 / (luma, chroma, chroma)
    affine = np.column_stack([matrix, -matrix @ (black, 128, 128)])
    return np.array(Image.fromarray(pixels).convert("RGB", tuple(affine.ravel().tolist())))


def _channel(dataset: Dataset, colour: str, big_endian: bool) -> tuple[int, NDArray[np.int64]]:
    name = f"{colour}PaletteColorLookupTable"
    plain = dataset.get(f"{name}Data")
    data = plain or dataset.get(f"Segmented{name}Data")
    if not data or f"{name}Descriptor" not in dataset:
        raise damaged("the image is PALETTE COLOR, but has no palette")
    count, first, bits = dataset[f"{name}Descriptor"].value
    count = count & 0xFFFF or 0x10000
    if isinstance(data, bytes):
        words = np.frombuffer(data, ">u2" if big_endian else "<u2").astype("<u2")
    else:
        words = np.array(data, "<u2")
    # 8-bit entries should be packed two to a word, but often have a word each.
    packed = len(words) < count if plain else bits == 8
    units = words.view(np.uint8) if packed else words
    entries = units if plain else _expand(units.tolist(), units.itemsize, count)
    if len(entries) < count:
        raise damaged(f"the palette has {len(entries)} of its {count} entries")
    return first, np.array(entries[:count], np.int64)


def _expand(units: list[int], size: int, count: int) -> list[int]:
    """The first ``count`` entries of a segmented table whose units are ``size`` bytes (C.7.9.2)."""
    entries: list[int] = []

    def direct(position: int) -> int:
        kind, length = units[position : position + 2]
        if kind == _DISCRETE and length:
            entries.extend(units[position + 2 : position + 2 + length])
            return position + 2 + length
        if kind == _LINEAR and length and entries:
            ramp = np.linspace(entries[-1], units[position + 2], length + 1)[1:]
            entries.extend(np.rint(ramp).astype(int).tolist())
            return position + 3
        raise damaged("the segmented palette is corrupt")

    position = 0
    while position + 2 < len(units) and len(entries) < count:
        if units[position] != _INDIRECT:
            position = direct(position)
            continue
        end = position + 2 + 4 // size
        offset = sum(unit << (8 * size * place) for place, unit in enumerate(units[position + 2 : end]))
        copied = offset // size
        for _ in range(units[position + 1]):
            if len(entries) < count:
                copied = direct(copied)
        position = end
    return entries


def _windowed(function: str, centre: float, width: float, values: NDArray[Any]) -> Pixels:
    if function == "SIGMOID":
        return _eight_bits(0.5 + np.tanh(2 * (values - centre) / width) / 2)
    if function == "LINEAR_EXACT":
        return _eight_bits(0.5 + (values - centre) / width)
    return _eight_bits(0.5 + (values - centre + 0.5) / (width - 1))


def _looked_up(first: int, table: Pixels, values: NDArray[Any]) -> Pixels:
    entries: NDArray[np.intp] = np.rint(values - first).astype(np.intp)
    return table.take(entries, mode="clip")


def _eight_bits(shown: NDArray[Any]) -> Pixels:
    return np.asarray(np.rint(255 * np.clip(shown, 0, 1)), np.uint8)
