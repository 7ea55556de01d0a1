"""For each pipeline, the phantoms and the sequences that the checks and timings run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from radedge.bundle import Bundle, GraphFile
from radedge.bundle.folder import DEMO_ULTRASOUND
from radedge.bundle.manifest import Signature, Weights
from radedge.core.contrast import stretch
from radedge.core.geometry import Box, Window
from radedge.cuda.arrays import GpuImage
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.errors import UnavailableError
from radedge.execution.sequence import Picture, StepSequence
from radedge.phantoms import breast, ultrasound
from radedge.pipelines.dbt import settings as dbt
from radedge.pipelines.dbt.cuda_steps import SOURCE as DBT_KERNELS
from radedge.pipelines.dbt.cuda_steps import CudaSlices
from radedge.pipelines.dbt.previews import mean_of_squares
from radedge.pipelines.dbt.sequence import ClassificationSequence, DetectionSequence
from radedge.pipelines.dbt.settings import CONFIDENCE
from radedge.pipelines.dbt.tissue import Cells, surveyed
from radedge.pipelines.inputs import picture_of
from radedge.pipelines.radformer import settings as radformer
from radedge.pipelines.radformer.cuda_steps import SOURCE as RADFORMER_KERNELS
from radedge.pipelines.radformer.sequence import RadFormerSequence

Array = NDArray[Any]
Graphs = Mapping[str, GraphFile]

# Rows and columns. One is smaller than the network's input, and one outgrows a slot's first 4 MiB.
_FRAMES = (480, 640), (131, 97), (1080, 1920), (601, 333)
_SLICES = (614, 499), (307, 249)  # The proportions of BCS-DBT, for which the detectors are already built.
_DEPTH = 4  # Slices in a phantom.
_CROPS = 8  # The classifier's usual batch, so that no further plan is built.


class Case(NamedTuple):
    """A sequence, and pictures of several sizes to put through one recording of it."""

    sequence: StepSequence
    pictures: Sequence[Picture]
    batch: int = 1
    overflowed: bool = False
    """Whether its made-up network outputs are NaN, which a kernel must notice."""


class Suite(ABC):
    source: Path
    """Of the pipeline's kernels."""
    batches_inputs = False
    """Whether a model's batch is one of inputs, and not one of parts of an input."""

    @cached_property
    @abstractmethod
    def phantoms(self) -> list[Array]:
        """A model's inputs, each of another size."""

    @property
    def timed(self) -> list[Array]:
        """Inputs of the first phantom's size."""
        return self.phantoms[:1]

    def stream(self, model: Any, inputs: Iterable[Array]) -> list[Any]:
        return list(model.stream(inputs) if self.batches_inputs else map(model, inputs))

    @abstractmethod
    def cases(self, bundle: Bundle, graphs: Graphs) -> list[Case]:
        """Each of the sequences that this bundle runs."""

    @abstractmethod
    def made_up_cases(self) -> list[Case]:
        """Sequences that reach every kernel between them. Their graphs are never run."""

    def made_up_output(self, name: str, values: Array) -> Array:
        """Random values from 0 to about 1, brought to that output's usual range."""
        return values

    def other_kernels(self, device: Device) -> Mapping[str, tuple[Any, Any]]:
        """By name, what the kernels outside any sequence give, and what the host does."""
        return {}

    def watched(self, outputs: list[str]) -> list[str]:
        """Those of a graph's outputs in which an overflow is noticed."""
        return outputs


class _Ultrasound(Suite):
    source, batches_inputs = RADFORMER_KERNELS, True

    @cached_property
    def phantoms(self) -> list[Array]:
        random = np.random.default_rng(0)
        scenes = (ultrasound.sweep(random, label)[0][0] for label in (*ultrasound.LABELS, "benign"))
        frames: list[Array] = [
            cv2.resize(scene, shape[::-1]) for scene, shape in zip(scenes, _FRAMES, strict=True)
        ]
        frames[2] = (frames[2][:, :, None] * [1, 0.9, 0.8]).astype(np.uint8)  # Tinted, as some scanners are.
        return frames

    @property
    def timed(self) -> list[Array]:
        """Several scenes, so that one frame's second look does not set the median."""
        return [cv2.resize(frame, _FRAMES[0][::-1]) for frame in self.phantoms]

    def cases(self, bundle: Bundle, graphs: Graphs) -> list[Case]:
        return [self._case(radformer.Settings.of(bundle), graphs)]

    def made_up_cases(self) -> list[Case]:
        demo = Bundle.open(DEMO_ULTRASOUND)
        usual, graphs = radformer.Settings.of(demo), demo.graphs("fp32")
        modes = [("release", "otsu"), *(("paper", name) for name in radformer.BINARISATIONS)]
        cases = [self._case(replace(usual, crop=crop, binarisation=name), graphs) for crop, name in modes]
        centre = cases[0].pictures[0]  # A wide frame's windows share one batch and one upload.
        windows = [centre, centre._replace(window=replace(centre.window, left=0))]
        return [*cases, Case(cases[0].sequence, windows, batch=3)]

    def _case(self, settings: radformer.Settings, graphs: Graphs) -> Case:
        pictures = [picture_of(frame, radformer.SIDE) for frame in self.phantoms]
        return Case(RadFormerSequence(settings, graphs, words=1), pictures)


class _Tomosynthesis(Suite):
    source = DBT_KERNELS

    @cached_property
    def phantoms(self) -> list[Array]:
        slices, planted = breast.volume(np.random.default_rng(0), breast.LABELS, "L")
        return [
            np.stack([cv2.resize(each, shape[::-1]) for each in slices[lesion.slice - 1 :][:_DEPTH]])
            for shape, lesion in zip(_SLICES, planted, strict=True)
        ]

    def cases(self, bundle: Bundle, graphs: Graphs) -> list[Case]:
        return self._cases(bundle, dbt.Settings.of(bundle), graphs)

    def made_up_cases(self) -> list[Case]:
        """Its demo may not be installed, and any bundle will do. A large GPU runs several slices at once."""
        detection, *others = self._cases(Bundle.open(DEMO_ULTRASOUND), *_made_up_dbt())
        return [detection, *others, detection._replace(batch=2), detection._replace(overflowed=True)]

    def made_up_output(self, name: str, values: Array) -> Array:
        if name.endswith("_boxes"):
            values = values * np.array([160, 192, 40, 40])[:, None]
        return values**12 / 1.3 if name.endswith(CONFIDENCE) else values

    def other_kernels(self, device: Device) -> Mapping[str, tuple[Any, Any]]:
        """Those that measure, cut and reduce a slice that was decoded on the GPU."""
        values, square = self.phantoms[0][1], Box(100, 200, 171, 271)
        survey, shades = surveyed(values).survey, stretch(np.arange(1024, dtype=np.uint16))
        preview = mean_of_squares(shades[values], 3)
        with closing(Gpu(device)) as gpu, gpu.in_use():
            steps, stored, scratch = CudaSlices(gpu), *(gpu.array(values.shape, np.uint16) for _ in range(2))
            crop, reduced = (
                gpu.array((square.height, square.width), np.uint8),
                gpu.array((1, *preview.shape), np.uint8),
            )
            gpu.write(stored, values)
            image = GpuImage.from_interface(stored.__cuda_array_interface__, None)
            steps.cut_crops([(image.part(square), survey.span)], [crop.address])
            [(found, cells)], expected = steps.survey([image]), Cells.of(values)
            return {
                "crop": (gpu.read(crop), stretch(stretch(values)[square.slices])),
                "survey": (tuple(found), tuple(survey)),
                "cells": (np.stack([cells.lows, cells.highs]), np.stack([expected.lows, expected.highs])),
                "preview": (steps.reduce([image], [shades], 3, reduced)[0], preview),
                "comparison": (
                    [steps.differs(image, each, scratch.address) for each in (values, values + 1)],
                    [False, True],
                ),
            }

    def watched(self, outputs: list[str]) -> list[str]:
        """A detector's boxes are read only where its confidence is high."""
        return [name for name in outputs if name.endswith(CONFIDENCE)] or outputs

    def _cases(self, bundle: Bundle, settings: dbt.Settings, graphs: Graphs) -> list[Case]:
        large, small = (volume[1] for volume in self.phantoms)
        slices = [surveyed(large).picture(), surveyed(small).picture(turned=True)]
        squares = [(large[200:, 100:][:side, :side] >> 2).astype(np.uint8) for side in (57, 300)]
        crops = [Picture(each, Window.whole(each.shape, dbt.SIDE)) for each in squares]
        detection = DetectionSequence(bundle, settings, graphs, dbt.USUAL_SLICE)
        return [Case(detection, slices), Case(ClassificationSequence(graphs), crops, _CROPS)]


ULTRASOUND, TOMOSYNTHESIS = _Ultrasound(), _Tomosynthesis()
SUITES: dict[str, Suite] = {"radformer": ULTRASOUND, "dbt": TOMOSYNTHESIS}  # By pipeline.


def suite_of(bundle: Bundle) -> Suite:
    if (name := bundle.manifest.pipeline) not in SUITES:
        raise UnavailableError(f"radedge has no phantoms for the {name} pipeline.")
    return SUITES[name]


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
