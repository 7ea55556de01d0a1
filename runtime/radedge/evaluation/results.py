"""What an evaluation gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from radedge.bundle import Bundle
from radedge.core.decision import Decision
from radedge.evaluation.froc import Curve, Matches
from radedge.evaluation.intervals import RESAMPLES, SEED, Estimate
from radedge.evaluation.levels import Level
from radedge.evaluation.measures import Measures, RoiMeasures
from radedge.evaluation.truth import Truth

# The DBTex figures, each with its false positives a volume.
WITH_BOXES = {f"sensitivity_at_{rate}_fps_positive": rate for rate in (1, 2, 3, 4)}
ALL_VOLUMES = {"sensitivity_at_2_fps_all": 2}
MEAN = "mean_sensitivity_positive"

FOUND = "found boxes"
NO_RESULT = "no verdict"

_FITTED_HERE = "The bundle was fitted on these same cases, which flatters the figures. Evaluate it on others."

Estimates = Mapping[str, Estimate | None]


@dataclass(frozen=True)
class Fit:
    """Its figures are cross-validated: each patient is judged by a fit that was made without them."""

    bundle: Bundle = field(repr=False)
    decision: Decision
    level: Level | None
    """None if only a detection score was fitted."""
    findings: Estimates
    """For a least score: the sensitivity to true boxes, and the false positives a volume."""
    folds: int
    run_bundle: str
    """The hash of the bundle that made the run."""
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "decision": self.decision.to_dict(),
            "folds": self.folds,
            "cross_validated": self.level and self.level.to_dict(),
            "findings": _as_dict(self.findings) or None,
            "warnings": list(self.warnings),
        }


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    levels: Mapping[str, Level]
    """By unit, such as "images", "volumes", "breasts" and "studies"."""
    complete: bool
    """False if the run was cut short, or cases count that lack a result."""
    warnings: tuple[str, ...]
    notice: str
    """What the bundle says about its weights."""
    split: str = ""
    """Empty if the labels have none."""
    marks: tuple[Mapping[str, int], Estimate | None] | None = None
    """Of a reader's marks: how many there are of each, and the share of the decided ones that are right."""
    fit: Fit | None = None
    truth: Truth | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        decision = self.truth and self.truth.run.classes.decision
        if (
            self.truth
            and decision
            and decision.data == self.truth.digest
            and _FITTED_HERE not in self.warnings
        ):
            object.__setattr__(self, "warnings", (*self.warnings, _FITTED_HERE))

    def to_dict(self) -> dict[str, Any]:
        decision = self.truth and self.truth.run.classes.decision
        return {
            "notice": self.notice or None,
            "complete": self.complete,
            "warnings": list(self.warnings),
            "split": self.split or None,
            "bootstrap": {"resamples": RESAMPLES, "seed": SEED, "confidence": 0.95},
            "decision": decision and decision.to_dict(),
            "levels": {unit: level.to_dict() for unit, level in self.levels.items()},
            "marks": self.marks and {**self.marks[0], **_as_dict({"share_right": self.marks[1]})},
            "fit": self.fit and self.fit.to_dict(),
        }


@dataclass(frozen=True, kw_only=True)
class DetectionEvaluation(Evaluation):
    positive: Curve  # Over volumes with boxes.
    overall: Curve | None  # Over all volumes, which only labels can list.
    intervals: Estimates  # Of the FROC's ``figures``.
    listed: Estimates  # The sensitivity and the false positives a volume, with every prediction kept.
    matches: Matches = field(repr=False)
    boxes: int
    predictions: int
    min_score: float
    true_positives: int  # These two are by the paper's rule.
    false_positives: int
    classifier: Measures | None  # Over the true boxes that were found, if they have a Class.

    @property
    def figures(self) -> dict[str, float | None]:
        """None where a figure is not defined."""
        positive = {name: self.positive.at(rate) for name, rate in WITH_BOXES.items()}
        kept = self.true_positives + self.false_positives
        return {
            **{name: self.overall.at(rate) if self.overall else None for name, rate in ALL_VOLUMES.items()},
            **positive,
            MEAN: sum(positive.values()) / len(positive),
            "recall": self.true_positives / self.boxes,
            "precision": self.true_positives / kept if kept else None,
        }

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "figures": self.figures,
            "intervals": {name: each and [each.low, each.high] for name, each in self.intervals.items()},
            "listed": _as_dict(self.listed),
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


@dataclass(frozen=True, kw_only=True)
class ClassifierEvaluation(Evaluation):
    measures: Measures
    roi: RoiMeasures | None  # Only for ultrasound images with boxes.
    coverage: float  # The share of the labelled cases that got a verdict.
    declined: int
    unit: str  # What a case is: "images" or "boxes".

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "coverage": self.coverage,
            "declined": self.declined,
            "unit": self.unit,
            "roi": asdict(self.roi) if self.roi else None,
            "classifier": _in_full(self.measures),
        }


def classifier_of(result: Evaluation) -> tuple[Measures, str] | None:
    """The classifier's measures, and the cases that they cover, in words."""
    if isinstance(result, ClassifierEvaluation):
        split = f", split {result.split}" if result.split else ""
        return result.measures, f"{result.measures.cases:,} labelled {result.unit}{split}"
    if isinstance(result, DetectionEvaluation) and result.classifier:
        return result.classifier, f"{result.classifier.cases:,} found of {result.boxes:,} true boxes"
    return None


def _as_dict(estimates: Estimates) -> dict[str, Any]:
    return {name: each and each.to_dict() for name, each in estimates.items()}


def _in_full(measures: Measures) -> dict[str, Any]:
    balanced = measures.balanced_accuracy_interval
    return {
        "cases": measures.cases,
        "classes": list(measures.classes),
        "positive": measures.positive,
        **measures.to_dict(),
        "accuracy_interval": list(measures.accuracy_interval),
        "balanced_accuracy_interval": balanced and list(balanced),
        "unanswered": list(measures.unanswered),
        "per_class": dict(
            zip(measures.classes, (dict(vars(each)) for each in measures.per_class), strict=True)
        ),
    }
