"""Runs a sequence on the CPU, in buffers that its steps and engines share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.bundle import GraphFile
from radedge.bundle.answers import KnownAnswers, Tensors
from radedge.core.frames import Pixels
from radedge.core.geometry import Window
from radedge.cuda.arrays import GpuImage
from radedge.engines.base import Engine, Executable, HostBuffers, verify
from radedge.engines.selection import choose
from radedge.errors import InputError, UsageError
from radedge.execution.sequence import EARLY, BufferSpec, Outputs, Picture, StepSequence, with_known_answers
from radedge.execution.tracing import TRACE, staged
from radedge.system.cores import usable_cores

ON_A_GPU = "the frame is on a GPU but the model runs on the CPU. Load it with device='cuda'."


class HostRunner:
    depth = 1

    def __init__(
        self,
        sequence: StepSequence,
        engine: Engine,
        batch: int,
        observer: Callable[[Tensors], None] | None = None,
    ) -> None:
        self.batch = batch
        self._observer = observer
        self.sequence: Any = sequence
        self._lock = threading.Lock()
        self._steps = sequence.host_steps()
        self._buffers = {name: _buffer(spec, batch, engine) for name, spec in sequence.buffers.items()}
        with ThreadPoolExecutor(usable_cores()) as pool:
            each = pool.map if engine.loads_in_parallel else map
            loaded = each(lambda graph: engine.load_on_cpu(graph, self._buffers), sequence.graphs.values())
            executables = dict(zip(sequence.graphs, loaded, strict=True))
        self._engines: dict[str, Callable[[], None]] = {
            **executables,
            **{
                name + EARLY: executables[name].early
                for name, graph in sequence.graphs.items()
                if graph.early
            },
        }
        for graph in with_known_answers(sequence) if engine.verified else ():
            executable = executables[graph.name]
            verify(
                replace(graph, narrowed=graph.narrowed and engine.narrows),
                partial(_run_alone, executable, self._buffers),
                f"{engine} on the CPU",
                batch,
                identity=executable.identity,
            )

    @contextmanager
    def slot(self, *, streaming: bool) -> Iterator[_HostSlot]:
        yield _HostSlot(self, keep_copies=streaming and self.batch > 1)

    def run(self, pictures: list[Picture], part: Callable[..., bool] | None = None) -> list[Outputs]:
        """``part`` runs in place of the whole sequence. If it stops short, it returns False and none come."""
        returned = [name for name, spec in self.sequence.buffers.items() if spec.returned]
        # Engines have one batch size, so a short batch is filled with its first frame.
        padded = pictures + pictures[:1] * (self.batch - len(pictures))
        with self._lock:
            if not self._buffers:
                raise UsageError("The model is closed. Load it again.")
            parts: tuple[Any, Any] = self._steps, self._engines
            if trace := TRACE.get():
                parts = staged(self.sequence, *parts, self.batch, trace.timing)
            if part is None:
                self.sequence.run(*parts, padded, self._buffers)
            elif not part(*parts, padded, self._buffers):
                return []
            if self._observer:
                self._observer(self._buffers)
            return [
                {name: self._buffers[name][row].copy() for name in returned} for row in range(len(pictures))
            ]

    def close(self) -> None:
        with self._lock:
            self._engines.clear()
            self._buffers.clear()


def answers_by_cpu(graph: GraphFile, specs: Mapping[str, BufferSpec]) -> KnownAnswers:
    """For a shape that the bundle has none for: its first input, cut or repeated to fit, on the CPU."""
    known, inputs = KnownAnswers.load(graph), {}
    buffers = {name: np.zeros((1, *specs[name].shape), np.float32) for name in graph.signature.tensors}
    for name, probe in known.inputs.items():
        indices = (np.arange(new) % old for new, old in zip(buffers[name].shape, probe.shape, strict=True))
        inputs[name] = probe[np.ix_(*indices)]
    _run_alone(choose("cpu", "auto").engine.load_on_cpu(graph, buffers), buffers, inputs)
    outputs = {name: buffers[name] for name in graph.signature.outputs}
    return replace(KnownAnswers.record(inputs, outputs), noise=known.noise)


def resample(pixels: Pixels, window: Window) -> Pixels:
    """The window's square."""
    return square_of(resized_across(pixels, window), window)


def resized_across(pixels: Pixels, window: Window) -> Image.Image:
    """The first of Pillow's two passes, and the costly one. The windows of a pane can share it.

    Given both at once, Pillow swaps their order for a very tall picture.
    """
    source = as_image(pixels[window.region.slices])
    return source.resize((window.width, source.height), Image.Resampling.BILINEAR)


def square_of(across: Image.Image, window: Window) -> Pixels:
    kept = across.crop((window.left, 0, window.left + window.side, across.height))
    tall = kept.resize((window.side, window.height), Image.Resampling.BILINEAR)
    return np.asarray(tall)[window.top : window.top + window.side]


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels))


def _run_alone(executable: Executable, buffers: HostBuffers, inputs: Tensors) -> Tensors:
    for name, value in inputs.items():
        buffers[name][...] = value
    executable()
    executable.complete()
    return buffers


def _buffer(spec: BufferSpec, batch: int, engine: Engine) -> NDArray[Any]:
    if spec.any_strides and engine.channels_last:
        channels, *sides = spec.shape
        return np.zeros((batch, *sides, channels), spec.dtype).transpose(0, 3, 1, 2)
    return np.zeros((batch, *spec.shape), spec.dtype)


class _HostSlot:
    def __init__(self, runner: HostRunner, *, keep_copies: bool) -> None:
        self._runner = runner
        self._keep_copies = keep_copies
        self._pictures: list[Picture] = []
        self._launched: list[Picture] = []
        self._outputs: list[Outputs] = []

    def add(self, picture: Picture) -> None:
        if isinstance(picture.pixels, GpuImage):
            raise InputError(ON_A_GPU)
        self._pictures.append(
            picture._replace(pixels=picture.pixels.copy()) if self._keep_copies else picture
        )

    def launch(self) -> None:
        self._launched, self._pictures = self._pictures, []
        self._outputs = self._runner.run(self._launched)

    def collect(self) -> list[Outputs]:
        return self._outputs

    def pixels(self, row: int) -> NDArray[Any]:
        pixels, window = self._launched[row]
        return np.asarray(pixels)[window.region.slices]
