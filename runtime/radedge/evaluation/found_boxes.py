"""The classifier of a `screen` run, on the true boxes that the detectors found."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from radedge.classes import class_index
from radedge.errors import UsageError
from radedge.evaluation.cohort import Cohort
from radedge.evaluation.dbtex import Floats, Volume, read_box_classes
from radedge.evaluation.matching import nearest_hits
from radedge.evaluation.measures import Measures, measure
from radedge.evaluation.run import DAMAGE, checked_logits
from radedge.outputs.folder import RESULTS
from radedge.outputs.predictions import box_of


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
    return measure(truth, np.array(answers), classes, positive) if truth else None, warnings


def _as_prediction(finding: Any, line: Any) -> Floats:
    box = box_of(finding, line)
    return np.array([box.x0, box.y0, box.width, box.height, finding["slice"], 1, finding["score"]], float)
