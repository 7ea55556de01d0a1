"""A loaded DBT bundle."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from radedge.bundle import Bundle, GraphFile
from radedge.contrast import is_blank, span_of
from radedge.cuda.jpeg2000 import open_decoder
from radedge.dbt.classification import ClassificationPipeline
from radedge.dbt.crops import Cutter, square_around
from radedge.dbt.detection import DetectionPipeline
from radedge.dbt.explain import Explainer
from radedge.dbt.merge import Merged, merge
from radedge.dbt.scan import Scan
from radedge.dbt.settings import MAX_BOXES, SIDE, USUAL_SLICE, Settings
from radedge.engines import Custom
from radedge.errors import BlankFrameError, InputError, NonFiniteError, UsageError
from radedge.findings import Finding, Lesion, Screening
from radedge.frames import Pixels
from radedge.geometry import Size, Window
from radedge.readers import as_volume
from radedge.running.contract import Picture, Runner
from radedge.running.intake import picture_of, single
from radedge.running.model import Model
from radedge.running.stream import run_stream

MAX_FINDINGS = 1000
_SHAPES_KEPT = 2  # BCS-DBT has two widths. Each costs hundreds of megabytes.


class DbtModel(Model):
    def __init__(
        self,
        bundle: Bundle,
        *,
        device: str,
        precision: str,
        engine: str | Custom,
        batch: int | None,
        region: bool | None = None,
        stride: int = 1,
    ) -> None:
        if not isinstance(stride, int) or stride < 1:
            raise UsageError(f"The stride is {stride!r}. Give a whole number of slices, from 1.")
        self.region, self.stride = bool(region), stride
        self.settings = Settings.of(bundle)
        super().__init__(bundle, device, engine)
        gpu = self.place.gpu
        self._explain = Explainer(bundle, self.settings)
        self._batch = (8 if gpu else 1) if batch is None else batch
        self._canvases: list[tuple[Size, ...]] = []
        self._one_volume = threading.Lock()  # It takes every core, and its memory is bounded only alone.

        def prepare(graphs: dict[str, GraphFile]) -> None:
            self._graphs, self._classifier = graphs, ClassificationPipeline(graphs)
            self._runner_for(self._batch, self._classifier, self._batch)
            self._detectors(USUAL_SLICE)  # So that a load builds and proves every engine.

        self._start(precision, prepare)
        self._decoder = open_decoder(gpu.ordinal) if gpu else None

    def __call__(self, volume: object, progress: Callable[[int], None] = lambda slices: None) -> Screening:
        """Find, classify and explain the lesions in a volume.

        ``volume`` comes from ``radedge.read``, or is a NumPy array of uint8 or uint16, H×W or
        slices×H×W. ``progress`` is told how many more slices are done. A volume that is blank, or
        has a frame that cannot be read, raises ``InputError``.
        """
        volume, settings = as_volume(volume), self.settings
        subject = volume.source or "The volume"
        cutter = Cutter(volume, settings)
        scan = Scan(volume, self._detectors, cutter, progress)
        with self._one_volume, self._overflow_of(subject):
            scan.run(self._decoder)
            if len(scan.blank) == len(volume):
                what = "the image is" if len(volume) == 1 else f"all {len(volume)} slices are"
                raise BlankFrameError(f"{subject}: {what} blank, so it gets no verdict. Check the export.")
            merging = merge(scan.boxes, volume.depths, scan.shape, settings.merge_iou, settings.merge_reach)
            merged = list(islice(merging, MAX_FINDINGS))
            lesions = self._classify(cutter.crops(merged, turned=scan.turned), self._batch)
        crowded = next(merging, None) is not None
        return Screening(
            source=volume.source,
            provenance=self.provenance,
            slices=len(volume),
            shape=scan.shape,
            turned=scan.turned,
            findings=tuple(_finding(found, lesions[number], scan) for number, found in enumerate(merged)),
            truncated=crowded or bool(scan.full),
            notes=(*volume.notes, *_notes(scan, crowded)),
            stride=self.stride,
            searched=len(volume) - len(scan.blank),
        )

    def classify_crop(self, crop: object) -> Lesion:
        """Classify and explain one crop: uint8, grey, and already stretched. It is resized to 224×224."""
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

    def close(self) -> None:
        super().close()
        self._decoder = None

    def _classify(self, crops: Iterable[tuple[int, Pixels]], batch: int) -> dict[int, Lesion]:
        jobs = ((number, Picture(crop, Window.whole(crop.shape[:2], SIDE))) for number, crop in crops)
        lesions = {}
        with closing(run_stream(self._runner_for(batch, self._classifier, batch), jobs)) as answers:
            for number, outputs in answers:
                if isinstance(outputs, InputError):
                    raise outputs
                lesions[number] = self._explain(outputs)
        return lesions

    def _detectors(self, shape: Size) -> tuple[DetectionPipeline, Runner]:
        pipeline = DetectionPipeline(self.bundle, self.settings, self._graphs, shape)
        key = tuple(pipeline.canvases.values())
        self._canvases = [*(other for other in self._canvases if other != key), key]
        if len(self._canvases) > _SHAPES_KEPT:
            self._drop_runner(self._canvases.pop(0))
        return pipeline, self._runner_for(key, pipeline, 1)

    @contextmanager
    def _overflow_of(self, subject: str) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            raise NonFiniteError(f"{subject}: {self.provenance.overflow(error)}") from None


def _finding(found: Merged, lesion: Lesion, scan: Scan) -> Finding:
    box, area = found.box, square_around(found.box, scan.shape)
    if scan.turned:
        box, area = box.turned(scan.shape), area.turned(scan.shape)
    return Finding(
        **vars(lesion),
        box=box,
        slice=found.slice,
        slice_range=found.slice_range,
        score=found.score,
        crop_area=area,
    )


def _notes(scan: Scan, crowded: bool) -> Iterator[str]:
    if scan.blank:
        yield f"Blank slices were not searched: {_listed(scan.blank)}."
    if scan.full:
        yield f"Only a detector's best {MAX_BOXES} boxes were kept on slices {_listed(scan.full)}."
    if crowded:
        yield f"Only the best {MAX_FINDINGS} findings were kept."


def _listed(slices: Sequence[int]) -> str:
    return ", ".join(map(str, sorted(slices)))
