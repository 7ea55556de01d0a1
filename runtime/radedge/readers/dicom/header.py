"""Parse a DICOM file up to its pixel data, and read its attributes without failing on bad ones."""

from __future__ import annotations

import io
import re
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.filereader import read_dataset
from pydicom.multival import MultiValue

from radedge.core.frames import PICTURE_MARK, SourceFile
from radedge.readers.faults import damaged

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

UNDEFINED_LENGTH = 0xFFFFFFFF
UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
SECONDARY_CAPTURE = {
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
}

_MAX_BYTES = 256 << 20
_PIXEL_DATA = 0x7FE00010
_FLOAT_PIXEL_DATA = (0x7FE00008, 0x7FE00009)
_BLOCK = 2 << 20  # Inflated bytes between saved states, each of which takes about 50 kB.
_CHUNK = 16 << 10
_MODALITIES = {
    "CR": "computed radiography",
    "CT": "computed tomography",
    "DOC": "document",
    "DX": "digital radiography",
    "ECG": "electrocardiography",
    "ES": "endoscopy",
    "IVUS": "intravascular ultrasound",
    "KO": "key object selection",
    "MG": "mammography",
    "MR": "magnetic resonance",
    "NM": "nuclear medicine",
    "OT": "other",
    "PR": "presentation state",
    "PT": "positron emission tomography",
    "RF": "fluoroscopy",
    "RTDOSE": "radiotherapy dose",
    "RTIMAGE": "radiotherapy image",
    "RTPLAN": "radiotherapy plan",
    "RTSTRUCT": "radiotherapy structure set",
    "SEG": "segmentation",
    "SM": "slide microscopy",
    "SR": "structured report",
    "US": "ultrasound",
    "XA": "X-ray angiography",
    "XC": "photography",
}


@dataclass(frozen=True)
class PixelData:
    """Where the value of the Pixel Data element lies."""

    open: Callable[[], AbstractContextManager[BinaryIO]]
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
    file: SourceFile


def read_header(path: Path) -> Header:
    """Unlike ``dcmread``, this inflates only as much of a deflated file as the header takes."""
    source = SourceFile.at(path)
    with source.open() as file:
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
    opener: Callable[[], AbstractContextManager[BinaryIO]] = source.open
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        opener, start = _Deflated(source, start).open, 0

    pixel_data = None

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        nonlocal pixel_data
        if tag == 0 and length == 0:  # an unfinished copy can be gigabytes of zeros
            raise damaged("the DICOM header is corrupt")
        if tag == _PIXEL_DATA:
            pixel_data = PixelData(opener, body.tell(), length, vr)
        return tag == _PIXEL_DATA or tag in _FLOAT_PIXEL_DATA

    with opener() as body:
        body.seek(start)
        implicit, little = syntax == uid.ImplicitVRLittleEndian, syntax != uid.ExplicitVRBigEndian
        dataset = read_dataset(_bounded(body), implicit, little, stop_when=at_pixels)
    if pixel_data is None and _cut_short(dataset):
        raise damaged("the DICOM header is truncated or corrupt")
    sop_class = dataset.get("SOPClassUID") or meta.get("MediaStorageSOPClassUID")
    if not sop_class:
        raise damaged("the DICOM header has no SOP class")
    source = source._replace(uid=word(dataset, "SOPInstanceUID"), syntax=str(syntax), start=in_file)
    return Header(dataset, uid.UID(sop_class), syntax, pixel_data, source)


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    try:
        values = np.array(dataset.get(keyword), float, ndmin=1)
    except Exception:  # pydicom parses on access, and has no one error for a bad value
        return []
    return list(values.tolist()) if np.isfinite(values).all() else []


def number(dataset: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(dataset, keyword)), None)


def words(dataset: Dataset, keyword: str) -> list[str]:
    with suppress(Exception):
        value = dataset.get(keyword)
        values = value if isinstance(value, MultiValue) else [value]
        return [each.strip() for each in values if isinstance(each, str)]
    return []


def word(dataset: Dataset, keyword: str) -> str:
    return next(iter(words(dataset, keyword)), "")


def patient_id(dataset: Dataset) -> str:
    """The element is left undecoded, so that DICOM results can still copy its bytes."""
    with suppress(Exception):
        raw, text = dataset.get_item("PatientID"), word(dataset, "PatientID")
        if raw is not None:
            dataset[raw.tag] = raw
        return text
    return ""


def uid_of(dataset: Dataset, keyword: str) -> str:
    """Digits and dots, or else empty. Leading zeros are against the standard, but scanners write them."""
    value = word(dataset, keyword)
    return value if re.fullmatch(r"[0-9][0-9.]{0,63}", value) else ""


def items(dataset: Dataset, keyword: str) -> list[Dataset]:
    with suppress(Exception):
        return [item for item in dataset.get(keyword) or () if isinstance(item, Dataset)]
    return []


def is_own(header: Header) -> bool:
    """Whether radedge wrote it as a result. An archive may have given it the study's modality since."""
    return word(header.dataset, "ManufacturerModelName") == PICTURE_MARK


def remedy_for(header: Header, usual: str) -> str:
    return "Give the folder that it is in." if header.sop_class == uid.MediaStorageDirectoryStorage else usual


def describe(header: Header) -> str:
    """Such as "DICOM CT Image Storage (modality CT, computed tomography)"."""
    if is_own(header):
        return "one of radedge's own results"
    if header.sop_class == uid.MediaStorageDirectoryStorage:
        return "a DICOMDIR index (Media Storage Directory Storage)"
    name = f"DICOM {header.sop_class.name}" if header.sop_class.keyword else "DICOM of a private SOP class"
    modality = str(header.dataset.get("Modality"))
    return f"{name} (modality {modality}, {_MODALITIES[modality]})" if modality in _MODALITIES else name


def _bounded(file: BinaryIO) -> BinaryIO:
    """pydicom reads as much as any element claims, and a deflated file can back a claim of gigabytes."""
    left = _MAX_BYTES

    def read(size: int) -> bytes:
        nonlocal left
        if (left := left - size) < 0:
            raise damaged(f"the DICOM header is corrupt, or over the limit of {_MAX_BYTES >> 20} MiB")
        return file.read(size)

    return cast(BinaryIO, SimpleNamespace(read=read, seek=file.seek, tell=file.tell))


def _cut_short(dataset: Dataset) -> bool:
    """pydicom accepts a value that the file ends in, and half a UID would pass for another class."""
    return any(
        isinstance(element, RawDataElement)
        and element.length != UNDEFINED_LENGTH
        and len(element.value or b"") < element.length
        for element in dataset.values()
    )


class _Deflated:
    """The raw deflate stream at ``start`` of a file. The inflater's state is saved at each block."""

    def __init__(self, file: SourceFile, start: int) -> None:
        self._file = file
        self._states = {0: (start, zlib.decompressobj(-zlib.MAX_WBITS))}

    def open(self) -> BinaryIO:
        return io.BufferedReader(_View(self))

    def block(self, index: int) -> bytes:
        for earlier in range(len(self._states) - 1, index):
            if len(self._inflate(earlier)) < _BLOCK:
                return b""
        return self._inflate(index)

    def _inflate(self, index: int) -> bytes:
        position, saved = self._states[index]
        inflater = saved.copy()
        block = bytearray()
        with self._file.open() as file:
            file.seek(position)
            while len(block) < _BLOCK and not inflater.eof:
                chunk = inflater.unconsumed_tail or file.read(_CHUNK)
                block += inflater.decompress(chunk, _BLOCK - len(block))
                if not chunk:
                    break
            if len(block) == _BLOCK:
                self._states.setdefault(index + 1, (file.tell(), inflater))
        return bytes(block)


class _View(io.RawIOBase):
    def __init__(self, deflated: _Deflated) -> None:
        self._deflated = deflated
        self._position = 0
        self._index, self._block = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        index, start = divmod(self._position, _BLOCK)
        if index != self._index:
            self._index, self._block = index, self._deflated.block(index)
        target = memoryview(buffer)
        data = self._block[start : start + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
