"""One volume's way through the detectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.contrast import is_blank, span_of
from radedge.cuda.arrays import GpuImage
from radedge.cuda.jpeg2000 import GpuDecoder
from radedge.dbt import decoding
from radedge.dbt.crops import Cutter
from radedge.dbt.merge import in_pixels
from radedge.dbt.pipeline import FULL, NOT_FINITE, DetectionPipeline
from radedge.dbt.region import Region
from radedge.dbt.stride import waves
from radedge.errors import InputError, NonFiniteError
from radedge.geometry import Box, Size, Window
from radedge.running.contract import Outputs, Picture, Runner
from radedge.running.stream import run_stream
from radedge.volumes import Stored, Volume


class Job(NamedTuple):
    slice: int
    values: Stored | GpuImage
    region: Region | None


def needs_turning(values: Stored, laterality: str | None) -> bool:
    """Whether the breast lies on the other side of the slice from the one that the view names."""
    side = "R" if values[:, 0].sum(dtype=np.int64) < values[:, -1].sum(dtype=np.int64) else "L"
    return laterality is not None and side != laterality


class Scan:
    """``detectors`` gives the pipeline and the runner for slices of a shape, or for a window of them.

    ``locate`` gives a turned slice's window. It depends on that slice alone, so no order of slices or
    volumes, and no stride, changes a slice's boxes.
    """

    def __init__(
        self,
        volume: Volume,
        detectors: Callable[[Size, Size | None], tuple[DetectionPipeline, Runner]],
        locate: Callable[[Stored | GpuImage], Region | None],
        cutter: Cutter,
        advance: Callable[[int], None],
    ) -> None:
        self._volume, self._detectors, self._locate = volume, detectors, locate
        self._cutter, self._advance = cutter, advance
        self._doubted: list[int] = []
        self._decoder: GpuDecoder | None = None
        self._oriented = self._decodes_on_gpu = False
        self._done: set[int] = set()
        self._area: Box | None = None
        self.shape: Size = (0, 0)
        self.turned = False
        self.boxes: list[NDArray[np.float64]] = [np.empty((0, 5))] * len(volume)
        """By slice: rows of x0, y0, x1, y1 in the turned slice, and confidence."""
        self.blank: list[int] = []
        self.full: list[int] = []

    @property
    def searched(self) -> int:
        return len(self._done) - len(self.blank)

    @property
    def region(self) -> Box | None:
        """In stored pixels, around all that was searched, unless that is the whole slice."""
        if self._area is None or (self._area.height, self._area.width) == self.shape:
            return None
        return self._area.turned(self.shape) if self.turned else self._area

    def run(self, decoder: GpuDecoder | None, stride: int) -> None:
        volume = self._volume
        self._decoder = decoder if volume.codestreams else None
        for wave in waves(volume.depths, stride, self._done, self._leads_on):
            self._detect(self._decoded(wave))
            if self._doubted:
                doubted, self._doubted = self._doubted, []
                self._detect(decoding.on_cpu(volume, doubted))
        if skipped := len(volume) - len(self._done):
            self._advance(skipped)

    def _leads_on(self, index: int) -> bool:
        """A blank slice says nothing about what lies beside it."""
        return len(self.boxes[index]) > 0 or index in self.blank

    def _decoded(self, indices: Sequence[int]) -> decoding.Decoded:
        volume, decoder = self._volume, self._decoder
        if not self._oriented:
            if decoder:
                return decoding.opening_on_gpu(volume, indices, decoder)
            return decoding.opening_on_cpu(volume, indices)
        if decoder and self._decodes_on_gpu:
            return decoding.on_gpu(volume, indices, decoder, self.shape)
        return decoding.on_cpu(volume, indices)

    def _detect(self, slices: decoding.Decoded) -> None:
        with closing(slices):
            for size, jobs in groupby(self._jobs(slices), lambda job: job[0].region and job[0].region.size):
                pipeline, runner = self._detectors(self.shape, size)
                with closing(run_stream(runner, jobs)) as answers:
                    for job, outputs in answers:
                        if isinstance(outputs, InputError):
                            raise outputs
                        self._take(job, outputs, pipeline)

    def _jobs(self, slices: decoding.Decoded) -> Iterator[tuple[Job, Picture]]:
        for index, values in slices:
            self._decodes_on_gpu |= isinstance(values, GpuImage)
            # By the first slice, or a volume could not stream. A blank one cannot tell.
            if not self._oriented:
                assert not isinstance(values, GpuImage)
                self.shape = values.shape[0], values.shape[1]
                if is_blank(span_of(values)):
                    self.blank.append(index)
                    self._finish(index)
                    continue
                self._oriented, self.turned = True, needs_turning(values, self._volume.laterality)
            if self.turned:
                values = values.turned() if isinstance(values, GpuImage) else values[::-1, ::-1]
            region = self._locate(values)
            window = region.window if region else Window.whole(self.shape, 1)
            yield Job(index, values, region), Picture(values, window)

    def _finish(self, index: int) -> None:
        self._done.add(index)
        self._advance(1)

    def _take(self, job: Job, outputs: Outputs, pipeline: DetectionPipeline) -> None:
        index, values = job.slice, job.values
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
            area = job.region.area if job.region else Box.whole(self.shape)
            self._area = area.joined(self._area or area)
            if FULL in flags:
                self.full.append(index)
            if len(self.boxes[index]):
                self._cutter.offer(index, self._on_host(values), (low, high), self.boxes[index])
        self._finish(index)

    def _on_host(self, values: Stored | GpuImage) -> Stored:
        """A copy from the GPU is far quicker than decoding the slice again for its crops."""
        if not isinstance(values, GpuImage):
            return values
        assert self._decoder is not None
        stored = self._decoder.download(values)
        return stored[::-1, ::-1] if self.turned else stored
