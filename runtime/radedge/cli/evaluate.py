"""``radedge evaluate``."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from radedge.cli.options import Device, Engine, Images, Precision
from radedge.cli.terminal import counter, say, say_running, show
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.bundle import Bundle
    from radedge.evaluation import Evaluation

_MIN_SCORE = 0.05


def _share(text: str) -> float:
    """0.95, 95 and 95% are the same."""
    try:
        value = float(text.strip().removesuffix("%").replace(",", "."))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a share. Give one such as 95% or 0.95.") from None
    return value / 100 if "%" in text or value > 1 else value


def evaluate(
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="A run folder, a DBTex table of predictions, or a DBT bundle."),
    ],
    labels: Annotated[
        Path | None,
        typer.Option(
            help="A folder per class, or a table with the columns label and either path or study, "
            "such as the worklist's marks or DBTex's labels. With --boxes, the DBTex table of all volumes."
        ),
    ] = None,
    boxes: Annotated[
        Path | None, typer.Option(metavar="CSV", help="The DBTex table of true boxes, to measure findings.")
    ] = None,
    images: Images = None,
    split: Annotated[
        str | None, typer.Option(help="The labels to use: train, val, test or all. Default: the run's own.")
    ] = None,
    positive: Annotated[
        str | None,
        typer.Option(metavar="CLASS", help="The class that sensitivity is of. Default: malignant or cancer."),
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
        bool,
        typer.Option(
            "--screened-only", help="Leave out the cases with no verdict, which otherwise count as wrong."
        ),
    ] = False,
    fit: Annotated[
        Path | None,
        typer.Option(
            metavar="BUNDLE",
            help="Fit calibrated probabilities, and an operating point for any target below, and store "
            "them in the bundle that made the run. Later runs use them.",
        ),
    ] = None,
    sensitivity: Annotated[
        float | None, typer.Option(parser=_share, metavar="SHARE", help="A target for --fit, such as 95%.")
    ] = None,
    specificity: Annotated[
        float | None, typer.Option(parser=_share, metavar="SHARE", help="A target in place of --sensitivity.")
    ] = None,
    false_positives: Annotated[
        float | None,
        typer.Option(metavar="N", help="A target for --fit, in false findings a volume. It needs --boxes."),
    ] = None,
    level: Annotated[
        str | None,
        typer.Option(
            metavar="UNIT",
            help="What --fit counts: images, volumes, breasts or studies. Default: the rows of studies.csv.",
        ),
    ] = None,
    copy: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the changed bundle here, and keep the original."),
    ] = None,
    clear_fit: Annotated[
        bool, typer.Option("--clear-fit", help="Remove the fit from SOURCE, a bundle, and do nothing else.")
    ] = False,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
) -> None:
    """Measure verdicts and findings against the truth, and fit an operating point.

    Figures are by input, breast and study, as the worklist calls them, with 95% intervals by patient. The
    exit status is 1 if the run is unfinished, or lacks results for labelled cases.
    """
    from radedge import evaluation
    from radedge.outputs.folder import RESULTS, RUN
    from radedge.pipelines.loading import load

    targets = {"sensitivity": sensitivity, "specificity": specificity, "false_positives": false_positives}
    if not fit and (level or any(each is not None for each in targets.values()) or (copy and not clear_fit)):
        raise UsageError("A target, --level and --copy are for a fit. Add --fit BUNDLE, or leave them out.")
    if clear_fit:
        if fit or labels or boxes:
            raise UsageError("--clear-fit takes only a bundle. Leave out --fit, --labels and --boxes.")
        before = _rewritable(source, copy)
        _say_stored(before, evaluation.clear_fit(source, copy), "has no fit")
        return
    if fit:
        _rewritable(fit, copy)
    is_run = any((source / name).exists() for name in (RUN, RESULTS))
    if (boxes or is_run) and {device, engine, precision} != {"auto"}:
        raise UsageError("--device, --engine and --precision are for a bundle. Leave them out.")
    if fit and (positive or not is_run):
        raise UsageError("--fit needs a run folder as SOURCE, and goes by the bundle's own positive class.")
    options: dict[str, Any] = {"positive": positive, "screened_only": screened_only}
    result: Evaluation
    if boxes:
        if images or split:
            raise UsageError("--images and --split are for labelled images. Leave them out with --boxes.")
        result = evaluation.evaluate_detections(source, boxes, labels, min_score=min_score, **options)
    elif not labels or source.is_file():
        raise UsageError(
            f"{source}: give --boxes for the findings of `radedge screen`, "
            "or --labels for a run folder or a DBT bundle."
        )
    elif min_score != _MIN_SCORE:
        raise UsageError("--min-score is for DBT findings. Give --boxes, or leave it out.")
    elif is_run:
        result = evaluation.evaluate_run(source, labels, images=images, split=split, **options)
    else:
        _check_bundle(source)
        with load(source, device, precision, engine=engine, pipeline="dbt") as model, counter("boxes") as add:
            say_running(model.provenance.to_dict())
            result = evaluation.evaluate_crops(
                model, labels, images=images, split=split, progress=add, **options
            )
    if fit:
        if result.split == "train" and not split:
            raise UsageError(
                f"{labels}: these are training images, on which a model is surer than on new ones. "
                "Fit on others, or give --split train if this model never saw them."
            )
        result = replace(
            result, fit=evaluation.fit_decision(result, fit, level=level and level.lower(), **targets)
        )
    _report(result, output or (source if is_run else None))
    if result.fit:
        _say_stored(result.fit.bundle, evaluation.store_fit(result.fit, copy), "has the fit")
    raise typer.Exit(0 if result.complete else 1)


def _rewritable(path: Path, copy: Path | None) -> Bundle:
    from radedge.bundle import Bundle
    from radedge.bundle.rewrite import check_rewritable

    try:
        check_rewritable(bundle := Bundle.open(path), copy)
    except UsageError as error:  # Here, -o is for the figures.
        raise UsageError(str(error).replace(" -o", " --copy")) from None
    return bundle


def _say_stored(before: Bundle, after: Bundle, state: str) -> None:
    say(f"{after.path} {state} now. Results that were made before do not change.")
    for name, variant in before.manifest.variants.items():
        now = after.manifest.variants[name]
        # A mode's gate counts only beside the usual one, so each has a command.
        usual = [""] * ((variant.gate, variant.reports) != (now.gate, now.reports))
        for mode in usual + [f" --{mode}" for mode, own in variant.modes.items() if own != now.modes[mode]]:
            options = f"--precision {name}{' --gate-only' * (name != 'fp32')}{mode}"
            say(
                f"{name}{mode and f' with{mode}'} passed its gate at another operating point, and is not "
                f"chosen until it passes again: radedge calibrate {after.path} DATA {options}"
            )


def _check_bundle(source: Path) -> None:
    """A mistyped run folder is the likelier slip, and the loader would speak only of bundles."""
    from radedge.bundle.folder import REMEDIES, installed
    from radedge.bundle.manifest import FILE_NAME

    if not ((source / FILE_NAME).exists() or str(source) in REMEDIES or installed(str(source))):
        cause = "it is neither a run folder nor a bundle" if source.exists() else "there is no such folder"
        raise UsageError(f"{source}: {cause}. Give the -o folder of `radedge classify`, or a DBT bundle.")


def _report(result: Evaluation, folder: Path | None) -> None:
    from radedge.evaluation import save
    from radedge.evaluation.text import fit_summary, summary

    for line in (*summary(result), *(fit_summary(result.fit) if result.fit else ())):
        show(line)
    for warning in (*result.warnings, *(result.fit.warnings if result.fit else ())):
        say(f"warning: {warning}")
    if folder:
        say(f"Wrote {', '.join(map(str, save(result, folder)))}")
    else:
        say("Add -o DIR to save the plots and the curves.")
