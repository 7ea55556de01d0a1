"""What a run folder tells and a table of predictions cannot: which volumes were screened."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from radedge.errors import UsageError
from radedge.evaluation.dbtex import Volume
from radedge.outputs.folder import FORMAT, PREDICTIONS, RESULTS, RUN


class Screened(NamedTuple):
    volume: Volume
    slices: int
    findings: int


@dataclass(frozen=True)
class Run:
    complete: bool
    screened: list[Screened]
    failed: int


def read_run(folder: Path) -> Run:
    remedy = "Give a run folder of `radedge screen`, or a CSV file of predictions."
    for name in (RUN, RESULTS, PREDICTIONS):
        if not (folder / name).is_file():
            raise UsageError(f"{folder}: it has no {name}. {remedy}")
    try:
        run = json.loads((folder / RUN).read_bytes())
        if run.get("format", FORMAT) > FORMAT:
            fault = f"it has format {run['format']}, and this radedge reads {FORMAT}. Upgrade radedge."
        else:
            fault = "" if run["command"] == "screen" else f"`radedge {run['command']}` made it. {remedy}"
    except (ValueError, KeyError, TypeError, AttributeError):
        fault = f"its {RUN} is damaged. {remedy}"
    if fault:
        raise UsageError(f"{folder}: {fault}")

    complete, screened, failed = run.get("complete") is True, [], 0
    with (folder / RESULTS).open("rb") as lines:
        for number, text in enumerate(lines, 1):
            try:
                line = json.loads(text)
                failed += line["status"] == "failed"
                if line["status"] == "ok":
                    volume = (line["study"] or "").strip(), (line["view"] or "").strip()
                    screened.append(Screened(volume, int(line["slices"]), len(line["findings"])))
            except (ValueError, KeyError, TypeError, AttributeError):
                if complete or text.endswith(b"\n"):  # Else the run was cut short within its last line.
                    raise UsageError(
                        f"{folder / RESULTS}, line {number}: it is damaged. Run `radedge screen` again."
                    ) from None
    if not screened:
        raise UsageError(f"{folder}: no volume was screened. See the reasons in {RESULTS}.")
    return Run(complete, screened, failed)
