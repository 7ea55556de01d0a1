"""The tissue region of an ultrasound frame (PS3.3, C.8.5.5)."""

from __future__ import annotations

from pydicom.dataset import Dataset

from radedge.geometry import Box
from radedge.readers.dicom.values import number

_TWO_D = 1
_TISSUE = 1
_CORNERS = ("MinX0", "MinY0", "MaxX1", "MaxY1")


def tissue_region(dataset: Dataset, width: int, height: int) -> tuple[Box | None, tuple[str, ...]]:
    """The largest 2D tissue region, or a note on why the header's regions are of no use."""
    try:
        items = list(dataset.get("SequenceOfUltrasoundRegions") or ())
    except Exception:  # pydicom parses on access, and has no one error for a bad value
        return None, ("The header's ultrasound regions are corrupt; the whole frame is used.",)
    if not items:
        return None, ()
    boxes = [box for item in items if (box := _tissue_box(item))]
    if not boxes:
        return None, ("The header has no 2D tissue region; the whole frame is used.",)
    box = max(boxes, key=lambda each: each.area)
    # Many machines write the frame's size for its last pixel, which overruns by one.
    inside = box.within((height, width))
    if max(abs(a - b) for a, b in zip(box, inside, strict=True)) > 1 or min(inside.width, inside.height) < 1:
        return None, (
            f"The header's tissue region {tuple(box)} overruns the {width}×{height} frame; "
            "the whole frame is used.",
        )
    return inside, ()


def _tissue_box(item: Dataset) -> Box | None:
    if (number(item, "RegionSpatialFormat"), number(item, "RegionDataType")) != (_TWO_D, _TISSUE):
        return None
    x0, y0, x1, y1 = (number(item, f"RegionLocation{corner}") for corner in _CORNERS)
    if x0 is None or y0 is None or x1 is None or y1 is None or x1 <= x0 or y1 <= y0:
        return None
    return Box(int(x0), int(y0), int(x1) + 1, int(y1) + 1)  # DICOM's ends are inclusive
