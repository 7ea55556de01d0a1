"""Interleaved timing: contenders take turns on each input, so that a machine's drift hits all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Laps(Generic[R]):
    seconds: list[float] = field(default_factory=list)
    answers: list[R] = field(default_factory=list)

    def milliseconds(self) -> dict[str, float]:
        values = np.percentile(self.seconds, [50, 90, 99, 100]) * 1e3
        return dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))


def interleave(
    contenders: Mapping[str, Callable[[T], R]],
    inputs: Sequence[T],
    *,
    runs: int,
    warm_up: int,
    pause: float = 0.0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Laps[R]]:
    """Each contender must return only when its answer is on the host.

    ``pause`` lets the last contender's threads stop spinning before the next is timed.
    """
    laps = {name: Laps[R]() for name in contenders}
    names = list(contenders)
    for run in range(-warm_up, runs):
        first = run % len(names)  # Nobody always goes first.
        for name in names[first:] + names[:first]:
            if pause:
                time.sleep(pause)
            start = clock()
            answer = contenders[name](inputs[run % len(inputs)])
            seconds = clock() - start
            if run >= 0:
                laps[name].seconds.append(seconds)
                laps[name].answers.append(answer)
    return laps
