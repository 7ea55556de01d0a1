"""The acceptance test's checks.

Each says what it found. It raises ``DeviceError`` on a fault, and ``UnavailableError`` if it cannot tell.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from radedge.acceptance.timing import phantoms
from radedge.bundle import Bundle, GraphFile
from radedge.bundle.answers import ENGINE_TOLERANCE, KnownAnswers, Tensors, compare
from radedge.bundle.manifest import Shape, Signature, Weights
from radedge.core.contrast import stretch
from radedge.core.geometry import Box, Window
from radedge.cuda import jpeg2000
from radedge.cuda.arrays import GpuImage
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines.base import Engine, Enqueue, Executable, GpuBuffers, HostBuffers, Target, blame
from radedge.errors import DeviceError, UnavailableError
from radedge.execution.cuda import CudaRunner, run_alone
from radedge.execution.host import HostRunner
from radedge.execution.inputs import picture_of
from radedge.execution.sequence import Outputs, Picture, StepSequence
from radedge.execution.stream import run_many
from radedge.pipelines.base import graphs_of
from radedge.pipelines.dbt import settings as dbt
from radedge.pipelines.dbt.cuda_steps import CudaSlices
from radedge.pipelines.dbt.region import survey
from radedge.pipelines.dbt.sequence import ClassificationSequence, DetectionSequence
from radedge.pipelines.dbt.settings import CONFIDENCE
from radedge.pipelines.radformer import settings as radformer
from radedge.pipelines.radformer.sequence import RadFormerSequence

_OVERFLOW = 1e6  # FP16 ends at 65,504.
_CROPS = 8  # The classifier's usual batch, so that no further plan is built.


class Case(NamedTuple):
    """A sequence, and pictures of several sizes to put through one recording of it."""

    sequence: StepSequence
    pictures: Sequence[Picture]
    batch: int = 1


def kernels(bundle: Bundle, precision: str, target: Target) -> str:
    """In a CUDA graph, the kernels give the host steps' bits, and the engine what it gives alone."""
    gpu, graphs = _gpu_of(target), graphs_of(bundle, precision)
    if bundle.manifest.pipeline == "dbt":
        cases = _dbt_cases(bundle, dbt.Settings.of(bundle), graphs)
    else:
        cases = [_radformer_case(radformer.Settings.of(bundle), graphs)]
    for case in cases:
        recorded = _against_host(case, target.engine, gpu)[-1]
        given = {name: np.stack([value] * case.batch) for name, value in recorded.items()}
        for graph in case.sequence.graphs.values():
            with _alone(
                graph, target.engine, gpu, {name: value.shape for name, value in given.items()}
            ) as run:
                if cause := compare(given, run(given), graph.arithmetic, graph.metric, ENGINE_TOLERANCE):
                    raise DeviceError(
                        f"{graph.name} gives another answer in a CUDA graph than alone: {cause}."
                    )
    return _agreed(cases)


def every_kernel(ultrasound: Bundle, gpu: Device) -> str:
    """With made-up network outputs, so that it covers each crop mode, and DBT with no such bundle."""
    usual, graphs = radformer.Settings.of(ultrasound), ultrasound.graphs("fp32")
    modes = [("release", "otsu"), *(("paper", name) for name in radformer.BINARISATIONS)]
    cases = [_radformer_case(replace(usual, crop=crop, binarisation=name), graphs) for crop, name in modes]
    cases += (tomosynthesis := _dbt_cases(ultrasound, *_made_up_dbt()))
    cases.append(tomosynthesis[0]._replace(batch=2))  # A large GPU runs several slices at once.
    for case in cases:
        _against_host(case, _MadeUp(), gpu)
    _against_host(
        tomosynthesis[0], _MadeUp(np.nan), gpu
    )  # It is a kernel that must notice a detector's overflow.
    _slice_steps(gpu)
    return _agreed(cases)


def changing_sizes(model: Any) -> str:
    """An input's result does not depend on what came before it, or on whether it was streamed."""
    inputs = phantoms(model.bundle.manifest.pipeline)
    first = [model(each) for each in inputs]
    again = model.stream(inputs[::-1]) if hasattr(model, "stream") else map(model, inputs[::-1])
    for phantom, before, after in zip(inputs, first, list(again)[::-1], strict=True):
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
        # A detector's boxes are read only where its confidence is high.
        watched = [key for key in found if key.endswith(CONFIDENCE)] or list(found)
        if not all(np.isfinite(found[key]).all() for key in watched):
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
    slices = [volume[0] << shift for volume in phantoms("dbt") for shift in (0, 2, 6)]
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


def _radformer_case(settings: radformer.Settings, graphs: Mapping[str, GraphFile]) -> Case:
    pictures = [picture_of(frame, radformer.SIDE) for frame in phantoms("radformer")]
    return Case(RadFormerSequence(settings, graphs, words=1), pictures)


def _dbt_cases(bundle: Bundle, settings: dbt.Settings, graphs: Mapping[str, GraphFile]) -> list[Case]:
    large, small = (volume[1] for volume in phantoms("dbt"))
    slices = [Picture(each, Window.whole(each.shape, 1)) for each in (large, small[::-1, ::-1])]
    squares = [(large[200:, 100:][:side, :side] >> 2).astype(np.uint8) for side in (57, 300)]
    crops = [Picture(each, Window.whole(each.shape, dbt.SIDE)) for each in squares]
    detection = DetectionSequence(bundle, settings, graphs, dbt.USUAL_SLICE)
    return [Case(detection, slices), Case(ClassificationSequence(graphs), crops, _CROPS)]


def _made_up_dbt() -> tuple[dbt.Settings, dict[str, GraphFile]]:
    """Two detectors and a classifier that have tensors, but no files."""
    weights, canvas = Weights("", "", ""), (192, 160)
    detector = dbt.Detector("yolov8", weights, canvas, True, (8, 16, 32))
    settings = dbt.Settings((detector, detector), dbt.Classifier(weights, (0, 1), ((1, 0), (0, 1))))
    tensors = {
        name: dbt.detector_tensors(name, canvas, detector.cells(canvas)) for name in settings.named_detectors
    }
    tensors[dbt.CLASSIFIER] = dbt.classifier_tensors(2, 2)
    return settings, {
        name: GraphFile(name, "fp32", Path(name), "", Signature(*pair, ""), Path())
        for name, pair in tensors.items()
    }


class _MadeUp(Engine):
    """Its outputs are fixed and random. Both detectors' are alike, so that boxes pair up."""

    name, on_gpu, verified = "made-up outputs", True, False

    def __init__(self, scale: float = 1) -> None:
        self._scale = scale

    def _load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        for name in graph.signature.outputs:
            shape = buffers[name].shape
            values = np.random.default_rng(0).random(shape) + 0.02 * np.random.default_rng(
                list(name.encode())
            ).random(shape)
            if name.endswith("_boxes"):
                values *= np.array([160, 192, 40, 40])[:, None]
            gpu.write(
                buffers[name], self._scale * (values**12 / 1.3 if name.endswith(CONFIDENCE) else values)
            )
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
    """A pipeline that returns every one of its buffers."""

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


def _slice_steps(device: Device) -> None:
    """The kernels that measure, cut and reduce a slice that was decoded on the GPU."""
    values, square = phantoms("dbt")[0][1], Box(100, 200, 171, 271)
    (span, tissue), shades = survey(values), stretch(np.arange(1024, dtype=np.uint16))
    preview = np.asarray(Image.fromarray(shades[values]).reduce(3))
    with closing(Gpu(device)) as gpu, gpu.in_use():
        steps, stored, scratch = CudaSlices(gpu), *(gpu.array(values.shape, np.uint16) for _ in range(2))
        crop, reduced = (
            gpu.array((square.height, square.width), np.uint8),
            gpu.array((1, *preview.shape), np.uint8),
        )
        gpu.write(stored, values)
        image = GpuImage.from_interface(stored.__cuda_array_interface__, None)
        steps.cut_crops([(image.part(square), span)], [crop.address])
        pairs = {
            "crop": (gpu.read(crop), stretch(stretch(values)[square.slices])),
            "survey": (
                tuple(steps.survey([image])[0]),
                (span, tissue, tuple(values[:, [0, -1]].sum(axis=0).tolist())),
            ),
            "preview": (steps.reduce([image], [shades], 3, reduced)[0], preview),
            "comparison": (
                [steps.differs(image, each, scratch.address) for each in (values, values + 1)],
                [False, True],
            ),
        }
    if wrong := [name for name, pair in pairs.items() if _difference(*pair)]:
        raise DeviceError(
            f"on a slice in the GPU's memory, the kernels and the host differ in {', '.join(wrong)}."
        )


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
