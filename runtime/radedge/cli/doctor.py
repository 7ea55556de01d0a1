"""``radedge doctor``."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from itertools import count
from typing import TYPE_CHECKING

import typer

from radedge._version import __version__
from radedge.errors import DeviceError

if TYPE_CHECKING:
    from radedge.cuda.driver import Device


def doctor() -> None:
    """Say which devices and engines work here. It names what to install for the rest."""
    from radedge import cache
    from radedge.cuda import driver
    from radedge.engines.choice import CPU_ENGINES, GPU_ENGINES, choose, cpu_name, describe

    print(
        f"radedge {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    print(f"\ncpu: {cpu_name()}, {os.cpu_count()} threads")
    for engine in CPU_ENGINES:
        _check(engine, partial(describe, engine, None))
    for ordinal in count():
        try:
            gpu = driver.open_device(ordinal)
        except DeviceError as error:
            if ordinal == 0:
                print(f"\ncuda: not available: {error}")
            break
        print("\ncuda:{}: {}, sm_{}{}".format(ordinal, gpu.name, *gpu.capability))
        _check("kernels", partial(_try_kernels, gpu))
        _check("jpeg2000", partial(_try_decoder, gpu))
        for engine in GPU_ENGINES:
            _check(engine, partial(describe, engine, gpu))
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
        place = choose("auto", "auto")
    except DeviceError:
        print("default: no engine works here")
        raise typer.Exit(1) from None
    print(f"default: {place.engine} on {place.device}")


def _check(name: str, probe: Callable[[], str]) -> None:
    try:
        print(f"  {name:<9} ok   {probe()}")
    except DeviceError as error:
        print(f"  {name:<9} no   {error}")


def _try_kernels(device: Device) -> str:
    from contextlib import closing

    from radedge.cuda import nvrtc
    from radedge.cuda.gpu import Gpu
    from radedge.dbt import cuda_steps as dbt
    from radedge.radformer import cuda_steps as radformer

    with closing(Gpu(device)) as gpu, gpu.in_use():
        gpu.kernels(radformer.SOURCE)
        gpu.kernels(dbt.SOURCE)
    return "compiled by NVRTC {}.{} and loaded".format(*nvrtc.version())


def _try_decoder(device: Device) -> str:
    from radedge.cuda.jpeg2000 import open_decoder

    if open_decoder(device.ordinal) is None:
        raise DeviceError("the CPU will decode DBT slices.")
    return "nvImageCodec starts"


def _find_ultralytics() -> str:
    """Several distributions provide it."""
    return _versions("radedge[build]", *metadata.packages_distributions().get("ultralytics", ["ultralytics"]))


def _versions(extra: str, *packages: str) -> str:
    try:
        return ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    except metadata.PackageNotFoundError as error:
        raise DeviceError(f"{error.name} is not installed. Run: pip install '{extra}'.") from None
