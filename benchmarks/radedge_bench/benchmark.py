"""One run of ``radedge bench``: its inputs, its contenders, and its measurements, the most useful first."""

from __future__ import annotations

import logging
import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import torch

from radedge._version import __version__
from radedge.engines.selection import CPU_ENGINES, ENGINES, GPU_ENGINES
from radedge.engines.torch.program import true_precision
from radedge.errors import DeviceError, UsageError
from radedge.execution.model import MAX_BATCH, Model
from radedge.pipelines.base import pipeline_of
from radedge.system.cores import cpu_name, usable_cores
from radedge_bench.contender import EAGER, OURS, TUNED, Contender, Job, Json, Workload
from radedge_bench.figures import WORKLOADS, figures
from radedge_bench.trials import Trials
from radedge_bench.tuned import TYPES

log = logging.getLogger(__name__)

_GPU_STREAM = 0.5  # Seconds a turn: long beside the time to fill and drain the stream.
_LIBRARIES = (
    "torch",
    "triton",
    "onnx",
    "openvino",
    "nncf",
    "ultralytics",
    "tensorrt",
    "nvidia-cudnn",
    "nvidia-nvimg",
)


@dataclass(frozen=True)
class Options:
    engine: str
    precision: str
    only: str
    skip: str
    start_up: str | None
    runs: int | None
    budget: float | None
    patience: float | None
    batches: Sequence[int]
    nvtx: bool


class Benchmark:
    """It needs the model only while it is made: each contender loads its own."""

    def __init__(self, model: Model, inputs: Sequence[Path], options: Options) -> None:
        gpu, self._options, self._bundle = model.target.gpu, options, model.bundle
        pipeline, self._chosen = pipeline_of(model.bundle), _chosen(model)
        if pipeline.name not in WORKLOADS:
            raise UsageError(f"{model.bundle.path}: there is no baseline for the {pipeline.name} pipeline.")
        self._workload = workload = WORKLOADS[pipeline.name]
        contenders = _contenders(model, workload, options.engine, options.precision)
        _check(model, options)
        for option in ("only", "skip", "start_up"):
            _check_terms(contenders, f"--{option.replace('_', '-')}", getattr(options, option) or "")
        contenders = [
            each for each in contenders if each.matches(options.only) and not each.matches(options.skip)
        ]
        if all(contender.missing for contender in contenders):
            raise UsageError("No contender is left that can run here. Change --only or --skip.")
        self._runs, unit = options.runs or workload.runs[bool(gpu)], workload.unit
        items, self._failures = workload.inputs(model, inputs, self._runs)
        if not items:
            raise UsageError(f"{inputs[0]}: no {unit} to time. Give {workload.wanted}.")
        threads = min(torch.get_num_threads(), usable_cores())  # Physical cores, as OpenVINO takes.
        self._job = Job(
            model.bundle.path, model.target.device, threads, items, workload.options(model), options.nvtx
        )
        self.trials = Trials(workload.program, self._job, contenders, gpu)
        mode = pipeline.mode(self._job.options)
        for each in self.trials.all:
            if each.contender.kind == OURS:
                variant = model.bundle.manifest.variants[each.contender.precision]
                each.figures["gate"] = variant.gate_on(each.contender.engine, model.target.hardware, mode)
        self._peaks: dict[str, float] = {}
        self._facts = (
            model.provenance.to_dict() | workload.facts(self._job) | {"machine": _machine(model, threads)}
        )
        self._facts |= {"unit": unit, f"{unit}s": len(items), "runs": self._runs, "complete": False}

    @property
    def failed(self) -> bool:
        """Whether an input has, or radedge itself. A peer's failure is only a finding."""
        return self._failures > 0 or any(c.failure and c.contender.kind == OURS for c in self.trials.all)

    def run(self, progress: Callable[[Callable[[], Json]], None]) -> Json:
        """``progress`` is offered the report after each step."""
        trials, options, job, workload = self.trials, self._options, self._job, self._workload

        def done() -> None:
            progress(self.report)

        with closing(trials):
            done()  # A file that cannot be written is found now.
            trials.get_ready(options.patience)
            log.info("Timing %d runs", self._runs)
            trials.time_runs(self._runs, workload.gpu_turn if job.on_gpu else 1, options.budget, done)
            trials.choose_reference(len(job.inputs))
            done()
            log.info("Measuring throughput, peak rates and start-up")
            if workload.streams:
                batches = sorted({1, *(options.batches or ([8, 32] if job.on_gpu else [8]))})
                frames, seconds = -(-min(self._runs, 16) // 2), _GPU_STREAM if job.on_gpu else 0
                trials.stream(batches, frames, seconds, options.patience)
            for each in trials.active:
                if each.contender == self._chosen:
                    each.figures |= {name: each.ask(name) for name in workload.further}
            trials.stop()
            done()
            terms = f"{OURS}-{self._chosen.engine}" if options.start_up is None else options.start_up
            for each in trials.all:
                if each.runs and each.contender.matches(terms) and not each.contender.defaults:
                    trials.time_start_up(each, options.patience)
                    done()
        ours = {each.contender.precision for each in trials.all if each.contender.kind == OURS and each.runs}
        self._peaks, self._facts["complete"] = peak_rates(job.device, sorted(ours)), True
        done()
        return self.report()

    def report(self) -> Json:
        return self._facts | figures(self.trials, self._bundle, self._peaks)


def peak_rates(device: str, precisions: Iterable[str]) -> dict[str, float]:
    """Operations a second in large matrix products, and ``bytes`` a second in reading more than any cache."""
    on_gpu = device != "cpu"
    side, large = 4096 if on_gpu else 1024, torch.ones(1 << (28 if on_gpu else 27), device=device)
    rates = {"bytes": large.nbytes / _quickest(large.sum, device)}
    with true_precision():
        for precision in precisions:
            rates[precision] = (
                2 * side**3 / min(_quickest(f, device) for f in _products(side, precision, device))
            )
    return rates


def _check(model: Model, options: Options) -> None:
    try:
        ENGINES["torch"].describe(model.target.gpu)
    except DeviceError as error:
        raise DeviceError(f"The baseline cannot run on {model.target.device}: {error}") from None
    for batch in options.batches:
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"A batch of {batch} cannot be run. Choose from 1 to {MAX_BATCH}.")
    if options.nvtx and not torch.version.cuda:
        raise UsageError("--nvtx needs a CUDA build of PyTorch. Install one, or use --trace.")


def _chosen(model: Model) -> Contender:
    """What the other commands would run, given the same options."""
    return Contender(OURS, model.provenance.precision, model.provenance.engine)


def _contenders(model: Model, workload: Workload, engine: str, precision: str) -> list[Contender]:
    """A named precision narrows all but the baseline, and a named engine narrows radedge."""
    gpu = model.target.gpu
    ours = [contender for contender in _ours(model) if engine in ("auto", contender.engine)]
    others = [
        contender
        for contender in (*_peers(model, workload), *ours)
        if precision in ("auto", contender.precision)
    ]
    # By default PyTorch runs a GPU's convolutions in TF32.
    baseline = Contender(EAGER, "tf32" if gpu and gpu.capability >= (8, 0) else "fp32")
    return list(dict.fromkeys([baseline, *others, _chosen(model), _chosen(model)._replace(defaults=True)]))


def _check_terms(contenders: Sequence[Contender], option: str, terms: str) -> None:
    for term in filter(None, terms.split(",")):
        if term != "none" and not any(contender.matches(term) for contender in contenders):
            names = ", ".join(contender.name for contender in contenders)
            raise UsageError(f"{option} {term} names no contender. Use words from these: {names}.")


def _ours(model: Model) -> Iterator[Contender]:
    gpu = model.target.gpu
    for engine in GPU_ENGINES if gpu else CPU_ENGINES:
        try:
            ENGINES[engine].describe(gpu)
        except DeviceError as error:
            yield Contender(OURS, _chosen(model).precision, engine, str(error))
            continue
        for precision in model.bundle.manifest.variants:
            if precision == "fp32" or ENGINES[engine].accelerates(gpu, precision):
                yield Contender(OURS, precision, engine)


def _peers(model: Model, workload: Workload) -> Iterator[Contender]:
    gpu, manifest = model.target.gpu, model.bundle.manifest
    floats = ["fp32", *["fp16"] * bool(gpu)]
    if ("bf16" in manifest.variants and gpu.capability >= (8, 0)) if gpu else "BF16" in cpu_name():
        floats.append("bf16")
    for kind in TUNED if gpu else ("compiled",):
        yield from (Contender(kind, precision) for precision in floats)
    missing = _absent("onnxruntime") or (_without_cuda_provider() if gpu else "")
    for precision in ("fp32", "fp16" if gpu else "int8"):
        if precision in manifest.variants:
            yield Contender("onnxruntime", precision, missing=missing)
    if not gpu:
        yield from (Contender("plain", precision, "openvino") for precision in floats)
        yield Contender("nncf", "int8", "openvino", _absent("nncf"))
    if workload.ultralytics:
        missing = _absent("ultralytics") or _absent("tensorrt" if gpu else "openvino")
        yield from (Contender("ultralytics", precision, missing=missing) for precision in floats[:2])
        if not gpu:
            yield Contender("ultralytics", "int8", missing=missing or _absent("nncf"))


def _absent(module: str) -> str:
    return "" if find_spec(module) else f"{module} is not installed."


def _without_cuda_provider() -> str:
    from radedge_calibration.graphs import import_onnxruntime

    present = "CUDAExecutionProvider" in import_onnxruntime().get_available_providers()
    return "" if present else "ONNX Runtime has no CUDA provider. Install onnxruntime-gpu."


def _machine(model: Model, threads: int) -> dict[str, Any]:
    gpu, engine = model.target
    installed = {str(each.name): each.version for each in distributions()}
    return {
        "cpu": cpu_name(),
        "cpu_threads": os.cpu_count(),
        "threads": threads,
        "gpu": gpu.name if gpu else None,
        "radedge": __version__,
        "engine": engine.describe(gpu),
        "baseline": f"PyTorch {torch.__version__}, " + ("TF32 convolutions" if gpu else f"{threads} threads"),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(installed) if name.startswith(_LIBRARIES)},
    }


def _products(side: int, precision: str, device: str) -> list[Callable[[], object]]:
    a, b = (4 * torch.randn(2, side, side, device=device)).to(TYPES.get(precision, torch.int8))
    if precision == "int8":
        return [lambda: torch._int_mm(a, b.T)] if device != "cpu" else [_integer_product(a, b)]
    # The same product as a convolution goes to another library, which on AMD's CPUs is far faster.
    image, kernels = a.view(1, 32, -1, side).permute(0, 3, 1, 2), b[:, :, None, None]
    return [lambda: a @ b.T, *[lambda: torch.conv2d(image, kernels)] * (device == "cpu")]


def _integer_product(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
    """By ONNX Runtime, since PyTorch's is a plain loop on a CPU with no VNNI."""
    from radedge_calibration.graphs import import_onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> '
        "product (uint8[N, N] a) => (int32[N, N] c) { c = MatMulInteger(a, b) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(b.numpy(), "b"))
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"a": a.numpy().view("uint8")})


def _quickest(work: Callable[[], object], device: str) -> float:
    repeats, times = 1 if device == "cpu" else 10, list[float]()
    while len(times) < 3 or (len(times) < 50 and sum(times[1:]) < 0.5):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
