"""``results.jsonl``, and the CSV tables beside it."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from radedge.core.results import Classes, Line, Summary, status_of
from radedge.core.volumes import Identity
from radedge.outputs.folder import INPUTS, RESULTS
from radedge.readers.tables import as_text
from radedge.system.files import create

Results = Iterable[tuple[Identity, Sequence[Line]]]

_INCOMPLETE = {"status": "pending", "reason": "The run is incomplete, so inputs are missing from this table."}


class Table(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: Callable[[Identity, Sequence[Line]], Iterable[Sequence[object]]]
    """From one input's lines."""
    notice: str = "notice"
    """The title of the last column, which a bundle with a notice adds."""


class Reporter(Protocol):
    """What outputs ask of a pipeline. ``pipelines.base.Pipeline`` explains each."""

    images: str
    input_noun: str
    result_noun: str
    suspicion: str

    @property
    def tables(self) -> Sequence[Table]: ...

    def summarise(self, lines: Iterable[Line], classes: Sequence[str]) -> Summary: ...

    def name_lines(self) -> Callable[[Identity, Sequence[Line]], list[Line]]: ...


class Tables:
    """They appear whole, with the results given, and then stay open for more."""

    def __init__(self, folder: Path, run: Mapping[str, Any], reporter: Reporter, results: Results) -> None:
        self._notice = [notice] if (notice := run.get("notice")) else []
        self._named = reporter.name_lines()
        self._tables = [_inputs(reporter, Classes.of(run["settings"])), *reporter.tables]
        paths = [folder / name for name in (RESULTS, *(table.name for table in self._tables))]
        with ExitStack() as stack:
            self._files: list[IO[bytes]] = [stack.enter_context(create(path)) for path in paths]
            for table, file in zip(self._tables, self._files[1:], strict=True):
                file.write(_encoded([[*table.columns, *(table.notice for _ in self._notice)]]))
            if not run["complete"]:  # Or whoever has only this table would take it for the whole.
                row = [_INCOMPLETE.get(column, "") for column in self._tables[0].columns]
                self._files[1].write(_encoded([[*row, *self._notice]]))
            for identity, lines in results:
                self._write(identity, lines)
        self._files = [path.open("ab") for path in paths]

    def add(self, identity: Identity, lines: Sequence[Line]) -> None:
        self._write(identity, lines)
        for file in self._files:
            try:
                file.flush()
            except OSError as error:
                raise OSError(error.errno, error.strerror, file.name) from None

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # A full disk has been reported, and the ledger has what was lost.
                file.close()

    def _write(self, identity: Identity, lines: Sequence[Line]) -> None:
        lines = self._named(identity, lines)
        self._files[0].writelines(json.dumps(line).encode() + b"\n" for line in lines)
        for table, file in zip(self._tables, self._files[1:], strict=True):
            file.write(_encoded([*row, *self._notice] for row in table.rows(identity, lines)))


def _inputs(reporter: Reporter, classes: Sequence[str]) -> Table:
    """A row for each input. A clip that failed or was declined in part has both a verdict and a reason."""

    def rows(identity: Identity, lines: Sequence[Line]) -> Iterator[Sequence[object]]:
        status, first = status_of(lines), lines[0]
        answered = [line for line in lines if line["status"] == "ok"]
        summary = reporter.summarise(answered, classes) if answered else None
        verdict = (summary.label, f"{summary.suspicion:.6g}") if summary else ("", "")
        explained = "declined" if status == "ok" else status
        reason = next((line["reason"] for line in lines if line["status"] == explained), "")
        yield first["source"], status, *verdict, first.get("study", ""), first.get("view", ""), reason

    return Table(INPUTS, ("source", "status", "label", "suspicion", "study", "view", "reason"), rows)


def _encoded(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
