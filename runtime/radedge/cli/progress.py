"""How far a run has got: a bar on a terminal, and otherwise a line now and then."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich import progress as bars
from rich.console import Console

from radedge.cli.terminal import say, say_running
from radedge.core.classes import Classes
from radedge.core.results import Line
from radedge.pipelines.base import pipeline_for

_LOG_SECONDS = 30


class Progress:
    """``unit`` is what workers are given, and ``part`` what that is made of."""

    def __init__(self, unit: str, part: str, report: Callable[[Sequence[Line]], None]) -> None:
        self.finished, self.has_started = report, False
        self.classes: Sequence[str] = ()
        self._unit, self._part = unit, part
        console = Console(stderr=True, soft_wrap=True)
        self._bar = bars.Progress(
            bars.BarColumn(bar_width=None),
            bars.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=None)
        self._done = self._parts = 0
        self._start = self._latest = self._logged = time.monotonic()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def started(self, description: Mapping[str, Any], *, resumed: bool) -> None:
        if resumed:
            say(f"Resuming {description['bundle']['name']} in {description['precision']}")
        else:
            say_running(description)
        if notice := description.get("notice"):
            say(notice)
        for remark in pipeline_for(description["command"]).remarks(description["settings"]):
            say(f"note: {remark}")
        self.classes = Classes.of(description["settings"])
        self.has_started = True
        self._bar.start()
        self._start = self._logged = time.monotonic()

    def beat(self, count: int) -> None:
        self._parts += count

    def update(self, done: int, left: int, *, walking: bool) -> None:
        now = time.monotonic()
        if not done + left:  # The clock starts with the work, not with the walk past what is done.
            self._start = now
        if done > self._done:
            self._done, self._latest = done, now
        text = f"{done:,} of {done + left:,}{'+' * walking} {self._unit}"
        if done:
            seconds = self.seconds / done
            left_time = timedelta(seconds=round(max(left * seconds - (now - self._latest), 0)))
            text += f", {self._rate()}, {'at least ' * walking}{left_time} left"
        elif self._parts:
            text += f", {self._parts:,} {self._part} so far"
        self._bar.update(self._task, description=text, completed=done, total=done + left or None)
        if self._bar.disable and now > self._logged + _LOG_SECONDS:
            self._logged = now
            say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")

    @property
    def seconds(self) -> float:
        """From the first job to the latest that was done."""
        return max(self._latest - self._start, 1e-6)

    def pace(self) -> str:
        if self._done < 2:
            return ""
        return f"{self._done:,} {self._unit} took {timedelta(seconds=round(self.seconds))}: {self._rate()}."

    def _rate(self) -> str:
        rate = 3600 * self._done / self.seconds
        return f"{rate:,.{0 if rate >= 100 else 1}f} {self._unit} an hour"
