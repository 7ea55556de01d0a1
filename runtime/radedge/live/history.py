"""What is kept from frame to frame. All of it is bounded, and goes by time and not by count."""

from __future__ import annotations

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from radedge.core.results import Floats

SMOOTHING = 0.5  # The time constant, in seconds.
WINDOW = 10.0  # Seconds of trace and of timings.
_TRACE_STEP = 0.1

Point = tuple[float, tuple[float, ...] | None]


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
