"""``radedge calibrate`` and ``radedge reference``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from radedge.cli.app import new_app
from radedge.cli.options import BundlePath, Copy, Device, Engine, Images, Paths
from radedge.cli.terminal import say, show
from radedge.errors import UsageError

app, reference_app = new_app(), new_app()

Inputs = Annotated[
    list[Path], typer.Argument(metavar="DATA...", help="Images, DICOM files or folders.", readable=False)
]


@app.command()
def calibrate(
    bundle: BundlePath,
    data: Inputs,
    precision: Annotated[str, typer.Option(help="int8, fp16 or bf16; with --region, fp32 too.")] = "int8",
    region: Annotated[
        bool,
        typer.Option(
            "--region",
            help="Judge DBT's search around the breast. Only fp32 and variants from before 0.7 need it.",
        ),
    ] = False,
    remake: Annotated[
        bool,
        typer.Option("--remake", help="With --region, first make the variant anew."),
    ] = False,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Labels, which give accuracy, patients and any train split."),
    ] = None,
    images: Images = None,
    paths: Paths = None,
    fallback: Annotated[
        bool,
        typer.Option(
            help="Leave sensitive layers in float. --no-fallback lowers all, and stores even a failure."
        ),
    ] = True,
    method: Annotated[
        str,
        typer.Option(
            help="How INT8's ranges are found: auto (which is mse), mse, minmax, percentile or entropy."
        ),
    ] = "auto",
    limit: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Tighten a limit, as in roi_iou=0.95.")
    ] = None,
    gate_only: Annotated[
        bool, typer.Option("--gate-only", help="Judge the bundle's own variant again, on this device.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="With --gate-only, let a pass replace this device's failure.")
    ] = False,
    output: Copy = None,
    device: Device = "auto",
    engine: Engine = "auto",
) -> None:
    """Add an INT8, FP16 or BF16 variant, and check that it gives FP32's answers and explanations.

    Some of the inputs choose its ranges, its layers and when it takes a second look in FP32. The others then
    judge it, once. Give about 200 images, or volumes with 70 findings.
    """
    from radedge.bundle import Bundle
    from radedge_calibration.calibrate import Calibrator
    from radedge_calibration.cases import Data

    if remake and (gate_only or precision == "fp32"):
        raise UsageError("--remake makes a lower precision. Give one, and leave out --gate-only.")
    if gate_only and (method != "auto" or not fallback):
        raise UsageError("--gate-only makes no variant. Leave out --method and --no-fallback.")
    opened = Bundle.open(bundle)
    variant = opened.manifest.variants.get(precision)
    if region and not remake and variant and variant.gate != "not run":
        gate_only = True
        if method != "auto" or not fallback:
            raise UsageError(
                f"--region judges the bundle's own {precision} variant. "
                "Leave out --method and --no-fallback, or add --remake."
            )
    limits = dict(map(_limit, limit or ()))
    calibrator = Calibrator(
        opened, precision, device=device, engine=engine, limits=limits, copy=output, region=region
    )
    given = Data(data, labels, images, paths)
    done = (
        calibrator.gate_again(given, force=force)
        if gate_only
        else calibrator.calibrate(given, method=method, fallback=fallback)
    )
    for number, sheet in enumerate(done.sheets):
        for line in (*[""][:number], *sheet.lines()):
            show(line)
    first = done.sheets[0]
    if done.folder is None:
        say("Nothing was stored.")
    else:
        say(f"The {precision} variant is in {done.folder}, and its plot is {done.plot}")
        if not first.region and first.report.gate != "passed":
            say(f"It is not used here by default. To run it anyway, give --precision {precision}.")
            if fallback and not gate_only:
                say("For a more careful variant, give more inputs, or tighten a limit with --limit.")
        elif not done.passed:
            say("By default it searches whole slices here. To use the region anyway, give --region.")
        elif not first.region and (speed_up := first.report.speed_up) is not None and speed_up <= 1:
            say("It is no faster than fp32 on this device, so here it is not used by default.")
    if done.failures:
        say(f"Inputs that failed, and were left out: {done.failures}.")
    raise typer.Exit(0 if done.passed and not done.failures else 1)


@reference_app.command()
def reference(
    bundle: BundlePath,
    data: Inputs,
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV",
            help="Labels, which give patients. Only their train split is used, if they have one.",
        ),
    ] = None,
    images: Images = None,
    paths: Paths = None,
    anatomy: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The bundle's body part, such as breast. DICOM of another is declined."
        ),
    ] = None,
    output: Copy = None,
    device: Device = "auto",
    engine: Engine = "auto",
) -> None:
    """Teach a bundle what its own images are like, or add a new scanner's, so that it declines others."""
    from radedge.bundle import Bundle
    from radedge.pipelines.domain import SETTING
    from radedge_calibration.cases import Data
    from radedge_calibration.reference import add_reference

    given = Data(data, labels, images, paths)
    done = add_reference(
        Bundle.open(bundle), given, copy=output, anatomy=anatomy, device=device, engine=engine
    )
    source, sets = f"{done.inputs} inputs", len(done.bundle.manifest.settings[SETTING])
    if sets == 1:
        show(f"{done.bundle.path} now has a reference from {source}, and declines what is unlike them.")
    else:
        show(f"The reference of {done.bundle.path} now has {sets} sets. The new one is from {source}.")
        show(f"It declined {done.declined} of them before. The weights are unchanged, so measure the")
        show("model's accuracy on such images with `radedge evaluate` before you trust it on them.")
    if done.failures:
        say(f"Inputs that failed, and were left out: {done.failures}.")
    raise typer.Exit(1 if done.failures else 0)


def _limit(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise UsageError(f"--limit is {text!r}. Give a name and a number, as in roi_iou=0.95.") from None
