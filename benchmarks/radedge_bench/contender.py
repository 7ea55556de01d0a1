"""One contender: its name, its program, and the process that runs that. Nothing heavy is imported here.

In a process of its own, a contender's threads, memory, settings and crashes touch no other's.
"""

from __future__ import annotations

import logging
import multiprocessing
import re
import signal
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radedge.bundle import Bundle, GraphFile
from radedge.engines.base import Engine, Executable, HostBuffers
from radedge.engines.selection import ordinal_of
from radedge.execution.tracing import Span, Trace
from radedge.pipelines.loading import load

OURS, EAGER = "radedge", "eager"
TUNED = "graphs", "compiled"

Json = dict[str, Any]


class Contender(NamedTuple):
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


@dataclass(frozen=True)
class Job:
    """What is the same for every contender."""

    bundle: Path
    device: str
    threads: int
    inputs: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    """The pipeline's own, for ``load``."""
    nvtx: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


class Run(NamedTuple):
    start: float
    seconds: float
    answer: Any
    spans: list[Span]


class Program(ABC):
    """What a contender's process runs.

    A pipeline's subclass sets ``inputs``, and ``answer``, which returns once its result is on the host.
    """

    inputs: Sequence[Any]
    answer: Callable[[Any], Any]

    def __init__(self, job: Job, contender: Contender) -> None:
        self.job, self.contender, self.resources = job, contender, ExitStack()
        self._mark: Callable[[str], AbstractContextManager[object]] = nullcontext
        if contender.kind not in (OURS, "onnxruntime") or contender.engine == "torch" or job.nvtx:
            import torch

            torch.set_num_threads(job.threads)
            if job.nvtx:
                self._mark = torch.cuda.nvtx.range

    def load(self, bundle: Bundle) -> Any:
        """radedge's model, with its own engine or a peer's. It does what the research code does, no more."""
        (kind, precision, own, _), device = self.contender, self.job.device
        engine: str | Engine = own
        if kind in TUNED:
            from radedge_bench.tuned import tuned_engine

            engine = tuned_engine(
                bundle, device, precision, bundle.manifest.graphs if kind == "compiled" else ()
            )
            precision = "fp32"
        elif kind != OURS:
            engine = OnnxRuntime(device, self.job.threads)
        options = {**self.job.options, "as_published": True, "any_image": True}
        return self.resources.enter_context(load(bundle, device, precision, engine=engine, **options))

    @abstractmethod
    def first_result(self) -> None: ...

    @abstractmethod
    def warm_up(self) -> None: ...

    def get_ready(self) -> None:
        self.warm_up()
        with suppress(OSError):  # Rebuilding a peer's model from the bundle is no part of its footprint.
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def turn(self, numbers: Iterable[int], lead_in: int, traced: bool) -> list[Run]:
        for _ in range(lead_in):
            self.answer(self.inputs[0])
        runs = []
        for number in numbers:
            trace, item = Trace(self._mark), self.inputs[number % len(self.inputs)]
            with trace.on() if traced else nullcontext(), self._mark(self.contender.name):
                start = time.perf_counter()
                answer = self.answer(item)
                runs.append(Run(start, time.perf_counter() - start, answer, trace.spans))
        return runs

    def reference(self, count: int) -> list[Any]:
        """The first answers again, with no TF32."""
        import torch

        from radedge.engines.torch.program import true_precision

        with true_precision():
            torch.backends.cudnn.benchmark = False  # Trying algorithms would take longer than the runs.
            return [self.answer(item) for item in self.inputs[:count]]

    def peak_mib(self) -> float | None:
        status = Path("/proc/self/status")
        found = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
        return int(found[1]) / 1024 if found else None


class Workload(ABC):
    """All that the benchmark needs to know of a pipeline. It holds no state."""

    program: type[Program]
    unit: str
    """What one run takes."""
    wanted: str
    """The files that have such units."""
    runs: tuple[int, int]
    """By default, on the CPU and on a GPU."""
    gpu_turn = 1
    """Runs in a turn on a GPU."""
    streams = False
    """Whether its program has ``stream``, for throughput in batches."""
    further: Sequence[str] = ()
    """Its program's methods that give further figures for the chosen radedge."""
    ultralytics = False
    """Whether Ultralytics' export is a peer."""
    title: str
    time_unit: tuple[str, float]
    """For a chart, with how many of it make a millisecond."""
    charted: tuple[str, int]
    """A chart's heading for agreement, and how many of the cells it shows."""

    @abstractmethod
    def inputs(self, model: Any, paths: Sequence[Path], count: int) -> tuple[Sequence[Any], int]:
        """The first usable units, in a form that can be sent to a process, and how many inputs failed."""

    @abstractmethod
    def options(self, model: Any) -> Json:
        """For ``load``, so that every contender does as this model does."""

    def facts(self, job: Job) -> Json:
        """For the top of the report."""
        return {}

    def rates(self, seconds: Sequence[float]) -> Json:
        """For a contender's row in the report, from its runs."""
        return {}

    @abstractmethod
    def agreement(self, found: Sequence[Any], expected: Sequence[Any]) -> dict[str, float]:
        """Of two programs' answers. It includes ``largest_logit_difference``."""

    @abstractmethod
    def agreement_cells(self, agreed: Json) -> dict[str, str]:
        """Those figures for a table, by heading."""

    def notes(self, report: Json, ours: Json) -> Iterator[str]:
        """Lines under the table. ``ours`` is the chosen radedge's row."""
        return iter(())


class OnnxRuntime(Engine):
    """A peer inside radedge's host pipeline, for the same image steps. On a GPU it copies buffers."""

    name, on_cpu, int8, verified = "onnxruntime", True, True, False

    def __init__(self, device: str, threads: int) -> None:
        self._device, self._threads = device, threads

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        from radedge_calibration.graphs import import_onnxruntime
        from radedge_calibration.lint import FREE_AXES

        onnxruntime, on_gpu = import_onnxruntime(), self._device != "cpu"
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, self._threads
        # Its threads spin within a run, but not while the next session works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        shape = buffers[next(iter(graph.signature.inputs))].shape
        for axis, size in zip(("batch", *FREE_AXES), (shape[0], *shape[2:]), strict=False):
            options.add_free_dimension_override_by_name(axis, size)  # Fixed shapes let it fold more.
        cuda = "CUDAExecutionProvider", {"device_id": ordinal_of(self._device), "use_tf32": 0}
        session = onnxruntime.InferenceSession(
            graph.path, options, [cuda if on_gpu else "CPUExecutionProvider"]
        )
        if on_gpu and cuda[0] not in session.get_providers():
            raise RuntimeError("its CUDA provider did not start")
        binding = session.io_binding()
        for name in graph.signature.outputs:
            binding.bind_output(name, "cpu", 0, np.float32, buffers[name].shape, buffers[name].ctypes.data)

        def run() -> None:
            for name in graph.signature.inputs:  # Binding is what sends an input to a GPU.
                binding.bind_cpu_input(name, buffers[name])
            session.run_with_iobinding(binding)

        return Executable(run)


class FailedError(Exception):
    """The contender cannot go on, for this reason."""


class Worker:
    def __init__(self, program: type[Program], job: Job, contender: Contender) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = _start(theirs, program, job, contender)

    def ask(self, method: str, *arguments: object, patience: float | None = None) -> Any:
        """Calls a method of the program."""
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(patience):
                raise FailedError(f"It was not ready in {patience:g} s. Raise --patience.")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise FailedError("Its process died, perhaps for want of memory.") from None
        if isinstance(answer, FailedError):
            raise answer
        return answer

    def close(self, grace: float = 0) -> None:
        """Given some ``grace``, an idle process ends by itself, so that libraries and profilers clean up."""
        with suppress(OSError):
            self._pipe.send(None)
        self._process.join(grace)
        self._process.kill()
        self._process.join()


def _start(pipe: Connection, *arguments: object) -> Any:
    with pipe:
        process = multiprocessing.get_context("spawn").Process(target=_main, args=(pipe, *arguments))
        process.start()
    return process


def _main(pipe: Connection, *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command ends its workers.
    logging.disable(logging.WARNING)  # The command has said it once, and the report has each gate.
    warnings.simplefilter("ignore")
    serve(pipe, *arguments)


def serve(pipe: Connection, kind: type[Program], job: Job, contender: Contender) -> None:
    program = None
    with suppress(EOFError, OSError):  # The command has gone.
        for method, arguments in iter(pipe.recv, None):
            try:
                program = program or kind(job, contender)
                answer = getattr(program, method)(*arguments)
            except Exception as error:
                answer = FailedError(" ".join(f"{type(error).__name__}: {error}".split())[:400])
            pipe.send(answer)
    if program:
        program.resources.close()
