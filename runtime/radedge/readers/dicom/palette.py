"""The colour table of a PALETTE COLOR image (PS3.3, C.7.6.3.1.5 and C.7.9)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from radedge.frames import Pixels
from radedge.readers.faults import damaged

_DISCRETE, _LINEAR, _INDIRECT = range(3)


def read_palette(dataset: Dataset, big_endian: bool, indices: NDArray[np.integer[Any]]) -> Pixels:
    """The 8-bit RGB colour of each of ``indices``, N×3."""
    channels = [_channel(dataset, colour, big_endian) for colour in ("Red", "Green", "Blue")]
    table = np.stack([entries.take(indices - first, mode="clip") for first, entries in channels], axis=1)
    # Some machines declare 16 bits and fill only the low 8, so the entries decide.
    deep = any(entries.max() > 255 for _, entries in channels)
    return (table >> 8 if deep else table).astype(np.uint8)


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
