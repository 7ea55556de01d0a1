"""What an evaluation gives."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from radedge.evaluation.dbtex import Floats
from radedge.evaluation.measures import Measures
from radedge.evaluation.roi import RoiMeasures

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
