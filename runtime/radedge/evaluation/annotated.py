"""A DBT bundle's classifier on annotated boxes, as in section 2.6 of Berti et al. 2025."""

from __future__ import annotations

import logging
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from radedge.errors import InputError, UsageError
from radedge.evaluation.cases import about, about_missing, in_classes, in_split, measure_cases
from radedge.evaluation.dbtex import Floats
from radedge.evaluation.measures import positive_index
from radedge.evaluation.results import ClassifierEvaluation
from radedge.geometry import Box
from radedge.labels import Case, read_cases
from radedge.readers import read_volume

if TYPE_CHECKING:
    from radedge.dbt.model import DbtModel

log = logging.getLogger(__name__)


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
        unit="boxes",
        split=split,
        complete=screened_only or not missing,
        warnings=(*warnings, *about_missing(missing, "boxes", left_out=screened_only)),
        notice=model.provenance.notice,
    )


def _classify(model: DbtModel, case: Case) -> Floats:
    """The box is cut as `screen` cuts a finding's."""
    # Here, so that those who want only the measures do not load a pipeline.
    from radedge.dbt.crops import Cutter
    from radedge.dbt.merge import Merged
    from radedge.dbt.scan import needs_turning

    assert case.box is not None
    volume = read_volume(case.path)
    if len(volume) > 1:
        raise InputError(f"{case.path}: it has {len(volume)} slices. Give the box's slice as an image.")
    values = volume.decode(0)
    height, width = values.shape[:2]
    if 2 * case.box.shared_area(Box.whole(values.shape)) < case.box.area:
        raise InputError(f"{case.path}: the box lies outside its {width}×{height} pixels. Mend the row.")
    turned = needs_turning(values, volume.laterality)
    box = case.box.turned((height, width)) if turned else case.box
    lesion = Merged(box=box, slice=0, slice_range=(0, 1), score=1)
    [(_, crop)] = Cutter(volume, model.settings).crops([lesion], turned=turned)
    return model.classify_crop(crop).logits.astype(np.float64)
