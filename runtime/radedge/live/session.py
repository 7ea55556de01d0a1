"""The loop: one thread captures, and the caller's analyses whichever frame is newest.

What is kept from frame to frame is bounded, and goes by time and not by count.
"""

from __future__ import annotations

import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import Frame, Pixels
from radedge.core.geometry import Box, Orientation
from radedge.core.results import Classification, Floats
from radedge.core.scan_area import PaneTracker
from radedge.errors import BlankFrameError, DeclinedError, InputError
from radedge.live.sources import ENDED, Capture, Gap, Source

SMOOTHING = 0.5  # The time constant, in seconds.
WINDOW = 10.0  # Seconds of trace and of timings.
_TRACE_STEP = 0.1

Point = tuple[float, tuple[float, ...] | None]


WHOLE_FRAME = "With --as-published and no --region, the whole frame is shown and saved, with any name on it."
WITHHELD = "No scan was found. The verdict is of the whole screen, which is not shown as it may bear a name."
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

    @property
    def shown(self) -> Box:
        """The box round every pane."""
        return reduce(Box.joined, self.result.panes)

    def scan(self) -> Pixels:
        """All of the frame that may leave the process: ``shown``, and black between its panes."""
        box = self.shown
        if len(self.result.panes) == 1:
            return self.pixels[box.slices]
        scan = np.zeros_like(self.pixels[box.slices])
        for pane in self.result.panes:
            scan[pane.shifted(-box.x0, -box.y0).slices] = self.pixels[pane.slices]
        return scan


class Session:
    def __init__(
        self,
        model: Callable[[Frame], Classification],
        source: Source,
        *,
        region: Box | None = None,
        size: tuple[int, int] | None = None,
        max_age: float = 1.0,
        as_published: bool = False,
    ) -> None:
        self.source, self.max_age = source, max_age
        self.analysed = self.declined = self.dropped = 0
        self.screen: Pixels | None = None
        """The newest whole frame, to choose a region on. Never kept once a region is fixed."""
        self.observe: Callable[[Analysis], None] = lambda analysis: None
        """Is given every analysis, on the loop's thread. The benchmark reads its times."""
        self._model, self._area = model, _ScanArea(source, region, size, search=not as_published)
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
        self.screen = None if self._area.fixed else capture.pixels
        try:
            result = self._model(self._area(capture))
        except BlankFrameError:
            return _BLANK
        except InputError as error:
            declined = isinstance(error, DeclinedError)
            self.declined += declined
            reason = str(error).removeprefix(f"{self.source.name}: ")
            return Gap("declined" if declined else "unusable", reason)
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
            pixels=np.zeros_like(capture.pixels) if WITHHELD in result.notes else capture.pixels,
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


class Smoother:
    """An exponential mean of the probabilities, and its trace, which has None at each interruption."""

    def __init__(self) -> None:
        self.trace: deque[Point] = deque()
        self._mean: NDArray[np.float64] | None = None
        self._time = 0.0

    def add(self, time: float, probabilities: Floats) -> tuple[float, ...]:
        first, new = self._mean is None, probabilities.astype(np.float64)
        kept = math.exp(min(self._time - time, 0) / SMOOTHING)
        self._mean = new if self._mean is None else kept * self._mean + (1 - kept) * new
        self._time, mean = time, tuple(self._mean.tolist())
        if first or time - self.trace[-1][0] >= _TRACE_STEP:
            self.trace.append((time, mean))
        while self.trace[0][0] < time - WINDOW:
            self.trace.popleft()
        return mean

    def interrupt(self) -> None:
        """What comes next may be another organ, or another patient."""
        if self._mean is not None:
            self.trace.append((self._time, None))
        self._mean = None


class Meter:
    """Frames a second and capture-to-result latency, over the last ``WINDOW``."""

    def __init__(self) -> None:
        self._laps: deque[tuple[float, float]] = deque()

    def add(self, captured: float, done: float) -> None:
        self._laps.append((done, done - captured))
        while self._laps[0][0] < done - WINDOW:
            self._laps.popleft()

    def figures(self) -> dict[str, float]:
        """Latencies are in milliseconds. It is empty until there are two frames."""
        if len(self._laps) < 2 or not (span := self._laps[-1][0] - self._laps[0][0]):
            return {}
        ranked = sorted(latency for _, latency in self._laps)
        p50, p99 = (1000 * ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.99))
        return {"fps": (len(ranked) - 1) / span, "p50": p50, "p99": p99}


class _ScanArea:
    """Makes a capture a frame that has its scan area: the user's, the header's, or the one in its pixels."""

    def __init__(
        self, source: Source, region: Box | None, size: tuple[int, int] | None, search: bool
    ) -> None:
        self.fixed = (region,) if region else source.panes
        self._source, self._size = source, size
        self._tracker = PaneTracker() if search and not self.fixed else None
        self._notes = source.notes if self.fixed or search else (*source.notes, WHOLE_FRAME)

    def __call__(self, capture: Capture) -> Frame:
        self._check_size(*capture.pixels.shape[1::-1])
        panes = self._tracker.update(capture.pixels) if self._tracker else self.fixed
        frame = capture.frame or Frame(self._source.name, capture.index, lambda: capture.pixels)
        largest = max(panes, key=lambda pane: pane.area, default=None)
        return replace(
            frame,
            decode=lambda: capture.pixels,
            region=frame.region if frame.region in panes else largest,
            notes=(*self._notes, WITHHELD) if self._tracker and not panes else self._notes,
            panes=panes,
            orientation=Orientation(),  # Boxes are in the pixels that are shown and saved.
        )

    def _check_size(self, width: int, height: int) -> None:
        """A fixed region suits one layout. At another size it could miss the scan, or take in a name."""
        if self._size not in (None, (width, height)):
            raise InputError(
                "the frame is {}×{}, not {}×{}. ".format(width, height, *self._size or ())
                + "Set the scanner's output back, or start again without --size and --region."
            )
        for region in self.fixed:
            if region.x1 > width or region.y1 > height:
                raise InputError(
                    f"the region {','.join(map(str, region))} leaves the {width}×{height} frame. "
                    "Check --region, and for a device --size."
                )
            self._size = width, height
