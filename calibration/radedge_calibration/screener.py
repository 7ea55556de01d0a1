"""Chooses the margins of DBT's second look, and checks on other slices that they hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from radedge.bundle import Bundle
from radedge.cli.terminal import counter
from radedge.core.classes import Floats
from radedge.core.geometry import overlaps
from radedge.core.volumes import Stored, Volume
from radedge.errors import UsageError
from radedge.pipelines.dbt.model import DbtModel
from radedge.pipelines.dbt.region import regions_of
from radedge.pipelines.dbt.second_look import WIDEST, Boxes, Margins, can_halve, candidates
from radedge.pipelines.dbt.settings import Settings
from radedge.pipelines.domain import Reference

PIXELS, SCORE = 1, 0.005  # How far a finding's sides and its score may be from FP32's.

# As shares of the detectors' size. With a fortieth, trained detectors' boxes near the skin moved by 4 pixels.
_REGION_MARGINS = (0.1, 0.2)
_SCORE_MARGINS = np.arange(0, WIDEST, 0.1)
_ROOM = 1.5  # How many times what calibration's own slices needed is allowed for.
_LEAST_DISTANCE, _MOST_DISTANCE = 0.02, 0.2
_MORE_CANDIDATES = 1.25  # Beyond this, decoding at half size costs more second looks than it saves.
_SAME_PLACE = 0.1  # The IoU at which a candidate answers for a box, whose sides FP32 then gives.
_LOW_PASS = np.array([-1, 2, 6, 2, -1], np.float32) / 8  # Of lossless JPEG 2000's wavelet.


class Seen(NamedTuple):
    """A volume, and what FP32 found on all of it."""

    volume: Volume
    boxes: Sequence[Boxes]
    stage_means: Floats | None


class _Trial(NamedTuple):
    margins: Margins
    candidates: int


def choose_margins(bundle: Bundle, seen: Sequence[Seen], load: Callable[[Margins], DbtModel]) -> Margins:
    """``load`` gives the variant with some margins."""
    settings, reference = Settings.of(bundle), Reference.of(bundle)

    def trial(margins: Margins) -> _Trial:
        slices: list[tuple[Boxes, list[Boxes]]] = []
        shift = 0.0
        with load(margins) as model, counter(f"of {len(seen)} screened") as advance:
            for volume, boxes, means in seen:
                (search := model.search(volume)).screen(range(len(volume)), partial(_halved, volume))
                slices += [(boxes[index], found) for index, found in search.screened.items()]
                if reference and means is not None and (own := search.stage_means) is not None:
                    shift = max(shift, abs(reference.distance(own) - reference.distance(means)))
                advance(1)
        score = _score_margin(slices, settings)
        # A reference may be added later, and nothing was measured against that.
        distance = round(max(2 * shift, _LEAST_DISTANCE), 3) if reference else _MOST_DISTANCE
        count = sum(len(candidates(found, settings, score)) for _, found in slices)
        return _Trial(replace(margins, score=score, distance=distance), count)

    widest = Margins(WIDEST, region=_region_margin(bundle, seen, load))
    whole = trial(widest)
    if not any(can_halve(settings, np.shape(each.volume[0])[:2]) for each in seen):
        return whole.margins
    half = trial(replace(widest, halved=True))
    if half.candidates > _MORE_CANDIDATES * whole.candidates or half.margins.distance > _MOST_DISTANCE:
        return whole.margins
    # Slices in any other format are still screened whole.
    score, distance = (max(getattr(t.margins, name) for t in (whole, half)) for name in ("score", "distance"))
    return replace(half.margins, score=score, distance=distance)


def audit(model: DbtModel, volume: Volume, indices: Sequence[int]) -> dict[int, Boxes]:
    """The screener's candidates on these slices.

    The gate needs this, as the variant screens no single slice, and little of a busy volume.
    """
    assert model.margins is not None
    (search := model.search(volume)).screen(indices, partial(_halved, volume))
    return {n: candidates(found, model.settings, model.margins.score) for n, found in search.screened.items()}


def covered(boxes: Boxes, rows: Boxes) -> Boxes:
    """Whether each of FP32's boxes has a candidate in its place, whose highest score is no less."""
    return np.asarray(((overlaps(boxes, rows) >= _SAME_PLACE) & (rows[:, 4] >= boxes[:, 4:])).any(axis=1))


def above_noise(score: float, settings: Settings) -> bool:
    """Whether a change that the gate allows could not take this score under a threshold."""
    least = settings.confidence / len(settings.detectors)  # A box with no partner has half its confidence.
    return score > max(least, settings.least_score) + SCORE


def _score_margin(slices: Sequence[tuple[Boxes, Sequence[Boxes]]], settings: Settings) -> float:
    """From FP32's boxes on each slice, and the screener's.

    The errors have a long tail, of which a few dozen slices show little. With trained detectors, one box in
    150 needed four times the margin that held 98% of them.
    """

    def count(margin: float) -> int:
        return sum(covered(boxes, candidates(found, settings, margin)).sum() for boxes, found in slices)

    held = np.array(list(map(count, _SCORE_MARGINS)))
    most, every = (float(_SCORE_MARGINS[np.argmax(held >= share * held.max())]) for share in (0.98, 1))
    return round(min(max(4 * most, _ROOM * every) + 0.3, WIDEST), 3)


def _region_margin(bundle: Bundle, seen: Sequence[Seen], load: Callable[[Margins], DbtModel]) -> int:
    """The least with which FP32 gives the whole slices' boxes, well within the gate's limits. Or else 0."""
    try:
        size = max(regions_of(bundle).limit)
    except UsageError:
        return 0
    limits = np.array([PIXELS] * 4 + [SCORE]) / _ROOM

    def holds(model: DbtModel, volume: Volume, expected: Sequence[Boxes]) -> bool:
        (search := model.search(volume)).look(range(len(volume)))
        return all(
            (np.abs(found - row) <= limits).all(axis=1).any()
            for boxes, found in zip(expected, search.boxes, strict=True)
            for row in boxes
            if above_noise(row[4], model.settings)
        )

    for margin in (round(share * size) for share in _REGION_MARGINS):
        with load(Margins(WIDEST, region=margin)) as model, counter(f"of {len(seen)} in a region") as advance:
            for volume, expected, _ in seen:
                if not holds(model, volume, expected):
                    break
                advance(1)
            else:
                return margin
    return 0


def _halved(volume: Volume, index: int) -> Stored:
    """As JPEG 2000 would give it, so that pictures in any format can calibrate."""
    values = volume.decode(index)
    smooth = cv2.sepFilter2D(values, cv2.CV_16U, _LOW_PASS, _LOW_PASS)[::2, ::2]
    return np.minimum(smooth, (1 << int(values.max()).bit_length()) - 1).astype(np.uint16)
