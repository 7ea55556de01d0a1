"""One contender, as its own process sees it. Nothing heavy is imported until the contender needs it."""

from __future__ import annotations

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from radedge.bundle import Bundle
from radedge.execution.tracing import Span, Trace
from radedge_bench.lineup import OURS, TUNED, Entry


@dataclass(frozen=True)
class Job:
    """What is the same for every contender."""

    bundle: Path
    device: str
    threads: int
    inputs: Sequence[Any]
    region: bool = False
    stride: int = 1
    nvtx: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


class Lap(NamedTuple):
    start: float
    seconds: float
    answer: Any
    spans: list[Span]


class Seat(ABC):
    """A pipeline's subclass sets ``inputs`` and ``answer``, which returns once its result is on the host."""

    inputs: Sequence[Any]
    answer: Callable[[Any], Any]

    def __init__(self, job: Job, entry: Entry) -> None:
        self.job, self.entry, self.resources = job, entry, ExitStack()
        self._mark: Callable[[str], AbstractContextManager[object]] = nullcontext
        if entry.kind not in (OURS, "onnxruntime") or entry.engine == "torch" or job.nvtx:
            import torch

            torch.set_num_threads(job.threads)
            if job.nvtx:
                self._mark = torch.cuda.nvtx.range

    def placement(self, bundle: Bundle) -> dict[str, Any]:
        """How radedge loads: for itself, or as the pipeline around a peer's networks."""
        entry, device = self.entry, self.job.device
        if entry.kind == OURS:
            return {"device": device, "precision": entry.precision, "engine": entry.engine}
        if entry.kind in TUNED:
            from radedge_bench.tuned import Tuned

            compiled = bundle.manifest.graphs if entry.kind == "compiled" else ()
            engine = Tuned(bundle, device, entry.precision, compiled)
            return {"device": device, "precision": "fp32", "engine": engine}
        from radedge_bench.onnx_runtime import OnnxRuntime

        return {
            "device": "cpu",
            "precision": entry.precision,
            "engine": OnnxRuntime(device, self.job.threads),
        }

    @abstractmethod
    def first_result(self) -> None: ...

    @abstractmethod
    def warm_up(self) -> None: ...

    def get_ready(self) -> None:
        self.warm_up()
        with suppress(OSError):  # Rebuilding a peer's model from the bundle is no part of its footprint.
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def turn(self, runs: Iterable[int], lead_in: int, traced: bool) -> list[Lap]:
        for _ in range(lead_in):
            self.answer(self.inputs[0])
        laps = []
        for run in runs:
            trace, item = Trace(self._mark), self.inputs[run % len(self.inputs)]
            with trace.on() if traced else nullcontext(), self._mark(self.entry.name):
                start = time.perf_counter()
                answer = self.answer(item)
                laps.append(Lap(start, time.perf_counter() - start, answer, trace.spans))
        return laps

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
