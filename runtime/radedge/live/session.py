"""The loop: one thread captures, and the caller's analyses whichever frame is newest."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from radedge.core.frames import Frame, Pixels
from radedge.core.geometry import Box
from radedge.core.results import Classification
from radedge.errors import BlankFrameError, InputError
from radedge.live.captures import ENDED, Capture, Gap, Source
from radedge.live.framing import Framing
from radedge.live.history import Meter, Point, Smoother

log = logging.getLogger(__name__)

_STALLED = Gap("stalled", "No frame has come from the source.")
_LATE = Gap(
    "stalled", "The model's answers come too late to be current. Use a faster one, or raise --max-age."
)
_BLANK = Gap("blank", "The scan area is blank, so it gets no verdict. Check the probe.")


@dataclass(frozen=True, eq=False)
class Analysis:
    """A frame and its own result. They never travel apart."""

    pixels: Pixels
    result: Classification
    captured: float
    done: float
    clock: datetime
    """When it was captured, in local time."""
    smoothed: tuple[float, ...]
    trace: tuple[Point, ...]
    figures: Mapping[str, float]
    unchanged: float
    """Seconds for which the source has repeated this picture."""


class Session:
    def __init__(
        self,
        model: Callable[[Frame], Classification],
        source: Source,
        *,
        region: Box | None = None,
        size: tuple[int, int] | None = None,
        max_age: float = 1.0,
    ) -> None:
        self.source, self.max_age = source, max_age
        self.analysed = self.dropped = 0
        self.observe: Callable[[Analysis], None] = lambda analysis: None
        """Is given every analysis, on the loop's thread. The benchmark reads its times."""
        self._model, self._framing = model, Framing(source, region, size)
        self._smoother, self._meter = Smoother(), Meter()
        self._stop = threading.Event()
        self._arrived, self._changed = threading.Condition(), threading.Condition()
        self._newest: Capture | Gap | BaseException | None = None
        self._current: Analysis | Gap = Gap("opening", "Waiting for the first frame.")
        self._turn = 0
        self._busy = False
        self._logged: Gap | None = None

    def run(self) -> None:
        """Until ``stop``, even past the end of a file, so that a frozen frame can still be saved."""
        capturing = threading.Thread(target=self._capture, name="radedge-capture", daemon=True)
        capturing.start()
        try:
            while item := self._take():
                self._busy = True
                self._publish(item if isinstance(item, Gap) else self._analyse(item))
                self._busy = False
        finally:
            self.stop()
            self._publish(Gap("ended", "The server has stopped."))
            capturing.join()

    def stop(self) -> None:
        with self._arrived:
            self._stop.set()
            self._arrived.notify()

    def watch(self, after: int, timeout: float) -> tuple[int, Analysis | Gap]:
        """What is current and its turn, as soon as that is not ``after``. It is never an old analysis."""
        with self._changed:
            self._changed.wait_for(lambda: self._turn != after, timeout)
            turn, current = self._turn, self._current
        if isinstance(current, Analysis) and time.monotonic() - current.captured > self.max_age:
            return turn, _LATE if self._busy else _STALLED
        return turn, current

    def _capture(self) -> None:
        try:
            with closing(self.source.captures(self._stop)) as captures:
                for item in captures:
                    self._offer(item)
        except BaseException as error:
            self._offer(error)

    def _offer(self, item: Capture | Gap | BaseException) -> None:
        with self._arrived:
            self.dropped += isinstance(self._newest, Capture)
            self.dropped += item.skipped if isinstance(item, Capture) else 0
            self._newest = item
            self._arrived.notify()

    def _take(self) -> Capture | Gap | None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._newest or self._stop.is_set())
            item, self._newest = self._newest, None
        if isinstance(item, BaseException):
            raise item
        return None if self._stop.is_set() else item

    def _analyse(self, capture: Capture) -> Analysis | Gap:
        try:
            result = self._model(self._framing(capture))
        except BlankFrameError:
            return _BLANK
        except InputError as error:
            return Gap("unusable", str(error).removeprefix(f"{self.source.name}: "))
        done, last, unchanged = time.monotonic(), self._current, 0.0
        if (
            isinstance(last, Analysis)
            and last.pixels.shape == capture.pixels.shape
            and capture.time - last.captured <= self.max_age
        ):
            # A grabber that has lost its signal may repeat its last frame for ever.
            before, after = (each.pixels[result.analysed_area.slices][::8, ::8] for each in (last, capture))
            if np.array_equal(before, after):
                unchanged = last.unchanged + capture.time - last.captured
        else:
            self._smoother.interrupt()
            self._meter = Meter()  # Or the pause would count as slow frames.
        smoothed = self._smoother.add(capture.time, result.probabilities)
        self._meter.add(capture.time, done)
        self.analysed += 1
        return Analysis(
            pixels=capture.pixels,
            result=result,
            captured=capture.time,
            done=done,
            clock=(datetime.now() - timedelta(seconds=done - capture.time)).astimezone(),
            smoothed=smoothed,
            trace=tuple(self._smoother.trace),
            figures=self._meter.figures(),
            unchanged=unchanged,
        )

    def _publish(self, current: Analysis | Gap) -> None:
        with self._changed:
            if current == self._current:
                return
            self._turn, self._current = self._turn + 1, current
            self._changed.notify_all()
        if isinstance(current, Analysis):
            self.observe(current)
            if self._logged and self._logged.state == "lost":
                log.info("%s: it is back.", self.source.name)
                self._logged = None
        elif current.state in ("lost", "unusable") or current is ENDED:
            # Once, though it is tried again each second, or recurs with each frame's number.
            if (kind := Gap(current.state, re.sub(r"\d+", "", current.reason))) != self._logged:
                log.warning("%s: %s", self.source.name, current.reason)
            self._logged = kind
