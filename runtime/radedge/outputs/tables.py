"""``results.jsonl``, and the CSV tables beside it."""

from __future__ import annotations

import codecs
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from radedge.core.classes import Classes
from radedge.core.results import Line, status_of
from radedge.core.volumes import Identity
from radedge.outputs.folder import INPUTS, RESULTS, STUDIES
from radedge.outputs.studies import Outcome, Study, Summariser, outcome_of, studies_of
from radedge.readers.tables import as_name, as_text
from radedge.system.files import create

Results = Iterable[tuple[Identity, Sequence[Line]]]
Cells = Sequence[object]

_INCOMPLETE = "The run is incomplete, so inputs are missing from this table."
_NAMES = ("source", "study")  # Columns whose digits are no number.


class Table(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: Callable[[Identity, Sequence[Line], Sequence[str]], Iterable[Cells]]
    """From one input's lines, and the run's classes."""
    by_class: str = ""
    """Adds a column for each class. In this title, ``{}`` stands for the class."""
    foreign: bool = False
    """Whether another program defines it. Then it gets nothing that is only for spreadsheets."""


class Reporter(Summariser, Protocol):
    """What outputs ask of a pipeline. ``pipelines.base.Pipeline`` explains each."""

    images: str
    input_noun: str
    result_noun: str
    suspicion: str
    by_breast: bool

    @property
    def tables(self) -> Sequence[Table]: ...

    def name_lines(self) -> Callable[[Identity, Sequence[Line]], list[Line]]: ...


class Tables:
    """They appear whole, with the results given, and then stay open for more.

    ``pending`` inputs get rows too. Give them only if nothing will be added, or one would be listed twice.
    """

    def __init__(
        self,
        folder: Path,
        run: Mapping[str, Any],
        reporter: Reporter,
        results: Results,
        pending: Results = (),
    ) -> None:
        self._folder, self._run, self._reporter = folder, run, reporter
        self._named, self._classes = reporter.name_lines(), Classes.of(run["settings"])
        self._outcomes: list[Outcome] = []
        self._patients: list[int | None] = []
        self._serials: dict[str, int] = {}
        inputs = "source", "status", "label", "suspicion", "study", "view", "reason", "patient"
        self._sheets = [_Sheet(run, (*inputs, f"{reporter.result_noun}s", "complete"))]
        for table in reporter.tables:
            by_class = map(table.by_class.format, self._classes if table.by_class else ())
            self._sheets.append(_Sheet(run, (*table.columns, *by_class), foreign=table.foreign))
        paths = [folder / name for name in (RESULTS, INPUTS, *(table.name for table in reporter.tables))]
        with ExitStack() as stack:
            self._files: list[IO[bytes]] = [stack.enter_context(create(path)) for path in paths]
            for sheet, file in zip(self._sheets, self._files[1:], strict=True):
                sheet.begin(file)
            for identity, lines in results:
                self._write(identity, lines)
            for identity, lines in pending:
                self._write_input(identity, self._named(identity, lines))
            for sheet, file in zip(self._sheets, self._files[1:], strict=True):
                sheet.declare_encoding(file)
        self.write_studies()
        self._files = [path.open("ab") for path in paths]

    def add(self, identity: Identity, lines: Sequence[Line]) -> None:
        self._write(identity, lines)
        for file in self._files:
            try:
                file.flush()
            except OSError as error:
                raise OSError(error.errno, error.strerror, file.name) from None

    def write_studies(self) -> None:
        """Of the inputs so far. A later input can change a study's row, so this table is never added to."""
        by_breast, listed = self._reporter.by_breast, self._run.get("listed", self._run["complete"])
        names = "study", *["side"] * by_breast
        counts = "inputs", "judged", f"{self._reporter.result_noun}s"
        sheet = _Sheet(
            self._run, (*names, "status", "label", "suspicion", *counts, "source", "reason", "patient")
        )
        studies = studies_of(self._outcomes, by_breast=by_breast, listed=listed)
        # A study with nothing to analyse gets a row, but a file that is of no study does not.
        others = {"", *(each.name for each in studies if each.status != "skipped")}
        rows = (each for each in studies if each.status != "skipped" or each.name not in others)
        with create(self._folder / STUDIES) as file:
            sheet.begin(file)
            sheet.write(file, map(self._study_row, rows))
            sheet.declare_encoding(file)

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # A full disk has been reported, and the ledger has what was lost.
                file.close()

    def _write(self, identity: Identity, lines: Sequence[Line]) -> None:
        lines = self._named(identity, lines)
        self._files[0].writelines(json.dumps(line).encode() + b"\n" for line in lines)
        self._write_input(identity, lines)
        for table, sheet, file in zip(self._reporter.tables, self._sheets[1:], self._files[2:], strict=True):
            sheet.write(file, table.rows(identity, lines, self._classes))

    def _write_input(self, identity: Identity, lines: Sequence[Line]) -> None:
        """Patients are numbered, so that their rows can be grouped although no ID is written."""
        outcome = outcome_of(lines, self._reporter, self._classes)
        patient = (
            self._serials.setdefault(identity.patient, len(self._serials) + 1) if identity.patient else None
        )
        self._outcomes.append(outcome)
        self._patients.append(patient)
        judged = outcome.status == "ok"
        # A clip's label has already weighed the frames that it lacks.
        label = outcome.verdict if judged and len(lines) == 1 else outcome.label
        row = outcome.source, status_of(lines) if judged else outcome.status, label, _share(outcome.suspicion)
        names = outcome.study, outcome.view, outcome.reason, patient
        whole = judged and not outcome.partial
        self._sheets[0].write(self._files[1], [(*row, *names, outcome.results if judged else None, whole)])

    def _study_row(self, study: Study) -> Cells:
        inputs = [each for each in study.inputs if each.status != "skipped"]
        judged = [each for each in inputs if each.status == "ok"]
        top, names = study.inputs[0], [study.name, *[study.side] * self._reporter.by_breast]
        verdict = study.status, study.verdict if judged else "", _share(study.suspicion)
        counts = len(inputs), len(judged), sum(each.results for each in judged) if judged else None
        patient = next(filter(None, map(self._patients.__getitem__, study.places)), None)
        return *names, *verdict, *counts, top.source, study.reason or top.reason, patient


class _Sheet:
    """How one table is spelt. While the run is incomplete it says so, as it may be all that a reader has."""

    def __init__(self, run: Mapping[str, Any], columns: Sequence[str], *, foreign: bool = False) -> None:
        self._columns, self._foreign, self._is_ascii = columns, foreign, True
        self._pending_row = not run["complete"] and "status" in columns
        self._last = {"notice": run["notice"]} if run.get("notice") else {}
        if not (run["complete"] or self._pending_row):  # Such a row would be taken for a finding.
            self._last["incomplete"] = _INCOMPLETE
        self._escapes = [as_name if column in _NAMES and not foreign else as_text for column in columns]
        self._escapes += [as_text] * len(self._last)

    def begin(self, file: IO[bytes]) -> None:
        self._put(file, [[*self._columns, *(map(str.title, self._last) if self._foreign else self._last)]])
        if self._pending_row:
            self.write(file, [list(map({"status": "pending", "reason": _INCOMPLETE}.get, self._columns))])

    def write(self, file: IO[bytes], rows: Iterable[Cells]) -> None:
        self._put(file, ([*row, *self._last.values()] for row in rows))

    def declare_encoding(self, file: IO[bytes]) -> None:
        """Excel reads UTF-8 only after a byte order mark. Simpler readers trip on one, so ASCII gets none."""
        if not (self._is_ascii or self._foreign):
            file.seek(0)
            content = file.read()
            file.seek(0)
            file.writelines([codecs.BOM_UTF8, content])

    def _put(self, file: IO[bytes], rows: Iterable[Cells]) -> None:
        text = io.StringIO(newline="")
        csv.writer(text).writerows(map(self._escaped, rows))
        content = text.getvalue().encode(errors="backslashreplace")
        self._is_ascii &= content.isascii()
        file.write(content)

    def _escaped(self, row: Cells) -> Iterator[object]:
        for cell, escape in zip(row, self._escapes, strict=True):
            yield escape(cell) if isinstance(cell, str) else cell


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"
