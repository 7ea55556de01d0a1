"""Parse a DICOM file up to its pixel data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, cast

from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.filereader import read_dataset

from radedge.readers.dicom.inflate import Deflated
from radedge.readers.faults import damaged

UNDEFINED_LENGTH = 0xFFFFFFFF

_MAX_BYTES = 256 << 20
_PIXEL_DATA = 0x7FE00010
_FLOAT_PIXEL_DATA = (0x7FE00008, 0x7FE00009)


@dataclass(frozen=True)
class PixelData:
    """Where the value of the Pixel Data element lies."""

    open: Callable[[], BinaryIO]
    offset: int
    length: int
    vr: str | None


@dataclass(frozen=True)
class Header:
    dataset: Dataset = field(repr=False)
    """Names the patient. Copy no free text from it into a message or a result."""
    sop_class: uid.UID
    syntax: uid.UID
    pixel_data: PixelData | None
    start: int = 0
    """Where the data set starts in the file."""


def read_header(path: Path, *, last: int = 0xFFFFFFFF) -> Header:
    """Unlike ``dcmread``, this inflates only as much of a deflated file as the header takes.

    It stops after the tag ``last``, if the rest is not wanted.
    """
    with path.open("rb") as file:
        head = file.read(132)
        file.seek(132 if head[128:] == b"DICM" else 4 if head.startswith(b"DICM") else 0)
        meta = read_dataset(_bounded(file), False, True, stop_when=lambda tag, vr, length: tag.group != 2)
        start = in_file = file.tell()
        first = file.read(2)
    if not first:
        raise damaged("the DICOM header is truncated")

    # read_dataset tells implicit from explicit VR by itself, but not the byte order.
    guess = uid.ExplicitVRBigEndian if first == b"\0\x08" else uid.ImplicitVRLittleEndian
    syntax = uid.UID(meta.get("TransferSyntaxUID") or guess)
    opener: Callable[[], BinaryIO] = partial(_open, path)
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        opener, start = Deflated(path, start).open, 0

    pixel_data = None

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        nonlocal pixel_data
        if tag == 0 and length == 0:  # an unfinished copy can be gigabytes of zeros
            raise damaged("the DICOM header is corrupt")
        if tag == _PIXEL_DATA:
            pixel_data = PixelData(opener, body.tell(), length, vr)
        return tag > last or tag == _PIXEL_DATA or tag in _FLOAT_PIXEL_DATA

    with opener() as body:
        body.seek(start)
        implicit, little = syntax == uid.ImplicitVRLittleEndian, syntax != uid.ExplicitVRBigEndian
        dataset = read_dataset(_bounded(body), implicit, little, stop_when=at_pixels)
    if pixel_data is None and _cut_short(dataset):
        raise damaged("the DICOM header is truncated or corrupt")
    sop_class = dataset.get("SOPClassUID") or meta.get("MediaStorageSOPClassUID")
    if not sop_class:
        raise damaged("the DICOM header has no SOP class")
    return Header(dataset, uid.UID(sop_class), syntax, pixel_data, in_file)


def _bounded(file: BinaryIO) -> BinaryIO:
    """pydicom reads as much as any element claims, and a deflated file can back a claim of gigabytes."""
    left = _MAX_BYTES

    def read(size: int) -> bytes:
        nonlocal left
        if (left := left - size) < 0:
            raise damaged(f"the DICOM header is corrupt, or over the limit of {_MAX_BYTES >> 20} MiB")
        return file.read(size)

    return cast(BinaryIO, SimpleNamespace(read=read, seek=file.seek, tell=file.tell))


def _open(path: Path) -> BinaryIO:
    return path.open("rb")


def _cut_short(dataset: Dataset) -> bool:
    """pydicom accepts a value that the file ends in, and half a UID would pass for another class."""
    return any(
        isinstance(element, RawDataElement)
        and element.length != UNDEFINED_LENGTH
        and len(element.value or b"") < element.length
        for element in dataset.values()
    )
