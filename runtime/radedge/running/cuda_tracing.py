"""Times a GPU's stages by its own clock: launches from Python would take longer than the kernels."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from radedge.cuda.gpu import Gpu
from radedge.running.tracing import Around, Span, Stage, Trace


class TimedGraph:
    """A second recording of a sequence, with an event after each stage. Kernels overlap only within one."""

    def __init__(self, gpu: Gpu, sequence: Callable[[Around], None], trace: Trace) -> None:
        self._gpu, self._mark = gpu, trace.mark
        self._events: list[int] = []
        self._stages: list[Stage] = []
        self._capturing = False

        def record() -> None:
            self._stages = []
            self._stamp()
            sequence(self._around)
            self._capturing = True  # A capture starts with a real run, which makes the events.

        self._graph = gpu.capture(record)

    def replay(self, trace: Trace) -> None:
        device, start, events = self._gpu.device, time.perf_counter(), self._events
        device.replay(self._graph, self._gpu.stream)
        device.synchronize(self._gpu.stream)
        for stage, before, after in zip(self._stages, events, events[1:], strict=False):
            trace.spans.append(Span(stage, start, seconds := device.elapsed(before, after) / 1e9))
            start += seconds

    @contextmanager
    def _around(self, stage: Stage) -> Iterator[None]:
        with self._mark(stage.name):
            yield
        self._stages.append(stage)
        self._stamp()

    def _stamp(self) -> None:
        device = self._gpu.device
        if self._capturing:
            device.stamp(self._events[len(self._stages)], self._gpu.stream)
        else:
            self._events.append(device.create_timer())
            self._gpu.resources.callback(device.destroy_event, self._events[-1])
