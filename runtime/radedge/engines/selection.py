"""Which device and engine to use, and why the others cannot be."""

from __future__ import annotations

import json
import logging
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from radedge._version import __version__
from radedge.bundle import Bundle
from radedge.bundle.manifest import LOWER, PRECISIONS, Manifest, Variant
from radedge.cuda import driver, nvrtc
from radedge.engines.table import ENGINES, function, kind_of
from radedge.errors import DeviceError, UnavailableError, UsageError
from radedge.system.cache import Entry, key_of

log = logging.getLogger(__name__)

T = TypeVar("T")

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
        """With the number of SMs, since every Orin module has the same name."""
        return cpu_name() if self.gpu is None else f"{self.gpu.name}, {self.gpu.processors} SMs"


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
    """The first engine that imports."""
    return first_working(device, engine, lambda place: place)


def first_working(
    device: str,
    engine: str,
    start: Callable[[Place], T],
    arrange: Callable[[list[Place]], list[Place]] = list,
) -> T:
    """What ``start`` gives at the first place where it raises no ``DeviceError``.

    ``arrange`` puts one device's places in order. Only ``auto`` falls back, and it says why.
    """
    on_gpu, on_cpu = engines_for(device, engine)
    if on_gpu:
        gpu = None
        try:
            gpu = open_gpu(ordinal_of(device))
            return _first_of(arrange([Place(gpu, name) for name in on_gpu]), start)
        except DeviceError as error:
            if not on_cpu:
                raise type(error)(f"Cannot use CUDA: {error} To run on the CPU, use --device cpu.") from None
            if gpu or has_gpu(error):
                log.warning("Running on the CPU, as the GPU cannot be used: %s", error)
    return _first_of(arrange([Place(None, name) for name in on_cpu]), start)


def engines_for(device: str, engine: str) -> tuple[list[str], list[str]]:
    """Those that the two options allow on a GPU, and on the CPU."""
    ordinal_of(device)
    if engine == "auto":
        on_gpu, on_cpu = list(GPU_ENGINES), list(CPU_ENGINES)
    elif kind := ENGINES.get(engine):
        on_gpu, on_cpu = [engine] if kind.cuda else [], [engine] if kind.host else []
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


def describe(engine: str, gpu: driver.Device | None) -> str:
    """The library behind an engine, with its version. Raises ``DeviceError`` with what to install."""
    kind = ENGINES[engine]
    try:
        return str(function(kind.describe)(gpu))
    except (ImportError, OSError) as error:
        fault = UnavailableError if isinstance(error, ModuleNotFoundError) else DeviceError
        raise fault(f"{engine} cannot be imported ({error}). Run: pip install '{kind.install}'.") from None


def _first_of(places: list[Place], start: Callable[[Place], T]) -> T:
    broken: list[str] = []
    absent: list[str] = []
    for place in places:
        try:
            describe(place.engine, place.gpu)
            started = start(place)
        except DeviceError as error:
            (absent if isinstance(error, UnavailableError) else broken).append(str(error))
            continue
        kind = ENGINES[place.engine]
        if broken or (absent and (kind.second_best or kind.caution)):
            log.warning(
                "Using the %s engine: %s", place.engine, " ".join([*broken, *absent, kind.caution]).strip()
            )
        return started
    raise (DeviceError if broken else UnavailableError)(" ".join(broken + absent))


WITHOUT_INT8 = tuple(name for name, kind in ENGINES.items() if not kind.int8)


def arranged(bundle: Bundle, wanted: str, places: list[Place]) -> list[Place]:
    """One device's engines, in the order to try them.

    The fastest on record is first. One that lacks the precision is left out if another has it, and
    one on which that precision failed its gate is last.
    """
    able = [place for place in places if wanted != "int8" or kind_of(place.engine).int8] or places
    variant = bundle.manifest.variants.get(wanted)

    def rank(place: Place) -> tuple[bool, bool]:
        failed = variant is not None and variant.gate_on(place.engine, place.hardware) == "failed"
        return failed, recorded(bundle, wanted, place) is None

    return sorted(able, key=rank)


def record(bundle: Bundle, wanted: str, place: Place, precision: str) -> bool:
    """Notes the fastest way to run ``wanted``, which may be ``auto``. False if the cache is not writable."""
    content = [place.engine, describe(place.engine, place.gpu), precision]
    return _entry(bundle, wanted, place).write(json.dumps(content).encode())


def recorded(bundle: Bundle, wanted: str, place: Place) -> str | None:
    """The precision that was fastest, if that was on this engine as it is now installed."""
    if content := _entry(bundle, wanted, place).read():
        engine, library, precision = json.loads(content)
        with suppress(DeviceError):  # It is reported if this engine's turn comes.
            if engine == place.engine and library == describe(engine, place.gpu):
                return str(precision)
    return None


def _entry(bundle: Bundle, wanted: str, place: Place) -> Entry:
    """By the graphs, so that a new lexicon or gate report keeps it. Gates are read on every load."""
    files = bundle.manifest.files
    graphs = sorted(
        files[path] for each in bundle.manifest.variants.values() for path in each.graphs.values()
    )
    cuda = place.gpu and (place.gpu.cuda_version, nvrtc.version())
    return Entry("fastest", key_of(graphs, wanted, place.hardware, cuda, __version__))


def candidates(
    bundle: Bundle, wanted: str, place: Place, *, region: bool = False, timed: bool = True
) -> list[str]:
    """In the order to try them. For ``auto``: those that passed their gate, fastest first, then FP32.

    If DBT's ``region`` was asked for, ``auto`` takes only those that passed with it.
    Unless ``timed`` is off, the one that `compile` recorded comes first.
    """
    variants, where = bundle.manifest.variants, (place.engine, place.hardware)
    if wanted == "auto":
        verdict = Variant.region_gate_on if region else Variant.gate_on
        speeds = {
            name: variants[name].speed_up_on(*where)
            for name in LOWER
            if name in variants and verdict(variants[name], *where) == "passed" and accelerates(place, name)
        }
        order = list(speeds)
        if all(speeds.values()):  # Speeds from another machine say little.
            order.sort(key=lambda name: -(speeds[name] or 0))
        elif place.gpu and "int8" in order and _is_mixed(bundle.manifest):
            order.sort(key=lambda name: name == "int8")
        usable = [*(name for name in order if (speed := speeds[name]) is None or speed > 1), "fp32"]
        fastest = recorded(bundle, wanted, place) if timed else None
        return sorted(usable, key=lambda name: name != fastest)
    check_engine(place, wanted)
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


def _is_mixed(manifest: Manifest) -> bool:
    """Whether a GPU runs so much of the INT8 variant in FP32 that it loses to 16 bits."""
    share = manifest.variants["int8"].calibration.get("share")
    narrowed = all(manifest.narrows("int8", stage) for stage in manifest.graphs)
    return isinstance(share, float) and share < 0.9 and not narrowed


def check_engine(place: Place, precision: str) -> None:
    if precision == "int8" and place.engine in WITHOUT_INT8:
        other = next(
            name for name, kind in ENGINES.items() if kind.int8 and (kind.cuda if place.gpu else kind.host)
        )
        raise UsageError(
            f"The {place.engine} engine does not run INT8. Use --engine {other}, or another --precision."
        )


def accelerates(place: Place, precision: str) -> bool:
    """Whether the engine has faster arithmetic here for a lower precision."""
    kind = kind_of(place.engine)
    if place.gpu is None:
        return bool(kind.host_gains and function(kind.host_gains)(precision))
    if precision == "bf16":
        return place.gpu.capability >= (8, 0) and place.gpu.capability not in kind.without_bf16
    return precision == "fp16" or kind.int8
