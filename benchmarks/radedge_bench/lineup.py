"""Who takes part on this machine, and who cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from radedge.engines.selection import CPU_ENGINES, ENGINES, GPU_ENGINES
from radedge.errors import DeviceError, UsageError
from radedge.execution.model import Model
from radedge.system.cores import cpu_name

OURS, EAGER = "radedge", "eager"
TUNED = "graphs", "compiled"


class Entry(NamedTuple):
    kind: str
    precision: str
    engine: str = ""
    missing: str = ""
    """Why it cannot run here."""

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.kind, self.engine, self.precision)))

    def matches(self, terms: str) -> bool:
        """``compiled-fp16,radedge`` is the compiled peer in FP16, and every radedge."""
        words = {*self.name.split("-"), "all"}
        return any(words.issuperset(term.strip().split("-")) for term in terms.lower().split(","))


def headline(model: Model) -> Entry:
    """What the other commands would run, given the same options."""
    return Entry(OURS, model.provenance.precision, model.provenance.engine)


def lineup(model: Model, engine: str, precision: str) -> list[Entry]:
    """A named precision narrows all but the baseline, and a named engine narrows radedge."""
    gpu = model.target.gpu
    ours = [entry for entry in _ours(model) if engine in ("auto", entry.engine)]
    others = [entry for entry in (*_peers(model), *ours) if precision in ("auto", entry.precision)]
    # By default PyTorch runs a GPU's convolutions in TF32.
    baseline = Entry(EAGER, "tf32" if gpu and gpu.capability >= (8, 0) else "fp32")
    return list(dict.fromkeys([baseline, *others, headline(model)]))


def check_terms(entries: Sequence[Entry], option: str, terms: str) -> None:
    for term in filter(None, terms.split(",")):
        if term != "none" and not any(entry.matches(term) for entry in entries):
            names = ", ".join(entry.name for entry in entries)
            raise UsageError(f"{option} {term} names no contender. Use words from these: {names}.")


def _ours(model: Model) -> Iterator[Entry]:
    gpu = model.target.gpu
    for engine in GPU_ENGINES if gpu else CPU_ENGINES:
        try:
            ENGINES[engine].describe(gpu)
        except DeviceError as error:
            yield Entry(OURS, headline(model).precision, engine, str(error))
            continue
        for precision in model.bundle.manifest.variants:
            if precision == "fp32" or ENGINES[engine].accelerates(gpu, precision):
                yield Entry(OURS, precision, engine)


def _peers(model: Model) -> Iterator[Entry]:
    gpu, manifest = model.target.gpu, model.bundle.manifest
    floats = ["fp32", *["fp16"] * bool(gpu)]
    if ("bf16" in manifest.variants and gpu.capability >= (8, 0)) if gpu else "BF16" in cpu_name():
        floats.append("bf16")
    for kind in TUNED if gpu else ("compiled",):
        yield from (Entry(kind, precision) for precision in floats)
    missing = _absent("onnxruntime") or (_without_cuda_provider() if gpu else "")
    for precision in ("fp32", "fp16" if gpu else "int8"):
        if precision in manifest.variants:
            yield Entry("onnxruntime", precision, missing=missing)
    if manifest.pipeline == "dbt":
        missing = _absent("ultralytics") or _absent("tensorrt" if gpu else "openvino")
        yield from (Entry("ultralytics", precision, missing=missing) for precision in floats[:2])


def _absent(module: str) -> str:
    return "" if find_spec(module) else f"{module} is not installed."


def _without_cuda_provider() -> str:
    from radedge_calibration.graphs import import_onnxruntime

    present = "CUDAExecutionProvider" in import_onnxruntime().get_available_providers()
    return "" if present else "ONNX Runtime has no CUDA provider. Install onnxruntime-gpu."
