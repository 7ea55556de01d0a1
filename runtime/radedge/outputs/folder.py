"""A run folder: which files are its own, and run.json. All of it is readable by its owner alone."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from radedge._version import __version__
from radedge.core.frames import PICTURE_MARK
from radedge.errors import UsageError
from radedge.outputs.writer import FOLDERS, OWN_FILE
from radedge.system.files import create

FORMAT = 1
RESULTS, RUN, LEDGER = "results.jsonl", "run.json", "ledger.sqlite"
INPUTS, STUDIES, FINDINGS = "inputs.csv", "studies.csv", "findings.csv"
PREDICTIONS, REPORT = "predictions.csv", "report.html"
FIGURES, FROC, ROC, CONFUSION = "evaluation.json", "froc.png", "roc.png", "confusion.png"
VERDICTS, RELIABILITY = "verdicts.png", "reliability.png"
EVALUATION = (FIGURES, FROC, ROC, CONFUSION, VERDICTS, RELIABILITY)  # From `radedge evaluate`.

_LEDGER_FILES = {LEDGER, f"{LEDGER}-wal", f"{LEDGER}-journal"}


class RunFolder:
    def __init__(self, path: Path, tables: Iterable[str] = ()) -> None:
        """``tables`` names those of the run's pipeline."""
        self.path = path
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path}: it is a file. Give a folder with -o.")
        run = self._described()
        if isinstance(version := run.get("format"), int) and version > FORMAT:
            raise UsageError(
                f"{path}: it has format {version}, and this radedge reads {FORMAT}. Upgrade radedge."
            )
        # These names are common ones, so such a file is a run's own only if run.json accounts for it.
        own = {*_tables_of(run), *[REPORT] * ("ledger" in run)}
        self._tables = [INPUTS, STUDIES, *tables]
        for name in sorted({REPORT, *self._tables} - own):
            if (path / name).exists():
                raise UsageError(f"{path / name}: radedge did not write it. Move it, or change -o.")
        self._wanted = {RESULTS, RUN, REPORT, *self._tables}
        self._names = self._wanted | own

    def check_continues(self, *, has_ledger: bool) -> None:
        """Refuses results that no ledger accounts for, such as an earlier release's."""
        if has_ledger and ("ledger" in self._described() or not (self.path / RUN).exists()):
            return
        if any((self.path / name).exists() for name in (RESULTS, RUN)):
            raise UsageError(
                f"{self.path}: its results cannot be resumed. Replace them with --force, or change -o."
            )

    def make(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A folder that holds other things, such as a home folder, keeps its permissions.
        if not any(self.path.iterdir()) and self.path.stat().st_uid == os.getuid():
            self.path.chmod(0o700)

    def clear(self) -> None:
        """All but the ledger, which holds the lock. run.json goes last, as it shows the rest to be ours."""
        files = [file for name in ("", *FOLDERS) for file in (self.path / name).glob("*")]
        for file in sorted(files, key=lambda file: file.name == RUN):
            if self.wrote(file) and file.name not in _LEDGER_FILES:
                file.unlink()

    def is_whole(self) -> bool:
        return all((self.path / name).exists() for name in self._wanted)

    def wrote(self, file: Path) -> bool:
        """Whether a file has the name and the place of one of this folder's outputs."""
        name = file.name.removeprefix(".").removesuffix(".partial")
        if name in self._names or name in _LEDGER_FILES or (name in EVALUATION and is_evaluation(file)):
            return file.parent.resolve() == self.path.resolve()
        own = (self.path.resolve() / folder for folder in FOLDERS)
        return bool(OWN_FILE.fullmatch(name)) and file.parent.resolve() in own

    def describe(self, run: Mapping[str, Any]) -> None:
        with create(self.path / RUN) as file:
            file.write(
                json.dumps(
                    {"format": FORMAT, "radedge": __version__, **run, "tables": self._tables}, indent=2
                ).encode()
                + b"\n"
            )

    def _described(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / RUN).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}


def _tables_of(run: Mapping[str, Any]) -> list[str]:
    """A run.json from before 0.7 lists none, and only `screen` wrote one."""
    listed = run.get("tables", [PREDICTIONS] * (run.get("command") == "screen"))
    return [name for name in listed if str(name).endswith(".csv")] if isinstance(listed, list) else []


def is_evaluation(file: Path) -> bool:
    """Whether `radedge evaluate` wrote it. Its files have common names, so only their content can tell."""
    mark = b'"command": "evaluate"' if FIGURES in file.name else b"Software\0" + PICTURE_MARK.encode()
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return mark in opened.read(512)
    return False
