"""``results.jsonl`` and ``csv``."""

from __future__ import annotations

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from radedge.core.geometry import Box
from radedge.core.volumes import Identity
from radedge.outputs.folder import PREDICTIONS, RESULTS
from radedge.readers.tables import as_text
from radedge.system.files import create

Line = Mapping[str, Any]
Results = Iterable[tuple[Identity, Sequence[Line]]]


class Tables:
    """They appear whole, with the results given, and then stay open for more."""

    def __init__(self, folder: Path, run: Mapping[str, Any], results: Results) -> None:
        self._notice, self._names = run.get("notice", ""), _Names()
        paths = [folder / RESULTS, *([folder / PREDICTIONS] if run["command"] == "screen" else [])]
        with ExitStack() as stack:
            self._files: list[IO[bytes]] = [stack.enter_context(create(path)) for path in paths]
            for table in self._files[1:]:
                table.write(header(self._notice))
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
            with suppress(OSError):  # What a full disk left unwritten has been told, and is in the ledger.
                file.close()

    def _write(self, identity: Identity, lines: Sequence[Line]) -> None:
        for line in self._names.given(identity, lines):
            self._files[0].write(json.dumps(line).encode() + b"\n")
            if "findings" in line:
                self._files[1].write(rows(identity.patient, line, self._notice))


def named_lines(results: Results) -> Iterator[list[Line]]:
    """Each input's lines as ``results.jsonl`` has them."""
    names = _Names()
    return (names.given(identity, lines) for identity, lines in results)


class _Names:
    """No two screened volumes share a study and a view, or their boxes would be pooled."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, str]] = Counter()

    def given(self, identity: Identity, lines: Sequence[Line]) -> list[Line]:
        _, study, view = identity
        if "findings" in lines[0]:
            study, view = study or lines[0]["source"], view or "unknown"
            self._seen[study, view] += 1
            if (repeat := self._seen[study, view]) > 1:
                view = f"{view}-{repeat}"
        names = {key: value for key, value in (("study", study), ("view", view)) if value}
        return [{**line, **names} for line in lines]


_COLUMNS = ("PatientID", "StudyUID", "View", "X", "Width", "Y", "Height", "Z", "Depth", "Score")


def header(notice: str) -> bytes:
    return _encoded([[*_COLUMNS, *["Notice"] * bool(notice)]])


def rows(patient: str, line: Mapping[str, Any], notice: str) -> bytes:
    """One for each finding in a line of ``results.jsonl``."""
    names, end = list(map(as_text, (patient, line["study"], line["view"]))), [as_text(notice)] * bool(notice)

    boxes = ((finding, box_of(finding, line)) for finding in line["findings"])
    # The metric takes only the middle of Z and Depth.
    return _encoded(
        [*names, b.x0, b.width, b.y0, b.height, f["slice"], 1, f["score"], *end] for f, b in boxes
    )


def box_of(finding: Mapping[str, Any], line: Mapping[str, Any]) -> Box:
    """In the turned image, as BCS-DBT's boxes are."""
    return Box(*finding["box"]).turned(line["shape"]) if line["turned"] else Box(*finding["box"])


def _encoded(table: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(table)
    return text.getvalue().encode(errors="backslashreplace")
