"""Loads a cached plan, or builds one, and queues it on the pipeline's stream."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from radedge.bundle import GraphFile
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines.tensorrt.builder import build_plan
from radedge.engines.tensorrt.library import REMEDY, import_tensorrt, is_rtx, logger_of
from radedge.errors import DeviceError
from radedge.system.cache import Entry, key_of, key_of_code

log = logging.getLogger(__name__)


class TensorRtEngine:
    def __init__(self, graph: GraphFile, buffers: Mapping[str, DeviceArray], gpu: Gpu) -> None:
        trt, signature = import_tensorrt(gpu.device), graph.signature
        self._graph, self._gpu, self._stream, self._logger = graph, gpu, gpu.stream, logger_of(trt)
        shapes = [buffers[name].shape for name in signature.inputs]
        plan = _plan_of(trt, graph, shapes[0][0], gpu.device)
        # A list frees its items last to first, which is the order that TensorRT needs.
        self._objects: list[Any] = [plan]
        gpu.resources.callback(self._objects.clear)
        self._unsaved: Entry | None = None
        setup = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if is_rtx(trt):
            setup = self._configure(trt, setup, Entry(plan.folder, f"{key_of(plan.name, shapes)}.kernels"))
        self._objects.append(context := plan.engine.create_execution_context(setup))
        self._check(context is not None, "make a context for")
        for name, shape in zip(signature.inputs, shapes, strict=True):
            self._check(context.set_input_shape(name, shape), f"set the shape of {name} in")
        for name in signature.tensors:
            # A larger tensor would be written past its buffer.
            self._check(tuple(context.get_tensor_shape(name)) == buffers[name].shape, f"fit {name} of")
            self._check(context.set_tensor_address(name, buffers[name].address), f"bind {name} of")
        self._scratch = _SCRATCH.setdefault((id(gpu), gpu.stream), _Scratch())
        # It gives 0 if it cannot tell. The engine's own figure is for the largest shape.
        size = context.update_device_memory_size_for_shapes() or plan.engine.device_memory_size_v2
        self._scratch.wanted = max(self._scratch.wanted, size)
        self._warm = False

    def __call__(self) -> None:
        context = self._objects[-1]
        if not self._warm:  # A first run is never captured, so it may allocate.
            memory = self._scratch.memory(self._gpu)
            context.set_device_memory(memory.address, memory.nbytes)
            self._warm = True
        self._check(context.execute_async_v3(self._stream), "run")
        if self._unsaved:
            self._unsaved.write(bytes(self._objects[1].serialize()))
            self._unsaved = None

    def _configure(self, trt: Any, strategy: Any, entry: Entry) -> Any:
        """TensorRT-RTX compiles its kernels on loading, and keeps them only in a cache that it is given."""
        config = self._objects[0].engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        # By default it runs slow stand-ins while it compiles, and a CUDA graph would keep those for good.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        kernels, stored = config.create_runtime_cache(), entry.read()
        self._objects += [kernels, config]
        if not (stored and kernels.deserialize(stored)):
            self._unsaved = entry
        self._check(config.set_runtime_cache(kernels), "cache the kernels of")
        return config

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise DeviceError(
                f"TensorRT cannot {action} {self._graph.path}: {self._logger.last_error}. {REMEDY}"
            )


class _Scratch:
    """Engines on one stream run in turn, so share it. It is allocated once they have all said their size."""

    def __init__(self) -> None:
        self.wanted = 0
        self._memory: DeviceArray | None = None

    def memory(self, gpu: Gpu) -> DeviceArray:
        if self._memory is None or self._memory.nbytes < self.wanted:
            self._memory = gpu.array((self.wanted,), np.uint8)
        return self._memory


class _Plan:
    """A plan on the GPU. Every shape that it serves, such as each DBT window, shares its weights."""

    def __init__(
        self, trt: Any, graph: GraphFile, batch: int, device: Device, folder: str, name: str
    ) -> None:
        self.folder, self.name = folder, name
        logger, entry = logger_of(trt), Entry(folder, name)
        self._objects = [runtime := trt.Runtime(logger), None]
        if (plan := entry.read()) is not None:
            self._objects[1] = runtime.deserialize_cuda_engine(plan)
            if self.engine is not None:
                return
            log.warning("%s no longer loads (%s), so it is being rebuilt.", entry.path, logger.last_error)
        log.warning(
            "Building the %s engine (%s, batch %d) for %s. This is done once, and can take minutes.",
            graph.name,
            graph.precision if graph.precision == "int8" else graph.arithmetic,
            batch,
            device.name,
        )
        timings = Entry(folder, "timings.cache")
        plan = build_plan(trt, graph, batch, timings, workspace=device.memory_bytes // 4)
        graph.confirm()
        self._objects[1] = runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise DeviceError(
                f"{graph.path}: TensorRT cannot load the plan it built: {logger.last_error}. {REMEDY}"
            )
        entry.write(plan)

    @property
    def engine(self) -> Any:
        return self._objects[1]


_SCRATCH: WeakValueDictionary[tuple[int, int], _Scratch] = WeakValueDictionary()
_PLANS: WeakValueDictionary[tuple[Path, int], _Plan] = WeakValueDictionary()


def _plan_of(trt: Any, graph: GraphFile, batch: int, device: Device) -> _Plan:
    # Orin modules differ only in their SMs, and TensorRT runs one's plan on another with a mere warning.
    machine = "{}-{}-{}-sm{}{}-{}SMs".format(
        trt.__name__, trt.__version__, device.name, *device.capability, device.processors
    )
    folder = re.sub(r"[^\w.]+", "-", machine)
    largest = [shapes[-1] for shapes in graph.profile.values()]
    recipe = graph.narrowed, *map(key_of_code, Path(__file__).parents[:2])  # With gpu_model, one folder up.
    name = f"{graph.name}-{key_of(graph.sha256, batch, largest, recipe)}.plan"
    key = Entry(folder, name).path, device.ordinal
    return _PLANS.get(key) or _PLANS.setdefault(key, _Plan(trt, graph, batch, device, folder, name))
