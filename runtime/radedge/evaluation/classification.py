"""A classifier against labels: a run of `radedge classify`, or a DBT bundle on annotated boxes."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from radedge.core.geometry import Box
from radedge.core.results import log_odds, suspicion
from radedge.errors import InputError, UsageError
from radedge.evaluation.cases import (
    about,
    about_missing,
    in_classes,
    in_split,
    match_sources,
    measure_cases,
    some,
)
from radedge.evaluation.dbtex import Floats
from radedge.evaluation.measures import Placed, measure_roi, positive_index
from radedge.evaluation.results import ClassifierEvaluation
from radedge.evaluation.run import CUT_SHORT, checked_logits, read_run
from radedge.outputs.folder import RESULTS
from radedge.readers import read_volume
from radedge.readers.labels import Case, read_cases

if TYPE_CHECKING:
    from radedge.pipelines.dbt.model import DbtModel

log = logging.getLogger(__name__)


class _Frame(NamedTuple):
    source: str
    classes: tuple[str, ...]
    logits: Floats
    placed: Placed
    decides: bool


def evaluate_classifications(
    run: str | PathLike[str],
    labels: str | PathLike[str],
    *,
    images: str | PathLike[str] | None = None,
    split: str | None = None,
    positive: str | None = None,
    screened_only: bool = False,
) -> ClassifierEvaluation:
    """``labels`` and ``images`` are as for ``read_cases``. Read the result's ``warnings`` with its figures.

    An image with no result counts as wrong, unless ``screened_only`` leaves it out.
    """
    folder, table, root = Path(run), Path(labels), None if images is None else Path(images)
    record = read_run(folder, "classify", _frame)
    if len(kinds := {frame.classes for frame in record.results}) != 1:
        cause = "its results have different classes" if kinds else "no image was classified"
        raise UsageError(f"{folder / RESULTS}: {cause}. Read it, then run `radedge classify` again.")
    classes, positive = kinds.pop(), positive or record.positive
    cases = _one_per_image(in_classes(read_cases(table, root), classes))

    frames = _deciding(record.results, classes, positive)
    frames |= {copy: frames[first] for copy, first in record.copies.items() if first in frames}
    declined = set(record.declined) - frames.keys()
    declined |= {copy for copy, first in record.copies.items() if first in declined}
    files, warnings = match_sources(
        list(dict.fromkeys([*frames, *record.failed, *declined])),
        record.working_folder,
        [case.path for case in cases],
        table if table.is_dir() else root or table.parent,
    )
    found = {files[source]: frame for source, frame in frames.items() if source in files}
    if not found:
        raise UsageError(
            f"{folder}: none of its results ({some(frames)}) is for a file in {table} "
            f"({some([case.path for case in cases])}). Classify those files, or give the labels of these."
        )
    met = set(files.values())
    cases, split, cautions = in_split(cases, [case for case in cases if case.path in met], split, table)
    missing = {case.path for case in cases} - found.keys()
    if len(missing) == len(cases):
        raise UsageError(f"{folder}: it has no result in split {split!r}. Classify it, or change --split.")
    refused = missing & {files[source] for source in declined if source in files}
    coverage, missing = 1 - len(missing) / len(cases), missing - refused
    if screened_only:
        cases = [case for case in cases if case.path in found]

    answers = [(case, found.get(case.path)) for case in cases]
    failed = set(record.failed)
    partial = [case.path for case, frame in answers if frame and frame.source in failed]
    boxed = [(case.box, frame.placed if frame else None) for case, frame in answers if case.box]
    astray = [
        c.path for c, frame in answers if c.box and frame and not c.box.shared_area(frame.placed.region)
    ]
    warnings += [
        *([] if record.complete else [CUT_SHORT]),
        *cautions,
        *about_missing(missing, "images", left_out=screened_only),
        *about(
            refused,
            "Images that were declined",
            "They are left out." if screened_only else "They count as wrong.",
        ),
        *about(partial, "Clips with frames that failed", "They count by their other frames."),
        *about(frames.keys() - files.keys(), "Results that have no label, and are left out"),
        *about(astray, "Images whose box is outside the tissue region", "Give boxes in stored pixels."),
    ]
    return ClassifierEvaluation(
        measures=measure_cases(
            [(c, frame.logits if frame else None) for c, frame in answers], classes, positive
        ),
        roi=measure_roi(boxed) if boxed else None,
        coverage=coverage,
        declined=len(refused),
        unit="images",
        split=split,
        complete=record.complete and (screened_only or not (missing or partial)),
        warnings=tuple(warnings),
        notice=record.notice,
    )


def _frame(line: Any) -> _Frame:
    classes, boxes = tuple(line["probabilities"]), (line["roi"]["box"], line["region"], line["analysed_area"])
    placed = Placed(*(Box(*map(int, box)) for box in boxes))
    if any(min(box.width, box.height) < 1 for box in placed[1:]):
        raise ValueError("an area is empty")
    return _Frame(
        os.fspath(line["source"]),
        classes,
        checked_logits(line["logits"]["fusion"], classes),
        placed,
        "decides" in line,
    )


def _deciding(frames: Sequence[_Frame], classes: Sequence[str], positive: str | None) -> dict[str, _Frame]:
    """By source: the frame that `classify` marked. A run from before 0.7 goes by its most suspicious."""
    index = None if positive is None else positive_index(classes, positive)

    def score(frame: _Frame) -> float:
        return (
            suspicion(frame.logits, classes) if index is None else log_odds(frame.logits[None], index).item()
        )

    best: dict[str, _Frame] = {}
    for frame in frames:
        best[frame.source] = max(best.get(frame.source, frame), frame, key=lambda f: (f.decides, score(f)))
    return best


def _one_per_image(cases: Sequence[Case]) -> list[Case]:
    """An image has one verdict and one ROI, so several rows become one, whose box encloses theirs."""
    kept: dict[str, Case] = {}
    for case in cases:
        first = kept.setdefault(real := os.path.realpath(case.path), case)
        if (first.label, first.split) != (case.label, case.split):
            raise UsageError(
                f"{case.where}: {case.path.name} has another label or split at {first.where}. "
                "Remove one of the two."
            )
        if case.box:
            kept[real] = replace(first, box=case.box.joined(first.box or case.box))
    return list(kept.values())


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
    positive_index(classes, positive)  # A slip shows before the work.
    rows = read_cases(table, None if images is None else Path(images))
    if not (cases := in_classes([case for case in rows if case.box], classes)):
        raise UsageError(f"{table}: it has no boxes. Give a table with the columns x, y, width and height.")
    cases, split, warnings = in_split(cases, cases, split, table)
    warnings += about([case.path for case in rows if not case.box], "Rows that have no box, and are left out")

    answers: list[tuple[Case, Floats | None]] = []
    for case in cases:
        try:
            answers.append((case, _classify(model, case)))
        except InputError as error:
            log.warning("failed: %s: %s", case.where, error)
            answers.append((case, None))
        progress(1)
    missing = [case.path for case, logits in answers if logits is None]
    if len(missing) == len(cases):
        raise UsageError(f"{table}: no box could be classified. Mend the faults that are listed.")
    if screened_only:
        answers = [(case, logits) for case, logits in answers if logits is not None]
    return ClassifierEvaluation(
        measures=measure_cases(answers, classes, positive),
        roi=None,
        coverage=1 - len(missing) / len(cases),
        declined=0,
        unit="boxes",
        split=split,
        complete=screened_only or not missing,
        warnings=(*warnings, *about_missing(missing, "boxes", left_out=screened_only)),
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
