"""``radedge screen``."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from radedge.cli.options import Batch, BundlePath, Device, Engine, Force, Inputs, Output, Precision
from radedge.cli.runs import finish, recorded, run_folder
from radedge.cli.terminal import counter, printable, say, show

if TYPE_CHECKING:
    from radedge.findings import Screening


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
    force: Force = False,
) -> None:
    """Find, classify and explain lesions in breast tomosynthesis volumes."""
    from dataclasses import asdict

    from radedge.loading import load
    from radedge.readers import FilePaths
    from radedge.screen import screen_files

    folder = run_folder(output, inputs, force=force, screening=True)
    table = FilePaths.read(paths) if paths else None
    with (
        load(bundle, device, precision, engine=engine, batch=batch, pipeline="dbt") as model,
        recorded("screen", folder, model.provenance, asdict(model.settings)) as totals,
        counter("slices") as advance,
    ):
        for result in screen_files(model, inputs, folder, table=table, pictures=pictures, progress=advance):
            totals[result.status] += 1
            if result.status == "ok":
                _report(result)
            else:
                say(f"{result.status}: {printable(result.reason)}")
    finish(totals, folder, "screened")


def _report(result: Screening) -> None:
    labels = Counter(finding.label for finding in result.findings)
    found = ", ".join(f"{count} {label}" for label, count in sorted(labels.items())) or "no findings"
    best = f" (best score {result.findings[0].score:.2f})" if result.findings else ""
    show(f"{found}{best}  {result.source}")
    for note in result.notes:
        say(printable(f"note: {result.source}: {note}"))
