"""From predictions and true boxes to the DBTex figures, and the paper's recall and precision."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from radedge.core.results import class_index
from radedge.errors import UsageError
from radedge.evaluation.cohort import Cohort, read_cohort
from radedge.evaluation.dbtex import Floats, Volume, count_overlapped, nearest_hits, read_box_classes
from radedge.evaluation.measures import Measures, measure
from radedge.evaluation.results import Curve, DetectionEvaluation
from radedge.evaluation.run import DAMAGE, checked_logits
from radedge.outputs.folder import RESULTS
from radedge.pipelines.dbt.tables import box_of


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


def froc(
    predictions: Mapping[Volume, Floats], boxes: Mapping[Volume, Floats], volumes: Collection[Volume]
) -> Curve:
    """Over ``volumes``, which must include all those with boxes."""
    hit_scores: list[float] = []
    false_scores: list[float] = []
    best_scores: list[float] = []  # One for each box that is hit: its other hits count for nothing.
    for volume in predictions.keys() & volumes:
        scores = predictions[volume][:, -1]
        if volume not in boxes:
            false_scores += scores.tolist()
            continue
        hits = nearest_hits(predictions[volume], boxes[volume])
        hit_scores += scores[hits >= 0].tolist()
        false_scores += scores[hits < 0].tolist()
        best_scores += [scores[hits == box].max() for box in set(hits.tolist()) - {-1}]
    thresholds = np.array([np.inf, *sorted(set(hit_scores), reverse=True), -np.inf])
    return Curve(
        thresholds=thresholds,
        false_positives=_count_kept(false_scores, thresholds) / len(volumes),
        sensitivity=_count_kept(best_scores, thresholds) / sum(map(len, boxes.values())),
        volumes=len(volumes),
    )


def _count_kept(scores: list[float], thresholds: Floats) -> Floats:
    return (len(scores) - np.searchsorted(np.sort(scores), thresholds)).astype(np.float64)


def measure_found(cohort: Cohort, table: Path, positive: str | None) -> tuple[Measures | None, list[str]]:
    """Each box gets the logits of the best-scoring finding that hits it. Also gives warnings."""
    names = read_box_classes(table) if cohort.run else {}
    if not cohort.run or not names:
        if positive is not None:
            raise UsageError(
                f"{table}: --positive needs a run folder, and a Class column here. Leave it out."
            )
        return None, []

    classes: tuple[str, ...] = ()
    rows: dict[Volume, list[Floats]] = defaultdict(list)
    logits: dict[Volume, list[Floats]] = defaultdict(list)
    try:
        for volume, _, _, line in cohort.run.results:
            for finding in line["findings"] if volume in cohort.boxes else ():
                classes = classes or tuple(finding["probabilities"])
                rows[volume].append(_as_prediction(finding, line))
                logits[volume].append(checked_logits(finding["logits"], classes))
    except DAMAGE:
        return None, [f"The classifier is not measured: a finding in {RESULTS} is damaged. Screen again."]

    truth, answers, unknown = [], [], 0
    for volume in rows:
        predictions, boxes = np.array(rows[volume]), cohort.boxes[volume]
        hits = nearest_hits(predictions, boxes)
        for box in np.unique(hits[hits >= 0]):
            meanings = {class_index(classes, name) for name in names.get((volume, tuple(boxes[box])), ())}
            if len(meanings) == 1 and (index := meanings.pop()) is not None:
                truth.append(index)
                answers.append(logits[volume][np.where(hits == box, predictions[:, -1], -np.inf).argmax()])
            else:
                unknown += 1
    warnings = []
    if unknown:
        warnings.append(
            f"Found boxes whose Class is not one of {', '.join(classes)}: {unknown:,}. "
            "The classifier's figures leave them out."
        )
    elif not truth:
        warnings.append("The classifier is not measured: no true box was found.")
    return measure(
        truth, np.array(answers), classes, positive or cohort.run.positive
    ) if truth else None, warnings


def _as_prediction(finding: Any, line: Any) -> Floats:
    box = box_of(finding, line)
    return np.array([box.x0, box.y0, box.width, box.height, finding["slice"], 1, finding["score"]], float)
