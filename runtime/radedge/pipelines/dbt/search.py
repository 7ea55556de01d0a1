"""One volume's way through the detectors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.manifest import STAGE_MEANS
from radedge.core.classes import Floats
from radedge.core.findings import SecondLook
from radedge.core.geometry import Box, Size
from radedge.core.volumes import Volume
from radedge.cuda.arrays import GpuImage
from radedge.errors import BlankFrameError, DeclinedError, InputError, NonFiniteError
from radedge.execution.sequence import Outputs, Picture, Runner
from radedge.execution.stream import run_stream
from radedge.pipelines.dbt.lesions import CropCache, NamedBox, in_pixels, link_reach
from radedge.pipelines.dbt.previews import Previews
from radedge.pipelines.dbt.region import Region, Regions
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import FULL, NOT_FINITE
from radedge.pipelines.dbt.slices import GpuSlices, Shortcut, Slices, on_cpu
from radedge.pipelines.dbt.tissue import Surveyed, read_slice
from radedge.pipelines.domain import Reference

_SAMPLE = 6  # If each of so many slices is unlike the reference, the rest are not searched.


class Detectors(NamedTuple):
    """In one precision, at one threshold."""

    lend: Callable[[Size, Size | None], AbstractContextManager[tuple[DetectionSequence, Runner]]]
    """The sequence and the runner for slices of a shape, or for a window of them."""
    regions: Regions | None


class SearchConfig(NamedTuple):
    detectors: Detectors
    stride: int
    reference: Reference | None
    as_published: bool
    any_image: bool


class SliceJob(NamedTuple):
    number: int
    slice: Surveyed
    region: Region | None


Take = Callable[[SliceJob, Outputs, DetectionSequence], None]


class VolumeSearch:
    """Finds each slice's boxes. Without ``on_gpu``, the CPU decodes the slices.

    A slice's window depends on that slice alone, so no order of slices or volumes, and no stride,
    changes its boxes.
    """

    def __init__(
        self,
        volume: Volume,
        config: SearchConfig,
        on_gpu: GpuSlices | None,
        cache: CropCache,
        advance: Callable[[int], None],
        previews: Previews | None = None,
    ) -> None:
        self._volume, self._config, self._on_gpu = volume, config, on_gpu
        self._cache, self._advance, self._previews = cache, advance, previews
        self._gate = None if config.any_image else config.reference
        self._done: set[int] = set()
        self._means: dict[int, Floats] = {}
        self._area: Box | None = None
        self.shape: Size = (0, 0)
        self.turned = False
        self.boxes: list[NDArray[np.float64]] = [np.empty((0, 5))] * len(volume)
        """By slice: rows of x0, y0, x1, y1 in the turned slice, and confidence."""
        self.named: dict[int, list[NamedBox]] = {}
        """By slice, the boxes that a detector gave one of several classes."""
        self.blank: list[int] = []
        self.full: list[int] = []
        """The slices on which a detector had more boxes than it keeps."""
        self.set_aside: dict[str, set[int]] = defaultdict(set)
        """What was removed as not tissue, and from which slices."""
        self.distance: float | None = None

    @property
    def second_look(self) -> SecondLook | None:
        return None

    @property
    def searched(self) -> int:
        return len(self._done) - len(self.blank)

    @property
    def region(self) -> Box | None:
        """In stored pixels, around all that was searched, unless that is the whole slice."""
        if self._area is None or (self._area.height, self._area.width) == self.shape:
            return None
        return self._area.turned(self.shape) if self.turned else self._area

    @property
    def stage_means(self) -> Floats | None:
        return np.stack([self._means[index] for index in sorted(self._means)]) if self._means else None

    def run(self) -> None:
        """Raises an ``InputError`` if the volume is blank, or unlike the bundle's own."""
        volume, config = self._volume, self._config
        reach = 1 if config.as_published else link_reach(len(volume))  # So that a lesion is searched whole.
        for indices in rounds(volume.depths, config.stride, self._done, self._leads_on, reach):
            self._search(indices)
        self._settle()
        if skipped := len(volume) - len(self._done):
            self._advance(skipped)
        if not self.searched:
            what = "the image is" if len(volume) == 1 else f"all {len(volume)} slices are"
            apart = f", but for {' and '.join(self.set_aside)}" if self.set_aside else ""
            raise BlankFrameError(
                f"{subject_of(volume)}: {what} blank{apart}, so it gets no verdict. Check the export."
            )
        if config.reference and (means := self.stage_means) is not None:
            self.distance = config.reference.distance(means)
            if self._gate and self.distance > 1:
                raise self._declined(self.distance)

    def _search(self, indices: Sequence[int]) -> None:
        order = sample_first(indices, self._volume.depths) if self._gate and not self._done else indices
        self._detect(order, self._config.detectors, self._take)

    def _settle(self) -> None:
        """For a search whose first pass can leave doubts."""

    def _leads_on(self, index: int) -> bool:
        """A blank slice says nothing about what lies beside it."""
        return len(self.boxes[index]) > 0 or index in self.blank

    def _orienting(self, slices: Slices, order: Sequence[int]) -> Slices:
        """The first stored slice that is not blank decides the turn, or a volume could not stream."""
        taken = index = 0
        for index in range(len(self._volume)):
            if taken < len(order) and order[taken] == index:
                item, taken = next(slices)[1], taken + 1
            else:
                item = read_slice(self._volume, index, self._config.as_published)
            self.shape, self.turned = item.shape, item.survey.needs_turning(self._volume.laterality)
            yield index, item
            if not item.blank:
                break
        for later, item in slices:
            if later > index:
                yield later, item
            else:  # It was read out of turn, above.
                self._keep(later, item, np.empty((0, 5)))

    def _detect(
        self, order: Sequence[int], detectors: Detectors, take: Take, shortcut: Shortcut | None = None
    ) -> None:
        """The CPU tries any ``shortcut`` first. It may give slices at half size, once the shape is known."""
        volume, published = self._volume, self._config.as_published
        slices = self._on_gpu.decode(order) if self._on_gpu else on_cpu(volume, order, published, shortcut)
        jobs = self._jobs(slices if any(self.shape) else self._orienting(slices, order), detectors.regions)
        with closing(slices):
            for size, alike in groupby(jobs, lambda job: job[0].region and job[0].region.size):
                with (
                    detectors.lend(self.shape, size) as (sequence, runner),
                    closing(run_stream(runner, alike, streaming=self._on_gpu is None)) as answers,
                ):
                    for job, outputs in answers:
                        if isinstance(outputs, InputError):
                            raise outputs
                        take(job, outputs, sequence)

    def _jobs(self, slices: Slices, regions: Regions | None) -> Iterator[tuple[SliceJob, Picture]]:
        for index, item in slices:
            for name in item.set_aside:
                self.set_aside[name].add(index)
            if item.blank:
                self.blank.append(index)
                self._finish(index)
                continue
            factor = 1 if item.shape == self.shape else 2
            tissue = Box(*(factor * end for end in item.tissue(self.turned))).within(self.shape)
            region = regions.around(tissue, self.shape) if regions else None
            window = replace(region.window, region=Box.whole(item.shape)) if region else None
            yield SliceJob(index, item, region), item.picture(window, self.turned)

    def _take(self, job: SliceJob, outputs: Outputs, sequence: DetectionSequence) -> None:
        index, means = job.number, outputs.get(STAGE_MEANS)
        flags = [outputs[f"{name}_flags"][0] for name in sequence.graphs]
        if NOT_FINITE in flags or (means is not None and not np.isfinite(means).all()):
            raise NonFiniteError(f"a detector's output for slice {index + 1} is not finite")
        if FULL in flags:
            self.full.append(index)
        self.boxes[index] = in_pixels(outputs[sequence.found], self.shape)
        self.named[index] = sequence.named(outputs, self.shape)
        self._searched(job, self.boxes[index])
        if means is not None:
            self._means[index] = means
            if self._gate and len(self._means) == _SAMPLE:
                distances = [self._gate.distance(row) for row in self._means.values()]
                if min(distances) > 1:
                    raise self._declined(float(np.median(distances)))

    def _searched(self, job: SliceJob, boxes: NDArray[np.float64]) -> None:
        area = job.region.area if job.region else Box.whole(self.shape)
        self._area = area.joined(self._area or area)
        self._keep(job.number, job.slice, boxes)
        self._finish(job.number)

    def _keep(self, index: int, item: Surveyed, boxes: NDArray[np.float64]) -> None:
        """For cutting its crops later, and for pictures."""
        if self._previews and not isinstance(item.pixels, GpuImage):
            self._previews.offer(index, item)
        if isinstance(item.pixels, GpuImage):
            assert self._on_gpu is not None
            self._on_gpu.keep(index, item.pixels, item.survey.span, boxes[:, 4].max(initial=0))
        elif len(boxes):
            values = item.pixels[::-1, ::-1] if self.turned else item.pixels
            self._cache.offer(index, values, item.survey.span, boxes)

    def _finish(self, index: int) -> None:
        self._advance(int(index not in self._done))
        self._done.add(index)

    def _declined(self, distance: float) -> DeclinedError:
        return DeclinedError(
            f"{subject_of(self._volume)}: it is unlike the images that this model was made from (distance "
            f"{distance:.2f}, limit 1), so it gets no verdict. Use a bundle made for such images. If the "
            "model is known to suit them, add some with `radedge reference`."
        )


def subject_of(volume: Volume) -> str:
    return volume.source or "The volume"


def rounds(
    depths: Sequence[int], stride: int, done: Collection[int], leads_on: Callable[[int], bool], reach: int
) -> Iterator[list[int]]:
    """Lists of stored indices: every ``stride``-th by depth, then all within ``reach`` of those that lead on.

    The caller puts each list into ``done``, with any other slice that it saw, before it asks for the next.
    """
    at_depth = {depth: index for index, depth in enumerate(depths)}
    indices = {index for index, depth in enumerate(depths) if depth % stride == 0}
    while indices:
        yield sorted(indices)
        beside = {
            depths[index] + way for index in done if leads_on(index) for way in range(-reach, reach + 1)
        }
        indices = {at_depth[depth] for depth in beside if depth in at_depth and at_depth[depth] not in done}


def sample_first(indices: Sequence[int], depths: Sequence[int]) -> list[int]:
    """After the first slice come a few from the middle half, since the outer ones are blurred."""
    by_depth = sorted(indices, key=depths.__getitem__)
    sample = [by_depth[int(place * len(indices))] for place in np.linspace(0.25, 0.75, _SAMPLE - 1)]
    return list(dict.fromkeys([indices[0], *sample, *indices]))
