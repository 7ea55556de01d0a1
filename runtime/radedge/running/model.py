"""What every loaded bundle has: a device, a precision, and runners that are made on first use."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING

from radedge.bundle import Bundle
from radedge.engines.choice import choose
from radedge.errors import UsageError
from radedge.results import Provenance
from radedge.running.contract import Pipeline, Runner
from radedge.running.cuda import CudaRunner
from radedge.running.host import HostRunner

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_BATCH = 128  # Beyond it, BagNet's largest tensor passes TensorRT's limit of 2³¹ elements.


class Model:
    """Made by ``radedge.load``. Any thread may call it. ``close``, or ``with``, frees its memory."""

    def __init__(self, bundle: Bundle, device: str, precision: str, engine: str) -> None:
        self.bundle = bundle
        self.place = choose(device, engine)
        precision = bundle.choose_precision(precision, gpu=self.place.gpu is not None)
        manifest, gate = bundle.manifest, bundle.manifest.variants[precision].gate
        self.provenance = Provenance(
            manifest.name, bundle.hash, self.place.device, self.place.engine, precision, gate, manifest.notice
        )
        self._lock = threading.Lock()
        self._runners: dict[Hashable, Runner] = {}
        self._closed = False

    def close(self) -> None:
        with self._lock:
            runners, self._runners, self._closed = self._runners, {}, True
        for runner in runners.values():
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _runner_for(self, key: Hashable, pipeline: Pipeline, batch: int) -> Runner:
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"A batch of {batch} cannot be run. Choose from 1 to {MAX_BATCH}.")
        with self._lock:
            if self._closed:
                raise UsageError("The model is closed. Load it again.")
            if key not in self._runners:
                gpu, engine = self.place
                self._runners[key] = (
                    CudaRunner(pipeline, engine, batch, gpu) if gpu else HostRunner(pipeline, engine, batch)
                )
            return self._runners[key]

    def _drop_runner(self, key: Hashable) -> None:
        with self._lock:
            runner = self._runners.pop(key, None)
        if runner:
            runner.close()
