"""The lazy frame that readers give and models take, and the file that it comes from."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from radedge.core.geometry import Box, Orientation
from radedge.errors import FileChangedError

Pixels = NDArray[np.uint8]

ANATOMIES = (
    *("abdomen", "breast", "eye", "fetus", "head", "heart", "lung", "musculoskeletal"),
    *("neck", "pelvis", "prostate", "scrotum", "vessels"),
)

MAX_SIDE = 16_384
MAX_PIXELS = 100_000_000
MAX_FRAMES = 100_000

# In the Software field of every picture that radedge draws, so that none is later taken for a scan.
PICTURE_MARK = "radedge explanation"


def past_limits(width: int, height: int) -> bool:
    return max(width, height) > MAX_SIDE or width * height > MAX_PIXELS


class FileStamp(NamedTuple):
    """What differs once a file has been replaced or written to. Times are in nanoseconds."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileStamp:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class SourceFile(NamedTuple):
    """A file as it was when its header was read. Its errors leave out the path, which the caller adds."""

    path: Path
    """Absolute, since the working folder may change."""
    stamp: FileStamp
    uid: str = ""
    """Of DICOM: the SOP Instance UID."""
    syntax: str = ""
    """Of DICOM: the transfer syntax."""
    start: int = 0
    """Of DICOM: the offset of the data set, which follows the file meta information."""

    @classmethod
    def at(cls, path: Path) -> SourceFile:
        return cls(path.absolute(), FileStamp.of(path.stat()))

    def check(self) -> None:
        """Raises ``FileChangedError`` unless the file is still the same."""
        with self.open():
            pass

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Raises ``FileChangedError``, on entering or on leaving, unless the file is still the same."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            raise FileChangedError("cannot be read, as it has been moved or deleted. Put it back.") from None
        with file:
            self._compare(file)
            try:
                yield file
            finally:
                self._compare(file)

    def _compare(self, file: BinaryIO) -> None:
        if FileStamp.of(os.fstat(file.fileno())) != self.stamp:
            raise FileChangedError("the file was changed or replaced while it was being read. Read it again.")


@dataclass(frozen=True)
class Frame:
    """One frame of a file. ``numpy.asarray(frame)`` decodes it, anew each time and on any thread.

    The array is the whole frame as displayed: uint8, H×W or H×W×3 (RGB). It is turned by
    ``orientation``, but not scaled by ``aspect``. Regions are in its pixels. A frame that cannot be
    decoded raises ``InputError``.
    """

    source: str
    index: int
    decode: Callable[[], Pixels] = field(repr=False, compare=False)
    region: Box | None = None
    """The tissue region, inside the frame, where the header gives one."""
    notes: tuple[str, ...] = ()
    """What the reader had to decide about this file; copied to the result."""
    panes: tuple[Box, ...] = ()
    """Every tissue region in the header, of which ``region`` is the largest. A dual view has two."""
    aspect: float = 1.0
    """A pixel's height over its width, as displayed."""
    orientation: Orientation = Orientation()  # noqa: RUF009 (a tuple)
    """How the stored pixels were turned for display."""
    anatomy: str | None = None
    """The body part that the header names, as one of ``ANATOMIES``."""
    time: float | None = None
    """Seconds from the first frame of its file, where the file gives them."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.decode(), dtype=dtype)
