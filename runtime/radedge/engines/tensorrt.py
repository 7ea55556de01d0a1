"""The TensorRT engine: TensorRT 10.3 to 11, or TensorRT-RTX, with one recipe for every version.

The network is strongly typed: precision comes from the graph, never from the builder.
"""

from __future__ import annotations

import logging
import re
import signal
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from radedge.bundle import GraphFile
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.driver import Device, is_jetson
from radedge.cuda.gpu import Gpu
from radedge.engines.base import Engine, Enqueue, GpuBuffers, cached_plan
from radedge.errors import DeviceError, UnavailableError
from radedge.system.cache import Entry, key_of

log = logging.getLogger(__name__)

OLDEST = (10, 3)
REMEDY = "Use another --engine, such as native."


_SCRATCH: WeakValueDictionary[tuple[int, int], _Scratch] = WeakValueDictionary()
_PLANS: WeakValueDictionary[Hashable, _Plan] = WeakValueDictionary()


class TensorRt(Engine):
    name, install = "tensorrt", "radedge[tensorrt]"
    on_gpu = int8 = True
    caution = "TensorRT's licence bars medical use without an agreement with NVIDIA."

    def accelerates(self, gpu: Device | None, precision: str) -> bool:
        orin = gpu is not None and gpu.capability == (8, 7)  # It has BF16, which TensorRT does not support.
        return super().accelerates(gpu, precision) and not (orin and precision == "bf16")

    def _describe(self, gpu: Device | None) -> str:
        assert gpu is not None
        trt = import_tensorrt(gpu)
        return f"{trt.__name__} {trt.__version__}"

    def _load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        return _Context(graph, buffers, gpu)


def import_tensorrt(gpu: Device) -> Any:
    if trt := _imported("tensorrt", gpu):
        if tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
            raise UnavailableError(
                f"TensorRT {trt.__version__} is too old. Install 10.3 or later (JetPack 6.1)."
            )
        return trt
    target = "SM{}{}".format(*gpu.capability)
    if trt := _imported("tensorrt_rtx", gpu):
        if hasattr(trt.ComputeCapability, target):
            return trt
        raise UnavailableError(f"TensorRT-RTX has no code for {gpu.name} ({target}). {_remedy(gpu)}.")
    raise UnavailableError(f"TensorRT is not installed. {_remedy(gpu)}.")


def is_rtx(trt: Any) -> bool:
    return "rtx" in trt.__name__


@cache
def logger_of(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = "TensorRT gave no reason"

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message.strip().rstrip(".")
            log.debug("TensorRT: %s", message)

    return Logger()


def build_plan(
    trt: Any,
    graph: GraphFile,
    batch: int,
    timings: Entry,
    target: str | None = None,
    workspace: int = 2 << 30,
) -> bytes:
    """``target``, such as ``SM86``, lets TensorRT-RTX build with no GPU present.

    ``workspace`` limits the bytes that a layer may use as scratch, which by default is the whole GPU.
    """
    from radedge.engines.graphs import gpu_model

    logger = logger_of(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    # Only TensorRT-RTX multiplies floats by INT8 weights. The bytes must outlive the build.
    model = gpu_model(graph, int8_products=is_rtx(trt)).SerializeToString()
    if not parser.parse(model):
        cause = parser.get_error(0).desc() if parser.num_errors else logger.last_error
        raise DeviceError(f"{graph.path}: TensorRT cannot parse it: {cause}. {REMEDY}")

    config = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for name, shape in graph.signature.inputs.items():
        least, usual, largest = graph.profile.get(name, (shape,) * 3)
        profile.set_shape(name, (batch, *least), (batch, *usual), (batch, *largest))
    config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # On by default, and FP32 must mean FP32.
    if hasattr(trt.BuilderFlag, "STRICT_NANS"):  # Or rewrites such as 0·x = 0 hide an overflow. Not in 10.3.
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.max_aux_streams = 0  # A sequence runs on one stream.
    if is_rtx(trt):
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Or it allocates while being captured.
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, target or "CURRENT"), 0)
        timing_cache = None  # It times nothing when it builds.
    else:
        timing_cache = config.create_timing_cache(timings.read() or b"")
        if timing_cache is None or not config.set_timing_cache(timing_cache, ignore_mismatch=False):
            timing_cache = config.create_timing_cache(b"")
            config.set_timing_cache(timing_cache, ignore_mismatch=False)

    with progress_monitor(trt, f"{graph.name} ({graph.precision})") as monitor:
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise DeviceError(f"{graph.path}: TensorRT cannot build it: {logger.last_error}. {REMEDY}")
    if timing_cache is not None:
        timings.write(bytes(config.get_timing_cache().serialize()))
    return bytes(plan)


@contextmanager
def progress_monitor(trt: Any, title: str) -> Iterator[Any]:
    """A bar for each of the builder's nested phases, on a terminal. Ctrl-C stops the build."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        interrupted = False

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            tasks[phase] = bars.add_task(f"  {phase}" if parent else f"{title}: {phase}", total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in tasks:
                bars.update(tasks[phase], completed=step + 1)
            return not self.interrupted

        def phase_finish(self, phase: str) -> None:
            if phase in tasks:
                bars.remove_task(tasks.pop(phase))

    monitor = Monitor()
    with bars, ExitStack() as undo:
        # A KeyboardInterrupt would land in one of TensorRT's callbacks, which swallow it.
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, lambda *_: setattr(monitor, "interrupted", True))
            undo.callback(signal.signal, signal.SIGINT, before)
        yield monitor
    if monitor.interrupted:
        raise KeyboardInterrupt


class _Context:
    """A plan, bound to its buffers and queued on their stream."""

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
            setup = self._configure(trt, setup, Entry(plan.folder, f"{key_of(plan.key, shapes)}.kernels"))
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
    """A plan on the GPU. Every shape that it serves shares its weights."""

    def __init__(
        self, trt: Any, graph: GraphFile, batch: int, device: Device, folder: str, key: Hashable
    ) -> None:
        self.folder, self.key = folder, key
        logger = logger_of(trt)
        runtime = trt.Runtime(logger)

        def build() -> list[bytes]:
            log.warning(
                "Building the %s engine (%s, batch %d) for %s. This is done once, and can take minutes.",
                graph.name,
                graph.precision if graph.precision == "int8" else graph.arithmetic,
                batch,
                device.name,
            )
            timings = Entry(folder, "timings.cache")
            return [build_plan(trt, graph, batch, timings, workspace=device.memory_bytes // 4)]

        def load(content: memoryview) -> Any:
            if (engine := runtime.deserialize_cuda_engine(bytes(content))) is None:
                raise ValueError(logger.last_error)
            return engine

        self._objects = [runtime, cached_plan(folder, graph.name, key, graph, build, load)]

    @property
    def engine(self) -> Any:
        return self._objects[1]


def _plan_of(trt: Any, graph: GraphFile, batch: int, device: Device) -> _Plan:
    # Orin modules differ only in their SMs, and TensorRT runs one's plan on another with a mere warning.
    machine = "{}-{}-{}-sm{}{}-{}SMs".format(
        trt.__name__, trt.__version__, device.name, *device.capability, device.processors
    )
    folder = re.sub(r"[^\w.]+", "-", machine)
    key = graph.sha256, graph.narrowed, batch, tuple(shapes[-1] for shapes in graph.profile.values())
    loaded = folder, key, device.ordinal
    return _PLANS.get(loaded) or _PLANS.setdefault(loaded, _Plan(trt, graph, batch, device, folder, key))


def _imported(name: str, gpu: Device) -> Any:
    """None only if it is absent. One that is installed and broken gives its own cause."""
    try:
        return import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        lacks_dla = "libnvdla_compiler" in str(error)  # JetPack 6 links to it, and often leaves it out.
        remedy = "Run: sudo apt install nvidia-l4t-dla-compiler" if lacks_dla else _remedy(gpu)
        raise DeviceError(f"{name} is installed but cannot be imported ({error}). {remedy}.") from None


def _remedy(gpu: Device) -> str:
    if is_jetson(gpu):  # PyPI's wheels do not run there, and would hide JetPack's.
        return (
            "Use JetPack's TensorRT, not pip's: run `sudo apt install nvidia-jetpack`, "
            "and make the virtual environment with --system-site-packages"
        )
    return "Run: pip install " + ("'radedge[tensorrt]'" if gpu.cuda_version >= (13, 0) else "tensorrt-cu12")
