"""``radedge bench``."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from radedge.cli.app import new_app
from radedge.cli.options import BundlePath, Device, Engine, Inputs, Precision, Region, Stride
from radedge.cli.terminal import printable
from radedge.errors import DeviceError, UsageError

app = new_app()


@app.command()
def bench(
    bundle: BundlePath,
    inputs: Inputs,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    runs: Annotated[
        int | None,
        typer.Option(min=1, help="Timed runs each. The default is 50, or 500 on a GPU; for DBT, 3."),
    ] = None,
    batch: Annotated[int, typer.Option(help="The batch size for RadFormer's throughput figure.")] = 1,
    region: Region = None,
    stride: Stride = 1,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the figures here.")] = None,
) -> None:
    """Time a bundle beside eager PyTorch doing the same work, explanations included."""
    from radedge.engines.choice import describe
    from radedge.loading import load
    from radedge_bench import radformer  # Before loading, so that a missing extra is told at once.

    with load(bundle, device, precision, engine=engine, region=region, stride=stride) as model:
        try:
            describe("torch", model.place.gpu)
        except DeviceError as error:
            raise DeviceError(f"The baseline cannot run on {model.place.device}: {error}") from None
        if model.bundle.manifest.pipeline == "dbt":
            from radedge_bench import dbt  # Only this needs pydicom and torchvision.

            volumes, failures = dbt.usable_volumes(model, inputs, runs or 3)
            if not volumes:
                raise UsageError(f"{inputs[0]}: no volume to time. Give tomosynthesis DICOM files.")
            report = dbt.benchmark(model, volumes, runs=runs or 3)
            print(_table(report, "volume"), *dbt.lines(report), sep="\n")
        else:
            runs = runs or (500 if model.place.gpu else 50)
            frames, failures = radformer.decoded_frames(model, inputs, runs)
            if not frames:
                raise UsageError(f"{inputs[0]}: no frame to time. Give ultrasound images or DICOM files.")
            report = radformer.benchmark(model, frames, runs=runs, batch=batch)
            print(_table(report, "frame"), *radformer.lines(report), sep="\n")
    if json_file:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        json_file.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    raise typer.Exit(1 if failures else 0)


def _table(report: dict[str, Any], unit: str) -> str:
    machine = report["machine"]
    rows = [
        *([printable(report["notice"])] if "notice" in report else []),
        f"{machine['gpu'] or machine['cpu']}; {machine['engine']} in {report['precision']}; "
        f"{machine['baseline']}",
        f"{report['runs']} interleaved runs on {report[f'{unit}s']} {unit}(s)",
        "",
        f"{'ms a ' + unit:<14}" + "".join(f"{column:>11}" for column in ("p50", "p90", "p99", "max")),
    ]
    for name, times in report["milliseconds"].items():
        rows.append(f"{name:<14}" + "".join(f"{value:11.2f}" for value in times.values()))
    return "\n".join([*rows, "", f"Speed-up at p50: {report['speed_up']:.2f}x"])
