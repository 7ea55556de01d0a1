"""``radedge screen``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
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
    Region,
    RetryFailed,
    Scheduler,
    Stride,
    Timeout,
    Workers,
)
from radedge.cli.runs import carry_out, recipe_of, say_unfiled
from radedge.cli.terminal import printable, say, show

if TYPE_CHECKING:
    from radedge.archive.jobs import Line


def screen(
    bundle: BundlePath,
    inputs: Inputs,
    output: Output,
    paths: Annotated[Path | None, typer.Option(help="BCS-DBT's file-paths table, for IDs and views.")] = None,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    batch: Batch = None,
    pictures: Annotated[bool, typer.Option(help="Draw a picture for each finding.")] = True,
    region: Region = None,
    stride: Stride = 1,
    dicom: Dicom = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    timeout: Timeout = TIMEOUT,
    retry_failed: RetryFailed = False,
    force: Force = False,
) -> None:
    """Find, classify and explain lesions in breast tomosynthesis volumes. Run it again to resume."""
    from radedge.archive.run import Run
    from radedge.readers import FilePaths

    recipe = recipe_of(
        "screen",
        bundle,
        output,
        device=device,
        engine=engine,
        batch=batch,
        choices={"precision": precision, "region": region, "stride": stride},
        pictures=pictures,
        arrays=False,
        timeout=timeout,
        dicom=dicom,
    )
    table = FilePaths.read(paths) if paths else None
    carry_out(Run(recipe, inputs, table, workers, scheduler, force, retry_failed), output, _report)


def _report(lines: Sequence[Line]) -> None:
    (line,) = lines
    if line["status"] != "ok":
        say(f"{line['status']}: {printable(line['reason'])}")
        return
    findings = line["findings"]
    labels = Counter(finding["label"] for finding in findings)
    found = ", ".join(f"{count} {label}" for label, count in sorted(labels.items())) or "no findings"
    best = f" (best score {findings[0]['score']:.2f})" if findings else ""
    show(f"{found}{best}  {line['source']}")
    for note in line["notes"]:
        say(printable(f"note: {line['source']}: {note}"))
    say_unfiled(line)
