"""Decodes a stream's frames ahead of the model."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from radedge.frames import Frame
from radedge.volumes import DECODERS, Slice, usable_cores

Item = TypeVar("Item")
T = TypeVar("T")


def feed(items: Iterable[Item], prepare: Callable[[Item, int], T], ahead: int) -> Generator[T, None, None]:
    """``prepare(item, position)`` for each item, in order.

    Lazy frames and slices are prepared on other threads, up to ``ahead`` of them early. Anything else is
    handed on before the next item is asked for, because its producer may reuse the memory.
    ``items`` is iterated on the caller's thread, as cameras and CUDA contexts need.
    """
    pending: deque[Future[T]] = deque()
    pool = ThreadPoolExecutor(min(usable_cores(), ahead, DECODERS), "radedge-decode")
    source = enumerate(items)
    try:
        while True:
            try:
                position, item = next(source)
            except Exception as end:  # Frames already taken are answered even if the source then fails.
                while pending:
                    yield pending.popleft().result()
                if isinstance(end, StopIteration):
                    return
                raise
            lazy = isinstance(item, Frame | Slice)
            if lazy:
                pending.append(pool.submit(prepare, item, position))
            while len(pending) > (ahead if lazy else 0):
                yield pending.popleft().result()
            if not lazy:
                yield prepare(item, position)
    finally:
        pool.shutdown(cancel_futures=True)
