"""``radedge bench``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from radedge.cli.app import new_app
from radedge.cli.options import BundlePath, Device, Inputs, Region, Stride

app = new_app()


@app.command()
def bench(
    bundle: BundlePath,
    inputs: Inputs,
    device: Device = "auto",
    engine: Annotated[str, typer.Option(help="The one of radedge's to time, or auto for all.")] = "auto",
    precision: Annotated[
        str, typer.Option(help="The one to time beside the baseline, or auto for all.")
    ] = "auto",
    only: Annotated[
        str, typer.Option(metavar="NAMES", help="The contenders to run, such as eager,compiled-fp16,radedge.")
    ] = "all",
    skip: Annotated[str, typer.Option(metavar="NAMES", help="The contenders to leave out.")] = "",
    start_up: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Whose start-up to time. Default: radedge on its usual engine."),
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(min=1, help="Timed runs each. The default is 50, or 500 on a GPU; for DBT, 3."),
    ] = None,
    budget: Annotated[
        float | None, typer.Option(min=0, help="Seconds of timed runs after which a contender stops.")
    ] = None,
    patience: Annotated[
        float | None, typer.Option(min=0, help="Seconds that a contender may take to get ready.")
    ] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(
            help="A batch size for RadFormer's throughput, besides 1. Repeat it for more. "
            "Default: 8, and 32 on a GPU."
        ),
    ] = None,
    region: Region = None,
    stride: Stride = 1,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the figures here.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw them, as PNG or SVG.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace, for Perfetto.")] = None,
    nvtx: Annotated[bool, typer.Option("--nvtx", help="Mark runs and stages for Nsight Systems.")] = False,
) -> None:
    """Time a bundle beside PyTorch and other runtimes doing the same work, explanations included."""
    from radedge.pipelines.loading import load
    from radedge_bench.benchmark import Benchmark, Options  # Before loading: a missing extra is told at once.
    from radedge_bench.figures import chrome_trace, save
    from radedge_bench.report import text_of

    if chart:
        from radedge_bench.chart import check_format, draw

        check_format(chart)
    options = Options(engine, precision, only, skip, start_up, runs, budget, patience, batch or [], nvtx)
    with load(
        bundle,
        device,
        precision,
        engine=engine,
        region=region,
        stride=stride,
        as_published=True,
        any_image=True,
    ) as model:
        benchmark = Benchmark(model, inputs, options)
    report = benchmark.run(lambda so_far: save(so_far(), json_file) if json_file else None)
    print(text_of(report), flush=True)
    if trace:
        save(chrome_trace(benchmark.trials), trace)
    if chart:
        draw([report], chart)
    raise typer.Exit(1 if benchmark.failed else 0)
