"""What every source of video gives."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from threading import Event
from typing import Literal, Protocol

from radedge.core.frames import Pixels
from radedge.core.geometry import Box

State = Literal["opening", "blank", "unusable", "stalled", "lost", "ended"]


@dataclass(frozen=True, eq=False)
class Capture:
    pixels: Pixels
    """The whole frame. Nothing writes to it again."""
    index: int
    """In its file, or since the device was opened."""
    time: float
    """When it was grabbed or, in a file, was due. By ``time.monotonic``."""
    skipped: int = 0
    """Frames that the source passed over just before it."""


@dataclass(frozen=True)
class Gap:
    """Why there is no verdict. The reason is shown on the page, so it names no file and no address."""

    state: State
    reason: str


ENDED = Gap("ended", "The recording has ended.")
USUAL_INTERVAL = 1 / 30  # For a file that gives no rate.


class Source(Protocol):
    name: str
    """For results and the terminal: a path, or the kind of source. An address may hold a password."""
    title: str
    """For the page. A file's name may be a patient's."""
    recorded: bool
    region: Box | None
    notes: tuple[str, ...]

    def captures(self, stop: Event) -> Generator[Capture | Gap, None, None]:
        """Each frame at its own time, until ``stop`` is set or ``ENDED`` is given."""
