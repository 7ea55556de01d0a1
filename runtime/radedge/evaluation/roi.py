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
    answered = [(true, found) for true, found in images if found]
    of_image = [found.roi.area / found.region.area for _, found in answered]
    of_input = [found.roi.area / found.analysed_area.area for _, found in answered]
    return RoiMeasures(
        images=len(images),
        mean_iou=sum(true.iou(found.roi) for true, found in answered) / len(images),
        mean_intersection=sum(true.shared_area(found.roi) / true.area for true, found in answered)
        / len(images),
        area_of_image=fmean(of_image) if answered else None,
        area_of_input=fmean(of_input) if answered else None,
    )
