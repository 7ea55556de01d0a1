"""The loop: one thread captures and shows every frame, and the caller's analyses whichever is newest.

A picture waits for its own verdict until the next picture comes. It is then shown with the newest verdict,
if it still resembles the frame that this came from, and else with none. So neither a slow model nor a second
look in FP32 makes the picture stutter, and no verdict stands beside another scene.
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
from typing import NamedTuple

from radedge.core.frames import Frame
from radedge.core.results import Classification
from radedge.errors import BlankFrameError, DeclinedError, InputError
from radedge.live.scans import Scan, ScanArea
from radedge.live.sources import ENDED, Capture, Gap, Source
from radedge.live.verdicts import WINDOW, Analysis, Refusal, Smoother

log = logging.getLogger(__name__)

ANALYSING = Gap("analysing", "The picture has changed since the last verdict.")
LATE = Gap("late", "The model's answers come too late to be current. Use a faster one, or raise --max-age.")
STALLED = Gap("stalled", "No frame has come from the source. Check the scanner and its cable.")
_BLANK = Gap("blank", "The scan area is blank, so it gets no verdict. Check the probe.")


class View(NamedTuple):
    """A picture, and what stands beside it."""

    scan: Scan
    verdict: Analysis | Gap
    figures: Mapping[str, float]


class Session:
    def __init__(
        self, model: Callable[[Frame], Classification], source: Source, area: ScanArea, max_age: float = 1.0
    ) -> None:
        self.source, self.area, self.max_age = source, area, max_age
        self.analysed = self.declined = self.dropped = 0
        """Frames. One that the model had no time for is dropped, though it may have been shown."""
        self.observe: Callable[[float, float], None] = lambda captured, done: None
        """Is given the times of every analysis, on the loop's thread. The benchmark reads them."""
        self._model, self._smoother = model, Smoother()
        self._pictures, self._results = Meter(), Meter()
        self._stop, lock = threading.Event(), threading.Lock()
        self._arrived, self._changed = threading.Condition(lock), threading.Condition(lock)
        self._unanalysed: Scan | None = None
        self._unshown: Scan | None = None
        self._failure: BaseException | None = None
        self._current: View | Gap = Gap("opening", "Waiting for the first frame.")
        self._turn = 0
        self._newest = -math.inf  # When the last frame was captured.
        self._logged: Gap | None = None

    def run(self) -> None:
        """Until ``stop``, even past the end of a file, so that a frozen frame can still be saved."""
        capturing = threading.Thread(target=self._capture, name="radedge-capture", daemon=True)
        capturing.start()
        try:
            while scan := self._take():
                result = self.analyse(scan)
                done = time.monotonic()
                with self._changed:
                    self._conclude(scan, result, done)
                if not isinstance(result, Gap):
                    self.observe(scan.captured, done)
        finally:
            self.stop()
            with self._changed:
                self._publish(Gap("ended", "The server has stopped."))
            capturing.join()

    def stop(self) -> None:
        with self._arrived:
            self._stop.set()
            self._arrived.notify()

    def analyse(self, scan: Scan) -> Classification | Gap:
        """Any thread may call it."""
        try:
            return self._model(scan.frame)
        except InputError as error:
            return self._gap(error)

    def watch(self, after: int, timeout: float) -> tuple[int, View | Gap]:
        """What is current and its turn, as soon as that is not ``after``. It is never an old analysis."""
        with self._changed:
            self._changed.wait_for(lambda: self._turn != after, timeout)
            turn, current, oldest = self._turn, self._current, time.monotonic() - self.max_age
        if isinstance(current, Gap):
            return turn, current
        if current.scan.captured < oldest:
            return turn, STALLED if self._newest < oldest else LATE
        if isinstance(current.verdict, Analysis) and current.verdict.scan.captured < oldest:
            return turn, current._replace(verdict=LATE)
        return turn, current

    def _capture(self) -> None:
        try:
            with closing(self.source.captures(self._stop)) as captures:
                for item in captures:
                    self._arrive(item)
        except BaseException as error:
            self._failure = error
            self.stop()

    def _arrive(self, item: Capture | Gap) -> None:
        paused = isinstance(item, Gap) or item.time - self._newest > self.max_age
        if paused:
            self.area.interrupt()
        try:
            scan = item if isinstance(item, Gap) else self.area(item)
        except InputError as error:
            scan = self._gap(error)
        with self._changed:
            if self._stop.is_set():
                return
            if isinstance(item, Capture):
                self._newest, self.dropped = item.time, self.dropped + item.skipped
            self.dropped += self._unanalysed is not None
            if paused or isinstance(scan, Gap):
                self._pictures, self._results = Meter(), Meter()  # Or the pause would count as slow frames.
                self._smoother.interrupt()
            elif self._unshown:
                self._show(self._unshown)
            if isinstance(scan, Gap):
                self._unshown = self._unanalysed = None
                self.declined += scan.state == "declined"
                self._publish(scan)
            else:
                self._unshown = self._unanalysed = scan
                self._arrived.notify()

    def _take(self) -> Scan | None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._unanalysed or self._stop.is_set())
            scan, self._unanalysed = self._unanalysed, None
        if self._failure:
            raise self._failure
        return None if self._stop.is_set() else scan

    def _conclude(self, scan: Scan, result: Classification | Gap, done: float) -> None:
        if isinstance(result, Gap):
            self.declined += result.state == "declined"
            self._log(result)
        else:
            self.analysed += 1
        self._results.add(scan.captured, done)
        self._smoother.add(scan, result)
        if self._unshown is scan:
            self._unshown = None
            self._show(scan)
        elif isinstance(view := self._current, View) and view.verdict is ANALYSING:
            self._publish(view._replace(verdict=self._verdict_for(view.scan)))

    def _show(self, scan: Scan) -> None:
        self._pictures.add(scan.captured, time.monotonic())
        figures = self._results.figures()
        if figures and (pictures := self._pictures.figures()):
            figures["shown"] = pictures["fps"]
        self._publish(View(scan, self._verdict_for(scan), figures))

    def _verdict_for(self, scan: Scan) -> Analysis | Gap:
        newest = self._smoother.current
        if newest is None or not (newest.scan is scan or scan.resembles(newest.scan)):
            return LATE if newest and scan.captured - newest.scan.captured > self.max_age else ANALYSING
        return newest.gap if isinstance(newest, Refusal) else newest

    def _gap(self, error: InputError) -> Gap:
        if isinstance(error, BlankFrameError):
            return _BLANK
        reason = str(error).removeprefix(f"{self.source.name}: ")
        return Gap("declined" if isinstance(error, DeclinedError) else "unusable", reason)

    def _publish(self, current: View | Gap) -> None:
        if current == self._current:
            return
        self._turn, self._current = self._turn + 1, current
        self._changed.notify_all()
        if isinstance(current, Gap):
            self._log(current)
        elif self._logged and self._logged.state == "lost":
            log.info("%s: it is back.", self.source.name)
            self._logged = None

    def _log(self, gap: Gap) -> None:
        """Once, though a source is tried again each second, and a fault recurs with each frame's number."""
        if gap.state in ("lost", "unusable") or gap is ENDED:
            if (kind := Gap(gap.state, re.sub(r"\d+", "", gap.reason))) != self._logged:
                log.warning("%s: %s", self.source.name, gap.reason)
            self._logged = kind


class Meter:
    """Frames a second and the latency from capture, over the last ``WINDOW``."""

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
