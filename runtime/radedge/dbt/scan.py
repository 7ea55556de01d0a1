"""One volume's way through the detectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from radedge.contrast import is_blank, span_of
from radedge.cuda.arrays import GpuImage
from radedge.cuda.jpeg2000 import GpuDecoder
from radedge.dbt import decoding
from radedge.dbt.crops import Cutter
from radedge.dbt.detection import FULL, NOT_FINITE, DetectionPipeline
from radedge.dbt.merge import in_pixels
from radedge.errors import InputError, NonFiniteError
from radedge.geometry import Size, Window
from radedge.running.contract import Outputs, Picture, Runner
from radedge.running.stream import run_stream
from radedge.volumes import Stored, Volume

Job = tuple[int, Stored | GpuImage]


def needs_turning(values: Stored, laterality: str | None) -> bool:
    """Whether the breast lies on the other side of the slice from the one that the view names."""
    side = "R" if values[:, 0].sum(dtype=np.int64) < values[:, -1].sum(dtype=np.int64) else "L"
    return laterality is not None and side != laterality


class Scan:
    """``detectors`` gives the pipeline and the runner for slices of a shape."""

    def __init__(
        self,
        volume: Volume,
        detectors: Callable[[Size], tuple[DetectionPipeline, Runner]],
        cutter: Cutter,
        advance: Callable[[int], None],
    ) -> None:
        self._volume, self._detectors, self._cutter, self._advance = volume, detectors, cutter, advance
        self._doubted: list[int] = []
        self._decoder: GpuDecoder | None = None
        self._oriented = False
        self.shape: Size = (0, 0)
        self.turned = False
        self.boxes: list[NDArray[np.float64]] = [np.empty((0, 5))] * len(volume)
        """By slice: rows of x0, y0, x1, y1 in the turned slice, and confidence."""
        self.blank: list[int] = []
        self.full: list[int] = []

    def run(self, decoder: GpuDecoder | None) -> None:
        volume, self._decoder = self._volume, decoder
        if decoder and volume.codestreams:
            self._detect(decoding.on_gpu(volume, decoder))
            if self._doubted:
                self._detect(decoding.on_cpu(volume, self._doubted))
        else:
            self._detect(decoding.on_cpu(volume, range(len(volume))))

    def _detect(self, slices: decoding.Decoded) -> None:
        with closing(slices):
            jobs = self._jobs(slices)
            if (first := next(jobs, None)) is None:
                return
            pipeline, runner = self._detectors(self.shape)
            with closing(run_stream(runner, chain([first], jobs))) as answers:
                for (index, values), outputs in answers:
                    if isinstance(outputs, InputError):
                        raise outputs
                    self._take(index, values, outputs, pipeline)

    def _jobs(self, slices: decoding.Decoded) -> Iterator[tuple[Job, Picture]]:
        for index, values in slices:
            # By the first slice, or a volume could not stream. A blank one cannot tell.
            if not self._oriented:
                assert not isinstance(values, GpuImage)
                self.shape = values.shape[0], values.shape[1]
                if is_blank(span_of(values)):
                    self.blank.append(index)
                    self._advance(1)
                    continue
                self._oriented, self.turned = True, needs_turning(values, self._volume.laterality)
            if self.turned:
                values = values.turned() if isinstance(values, GpuImage) else values[::-1, ::-1]
            yield (index, values), Picture(values, Window.whole(self.shape, 1))

    def _take(
        self, index: int, values: Stored | GpuImage, outputs: Outputs, pipeline: DetectionPipeline
    ) -> None:
        low, high = outputs["span"].tolist()
        if isinstance(values, GpuImage):
            assert self._volume.codestreams is not None
            # The GPU's decoder is not believed about a slice that is blank or too bright to be sound.
            if is_blank((low, high)) or high > self._volume.codestreams.largest:
                self._doubted.append(index)
                return
        flags = [outputs[f"{name}_flags"][0] for name in pipeline.graphs]
        if is_blank((low, high)):
            self.blank.append(index)
        elif NOT_FINITE in flags:
            raise NonFiniteError(f"a detector's output for frame {index} is not finite")
        else:
            self.boxes[index] = in_pixels(outputs[pipeline.found], self.shape)
            if FULL in flags:
                self.full.append(index)
            if len(self.boxes[index]):
                self._cutter.offer(index, self._on_host(values), (low, high), self.boxes[index])
        self._advance(1)

    def _on_host(self, values: Stored | GpuImage) -> Stored:
        """A copy from the GPU is far quicker than decoding the slice again for its crops."""
        if not isinstance(values, GpuImage):
            return values
        assert self._decoder is not None
        stored = self._decoder.download(values)
        return stored[::-1, ::-1] if self.turned else stored
