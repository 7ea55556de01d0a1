"""The frames of one file, made on demand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import overload

from radedge.frames import Frame, Pixels
from radedge.geometry import Box
from radedge.readers.faults import reading
from radedge.readers.images import ImageFile
from radedge.volumes import Identity


@dataclass(frozen=True)
class Page(Frame):
    """A frame of an image file, which the tomosynthesis model reads at its full depth."""

    image: ImageFile | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Frames(Sequence[Frame]):
    """Holds no pixels and no open file, so it needs no closing and any thread may use it."""

    source: str
    length: int
    decode: Callable[[int], Pixels] = field(repr=False)
    region: Box | None = None
    notes: tuple[str, ...] = ()
    interval: float | None = None
    """Mean seconds from one frame to the next, where the header gives it."""
    image: ImageFile | None = field(default=None, repr=False)
    identity: Identity = field(default=Identity(), repr=False)

    def __len__(self) -> int:
        return self.length

    @overload
    def __getitem__(self, index: int) -> Frame: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Frame]: ...

    def __getitem__(self, index: int | slice) -> Frame | Sequence[Frame]:
        if isinstance(index, slice):
            return [self[each] for each in range(self.length)[index]]
        index = range(self.length)[index]
        parts = self.source, index, partial(self._pixels, index), self.region, self.notes
        return Page(*parts, self.image) if self.image else Frame(*parts)

    def _pixels(self, index: int) -> Pixels:
        with reading(self.source, f"frame {index}" if self.length > 1 else "the image"):
            return self.decode(index)
