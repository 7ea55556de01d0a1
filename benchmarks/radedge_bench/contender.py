"""One contender: its name, its program, and the process that runs that. Nothing heavy is imported here.

In a process of its own, a contender's threads, memory, settings and crashes touch no other's.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import re
import signal
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from radedge.bundle import Bundle
from radedge.bundle.manifest import STAGE_MEANS
from radedge.core import decision
from radedge.core.results import Provenance
from radedge.engines.base import Engine
from radedge.errors import DeclinedError
from radedge.execution.tracing import Span, Trace
from radedge.pipelines import domain
from radedge.pipelines.loading import load
from radedge_bench.runtimes import OnnxRuntime, PlainOpenVino, Samples

OURS, EAGER = "radedge", "eager"
TUNED = "graphs", "compiled"
RUNTIMES = "onnxruntime", "plain", "nncf"  # They run the bundle's graphs, with no PyTorch.

Json = dict[str, Any]


class Contender(NamedTuple):
    kind: str
    precision: str
    engine: str = ""
    missing: str = ""
    """Why it cannot run here."""
    defaults: bool = False
    """Whether it is radedge with its safeguards on, which does more than the research code."""

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.kind, self.engine, self.precision, "defaults" * self.defaults)))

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
    Every contender's result is of the type that radedge's model gives.
    """

    inputs: Sequence[Any]
    answer: Callable[[Any], Any]

    def __init__(self, job: Job, contender: Contender) -> None:
        self.job, self.contender, self.resources = job, contender, ExitStack()
        self._mark: Callable[[str], AbstractContextManager[object]] = nullcontext
        if contender.kind not in (OURS, *RUNTIMES) or contender.engine == "torch" or job.nvtx:
            import torch

            torch.set_num_threads(job.threads)
            if job.nvtx:
                self._mark = torch.cuda.nvtx.range

    def load(self, bundle: Bundle) -> Any:
        """radedge's model, with its own engine or a peer's."""
        job, contender = self.job, self.contender
        published = {"as_published": not contender.defaults, "any_image": not contender.defaults}
        start = partial(load, device=job.device, **job.options, **published)
        bundle = bundle if contender.defaults else without_decision(bundle)
        bundle = bundle if contender.kind == OURS else _for_a_peer(bundle)
        engine: str | Engine = contender.engine
        precision = contender.precision if contender.kind in (OURS, "onnxruntime") else "fp32"
        if contender.kind in TUNED:
            from radedge_bench.tuned import tuned_engine

            compiled = bundle.manifest.graphs if contender.kind == "compiled" else ()
            engine = tuned_engine(bundle, job.device, contender.precision, compiled)
        elif contender.kind == "onnxruntime":
            engine = OnnxRuntime(job.device, job.threads)
        elif contender.kind == "plain":
            engine = PlainOpenVino(job.threads, contender.precision)
        elif contender.kind == "nncf":
            samples = Samples()
            with start(
                bundle, precision=precision, engine=PlainOpenVino(job.threads, "fp32", samples)
            ) as model:
                samples.clear()  # Loading may have run made-up inputs.
                for item in self.calibration_inputs():
                    model(item)
            engine = PlainOpenVino(job.threads, "int8", samples)
        return self.resources.enter_context(start(bundle, precision=precision, engine=engine))

    def calibration_inputs(self) -> Sequence[Any]:
        """For a peer's INT8. They are taken from the timed inputs, which favours the peer."""
        return self.inputs

    @abstractmethod
    def first_result(self) -> None: ...

    @abstractmethod
    def warm_up(self) -> None: ...

    def get_ready(self) -> None:
        self.warm_up()
        with suppress(OSError):  # Rebuilding a peer's model from the bundle is no part of its footprint.
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def attempt(self, item: object) -> Any:
        """None if it is declined, as only radedge at its defaults can do."""
        try:
            return self.answer(item)
        except DeclinedError:
            return None

    def turn(self, numbers: Iterable[int], lead_in: int, traced: bool) -> list[Run]:
        for _ in range(lead_in):
            self.attempt(self.inputs[0])
        runs = []
        for number in numbers:
            trace, item = Trace(self._mark), self.inputs[number % len(self.inputs)]
            with trace.on() if traced else nullcontext(), self._mark(self.contender.name):
                start = time.perf_counter()
                answer = self.attempt(item)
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
    agreement_columns: Mapping[str, str]
    """The gate's measures that the table shows, with what each means."""

    @abstractmethod
    def inputs(self, model: Any, paths: Sequence[Path], count: int) -> tuple[Sequence[Any], int]:
        """The first usable units, in a form that can be sent to a process, and how many inputs failed."""

    @abstractmethod
    def options(self, model: Any) -> Json:
        """For ``load``, so that every contender does as this model does."""

    def facts(self, job: Job) -> Json:
        """For the top of the report."""
        return {}

    @abstractmethod
    def figures(self, runs: Sequence[Run]) -> Json:
        """For a contender's row. radedge's has ``second_looks``: the share of its work that ran again."""

    @abstractmethod
    def agreement(
        self, bundle: Bundle, found: Sequence[Any], expected: Sequence[Any]
    ) -> Mapping[str, float | None]:
        """The gate's measures, of two programs' results for the same inputs."""

    def notes(self, report: Json, ours: Json) -> Iterator[str]:
        """Lines under the table. ``ours`` is the chosen radedge's row."""
        return iter(())


def without_decision(bundle: Bundle) -> Bundle:
    """The research code has no operating point, so answers are compared without one."""
    settings = {key: value for key, value in bundle.manifest.settings.items() if key != decision.SETTING}
    return replace(bundle, manifest=replace(bundle.manifest, settings=settings))


def baseline_provenance(bundle: Bundle, device: str) -> Provenance:
    """For the results of a peer that runs outside radedge's pipeline."""
    return Provenance(bundle.path.name, "", device, "PyTorch", "fp32", "not run", as_published=True)


def _for_a_peer(bundle: Bundle) -> Bundle:
    """A peer runs the networks alone: with no second look, and no reference or features for one."""
    manifest = bundle.manifest
    settings = {key: value for key, value in manifest.settings.items() if key != domain.SETTING}
    variants = {name: replace(each, second_look=None, margins={}) for name, each in manifest.variants.items()}
    graphs = {
        name: replace(each, outputs={key: shape for key, shape in each.outputs.items() if key != STAGE_MEANS})
        for name, each in manifest.graphs.items()
    }
    return replace(bundle, manifest=replace(manifest, settings=settings, variants=variants, graphs=graphs))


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
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Peers print progress bars where the report goes.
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
