"""One volume's way through the detectors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.core.contrast import is_blank, span_of
from radedge.core.geometry import Box, Size, Window
from radedge.core.volumes import Stored, Volume
from radedge.errors import InputError, NonFiniteError
from radedge.execution.sequence import Outputs, Picture, Runner
from radedge.execution.stream import run_stream
from radedge.pipelines.dbt import slices as decoding
from radedge.pipelines.dbt.lesions import CropCache, in_pixels
from radedge.pipelines.dbt.region import Region, Regions, survey
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import FULL, NOT_FINITE
from radedge.pipelines.dbt.slices import GpuSlice, GpuSlices

Decoded = Generator[tuple[int, Stored | GpuSlice], None, None]


class _SliceJob(NamedTuple):
    slice: int
    values: Stored | GpuSlice
    region: Region | None


def needs_turning(values: Stored | GpuSlice, laterality: str | None) -> bool:
    """Whether the breast lies on the other side of the slice from the one that the view names."""
    first, last = values.survey.edges if isinstance(values, GpuSlice) else values[:, [0, -1]].sum(0, np.int64)
    return laterality is not None and laterality != ("R" if first < last else "L")


class VolumeSearch:
    """``detectors`` lends the pipeline and the runner for slices of a shape, or for a window of them.

    A slice's window depends on that slice alone, so no order of slices or volumes, and no stride,
    changes its boxes. Without ``on_gpu``, the CPU decodes the slices.
    """

    def __init__(
        self,
        volume: Volume,
        on_gpu: GpuSlices | None,
        detectors: Callable[[Size, Size | None], AbstractContextManager[tuple[DetectionSequence, Runner]]],
        regions: Regions | None,
        cache: CropCache,
        advance: Callable[[int], None],
    ) -> None:
        self._volume, self._on_gpu, self._detectors, self._regions = volume, on_gpu, detectors, regions
        self._cache, self._advance = cache, advance
        self._oriented = False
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

    def run(self, stride: int) -> None:
        volume = self._volume
        decode = self._on_gpu.decode if self._on_gpu else partial(decoding.on_cpu, volume)
        for indices in rounds(volume.depths, stride, self._done, self._leads_on):
            with closing(decode(indices)) as slices:
                self._detect(slices if self._oriented else self._opening(slices, indices))
        if skipped := len(volume) - len(self._done):
            self._advance(skipped)

    def _leads_on(self, index: int) -> bool:
        """A blank slice says nothing about what lies beside it."""
        return len(self.boxes[index]) > 0 or index in self.blank

    def _opening(self, slices: Decoded, indices: Sequence[int]) -> Decoded:
        """The first stored slice that is not blank decides the turn, or a volume could not stream."""
        for index in range(len(self._volume)):
            values = next(slices)[1] if index in indices else self._volume.decode(index)
            shape = values.image.shape if isinstance(values, GpuSlice) else values.shape
            self.shape = shape[0], shape[1]
            if isinstance(values, GpuSlice) or not is_blank(span_of(values)):
                self._oriented, self.turned = True, needs_turning(values, self._volume.laterality)
                yield index, values
                break
            self.blank.append(index)
            self._finish(index)
        yield from slices

    def _detect(self, slices: Decoded) -> None:
        for size, jobs in groupby(self._jobs(slices), lambda job: job[0].region and job[0].region.size):
            with (
                self._detectors(self.shape, size) as (pipeline, runner),
                closing(run_stream(runner, jobs, streaming=self._on_gpu is None)) as answers,
            ):
                for job, outputs in answers:
                    if isinstance(outputs, InputError):
                        raise outputs
                    self._take(job, outputs, pipeline)

    def _jobs(self, slices: Decoded) -> Iterator[tuple[_SliceJob, Picture]]:
        for index, values in slices:
            region = self._locate(values)
            window = region.window if region else Window.whole(self.shape, 1)
            if isinstance(values, GpuSlice):
                picture = Picture(values.image.turned() if self.turned else values.image, window)
            else:
                picture = Picture(values := values[::-1, ::-1] if self.turned else values, window)
            yield _SliceJob(index, values, region), picture

    def _locate(self, stored: Stored | GpuSlice) -> Region | None:
        if self._regions is None:
            return None
        tissue = stored.survey.tissue if isinstance(stored, GpuSlice) else survey(stored)[1]
        return self._regions.around(
            tissue.turned(self.shape) if self.turned and tissue.width else tissue, self.shape
        )

    def _finish(self, index: int) -> None:
        self._done.add(index)
        self._advance(1)

    def _take(self, job: _SliceJob, outputs: Outputs, pipeline: DetectionSequence) -> None:
        index, values = job.slice, job.values
        low, high = outputs["span"].tolist()
        flags = [outputs[f"{name}_flags"][0] for name in pipeline.graphs]
        if is_blank((low, high)):
            self.blank.append(index)
        elif NOT_FINITE in flags:
            raise NonFiniteError(f"a detector's output for frame {index} is not finite")
        else:
            boxes = self.boxes[index] = in_pixels(outputs[pipeline.found], self.shape)
            area = job.region.area if job.region else Box.whole(self.shape)
            self._area = area.joined(self._area or area)
            if FULL in flags:
                self.full.append(index)
            if isinstance(values, GpuSlice):
                assert self._on_gpu is not None
                self._on_gpu.keep(index, values, boxes[:, 4].max(initial=0))
            elif len(boxes):
                self._cache.offer(index, values, (low, high), boxes)
        self._finish(index)


def rounds(
    depths: Sequence[int], stride: int, done: Collection[int], leads_on: Callable[[int], bool]
) -> Iterator[list[int]]:
    """Lists of stored indices: every ``stride``-th by depth, then the neighbours of those that lead on.

    The caller puts each list into ``done``, with any other slice that it saw, before it asks for the next.
    """
    at_depth = {depth: index for index, depth in enumerate(depths)}
    indices = {index for index, depth in enumerate(depths) if depth % stride == 0}
    while indices:
        yield sorted(indices)
        beside = {depths[index] + way for index in done if leads_on(index) for way in (-1, 1)}
        indices = {at_depth[depth] for depth in beside if depth in at_depth and at_depth[depth] not in done}
