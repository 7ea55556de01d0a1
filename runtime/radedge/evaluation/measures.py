"""A classifier's measures, from its logits and the truth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.core.classes import class_index, log_odds, positive_class
from radedge.core.geometry import Box
from radedge.errors import UsageError
from radedge.evaluation.intervals import Floats, Interval, Patients, wilson
from radedge.evaluation.levels import Cases, as_suspicion, roc_counts

FIGURES = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "precision", "auc")


class Answers(NamedTuple):
    """A classifier's, with an item or a row for each case. Classes go by their indices."""

    truth: NDArray[np.intp]
    predicted: NDArray[np.intp]
    """-1 for a case with no verdict, whose logits mean nothing."""
    logits: Floats
    patients: NDArray[Any]

    @classmethod
    def of(cls, rows: Sequence[tuple[int, int, Floats, str]]) -> Answers:
        truth, predicted, logits, patients = zip(*rows, strict=True)
        return cls(np.array(truth), np.array(predicted), np.array(logits), np.array(patients, object))


@dataclass(frozen=True)
class ClassMeasures:
    """One class against the rest. A figure that is not defined is None."""

    cases: int
    sensitivity: float | None
    specificity: float | None
    precision: float | None
    auc: float | None
    roc: tuple[tuple[float, float], ...]
    """1 - specificity and sensitivity at each distinct score, from (0, 0) to (1, 1). Empty without an AUC."""


@dataclass(frozen=True)
class Measures:
    """A figure that is not defined is None."""

    classes: tuple[str, ...]
    positive: str | None
    """The class that ``sensitivity``, ``specificity``, ``precision`` and ``auc`` set against the rest."""
    accuracy: float
    accuracy_interval: Interval
    """At 95%. An evaluation's is by patient. That of ``measure`` takes the cases to be independent."""
    balanced_accuracy: float | None
    """The mean sensitivity of the classes that have cases, if two or more do."""
    sensitivity: float | None
    specificity: float | None
    precision: float | None
    auc: float | None
    confusion: tuple[tuple[int, ...], ...]
    """A row for each true class, and a column for each predicted class."""
    unanswered: tuple[int, ...]
    """By true class, the cases with no prediction, which ``confusion`` leaves out."""
    per_class: tuple[ClassMeasures, ...]
    balanced_accuracy_interval: Interval | None = None

    @property
    def cases(self) -> int:
        return sum(each.cases for each in self.per_class)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIGURES} | {
            "confusion": list(map(list, self.confusion))
        }


def measure(
    truth: Sequence[int],
    logits: NDArray[Any],
    classes: Sequence[str],
    positive: str | None = None,
    *,
    unanswered: Sequence[int] = (),
    predicted: Sequence[int] | None = None,
) -> Measures:
    """``truth`` indexes ``classes``, and ``logits`` is cases×classes.

    ``positive`` defaults to the bundle's, or to the class named malignant or cancer. ``unanswered`` gives the
    true classes of further cases, which have no logits. Each counts as wrong in every figure.
    ``predicted`` defaults to the class with the largest logit.
    """
    true, scores, count = np.asarray(truth), np.asarray(logits, np.float64), len(classes)
    if not len(true) or count < 2 or scores.shape != (len(true), count):
        raise UsageError(
            f"There are {len(true)} cases, {count} classes and logits of shape {scores.shape}. "
            "Give one or more cases, two or more classes, and a row of logits for each case."
        )
    if true.ndim != 1 or not np.isin(np.append(true, unanswered), range(count)).all():
        raise UsageError(f"A true class is not from 0 to {count - 1}. Give indices into the classes.")
    if not np.isfinite(scores).all():
        raise UsageError("A logit is not finite, so the model overflowed. Check its weights and precision.")
    index = positive_index(classes, positive)

    confusion = np.zeros((count, count), np.int64)
    calls = scores.argmax(axis=1) if predicted is None else np.asarray(predicted, np.intp)
    np.add.at(confusion, (true.astype(np.intp), calls), 1)
    lost = np.asarray(unanswered, np.intp)
    per_class = tuple(_of_class(own, true, calls, scores, lost) for own in range(count))
    recalls = [each.sensitivity for each in per_class if each.sensitivity is not None]
    chosen = ClassMeasures(0, None, None, None, None, ()) if index is None else per_class[index]
    right, cases = int(confusion.trace()), len(true) + len(lost)
    return Measures(
        classes=tuple(classes),
        positive=None if index is None else classes[index],
        accuracy=right / cases,
        accuracy_interval=wilson(right / cases, cases),
        balanced_accuracy=sum(recalls) / len(recalls) if len(recalls) > 1 else None,
        sensitivity=chosen.sensitivity,
        specificity=chosen.specificity,
        precision=chosen.precision,
        auc=chosen.auc,
        confusion=tuple(map(tuple, confusion.tolist())),
        unanswered=tuple(np.bincount(lost, minlength=count).tolist()),
        per_class=per_class,
    )


def positive_index(classes: Sequence[str], positive: str | None) -> int | None:
    index = positive_class(classes) if positive is None else class_index(classes, positive)
    if index is None and positive is not None:
        raise UsageError(f"The positive class {positive!r} is unknown. Use one of {', '.join(classes)}.")
    return index


def against_the_rest(index: int, unit: str, answers: Answers, classes: Sequence[str]) -> Cases:
    """One class, with the model's own probability of it for suspicion."""
    odds = log_odds(answers.logits, index)
    suspicion = np.where(answers.predicted < 0, np.nan, as_suspicion(odds))
    truth, called = answers.truth == index, answers.predicted == index
    return Cases(unit, classes[index], truth, called, suspicion, odds, answers.patients)


def measure_answers(answers: Answers, classes: Sequence[str], positive: str | None) -> Measures:
    """As ``measure``, with intervals by patient."""
    truth, predicted, logits, names = answers
    given = predicted >= 0
    measures = measure(
        truth[given].tolist(),
        logits[given],
        classes,
        positive,
        unanswered=truth[~given].tolist(),
        predicted=predicted[given].tolist(),
    )
    patients, right = Patients(names), truth == predicted
    accuracy, balanced = patients.estimate(
        {
            "accuracy": patients.share(right, np.ones_like(right)),
            "balanced": patients.mean_share(right, [truth == index for index in np.unique(truth)]),
        }
    ).values()
    assert accuracy
    assert balanced
    return replace(
        measures,
        accuracy_interval=(accuracy.low, accuracy.high),
        balanced_accuracy_interval=None
        if measures.balanced_accuracy is None
        else (balanced.low, balanced.high),
    )


def _of_class(
    index: int, true: NDArray[Any], predicted: NDArray[Any], logits: Floats, lost: NDArray[np.intp]
) -> ClassMeasures:
    own = np.concatenate([true, lost]) == index
    # A case with no answer gets the worst one that it could have had.
    calls = np.concatenate([predicted == index, lost != index])
    odds = np.concatenate([log_odds(logits, index), np.where(lost == index, -np.inf, np.inf)])
    cases, others, right, called = (int(each.sum()) for each in (own, ~own, own & calls, calls))
    auc, roc = _roc(own, odds) if cases and others else (None, ())
    return ClassMeasures(
        cases=cases,
        sensitivity=right / cases if cases else None,
        specificity=(others - called + right) / others if others else None,
        precision=right / called if called else None,
        auc=auc,
        roc=roc,
    )


def _roc(own: NDArray[np.bool_], odds: Floats) -> tuple[float, tuple[tuple[float, float], ...]]:
    """Equal scores make one diagonal step, so a tied pair counts a half."""
    false, true = (np.append(0, counts) for counts in roc_counts(own, odds)[1:])
    area = (np.diff(false) * (true[1:] + true[:-1])).sum() / (2 * false[-1] * true[-1])
    return float(area), tuple(zip((false / false[-1]).tolist(), (true / true[-1]).tolist(), strict=True))


class Placed(NamedTuple):
    """A result's boxes, in stored pixels."""

    roi: Box
    region: Box
    analysed_area: Box


@dataclass(frozen=True)
class RoiMeasures:
    """Means over images. The areas are over those with a result, and None if there are none."""

    images: int
    mean_iou: float
    mean_intersection: float
    """The share of the true box that the ROI covers."""
    area_of_image: float | None
    """The ROI's area over that of the tissue region, or of the whole frame where none is known."""
    area_of_input: float | None
    """The ROI's area over that of the window which decided."""


def measure_roi(images: Sequence[tuple[Box, Placed | None]]) -> RoiMeasures:
    """An image with no result overlaps nothing."""
    answered = [(true, found) for true, found in images if found]
    of_image = [found.roi.area / found.region.area for _, found in answered]
    of_input = [found.roi.area / found.analysed_area.area for _, found in answered]
    return RoiMeasures(
        images=len(images),
        mean_iou=sum(true.iou(found.roi) for true, found in answered) / len(images),
        mean_intersection=sum(true.shared_area(found.roi) / true.area for true, found in answered)
        / len(images),
        area_of_image=fmean(of_image) if answered else None,
        area_of_input=fmean(of_input) if answered else None,
    )
