"""The DICOM files that a result is about: whose they are, and how to refer to their frames."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pydicom import config, uid
from pydicom.charset import convert_encodings, decode_bytes, default_encoding, encode_string
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.dataset import Dataset
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, STR_VR

from radedge.errors import InputError
from radedge.readers.dicom import placement
from radedge.readers.dicom.header import UIDS, Header, number, numbers, uid_of, words

# Type 2: every object has them, empty if the source does not.
_REQUIRED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
# What else an archive files a study by, or compares between its objects.
_OPTIONAL = (
    *("SpecificCharacterSet", "StudyDescription", "IssuerOfAccessionNumberSequence"),
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "OtherPatientIDsSequence"),
    *("PatientBirthTime", "PatientAge", "PatientSize", "PatientWeight", "AdmissionID"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
# Scanners still write these retired classes, which highdicom does not know.
_SUCCESSORS = {
    "1.2.840.10008.5.1.4.1.1.6": uid.UltrasoundImageStorage,
    "1.2.840.10008.5.1.4.1.1.3": uid.UltrasoundMultiFrameImageStorage,
}
_UTF_8, _ESCAPE, _LONG_STRING = "ISO_IR 192", b"\x1b", 64

Objects = Iterator[tuple[str, Dataset]]  # Each with the end of its file's name.


class UnfiledError(InputError):
    """An input has a result, but no study to put it in."""


@dataclass(frozen=True)
class Source:
    headers: Sequence[Header] = field(repr=False)
    """One, or one for each slice in order."""
    images: Sequence[Dataset]
    """Bare copies for highdicom, which refuses many real headers, and quotes them in its errors."""
    patient_and_study: Dataset = field(repr=False)

    @classmethod
    def of(cls, name: str, headers: Sequence[Header]) -> Source:
        if not headers:
            raise UnfiledError(f"{name}: it is not DICOM, so it has no study. Give the scanner's own file.")
        for keyword in UIDS:
            if not all(uid_of(header.dataset, keyword) for header in headers):
                raise UnfiledError(f"{name}: it has no valid {keyword} to refer to. Export it again.")
        images = list(map(_stand_in, headers))
        if len({image.SOPInstanceUID for image in images}) < len(images):
            raise UnfiledError(f"{name}: its slices share a SOPInstanceUID. Export the series again.")
        return cls(headers, images, _verbatim(headers[0].dataset, _REQUIRED + _OPTIONAL))

    @property
    def dataset(self) -> Dataset:
        return self.headers[0].dataset

    @property
    def instance_number(self) -> int:
        """The first image's, within the range that a valid object may have."""
        return min(max(placement.instance(self.dataset) or 1, 1), 2**31 - 1)

    def copy_identity(self, result: Dataset) -> None:
        """Gives an object that was made from ``images`` the real patient, study and source class."""
        if (retired := self.headers[0].sop_class) in _SUCCESSORS:
            for element in result.iterall():
                if element.keyword == "ReferencedSOPClassUID":
                    element.value = retired
        _add_verbatim(result, self.patient_and_study)

    def locate(self, index: int) -> tuple[int, int]:
        """The file that holds a stored frame or slice, and its frame in that file. All count from 0."""
        return (index, 0) if len(self.headers) > 1 else (0, index)

    def reference(self, index: int) -> tuple[Dataset, list[int] | None]:
        """Its image, and its Referenced Frame Number if that has other frames."""
        file, frame = self.locate(index)
        several = (number(self.headers[file].dataset, "NumberOfFrames") or 1) > 1
        return self.images[file], [frame + 1] if several else None

    def references(self, indices: Iterable[int]) -> list[Dataset]:
        """The items of a Referenced Image Sequence, one for each file."""
        by_image: dict[str, Dataset] = {}
        for image, frames in map(self.reference, indices):
            item = by_image.setdefault(image.SOPInstanceUID, Dataset())
            item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = (
                image.SOPClassUID,
                image.SOPInstanceUID,
            )
            if frames:
                item.ReferencedFrameNumber = [*map(int, numbers(item, "ReferencedFrameNumber")), *frames]
        return list(by_image.values())


def one_line(text: str, limit: int = _LONG_STRING) -> str:
    """Text for one DICOM value, which a backslash would split. Many archives count the limit in bytes."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text.replace("\\", "/")).split())
    return text if len(text.encode()) <= limit else text.encode()[: limit - 3].decode(errors="ignore") + "..."


def _stand_in(header: Header) -> Dataset:
    image = Dataset()
    for keyword in _REQUIRED:
        setattr(image, keyword, None)
    for keyword in UIDS:
        setattr(image, keyword, uid_of(header.dataset, keyword))
    image.SOPClassUID, image.SamplesPerPixel = _SUCCESSORS.get(header.sop_class, header.sop_class), 1
    image.Rows, image.Columns = (int(number(header.dataset, name) or 0) for name in ("Rows", "Columns"))
    return image


def _verbatim(source: Dataset, wanted: Iterable[str | BaseTag]) -> Dataset:
    """Copies text attributes and their sequences as bytes. Reading one from ``source`` first decodes it."""
    copy = Dataset()
    for tag in (tag for tag in map(Tag, wanted) if tag in source and dictionary_has_tag(tag)):
        with suppress(Exception):  # pydicom has no one error for a bad value, which then counts as absent.
            element, kind = source.get_item(tag), dictionary_VR(tag)
            if kind == "SQ":
                copy.add_new(tag, kind, [_verbatim(item, list(item.keys())) for item in source[tag].value])
            elif kind in CUSTOMIZABLE_CHARSET_VR and isinstance(element, RawDataElement):
                copy.add(DataElement(tag, kind, element.value or b"", validation_mode=config.IGNORE))
            elif kind in STR_VR:
                copy.add(DataElement(tag, kind, source[tag].value, validation_mode=config.IGNORE))
    return copy


def _add_verbatim(result: Dataset, copied: Dataset) -> None:
    """Adds what ``_verbatim`` gave. Its character set stays, unless UTF-8 is needed and means the same."""
    own = [each for each in _texts(result) if not str(each.value).isascii()]
    declared = words(copied, "SpecificCharacterSet")
    widen = bool(own) and all(_is_plain(each, declared) for each in _texts(copied))
    for element in own:
        element.value = _fitted(str(element.value), [_UTF_8] if widen else declared)
    result.update(copied)
    if widen:
        result.SpecificCharacterSet = _UTF_8


def _texts(dataset: Dataset) -> list[DataElement]:
    return [each for each in dataset.iterall() if each.VR in CUSTOMIZABLE_CHARSET_VR and not each.is_empty]


def _is_plain(element: DataElement, declared: list[str]) -> bool:
    values = element.value if element.VM > 1 else [element.value]
    parts = [getattr(value, "original_string", value) for value in values]
    return declared == [_UTF_8] or all(part.isascii() and _ESCAPE not in part for part in parts)


def _fitted(text: str, declared: list[str]) -> str:
    """Letters that the character set lacks lose their accents, or else become question marks."""
    encodings = convert_encodings(declared)

    def fit(letter: str) -> str:
        # pydicom takes the default set for Latin-1, but it is ASCII.
        possible = encodings[0] != default_encoding or ord(letter) > 0xFF
        with suppress(UnicodeError, LookupError):
            if possible and decode_bytes(encode_string(letter, encodings), encodings, set()) == letter:
                return letter
        return unicodedata.normalize("NFKD", letter)[0].encode("ascii", "replace").decode()

    return "".join(letter if letter.isascii() else fit(letter) for letter in text)
