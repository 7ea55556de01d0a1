"""Times each step and engine of a sequence, while a caller asks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from radedge.bundle.manifest import Shape
from radedge.execution.sequence import EARLY, StepSequence


class Stage(NamedTuple):
    name: str
    inputs: tuple[tuple[str, Shape], ...] | None = None
    """An engine's inputs, with their batch. An image step has None."""


class Span(NamedTuple):
    stage: Stage
    start: float
    """By ``time.perf_counter``."""
    seconds: float


Around = Callable[[Stage], AbstractContextManager[object]]


@dataclass
class Trace:
    mark: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Is entered with each stage's name, as an NVTX range is. On a GPU, that is only while recording."""
    spans: list[Span] = field(default_factory=list)

    @contextmanager
    def on(self) -> Iterator[None]:
        """For this thread. A GPU then finishes each batch before the next is queued."""
        token = TRACE.set(self)
        try:
            yield
        finally:
            TRACE.reset(token)

    @contextmanager
    def timing(self, stage: Stage) -> Iterator[None]:
        with self.mark(stage.name):
            start = time.perf_counter()
            yield
            self.spans.append(Span(stage, start, time.perf_counter() - start))


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def staged(
    sequence: StepSequence, steps: Any, engines: Mapping[str, Callable[[], None]], batch: int, around: Around
) -> tuple[Any, Mapping[str, Callable[[], None]]]:
    """The same steps and engines, with each call inside ``around``."""

    def stage_of(name: str) -> Stage:
        inputs = sequence.graphs[name.removesuffix(EARLY)].signature.inputs
        return Stage(name, tuple((key, (batch, *sequence.buffers[key].shape)) for key in inputs))

    wrapped = {name: _inside(around, stage_of(name), engine) for name, engine in engines.items()}
    return _Steps(steps, around), wrapped


class _Steps:
    def __init__(self, steps: Any, around: Around) -> None:
        self._steps, self._around = steps, around

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _inside(self._around, Stage(name), getattr(self._steps, name))


def _inside(around: Around, stage: Stage, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: object) -> Any:
        with around(stage):
            return function(*arguments)

    return call
