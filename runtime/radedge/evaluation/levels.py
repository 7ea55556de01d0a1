"""Verdicts against the truth, at one level: images, volumes, breasts, studies or boxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_FLOOR, Context
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.evaluation.intervals import Estimate, Figure, Flags, Floats, Patients

_BINS, _IN_A_BIN = 10, 15  # Of a reliability plot: the most bins, and the fewest cases in one.


@dataclass(frozen=True)
class Cases:
    """Each array has an item for each labelled case."""

    unit: str
    """What the cases are, such as "studies"."""
    positive: str
    truth: Flags
    called: Flags
    """Whether it is called positive."""
    suspicion: Floats
    """NaN for a case with no verdict."""
    odds: Floats
    """Parts cases whose suspicion is equal."""
    patients: NDArray[Any]
    inputs: Sequence[Sequence[int]] = ()
    """The places of each case's inputs in its run."""
    whole: Flags | None = None
    """Whether every part of it was judged. The gravest verdict stands without that."""

    @property
    def answered(self) -> Flags:
        return ~np.isnan(self.suspicion)

    @property
    def right(self) -> Flags:
        return np.asarray(self.answered & (self.called == self.truth))

    @property
    def ranks(self) -> Floats:
        """Higher is more suspicious. A case with no verdict gets the worst rank that it could have had."""
        scores = np.where(self.answered, self.suspicion, np.where(self.truth, -1, 2))
        odds = np.where(self.answered, self.odds, 0)
        order = np.lexsort((odds, scores))
        steps = (scores[order][1:] != scores[order][:-1]) | (odds[order][1:] != odds[order][:-1])
        ranks = np.zeros(len(order))
        ranks[order[1:]] = steps.cumsum()
        return ranks

    def only(self, kept: Flags) -> Cases:
        arrays: dict[str, Any] = {
            name: value[kept] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        inputs = list(compress(self.inputs, kept))
        return replace(self, **arrays, inputs=inputs)


class Threshold(NamedTuple):
    """A point of the ROC: what would follow if cases with at least this suspicion were called positive."""

    suspicion: float
    sensitivity: float
    specificity: float

    def shown(self, digits: int) -> str:
        """Rounded down, so that the case which sets it still reaches it."""
        return f"{float(Context(digits, ROUND_FLOOR).create_decimal(self.suspicion)):g}"


class Bin(NamedTuple):
    suspicion: float
    """The mean of its cases'."""
    observed: Estimate
    """The share of them that are positive."""


@dataclass(frozen=True)
class Level:
    cases: Cases = field(repr=False)
    patients: int
    figures: Mapping[str, Estimate | None]
    """Sensitivity, specificity and the AUC count a case with no verdict as wrong. The others leave it out."""
    thresholds: tuple[Threshold, ...]
    """The ROC, from the highest threshold down, without the points inside a flat stretch."""
    reliability: tuple[Bin, ...]

    @property
    def counts(self) -> dict[str, int]:
        cases = self.cases
        calls = {
            "called_positive": cases.answered & cases.called,
            "called_negative": cases.answered & ~cases.called,
            "no_verdict": ~cases.answered,
        }
        return {
            f"{truth}_{call}": int((own & among).sum())
            for truth, own in (("positive", cases.truth), ("negative", ~cases.truth))
            for call, among in calls.items()
        }

    def thresholds_for(self, sensitivities: Sequence[float]) -> list[Threshold]:
        """The highest that reaches each, if any does. None is given twice."""
        found = (next((t for t in self.thresholds if t.sensitivity >= s), None) for s in sensitivities)
        return list(dict.fromkeys(each for each in found if each))

    def to_dict(self) -> dict[str, Any]:
        return {
            "unit": self.cases.unit,
            "positive": self.cases.positive,
            "cases": len(self.cases.truth),
            "patients": self.patients,
            "counts": self.counts,
            **{name: figure and figure.to_dict() for name, figure in self.figures.items()},
            "roc": {name: [each[n] for each in self.thresholds] for n, name in enumerate(Threshold._fields)},
            "reliability": [{"suspicion": mean, **observed.to_dict()} for mean, observed in self.reliability],
        }


def as_suspicion(odds: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -odds)))


def measure_levels(levels: Mapping[str, Cases], *, screened_only: bool = False) -> dict[str, Level]:
    """``screened_only`` leaves out the cases with no verdict."""
    kept = {unit: cases.only(cases.answered) if screened_only else cases for unit, cases in levels.items()}
    return {unit: measure_level(cases) for unit, cases in kept.items() if len(cases.truth)}


def measure_level(cases: Cases) -> Level:
    patients, truth, answered, right = Patients(cases.patients), cases.truth, cases.answered, cases.right
    figures: dict[str, Figure] = {
        "sensitivity": patients.share(right, truth),
        "specificity": patients.share(right, ~truth),
        "ppv": patients.share(right, answered & cases.called),
        "npv": patients.share(right, answered & ~cases.called),
        "auc": patients.auc(truth, cases.ranks),
        "brier": patients.mean((cases.suspicion - truth) ** 2, answered),
    }
    if not answered.all():
        figures["sensitivity_with_verdict"] = patients.share(right, answered & truth)
        figures["specificity_with_verdict"] = patients.share(right, answered & ~truth)
    bins = {f"bin {number}": among for number, among in enumerate(_bins(cases))}
    found = patients.estimate(figures | {name: patients.share(truth, own) for name, own in bins.items()})
    reliability = tuple(
        Bin(float(cases.suspicion[own].mean()), observed)
        for name, own in bins.items()
        if (observed := found.pop(name))
    )
    return Level(cases, patients.count, found, _thresholds(cases), reliability)


def roc_counts(positive: Flags, scores: Floats) -> tuple[NDArray[np.intp], NDArray[Any], NDArray[Any]]:
    """A case with each distinct score, highest first, and the negatives and positives that reach it."""
    _, cases, level = np.unique(-scores, return_index=True, return_inverse=True)
    false, true = (np.bincount(level[own], minlength=len(cases)).cumsum() for own in (~positive, positive))
    return cases, false, true


def _thresholds(cases: Cases) -> tuple[Threshold, ...]:
    if cases.truth.all() or not cases.truth.any():
        return ()
    examples, false, true = roc_counts(cases.truth, cases.ranks)
    up = np.diff(true, prepend=0)
    corner = np.append((up[:-1] > 0) | (up[1:] > 0), True)
    real = cases.answered[examples]
    corner[np.flatnonzero(real)[-1:]] = True
    points = cases.suspicion[examples], true / true[-1], 1 - false / false[-1]
    return tuple(map(Threshold, *(each[corner & real].tolist() for each in points)))


def _bins(cases: Cases) -> list[Flags]:
    """Of about equal size. Cases with equal suspicion share one."""
    if not len(scores := cases.suspicion[cases.answered]):
        return []
    count = min(max(len(scores) // _IN_A_BIN, 1), _BINS)
    places = np.searchsorted(np.quantile(scores, np.arange(1, count) / count), cases.suspicion)
    return [cases.answered & (places == place) for place in np.unique(places[cases.answered])]
