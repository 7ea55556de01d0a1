"""``radedge doctor --test``: every check for every engine and precision, and one report of them."""

from __future__ import annotations

import json
import os
import platform
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from importlib import import_module
from pathlib import Path
from typing import Any

from radedge._version import __version__
from radedge.acceptance import checks
from radedge.acceptance.suites import suite_of
from radedge.acceptance.timing import latency, power
from radedge.bundle import Bundle
from radedge.bundle.folder import DEMO_DBT, DEMO_ULTRASOUND, REMEDIES, installed
from radedge.cuda import nvrtc
from radedge.cuda.driver import Device
from radedge.engines import selection
from radedge.engines.base import Target, hardware_of
from radedge.errors import DeviceError, RadedgeError, UnavailableError
from radedge.pipelines.loading import load
from radedge.system.cores import cpu_name
from radedge.system.files import create

PASSED, FAILED, NOT_CHECKED, MEASURED = "passed", "failed", "not checked", "measured"

Row = dict[str, Any]


class AcceptanceTest:
    """The report is written as each check starts, so after a crash it names the one that was running."""

    def __init__(self, path: Path, show: Callable[[Row], None]) -> None:
        self._path, self._show = path, show
        self._rows: list[Row] = []
        self._report: Row = {
            "status": "incomplete",
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "radedge": __version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "cpu": cpu_name(),
            "gpu": None,
            "bundles": {},
            "checks": self._rows,
        }

    def run(self, device: str, engine: str, paths: Sequence[Path]) -> Counter[str]:
        """How many checks had each status. With no ``paths``, it takes the demo bundles."""
        on_gpu, on_cpu = selection.engines_for(device, engine)
        demos = [DEMO_ULTRASOUND, *filter(installed, [DEMO_DBT])]
        bundles = [Bundle.open(path) for path in paths or map(Path, demos)]
        self._report["bundles"] = {bundle.manifest.name: bundle.hash for bundle in bundles}
        if not paths and not installed(DEMO_DBT):
            with self._check("bundle", bundle=DEMO_DBT):
                raise UnavailableError(f"it is not installed. {REMEDIES[DEMO_DBT]}")
        gpu = self._open(selection.ordinal_of(device), required=not on_cpu) if on_gpu else None
        if gpu:
            with self._check("all kernels") as row:
                row["detail"] = checks.every_kernel(gpu)
            with self._check("GPU decoding") as row:
                find_decoder(gpu)
                row["detail"] = checks.decoding(gpu)
        with ExitStack() as stack:
            if not gpu:  # On the CPU a cached plan is trusted to give the answers that it once gave.
                stack.enter_context(_empty_cache())
            for each in on_gpu if gpu else on_cpu:
                self._engine(Target(gpu, each), bundles, required=engine != "auto")
        for name in (bundle.manifest.name for bundle in bundles):
            if not any(row.get("bundle") == name and row["status"] != NOT_CHECKED for row in self._rows):
                with self._check("any engine", bundle=name):
                    raise DeviceError("no engine could run it. Install one of those named above.")
        counts = Counter(row["status"] for row in self._rows)
        self._report["status"] = FAILED if counts[FAILED] else PASSED
        self._write()
        return counts

    def _open(self, ordinal: int, *, required: bool) -> Device | None:
        with self._check("GPU") as row:
            try:
                gpu = selection.open_gpu(ordinal)
            except DeviceError as error:
                raise (DeviceError if required or selection.has_gpu(error) else UnavailableError)(
                    error
                ) from None
            row["detail"] = hardware_of(gpu)
            self._report["gpu"] = {
                "name": gpu.name,
                "capability": "{}.{}".format(*gpu.capability),
                "sms": gpu.processors,
                "memory_mib": gpu.memory_bytes >> 20,
                "driver_cuda": "{}.{}".format(*gpu.cuda_version),
                "nvrtc": "{}.{}".format(*nvrtc.version()),
            }
            return gpu
        return None

    def _engine(self, target: Target, bundles: Sequence[Bundle], *, required: bool) -> None:
        with self._check("import", engine=target.engine.name) as row:
            try:
                row["detail"] = target.describe()
            except UnavailableError as error:
                raise (DeviceError if required else UnavailableError)(error) from None
        if row["status"] == PASSED:
            for bundle in bundles:
                for precision in bundle.manifest.variants:
                    self._variant(target, bundle, precision)

    def _variant(self, target: Target, bundle: Bundle, precision: str) -> None:
        subject = {"engine": target.engine.name, "bundle": bundle.manifest.name, "precision": precision}
        with self._check("known answers", **subject) as row:
            if precision != "fp32" and not target.accelerates(precision):
                raise UnavailableError(
                    f"{target.engine} gains nothing from {precision} here, so auto never takes it."
                )
            free = _free_memory(target.gpu)
            model = load(
                bundle, target.device, precision, engine=target.engine.name, as_published=True, any_image=True
            )
            row["detail"] = f"gate: {model.provenance.gate}"
        if row["status"] != PASSED:
            return
        with model, power(target.gpu) as watts:
            with self._check("latency", MEASURED, **subject) as row:
                row["figures"] = {**latency(model), "input": suite_of(bundle).phantoms[0].shape}
            with self._check("power", MEASURED, **subject) as row:
                row["figures"] = {f"{rail}_w": value for rail, value in watts().items()}
            with self._check("memory", MEASURED, **subject) as row:
                row["figures"] = {"process_mib": _resident_memory() >> 20}
                if target.gpu:
                    row["figures"]["gpu_mib"] = (free - _free_memory(target.gpu)) >> 20
            with self._check("changing sizes", **subject) as row:
                row["detail"] = checks.changing_sizes(model)
        if target.gpu:
            with self._check("kernels", **subject) as row:
                row["detail"] = checks.kernels(bundle, precision, target)
            if precision == "fp16":
                with self._check("overflow", **subject) as row:
                    row["detail"] = checks.overflow(bundle, target)

    @contextmanager
    def _check(self, name: str, success: str = PASSED, **subject: str) -> Iterator[Row]:
        """Gives the check's row. An exception ends that check alone."""
        self._rows.append(row := {"check": name, **subject, "status": "running"})
        self._write()
        try:
            yield row
            row["status"] = success
        except Exception as error:
            row["status"] = NOT_CHECKED if isinstance(error, UnavailableError) else FAILED
            row["detail"] = str(error) if isinstance(error, RadedgeError) else repr(error)
        self._show(row)

    def _write(self) -> None:
        with create(self._path) as file:
            file.write(
                json.dumps(self._report, indent=2, ensure_ascii=False).encode(errors="replace") + b"\n"
            )


def find_decoder(gpu: Device) -> None:
    """Raises ``DeviceError`` with the nvImageCodec that suits this driver, unless one imports."""
    package = "radedge[nvimgcodec]"
    if gpu.cuda_version < (13, 0):
        package = "radedge[nvimgcodec-jetpack6]" if gpu.integrated else "nvidia-nvimgcodec-cu12[nvjpeg2k]"
    try:
        import_module("nvidia.nvimgcodec")
    except (ImportError, OSError) as error:
        fault = UnavailableError if isinstance(error, ModuleNotFoundError) else DeviceError
        raise fault(
            f"nvImageCodec cannot be imported ({error}), so the CPU will decode DBT slices. "
            f"Run: pip install '{package}'."
        ) from None


@contextmanager
def _empty_cache() -> Iterator[None]:
    before = os.environ.get("RADEDGE_CACHE", "")
    with tempfile.TemporaryDirectory() as os.environ["RADEDGE_CACHE"]:
        try:
            yield
        finally:
            os.environ["RADEDGE_CACHE"] = before


def _free_memory(gpu: Device | None) -> int:
    if gpu is None:
        return 0
    with gpu.current():
        return gpu.free_memory()


def _resident_memory() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        raise UnavailableError("this system has no /proc.") from None
