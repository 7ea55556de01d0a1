"""From predictions and true boxes to the DBTex figures, the paper's recall, and the volumes' verdicts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from radedge.core.classes import class_index
from radedge.errors import UsageError
from radedge.evaluation.cohort import Cohort, read_cohort
from radedge.evaluation.dbtex import Volume, count_overlapped, nearest_hits, read_box_classes
from radedge.evaluation.froc import Matches
from radedge.evaluation.levels import measure_levels
from radedge.evaluation.measures import Answers, against_the_rest, measure_answers, positive_index
from radedge.evaluation.results import ALL_VOLUMES, FOUND, MEAN, WITH_BOXES, DetectionEvaluation
from radedge.evaluation.run import Run, checked_logits
from radedge.evaluation.truth import Truth, is_positive, label_studies, read_study_rows
from radedge.pipelines.dbt.tables import box_of
from radedge.readers.labels import Case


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

    boxed = read_study_rows(Path(boxes), dbtex=True)
    listed = read_study_rows(labels_path, dbtex=True) if labels_path else []
    truth = _truth(cohort.run, boxed, listed) if cohort.run else None
    patients = _patients(cohort, [*boxed, *listed], truth)
    matches = Matches.of(cohort.predictions, cohort.boxes, patients)
    in_boxed = Matches.of(cohort.predictions, cohort.boxes, {each: patients[each] for each in cohort.boxes})
    rates = {name: (rate,) for name, rate in WITH_BOXES.items()} | {MEAN: tuple(WITH_BOXES.values())}
    intervals = in_boxed.at_rates(rates)
    if labels_path:
        intervals |= matches.at_rates({name: (rate,) for name, rate in ALL_VOLUMES.items()})

    levels, cautions = truth.levels() if truth else ({}, [])
    answers, warnings = _found_boxes(cohort, Path(boxes), patients, positive)
    classifier = None
    if answers and cohort.run:
        classifier = measure_answers(answers, classes := cohort.run.classes, positive)
        if (index := positive_index(classes, positive)) is not None:
            levels[FOUND] = against_the_rest(index, FOUND, answers, classes)
    return DetectionEvaluation(
        positive=in_boxed.curve(),
        overall=matches.curve() if labels_path else None,
        intervals=intervals,
        listed=matches.at_score(),
        matches=matches,
        boxes=sum(map(len, cohort.boxes.values())),
        predictions=sum(map(len, cohort.predictions.values())),
        min_score=min_score,
        true_positives=found,
        false_positives=sum(map(len, kept.values())) - found,
        classifier=classifier,
        levels=measure_levels(levels, screened_only=screened_only),
        complete=cohort.complete,
        warnings=(*cohort.warnings, *(truth.warnings if truth else ()), *cautions, *warnings),
        notice=cohort.notice,
        truth=truth,
    )


def _truth(run: Run, boxed: Sequence[Case], listed: Sequence[Case]) -> Truth:
    """A volume has cancer if either table says so. One that is listed with no box has none."""
    truth, rows = Truth.of(run), [*boxed, *listed]
    meanings = {label: is_positive(label, run.classes) for label in {row.label for row in rows} | {"normal"}}
    if any(meanings[row.label] is not None for row in rows):
        lesions = {(row.study, row.view) for row in boxed}
        rows = [r if r.label or (r.study, r.view) in lesions else replace(r, label="normal") for r in rows]
    label_studies(truth, rows, meanings)
    return truth


def _patients(cohort: Cohort, rows: Sequence[Case], truth: Truth | None) -> dict[Volume, str]:
    names = {(row.study, row.view): truth.patient_of([n]) for n, row in truth.rows.items()} if truth else {}
    names |= {(row.study, row.view): f"patient {row.patient}" for row in rows if row.patient}
    return {volume: names.get(volume, f"study {volume[0]}") for volume in cohort.volumes}


def _found_boxes(
    cohort: Cohort, table: Path, patients: Mapping[Volume, str], positive: str | None
) -> tuple[Answers | None, list[str]]:
    """Each box gets the label of the best-scoring finding that hits it. Also gives warnings."""
    names = read_box_classes(table) if cohort.run else {}
    if not cohort.run or not names:
        if positive is not None:
            raise UsageError(
                f"{table}: --positive needs a run folder, and a Class column here. Leave it out."
            )
        return None, []
    if not (classes := cohort.run.classes):
        return None, ["The bundle has no classifier, so every finding counts as a call of cancer."]

    findings: dict[Volume, list[tuple[Any, Any]]] = defaultdict(list)
    for _, line, volume, _ in cohort.run.inputs:
        if volume in cohort.boxes:
            findings[volume] += [(finding, line) for finding in line.get("findings", ())]
    rows, unknown = [], 0
    for volume, own in findings.items():
        predictions, boxes = (
            np.reshape([_as_prediction(*each) for each in own], (-1, 7)),
            cohort.boxes[volume],
        )
        hits = nearest_hits(predictions, boxes)
        for box in np.unique(hits[hits >= 0]):
            meanings = {class_index(classes, name) for name in names.get((volume, tuple(boxes[box])), ())}
            if len(meanings) == 1 and (index := meanings.pop()) is not None:
                best, _ = own[np.where(hits == box, predictions[:, -1], -np.inf).argmax()]
                logits = checked_logits(best["logits"], classes)
                rows.append((index, classes.index(best["label"]), logits, patients[volume]))
            else:
                unknown += 1
    warnings = []
    if unknown:
        warnings.append(
            f"Found boxes whose Class is not one of {', '.join(classes)}: {unknown:,}. "
            "The classifier's figures leave them out."
        )
    elif not rows:
        warnings.append("The classifier is not measured: no true box was found.")
    return Answers.of(rows) if rows else None, warnings


def _as_prediction(finding: Any, line: Any) -> list[float]:
    box = box_of(finding, line)
    return [box.x0, box.y0, box.width, box.height, finding["slice"], 1, finding["score"]]
