"""From predictions and true boxes to the DBTex figures, and the paper's recall and precision."""

from __future__ import annotations

import math
from os import PathLike
from pathlib import Path

from radedge.errors import UsageError
from radedge.evaluation.cohort import read_cohort
from radedge.evaluation.found_boxes import measure_found
from radedge.evaluation.froc import froc
from radedge.evaluation.matching import count_overlapped
from radedge.evaluation.results import DetectionEvaluation


def evaluate_detections(
    predictions: str | PathLike[str],
    boxes: str | PathLike[str],
    labels: str | PathLike[str] | None = None,
    *,
    min_score: float = 0.05,
    screened_only: bool = False,
    positive: str | None = None,
) -> DetectionEvaluation:
    """``predictions`` is a DBTex table or a run folder. Read the result's ``warnings`` with its figures.

    ``min_score`` is for recall and precision alone. ``screened_only`` leaves out the volumes for which
    a run folder has no result. ``positive`` is for the classifier, as in ``measure``.
    """
    if not math.isfinite(min_score):
        raise UsageError(f"The least score is {min_score}. Give a finite number, such as 0.05.")
    labels_path = None if labels is None else Path(labels)
    cohort = read_cohort(Path(predictions), Path(boxes), labels_path, screened_only=screened_only)
    kept = {
        volume: rows[rows[:, -1] >= min_score]
        for volume, rows in cohort.predictions.items()
        if volume in cohort.boxes
    }
    found = sum(count_overlapped(rows, cohort.boxes[volume]) for volume, rows in kept.items())
    classifier, warnings = measure_found(cohort, Path(boxes), positive)
    return DetectionEvaluation(
        positive=froc(cohort.predictions, cohort.boxes, cohort.boxes.keys()),
        overall=froc(cohort.predictions, cohort.boxes, cohort.volumes) if labels_path else None,
        boxes=sum(map(len, cohort.boxes.values())),
        predictions=sum(map(len, cohort.predictions.values())),
        min_score=min_score,
        true_positives=found,
        false_positives=sum(map(len, kept.values())) - found,
        complete=cohort.complete,
        warnings=(*cohort.warnings, *warnings),
        classifier=classifier,
        notice=cohort.notice,
    )
