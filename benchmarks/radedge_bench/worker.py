"""A contender's process. There its threads, memory, settings and crashes touch no other's."""

from __future__ import annotations

import logging
import multiprocessing
import signal
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from radedge_bench.lineup import Entry
from radedge_bench.seat import Job, Seat


class FailedError(Exception):
    """The contender is out, for this reason."""


class Worker:
    def __init__(self, seat: type[Seat], job: Job, entry: Entry) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = _start(theirs, seat, job, entry)

    def ask(self, method: str, *arguments: object, patience: float | None = None) -> Any:
        """Calls a method of the seat."""
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(patience):
                raise FailedError(f"It was not ready in {patience:g} s. Raise --patience.")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise FailedError("Its process died, perhaps for want of memory.") from None
        if isinstance(answer, FailedError):
            raise answer
        return answer

    def close(self, grace: float = 0) -> None:
        """Given some ``grace``, an idle process ends by itself, so that libraries and profilers clean up."""
        with suppress(OSError):
            self._pipe.send(None)
        self._process.join(grace)
        self._process.kill()
        self._process.join()


def _start(pipe: Connection, *arguments: object) -> Any:
    with pipe:
        process = multiprocessing.get_context("spawn").Process(target=_main, args=(pipe, *arguments))
        process.start()
    return process


def _main(pipe: Connection, *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command ends its workers.
    logging.disable(logging.WARNING)  # The command has said it once, and the report has each gate.
    warnings.simplefilter("ignore")
    serve(pipe, *arguments)


def serve(pipe: Connection, kind: type[Seat], job: Job, entry: Entry) -> None:
    seat = None
    with suppress(EOFError, OSError):  # The command has gone.
        for method, arguments in iter(pipe.recv, None):
            try:
                seat = seat or kind(job, entry)
                answer = getattr(seat, method)(*arguments)
            except Exception as error:
                answer = FailedError(" ".join(f"{type(error).__name__}: {error}".split())[:400])
            pipe.send(answer)
    if seat:
        seat.resources.close()
