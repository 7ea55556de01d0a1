"""Loads a cached plan, or builds one, and queues it on the pipeline's stream."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from radedge.bundle import GraphFile
from radedge.cache import Entry
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines.tensorrt.builder import build_plan
from radedge.engines.tensorrt.library import import_tensorrt, logger_of
from radedge.errors import DeviceError

log = logging.getLogger(__name__)

_RECIPE = 1  # Raise it when build_plan changes what a plan computes.


class TensorRtEngine:
    def __init__(self, graph: GraphFile, buffers: Mapping[str, DeviceArray], gpu: Gpu) -> None:
        trt, signature = import_tensorrt(gpu.device), graph.signature
        self._graph, self._stream, self._logger = graph, gpu.stream, logger_of(trt)
        batch = buffers[next(iter(signature.inputs))].shape[0]
        runtime = trt.Runtime(self._logger)
        engine = _load(trt, runtime, graph, batch, gpu.device)
        context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._check(context is not None, "make a context for")
        scratch = gpu.array((engine.device_memory_size_v2,), np.uint8)
        context.set_device_memory(scratch.address, scratch.nbytes)
        for name in signature.inputs:
            self._check(context.set_input_shape(name, buffers[name].shape), f"set the shape of {name} in")
        for name in signature.tensors:
            # A larger tensor would be written past its buffer.
            self._check(tuple(context.get_tensor_shape(name)) == buffers[name].shape, f"fit {name} of")
            self._check(context.set_tensor_address(name, buffers[name].address), f"bind {name} of")
        # A list frees its items last to first, which is the order that TensorRT needs.
        self._objects = [runtime, engine, context]
        gpu.resources.callback(self._objects.clear)

    def __call__(self) -> None:
        self._check(self._objects[-1].execute_async_v3(self._stream), "run")

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise DeviceError(
                f"TensorRT cannot {action} {self._graph.path}: {self._logger.last_error}. Use --engine torch."
            )


def _load(trt: Any, runtime: Any, graph: GraphFile, batch: int, device: Device) -> Any:
    machine = "{}-{}-{}-sm{}{}".format(trt.__name__, trt.__version__, device.name, *device.capability)
    folder = re.sub(r"[^\w.]+", "-", machine)
    sizes = "".join(f"-to{'x'.join(map(str, largest))}" for *_, largest in graph.profile.values())
    entry = Entry(folder, f"{graph.name}-{graph.sha256[:32]}-batch{batch}{sizes}-recipe{_RECIPE}.plan")
    plan = entry.read()
    if plan is not None:
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is not None:
            return engine
        log.warning("%s no longer loads (%s), so it is being rebuilt.", entry.path, logger_of(trt).last_error)
    log.warning(
        "Building the %s engine (%s, batch %d) for %s. This is done once, and can take minutes.",
        graph.name,
        graph.precision,
        batch,
        device.name,
    )
    plan = build_plan(trt, graph, batch, Entry(folder, "timings.cache"))
    graph.confirm()
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        cause = logger_of(trt).last_error
        raise DeviceError(
            f"{graph.path}: TensorRT cannot load the plan it built: {cause}. Use --engine torch."
        )
    entry.write(plan)
    return engine
