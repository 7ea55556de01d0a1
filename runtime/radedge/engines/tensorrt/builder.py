"""From an ONNX graph to a TensorRT plan, by one recipe for every version.

The network is strongly typed: precision comes from the graph, never from the builder.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from radedge.bundle import GraphFile
from radedge.engines.tensorrt.library import REMEDY, is_rtx, logger_of
from radedge.errors import DeviceError
from radedge.system.cache import Entry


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
    config.max_aux_streams = 0  # The pipeline is one stream.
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
