"""What every loaded bundle has: a target, a precision, and the cache that owns its runners."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from radedge.bundle import Bundle, GraphFile
from radedge.bundle.answers import Tensors
from radedge.core.results import Provenance
from radedge.engines.base import Target, pass_record
from radedge.errors import UsageError
from radedge.execution.cuda import CudaRunner
from radedge.execution.host import HostRunner
from radedge.execution.sequence import Runner, StepSequence

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_BATCH = 128  # Beyond it, a full-size network's largest tensor passes TensorRT's limit of 2³¹ elements.

Graphs = Mapping[str, GraphFile]
Observer = Callable[[Tensors], None]  # On the CPU, is lent a sequence's buffers after each batch.

_first_process: list[int] = []  # The one in which an engine was first started.


def check_not_forked() -> None:
    """A fork copies no threads, so OpenVINO's and PyTorch's pools would hang in it. CUDA fails there too."""
    if not _first_process:
        _first_process.append(os.getpid())
    elif _first_process[0] != os.getpid():
        raise UsageError(
            "This process was forked from one that had loaded a model, and no engine can run after a fork. "
            "Start workers with multiprocessing.get_context('spawn'), or load models only in the workers."
        )


class Runners:
    """Every runner of one bundle on one target, by variant, shape and batch. Each is made on first use.

    ``graphs`` gives a variant's graphs by its precision.
    """

    def __init__(
        self, target: Target, graphs: Callable[[str], Graphs], observer: Observer | None = None
    ) -> None:
        self._target, self._graphs, self._observer = target, cache(graphs), observer
        self._lock = threading.Lock()
        self._runners: dict[Hashable, Runner] = {}
        self._evictable: list[Hashable] = []  # The last used is last.
        self._closed = False

    def get(
        self,
        precision: str,
        shape: Hashable,
        batch: int,
        make: Callable[[Graphs], StepSequence],
        *,
        keep: int | None = None,
    ) -> Runner:
        """``shape`` tells apart the sequences that ``make`` can give for a variant's graphs.

        Of the runners that are asked for with ``keep``, only so many stay open: those used last.
        """
        check_not_forked()
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"A batch of {batch} cannot be run. Choose from 1 to {MAX_BATCH}.")
        gpu, engine = self._target
        key = precision, shape, batch
        with self._lock:
            if self._closed:
                raise UsageError("The model is closed. Load it again.")
            if keep is not None:
                self._evictable = [*(other for other in self._evictable if other != key), key]
                while len(self._evictable) > keep:
                    if oldest := self._runners.pop(self._evictable.pop(0), None):
                        oldest.close()
            if key not in self._runners:
                sequence = make(self._graphs(precision))
                self._runners[key] = (
                    CudaRunner(sequence, engine, batch, gpu)
                    if gpu
                    else HostRunner(sequence, engine, batch, self._observer)
                )
            return self._runners[key]

    def close(self) -> None:
        with self._lock:
            runners, self._runners, self._closed = self._runners, {}, True
        for runner in runners.values():
            runner.close()


class Setup(NamedTuple):
    """What loading has decided for a model."""

    bundle: Bundle
    target: Target
    precision: str
    mode: str | None
    """The way of running it that was asked for, if that has gate reports of its own."""
    batch: int | None
    """None leaves it to the model."""
    runners: Runners

    @property
    def gate(self) -> str:
        variant, where = self.bundle.manifest.variants[self.precision], self.target.where
        verdict = variant.gate_on(*where, self.mode)
        return variant.gate_on(*where) if verdict == "passed" else verdict  # FP32 stays the reference.


class Model:
    """Made by ``radedge.load``. Any thread may call it. ``close``, or ``with``, frees its memory.

    A subclass's constructor gets the runners that it needs, so that an engine which fails does so on loading.
    """

    def __init__(self, setup: Setup, as_published: bool = False, any_image: bool = False) -> None:
        self.bundle, self.target, self._runners = setup.bundle, setup.target, setup.runners
        manifest = self.bundle.manifest
        self.provenance = Provenance(
            manifest.name,
            self.bundle.hash,
            self.target.device,
            self.target.engine.name,
            setup.precision,
            setup.gate,
            manifest.notice,
            as_published,
            any_image,
            fp32_stages=manifest.fp32_stages(setup.precision),
            decision=manifest.decision,
        )

    def prepare(self) -> None:
        """Make now the runners that would otherwise wait for their first input."""

    def close(self) -> None:
        self._runners.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _verify_once(self, get_runner: Callable[[], object]) -> None:
        """For a runner that may never be needed. It is made only until it has once passed on this machine."""
        installation = self.target.engine.installation()
        record = pass_record(installation, self.provenance.bundle_hash, self.provenance.precision)
        if installation is None:
            get_runner()
        elif record.read() is None:
            get_runner()
            record.note(b"")
