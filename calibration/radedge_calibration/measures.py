"""The gate's measures and limits, and those of them that any classifier has."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from radedge.bundle.answers import Tensors
from radedge.core.classes import class_index, positive_class
from radedge.errors import UsageError
from radedge.pipelines.domain import NEAR_THE_LIMIT
from radedge_calibration.cases import Case
from radedge_calibration.headroom import HEADROOM


class Rule(NamedTuple):
    title: str
    sign: str = ""
    """``>=``, ``<=``, or nothing for a measure that is only reported."""
    limit: float = 0.0
    drift: str = ""
    """The smooth measure that shows which stage is to blame when this one fails."""


RULES = {
    "cases": Rule("Cases", ">=", 50),
    "findings": Rule("Findings", ">=", 50),
    "in_region": Rule("Findings in volumes cut to a region", ">=", 25),
    "malignant": Rule("Called malignant by FP32", ">=", 10),
    "unanswered": Rule("Inputs left with no answer", "<=", 0, "overflow"),
    "declined": Rule("Declined by FP32, and not compared"),
    "declines_changed": Rule("Declined by one precision only", "<=", 0, "distance"),
    "distance_shift": Rule("Distance shift, 95th percentile"),
    "headroom": Rule("FP16's range over largest activation", ">=", HEADROOM),
    "findings_kept": Rule("Findings kept", ">=", 0.98),
    "findings_changed": Rule("Lost, or off by a pixel or 0.005", "<=", 0),
    "cancers_missed": Rule("Cancer findings missed", "<=", 0),
    "findings_added": Rule("Findings added", "<=", 0.05),
    "score_shift": Rule("Score shift, 95th percentile"),
    "same_range": Rule("Same first and last slice"),
    "boxes_screened": Rule("Boxes within the screener's margin", ">=", 0.99),
    "fp32_slices": Rule("Slices that ran in FP32, share"),
    "same_class": Rule("Same class", ">=", 1, "decision"),
    "probability_shift": Rule("Probability shift, 95th percentile", "<=", 0.05, "decision"),
    "malignant_lost": Rule("Malignant verdicts lost", "<=", 0, "decision"),
    "same_window": Rule("Same deciding window", ">=", 0.95, "decision"),
    "roi_iou": Rule("ROI IoU, mean", ">=", 0.9, "roi"),
    "word_overlap": Rule("Top-10 word overlap, mean", ">=", 0.8, "words"),
    "other_word_overlap": Rule("The same, by the worst other ranking"),
    "word_map_correlation": Rule("Word map correlation, mean"),
    "same_prototype": Rule("Same top prototypes", ">=", 0.95),
    "prototype_iou": Rule("Their boxes' IoU, mean", ">=", 0.8),
    "second_looks": Rule("Second looks, share", "<=", 0.5, "decision"),  # Or margins could hide any fault.
    "labelled": Rule("Labelled inputs"),
    "accuracy_fp32": Rule("Accuracy in FP32"),
    "accuracy": Rule("Accuracy"),
    "sensitivity_fp32": Rule("Sensitivity in FP32"),
    "sensitivity": Rule("Sensitivity"),
}
COUNTS = ("cases", "findings", "in_region", "malignant")  # No fallback can mend these.
_SLACK = 0.1

Margins = Mapping[str, float]
Values = dict[str, float | None]  # None where there was nothing to measure.


class Comparison(NamedTuple):
    values: Values
    drift: dict[str, float]
    """Mean squared differences from FP32. The stages' separate drifts roughly add up to the whole."""
    milliseconds: tuple[float, float] | None = None
    """For a unit in FP32 and in the variant, if the outcomes were timed."""


@dataclass(frozen=True)
class Measure:
    name: str
    value: float | None
    sign: str
    limit: float | None

    @property
    def passed(self) -> bool:
        if self.limit is None:
            return True
        if self.value is None:
            return False
        return self.value >= self.limit if self.sign == ">=" else self.value <= self.limit


def failures_of(measures: Sequence[Measure]) -> list[str]:
    return [measure.name for measure in measures if not measure.passed]


def mode_of(precision: str, region: bool) -> str:
    return f"{precision} with the region" if region else precision


def judge(values: Mapping[str, float | None], limits: Mapping[str, float]) -> list[Measure]:
    return [
        Measure(name, values[name], rule.sign, limits.get(name, rule.limit) if rule.sign else None)
        for name, rule in RULES.items()
        if name in values
    ]


def with_slack(measure: Measure) -> Measure:
    """With part of its allowance held back, for inputs that other inputs must then bear out."""
    if measure.limit is None or measure.limit > 1:
        return measure
    best = float(measure.sign == ">=")
    return replace(measure, limit=best + (1 - _SLACK) * (measure.limit - best))


def check_limits(limits: Mapping[str, float], measured: Values) -> None:
    """``passed`` must mean at least the same on every bundle, so a limit can only be tightened."""
    gated = [
        name for name in RULES if name in (*measured, "headroom", "declines_changed") and RULES[name].sign
    ]
    for name, limit in limits.items():
        if name not in gated:
            raise UsageError(f"This bundle's gate has no limit {name!r}. Choose from {', '.join(gated)}.")
        rule = RULES[name]
        if limit < 0 or (limit > 1 and name not in (*COUNTS, "headroom")):
            raise UsageError(f"No variant can meet {name}={limit:g}. Give shares as fractions, such as 0.99.")
        if not (np.isfinite(limit) and Measure(name, limit, rule.sign, rule.limit).passed):
            raise UsageError(
                f"A limit can only be tightened. Give {name} a number {rule.sign} {rule.limit:g}."
            )


def malignant_classes(classes: Sequence[str]) -> list[int]:
    """With no positive class, every one but ``normal`` and ``benign`` is taken as seriously."""
    if (index := positive_class(classes)) is not None:
        return [index]
    serious = [index for index, name in enumerate(classes) if name.casefold() not in ("normal", "benign")]
    return serious or [class_index(classes, "benign") or 0]


def compare_decisions(
    expected: ArrayLike, found: ArrayLike, classes: Sequence[str], calls: ArrayLike | None = None
) -> Comparison:
    """Each has a row of probabilities for each case.

    ``calls`` has each case's pair of classes, as at a fitted operating point they need not be the likeliest.
    """
    old, new = (np.reshape(each, (-1, len(classes))) for each in (expected, found))
    before, after = (
        (old.argmax(axis=1), new.argmax(axis=1)) if calls is None else np.reshape(calls, (-1, 2)).T
    )
    changed, shift = before != after, np.abs(new - old).max(axis=1)
    serious = np.isin(before, malignant_classes(classes))
    values: Values = {
        "same_class": mean(~changed),
        "probability_shift": high(shift),
        "malignant_lost": int((changed & serious).sum()),
    }
    # Clear cases hardly move in probability, so their logarithms say more.
    return Comparison(values, {"decision": mean_square(np.log(new + 0.01) - np.log(old + 0.01))})


def compare_distances(expected: ArrayLike, found: ArrayLike, margin: float | None = None) -> Comparison:
    """From the reference. The limit may be crossed only where a second look, within ``margin``, undoes it.

    A variant with no such margin may take across it what FP32 puts near the limit.
    """
    old, new = np.asarray(expected, float), np.asarray(found, float)
    excused = np.abs(old - 1) <= NEAR_THE_LIMIT if margin is None else np.abs(new - 1) <= margin
    crossed = ((old > 1) != (new > 1)) & ~excused
    shift = np.nan_to_num(np.abs(new / old - 1), nan=1.0)
    values: Values = {"declines_changed": int((crossed | np.isnan(new)).sum()), "distance_shift": high(shift)}
    return Comparison(values, {"distance": mean_square(shift)})


def against_truth(
    cases: Sequence[Case],
    expected: Sequence[Any],
    found: Sequence[Any],
    call: Callable[[Any], int],
    positive: Sequence[int],
) -> Values:
    """Over the cases that have a label. ``call`` gives an outcome's class, or -1 for None."""
    places = [place for place, case in enumerate(cases) if case.truth is not None]
    true, values = np.array([cases[place].truth for place in places], int), Values(labelled=len(places))
    for suffix, outcomes in (("_fp32", expected), ("", found)):
        right = np.array([call(outcomes[place]) for place in places], int) == true
        values[f"accuracy{suffix}"] = mean(right)
        values[f"sensitivity{suffix}"] = mean(right[np.isin(true, positive)])
    return values if places else {}


def relative_error(found: Tensors, expected: Tensors) -> float:
    """Of one run of a graph: squared, and relative to each output's own spread."""
    return sum(
        float(np.square(found[name] - value).mean() / (value.var() + 1e-20))
        for name, value in expected.items()
    )


def mean(values: ArrayLike) -> float | None:
    return float(np.mean(np.asarray(values, float))) if np.size(values) else None


def high(values: ArrayLike) -> float | None:
    return float(np.percentile(np.asarray(values, float), 95)) if np.size(values) else None


def mean_square(values: ArrayLike) -> float:
    return mean(np.square(values)) or 0.0
