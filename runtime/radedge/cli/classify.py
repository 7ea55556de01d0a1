"""``radedge classify``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from radedge.cli.options import (
    TIMEOUT,
    Batch,
    BundlePath,
    Device,
    Dicom,
    Engine,
    Force,
    Inputs,
    Output,
    Precision,
    RetryFailed,
    Scheduler,
    Timeout,
    Workers,
)
from radedge.cli.runs import carry_out, recipe_of, say_unfiled
from radedge.cli.terminal import printable, say, show

if TYPE_CHECKING:
    from radedge.archive.jobs import Line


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
    dicom: Dicom = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = TIMEOUT,
    retry_failed: RetryFailed = False,
    force: Force = False,
) -> None:
    """Classify and explain ultrasound images and cine loops. Run it again to resume."""
    from radedge.archive.run import Run

    recipe = recipe_of(
        "classify",
        bundle,
        output,
        device=device,
        engine=engine,
        batch=batch,
        choices={"precision": precision, "rank": rank, "words": words},
        pictures=pictures,
        arrays=npz,
        timeout=timeout,
        dicom=dicom,
    )
    carry_out(Run(recipe, inputs, None, workers, scheduler, force, retry_failed), output, _report)


def _report(lines: Sequence[Line]) -> None:
    from radedge.classes import suspicion

    by_status = {
        each: [line for line in lines if line["status"] == each] for each in ("ok", "failed", "skipped")
    }
    if faults := by_status["failed"] or by_status["skipped"]:
        some = f" {len(faults)} of {len(lines)} frames" if by_status["ok"] else ""
        say(f"{faults[0]['status']}{some}: {printable(faults[0]['reason'])}")
    if by_status["ok"]:
        line = max(
            by_status["ok"], key=lambda each: suspicion(each["logits"]["fusion"], list(each["probabilities"]))
        )
        frame = f" (frame {line['frame']}, the most suspicious of {len(lines)})" if len(lines) > 1 else ""
        show(f"{line['label']:<10} {line['probabilities'][line['label']]:.3f}  {line['source']}{frame}")
        say_unfiled(line)
