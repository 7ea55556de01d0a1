"""What every loaded bundle has: a device, a precision, and runners that are made on first use."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from radedge.bundle import Bundle, GraphFile
from radedge.bundle.answers import Tensors
from radedge.core.results import Provenance
from radedge.cuda import driver
from radedge.engines import Custom
from radedge.engines.selection import Place, candidates, choose, ordinal_of
from radedge.errors import DeviceError, UsageError
from radedge.execution.cuda import CudaRunner
from radedge.execution.host import HostRunner
from radedge.execution.sequence import Runner, StepSequence

if TYPE_CHECKING:
    from typing_extensions import Self

log = logging.getLogger(__name__)

MAX_BATCH = 128  # Beyond it, BagNet's largest tensor passes TensorRT's limit of 2³¹ elements.


class Model:
    """Made by ``radedge.load``. Any thread may call it. ``close``, or ``with``, frees its memory."""

    def __init__(
        self, bundle: Bundle, device: str, engine: str | Custom, as_published: bool, any_image: bool
    ) -> None:
        self.bundle, self._switches = bundle, (as_published, any_image)
        if isinstance(engine, Custom):
            self.place = Place(driver.open_device(ordinal_of(device)) if engine.on_gpu else None, engine.name)
        else:
            self.place = choose(device, engine)
        self.observe: Callable[[Tensors], None] = lambda buffers: None
        """On the CPU, is lent the pipeline's buffers after each batch. Calibration reads stages' inputs."""
        self._host_engine = engine if isinstance(engine, Custom) else self.place.engine
        self._lock = threading.Lock()
        self._runners: dict[Hashable, Runner] = {}
        self._closed = False

    def _start(
        self, wanted: str, prepare: Callable[[dict[str, GraphFile]], object], *, region: bool = False
    ) -> None:
        """``prepare`` builds and proves the engines. A pass counts here only if that succeeds."""
        bundle, place, manifest = self.bundle, self.place, self.bundle.manifest
        precisions = candidates(bundle, wanted, place, region=region)
        for precision, fallback in zip(precisions, [*precisions[1:], None], strict=True):
            gate = manifest.variants[precision].gate_on(place.engine, place.hardware)
            self.provenance = Provenance(
                manifest.name,
                bundle.hash,
                place.device,
                place.engine,
                precision,
                gate,
                manifest.notice,
                *self._switches,
            )
            try:
                prepare(bundle.graphs(precision))
                return
            except BaseException as error:
                self.close()
                if not (fallback and isinstance(error, DeviceError)):
                    raise
                log.warning("Using %s, as %s cannot be used here: %s", fallback, precision, error)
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

    def _runner_for(self, key: Hashable, pipeline: StepSequence, batch: int) -> Runner:
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"A batch of {batch} cannot be run. Choose from 1 to {MAX_BATCH}.")
        with self._lock:
            if self._closed:
                raise UsageError("The model is closed. Load it again.")
            if key not in self._runners:
                gpu, engine = self.place.gpu, self._host_engine
                self._runners[key] = (
                    CudaRunner(pipeline, engine, batch, gpu)
                    if gpu
                    else HostRunner(pipeline, engine, batch, lambda buffers: self.observe(buffers))
                )
            return self._runners[key]

    def _drop_runner(self, key: Hashable) -> None:
        with self._lock:
            runner = self._runners.pop(key, None)
        if runner:
            runner.close()
