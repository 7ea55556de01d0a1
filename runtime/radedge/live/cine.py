"""A DICOM cine, played at its own rate."""

from __future__ import annotations

import time
from collections.abc import Generator
from threading import Event

import numpy as np

from radedge.errors import InputError
from radedge.live.captures import ENDED, USUAL_INTERVAL, Capture, Gap
from radedge.readers import Frames

_FASTEST = 1 / 120  # A cardiac cine can have 500 frames a second. Decoding them all would starve the model.


class Cine:
    title = "Cine"
    recorded = True

    def __init__(self, frames: Frames, *, loop: bool) -> None:
        self.name, self.region, self.notes = frames.source, frames.region, frames.notes
        if frames.interval is None:
            self.notes += (f"The file gives no frame rate; it is played at {1 / USUAL_INTERVAL:.0f}.",)
        self._frames, self._loop = frames, loop

    def captures(self, stop: Event) -> Generator[Capture | Gap, None, None]:
        interval, length = self._frames.interval or USUAL_INTERVAL, len(self._frames)
        start, last, pause = time.monotonic(), -1, 0.0
        while not stop.wait(pause):
            now = time.monotonic()
            # The clock chooses the frame, so a slow decoder skips some and never falls behind.
            number = max(last + 1, int((now - start) / interval))
            if not self._loop:
                if last == length - 1:
                    yield ENDED
                    return
                number = min(number, length - 1)
            try:
                pixels = np.asarray(self._frames[number % length])
            except InputError as error:
                yield Gap("unusable", str(error).removeprefix(f"{self.name}: "))
            else:
                yield Capture(pixels, number % length, min(start + number * interval, now), number - last - 1)
            last, pause = number, max(start + (number + 1) * interval, now + _FASTEST) - time.monotonic()
