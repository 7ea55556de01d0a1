"""A run folder, read back: each input's verdict as the worklist gives it, and whether the run ended."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radedge.core.classes import Classes
from radedge.core.results import Line
from radedge.errors import UsageError
from radedge.evaluation.dbtex import Volume
from radedge.evaluation.intervals import Floats
from radedge.outputs.folder import FORMAT, INPUTS, PREDICTIONS, RESULTS, RUN
from radedge.outputs.studies import Outcome, by_input, outcome_of
from radedge.pipelines.base import Pipeline, pipeline_for
from radedge.readers.tables import has_columns, read_table

CUT_SHORT = "The run was cut short, or is still going."
DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # What JSON of the wrong shape raises.

_REMEDY = (
    "Give a run folder of `radedge classify` with --labels, "
    "or one of `radedge screen`, or a CSV file of predictions, with --boxes."
)
# What figures and comparisons need of a line and of a finding. The rest is most of their memory.
_KEPT = (
    *("number", "duplicate_of", "logits", "roi", "region", "analysed_area"),
    *("slices", "shape", "turned", "findings"),
)
_KEPT_OF_A_FINDING = ("box", "slice", "slice_range", "score", "label", "logits")


class Input(NamedTuple):
    outcome: Outcome
    line: Line
    """A part of its line, or of the one that decides a clip."""
    volume: Volume
    """As the DBTex tables name it."""
    failed: bool
    """Whether any part of it did."""


@dataclass(frozen=True)
class Run:
    folder: Path
    description: dict[str, Any]
    """From ``run.json``."""
    pipeline: Pipeline[Any]
    classes: Classes

    @classmethod
    def open(cls, folder: Path, command: str | None = None) -> Run:
        """Refuses a run of another ``command``."""
        if not (folder / RUN).is_file():
            cause = f"it has no {RUN}" if folder.exists() else "there is no such folder"
            raise UsageError(f"{folder}: {cause}. Give the -o folder of `radedge classify` or `screen`.")
        try:
            run = json.loads((folder / RUN).read_bytes())
            if run.get("format", FORMAT) > FORMAT:
                fault = f"it has format {run['format']}, and this radedge reads {FORMAT}. Upgrade radedge."
            elif command not in (None, run["command"]):
                fault = f"`radedge {run['command']}` made it. {_REMEDY}"
            elif not (folder / RESULTS).is_file():
                fault = f"it has no {RESULTS}. {_REMEDY}"
            else:
                return cls(folder, run, pipeline_for(run["command"]), Classes.of(run["settings"]))
        except DAMAGE:
            fault = f"its {RUN} is damaged. {_REMEDY}"
        raise UsageError(f"{folder}: {fault}")

    @property
    def complete(self) -> bool:
        return self.description.get("complete") is True

    @property
    def listed(self) -> bool:
        """Whether it had found all of its inputs."""
        return bool(self.description.get("listed", self.complete))

    @property
    def notice(self) -> str:
        return str(self.description.get("notice") or "")

    @property
    def working_folder(self) -> str:
        """Where its relative sources start. Early releases do not say."""
        return str(self.description.get("working_folder") or "")

    @cached_property
    def inputs(self) -> list[Input]:
        found = []
        for lines in self.lines():
            try:
                found.append(self._input(lines))
            except DAMAGE:
                raise self.damaged(lines[0]["number"]) from None
        return found

    @cached_property
    def originals(self) -> dict[int, int]:
        """For the place of each duplicate, that of the input which stood for it."""
        places = {each.outcome.source: place for place, each in enumerate(self.inputs)}
        copies = ((place, each.line.get("duplicate_of")) for place, each in enumerate(self.inputs))
        return {place: places[source] for place, source in copies if source in places}

    @cached_property
    def patients(self) -> dict[str, str]:
        """By source, the number that the run gave its patient. Releases before 0.7 gave none."""
        table, columns = self.folder / INPUTS, ("source", "patient")
        if not (table.is_file() and has_columns(table, columns)):
            return {}
        return {row["source"]: row["patient"] for row in read_table(table, columns)}

    def lines(self) -> Iterator[list[Line]]:
        """Each input's in turn, with their ``number`` in the file."""
        return map(list, by_input(self._lines()))

    def place_of(self, source: str) -> str | None:
        """The real path that a source had, if the run tells."""
        known = self.working_folder or os.path.isabs(source)  # noqa: PTH117
        return os.path.realpath(os.path.join(self.working_folder, source)) if known else None  # noqa: PTH118

    def _lines(self) -> Iterator[Line]:
        with (self.folder / RESULTS).open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    line = json.loads(text)
                    line["source"], line["number"] = os.fspath(line["source"]), number
                except DAMAGE:
                    if self.complete or text.endswith(b"\n"):
                        raise self.damaged(number) from None
                    return  # The run was cut short within its last line.
                yield line

    def _input(self, lines: list[Line]) -> Input:
        answered = [line for line in lines if line["status"] == "ok"]
        line, outcome = (answered or lines)[0], outcome_of(lines, self.pipeline, self.classes)
        if outcome.suspicion is not None and not 0 <= outcome.suspicion <= 1:
            raise ValueError("a logit is not finite")
        if len(answered) > 1:
            frame = self.pipeline.summarise(answered, self.classes).details.get("frame")
            line = next(each for each in answered if each.get("frame") == frame)
        kept = {key: line[key] for key in _KEPT if key in line}
        if "logits" in kept:
            kept["logits"] = checked_logits(kept["logits"]["fusion"], self.classes)
        if "findings" in kept:
            kept["findings"] = [{key: each[key] for key in _KEPT_OF_A_FINDING} for each in kept["findings"]]
        volume = (line.get("study") or "").strip(), (line.get("view") or "").strip()
        return Input(outcome, kept, volume, any(each["status"] == "failed" for each in lines))

    def damaged(self, number: int) -> UsageError:
        return UsageError(
            f"{self.folder / RESULTS}, line {number}: it is damaged. "
            f"Run `radedge {self.pipeline.command}` again."
        )


def read_screened(folder: Path) -> Run:
    run = Run.open(folder, "screen")
    if not (folder / PREDICTIONS).is_file():
        raise UsageError(f"{folder}: it has no {PREDICTIONS}. {_REMEDY}")
    if not any(each.outcome.status == "ok" for each in run.inputs):
        raise UsageError(f"{folder}: no volume was screened. See the reasons in {RESULTS}.")
    return run


def notice_beside(table: Path) -> str:
    """A run's own predictions keep its notice when they are named in place of the folder."""
    try:
        return Run.open(table.parent, "screen").notice if table.name == PREDICTIONS else ""
    except (UsageError, OSError):
        return ""


def checked_logits(values: Any, classes: tuple[str, ...]) -> Floats:
    logits = np.array(values, np.float64)
    if logits.shape != (len(classes),) or not np.isfinite(logits).all():
        raise ValueError("there is not one finite logit for each class")
    return logits
