"""A variant's search: a lower precision screens the slices, and FP32 looks again wherever that could matter.

Calibration measures how far the screener moves a confidence. Each of its boxes is then a candidate, with the
highest score that FP32 could give it. A slice runs in FP32 if one of its candidates could be a finding's best
box, or could change where a finding ends. So the findings are FP32's.

The slice runs whole, or in the breast's window. A window around the candidate will not do: with a trained
YOLOv8s, one of 576 pixels still moved a fifth of the boxes by over a pixel or 0.005.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.manifest import STAGE_MEANS
from radedge.core.findings import SecondLook
from radedge.core.geometry import Letterbox, Size, overlaps
from radedge.core.volumes import Stored
from radedge.execution.sequence import Outputs
from radedge.pipelines.dbt.lesions import Detection, in_pixels, link_3d, link_reach
from radedge.pipelines.dbt.search import Detectors, SliceJob, VolumeSearch, sample_first
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import NOT_FINITE, REGION, Settings
from radedge.pipelines.dbt.slices import on_cpu
from radedge.pipelines.dbt.tissue import Surveyed, surveyed_half
from radedge.pipelines.domain import DISTANCE

Boxes = NDArray[np.float64]

SCORE, HALVED = "score", "halved"  # Among a variant's margins.
WIDEST = 3.0  # Of score margins. It takes a threshold of 0.1 to 0.005.
_SLACK = 0.1  # How far the IoU of two screened boxes may be from FP32's.
_PROBES = 3  # So many slices run in FP32 first, to see whether the volume is busy.
_HELD_PIXELS = 1 << 27  # 27 full-size slices, in 256 MiB.
_FIRM = 5  # A candidate's last column: whether FP32 is sure to have it too.


@dataclass(frozen=True)
class Margins:
    """What calibration chose for a variant's second look."""

    score: float
    """How far the screener may move the logit of a detector's confidence."""
    distance: float = 0.0
    """And a slice's distance from the reference."""
    region: int = 0
    """How many of the detectors' pixels FP32 needs around the breast. With 0, whole slices are searched."""
    halved: bool = False
    """Whether JPEG 2000 is decoded at half its size for the screener."""

    @classmethod
    def of(cls, stored: Mapping[str, float]) -> Margins | None:
        """None for a variant with no second look, as earlier releases made."""
        if SCORE not in stored:
            return None
        region, halved = round(stored.get(REGION, 0)), bool(stored.get(HALVED))
        return cls(min(stored[SCORE], WIDEST), stored.get(DISTANCE, 0.0), region, halved)

    def stored(self) -> dict[str, float]:
        switches = {REGION: float(self.region), HALVED: float(self.halved)}
        return {SCORE: self.score, DISTANCE: self.distance, **switches}

    def for_screening(self, settings: Settings) -> Settings:
        """Its suppression is looser too, since FP32 may rank two boxes that overlap the other way."""
        lowered = float(_moved(settings.confidence, -self.score))
        return replace(settings, confidence=lowered, nms_iou=max(settings.nms_iou, settings.merge_iou))


def can_halve(settings: Settings, shape: Size) -> bool:
    """Whether a slice of half the size still has about as many pixels as the detectors are given."""
    return all(Letterbox.fit(shape, d.limit, d.limit).height <= 0.55 * shape[0] for d in settings.detectors)


def candidates(screened: Sequence[Boxes], settings: Settings, margin: float) -> Boxes:
    """From each detector's boxes on a slice: rows of a box, its highest score, and whether it is firm."""
    first, *others = (
        _possible(boxes, settings, margin, detector.nms != "none" and not detector.classes)
        for boxes, detector in zip(screened, settings.detectors, strict=True)
    )
    if not others:
        return first
    rows = np.concatenate([_paired(first, others[0], settings), _paired(others[0], first, settings)])
    return rows[rows[:, 4] >= settings.ensemble_confidence]


def doubtful(
    known: Mapping[int, Boxes], screened: Mapping[int, Boxes], blank: Collection[int], count: int, s: Settings
) -> set[int]:
    """The ``screened`` slices that FP32 must look at next, given its boxes on the ``known``. All go by depth.

    The findings are linked as they would be if few candidates were real, and if all were. Wherever one starts
    from a candidate, or the two ways end it differently, there is doubt.
    """

    def linked(iou: float, *, faint: bool) -> list[Detection]:
        some = {depth: rows if faint else rows[rows[:, _FIRM] > 0] for depth, rows in screened.items()}
        layers = [some[n][:, :5] if n in some else known.get(n, np.empty((0, 5))) for n in range(count)]
        found = link_3d(layers, range(count), (1 << 30, 1 << 30), iou, blank)
        return list(takewhile(lambda each: each.score >= s.least_score, found))

    usual = linked(s.merge_iou, faint=False)
    others = linked(s.merge_iou + _SLACK, faint=False) + linked(max(s.merge_iou - _SLACK, 0), faint=True)
    # A faint box that a neighbour only just absorbs may be a finding of its own.
    wanted = {each.slice for each in (*usual, *others, *linked(s.merge_iou + _SLACK, faint=True))}
    ranges, reach = {(each.slice, each.box): each.slice_range for each in usual}, link_reach(count)
    for other in others:
        same = ranges.get((other.slice, other.box), other.slice_range)
        for end, there in zip(same, other.slice_range, strict=True):
            # Only the nearest, as the other way may have joined it to another finding.
            wanted.update(range(max(min(end, there), end - reach), min(max(end, there), end + reach)))
    return {depth for depth in wanted if len(screened.get(depth, ()))}


class SecondLookSearch(VolumeSearch):
    """Screening costs about half of what FP32 does, so it is given up where most slices would need both."""

    def __init__(self, settings: Settings, margins: Margins, screener: Detectors, *search: Any) -> None:
        super().__init__(*search)
        self._settings, self._margins, self._screener = settings, margins, screener
        self._candidates: dict[int, Boxes] = {}  # Of the slices that FP32 has not seen.
        self._held: dict[int, Surveyed] = {}  # Some of those, so that they need not be decoded again.
        self._unsound: set[int] = set()
        self._hits: list[bool] = []  # For each slice so far, whether it may hold a finding.
        self._gave_up = self._near_the_limit = self._cleaned = False
        self.screened: dict[int, list[Boxes]] = {}
        """By slice, each detector's boxes above the lowered threshold."""

    @property
    def second_look(self) -> SecondLook:
        counts = len(self.screened), self.searched - len(self._candidates)
        if self._near_the_limit:
            return SecondLook(*counts, "distance")
        return SecondLook(
            *counts, "busy" if self._gave_up else "candidates" if self.screened else "few slices"
        )

    def look(self, indices: Sequence[int]) -> None:
        """Runs FP32 alone."""
        self._detect(indices, self._config.detectors, self._take, lambda index: self._held.pop(index, None))

    def screen(self, indices: Sequence[int], stand_in: Callable[[int], Stored] | None = None) -> None:
        """Runs the screener alone. ``stand_in`` halves the slices of a volume that is not JPEG 2000."""
        if not any(self.shape):  # Only a whole slice can give the shape and the turn.
            list(self._orienting(on_cpu(self._volume, (), self._config.as_published), ()))
        halved = streams.halved if (streams := self._volume.codestreams) else stand_in
        # Halving blurs burnt-in text past recognition, and what one slice has, the others have too.
        wanted = self._margins.halved and not self._cleaned and can_halve(self._settings, self.shape)

        def at_half_size(index: int) -> Surveyed | None:
            values = halved(index) if halved and wanted else None
            return surveyed_half(values, self._volume.padding, self._config.as_published)

        self._detect(indices, self._screener, self._take_screened, at_half_size)

    def _search(self, indices: Sequence[int]) -> None:
        """Every beginning of the order is a fair sample of the volume."""
        spread = [indices[n] for n in sorted(range(len(indices)), key=lambda n: f"{n:016b}"[::-1])]
        order, start = sample_first(spread, self._volume.depths), 0
        while start < len(order):
            end = max(2 * start, _PROBES)
            batch = [index for index in order[start:end] if index not in self._done]
            if self._is_busy():
                self._gave_up = bool(self._done)
                self.look(batch)
            else:
                self.screen(batch)
            start = end

    def _is_busy(self) -> bool:
        """Before anything is known it is taken to be, so a busy volume loses no time to the screener."""
        return 2 * sum(self._hits) >= len(self._hits)

    def _settle(self) -> None:
        if self._gate and self._candidates and (means := self.stage_means) is not None:
            # The median can pass the limit only if that of the highest possible distances does.
            margins = [self._margins.distance * (index in self._candidates) for index in sorted(self._means)]
            self._near_the_limit = bool(np.median(self._gate.distances(means) + margins) > 1)
        while wanted := self._wanted():
            for index in wanted:
                del self._candidates[index]
                self._means.pop(index, None)
                self.boxes[index] = np.empty((0, 5))
            self.look(sorted(wanted))

    def _wanted(self) -> set[int]:
        left, depths = self._candidates, self._volume.depths
        if self._near_the_limit or not left:
            return set(left)
        if unsound := self._unsound & left.keys():
            return unsound
        if self._config.as_published:  # Its findings absorb boxes from far away.
            return {index for index, rows in left.items() if len(rows)}
        known = {depths[index]: self.boxes[index] for index in self._done - left.keys()}
        screened = {depths[index]: rows for index, rows in left.items()}
        found = doubtful(known, screened, [depths[n] for n in self.blank], len(depths), self._settings)
        return {index for index in left if depths[index] in found}

    def _leads_on(self, index: int) -> bool:
        return len(self._candidates.get(index, ())) > 0 or index in self._unsound or super()._leads_on(index)

    def _take(self, job: SliceJob, outputs: Outputs, sequence: DetectionSequence) -> None:
        super()._take(job, outputs, sequence)
        self._cleaned |= bool(job.slice.set_aside)
        # A volume unlike the reference stays in FP32: no margin was measured on its kind, and its first
        # slices may decline it.
        reference = self._config.reference
        unlike = bool(reference and reference.distance(self._means[job.number]) > 1)
        self._hits.append(unlike or self._has_finding(self.boxes[job.number]))

    def _take_screened(self, job: SliceJob, outputs: Outputs, sequence: DetectionSequence) -> None:
        index, means = job.number, outputs.get(STAGE_MEANS)
        flags = [outputs[f"{name}_flags"][0] for name in sequence.graphs]
        sound = NOT_FINITE not in flags and (means is None or bool(np.isfinite(means).all()))
        if any(flags) or not sound:
            self._unsound.add(index)
        self.screened[index] = [in_pixels(outputs[f"{name}_kept"], self.shape) for name in sequence.graphs]
        rows = self._candidates[index] = candidates(self.screened[index], self._settings, self._margins.score)
        self.boxes[index] = rows[rows[:, _FIRM] > 0, :5]
        self._hits.append(index in self._unsound or self._has_finding(rows))
        whole = job.slice.shape == self.shape and not self._on_gpu
        if whole and self._hits[-1] and len(self._held) * math.prod(self.shape) < _HELD_PIXELS:
            self._held[index] = job.slice
        if means is not None and sound:
            self._means[index] = means
        self._searched(job, np.empty((0, 5)))

    def _has_finding(self, rows: Boxes) -> bool:
        return bool((rows[:, 4] >= self._settings.least_score).any())


def _moved(confidence: Any, logits: float) -> Any:
    odds = confidence * np.exp(logits)
    return odds / (odds + 1 - confidence)


def _possible(boxes: Boxes, settings: Settings, margin: float, suppresses: bool) -> Boxes:
    """One detector's boxes that FP32 may have, with their highest confidences and whether they are firm."""
    boxes = boxes[_moved(boxes[:, 4], margin) > settings.confidence]
    high, low = _moved(boxes[:, 4], margin), _moved(boxes[:, 4], -margin)
    shared = overlaps(boxes, boxes) * (1 - np.eye(len(boxes)))
    alone = 2 * settings.ensemble_confidence * (len(settings.detectors) - 1)  # With no partner, it is halved.
    rivalled = ((shared > max(settings.nms_iou - _SLACK, 0)) & (high > low[:, None])).any(axis=1)
    firm = (low > max(settings.confidence, alone)) & ~rivalled
    beaten = ((shared > settings.nms_iou + _SLACK) & firm).any(axis=1) & suppresses
    return np.asarray(np.column_stack([boxes[:, :4], high, firm])[~beaten])


def _paired(own: Boxes, others: Boxes, settings: Settings) -> Boxes:
    """As in the ensemble, but each takes the best partner that it could have."""
    rows, shared = own.copy(), overlaps(own, others)
    near = shared >= settings.ensemble_iou - _SLACK
    rows[:, 4] = (own[:, 4] + (near * others[:, 4]).max(axis=1, initial=0)) / 2
    for row, partner in np.argwhere((shared >= settings.ensemble_iou) & (others[:, _FIRM] > 0)):
        rows[row, :2] = np.minimum(rows[row, :2], others[partner, :2])
        rows[row, 2:4] = np.maximum(rows[row, 2:4], others[partner, 2:4])
    return rows
