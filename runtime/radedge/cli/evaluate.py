"""``radedge evaluate``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from radedge.cli.options import Device, Engine, Images, Precision
from radedge.cli.terminal import counter, say, say_running, show
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.evaluation.results import Evaluation

_MIN_SCORE = 0.05


def evaluate(
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="A run folder, a DBTex table of predictions, or a DBT bundle."),
    ],
    labels: Annotated[
        Path | None,
        typer.Option(help="A table or a folder per class. With --boxes, the DBTex table of all volumes."),
    ] = None,
    boxes: Annotated[
        Path | None, typer.Option(metavar="CSV", help="The DBTex table of true boxes, to measure findings.")
    ] = None,
    images: Images = None,
    split: Annotated[str | None, typer.Option(help="train, val, test or all.")] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Set against the rest. Default: malignant or cancer.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="For the plots and JSON. Default: the run folder."
        ),
    ] = None,
    min_score: Annotated[
        float, typer.Option(help="The least score of a finding that is kept for recall and precision.")
    ] = _MIN_SCORE,
    screened_only: Annotated[
        bool, typer.Option("--screened-only", help="Leave out the volumes or images that have no result.")
    ] = False,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
) -> None:
    """Measure results against labels, or against true boxes."""
    from radedge.evaluation import evaluate_classifications, evaluate_crops, evaluate_detections
    from radedge.outputs.folder import RESULTS, RUN
    from radedge.pipelines.loading import load

    is_run = any((source / name).exists() for name in (RUN, RESULTS))
    if (boxes or is_run) and {device, engine, precision} != {"auto"}:
        raise UsageError("--device, --engine and --precision are for a bundle. Leave them out.")
    options: dict[str, Any] = {"positive": positive, "screened_only": screened_only}
    result: Evaluation
    if boxes:
        if images or split:
            raise UsageError("--images and --split are for labelled images. Leave them out with --boxes.")
        result = evaluate_detections(source, boxes, labels, min_score=min_score, **options)
    elif not labels or source.is_file():
        raise UsageError(
            f"{source}: give --boxes for the findings of `radedge screen`, "
            "or --labels for a run folder of `radedge classify` or a DBT bundle."
        )
    elif min_score != _MIN_SCORE:
        raise UsageError("--min-score is for DBT findings. Give --boxes, or leave it out.")
    elif is_run:
        result = evaluate_classifications(source, labels, images=images, split=split, **options)
    else:
        _check_bundle(source)
        with load(source, device, precision, engine=engine, pipeline="dbt") as model, counter("boxes") as add:
            say_running(model.provenance.to_dict())
            result = evaluate_crops(model, labels, images=images, split=split, progress=add, **options)
    _report(result, output or (source if is_run else None))
    raise typer.Exit(0 if result.complete else 1)


def _check_bundle(source: Path) -> None:
    """A mistyped run folder is the likelier slip, and the loader would speak only of bundles."""
    from radedge.bundle.folder import REMEDIES, installed
    from radedge.bundle.manifest import FILE_NAME

    if not ((source / FILE_NAME).exists() or str(source) in REMEDIES or installed(str(source))):
        cause = "it is neither a run folder nor a bundle" if source.exists() else "there is no such folder"
        raise UsageError(f"{source}: {cause}. Give the -o folder of `radedge classify`, or a DBT bundle.")


def _report(result: Evaluation, folder: Path | None) -> None:
    from radedge.evaluation import save
    from radedge.evaluation.results import summary

    for line in summary(result):
        show(line)
    for warning in result.warnings:
        say(f"warning: {warning}")
    if folder:
        say(f"Wrote {', '.join(map(str, save(result, folder)))}")
    else:
        say("Add -o DIR to save the plots and the curves.")
