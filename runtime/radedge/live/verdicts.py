"""Which frame's verdict the page shows, and its smoothed probabilities.

The verdict on screen is always one real frame's own, so that Save can write just what was seen.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from radedge.core.classes import decision_logits, probabilities_of
from radedge.core.results import Classification
from radedge.live.scans import Scan
from radedge.live.sources import Gap

SMOOTHING = 0.25  # The time constant, in seconds.
HOLD = 0.25  # Seconds for which a verdict may outlast close calls, and a refusal may outlast verdicts.
CLOSE_CALL = 1.0  # The margin of the logits.
WINDOW = 10.0  # Seconds of trace and of timings.
_TRACE_STEP = 0.1

Point = tuple[float, tuple[float, ...] | None]


@dataclass(frozen=True, eq=False)
class Analysis:
    """A frame and its own result. They never travel apart."""

    scan: Scan
    result: Classification
    smoothed: tuple[float, ...]
    """Probabilities over this scene's last frames. They give the same label as ``result``."""
    trace: tuple[Point, ...]
    """Of those, by time, with None at each interruption."""
    scene: int
    """It goes up whenever smoothing starts afresh."""


@dataclass(frozen=True, eq=False)
class Refusal:
    """A scan on which the model gave no verdict."""

    scan: Scan
    gap: Gap


class Smoother:
    """Keeps a verdict from flickering, and never lets it lag behind a new scene or a clear frame."""

    def __init__(self) -> None:
        self.current: Analysis | Refusal | None = None
        self._trace: deque[Point] = deque()
        self._last: Scan | None = None
        self._scene = 0
        self._mean = np.zeros(0, np.float32)  # Of the logits, as an operating point is a rule on those.

    def add(self, scan: Scan, result: Classification | Gap) -> None:
        if isinstance(result, Gap):
            self.interrupt()
            self.current = Refusal(scan, result)
            return
        shown, last, own = self.current, self._last, result.logits["fusion"]
        may_stay = shown and scan.captured - shown.scan.captured < HOLD and scan.resembles(shown.scan)
        if may_stay and isinstance(shown, Refusal):
            return
        kept = math.exp((last.captured - scan.captured) / SMOOTHING) if last and scan.resembles(last) else 0
        self._last, self._mean = scan, own + min(kept, 1) * (self._mean - own) if kept else own
        label = result.classes[int(decision_logits(self._mean, result.classes).argmax())]
        if label != result.label:
            agrees = isinstance(shown, Analysis) and shown.result.label == label
            if may_stay and agrees and result.margin < CLOSE_CALL:
                return
            self._mean, kept = own, 0
        self._scene += not kept
        smoothed = tuple(probabilities_of(self._mean, result.classes).tolist())
        if not last or scan.captured - self._trace[-1][0] >= _TRACE_STEP:
            self._trace.append((scan.captured, smoothed))
        while self._trace[0][0] < scan.captured - WINDOW:
            self._trace.popleft()
        self.current = Analysis(scan, result, smoothed, tuple(self._trace), self._scene)

    def interrupt(self) -> None:
        """What comes next may be another organ, or another patient."""
        if self._last:
            self._trace.append((self._last.captured, None))
        self.current = self._last = None
