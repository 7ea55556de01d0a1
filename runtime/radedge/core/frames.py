"""The lazy frame that readers give and models take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from radedge.core.geometry import Box, Orientation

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


@dataclass(frozen=True)
class Frame:
    """One frame of a file. ``numpy.asarray(frame)`` decodes it, anew each time and on any thread.

    The array is the whole frame as displayed: uint8, H×W or H×W×3 (RGB). A frame that cannot be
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
    count: int = 1
    """How many frames its file has."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.decode(), dtype=dtype)
