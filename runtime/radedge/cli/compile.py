"""``radedge compile``."""

from __future__ import annotations

from typing import Annotated

import typer

from radedge.cli.options import Batch, BundlePath, Engine, Precision
from radedge.cli.terminal import say


def compile_bundle(
    bundle: BundlePath,
    device: Annotated[str, typer.Option(help="cuda or cuda:N; auto and cpu also accept the CPU.")] = "cuda",
    engine: Engine = "auto",
    precision: Precision = "auto",
    batch: Batch = None,
) -> None:
    """Build and check this device's engines now, not on first use."""
    from radedge import cache
    from radedge.dbt.model import DbtModel
    from radedge.loading import load

    with load(bundle, device, precision, engine=engine, batch=batch) as model:
        origin = model.provenance
        if isinstance(model, DbtModel):
            model.prepare()
    say(f"{origin.engine} on {origin.device} reproduces the known answers in {origin.precision}.")
    if origin.engine != "torch":
        say(f"The engines are cached in {cache.folder()}")
    else:
        say(f"Nothing is cached: {origin.engine} prepares its graphs on each load.")
