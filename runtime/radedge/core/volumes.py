"""The lazy tomosynthesis volume that readers give and the DBT model takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from radedge.core.frames import Pixels, SourceFile
from radedge.core.geometry import Size

Stored = NDArray[np.uint16]

# Slices decoded at once. It bounds memory; further cores go to threads within each slice.
DECODERS = 8

# Above what scanners make, and low enough for ``DECODERS`` slices to fit in memory.
MAX_SLICES = 1_000
MAX_SLICE_SIDE = 8_192
MAX_SLICE_PIXELS = 32_000_000


class Identity(NamedTuple):
    """What the DBTex tables call a volume. A part that is not known is empty."""

    patient: str = ""
    study: str = ""
    view: str = ""
    """In lower case, such as ``rcc`` or ``lmlo1``."""

    @property
    def names(self) -> dict[str, str]:
        """What a line of results is told. The patient stays out of it."""
        return {key: value for key, value in (("study", self.study), ("view", self.view)) if value}


class Codestreams(NamedTuple):
    """Lossless JPEG 2000 that decodes straight to a volume's values, if none exceeds ``largest``."""

    fetch: Callable[[int], bytes]
    largest: int
    shape: Size
    shades: Callable[[int, tuple[int, int]], Pixels]
    """From a slice's index and its least and largest value, what ``display`` shows for each value."""
    halved: Callable[[int], Stored | None]
    """A slice at half its size, for under a third of the work. None if only ``decode`` can read it, or
    can tell whether it is sound."""


@dataclass(frozen=True)
class Slice:
    """``numpy.asarray(slice)`` decodes it, anew each time and on any thread."""

    volume: Volume = field(repr=False)
    index: int

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.volume.decode(self.index), dtype=dtype)


@dataclass(frozen=True, eq=False)
class Volume(Sequence[Slice]):
    """Slices in stored order. It holds no pixels and no open file, so any thread may use it."""

    source: str | None
    depths: tuple[int, ...]
    """Each slice's place in the breast, from 0: a permutation of the stored indices."""
    decode: Callable[[int], Stored] = field(repr=False)
    """H×W, with no window, and brighter where denser. ``InputError`` names the file and the frame."""
    display: Callable[[int], Pixels] = field(repr=False)
    """The same slice in 8 bits, as a viewer would show it."""
    laterality: str | None = None
    """``L`` or ``R``."""
    identity: Identity = field(default=Identity(), repr=False)
    notes: tuple[str, ...] = ()
    """What the reader had to decide; copied to the result."""
    codestreams: Codestreams | None = field(default=None, repr=False)
    padding: tuple[int, int] | None = None
    """The least and the largest value from ``decode`` that the header declares to be no part of the image."""
    files: tuple[SourceFile, ...] = field(default=(), repr=False)
    """As they were read, in order."""
    headers: tuple[Any, ...] = field(default=(), repr=False)
    """Of DICOM that was opened for its pixels: each file's ``readers.dicom.header.Header``."""
    shades: Callable[[int, tuple[int, int]], Pixels] | None = field(default=None, repr=False)
    """As in ``Codestreams``. Without it, a slice is shown from its least value to its largest."""

    def __len__(self) -> int:
        return len(self.depths)

    @overload
    def __getitem__(self, index: int) -> Slice: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Slice]: ...

    def __getitem__(self, index: int | slice) -> Slice | Sequence[Slice]:
        if isinstance(index, slice):
            return [Slice(self, each) for each in range(len(self))[index]]
        return Slice(self, range(len(self))[index])

    def part(self, indices: Sequence[int]) -> Volume:
        """Some slices as a volume of their own, in this order, with the same side and padding."""
        shades = self.shades
        return replace(
            self,
            depths=tuple(range(len(indices))),
            decode=lambda index: self.decode(indices[index]),
            display=lambda index: self.display(indices[index]),
            codestreams=None,
            shades=(lambda index, span: shades(indices[index], span)) if shades else None,
        )
