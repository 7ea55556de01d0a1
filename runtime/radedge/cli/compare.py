"""``radedge compare``."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from radedge.cli.options import Images
from radedge.cli.terminal import say, show
from radedge.errors import UsageError


def compare(
    first: Annotated[Path, typer.Argument(metavar="RUN_A", help="A run folder of `classify` or `screen`.")],
    second: Annotated[Path, typer.Argument(metavar="RUN_B", help="Another run over the same inputs.")],
    labels: Annotated[
        Path | None,
        typer.Option(
            help="Labels as `evaluate` takes them, for paired tests of sensitivity, specificity and AUC."
        ),
    ] = None,
    images: Images = None,
    split: Annotated[str | None, typer.Option(help="The labels to use: train, val, test or all.")] = None,
    report: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write everything to this file.")
    ] = None,
) -> None:
    """List the verdicts and findings that changed between two runs.

    Inputs are matched by their paths, also if their folder has moved, and else by study and view. The exit
    status is 1 if either run is unfinished.
    """
    from radedge.evaluation import compare_runs
    from radedge.evaluation.text import comparison_summary
    from radedge.system.files import create

    if (images or split) and not labels:
        raise UsageError("--images and --split are for --labels. Give labels, or leave them out.")
    if report and report.exists() and not _is_comparison(report):
        raise UsageError(f"{report}: `radedge compare` did not write it. Move it, or change --json.")
    comparison = compare_runs(first, second, labels, images=images, split=split)
    for line in comparison_summary(comparison):
        show(line)
    for warning in comparison.warnings:
        say(f"warning: {warning}")
    if report:
        with create(report) as file:
            file.write(json.dumps(comparison.to_dict(), indent=2).encode() + b"\n")
    raise typer.Exit(0 if comparison.complete else 1)


def _is_comparison(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"command": "compare"' in file.read(64)
