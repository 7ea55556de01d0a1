"""Requests on their way from the event loop to the threads that run models."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from radedge.web import HttpError


def unavailable(reason: str) -> HttpError:
    return HttpError(HTTPStatus.SERVICE_UNAVAILABLE, reason, {"Retry-After": "1"})


class Admission:
    """Bounds the requests that are under way, and their bytes. Only the event loop uses it."""

    def __init__(self, most_requests: int, most_bytes: int) -> None:
        self._most_requests, self._most_bytes = most_requests, most_bytes
        self.requests = self._bytes = 0

    @contextmanager
    def admit(self, declared: int | None) -> Iterator[Callable[[int], None]]:
        """Refuses before the body is read. Gives the function to tell of each further piece's size."""
        held = received = 0

        def hold(size: int) -> None:
            nonlocal held
            if self._bytes + size - held > self._most_bytes:
                raise unavailable("The server holds as many bytes as it may (--max-size). Try again.")
            self._bytes, held = self._bytes + size - held, size

        def count(size: int) -> None:
            nonlocal received
            if (received := received + size) > held:
                hold(received)

        if self.requests >= self._most_requests:
            raise unavailable("The server's queue is full (--queue). Try again, or send fewer at once.")
        hold(declared if declared and declared <= self._most_bytes else 0)  # A larger one gets 413.
        self.requests += 1
        try:
            yield count
        finally:
            self.requests -= 1
            self._bytes -= held


@dataclass(eq=False)
class Work:
    item: Any
    loop: asyncio.AbstractEventLoop
    done: asyncio.Event
    outcome: Any = None

    def finish(self, outcome: object) -> None:
        """From any thread. An exception is raised in the handler."""
        self.outcome = outcome
        with suppress(RuntimeError):  # The server has stopped.
            self.loop.call_soon_threadsafe(self.done.set)


class WorkQueue:
    """First in, first out. Work whose client has left is taken out again."""

    def __init__(self) -> None:
        self._waiting: deque[Work] = deque()
        self._changed = threading.Condition()
        self._closed = False

    async def submit(self, item: object) -> Any:
        work = Work(item, asyncio.get_running_loop(), asyncio.Event())
        with self._changed:
            self._waiting.append(work)
            self._changed.notify()
        try:
            await work.done.wait()
        except asyncio.CancelledError:
            if not self._withdraw(work):  # It keeps its files and its place until it is done.
                await work.done.wait()
            raise
        # An exception's traceback holds this frame, and a cycle would keep the scan in memory.
        outcome, work.outcome = work.outcome, None
        try:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        finally:
            del outcome

    def take(self, count: Callable[[int], int], timeout: float | None = None) -> list[Work] | None:
        """``count`` is told how many wait. It gives None once the queue is both closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed, timeout)
            if not self._waiting:
                return None if self._closed else []
            return [self._waiting.popleft() for _ in range(count(len(self._waiting)))]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _withdraw(self, work: Work) -> bool:
        with self._changed:
            if waiting := work in self._waiting:
                self._waiting.remove(work)
            return waiting
