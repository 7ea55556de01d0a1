"""A loaded DBT bundle."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, product, takewhile
from typing import Any

import numpy as np

from radedge.core.contrast import is_blank, span_of
from radedge.core.findings import Finding, Lesion, Screening
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size, Window
from radedge.core.volumes import Volume
from radedge.cuda.arrays import GpuImage
from radedge.cuda.jpeg2000 import open_decoder
from radedge.errors import BlankFrameError, InputError, NonFiniteError, UsageError
from radedge.execution.model import Graphs, Model, Setup
from radedge.execution.sequence import Picture, Runner
from radedge.execution.stream import run_stream
from radedge.pipelines.dbt.lesions import (
    CropCache,
    Detection,
    Explainer,
    detector_class,
    link_3d,
    nms_3d,
    square_around,
)
from radedge.pipelines.dbt.previews import Previews, around
from radedge.pipelines.dbt.region import Regions, regions_of
from radedge.pipelines.dbt.search import Detectors, SearchConfig, VolumeSearch, subject_of
from radedge.pipelines.dbt.second_look import Margins, SecondLookSearch
from radedge.pipelines.dbt.sequence import ClassificationSequence, DetectionSequence
from radedge.pipelines.dbt.settings import MAX_BOXES, REGION, SIDE, USUAL_SLICE, Settings
from radedge.pipelines.dbt.slices import DecoderError, GpuSlices, SliceMemory
from radedge.pipelines.dbt.verdict import decided
from radedge.pipelines.domain import Reference
from radedge.pipelines.inputs import picture_of, single
from radedge.readers import as_volume
from radedge.system.cores import usable_cores

log = logging.getLogger(__name__)

MAX_FINDINGS = 1000
_SHAPES_KEPT = 2  # BCS-DBT has two widths. Each costs hundreds of megabytes.
_PIXELS_KEPT = 6 * 1280**2  # With a second look, over all shapes. At that size they take up to 3 GB.
# One slice fills a GPU with fewer processors, whose memory a batch's activations would also strain.
_LARGE_GPU, _SLICES_AT_ONCE = 100, 4
# Of one volume's slices on a GPU. They get an eighth of its free memory if that is less.
_MOST_BYTES = 2 << 30


class DbtModel(Model):
    def __init__(
        self,
        setup: Setup,
        *,
        region: bool | None = None,
        stride: int = 1,
        as_published: bool,
        any_image: bool,
    ) -> None:
        if not isinstance(stride, int) or stride < 1:
            raise UsageError(f"The stride is {stride!r}. Give a whole number of slices, from 1.")
        super().__init__(setup, as_published, any_image)
        bundle, gpu = setup.bundle, setup.target.gpu
        self.stride, self.settings = stride, Settings.of(bundle)
        self.margins = Margins.of(bundle.manifest.variants[setup.precision].margins)
        """Those of the variant's second look, if it has one."""
        self._regions = _regions_for(setup, region, self.margins)
        self._deciding = "fp32" if self.margins else setup.precision  # What gives boxes and classes.
        self._preparing = 0.0  # By ``clock``.
        self._memories: list[SliceMemory] = []
        self._explain = Explainer(bundle, self.settings)
        self._batch = (8 if gpu else 1) if setup.batch is None else setup.batch
        self._detecting, self._classifying = threading.Lock(), threading.Lock()
        large = gpu is not None and gpu.processors >= _LARGE_GPU
        # A detector that came as ONNX may have a batch of one built in.
        rigid = any(each.weights.origin.lower().endswith(".onnx") for each in self.settings.detectors)
        self._slices_at_once = min(_SLICES_AT_ONCE, self._batch) if large and not rigid else 1
        self.concurrency = 3 if large else 2 if gpu else 1
        """How many volumes it works on at once. Further threads wait. On the CPU, one takes every core."""
        self._classifier(self._batch)
        self._verify_once(lambda: self._prepare([None]))  # That size always has known answers.
        if gpu and (decoder := open_decoder(gpu.ordinal)):
            with gpu.current():
                budget = min(gpu.free_memory() // 8, _MOST_BYTES)
            self._memories = [SliceMemory(gpu, decoder, budget) for _ in range(self.concurrency)]
        self._reference = Reference.of(bundle)
        # A volume takes the memory that was used last, so a second is filled only when volumes overlap.
        self._idle: queue.LifoQueue[SliceMemory | None] = queue.LifoQueue()
        for number in range(self.concurrency):
            self._idle.put(self._memories[number] if self._memories else None)

    @property
    def region(self) -> bool:
        """Whether the detectors search only around the breast."""
        return self._regions is not None

    def __call__(
        self, volume: object, progress: Callable[[int], None] = lambda slices: None, *, previews: bool = False
    ) -> Screening:
        """Find, classify and explain the lesions in a volume.

        ``volume`` comes from ``radedge.read``, or is a NumPy array of uint8 or uint16, H×W or
        slices×H×W. ``progress`` is told how many more slices are done. With ``previews``, the result
        has small copies of the slices near its findings. A volume that is blank, or has a frame that
        cannot be read, raises ``InputError``. One that is unlike the bundle's own raises
        ``DeclinedError``, a kind of it.
        """
        volume, memory = as_volume(volume), self._idle.get()
        try:
            with self._overflow_of(subject_of(volume)):
                # The CPU decodes one slice in any case, to check the GPU.
                if not (memory and volume.codestreams and len(volume) > 1):
                    return self._screen(volume, None, progress, previews)
                return self._screen_on_gpu(volume, memory, progress, previews)
        finally:
            self._idle.put(memory)

    def classify_crop(self, crop: object) -> Lesion:
        """Classify and explain one crop: uint8, grey, and already stretched. It is resized to 224×224."""
        if self.settings.classifier is None:
            raise UsageError(f"{self.bundle.path}: the bundle has no classifier. Build it with --classifier.")
        if isinstance(crop, np.ndarray) and crop.dtype != np.uint8:
            raise InputError(f"The crop is {crop.dtype}, not uint8. Stretch it to 0 to 255.")
        pixels = picture_of(single(crop), SIDE).pixels
        if not isinstance(pixels, np.ndarray) or (pixels.ndim == 3 and np.ptp(pixels, axis=2).any()):
            raise InputError("The crop is in colour or on a GPU. Give a grey NumPy array of uint8.")
        grey = np.ascontiguousarray(np.atleast_3d(pixels)[:, :, 0])
        if is_blank(span_of(grey)):
            raise BlankFrameError("The crop is blank, so it gets no verdict. Check where it was cut.")
        with self._overflow_of("The crop"):
            return replace(self._classify([(0, grey)], 1)[0], notice=self.provenance.notice)

    def prepare(self) -> None:
        """Build and check the detectors now, for the usual size of slice and for each window."""
        self._prepare([None, *(self._regions.shapes if self._regions else ())])

    def search(self, volume: Volume) -> SecondLookSearch:
        """For calibration, which runs its passes one by one. Only a variant with a second look has it."""
        search = self._search(
            volume, None, CropCache(volume, self.settings, False), lambda slices: None, None
        )
        assert isinstance(search, SecondLookSearch)
        return search

    def clock(self) -> float:
        """Seconds, for comparing runs that are minutes apart. It stops while detectors are being made.

        On the CPU it is the process's time over its cores, which other programs hardly change.
        """
        now = time.perf_counter() if self.target.gpu else time.process_time() / usable_cores()
        return now - self._preparing

    def close(self) -> None:
        super().close()
        memories, self._memories = self._memories, []
        if memories:
            memories[0].decoder.close()  # Before the streams that it has used.
        for memory in memories:
            memory.gpu.close()

    def _screen_on_gpu(
        self, volume: Volume, memory: SliceMemory, progress: Callable[[int], None], previews: bool
    ) -> Screening:
        untold = len(volume)

        def advance(slices: int) -> None:
            """A slice that is searched twice counts once."""
            nonlocal untold
            progress(slices := min(slices, untold))
            untold -= slices

        try:
            with memory.holding(volume, 2 * self._slices_at_once + 1, self.provenance.as_published) as slices:
                return self._screen(volume, slices, advance, previews)
        except DecoderError as error:
            log.warning("%s: %s, so the CPU decodes it all.", volume.source, error)
        return self._screen(volume, None, advance, previews)

    def _screen(
        self, volume: Volume, on_gpu: GpuSlices | None, progress: Callable[[int], None], previews: bool
    ) -> Screening:
        settings, published = self.settings, self.provenance.as_published
        cache = CropCache(volume, settings, published)
        held = Previews(volume) if previews else None
        search = self._search(volume, on_gpu, cache, progress, held)
        search.run()
        boxes = search.boxes, volume.depths, search.shape, settings.merge_iou
        merging = nms_3d(*boxes, settings.merge_reach) if published else link_3d(*boxes, search.blank)
        merging = takewhile(lambda found: found.score >= settings.least_score, merging)
        merged = list(islice(merging, MAX_FINDINGS))
        crowded = next(merging, None) is not None
        lesions = self._classify(self._crops(merged, search, cache, on_gpu), self._batch)
        screening = Screening(
            source=volume.source,
            provenance=self.provenance,
            slices=len(volume),
            shape=search.shape,
            turned=search.turned,
            findings=tuple(_finding(found, lesions[number], search) for number, found in enumerate(merged)),
            truncated=crowded or bool(search.full),
            notes=(*volume.notes, *_notes(search, crowded)),
            region=search.region,
            stride=self.stride,
            searched=search.searched,
            previews=_previews(around((each.slice for each in merged), volume.depths), held, on_gpu),
            distance=search.distance,
            stage_means=search.stage_means,
            second_look=search.second_look,
            boxes=search.boxes,
        )
        return decided(screening, settings)

    def _search(self, volume: Volume, *means: Any) -> VolumeSearch:
        switches = self.provenance.as_published, self.provenance.any_image
        detectors = Detectors(self._lend_detectors, self._regions)
        config = SearchConfig(detectors, self.stride, self._reference, *switches)
        if not self.margins:
            return VolumeSearch(volume, config, *means)
        tight = self._regions and self._regions.for_second_look()
        screener = Detectors(partial(self._lend_detectors, screening=True), tight)
        return SecondLookSearch(self.settings, self.margins, screener, volume, config, *means)

    def _crops(
        self, findings: Sequence[Detection], search: VolumeSearch, cache: CropCache, on_gpu: GpuSlices | None
    ) -> Iterator[tuple[int, Pixels | GpuImage]]:
        """Each is cut where its slice is. One that needs CLAHE is cut on the host."""
        squares = {}
        if on_gpu and not self.settings.crop_clahe:
            squares = {
                number: (found.slice, _stored(square_around(found.box, search.shape), search))
                for number, found in enumerate(findings)
                if found.slice in on_gpu
            }
            for number, crop in on_gpu.crops(squares):
                yield number, crop.turned() if search.turned else crop
        rest = [number for number in range(len(findings)) if number not in squares]
        for position, pixels in cache.crops([findings[number] for number in rest], turned=search.turned):
            yield rest[position], pixels

    def _classify(self, crops: Iterable[tuple[int, Pixels | GpuImage]], batch: int) -> dict[int, Lesion]:
        jobs = (
            (number, Picture(crop, Window.whole((crop.shape[0], crop.shape[1]), SIDE)))
            for number, crop in crops
        )
        runner, lesions = self._classifier(batch), {}
        with self._classifying, closing(run_stream(runner, jobs)) as answers:
            for number, outputs in answers:
                if isinstance(outputs, InputError):
                    raise outputs
                lesions[number] = self._explain(outputs)
        return lesions

    def _classifier(self, batch: int) -> Runner:
        return self._runners.get(self._deciding, "crops", batch, ClassificationSequence)

    def _prepare(self, windows: Sequence[Size | None]) -> None:
        with self._detecting:
            for screening, window in product((True, False) if self.margins else (False,), windows):
                self._detectors(USUAL_SLICE, window, screening=screening)

    @contextmanager
    def _lend_detectors(
        self, shape: Size, window: Size | None, *, screening: bool = False
    ) -> Iterator[tuple[DetectionSequence, Runner]]:
        """To one volume at a time, so that volumes in flight are at different stages."""
        with self._detecting:
            yield self._detectors(shape, window, screening=screening)

    def _detectors(
        self, shape: Size, window: Size | None = None, *, screening: bool = False
    ) -> tuple[DetectionSequence, Runner]:
        key = window or tuple(detector.canvas(shape) for detector in self.settings.detectors)
        precision, settings = self._deciding, self.settings
        if screening and self.margins:
            precision, settings = self.provenance.precision, self.margins.for_screening(settings)

        def make(graphs: Graphs) -> DetectionSequence:
            return DetectionSequence(self.bundle, settings, graphs, shape, window, precision)

        start = self.clock()
        runner = self._runners.get(precision, key, self._slices_at_once, make, keep=self._shapes_kept())
        self._preparing += self.clock() - start
        return runner.sequence, runner

    def _shapes_kept(self) -> int:
        """Every window stays, or an archive would prepare them again and again. Few breasts fit none."""
        shapes = len(self._regions.shapes) + 1 if self._regions else _SHAPES_KEPT
        if not self.margins:
            return shapes
        # Those of two precisions may not all fit. A volume needs few, and the CPU loads another quickly.
        pixels = max(rows * columns for rows, columns in (each.limit for each in self.settings.detectors))
        return 2 * shapes if self.target.gpu else min(max(_PIXELS_KEPT // pixels, 2), 2 * shapes)

    @contextmanager
    def _overflow_of(self, subject: str) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            raise NonFiniteError(f"{subject}: {self.provenance.overflow(error)}") from None


def _regions_for(setup: Setup, wanted: bool | None, margins: Margins | None) -> Regions | None:
    """By default, the breast region is searched only if the variant has passed its gate that way."""
    if margins and margins.region and wanted is not False:
        return regions_of(setup.bundle).for_second_look(margins.region)
    gate = setup.bundle.manifest.variants[setup.precision].gate_on(*setup.target.where, REGION)
    if not (gate == "passed" if wanted is None else wanted):
        return None
    regions = regions_of(setup.bundle)
    if gate != "passed":
        log.warning(
            "%s with the breast region has not been shown to agree with fp32 on whole slices (gate: %s): "
            "findings may differ. Gate it with `radedge calibrate --region`.",
            setup.precision,
            gate,
        )
    return regions.for_second_look() if margins else regions


def _previews(indices: Sequence[int], held: Previews | None, on_gpu: GpuSlices | None) -> dict[int, Pixels]:
    return {} if held is None else held.shown(indices) | (on_gpu.previews(indices) if on_gpu else {})


def _stored(box: Box, search: VolumeSearch) -> Box:
    return box.turned(search.shape) if search.turned else box


def _finding(found: Detection, lesion: Lesion, search: VolumeSearch) -> Finding:
    return Finding(
        **vars(lesion),
        box=_stored(found.box, search),
        slice=found.slice,
        slice_range=found.slice_range,
        score=found.score,
        crop_area=_stored(square_around(found.box, search.shape), search),
        detector_class=detector_class(found.box, search.named[found.slice]),
    )


def _notes(search: VolumeSearch, crowded: bool) -> Iterator[str]:
    for what, slices in search.set_aside.items():
        yield f"Set aside before the search: {what}, on {_listed(slices)}."
    if search.blank:
        yield f"Blank, and so not searched: {_listed(search.blank)}."
    if search.full:
        yield f"Only a detector's best {MAX_BOXES} boxes were kept on {_listed(search.full)}."
    if crowded:
        yield f"Only the best {MAX_FINDINGS} findings were kept."


def _listed(indices: Iterable[int]) -> str:
    """As people count them, such as "slices 1, 4 to 9"."""
    numbers = np.array(sorted(indices)) + 1
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    parts = (f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"slice{'s' * (len(numbers) > 1)} {', '.join(parts)}"
