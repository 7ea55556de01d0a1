"""A run's ledger, and the files that are made from it. The ledger is always written first."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from radedge.archive.jobs import RunConfig
from radedge.archive.ledger import VERSION, Ledger, Stamp
from radedge.core.classes import Classes
from radedge.core.results import Line, status_of
from radedge.core.volumes import Identity
from radedge.outputs.folder import REPORT, RunFolder
from radedge.outputs.studies import PARTIAL, outcome_of
from radedge.outputs.tables import Results, Tables
from radedge.outputs.worklist import write_worklist
from radedge.outputs.writer import Writer
from radedge.pipelines.base import Input
from radedge.system.files import create

# The tables and the worklist are made anew this often, unless that would take over 2% of the time.
_REFRESH_SECONDS, _REFRESH_SHARE = 120, 0.02


class Records:
    """``announce`` is given each input's lines once they are safe."""

    def __init__(
        self,
        folder: RunFolder,
        ledger: Ledger,
        config: RunConfig,
        unfinished: UnfinishedPaths,
        announce: Callable[[Sequence[Line]], None],
    ) -> None:
        self.ledger, self.unfinished, self.writer = ledger, unfinished, Writer(folder.path)
        self._folder, self.pipeline, self._announce = folder, config.pipeline, announce
        self._description = {**ledger.get("description"), "ledger": VERSION}
        self.working_folder: str = self._description["working_folder"]
        """Where the ledger's relative sources start."""
        self.postponed: dict[str, str] = {}
        """By source, why an input could not be done now. No fault of its own is among the reasons."""
        self._studies: dict[str, str] = {}
        self._location = os.path.realpath(folder.path)
        self._began_elsewhere = self.working_folder != config.working_folder
        self._tables: Tables | None = None
        self._entered: list[tuple[Identity, Sequence[Line]]] = []
        self._has_begun = self._outdated = False
        self.listed = False
        """Whether every input has been found, so that a study with none missing is whole."""
        self._due = time.monotonic() + _REFRESH_SECONDS

    def begin(self) -> None:
        """Marks the folder as incomplete, in every file that can say so, before anything else changes."""
        if not self._has_begun:
            self.unfinished.record()
            self.ledger.set("published", False)
            if (self._folder.path / REPORT).exists():
                self._write_report(complete=False)
            self._folder.describe(self._run(complete=False))
            self._tables, self._has_begun = self._write_tables(complete=False), True

    @contextmanager
    def changing(self, removed: Sequence[int] = ()) -> Iterator[None]:
        """One step, which happens whole or not at all. It starts by removing these inputs."""
        self.begin()
        going = [each for number in removed for each in (number, *self.ledger.copies(number))]
        old = [line for number in going for line in self.ledger.lines(number)]
        self._entered.clear()
        with self.ledger.transaction():
            for number in removed:
                self.ledger.remove(number)
            yield
        if old:
            self._stop_appending()  # Or an input would be listed twice.
            self.writer.remove(old)
        self._outdated = True
        for identity, lines in self._entered:
            if self._tables:
                self._tables.add(identity, lines)
            self._announce(lines)

    def add(
        self,
        place: int | None,
        item: Input,
        stamps: Sequence[Stamp],
        likeness: str | None,
        digest: str | None,
        **more: object,
    ) -> int:
        """A pending input, with any ``more`` facts. Call it inside ``changing``."""
        facts = {name: getattr(item, name) for name in ("identity", "laterality", "notes", "disputed")}
        facts |= {"files": list(map(str, item.files)), "run_folder": self._location, **more}
        return self.ledger.add(place, stamps, facts, named=item.named, likeness=likeness, digest=digest)

    def enter(self, number: int, lines: Sequence[Line], *, original: int | None = None) -> None:
        """An input's outcome. Call it inside ``changing``."""
        tally = Counter((line["status"], cause_of(line)) for line in lines)
        if status_of(lines) == "ok" and len(tally) == 1:
            outcome = outcome_of(lines, self.pipeline, Classes.of(self._description["settings"]))
            if outcome.partial:
                tally[PARTIAL, cause_of({"source": outcome.source, "reason": outcome.reason})] = 1
        self.ledger.finish(number, status_of(lines), lines, list(tally.items()), original)
        self._entered.append((Identity(*self.ledger.facts(number)["identity"]), lines))

    def postpone(self, source: str, reason: str, study: str = "") -> None:
        """``study`` is for an input that is not in the ledger."""
        self.begin()
        self.postponed[source], self._studies[source] = reason, study

    def move(self, number: int, files: Sequence[str], stamps: Sequence[Stamp]) -> None:
        """An input's files are the same, but were touched or have other names."""
        ledger, facts = self.ledger, self.ledger.facts(number)
        old, new = facts["files"][0], files[0]
        if [each.path for each in ledger.stamps(number)] == [each.path for each in stamps] and (
            Stamp.of(Path(self.working_folder, old)).path == stamps[0].path
        ):
            with ledger.transaction():
                ledger.stamp(number, stamps)
            return
        with self.changing():
            lines = [line | {"source": new} for line in ledger.lines(number)]
            for line in (line for line in lines if "reason" in line):
                line["reason"] = line["reason"].replace(old, new, 1)
            ledger.reword(number, facts | {"files": files, "run_folder": self._location}, lines)
            ledger.stamp(number, stamps)
            for copy in ledger.copies(number):
                own = ledger.facts(copy)
                ledger.reword(copy, own, [duplicate_line(own["files"][0], new)])
        self._stop_appending()

    def is_inherited(self, facts: Mapping[str, Any]) -> bool:
        """Whether an input was entered before the folder was moved or copied. Early ledgers do not say."""
        return bool(facts["run_folder"] != self._location) if "run_folder" in facts else self._began_elsewhere

    def refresh(self) -> None:
        """So that a long run can be looked at, and leaves a worklist even after ``kill -9``."""
        if self._outdated and (start := time.monotonic()) > self._due:
            if self._tables:
                self._tables.write_studies()
            self._tables = self._tables or self._write_tables(complete=False)
            self._write_report(complete=False)
            now = time.monotonic()
            self._outdated, self._due = False, now + max(_REFRESH_SECONDS, (now - start) / _REFRESH_SHARE)

    def publish(self, *, complete: bool) -> None:
        """Unless nothing has changed since the last time."""
        self._stop_appending()
        if self._has_begun or (complete and not (self.ledger.get("published") and self._folder.is_whole())):
            if complete:
                self.writer.remove_others(line for _, lines in self._results() for line in lines)
            self._write_tables(self._pending(), complete=complete).close()
            self._write_report(complete=complete)
            self._folder.describe(self._run(complete=complete))
            self.ledger.set("published", complete)

    def _stop_appending(self) -> None:
        tables, self._tables = self._tables, None
        if tables:
            tables.close()

    def _results(self) -> Iterator[tuple[Identity, Sequence[Line]]]:
        return ((Identity(*facts["identity"]), lines) for facts, lines in self.ledger.results())

    def _pending(self) -> Iterator[tuple[Identity, Sequence[Line]]]:
        """For the tables and the worklist, so that a study which waits for a file does not pass for whole."""
        # One whose header could not be read is not in the ledger.
        unread = {
            each: Identity(study=self._studies[each])
            for each in self.postponed
            if not self.ledger.owner(Stamp.of(each).path)
        }
        entered = {facts["files"][0]: Identity(*facts["identity"]) for facts in self.ledger.pending()}
        for source, identity in (unread | entered).items():
            reason = self.postponed.get(source, "it has not been analysed yet.")
            yield identity, [{"source": source, "status": "pending", "reason": reason}]

    def _for_review(self) -> Iterator[list[Line]]:
        """A reader's marks are tied to an input's digest. Only a ``--paths`` table's patients are shown."""
        name, listed = self.pipeline.name_lines(), self.ledger.get("request").get("paths")
        for facts, lines in self.ledger.results():
            identity = Identity(*facts["identity"])
            more = {"digest": facts["digest"], "patient": identity.patient if listed else ""}
            yield [line | more for line in name(identity, lines)]

    def _run(self, *, complete: bool) -> dict[str, Any]:
        return {**self._description, "complete": complete, "listed": complete or self.listed}

    def _write_tables(self, pending: Results = (), *, complete: bool) -> Tables:
        run = self._run(complete=complete)
        return Tables(self._folder.path, run, self.pipeline, self._results(), pending)

    def _write_report(self, *, complete: bool) -> None:
        named = chain(self._for_review(), starmap(self.pipeline.name_lines(), self._pending()))
        run = self._run(complete=complete)
        with create(self._folder.path / REPORT) as file:
            write_worklist(file, run, chain.from_iterable(named))


class UnfinishedPaths:
    """What commands were given and did not finish. The folder is incomplete while any is left.

    ``present`` has those of this command's ``inputs`` that have files. A PACS's ``query`` is like one.
    """

    _KEY, _QUERY = "promised", "the query "

    def __init__(
        self, ledger: Ledger, inputs: Sequence[Path] = (), present: Collection[Path] = (), query: str = ""
    ) -> None:
        self._ledger, self._all_present = ledger, all(path in present for path in inputs)
        self._own = {self._QUERY + query} if query else set(map(os.path.realpath, present))
        self._earlier: set[str] = set(ledger.get(self._KEY) or ())
        self._followed: set[tuple[Path, Path]] = set()

    def record(self) -> None:
        self._ledger.set(self._KEY, sorted(self._earlier | self._own))

    def follow(self, old: Path, new: Path) -> None:
        """A file was copied with the run folder. So was any unfinished path that is in the same new place."""
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        if (old, new) not in self._followed:
            self._followed.add((old, new))
            for path in [path for path in self._earlier if Path(path).is_relative_to(old)]:
                if os.path.exists(copy := new / Path(path).relative_to(old)):  # noqa: PTH110
                    self._earlier = self._earlier - {path} | {str(copy)}
            self.record()

    def others(self) -> list[str]:
        """What is unfinished even once this command's inputs are done."""
        return [
            path
            for path in sorted(self._earlier)
            if self._own.isdisjoint([path, *map(str, Path(path).parents)])
            # One that is gone has moved, unless this command missed an input too, as on a disk not mounted.
            and (os.path.exists(path) or path.startswith(self._QUERY) or not self._all_present)  # noqa: PTH110
        ]

    def settle(self) -> None:
        """This command's inputs are done."""
        if (left := self.others()) != (self._ledger.get(self._KEY) or []):
            self._ledger.set(self._KEY, left)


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
