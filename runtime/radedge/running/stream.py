"""Groups a stream into batches and keeps several under way."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import cycle
from typing import TypeVar

from radedge.errors import InputError
from radedge.running.contract import Outputs, Picture, Runner, Slot

T = TypeVar("T")


def run_one(runner: Runner, picture: Picture) -> Outputs:
    """With the least delay: the picture is read in place."""
    with runner.slot(streaming=False) as slot:
        slot.add(picture)
        slot.launch()
        return slot.collect()[0]


def run_stream(
    runner: Runner, jobs: Iterable[tuple[T, Picture | InputError]], *, streaming: bool = True
) -> Generator[tuple[T, Outputs | InputError], None, None]:
    """Each job's tag with its outputs, in order. A job that is an error keeps its place.

    Unless ``streaming``, a picture is read in place, so it must stay as it is until its outputs come.
    """
    with closing(run_stream_in_slots(runner, jobs, streaming=streaming)) as answers:
        for tag, outputs, _, _ in answers:
            yield tag, outputs


def run_stream_in_slots(
    runner: Runner, jobs: Iterable[tuple[T, Picture | InputError]], *, streaming: bool = True
) -> Generator[tuple[T, Outputs | InputError, Slot, int], None, None]:
    """As ``run_stream``, with the slot and row that hold each frame until the next answer is asked for."""
    source = iter(jobs)
    under_way: deque[tuple[Slot, list[tuple[T, InputError | None]]]] = deque()
    ending: Exception | None = None
    with ExitStack() as stack:
        slots = cycle([stack.enter_context(runner.slot(streaming=streaming)) for _ in range(runner.depth)])
        while ending is None:
            slot = next(slots)
            batch: list[tuple[T, InputError | None]] = []
            # Errors count towards a batch, so that a run of them cannot hold results back.
            while len(batch) < runner.batch:
                try:
                    tag, picture = next(source)
                except Exception as error:  # Frames already taken are answered first.
                    ending = error
                    break
                fault = picture if isinstance(picture, InputError) else _add(slot, picture)
                batch.append((tag, fault))
            if _has_frames(batch):
                slot.launch()
            under_way.append((slot, batch))
            while len(under_way) >= (runner.depth if ending is None else 1):
                yield from _collect(*under_way.popleft())
    if not isinstance(ending, StopIteration):
        raise ending


def _add(slot: Slot, picture: Picture) -> InputError | None:
    try:
        slot.add(picture)
    except InputError as error:
        return error
    return None


def _has_frames(batch: list[tuple[T, InputError | None]]) -> bool:
    return any(fault is None for _, fault in batch)


def _collect(
    slot: Slot, batch: list[tuple[T, InputError | None]]
) -> Iterator[tuple[T, Outputs | InputError, Slot, int]]:
    outputs, row = slot.collect() if _has_frames(batch) else [], 0
    for tag, fault in batch:
        yield tag, fault or outputs[row], slot, row
        row += fault is None
