"""The acceptance test's checks.

Each says what it found. It raises ``DeviceError`` on a fault, and ``UnavailableError`` if it cannot tell.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from radedge.acceptance.suites import SUITES, TOMOSYNTHESIS, Case, Suite, suite_of
from radedge.bundle import Bundle, GraphFile
from radedge.bundle.answers import ENGINE_TOLERANCE, KnownAnswers, Tensors, compare
from radedge.bundle.manifest import Shape
from radedge.cuda import jpeg2000
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines.base import Engine, Enqueue, Executable, GpuBuffers, HostBuffers, Target, blame
from radedge.errors import DeviceError, UnavailableError
from radedge.execution.cuda import CudaRunner, run_alone
from radedge.execution.host import HostRunner
from radedge.execution.sequence import Outputs, StepSequence
from radedge.execution.stream import run_many
from radedge.pipelines.base import graphs_of

_OVERFLOW = 1e6  # FP16 ends at 65,504.


def kernels(bundle: Bundle, precision: str, target: Target) -> str:
    """In a CUDA graph, the kernels give the host steps' bits, and the engine what it gives alone."""
    gpu, cases = _gpu_of(target), suite_of(bundle).cases(bundle, graphs_of(bundle, precision))
    for case in cases:
        recorded = _against_host(case, target.engine, gpu)[-1]
        given = {name: np.stack([value] * case.batch) for name, value in recorded.items()}
        shapes = {name: value.shape for name, value in given.items()}
        for graph in case.sequence.graphs.values():
            with _alone(graph, target.engine, gpu, shapes) as run:
                if cause := compare(given, run(given), graph.arithmetic, graph.metric, ENGINE_TOLERANCE):
                    raise DeviceError(
                        f"{graph.name} gives another answer in a CUDA graph than alone: {cause}."
                    )
    return _agreed(cases)


def every_kernel(gpu: Device) -> str:
    """With made-up network outputs, so that it covers settings that no bundle at hand has."""
    checked: list[Case] = []
    for suite in SUITES.values():
        for case in suite.made_up_cases():
            _against_host(case, _MadeUp(suite, overflowed=case.overflowed), gpu)
            checked.append(case)
        if wrong := [name for name, pair in suite.other_kernels(gpu).items() if _difference(*pair)]:
            raise DeviceError(
                f"outside the CUDA graph, the kernels and the host differ in {', '.join(wrong)}."
            )
    return _agreed(checked)


def changing_sizes(model: Any) -> str:
    """An input's result does not depend on what came before it, or on whether it was streamed."""
    suite = suite_of(model.bundle)
    inputs = suite.phantoms
    first = [model(each) for each in inputs]
    again = suite.stream(model, inputs[::-1])
    for phantom, before, after in zip(inputs, first, again[::-1], strict=True):
        if part := _difference(before, after):
            size = "×".join(map(str, phantom.shape))
            raise DeviceError(f"a phantom of {size} gave another {part} when it came in another order.")
    return f"{len(inputs)} sizes give the same results in either order"


def overflow(bundle: Bundle, target: Target) -> str:
    """An overflow in FP16 must reach the outputs, where it costs the frame its verdict."""
    gpu, reference, shown = _gpu_of(target), graphs_of(bundle, "fp32"), []
    for name, graph in graphs_of(bundle, "fp16").items():
        if graph.arithmetic != "fp16":
            continue
        probes = KnownAnswers.load(graph).inputs
        inputs = {
            key: value[:1] * np.float32(_OVERFLOW / np.abs(value[0]).max()) for key, value in probes.items()
        }
        shapes = {key: (1, *shape) for key, shape in graph.signature.tensors.items()}
        with _alone(graph, target.engine, gpu, shapes) as run:
            found = run(inputs)
        if not all(np.isfinite(found[key]).all() for key in suite_of(bundle).watched(list(found))):
            shown.append(name)
            continue
        with _alone(reference[name], target.engine, gpu, shapes) as run:  # It may have stayed in range.
            if cause := compare(found, run(inputs), "fp16", graph.metric, ENGINE_TOLERANCE):
                raise DeviceError(
                    f"{target.engine} hides an FP16 overflow in {name}, so a verdict could be wrong: "
                    f"{cause}. Use another --engine, or --precision fp32."
                )
    if not shown:
        raise UnavailableError("no graph could be made to overflow.")
    return f"it shows in the outputs of {', '.join(shown)}"


def decoding(gpu: Device) -> str:
    """nvImageCodec gives the stored values of lossless JPEG 2000."""
    import imagecodecs

    decoder = jpeg2000.open_decoder(gpu.ordinal)
    if decoder is None:
        raise DeviceError("nvImageCodec is installed but does not start, so the CPU will decode slices.")
    slices = [volume[0] << shift for volume in TOMOSYNTHESIS.phantoms for shift in (0, 2, 6)]
    with closing(decoder):
        for values in slices:
            bits = int(values.max()).bit_length()
            data = imagecodecs.jpeg2k_encode(values, codecformat="j2k", reversible=True, bitspersample=bits)
            if not decoder.reproduces(bytes(data), values):
                raise DeviceError(
                    f"nvImageCodec does not reproduce a lossless slice of {bits} bits. "
                    "Install another version, or remove it so that the CPU decodes."
                )
    return f"{len(slices)} slices of up to 16 bits are exact"


def _gpu_of(target: Target) -> Device:
    if target.gpu is None:
        raise UnavailableError("it needs a GPU.")
    return target.gpu


class _MadeUp(Engine):
    """Its outputs are fixed and random, or NaN as after an overflow."""

    name, on_gpu, verified = "made-up outputs", True, False

    def __init__(self, suite: Suite, *, overflowed: bool) -> None:
        self._suite, self._scale = suite, np.nan if overflowed else 1

    def _load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        for name in graph.signature.outputs:
            # Outputs of one shape are nearly alike, so that two detectors' boxes pair up.
            shared, own = (np.random.default_rng(seed) for seed in (0, list(name.encode())))
            values = shared.random(buffers[name].shape) + 0.02 * own.random(buffers[name].shape)
            gpu.write(buffers[name], self._scale * self._suite.made_up_output(name, values))
        return lambda: None


class _Replay(Engine):
    """Gives the outputs that the GPU gave."""

    name, on_cpu, verified = "replay", True, False
    outputs: Outputs

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        def run() -> None:
            for name in graph.signature.outputs:
                buffers[name][...] = self.outputs[name]

        return Executable(run)


class _Exposed:
    """A sequence that returns every one of its buffers."""

    def __init__(self, sequence: StepSequence) -> None:
        self._sequence = sequence
        self.buffers = {name: replace(spec, returned=True) for name, spec in sequence.buffers.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence, name)


def _against_host(case: Case, engine: Engine, gpu: Device) -> list[Outputs]:
    """The GPU's buffers for each picture. Given the same network outputs, the host's must agree."""
    sequence = cast(StepSequence, _Exposed(case.sequence))
    with closing(CudaRunner(sequence, engine, case.batch, gpu)) as runner:
        results = run_many(runner, case.pictures)
    with closing(HostRunner(sequence, replay := _Replay(), 1)) as host:
        for picture, found in zip(case.pictures, results, strict=True):
            replay.outputs = found
            (expected,) = run_many(host, [picture])
            if wrong := [name for name in expected if _difference(found[name], expected[name], name)]:
                size = "×".join(map(str, picture.pixels.shape))
                raise DeviceError(
                    f"on a phantom of {size}, the kernels and the host differ in {', '.join(wrong)}."
                )
    return results


def _agreed(cases: Sequence[Case]) -> str:
    return f"every buffer equals the host's on {sum(len(case.pictures) for case in cases)} pictures"


@contextmanager
def _alone(
    graph: GraphFile, engine: Engine, device: Device, shapes: Mapping[str, Shape]
) -> Iterator[Callable[[Tensors], Tensors]]:
    """One engine, outside any CUDA graph, as a function from its inputs to its outputs."""
    with closing(Gpu(device)) as gpu, gpu.in_use(), blame(f"{graph.path}: {engine} cannot run it"):
        buffers = {name: gpu.array(shapes[name], np.float32) for name in graph.signature.tensors}
        yield partial(run_alone, graph, engine.load_on_gpu(graph, buffers, gpu), buffers, gpu)


def _difference(first: Any, second: Any, name: str = "result") -> str | None:
    """Names the first part of two results that is not the same. A frame's place in its stream may differ."""
    if type(first) is not type(second):
        return name
    if isinstance(first, np.ndarray):
        return None if np.array_equal(first, second, equal_nan=True) else name
    if dataclasses.is_dataclass(first):
        parts = [(getattr(first, f.name), getattr(second, f.name), f.name) for f in dataclasses.fields(first)]
    elif isinstance(first, dict | tuple | list) and len(first) == len(second):
        parts = [
            (first[key], second[key], name)
            for key in (first if isinstance(first, dict) else range(len(first)))
        ]
    else:
        return None if first == second else name
    return next(filter(None, (_difference(*part) for part in parts if part[2] != "frame")), None)
