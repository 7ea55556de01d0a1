"""A run's ledger, and the files that are made from it. The ledger is always written first."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, starmap
from pathlib import Path

from radedge.archive.ledger import VERSION, Ledger, Stamp
from radedge.core.results import Line, status_of
from radedge.core.volumes import Identity
from radedge.outputs.folder import REPORT, RunFolder
from radedge.outputs.tables import Tables
from radedge.outputs.worklist import write_worklist
from radedge.outputs.writer import Writer
from radedge.pipelines.base import pipeline_for
from radedge.system.files import create

# The tables and the worklist are made anew this often, unless that would take over 2% of the time.
_REFRESH_SECONDS, _REFRESH_SHARE = 120, 0.02


class Records:
    """``announce`` is given each input's lines once they are safe. ``begin`` is called before any change."""

    def __init__(
        self,
        folder: RunFolder,
        ledger: Ledger,
        announce: Callable[[Sequence[Line]], None],
        begin: Callable[[], None],
    ) -> None:
        self.ledger, self._folder, self._announce = ledger, folder, announce
        self._begin = begin
        self._description = {**ledger.get("description"), "ledger": VERSION}
        self._pipeline = pipeline_for(self._description["command"])
        self._tables: Tables | None = None
        self._entered: list[tuple[Identity, Sequence[Line]]] = []
        self._open = self._outdated = False
        self._due = time.monotonic() + _REFRESH_SECONDS

    @contextmanager
    def changing(self, removed: Sequence[int] = ()) -> Iterator[None]:
        """One step, which happens whole or not at all. It starts by removing these inputs."""
        if not self._open:
            self._begin()
            self.ledger.set("published", False)
            self._folder.describe({**self._description, "complete": False})
            self._tables, self._open = self._write_tables(), True
        going = [each for number in removed for each in (number, *self.ledger.copies(number))]
        old = [line for number in going for line in self.ledger.lines(number)]
        self._entered.clear()
        with self.ledger.transaction():
            for number in removed:
                self.ledger.remove(number)
            yield
        if old:
            self._stop_appending()  # Or an input would be listed twice.
            Writer(self._folder.path).remove(old)
        self._outdated = True
        for identity, lines in self._entered:
            if self._tables:
                self._tables.add(identity, lines)
            self._announce(lines)

    def enter(self, number: int, lines: Sequence[Line], *, original: int | None = None) -> None:
        """Call it inside ``changing``."""
        tally = Counter((line["status"], cause_of(line)) for line in lines)
        self.ledger.finish(number, status_of(lines), lines, list(tally.items()), original)
        self._entered.append((Identity(*self.ledger.facts(number)["identity"]), lines))

    def move(self, number: int, files: Sequence[str], stamps: Sequence[Stamp]) -> None:
        """An input's files are the same, but were touched or have other names."""
        ledger, facts = self.ledger, self.ledger.facts(number)
        old, new = facts["files"][0], files[0]
        if [each.path for each in ledger.stamps(number)] == [each.path for each in stamps] and (
            Stamp.of(Path(self._description["working_folder"], old)).path == stamps[0].path
        ):
            with ledger.transaction():
                ledger.stamp(number, stamps)
            return
        with self.changing():
            lines = [line | {"source": new} for line in ledger.lines(number)]
            for line in (line for line in lines if "reason" in line):
                line["reason"] = line["reason"].replace(old, new, 1)
            ledger.reword(number, facts | {"files": files}, lines)
            ledger.stamp(number, stamps)
            for copy in ledger.copies(number):
                own = ledger.facts(copy)
                ledger.reword(copy, own, [duplicate_line(own["files"][0], new)])
        self._stop_appending()

    def refresh(self) -> None:
        """So that a long run can be looked at, and leaves a worklist even after ``kill -9``."""
        if self._outdated and (start := time.monotonic()) > self._due:
            self._tables = self._tables or self._write_tables()
            self._write_report(complete=False)
            now = time.monotonic()
            self._outdated, self._due = False, now + max(_REFRESH_SECONDS, (now - start) / _REFRESH_SHARE)

    def publish(self, *, complete: bool) -> None:
        """Unless nothing has changed since the last time."""
        self._stop_appending()
        if self._open or (complete and not (self.ledger.get("published") and self._folder.is_whole())):
            self._write_tables().close()
            self._write_report(complete=complete)
            self._folder.describe({**self._description, "complete": complete})
            self.ledger.set("published", complete)

    def _stop_appending(self) -> None:
        tables, self._tables = self._tables, None
        if tables:
            tables.close()

    def _results(self) -> Iterator[tuple[Identity, Sequence[Line]]]:
        return ((Identity(*facts["identity"]), lines) for facts, lines in self.ledger.results())

    def _write_tables(self) -> Tables:
        return Tables(self._folder.path, self._description, self._pipeline, self._results())

    def _write_report(self, *, complete: bool) -> None:
        lines = chain.from_iterable(starmap(self._pipeline.name_lines(), self._results()))
        with create(self._folder.path / REPORT) as file:
            write_worklist(file, {**self._description, "complete": complete}, lines)


def duplicate_line(source: str, original: str) -> Line:
    reason = f"{source}: it is a duplicate of {original}."
    return {"source": source, "status": "skipped", "reason": reason, "duplicate_of": original}


def cause_of(line: Line) -> str:
    """A reason without its file, frame, numbers or remedy, so that like ones can be counted together."""
    if "duplicate_of" in line:
        return "it is a duplicate"
    text = re.split(r"\. |\.$", line.get("reason", "").removeprefix(f"{line['source']}: "))[0]
    text = re.sub(r"^frame \d+: ", "", text)
    return re.sub(r"\b\d[\d,.]*(?<![,.])", "N", re.sub(r"\S*/\S+", "FILE", text))
