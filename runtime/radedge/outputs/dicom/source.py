"""The DICOM files that a result is about: whose they are, and how to refer to their frames."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pydicom import uid
from pydicom.dataset import Dataset

from radedge.errors import InputError
from radedge.outputs.dicom.text import join, verbatim
from radedge.readers.dicom.header import Header
from radedge.readers.dicom.values import UIDS, number, numbers, uid_of
from radedge.readers.faults import reading
from radedge.readers.files import open_file
from radedge.readers.images import ImageFile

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


class UnfiledError(InputError):
    """An input has a result, but no study to put it in."""


@dataclass(frozen=True)
class Source:
    headers: Sequence[Header] = field(repr=False)
    """One, or one for each slice in order."""
    images: Sequence[Dataset]
    """What highdicom is given in their place. It refuses many real headers, and quotes them."""
    patient_and_study: Dataset = field(repr=False)

    @classmethod
    def read(cls, files: Sequence[str]) -> Source:
        headers = []
        for name in files:
            with reading(name):
                if isinstance(header := open_file(name), ImageFile):
                    raise UnfiledError("it is not DICOM, so it has no study. Give the scanner's own file.")
                if lacking := [keyword for keyword in UIDS if not uid_of(header.dataset, keyword)]:
                    raise UnfiledError(f"it has no valid {lacking[0]} to refer to. Export it again.")
                headers.append(header)
        images = list(map(_stand_in, headers))
        if len({image.SOPInstanceUID for image in images}) < len(images):
            raise UnfiledError(f"{files[0]}: its slices share a SOPInstanceUID. Export the series again.")
        return cls(headers, images, verbatim(headers[0].dataset, _REQUIRED + _OPTIONAL))

    @property
    def dataset(self) -> Dataset:
        return self.headers[0].dataset

    def claim(self, result: Dataset) -> None:
        """Puts the truth in an object that was made from ``images``."""
        if (retired := self.headers[0].sop_class) in _SUCCESSORS:
            for element in result.iterall():
                if element.keyword == "ReferencedSOPClassUID":
                    element.value = retired
        join(result, self.patient_and_study)

    def locate(self, index: int) -> tuple[int, int]:
        """A stored frame or slice's file, and its place in that. All three count from 0."""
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


def _stand_in(header: Header) -> Dataset:
    image = Dataset()
    for keyword in _REQUIRED:
        setattr(image, keyword, None)
    for keyword in UIDS:
        setattr(image, keyword, uid_of(header.dataset, keyword))
    image.SOPClassUID, image.SamplesPerPixel = _SUCCESSORS.get(header.sop_class, header.sop_class), 1
    image.Rows, image.Columns = (int(number(header.dataset, name) or 0) for name in ("Rows", "Columns"))
    return image
