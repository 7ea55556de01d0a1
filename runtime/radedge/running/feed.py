"""Decodes a stream's frames ahead of the model."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import starmap
from typing import TypeVar

from radedge.frames import Frame
from radedge.volumes import DECODERS, Slice, usable_cores

Item = TypeVar("Item")
T = TypeVar("T")


def feed(
    items: Iterable[Item], prepare: Callable[[Item, int], T], ahead: int, *, together: int = 1
) -> Generator[T, None, None]:
    """``prepare(item, position)`` for each item, in order.

    Lazy frames and slices are prepared on other threads, up to ``ahead`` of them early. A thread takes so
    many ``together``, since handing one over costs as much as a GPU's work on it. Anything else is
    handed on before the next item is asked for, because its producer may reuse the memory.
    ``items`` is iterated on the caller's thread, as cameras and CUDA contexts need.
    """
    pending: deque[Future[list[T]]] = deque()
    group: list[tuple[Item, int]] = []
    pool = ThreadPoolExecutor(min(usable_cores(), ahead, DECODERS), "radedge-decode")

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
            if isinstance(item, (Frame, Slice)):
                group.append((item, position))
                if len(group) == together:
                    yield from results(ahead // together)
            else:
                yield from results(0)
                yield prepare(item, position)
    finally:
        pool.shutdown(cancel_futures=True)
