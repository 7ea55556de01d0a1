"""Which device, engine and precision to use, and why the others cannot be used."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from radedge._version import __version__
from radedge.bundle import Bundle
from radedge.bundle.manifest import LOWER, PRECISIONS, Manifest
from radedge.cuda import driver, nvrtc
from radedge.engines.base import Engine, Target
from radedge.engines.native import Native
from radedge.engines.openvino import OpenVino
from radedge.engines.tensorrt import TensorRt
from radedge.engines.torch import Torch
from radedge.errors import DeviceError, UnavailableError, UsageError
from radedge.system.cache import Entry, key_of

log = logging.getLogger(__name__)

T = TypeVar("T")

# In the order that `auto` tries them until `radedge compile` has timed them. The native engine is before
# TensorRT since it builds in seconds, and TensorRT's licence bars medical use without an agreement.
ENGINES: dict[str, Engine] = {each.name: each for each in (Native(), TensorRt(), OpenVino(), Torch())}
GPU_ENGINES = tuple(name for name, engine in ENGINES.items() if engine.on_gpu)
CPU_ENGINES = tuple(name for name, engine in ENGINES.items() if engine.on_cpu)


def ordinal_of(device: str) -> int:
    """Of the GPU that a device's name would take. Refuses a name that is no device's."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", device)
    if not match:
        raise UsageError(f"There is no device {device!r}. Choose from auto, cpu, cuda and cuda:N.")
    return int(match[1] or 0)


def choose(device: str, engine: str) -> Target:
    """The first engine that imports."""
    return first_working(device, engine, lambda target: target)


def first_working(
    device: str,
    engine: str | Engine,
    start: Callable[[Target], T],
    arrange: Callable[[list[Target]], list[Target]] = list,
) -> T:
    """What ``start`` gives at the first target where it raises no ``DeviceError``.

    ``arrange`` puts one device's targets in order. Only ``auto`` falls back, and it says why.
    """
    if isinstance(engine, Engine):
        wants_gpu = engine.on_gpu and device != "cpu"
        return start(Target(driver.open_device(ordinal_of(device)) if wants_gpu else None, engine))
    on_gpu, on_cpu = engines_for(device, engine)
    if on_gpu:
        gpu = None
        try:
            gpu = open_gpu(ordinal_of(device))
            return _first_of(arrange([Target(gpu, each) for each in on_gpu]), start)
        except DeviceError as error:
            if not on_cpu:
                raise type(error)(f"Cannot use CUDA: {error} To run on the CPU, use --device cpu.") from None
            if gpu or has_gpu(error):
                log.warning("Running on the CPU, as the GPU cannot be used: %s", error)
    return _first_of(arrange([Target(None, each) for each in on_cpu]), start)


def engines_for(device: str, engine: str) -> tuple[list[Engine], list[Engine]]:
    """Those that the two options allow on a GPU, and on the CPU."""
    ordinal_of(device)
    if engine == "auto":
        on_gpu, on_cpu = [ENGINES[name] for name in GPU_ENGINES], [ENGINES[name] for name in CPU_ENGINES]
    elif named := ENGINES.get(engine):
        on_gpu, on_cpu = [named] if named.on_gpu else [], [named] if named.on_cpu else []
    else:
        raise UsageError(f"There is no engine {engine!r}. Choose from auto, {', '.join(ENGINES)}.")
    on_gpu, on_cpu = [] if device == "cpu" else on_gpu, [] if device.startswith("cuda") else on_cpu
    if not on_gpu and not on_cpu:
        raise UsageError(f"The {engine} engine does not run on {device}. Leave out --engine or --device.")
    return on_gpu, on_cpu


def open_gpu(ordinal: int) -> driver.Device:
    """A GPU whose driver can load what the installed NVRTC compiles."""
    gpu = driver.open_device(ordinal)
    (compiler, _), (major, minor) = nvrtc.version(), gpu.cuda_version
    if compiler > major:
        remedy = "Install JetPack 6.1 or later" if driver.is_jetson(gpu) else "Install driver 580 or later"
        if major == 12:
            remedy = "Run: pip install 'radedge[cuda12]'"
        raise DeviceError(
            f"the driver supports CUDA {major}.{minor}, and cannot load code from the installed "
            f"CUDA {compiler} packages. {remedy}."
        )
    return gpu


def has_gpu(error: DeviceError) -> bool:
    """After ``open_gpu`` has failed: whether the machine has a GPU all the same."""
    files = "/dev/nvidiactl", "/etc/nv_tegra_release"
    return not isinstance(error, UnavailableError) or any(Path(name).exists() for name in files)


def arranged(bundle: Bundle, wanted: str, targets: list[Target]) -> list[Target]:
    """One device's engines, in the order to try them.

    The fastest on record is first. One that lacks the precision is left out if another has it, and
    one on which that precision failed its gate is last.
    """
    able = [target for target in targets if wanted != "int8" or target.engine.int8] or targets
    variant = bundle.manifest.variants.get(wanted)

    def rank(target: Target) -> tuple[bool, bool]:
        failed = variant is not None and variant.gate_on(*target.where) == "failed"
        return failed, recorded(bundle, wanted, target) is None

    return sorted(able, key=rank)


def record(bundle: Bundle, wanted: str, target: Target, precision: str) -> bool:
    """Notes the fastest way to run ``wanted``, which may be ``auto``. False if the cache is not writable."""
    content = [target.engine.name, target.describe(), precision]
    return _entry(bundle, wanted, target).write(json.dumps(content).encode())


def recorded(bundle: Bundle, wanted: str, target: Target) -> str | None:
    """The precision that was fastest, if that was on this engine as it is now installed."""
    if content := _entry(bundle, wanted, target).read():
        engine, library, precision = json.loads(content)
        with suppress(DeviceError):  # It is reported if this engine's turn comes.
            if engine == target.engine.name and library == target.describe():
                return str(precision)
    return None


def candidates(
    bundle: Bundle, wanted: str, target: Target, *, mode: str | None = None, timed: bool = True
) -> list[str]:
    """In the order to try them. For ``auto``: those that passed their gate, fastest first, then FP32.

    If a ``mode`` was asked for, ``auto`` takes only those that passed in it.
    Unless ``timed`` is off, the one that `compile` recorded comes first.
    """
    variants, where = bundle.manifest.variants, target.where
    if wanted == "auto":
        speeds = {
            name: variants[name].speed_up_on(*where)
            for name in LOWER
            if name in variants
            and variants[name].gate_on(*where, mode) == "passed"
            and target.accelerates(name)
        }
        order = list(speeds)
        if all(speeds.values()):  # Speeds from another machine say little.
            order.sort(key=lambda name: -(speeds[name] or 0))
        elif target.gpu and "int8" in order and _is_mixed(bundle.manifest):
            order.sort(key=lambda name: name == "int8")
        usable = [*(name for name in order if (speed := speeds[name]) is None or speed > 1), "fp32"]
        fastest = recorded(bundle, wanted, target) if timed else None
        return sorted(usable, key=lambda name: name != fastest)
    check_engine(target, wanted)
    if wanted not in variants:
        choices = ", ".join(["auto", *variants])
        remedy = ", or add it with `radedge calibrate`" if wanted in PRECISIONS else ""
        raise UsageError(f"{bundle.path}: the bundle has no {wanted} variant. Choose from {choices}{remedy}.")
    if (gate := variants[wanted].gate_on(*where)) not in ("passed", "reference"):
        log.warning(
            "%s has not been shown to agree with fp32 (gate: %s): boxes, words and classes may differ.",
            wanted,
            gate,
        )
    return [wanted]


def check_engine(target: Target, precision: str) -> None:
    if precision == "int8" and not target.engine.int8:
        other = next(each for each in ENGINES.values() if each.int8 and each.on_gpu == bool(target.gpu))
        raise UsageError(
            f"The {target.engine} engine does not run INT8. Use --engine {other}, or another --precision."
        )


def _first_of(targets: list[Target], start: Callable[[Target], T]) -> T:
    broken: list[str] = []
    absent: list[str] = []
    for target in targets:
        try:
            target.describe()
            started = start(target)
        except DeviceError as error:
            (absent if isinstance(error, UnavailableError) else broken).append(str(error))
            continue
        engine = target.engine
        if broken or (absent and (engine.last_resort or engine.caution)):
            log.warning(
                "Using the %s engine: %s", engine, " ".join([*broken, *absent, engine.caution]).strip()
            )
        return started
    raise (DeviceError if broken else UnavailableError)(" ".join(broken + absent))


def _entry(bundle: Bundle, wanted: str, target: Target) -> Entry:
    """By the graphs, so that a new lexicon or gate report keeps it. Gates are read on every load."""
    files = bundle.manifest.files
    graphs = sorted(
        files[path] for each in bundle.manifest.variants.values() for path in each.graphs.values()
    )
    cuda = target.gpu and (target.gpu.cuda_version, nvrtc.version())
    return Entry("fastest", key_of(graphs, wanted, target.hardware, cuda, __version__))


def _is_mixed(manifest: Manifest) -> bool:
    """Whether a GPU runs so much of the INT8 variant in FP32 that it loses to 16 bits."""
    share = manifest.variants["int8"].calibration.get("share")
    narrowed = all(manifest.narrows("int8", stage) for stage in manifest.graphs)
    return isinstance(share, float) and share < 0.9 and not narrowed
