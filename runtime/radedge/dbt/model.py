"""A loaded DBT bundle."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from radedge.bundle import Bundle, GraphFile
from radedge.contrast import is_blank, span_of
from radedge.cuda.arrays import GpuImage
from radedge.cuda.jpeg2000 import open_decoder
from radedge.dbt.crops import Cutter, square_around
from radedge.dbt.explain import Explainer
from radedge.dbt.merge import Merged, merge
from radedge.dbt.pipeline import ClassificationPipeline, DetectionPipeline
from radedge.dbt.region import Region, regions_of
from radedge.dbt.scan import Scan
from radedge.dbt.settings import MAX_BOXES, SIDE, USUAL_SLICE, Settings
from radedge.dbt.tissue import TissuePipeline, survey, tissue_on_gpu
from radedge.engines import Custom, receipt_for
from radedge.errors import BlankFrameError, InputError, NonFiniteError, UsageError
from radedge.findings import Finding, Lesion, Screening
from radedge.frames import Pixels
from radedge.geometry import Size, Window
from radedge.readers import as_volume
from radedge.running.contract import Picture, Runner
from radedge.running.intake import picture_of, single
from radedge.running.model import Model
from radedge.running.stream import run_stream
from radedge.volumes import Stored

log = logging.getLogger(__name__)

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
        self.stride, self.settings = stride, Settings.of(bundle)
        self._regions = regions_of(bundle) if region else None
        super().__init__(bundle, device, engine)
        gpu = self.place.gpu
        self._explain = Explainer(bundle, self.settings)
        self._batch = (8 if gpu else 1) if batch is None else batch
        self._prepared: dict[Hashable, DetectionPipeline] = {}  # The last used is last.
        self._one_volume = threading.Lock()  # It takes every core, and its memory is bounded only alone.

        def prepare(graphs: dict[str, GraphFile]) -> None:
            self._graphs, self._classifier = graphs, ClassificationPipeline(graphs)
            self._prepared.clear()
            self._choose_region(region)
            self._runner_for(self._batch, self._classifier, self._batch)
            self._prove_detectors()

        self._start(precision, prepare, region=bool(region))
        self._decoder = open_decoder(gpu.ordinal) if gpu else None

    @property
    def region(self) -> bool:
        """Whether the detectors search only around the breast."""
        return self._regions is not None

    def __call__(self, volume: object, progress: Callable[[int], None] = lambda slices: None) -> Screening:
        """Find, classify and explain the lesions in a volume.

        ``volume`` comes from ``radedge.read``, or is a NumPy array of uint8 or uint16, H×W or
        slices×H×W. ``progress`` is told how many more slices are done. A volume that is blank, or
        has a frame that cannot be read, raises ``InputError``.
        """
        volume, settings = as_volume(volume), self.settings
        subject = volume.source or "The volume"
        cutter = Cutter(volume, settings)
        scan = Scan(volume, self._detectors, self._locate, cutter, progress)
        with self._one_volume, self._overflow_of(subject):
            scan.run(self._decoder, self.stride)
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
            region=scan.region,
            stride=self.stride,
            searched=scan.searched,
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

    def prepare(self) -> None:
        """Build and check the detectors now, for the usual size of slice and for each window."""
        with self._one_volume:
            for window in (None, *(self._regions.shapes if self._regions else ())):
                self._detectors(USUAL_SLICE, window)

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

    def _prove_detectors(self) -> None:
        """On the usual size, which always has known answers. With that on record, a load prepares none."""
        receipt = receipt_for(self._host_engine, self.bundle.hash, self.provenance.precision)
        if receipt is None or receipt.read() is None:
            self._detectors(USUAL_SLICE)
            if receipt:
                receipt.note(b"")

    def _choose_region(self, wanted: bool | None) -> None:
        """For the variant that is about to be prepared."""
        precision = self.provenance.precision
        gate = self.bundle.manifest.variants[precision].region_gate_on(self.place.engine, self.place.hardware)
        if wanted is None:
            self._regions = regions_of(self.bundle) if gate == "passed" else None
        elif wanted and gate != "passed":
            self.provenance = replace(self.provenance, gate=gate)
            log.warning(
                "%s with the breast region has not been shown to agree with fp32 on whole slices (gate: %s): "
                "findings may differ. Gate it with `radedge calibrate --region`.",
                precision,
                gate,
            )

    def _locate(self, values: Stored | GpuImage) -> Region | None:
        if self._regions is None:
            return None
        if isinstance(values, GpuImage):
            tissue = tissue_on_gpu(self._runner_for("tissue", TissuePipeline(), 1), values)
        else:
            _, tissue = survey(values)
        return self._regions.around(tissue, (values.shape[0], values.shape[1]))

    def _detectors(self, shape: Size, window: Size | None = None) -> tuple[DetectionPipeline, Runner]:
        key = window or tuple(detector.canvas(shape) for detector in self.settings.detectors)
        pipeline = self._prepared.pop(key, None) or DetectionPipeline(
            self.bundle, self.settings, self._graphs, shape, window, self.provenance.precision
        )
        self._prepared[key] = pipeline
        # Every window, or an archive would prepare them again and again. Few breasts fit none.
        if len(self._prepared) > (len(self._regions.shapes) + 1 if self._regions else _SHAPES_KEPT):
            del self._prepared[oldest := next(iter(self._prepared))]
            self._drop_runner(oldest)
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
