"""Groups a stream into batches and keeps several under way."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import cycle, starmap
from typing import TypeVar

from radedge.errors import InputError
from radedge.execution.sequence import Outputs, Picture, Runner, Slot
from radedge.system.cores import usable_cores

T = TypeVar("T")
Item = TypeVar("Item")

_MOST_THREADS = 8  # That prepare items. It bounds the memory that decoding takes.


def run_many(runner: Runner, pictures: Sequence[Picture]) -> list[Outputs]:
    """With the least delay: the pictures are read in place, and share as few batches as hold them."""
    outputs: list[Outputs] = []
    with runner.slot(streaming=False) as slot:
        for start in range(0, len(pictures), runner.batch):
            for picture in pictures[start : start + runner.batch]:
                slot.add(picture)
            slot.launch()
            outputs += slot.collect()
    return outputs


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


def feed(
    items: Iterable[Item],
    prepare: Callable[[Item, int], T],
    ahead: int,
    *,
    together: int = 1,
    lazy: Callable[[Item], bool] = lambda item: True,
) -> Generator[T, None, None]:
    """``prepare(item, position)`` for each item, in order.

    Items that are ``lazy`` are prepared on other threads, up to ``ahead`` of them early. A thread takes so
    many ``together``, since handing one over costs as much as a GPU's work on it. Any other item is
    handed on before the next is asked for, because its producer may reuse the memory.
    ``items`` is iterated on the caller's thread, as cameras and CUDA contexts need.
    """
    pending: deque[Future[list[T]]] = deque()
    group: list[tuple[Item, int]] = []
    pool = ThreadPoolExecutor(min(usable_cores(), ahead, _MOST_THREADS), "radedge-decode")

    def results(left_pending: int) -> Iterator[T]:
        if group:
            pending.append(pool.submit(list, starmap(prepare, group.copy())))
            group.clear()
        while len(pending) > left_pending:
            yield from pending.popleft().result()

    source = enumerate(items)
    try:
        while True:
            try:
                position, item = next(source)
            except Exception as end:  # Frames already taken are answered even if the source then fails.
                yield from results(0)
                if isinstance(end, StopIteration):
                    return
                raise
            if lazy(item):
                group.append((item, position))
                if len(group) == together:
                    yield from results(ahead // together)
            else:
                yield from results(0)
                yield prepare(item, position)
    finally:
        pool.shutdown(cancel_futures=True)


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
