"""Runs a sequence on a GPU: recorded once into a CUDA graph, then replayed.

A graph freezes addresses and sizes, so all that varies between frames (where the pixels are, how
many there are) reaches it through a table of views in memory.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np

from radedge.bundle import GraphFile
from radedge.bundle.answers import Tensors
from radedge.cuda.arrays import DeviceArray, GpuImage
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.cuda.staging import VIEW, Staging, Uploader, pixel_view, sizes_of
from radedge.engines.base import Engine, Enqueue, GpuBuffers, blame, verify
from radedge.execution.host import answers_by_cpu
from radedge.execution.sequence import Outputs, Picture, StepSequence, with_known_answers
from radedge.execution.tracing import TRACE, Around, Span, Stage, Trace, staged

_ALIGNMENT = 256  # What TensorRT asks of a tensor's address.


class CudaRunner:
    depth = 2

    def __init__(self, sequence: StepSequence, engine: Engine, batch: int, device: Device) -> None:
        self.batch = batch
        self.gpu = Gpu(device)
        self.sequence = sequence
        self._idle: list[_CudaSlot] = []
        self._idle_lock = threading.Lock()
        self._timed: TimedGraph | None = None
        try:
            with self.gpu.in_use():
                self._allocate()
                self._uploader = Uploader(self.gpu, self._views)
                self._steps = sequence.cuda_steps(self.gpu, batch)
                self._engines = {
                    name: engine.load_on_gpu(graph, self._buffers, self.gpu)
                    for name, graph in sequence.graphs.items()
                }
                if engine.verified:
                    self._verify(engine)
                with blame(f"{engine} cannot be recorded into a CUDA graph"):
                    self._graph = self._record()
                self._idle += [_CudaSlot(self) for _ in range(self.depth)]
        except BaseException:
            self.gpu.close()
            raise

    @contextmanager
    def slot(self, *, streaming: bool) -> Iterator[_CudaSlot]:
        with self._idle_lock:
            slot = self._idle.pop() if self._idle else None
        if slot is None:  # More threads or streams than ever before.
            with self.gpu.in_use():
                slot = _CudaSlot(self)
        slot.streaming = streaming
        try:
            yield slot
        finally:
            slot.settle()
            with self._idle_lock:
                self._idle.append(slot)

    def close(self) -> None:
        self.gpu.close()

    def enqueue(self, views: int, results: int, *, streaming: bool) -> None:
        """Queue one batch, from a pinned table of views to pinned results."""
        device, stream = self.gpu.device, self.gpu.stream
        self._uploader.run(views, with_pixels=not streaming)
        if trace := TRACE.get():
            self._timed = self._timed or TimedGraph(self.gpu, self._enqueue_steps, trace)
            self._timed.replay(trace)
        else:
            device.replay(self._graph, stream)
        device.download(results, self.results.address, self.results.nbytes, stream)

    def _verify(self, engine: Engine) -> None:
        sequence, who = self.sequence, f"{engine} on {self.gpu.device.name}"
        known = with_known_answers(sequence)
        for graph in sequence.graphs.values():
            run = partial(run_alone, graph, self._engines[graph.name], self._buffers, self.gpu)
            if graph in known:
                verify(graph, run, who, self.batch)
            elif engine.plan_for_each_shape:
                verify(graph, run, who, self.batch, answers=answers_by_cpu(graph, sequence.buffers))

    def _record(self) -> int:
        # Capturing starts with a real run, which needs some frame: one pixel will do.
        pixel = self.gpu.array((1,), np.uint16)
        self.gpu.write(self._views, np.array([pixel_view(pixel.address)] * self.batch, VIEW))
        return self.gpu.capture(partial(self._enqueue_steps, nullcontext))

    def _enqueue_steps(self, around: Around) -> None:
        parts = staged(self.sequence, self._steps, self._engines, self.batch, around)
        self.sequence.run(*parts, self._views, self._buffers)

    def _allocate(self) -> None:
        """Buffers that come back lie side by side, so that one copy fetches them all."""
        specs = self.sequence.buffers
        self._views = self.gpu.array((self.batch,), VIEW)
        self._buffers = {
            name: self.gpu.array((self.batch, *spec.shape), spec.dtype)
            for name, spec in specs.items()
            if not spec.returned
        }
        self.layout: dict[str, DeviceArray] = {}
        size = 0
        for name, spec in specs.items():
            if spec.returned:
                self.layout[name] = DeviceArray(size, (self.batch, *spec.shape), np.dtype(spec.dtype))
                size += -(-self.layout[name].nbytes // _ALIGNMENT) * _ALIGNMENT
        self.results = self.gpu.array((size,), np.uint8)
        for name, part in self.layout.items():
            self._buffers[name] = DeviceArray(self.results.address + part.address, part.shape, part.dtype)


def run_alone(graph: GraphFile, enqueue: Enqueue, buffers: GpuBuffers, gpu: Gpu, inputs: Tensors) -> Tensors:
    """One loaded graph's outputs for these inputs, outside any CUDA graph."""
    for name in graph.signature.inputs:
        gpu.write(buffers[name], inputs[name])
    enqueue()
    return {name: gpu.read(buffers[name]) for name in graph.signature.outputs}


class _CudaSlot:
    """One batch's own memory: its frames, their views and its results."""

    def __init__(self, runner: CudaRunner) -> None:
        self._runner = runner
        gpu = self._gpu = runner.gpu
        self.streaming = False
        self._last: Picture | None = None
        self._count = 0
        self._staging = [Staging(gpu) for _ in range(runner.batch)]
        self._views = gpu.pinned(runner.batch * VIEW.itemsize).view(VIEW)
        results = gpu.pinned(runner.results.nbytes)
        self._outputs = {
            name: results[part.address : part.address + part.nbytes].view(part.dtype).reshape(part.shape)
            for name, part in runner.layout.items()
        }
        self._addresses = gpu.device.mapped(self._views.ctypes.data), results.ctypes.data
        self._copied, self._done = gpu.event(), gpu.event()

    def add(self, picture: Picture) -> None:
        with self._gpu.in_use():
            row = self._count
            if row and self._last and picture.is_beside(self._last):  # A pane's windows share one upload.
                self._views[row] = (*self._views[row - 1].tolist()[:4], 0, 0, *sizes_of(picture.window))
            else:
                self._views[row] = self._staging[row].view_of(*picture, streaming=self.streaming)
            self._count, self._last = row + 1, picture

    def launch(self) -> None:
        gpu = self._gpu
        with gpu.in_use() as device:
            if self._count < len(self._views):  # A short batch is filled with its first frame.
                self._views[self._count :] = self._views[0]
                self._views["upload_bytes"][self._count :] = 0
            if self.streaming:
                device.record(self._copied, gpu.copy_stream)
                device.wait_for(gpu.stream, self._copied)
            self._runner.enqueue(*self._addresses, streaming=self.streaming)
            device.record(self._done, gpu.stream)

    def collect(self) -> list[Outputs]:
        with self._gpu.in_use(exclusive=False) as device:
            device.wait(self._done)
            count, self._count, self._last = self._count, 0, None
            return [
                {name: array[row].copy() for name, array in self._outputs.items()} for row in range(count)
            ]

    def pixels(self, row: int) -> GpuImage:
        view = self._views[row]
        sides = int(view["height"]), int(view["width"]), 3
        strides = tuple(int(view[f"{axis}_stride"]) for axis in ("row", "column", "channel"))
        return GpuImage(int(view["pixels"]), sides, strides, np.dtype(np.uint8), None, self)

    def settle(self) -> None:
        """Let an abandoned batch finish before its memory is used again."""
        if self._count:
            self._count = 0
            self._gpu.drain()


class TimedGraph:
    """A second recording of a sequence, with an event after each stage. Kernels overlap only within one."""

    def __init__(self, gpu: Gpu, sequence: Callable[[Around], None], trace: Trace) -> None:
        self._gpu, self._mark = gpu, trace.mark
        self._events: list[int] = []
        self._stages: list[Stage] = []
        self._capturing = False

        def record() -> None:
            self._stages = []
            self._stamp()
            sequence(self._around)
            self._capturing = True  # A capture starts with a real run, which makes the events.

        self._graph = gpu.capture(record)

    def replay(self, trace: Trace) -> None:
        device, start, events = self._gpu.device, time.perf_counter(), self._events
        device.replay(self._graph, self._gpu.stream)
        device.synchronize(self._gpu.stream)
        for stage, before, after in zip(self._stages, events, events[1:], strict=False):
            trace.spans.append(Span(stage, start, seconds := device.elapsed(before, after) / 1e9))
            start += seconds

    @contextmanager
    def _around(self, stage: Stage) -> Iterator[None]:
        with self._mark(stage.name):
            yield
        self._stages.append(stage)
        self._stamp()

    def _stamp(self) -> None:
        device = self._gpu.device
        if self._capturing:
            device.stamp(self._events[len(self._stages)], self._gpu.stream)
        else:
            self._events.append(device.create_timer())
            self._gpu.resources.callback(device.destroy_event, self._events[-1])
