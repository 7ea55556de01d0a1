"""A run folder, read back: what was answered, what failed, and whether the run ended."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from radedge.errors import UsageError
from radedge.evaluation.dbtex import Floats, Volume
from radedge.outputs.folder import FORMAT, PREDICTIONS, RESULTS, RUN

CUT_SHORT = "The run was cut short, or is still going."
DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # What JSON of the wrong shape raises.

_REMEDY = (
    "Give a run folder of `radedge classify` with --labels, "
    "or one of `radedge screen`, or a CSV file of predictions, with --boxes."
)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Run(Generic[Result]):
    complete: bool
    results: list[Result]
    failed: list[str]  # The source of each line that failed.
    declined: list[str]  # Likewise, of each that was declined.
    notice: str
    working_folder: Path | None
    copies: dict[str, str]  # Each duplicate's source, and that of the input which stood for it.
    positive: str | None  # The bundle's positive class.


class Screened(NamedTuple):
    volume: Volume
    slices: int
    findings: int
    line: dict[str, Any]


def read_run(folder: Path, command: str, parse: Callable[[Any], Result]) -> Run[Result]:
    """``parse`` takes each line whose status is ok, and may raise any of ``DAMAGE``."""
    run = _description(folder, command)
    if not (folder / RESULTS).is_file():
        raise UsageError(f"{folder}: it has no {RESULTS}. {_REMEDY}")
    complete, notice, results, failed = run.get("complete") is True, run.get("notice"), [], []
    copies, declined = {}, []
    with (folder / RESULTS).open("rb") as lines:
        for number, text in enumerate(lines, 1):
            try:
                line = json.loads(text)
                if line["status"] == "ok":
                    results.append(parse(line))
                    notice = notice or line.get("notice")
                elif "duplicate_of" in line:
                    copies[str(line["source"])] = str(line["duplicate_of"])
                elif line["status"] == "failed":
                    failed.append(str(line.get("source")))
                elif line["status"] == "declined":
                    declined.append(str(line.get("source")))
            except DAMAGE:
                if complete or text.endswith(b"\n"):  # Else the run was cut short within its last line.
                    raise UsageError(
                        f"{folder / RESULTS}, line {number}: it is damaged. Run `radedge {command}` again."
                    ) from None
    start = run.get("working_folder")
    positive = settings.get("positive") if isinstance(settings := run.get("settings"), dict) else None
    return Run(
        complete,
        results,
        failed,
        declined,
        str(notice or ""),
        Path(str(start)) if start else None,
        copies,
        positive,
    )


def read_screened(folder: Path) -> Run[Screened]:
    run = read_run(folder, "screen", _screened)
    if not (folder / PREDICTIONS).is_file():
        raise UsageError(f"{folder}: it has no {PREDICTIONS}. {_REMEDY}")
    if not run.results:
        raise UsageError(f"{folder}: no volume was screened. See the reasons in {RESULTS}.")
    return run


def notice_beside(table: Path) -> str:
    """A run's own predictions keep its notice when they are named in place of the folder."""
    try:
        run = _description(table.parent, "screen") if table.name == PREDICTIONS else {}
    except (UsageError, OSError):
        return ""
    return str(run.get("notice") or "")


def checked_logits(values: Any, classes: tuple[str, ...]) -> Floats:
    logits = np.array(values, np.float64)
    if len(classes) < 2 or logits.shape != (len(classes),) or not np.isfinite(logits).all():
        raise ValueError("there is not one finite logit for each class")
    return logits


def _screened(line: Any) -> Screened:
    volume = (line["study"] or "").strip(), (line["view"] or "").strip()
    for finding in line["findings"]:
        finding.pop("prototypes", None)  # Most of a line's memory, and no figure needs them.
    return Screened(volume, int(line["slices"]), len(line["findings"]), line)


def _description(folder: Path, command: str) -> dict[str, Any]:
    if not (folder / RUN).is_file():
        raise UsageError(f"{folder}: it has no {RUN}. {_REMEDY}")
    try:
        run: dict[str, Any] = json.loads((folder / RUN).read_bytes())
        if run.get("format", FORMAT) > FORMAT:
            fault = f"it has format {run['format']}, and this radedge reads {FORMAT}. Upgrade radedge."
        else:
            fault = "" if run["command"] == command else f"`radedge {run['command']}` made it. {_REMEDY}"
    except DAMAGE:
        fault = f"its {RUN} is damaged. {_REMEDY}"
    if fault:
        raise UsageError(f"{folder}: {fault}")
    return run
