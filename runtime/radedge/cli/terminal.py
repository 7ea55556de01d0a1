"""Messages and progress, which go to stderr, and text made safe to show."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

_LOG_SECONDS = 30


def printable(text: str) -> str:
    """File names may hold control characters, which would drive the terminal, or undecodable bytes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    _print("\n".join(map(printable, message.split("\n"))), sys.stderr)


def say_running(origin: Mapping[str, Any]) -> None:
    """``origin`` has the keys of ``Provenance.to_dict``."""
    name = origin["bundle"]["name"]
    precision = precision_text(origin["precision"], origin.get("fp32_stages", ()))
    say(f"Running {name} on {origin['device']} with {origin['engine']} in {precision}")


def precision_text(precision: str, fp32_stages: Sequence[str]) -> str:
    return f"{precision} (fp32 for {', '.join(fp32_stages)})" if fp32_stages else precision


def show(result: str) -> None:
    _print(printable(result), sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # As after `| head`. The run folder is the result, so go on.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def show_logs() -> None:
    for package in ("radedge", "radedge_build", "radedge_calibration", "radedge_bench"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO)


@contextmanager
def counter(unit: str) -> Iterator[Callable[[int], None]]:
    """A running count, which off a terminal is a line now and then. Gives the function that adds to it."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, soft_wrap=True)
    with Progress(
        SpinnerColumn(),
        TextColumn(f"{{task.completed}} {unit}"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        task = progress.add_task(unit, total=None)
        due = time.monotonic() + _LOG_SECONDS

        def advance(count: int) -> None:
            nonlocal due
            progress.advance(task, count)
            if progress.disable and time.monotonic() > due:
                due = time.monotonic() + _LOG_SECONDS
                say(f"{progress.tasks[0].completed:.0f} {unit}")

        yield advance
