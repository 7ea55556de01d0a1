"""``radedge classify``."""

from __future__ import annotations

import os
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from radedge.cli.options import Batch, BundlePath, Device, Engine, Inputs, Precision
from radedge.cli.terminal import counter, printable, say
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.classify import FileOutcome


def classify(
    bundle: BundlePath,
    inputs: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for results and pictures.")],
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    rank: Annotated[str, typer.Option(help="contribution, gradient or local_contribution.")] = "contribution",
    words: Annotated[int, typer.Option(help="Visual words in each result.")] = 10,
    batch: Batch = 1,
    pictures: Annotated[bool, typer.Option(help="Draw a picture for each file.")] = True,
    npz: Annotated[bool, typer.Option("--npz", help="Save each frame's explanation as arrays.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the results already in the folder.")
    ] = False,
) -> None:
    """Classify and explain ultrasound images and cine loops."""
    from dataclasses import asdict

    from radedge.classify import classify_files
    from radedge.loading import load
    from radedge.outputs.folder import RESULTS, RunFolder

    if force and not any(os.path.exists(path) for path in inputs):  # noqa: PTH110 (it never raises)
        raise UsageError(f"{inputs[0]}: no such file or folder, so nothing was replaced. Check the path.")
    folder = RunFolder(output, replace=force)
    totals: Counter[str] = Counter()
    with load(bundle, device, precision, engine=engine, rank=rank, words=words, batch=batch) as model, folder:
        origin = model.provenance
        say(f"Running {origin.bundle_name} on {origin.device} with {origin.engine} in {origin.precision}")
        settings = {**asdict(model.settings), "rank": rank, "words": words}
        run = {"command": "classify", **origin.to_dict(), "settings": settings}
        folder.describe({**run, "complete": False})
        with counter("files") as advance:
            for outcome in classify_files(model, inputs, folder, pictures=pictures, arrays=npz):
                _report(outcome)
                totals += outcome.statuses
                advance(1)
        folder.describe({**run, "complete": True})
    if not totals["ok"]:
        say("Nothing was classified.")
    counts = f"{totals['ok']} ok, {totals['skipped']} skipped, {totals['failed']} failed"
    say(f"{counts}. Results are in {output / RESULTS}")
    raise typer.Exit(1 if totals["failed"] else 0)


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
        line = f"{result.label:<10} {result.probabilities.max():.3f}  {outcome.source}{frame}"
        try:
            print(printable(line), flush=True)
        except BrokenPipeError:  # As after `| head`. The run folder is the result, so go on.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
