"""The volumes that count, and everything about the inputs that could make a figure mislead."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from radedge.errors import UsageError
from radedge.evaluation.cases import about, some
from radedge.evaluation.dbtex import Volume, read_boxes, read_labels, read_predictions
from radedge.evaluation.intervals import Floats
from radedge.evaluation.run import CUT_SHORT, Run, notice_beside, read_screened
from radedge.outputs.folder import PREDICTIONS


@dataclass(frozen=True)
class Cohort:
    """Boxes and predictions are those of ``volumes`` alone."""

    volumes: set[Volume]
    boxes: dict[Volume, Floats]
    predictions: dict[Volume, Floats]
    complete: bool
    warnings: tuple[str, ...]
    run: Run | None
    notice: str


def read_cohort(source: Path, boxes_path: Path, labels_path: Path | None, *, screened_only: bool) -> Cohort:
    run = read_screened(source) if source.is_dir() else None
    if screened_only and not run:
        raise UsageError(f"{source}: a table cannot tell which volumes were screened. Give the run folder.")
    volumes, boxes, warnings = _read_truth(boxes_path, labels_path)
    predictions = read_predictions(source / PREDICTIONS if run else source)
    screened = {each.volume for each in run.inputs if each.outcome.status == "ok"} if run else set()
    met = predictions.keys() | screened

    twins = _case_twins(volumes | met)
    if met and not met & volumes:
        remedy = "Check the split, and run `radedge screen` with --paths FILE-PATHS.csv, which gives the IDs."
        raise UsageError(
            f"{source}: none of its volumes ({some(met)}) is in {labels_path or boxes_path} "
            f"({some(volumes)}). {'Their letter case differs: make it the same.' if twins else remedy}"
        )
    warnings += about(twins, "IDs that differ only in letter case, and so are different volumes")
    if labels_path:
        warnings += about(met - volumes, "Volumes that are not in the labels, and are left out")

    complete = True
    if run:
        warnings += _run_warnings(run, volumes, boxes, predictions)
        missing = volumes - screened
        complete = run.complete and (screened_only or not missing)
        if screened_only:
            warnings += about(missing, "Volumes that were not screened, or failed, and are left out")
            volumes -= missing
            boxes = {volume: rows for volume, rows in boxes.items() if volume in volumes}
            if not boxes:
                raise UsageError(f"{source}: no volume in {boxes_path} was screened. Screen some of those.")
        else:
            warnings += about(
                missing,
                "Volumes that were not screened, or failed",
                f"Their boxes ({sum(len(boxes.get(volume, ())) for volume in missing)}) count as missed, and "
                "they dilute the false positives per volume. Screen them, or pass --screened-only.",
            )
    else:
        warnings += about(
            boxes.keys() - met,
            "Volumes with boxes but no predictions",
            "Their boxes count as missed. Only a run folder can tell whether they were screened.",
        )
        if met and met & volumes <= boxes.keys() < volumes:
            warnings.append(
                "No volume without boxes has a prediction. "
                "If those were not screened, the sensitivity over all volumes is too high."
            )

    predictions = {volume: rows for volume, rows in predictions.items() if volume in volumes}
    if not predictions:
        warnings.append("There are no predictions for these volumes.")
    repeats = [volume for volume, rows in predictions.items() if len(_distinct(rows)) < len(rows)]
    warnings += about(repeats, "Volumes with a repeated prediction, which counts each time")
    notice = run.notice if run else notice_beside(source)
    return Cohort(volumes, boxes, predictions, complete, tuple(warnings), run, notice)


def _read_truth(
    boxes_path: Path, labels_path: Path | None
) -> tuple[set[Volume], dict[Volume, Floats], list[str]]:
    written = read_boxes(boxes_path)
    # No prediction could hit the second of two equal boxes.
    boxes = {volume: np.array(_distinct(rows)) for volume, rows in written.items()}
    repeats = [volume for volume in boxes if len(boxes[volume]) < len(written[volume])]
    warnings = about(repeats, "Volumes with a repeated box, which counts once")
    if not labels_path:
        return set(boxes), boxes, warnings

    labels = read_labels(labels_path)
    counts = Counter(volume for volume, _ in labels)
    if strays := boxes.keys() - counts.keys():
        raise UsageError(
            f"{boxes_path}: it has volumes that {labels_path} lacks ({some(strays)}). "
            "Give tables of the same split, with IDs in the same letter case."
        )
    warnings += about([v for v in counts if counts[v] > 1], "Volumes labelled twice, which count once")
    warnings += about(
        {volume for volume, biopsied in labels if biopsied} - boxes.keys(),
        "Volumes labelled Benign or Cancer that have no box",
        "Every prediction there counts as a false positive.",
    )
    return set(counts), boxes, warnings


def _run_warnings(
    run: Run, volumes: set[Volume], boxes: dict[Volume, Floats], predictions: dict[Volume, Floats]
) -> Iterator[str]:
    if not run.complete:
        yield CUT_SHORT
    statuses = Counter(each.outcome.status for each in run.inputs)
    if statuses["failed"]:
        yield f"Inputs that failed in the run: {statuses['failed']:,}."
    if statuses["declined"]:
        yield f"Volumes that were declined, and so not screened: {statuses['declined']:,}."
    times: Counter[Volume] = Counter()
    findings: Counter[Volume] = Counter()
    other_depth = set()
    for _, line, volume, _ in (each for each in run.inputs if each.outcome.status == "ok"):
        times[volume] += 1
        findings[volume] += len(line["findings"])
        if volume in boxes and (boxes[volume][:, -1] != line["slices"]).any():
            other_depth.add(volume)
    yield from about(
        [volume for volume in volumes if times[volume] > 1],
        "Volumes that several scans claim to be, whose findings are pooled",
        "Run `radedge screen` with --paths FILE-PATHS.csv, on one copy of each.",
    )
    yield from about(other_depth, "Volumes whose number of slices is not their VolumeSlices")
    yield from about(
        [volume for volume in volumes if findings[volume] != len(predictions.get(volume, ()))],
        f"Volumes whose findings are not the rows of {PREDICTIONS}, which are what counts",
    )


def _distinct(rows: Floats) -> list[tuple[float, ...]]:
    return list(dict.fromkeys(map(tuple, rows.tolist())))


def _case_twins(volumes: set[Volume]) -> list[Volume]:
    spellings = Counter((study.casefold(), view.casefold()) for study, view in volumes)
    return [(study, view) for study, view in volumes if spellings[study.casefold(), view.casefold()] > 1]
