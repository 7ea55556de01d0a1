"""``radedge doctor``."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from radedge._version import __version__
from radedge.cli.options import Device as DeviceName
from radedge.cli.terminal import show
from radedge.errors import DeviceError, UsageError

if TYPE_CHECKING:
    from radedge.cuda.driver import Device

_REPORT = Path("radedge-test.json")


def doctor(
    test: Annotated[
        bool,
        typer.Option(
            "--test", help="Check and time every engine and precision on phantoms, and write a report."
        ),
    ] = False,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The test's report.")
    ] = _REPORT,
    bundle: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Test this in place of the demo bundles. May be repeated."),
    ] = None,
    device: DeviceName = "auto",
    engine: Annotated[
        str, typer.Option(help="The one to test, or auto for all that are installed.")
    ] = "auto",
) -> None:
    """Say which devices and engines work here, and what to install for the rest. --test verifies them."""
    if test:
        _test(output, bundle or [], device, engine)
    elif (output, bundle or None, device, engine) != (_REPORT, None, "auto", "auto"):
        raise UsageError("--output, --bundle, --device and --engine are for the test. Add --test.")
    else:
        _survey()


def _test(output: Path, bundles: list[Path], device: str, engine: str) -> None:
    from radedge.acceptance.report import FAILED, NOT_CHECKED, PASSED, AcceptanceTest

    if output.exists() and not output.is_file():
        raise UsageError(f"{output}: it is not a file. Give the report's own name with -o.")
    heading = ""

    def show_row(row: dict[str, Any]) -> None:
        nonlocal heading
        if (
            subject := ", ".join(row[key] for key in ("engine", "bundle", "precision") if key in row)
        ) != heading:
            show(heading := subject)
        figures = ", ".join(f"{name} {value}" for name, value in row.get("figures", {}).items())
        show(f"  {row['check']:<15} {row['status']:<12} {row.get('detail', figures)}")

    counts = AcceptanceTest(output, show_row).run(device, engine, bundles)
    summary = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, NOT_CHECKED))
    show(f"{'FAILED' if counts[FAILED] else 'Passed'}: {summary}. The report is {output}")
    if counts[FAILED]:
        raise typer.Exit(1)


def _survey() -> None:
    from radedge.cuda import driver
    from radedge.engines.selection import choose, engines_for
    from radedge.system import cache
    from radedge.system.cores import cpu_name

    on_gpu, on_cpu = engines_for("auto", "auto")
    print(
        f"radedge {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    print(f"\ncpu: {cpu_name()}, {os.cpu_count()} threads")
    for engine in on_cpu:
        _check(engine.name, partial(engine.describe, None))
    for ordinal in count():
        try:
            gpu = driver.open_device(ordinal)
        except DeviceError as error:
            if ordinal == 0:
                print(f"\ncuda: not available: {error}")
            break
        facts = gpu.name, *gpu.capability, gpu.processors, gpu.memory_bytes / 2**30, *gpu.cuda_version
        print("\ncuda:{}: {}, sm_{}{}, {} SMs, {:.0f} GiB, driver for CUDA {}.{}".format(ordinal, *facts))
        _check("kernels", partial(_try_kernels, gpu))
        _check("jpeg2000", partial(_try_decoder, gpu))
        for engine in on_gpu:
            _check(engine.name, partial(engine.describe, gpu))
    print("\nfeatures")
    _check("dicom", partial(_versions, "radedge", "pydicom", "imagecodecs"))
    _check("pacs", partial(_versions, "radedge", "highdicom", "pynetdicom"))
    _check("build", partial(_versions, "radedge[build]", "torch", "onnx", "onnxruntime", "safetensors"))
    _check("calibrate", partial(_versions, "radedge[calibrate]", "onnx", "onnxruntime", "matplotlib"))
    _check("yolo .pt", _find_ultralytics)
    _check("imagenet", partial(_versions, "radedge[train]", "timm"))
    _check("cluster", partial(_versions, "radedge[cluster]", "distributed"))
    _check("plots", partial(_versions, "radedge[plot]", "matplotlib"))
    print(f"\ncache: {cache.folder()}")
    try:
        target = choose("auto", "auto")
    except DeviceError:
        print("default: no engine works here")
        raise typer.Exit(1) from None
    print(f"default: {target.engine} on {target.device}, unless `radedge compile` has found a faster engine")


def _check(name: str, probe: Callable[[], str]) -> None:
    try:
        print(f"  {name:<9} ok   {probe()}")
    except DeviceError as error:
        print(f"  {name:<9} no   {error}")


def _try_kernels(device: Device) -> str:
    from contextlib import closing

    from radedge.acceptance.suites import SUITES
    from radedge.cuda import nvrtc
    from radedge.cuda.gpu import Gpu
    from radedge.engines.selection import open_gpu

    with closing(Gpu(open_gpu(device.ordinal))) as gpu, gpu.in_use():
        for suite in SUITES.values():
            gpu.kernels(suite.source)
    return "compiled by NVRTC {}.{} and loaded".format(*nvrtc.version())


def _try_decoder(device: Device) -> str:
    from radedge.acceptance.report import find_decoder
    from radedge.cuda.jpeg2000 import open_decoder

    find_decoder(device)
    if (decoder := open_decoder(device.ordinal)) is None:
        raise DeviceError("the CPU will decode DBT slices.")
    decoder.close()
    return "nvImageCodec starts"


def _find_ultralytics() -> str:
    """Several distributions provide it."""
    return _versions("radedge[build]", *metadata.packages_distributions().get("ultralytics", ["ultralytics"]))


def _versions(extra: str, *packages: str) -> str:
    try:
        return ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    except metadata.PackageNotFoundError as error:
        raise DeviceError(f"{error.name} is not installed. Run: pip install '{extra}'.") from None
