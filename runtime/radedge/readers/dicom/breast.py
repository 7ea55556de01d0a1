"""Tell reconstructed tomosynthesis slices from the other things that a mammography unit stores."""

from __future__ import annotations

from enum import Enum

from pydicom import uid
from pydicom.dataset import Dataset

from radedge.errors import WrongKindError
from radedge.readers.dicom.header import SECONDARY_CAPTURE, Header, describe, is_own, remedy_for, word
from radedge.readers.dicom.placement import image_type, is_single
from radedge.readers.faults import VOLUME_REMEDY


class Kind(Enum):
    SLICES = "breast tomosynthesis"
    PROJECTIONS = "tomosynthesis projection data"
    SYNTHETIC = "a synthetic 2D view"
    HOLOGIC_PROJECTIONS = "tomosynthesis projection data in Hologic's private SCO format"
    HOLOGIC = "tomosynthesis in Hologic's private SCO format"
    MAMMOGRAM = "a plain mammogram for processing"
    UNMARKED = "a plain mammogram"
    """Or one slice of a series that only shows its nature by a run of positions."""
    OTHER = ""


_PROJECTIONS = {
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
}
_MAMMOGRAM = uid.DigitalMammographyXRayImageStorageForPresentation
_RAW_MAMMOGRAM = uid.DigitalMammographyXRayImageStorageForProcessing
# Archives that lack the tomosynthesis class are sent slices in these, with Modality MG.
_BORROWED = {_MAMMOGRAM, uid.CTImageStorage, *SECONDARY_CAPTURE}
_MARKS = {"TOMOSYNTHESIS", "TOMO", "VOLUME"}
_HOLOGIC_GROUP = 0x7E01

_RECONSTRUCTED = "Give the reconstructed slices of the same view."
_REMEDIES = {
    Kind.PROJECTIONS: _RECONSTRUCTED,
    Kind.HOLOGIC_PROJECTIONS: _RECONSTRUCTED,
    Kind.SYNTHETIC: _RECONSTRUCTED,
    Kind.HOLOGIC: "Export it from the scanner or the archive as Breast Tomosynthesis Image Storage.",
}


def kind_of(header: Header) -> Kind:
    dataset, sop_class = header.dataset, header.sop_class
    if sop_class in _PROJECTIONS:
        return Kind.PROJECTIONS
    own = sop_class in (uid.BreastTomosynthesisImageStorage, _MAMMOGRAM, _RAW_MAMMOGRAM)
    if is_own(header) or (not own and word(dataset, "Modality") != "MG"):
        return Kind.OTHER
    types = image_type(dataset)
    if "TOMO_PROJ" in types:
        return Kind.PROJECTIONS
    if "GENERATED_2D" in types:
        return Kind.SYNTHETIC
    if sop_class in SECONDARY_CAPTURE and _hologic(dataset):
        return Kind.HOLOGIC_PROJECTIONS if types[:1] == ("ORIGINAL",) else Kind.HOLOGIC
    if sop_class in (uid.BreastTomosynthesisImageStorage, uid.CTImageStorage):
        return Kind.SLICES
    if sop_class in _BORROWED:
        if _MARKS.intersection(types):
            return Kind.SLICES
        return Kind.UNMARKED if is_single(dataset) else Kind.OTHER
    return Kind.MAMMOGRAM if own else Kind.OTHER


def may_hold_slices(header: Header) -> bool:
    """Judged by the class alone, which even a truncated header gives."""
    return header.sop_class == uid.BreastTomosynthesisImageStorage or header.sop_class in _BORROWED


def name(header: Header) -> str:
    kind = kind_of(header)
    return describe(header) if kind is Kind.OTHER else f"{kind.value}, stored as {describe(header)}"


def refusal(header: Header) -> WrongKindError:
    remedy = _REMEDIES.get(kind_of(header), remedy_for(header, VOLUME_REMEDY))
    if word(header.dataset, "Modality") == "US" and not is_own(header):
        remedy = "Give it to `radedge classify`."
    return WrongKindError(f"this is {name(header)}, not a readable tomosynthesis volume. {remedy}")


def _hologic(dataset: Dataset) -> bool:
    """The Pixel Data of such a file is only a preview; the images are in this private group."""
    creators = dataset[(_HOLOGIC_GROUP, 0x10) : (_HOLOGIC_GROUP, 0x100)]
    return any("HOLOGIC" in str(creator.value).upper() for creator in creators)
