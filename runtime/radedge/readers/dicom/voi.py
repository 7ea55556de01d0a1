"""From stored grey values to brightness: rescale, window or table, and polarity (PS3.3, C.11)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from radedge.frames import Pixels
from radedge.readers.dicom.values import items, number, numbers, word

Voi = Callable[[NDArray[Any]], Pixels]


class Rescale(NamedTuple):
    slope: float = 1
    intercept: float = 0

    @classmethod
    def read(cls, dataset: Dataset) -> Rescale:
        return cls(number(dataset, "RescaleSlope") or 1, number(dataset, "RescaleIntercept") or 0)

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values * self.slope + self.intercept)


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
