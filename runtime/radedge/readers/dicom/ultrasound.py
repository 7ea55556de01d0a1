"""Ultrasound DICOM files as frames."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import fmean

from pydicom import uid
from pydicom.dataset import Dataset

from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.volumes import Identity
from radedge.errors import WrongKindError
from radedge.readers.dicom import tomosynthesis
from radedge.readers.dicom.display import display_for
from radedge.readers.dicom.header import SECONDARY_CAPTURE, Header, is_own, number, numbers, remedy_for, word
from radedge.readers.dicom.stored import Encoding, Values, decode_frame, locate
from radedge.readers.faults import REMEDY, SCREEN_REMEDY, damaged
from radedge.readers.images import Frames

_ULTRASOUND = {
    uid.UltrasoundImageStorage,
    uid.UltrasoundMultiFrameImageStorage,
    uid.EnhancedUSVolumeStorage,
    "1.2.840.10008.5.1.4.1.1.6",  # the retired single-frame class
    "1.2.840.10008.5.1.4.1.1.3",  # the retired multi-frame class
}


def read_ultrasound(source: str, header: Header) -> Frames:
    if not is_ultrasound(header):
        remedy = (
            SCREEN_REMEDY
            if tomosynthesis.kind_of(header) is tomosynthesis.Kind.SLICES
            else remedy_for(header, REMEDY)
        )
        raise WrongKindError(f"this is {tomosynthesis.name(header)}, not an ultrasound image. {remedy}")
    dataset = header.dataset
    encoding, count, fetch = locate(header)
    decode = partial(_decode, fetch, encoding, display_for(dataset, encoding))
    region, notes = tissue_region(dataset, encoding.columns, encoding.rows)
    identity = Identity(word(dataset, "PatientID"), word(dataset, "StudyInstanceUID"))
    return Frames(source, count, decode, region, notes, _interval(dataset), identity=identity)


def is_ultrasound(header: Header) -> bool:
    if header.sop_class not in SECONDARY_CAPTURE:
        return header.sop_class in _ULTRASOUND
    modality = header.dataset.get("Modality")
    if not modality and header.pixel_data is None:
        raise damaged("the DICOM header is truncated")
    return bool(modality == "US") and not is_own(header)


def _decode(
    fetch: Callable[[int], bytes], encoding: Encoding, display: Callable[[Values], Pixels], index: int
) -> Pixels:
    return display(decode_frame(fetch(index), encoding))


def _interval(dataset: Dataset) -> float | None:
    steps = numbers(dataset, "FrameTimeVector")[1:]  # the first is always 0 (PS3.3, C.7.6.5.1.2)
    rate = number(dataset, "CineRate") or number(dataset, "RecommendedDisplayFrameRate")
    milliseconds = number(dataset, "FrameTime") or fmean(steps or [0]) or (1000 / rate if rate else 0)
    return milliseconds / 1000 if milliseconds > 0 else None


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
