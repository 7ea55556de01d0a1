"""Which device and engine to use, and why the others cannot be."""

from __future__ import annotations

import logging
import platform
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from radedge.cuda import driver, nvrtc
from radedge.engines.table import ENGINES, function
from radedge.errors import DeviceError, UsageError

log = logging.getLogger(__name__)

GPU_ENGINES = tuple(name for name, kind in ENGINES.items() if kind.cuda)
CPU_ENGINES = tuple(name for name, kind in ENGINES.items() if kind.host)

_INSTRUCTIONS = {
    "AVX2": {"avx2"},
    "AVX-512": {"avx512f"},
    "VNNI": {"avx512_vnni", "avx_vnni"},
    "BF16": {"avx512_bf16"},
    "AMX": {"amx_int8"},
}


class Place(NamedTuple):
    gpu: driver.Device | None
    engine: str

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu.ordinal}"

    @property
    def hardware(self) -> str:
        return cpu_name() if self.gpu is None else self.gpu.name


@cache
def cpu_info() -> tuple[str, str]:
    """The CPU's name and its flags, as far as the system tells them."""
    path = Path("/proc/cpuinfo")
    info = path.read_text() if path.exists() else ""
    named, flags = (
        re.search(r"model name\s*: (.+)", info),
        re.search(r"(?m)^(?:flags|Features)\s*: (.+)", info),
    )
    return named[1] if named else platform.machine(), flags[1] if flags else ""


def cpu_name() -> str:
    """With the instructions that decide its speed, since virtual machines name only the family."""
    name, flags = cpu_info()
    has = ", ".join(each for each, marks in _INSTRUCTIONS.items() if marks.intersection(flags.split()))
    return name + (f" ({has})" if has else "")


def ordinal_of(device: str) -> int:
    """Of the GPU that a device's name would take. Refuses a name that is no device's."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", device)
    if not match:
        raise UsageError(f"There is no device {device!r}. Choose from auto, cpu, cuda and cuda:N.")
    return int(match[1] or 0)


def choose(device: str, engine: str) -> Place:
    """Only ``auto`` falls back, and it says so if it passes over a GPU."""
    ordinal = ordinal_of(device)
    on_gpu, on_cpu = ([e for e in names if engine in ("auto", e)] for names in (GPU_ENGINES, CPU_ENGINES))
    if not on_gpu and not on_cpu:
        raise UsageError(f"There is no engine {engine!r}. Choose from auto, {', '.join(ENGINES)}.")
    if (device == "cpu" and not on_cpu) or (device.startswith("cuda") and not on_gpu):
        raise UsageError(f"The {engine} engine does not run on {device}. Leave out --engine or --device.")
    if device != "cpu" and on_gpu:
        try:
            gpu = driver.open_device(ordinal)
            nvrtc.version()
            return _first_working(gpu, on_gpu)
        except DeviceError as error:
            if device != "auto" or not on_cpu:
                raise DeviceError(f"Cannot use CUDA: {error} To run on the CPU, use --device cpu.") from None
            if Path("/dev/nvidiactl").exists() or Path("/etc/nv_tegra_release").exists():
                log.warning("Running on the CPU, as the GPU cannot be used: %s", error)
    return _first_working(None, on_cpu)


def describe(engine: str, gpu: driver.Device | None) -> str:
    """The library behind an engine, with its version. Raises ``DeviceError`` with what to install."""
    kind = ENGINES[engine]
    try:
        return str(function(kind.describe)(gpu))
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"{engine} cannot be imported ({error}). Run: pip install '{kind.install}'."
        ) from None


def _first_working(gpu: driver.Device | None, engines: list[str]) -> Place:
    faults: list[str] = []
    for engine in engines:
        try:
            describe(engine, gpu)
        except DeviceError as error:
            faults.append(str(error))
        else:
            if faults and ENGINES[engine].second_best:
                log.warning("Using the %s engine: %s", engine, " ".join(faults))
            return Place(gpu, engine)
    raise DeviceError(" ".join(faults))
