"""``radedge evaluate``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from radedge.cli.terminal import say

if TYPE_CHECKING:
    from radedge.evaluation import DetectionEvaluation


def evaluate(
    predictions: Annotated[
        Path,
        typer.Argument(metavar="PREDICTIONS", help="A run folder of `radedge screen`, or a DBTex CSV file."),
    ],
    boxes: Annotated[Path, typer.Option(metavar="CSV", help="The DBTex table of true boxes.")],
    labels: Annotated[
        Path | None, typer.Option(metavar="CSV", help="The DBTex table of labels, which lists all volumes.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="For the plot and JSON. Default: the run folder."),
    ] = None,
    min_score: Annotated[float, typer.Option(help="The least score kept for recall and precision.")] = 0.05,
    screened_only: Annotated[
        bool, typer.Option("--screened-only", help="Leave out the volumes for which the run has no result.")
    ] = False,
) -> None:
    """Measure DBT findings against true boxes."""
    from radedge.evaluation import evaluate_detections, save

    result = evaluate_detections(predictions, boxes, labels, min_score=min_score, screened_only=screened_only)
    print(_summary(result), flush=True)
    for warning in result.warnings:
        say(f"warning: {warning}")
    if folder := output or (predictions if predictions.is_dir() else None):
        say(f"Wrote {' and '.join(map(str, save(result, folder)))}")
    else:
        say("Add -o DIR to save the plot and the curves.")
    raise typer.Exit(0 if result.complete else 1)


def _summary(result: DetectionEvaluation) -> str:
    from radedge.evaluation.matching import MIN_IOU
    from radedge.evaluation.results import RATE_ALL, RATES

    def at(rate: int) -> str:
        return f"sensitivity at {rate} FP per volume"

    def line(name: str, value: float | None, remark: str = "") -> str:
        return f"  {name:<32}{'n/a' if value is None else f'{value:.3f}':<7}{remark}".rstrip()

    figures, found, overall = result.figures, result.true_positives, result.overall
    lines = [
        *([] if result.complete else ["INCOMPLETE: the run was cut short, or lacks some of these volumes."]),
        f"DBTex FROC, volumes with boxes ({result.positive.volumes:,})",
        *(line(at(rate), result.positive.at(rate)) for rate in RATES),
        line("mean sensitivity", figures["mean_sensitivity_positive"]),
        f"DBTex FROC, all volumes{f' ({overall.volumes:,})' if overall else ''}",
        line(at(RATE_ALL), overall.at(RATE_ALL)) if overall else line(at(RATE_ALL), None, "needs --labels"),
        f"IoU above {MIN_IOU} and score at least {result.min_score:g}, volumes with boxes",
        line("recall", figures["recall"], f"{found:,} of {result.boxes:,} boxes"),
        line(
            "precision", figures["precision"], f"{found:,} of {found + result.false_positives:,} predictions"
        ),
    ]
    return "\n".join(lines)
