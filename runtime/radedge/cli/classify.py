"""``radedge classify``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from radedge.cli.options import Batch, BundlePath, Device, Engine, Force, Inputs, Output, Precision
from radedge.cli.runs import finish, recorded, run_folder
from radedge.cli.terminal import counter, printable, say, show

if TYPE_CHECKING:
    from radedge.classify import FileOutcome


def classify(
    bundle: BundlePath,
    inputs: Inputs,
    output: Output,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    rank: Annotated[str, typer.Option(help="contribution, gradient or local_contribution.")] = "contribution",
    words: Annotated[int, typer.Option(help="Visual words in each result.")] = 10,
    batch: Batch = 1,
    pictures: Annotated[bool, typer.Option(help="Draw a picture for each file.")] = True,
    npz: Annotated[bool, typer.Option("--npz", help="Save each frame's explanation as arrays.")] = False,
    force: Force = False,
) -> None:
    """Classify and explain ultrasound images and cine loops."""
    from dataclasses import asdict

    from radedge.classify import classify_files
    from radedge.loading import load

    folder = run_folder(output, inputs, force=force)
    options: dict[str, Any] = {"engine": engine, "rank": rank, "words": words, "batch": batch}
    with load(bundle, device, precision, pipeline="radformer", **options) as model:
        settings = {**asdict(model.settings), "rank": rank, "words": words}
        if lexicon := model.lexicon:
            settings["lexicon"] = asdict(lexicon)
            if lexicon.rank != rank:
                say(f"note: few words may have terms. The lexicon was made with --rank {lexicon.rank}.")
        with recorded("classify", folder, model.provenance, settings) as totals, counter("files") as advance:
            for outcome in classify_files(model, inputs, folder, pictures=pictures, arrays=npz):
                _report(outcome)
                totals += outcome.statuses
                advance(1)
    finish(totals, folder, "classified")


def _report(outcome: FileOutcome) -> None:
    if fault := outcome.first_fault:
        some = (
            f" {outcome.statuses[fault.status]} of {outcome.frames} frames" if outcome.most_suspicious else ""
        )
        say(f"{fault.status}{some}: {printable(fault.reason)}")
    if result := outcome.most_suspicious:
        frame = (
            f" (frame {result.frame}, the most suspicious of {outcome.frames})" if outcome.frames > 1 else ""
        )
        show(f"{result.label:<10} {result.probabilities.max():.3f}  {outcome.source}{frame}")
