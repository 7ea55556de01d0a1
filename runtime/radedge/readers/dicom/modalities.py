"""Name a DICOM object in fixed words, so that no text from its header reaches a message."""

from __future__ import annotations

from pydicom import uid

from radedge.frames import PICTURE_MARK
from radedge.readers.dicom.header import Header
from radedge.readers.dicom.values import word

SECONDARY_CAPTURE = {
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
}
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
