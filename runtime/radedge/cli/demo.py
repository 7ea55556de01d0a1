"""``radedge demo``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from radedge.cli.options import Device, Engine, Precision
from radedge.cli.terminal import say, show


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the phantoms, results and pictures.")
    ] = Path("radedge-demo"),
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    force: Annotated[bool, typer.Option("--force", help="Replace results that are not a demo's.")] = False,
) -> None:
    """Make two DICOM phantoms, and run both pipelines on them."""
    from radedge.bundle.folder import DEMO_DBT, REMEDIES, installed
    from radedge.cli.demonstration import Demonstration

    run = Demonstration(output, device, engine, precision, force)
    sound = run.ultrasound()
    show("")
    if installed(DEMO_DBT):
        sound &= run.tomosynthesis()
    else:
        say(f"The tomosynthesis half needs the bundle {DEMO_DBT}. {REMEDIES[DEMO_DBT]}")
    raise typer.Exit(0 if sound else 1)
