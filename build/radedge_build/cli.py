"""``radedge build``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from radedge.cli.app import new_app
from radedge.cli.terminal import say

app = new_app()


@app.callback()
def build() -> None:
    """Turn a checkpoint into a bundle."""


@app.command()
def radformer(
    checkpoint: Annotated[Path, typer.Argument(help="A state dict, from torch.save or in safetensors.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle's folder.")],
    crop: Annotated[
        str | None, typer.Option(help="release (the authors' code; the default) or paper: as trained.")
    ] = None,
    binarisation: Annotated[
        str | None, typer.Option(help="With --crop paper: otsu (the default), fixed, hysteresis or whole.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="Names in order, with commas. The default is normal,benign,malignant.")
    ] = None,
    heads: Annotated[int | None, typer.Option(min=1, help="Attention heads. The default is 16.")] = None,
    licence: Annotated[str, typer.Option(help="The weights' licence, for the manifest.")] = "not stated",
    force: Annotated[bool, typer.Option("--force", help="Replace the bundle that is there.")] = False,
) -> None:
    """Export a RadFormer in FP32 and FP16, and check both against PyTorch.

    What a safetensors file records about itself need not be given, and cannot be overridden.
    """
    from radedge_build.radformer.build import build_radformer

    manifest = build_radformer(
        checkpoint,
        output,
        crop=crop,
        binarisation=binarisation,
        classes=[name.strip() for name in classes.split(",")] if classes else None,
        heads=heads,
        licence=licence,
        force=force,
    ).manifest
    names, crop = ", ".join(manifest.settings["classes"]), manifest.settings["crop"]
    say(f"Built {output}: {' and '.join(manifest.variants)}; {crop} crop; classes {names}.")
