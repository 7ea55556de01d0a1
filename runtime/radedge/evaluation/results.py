"""What an evaluation gives, and the same as lines of text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np

from radedge.evaluation.dbtex import MIN_IOU, Floats
from radedge.evaluation.measures import Measures, RoiMeasures

RATES = (1, 2, 3, 4)  # False positives per volume, over volumes with boxes.
RATE_ALL = 2


@dataclass(frozen=True)
class Curve:
    """A point for each threshold, from keeping nothing (inf) to keeping everything (-inf)."""

    thresholds: Floats
    false_positives: Floats  # Per volume.
    sensitivity: Floats
    volumes: int

    def at(self, false_positives: float) -> float:
        """Linear between points, the top of a vertical step, and flat past the end."""
        top = max(0, int(np.searchsorted(self.false_positives, false_positives, side="right")) - 1)
        segment = slice(top, top + 2)
        return float(np.interp(false_positives, self.false_positives[segment], self.sensitivity[segment]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "volumes": self.volumes,
            "thresholds": [score if math.isfinite(score) else None for score in self.thresholds.tolist()],
            "false_positives": self.false_positives.tolist(),
            "sensitivity": self.sensitivity.tolist(),
        }


@dataclass(frozen=True)
class DetectionEvaluation:
    positive: Curve  # Over volumes with boxes.
    overall: Curve | None  # Over all volumes, which only labels can list.
    boxes: int
    predictions: int
    min_score: float
    true_positives: int  # These two are by the paper's rule.
    false_positives: int
    complete: bool  # False if the run was cut short, or volumes count that it did not screen.
    warnings: tuple[str, ...]
    classifier: Measures | None  # Over the true boxes that were found, if they have a Class.
    notice: str  # What the bundle says about its weights.

    @property
    def figures(self) -> dict[str, float | None]:
        """None where a figure is not defined."""
        positive = {f"sensitivity_at_{rate}_fps_positive": self.positive.at(rate) for rate in RATES}
        kept = self.true_positives + self.false_positives
        return {
            f"sensitivity_at_{RATE_ALL}_fps_all": self.overall.at(RATE_ALL) if self.overall else None,
            **positive,
            "mean_sensitivity_positive": sum(positive.values()) / len(RATES),
            "recall": self.true_positives / self.boxes,
            "precision": self.true_positives / kept if kept else None,
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "notice": self.notice or None,
            "figures": self.figures,
            "complete": self.complete,
            "warnings": list(self.warnings),
            "boxes": self.boxes,
            "predictions": self.predictions,
            "min_score": self.min_score,
            "true_positives": self.true_positives,
            "false_positives": self.false_positives,
            "classifier": _in_full(self.classifier) if self.classifier else None,
            "curves": {
                "positive": self.positive.to_dict(),
                "all": self.overall.to_dict() if self.overall else None,
            },
        }


@dataclass(frozen=True)
class ClassifierEvaluation:
    measures: Measures
    roi: RoiMeasures | None  # Only for ultrasound images with boxes.
    coverage: float  # The share of the labelled cases that got a verdict.
    declined: int
    unit: str  # What a case is: "images" or "boxes".
    split: str  # Empty if the labels have none.
    complete: bool  # False if the run was cut short, or cases count that lack a result.
    warnings: tuple[str, ...]
    notice: str  # What the bundle says about its weights.

    def to_dict(self) -> dict[str, Any]:
        return {
            "notice": self.notice or None,
            "complete": self.complete,
            "warnings": list(self.warnings),
            "coverage": self.coverage,
            "declined": self.declined,
            "unit": self.unit,
            "split": self.split or None,
            "roi": asdict(self.roi) if self.roi else None,
            "classifier": _in_full(self.measures),
        }


Evaluation = DetectionEvaluation | ClassifierEvaluation


def _in_full(measures: Measures) -> dict[str, Any]:
    return {
        "cases": measures.cases,
        "classes": list(measures.classes),
        "positive": measures.positive,
        **measures.to_dict(),
        "accuracy_interval": list(measures.accuracy_interval),
        "unanswered": list(measures.unanswered),
        "per_class": dict(zip(measures.classes, map(asdict, measures.per_class), strict=True)),
    }


NO_RESULT = "no result"

_OF_A_CLASS = ("sensitivity", "specificity", "precision", "AUC")


def summary(result: Evaluation) -> Iterator[str]:
    if not result.complete:
        unit = "volumes" if isinstance(result, DetectionEvaluation) else result.unit
        yield f"INCOMPLETE: the run was cut short, or lacks some of these {unit}."
    yield from result.notice.splitlines()
    if isinstance(result, DetectionEvaluation):
        yield from _detections(result)
    if classifier := classifier_of(result):
        lines = _classifier(*classifier)
        yield from islice(lines, 2)  # The title and the accuracy.
        if not isinstance(result, DetectionEvaluation):
            yield _line(
                "coverage", result.coverage, f"the share with a verdict; {result.declined:,} declined"
            )
        yield from lines
    if not isinstance(result, DetectionEvaluation) and result.roi:
        yield from _roi(result.roi)


def classifier_of(result: Evaluation) -> tuple[Measures, str] | None:
    """The classifier's measures, and the cases that they cover, in words."""
    if not isinstance(result, DetectionEvaluation):
        split = f", split {result.split}" if result.split else ""
        return result.measures, f"{result.measures.cases:,} labelled {result.unit}{split}"
    if result.classifier:
        return result.classifier, f"{result.classifier.cases:,} found of {result.boxes:,} true boxes"
    return None


def _detections(result: DetectionEvaluation) -> Iterator[str]:
    def at(rate: int) -> str:
        return f"sensitivity at {rate} FP per volume"

    figures, found, overall = result.figures, result.true_positives, result.overall
    yield f"DBTex FROC, volumes with boxes ({result.positive.volumes:,})"
    yield from (_line(at(rate), result.positive.at(rate)) for rate in RATES)
    yield _line("mean sensitivity", figures["mean_sensitivity_positive"])
    yield f"DBTex FROC, all volumes{f' ({overall.volumes:,})' if overall else ''}"
    yield (
        _line(at(RATE_ALL), overall.at(RATE_ALL)) if overall else _line(at(RATE_ALL), None, "needs --labels")
    )
    yield f"IoU above {MIN_IOU} and score at least {result.min_score:g}, volumes with boxes"
    yield _line("recall", figures["recall"], f"{found:,} of {result.boxes:,} boxes")
    kept = found + result.false_positives
    yield _line("precision", figures["precision"], f"{found:,} of {kept:,} predictions")


def _classifier(measures: Measures, scope: str) -> Iterator[str]:
    low, high = measures.accuracy_interval
    yield f"Classifier, {scope}"
    yield _line("accuracy", measures.accuracy, f"95% interval {low:.3f} to {high:.3f}")
    absent = [name for name, each in zip(measures.classes, measures.per_class, strict=True) if not each.cases]
    yield _line(
        "balanced accuracy", measures.balanced_accuracy, f"no cases of {', '.join(absent)}" * bool(absent)
    )
    remark = f"{measures.positive} against the rest" if measures.positive else "needs --positive"
    yield from (_line(name, getattr(measures, name.lower()), remark) for name in _OF_A_CLASS)

    yield "Each class against the rest"
    rows = [
        [f"{each.cases:,}", *(_figure(getattr(each, name.lower())) for name in _OF_A_CLASS)]
        for each in measures.per_class
    ]
    yield from _table(measures.classes, ["cases", *_OF_A_CLASS], rows)

    yield "Confusion matrix: true classes down, predicted across"
    columns = [*measures.classes, *[NO_RESULT] * any(measures.unanswered)]
    counts = zip(measures.confusion, measures.unanswered, strict=True)
    rows = [[f"{count:,}" for count in (*row, lost)[: len(columns)]] for row, lost in counts]
    yield from _table(measures.classes, columns, rows)


def _roi(roi: RoiMeasures) -> Iterator[str]:
    yield f"ROI, images with boxes ({roi.images:,})"
    yield _line("mIoU", roi.mean_iou)
    yield _line("mean intersection", roi.mean_intersection, "the share of the true box that is covered")
    yield _line("ROI area / image area", roi.area_of_image, "the scan area")
    yield _line("ROI area / input area", roi.area_of_input, "the window that decided")


def _table(names: Sequence[str], columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first = max(map(len, names))
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    for name, cells in zip(["", *names], [columns, *rows], strict=True):
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)])


def _line(name: str, value: float | None, remark: str = "") -> str:
    return f"  {name:<32}{_figure(value):<7}{remark}".rstrip()


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
