"""A run's verdicts against labels, or a DBT bundle's classifier on annotated boxes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from radedge.core.classes import gravities
from radedge.core.geometry import Box
from radedge.core.results import Line
from radedge.errors import InputError, UsageError
from radedge.evaluation.cases import about, about_missing, in_classes, in_split
from radedge.evaluation.intervals import Floats
from radedge.evaluation.levels import Cases, measure_levels
from radedge.evaluation.measures import (
    Answers,
    Placed,
    against_the_rest,
    measure_answers,
    measure_roi,
    positive_index,
)
from radedge.evaluation.results import ClassifierEvaluation, Evaluation
from radedge.evaluation.run import DAMAGE, Run
from radedge.evaluation.truth import Truth, read_marks, read_truth
from radedge.outputs.folder import RESULTS
from radedge.outputs.studies import GRAVE
from radedge.readers import read_volume
from radedge.readers.labels import Case, read_cases

if TYPE_CHECKING:
    from radedge.pipelines.dbt.model import DbtModel

log = logging.getLogger(__name__)

_MARKED = (
    "These labels are a reader's marks. The reader saw the model's answers and chose which to mark, "
    "which flatters the figures."
)


def evaluate_run(
    run: str | PathLike[str],
    labels: str | PathLike[str],
    *,
    images: str | PathLike[str] | None = None,
    split: str | None = None,
    positive: str | None = None,
    screened_only: bool = False,
) -> Evaluation:
    """The verdicts of any run. Read the result's ``warnings`` with its figures.

    ``labels`` names files, as for ``read_cases``, or studies, breasts or views. A case with no verdict
    counts as wrong, unless ``screened_only`` leaves it out. Labelled ultrasound images give a
    ``ClassifierEvaluation``.
    """
    record, table = Run.open(Path(run)), Path(labels)
    if not any(each.outcome.status == "ok" for each in record.inputs):
        raise UsageError(
            f"{record.folder / RESULTS}: no input has a verdict. "
            f"Read it, then run `radedge {record.pipeline.command}` again."
        )
    truth = read_truth(record, table, None if images is None else Path(images), split)
    levels, warnings = truth.levels()
    missing, _, partial = truth.lacking()
    marks = read_marks(truth, table)
    shared: dict[str, Any] = {
        "complete": record.complete and (screened_only or not (missing or partial)),
        "warnings": (
            *truth.warnings,
            *truth.about_gaps(screened_only=screened_only),
            *warnings,
            *[_MARKED] * bool(marks),
        ),
        "notice": record.notice,
        "split": truth.split,
        "marks": marks,
        "truth": truth,
    }
    if not any(cases.answered.any() for cases in levels.values()):
        raise UsageError(f"{table}: no case has both a label and a verdict. {' '.join(shared['warnings'])}")
    if any("logits" in record.inputs[place].line for place in truth.inputs if place < len(record.inputs)):
        return _of_images(truth, levels, positive, screened_only, shared)
    if positive is not None:
        raise UsageError("--positive is for labelled images or boxes. Leave it out.")
    return Evaluation(levels=measure_levels(levels, screened_only=screened_only), **shared)


def evaluate_classifications(
    run: str | PathLike[str], labels: str | PathLike[str], **options: Any
) -> ClassifierEvaluation:
    """As ``evaluate_run``, for a run of `radedge classify` and labels that name its files."""
    Run.open(Path(run), "classify")
    if not isinstance(result := evaluate_run(run, labels, **options), ClassifierEvaluation):
        raise UsageError(f"{labels}: it labels studies, and not files. Use evaluate_run.")
    return result


def _of_images(
    truth: Truth, levels: dict[str, Cases], positive: str | None, screened_only: bool, shared: dict[str, Any]
) -> ClassifierEvaluation:
    classes, images = truth.run.classes, levels[truth.unit]
    if not images.answered.any():
        raise UsageError(f"{truth.run.folder}: no labelled image has a whole verdict. Read its {RESULTS}.")
    index, kept = positive_index(classes, positive), images.only(images.answered) if screened_only else images
    rows, boxed, nothing = [], [], np.zeros(len(classes))
    for (place,), answered, patient in zip(kept.inputs, kept.answered, kept.patients, strict=True):
        case, line = truth.rows[place], truth.run.inputs[place].line if answered else {}
        label = classes.index(truth.outcomes[place].label) if answered else -1
        rows.append((classes.index(case.label), label, line.get("logits", nothing), patient))
        if case.box:
            boxed.append((case.path, case.box, _placed(line, truth.run) if line else None))
    answers = Answers.of(rows)
    if index is not None and gravities(classes)[index] != GRAVE:  # A study has no verdict on that class.
        levels = {truth.unit: against_the_rest(index, truth.unit, answers, classes)}
    astray = [path for path, box, found in boxed if found and not box.shared_area(found.region)]
    shared["warnings"] += tuple(
        about(astray, "Images whose box is outside the tissue region", "Give boxes in stored pixels.")
    )
    return ClassifierEvaluation(
        measures=measure_answers(answers, classes, positive),
        roi=measure_roi([(box, found) for _, box, found in boxed]) if boxed else None,
        coverage=float(images.answered.mean()),
        declined=len(truth.lacking()[1]),
        unit=truth.unit,
        levels=measure_levels(levels, screened_only=screened_only),
        **shared,
    )


def _placed(line: Line, run: Run) -> Placed:
    try:
        boxes = line["roi"]["box"], line["region"], line["analysed_area"]
        placed = Placed(*(Box(*map(int, box)) for box in boxes))
        if min(side for box in placed[1:] for side in (box.width, box.height)) >= 1:
            return placed
    except DAMAGE:
        pass
    raise run.damaged(line["number"])


def evaluate_crops(
    model: DbtModel,
    labels: str | PathLike[str],
    *,
    images: str | PathLike[str] | None = None,
    split: str | None = None,
    positive: str | None = None,
    screened_only: bool = False,
    progress: Callable[[int], None] = lambda boxes: None,
) -> ClassifierEvaluation:
    """``labels`` is a table of slices with a row for each box. No detector runs.

    A box that cannot be classified counts as wrong, unless ``screened_only`` leaves it out.
    """
    table, classes = Path(labels), model.settings.classes
    index = positive_index(classes, positive)  # A slip shows before the work.
    rows = read_cases(table, None if images is None else Path(images))
    if not (cases := in_classes([case for case in rows if case.box], classes)):
        raise UsageError(f"{table}: it has no boxes. Give a table with the columns x, y, width and height.")
    cases, split, warnings = in_split(cases, cases, split, table)
    warnings += about([case.path for case in rows if not case.box], "Rows that have no box, and are left out")

    found, missing = [], []
    for case in cases:
        try:
            logits = _classify(model, case)
            label = int(logits.argmax())
        except InputError as error:
            log.warning("failed: %s: %s", case.where, error)
            logits, label = np.zeros(len(classes)), -1
            missing.append(case.path)
        if label >= 0 or not screened_only:
            found.append(
                (classes.index(case.label), label, logits, case.patient or case.study or str(case.path))
            )
        progress(1)
    if len(missing) == len(cases):
        raise UsageError(f"{table}: no box could be classified. Mend the faults that are listed.")
    answers, unit = Answers.of(found), "boxes"
    return ClassifierEvaluation(
        measures=measure_answers(answers, classes, positive),
        roi=None,
        coverage=1 - len(missing) / len(cases),
        declined=0,
        unit=unit,
        levels=measure_levels(
            {} if index is None else {unit: against_the_rest(index, unit, answers, classes)}
        ),
        split=split,
        complete=screened_only or not missing,
        warnings=(*warnings, *about_missing(missing, unit, left_out=screened_only)),
        notice=model.provenance.notice,
    )


def _classify(model: DbtModel, case: Case) -> Floats:
    """The box is cut as `screen` cuts a finding's."""
    # Here, so that those who want only the measures do not load a pipeline.
    from radedge.pipelines.dbt.lesions import CropCache, Detection
    from radedge.pipelines.dbt.tissue import read_slice

    assert case.box is not None
    volume = read_volume(case.path)
    if len(volume) > 1:
        raise InputError(f"{case.path}: it has {len(volume)} slices. Give the box's slice as an image.")
    item = read_slice(volume, 0, published := model.provenance.as_published)
    height, width = item.shape
    if 2 * case.box.shared_area(Box.whole(item.shape)) < case.box.area:
        raise InputError(f"{case.path}: the box lies outside its {width}×{height} pixels. Mend the row.")
    turned = item.survey.needs_turning(volume.laterality)
    box = case.box.turned((height, width)) if turned else case.box
    lesion = Detection(box=box, slice=0, slice_range=(0, 1), score=1)
    [(_, crop)] = CropCache(volume, model.settings, published).crops([lesion], turned=turned)
    return model.classify_crop(crop).logits.astype(np.float64)
