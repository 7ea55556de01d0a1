"""Ultrasound DICOM files as frames."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import fmean

from pydicom import uid
from pydicom.dataset import Dataset

from radedge.errors import WrongKindError
from radedge.frames import Pixels
from radedge.readers.dicom import breast
from radedge.readers.dicom.display import display_for
from radedge.readers.dicom.frame_bytes import locate
from radedge.readers.dicom.header import Header
from radedge.readers.dicom.modalities import SECONDARY_CAPTURE, is_own, remedy_for
from radedge.readers.dicom.regions import tissue_region
from radedge.readers.dicom.stored import Encoding, Values, decode_frame
from radedge.readers.dicom.values import number, numbers, word
from radedge.readers.faults import damaged
from radedge.readers.kinds import REMEDY, SCREEN_REMEDY
from radedge.readers.sequence import Frames
from radedge.volumes import Identity

_ULTRASOUND = {
    uid.UltrasoundImageStorage,
    uid.UltrasoundMultiFrameImageStorage,
    uid.EnhancedUSVolumeStorage,
    "1.2.840.10008.5.1.4.1.1.6",  # the retired single-frame class
    "1.2.840.10008.5.1.4.1.1.3",  # the retired multi-frame class
}


def read_ultrasound(source: str, header: Header) -> Frames:
    if not is_ultrasound(header):
        remedy = SCREEN_REMEDY if breast.kind_of(header) is breast.Kind.SLICES else remedy_for(header, REMEDY)
        raise WrongKindError(f"this is {breast.name(header)}, not an ultrasound image. {remedy}")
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
