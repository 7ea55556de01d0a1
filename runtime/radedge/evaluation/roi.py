"""RadFormer's ROI against true boxes, as in Table 3 of Basu et al. 2023."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from radedge.geometry import Box


class Placed(NamedTuple):
    """A result's boxes, in stored pixels."""

    roi: Box
    region: Box
    analysed_area: Box


@dataclass(frozen=True)
class RoiMeasures:
    """Means over images. The areas are over those with a result, and None if there are none."""

    images: int
    mean_iou: float
    mean_intersection: float
    """The share of the true box that the ROI covers."""
    area_of_image: float | None
    """The ROI's area over that of the tissue region, or of the whole frame where none is known."""
    area_of_input: float | None
    """The ROI's area over that of the centre square which the model sees."""


def measure_roi(images: Sequence[tuple[Box, Placed | None]]) -> RoiMeasures:
    """An image with no result overlaps nothing."""
    answered = [(true, found, shared_area(true, found.roi)) for true, found in images if found]
    iou = sum(shared / (_area(true) + _area(found.roi) - shared) for true, found, shared in answered)
    of_image = [_area(found.roi) / _area(found.region) for _, found, _ in answered]
    of_input = [_area(found.roi) / _area(found.analysed_area) for _, found, _ in answered]
    return RoiMeasures(
        images=len(images),
        mean_iou=iou / len(images),
        mean_intersection=sum(shared / _area(true) for true, _, shared in answered) / len(images),
        area_of_image=fmean(of_image) if answered else None,
        area_of_input=fmean(of_input) if answered else None,
    )


def enclosing(boxes: Sequence[Box]) -> Box:
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return Box(min(x0), min(y0), max(x1), max(y1))


def shared_area(a: Box, b: Box) -> int:
    return max(min(a.x1, b.x1) - max(a.x0, b.x0), 0) * max(min(a.y1, b.y1) - max(a.y0, b.y0), 0)


def _area(box: Box) -> int:
    return box.width * box.height
