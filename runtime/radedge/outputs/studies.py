"""The verdict of an input, a study or a breast, for the tables, the worklist and evaluation alike."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from typing import NamedTuple, Protocol

from radedge.core.classes import Classes, gravities
from radedge.core.results import Line, Summary
from radedge.readers.series import UNCONFIRMED, UNCOUNTED

GRAVE, NOTHING_FOUND = 2, -1  # Between them is the gravity of each other class.
PARTIAL = "partial"  # How an input is counted if it has a verdict, but not from all of its frames or slices.

_MISSING = ("failed", "declined", "pending")  # Nothing is lost with a file that is skipped.
_UNANSWERED = (*_MISSING, "skipped")


class Summariser(Protocol):
    def summarise(self, lines: Iterable[Line], classes: Sequence[str]) -> Summary: ...


class Outcome(NamedTuple):
    """What became of one input. Text that is not known is empty."""

    source: str
    status: str
    """``ok`` if it has a verdict, even one from only some of its frames. It may be ``pending``."""
    study: str = ""
    view: str = ""
    side: str = ""
    """``L`` or ``R``."""
    reason: str = ""
    """Why it has no verdict, or what its verdict lacks."""
    label: str = ""
    suspicion: float | None = None
    odds: float = -math.inf
    gravity: int = NOTHING_FOUND
    results: int = 0
    """How many of its frames or findings have a label."""
    partial: bool = False
    """Whether it has a verdict although a part of it may not have been judged."""
    unconfirmed: bool = False
    """Whether that is only because a series' headers do not tell its length."""

    @classmethod
    def of(
        cls, first: Line, summary: Summary | None, faults: Sequence[Line], classes: Sequence[str]
    ) -> Outcome:
        """``first`` is any line that is ``ok``, if there is one. ``faults`` has one of each other status."""
        source, study, view = first["source"], first.get("study", ""), first.get("view", "")
        side = (first.get("laterality") or view)[:1].upper()
        # A volume with no study goes by its path in predictions.csv.
        study, side = "" if study == source else study, side if side in ("L", "R") else ""
        worst = min(faults, key=lambda line: _UNANSWERED.index(line["status"]), default=None)
        if summary is None:
            assert worst
            return cls(source, worst["status"], study, view, side, worst["reason"])
        gaps = [worst["reason"]] if worst and worst["status"] in _MISSING else []
        doubts = (note.rpartition(". ")[2] for note in summary.notes if note.endswith(UNCOUNTED))
        gaps += [f"{source}: {doubt}" for doubt in doubts]
        if first.get("truncated"):
            gaps.append(f"{source}: it has more findings than there is room for.")
        results = sum(count for _, count in summary.labels)
        # A finding that no classifier has seen may be a cancer.
        known = _gravity_by_label(tuple(classes), classes.positive if isinstance(classes, Classes) else None)
        gravity = known.get(summary.label, GRAVE if results else NOTHING_FOUND)
        judged = summary.label, summary.suspicion, summary.odds, gravity, results
        unconfirmed = len(gaps) == 1 and gaps[0].endswith(UNCONFIRMED)
        return cls(source, "ok", study, view, side, " ".join(gaps), *judged, bool(gaps), unconfirmed)

    @property
    def verdict(self) -> str:
        return _verdict(self, whole=not self.partial)


@dataclass(frozen=True)
class Study:
    """A study, or one breast of it. An input that names no study is one by itself, with no name."""

    name: str
    side: str
    inputs: Sequence[Outcome]
    """Most suspicious first, and then those with no verdict."""
    places: Sequence[int]
    """Of each of ``inputs``, among the outcomes that were given."""
    strays: int = 0
    """How many more inputs have no verdict, and may be its own: their study or their side is not known."""
    listed: bool = True
    """False if the run has not yet found all of its inputs."""

    @property
    def label(self) -> str:
        """The gravest of its inputs', whatever is missing. ``verdict`` is the one to show."""
        return self._gravest.label

    @property
    def gravity(self) -> int:
        return self._gravest.gravity

    @property
    def suspicion(self) -> float | None:
        return self.inputs[0].suspicion

    @property
    def odds(self) -> float:
        return self.inputs[0].odds

    @property
    def whole(self) -> bool:
        return self.listed and not self.strays and not any(map(_is_lacking, self.inputs))

    @property
    def status(self) -> str:
        """``ok``, ``incomplete``, or for one with no verdict at all, an input's status."""
        status = self.inputs[0].status
        return "incomplete" if status == "ok" and not self.whole else status

    @property
    def verdict(self) -> str:
        return _verdict(self._gravest, whole=self.whole)

    @property
    def reason(self) -> str:
        """The first cause that keeps it from being whole."""
        if lacking := next(filter(_is_lacking, self.inputs), None):
            return lacking.reason
        if self.strays:
            return "A file that may be part of it has no result."
        return "" if self.listed else "The run has not yet found all of its inputs."

    @property
    def _gravest(self) -> Outcome:
        return max(self.inputs, key=lambda each: each.gravity)


def outcome_of(lines: Iterable[Line], pipeline: Summariser, classes: Sequence[str]) -> Outcome:
    """From one input's lines, which are read once and not kept."""
    faults: dict[str, Line] = {}

    def is_answered(line: Line) -> bool:
        if line["status"] != "ok":
            faults.setdefault(line["status"], line)
        return bool(line["status"] == "ok")

    answered = filter(is_answered, lines)
    first = next(answered, None)
    summary = pipeline.summarise(chain([first], answered), classes) if first else None
    return Outcome.of(first or next(iter(faults.values())), summary, list(faults.values()), classes)


def outcomes_of(lines: Iterable[Line], pipeline: Summariser, classes: Sequence[str]) -> Iterator[Outcome]:
    """From all the lines of a ``results.jsonl``."""
    return (outcome_of(own, pipeline, classes) for own in by_input(lines))


def by_input(lines: Iterable[Line]) -> Iterator[Iterator[Line]]:
    """A line with no frame is about a whole input, and so is its last."""
    ended = 0

    def key(line: Line) -> tuple[str, int]:
        nonlocal ended
        own, ended = ended, ended + ("frame" not in line)
        return line["source"], own

    return (own for _, own in groupby(lines, key))


def counted_as(tally: Iterable[tuple[str, str]]) -> tuple[str, str]:
    """From the statuses and causes of an input's lines, the one under which the input is counted."""
    causes = dict(tally)
    status = next((each for each in (*_UNANSWERED, PARTIAL) if each in causes), "ok")
    return PARTIAL if status != "ok" and "ok" in causes else status, causes[status]


def studies_of(outcomes: Iterable[Outcome], *, by_breast: bool = False, listed: bool = True) -> list[Study]:
    """Most suspicious first. With ``by_breast``, the inputs whose side is not known make a group too."""
    inputs = list(outcomes)
    strays = _strays(inputs)
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for place in sorted(range(len(inputs)), key=lambda place: _rank(inputs[place])):
        each = inputs[place]
        groups[(each.study, each.side * by_breast) if each.study else place].append(place)
    sideless = Counter(each.study for each in inputs if each.status in _MISSING and not each.side)
    studies = []
    for places in groups.values():
        own = [inputs[place] for place in places]
        name, side = own[0].study, own[0].side * by_breast
        others = strays[name] + (sideless[name] if name and side else 0)
        studies.append(Study(name, side, own, places, others, listed or not name))
    return studies


@lru_cache(8)
def _gravity_by_label(names: tuple[str, ...], positive: str | None) -> dict[str, int]:
    return dict(zip(names, gravities(Classes(names, positive)), strict=True))


def _verdict(gravest: Outcome, *, whole: bool) -> str:
    """Where a part is missing, only a grave verdict stands as it is."""
    if gravest.status != "ok":
        return gravest.status
    return gravest.label if whole or gravest.gravity == GRAVE else f"incomplete: {gravest.label}"


def _is_lacking(outcome: Outcome) -> bool:
    return outcome.partial or outcome.status in _MISSING


def _rank(outcome: Outcome) -> tuple[float, float]:
    if outcome.suspicion is None:
        return 1, _UNANSWERED.index(outcome.status)
    return -outcome.suspicion, -outcome.odds


def _strays(inputs: Sequence[Outcome]) -> Counter[str]:
    """By study, how many files beside it could not be read as far as their own study.

    Such a file may belong to any study in its folder. Where each series has a folder, it belongs to the one
    study that a folder further up holds.
    """
    unread = [each.source for each in inputs if each.status in ("failed", "pending") and not each.study]
    beside: defaultdict[str, set[str]] = defaultdict(set)
    below: defaultdict[str, set[str]] = defaultdict(set)
    for each in (each for each in inputs if each.study) if unread else ():
        folders = _folders(each.source)
        beside[folders[0]].add(each.study)
        for folder in folders:
            below[folder].add(each.study)
    strays: Counter[str] = Counter()
    for folders, count in Counter(map(_folders, unread)).items():
        nearest = next((below[folder] for folder in folders if folder in below), set())
        for study in beside.get(folders[0]) or (nearest if len(nearest) == 1 else ()):
            strays[study] += count
    return strays


def _folders(source: str) -> tuple[str, ...]:
    """Those that hold a file, nearest first."""
    parts = source.split("/")
    return tuple("/".join(parts[:end]) for end in reversed(range(len(parts))))
