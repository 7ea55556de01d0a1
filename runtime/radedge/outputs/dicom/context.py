"""What all of one input's objects have in common: their UIDs, their maker and their patient."""

from __future__ import annotations

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from highdicom.sc import SCImage
from PIL import Image
from pydicom.dataset import Dataset

from radedge._version import __version__
from radedge.core.frames import PICTURE_MARK
from radedge.core.results import Provenance
from radedge.outputs.dicom.source import Source, one_line
from radedge.readers.dicom.header import word

MAKER = "radedge"
CAUTION = "Research use only, not a diagnosis."

_NAMESPACE = uuid.UUID("5d1f0c0e-8f0b-4f4e-9a55-2b6f1c7ad3e1")
_SERIES = {"report": 9001, "explanation": 9002, "boxes": 9003, "NO RESULT": 9004}  # After the scanner's own.


def derived_uid(*parts: object) -> str:
    """The same for the same parts (PS3.5, B.2)."""
    return f"2.25.{uuid.uuid5(_NAMESPACE, ascii(parts)).int}"


@dataclass(frozen=True)
class ResultContext:
    source: Source
    origin: Provenance
    settings: Mapping[str, Any]
    content: object
    """What the UIDs derive from: the input and its findings, but no scores, which vary with the device."""
    series: object
    """Equal for the inputs whose objects share their series."""
    side: str | None
    view: str = ""

    @property
    def caution(self) -> str:
        return one_line(f"{self.origin.notice} {CAUTION}", 1024)

    def uid(self, *parts: object) -> str:
        return derived_uid(self._maker, self.content, *parts)

    def arguments(self, kind: str, number: int) -> dict[str, Any]:
        """For the constructor of any highdicom object."""
        # Some people see only the list of series, so each description has the notice's first words.
        warning = re.split(r"[:.]\s", self.origin.notice)[0] or "research only"
        title = " ".join(filter(None, (MAKER, self.view.upper(), kind)))
        study = self.source.images[0].StudyInstanceUID
        return {
            "series_instance_uid": derived_uid(self._maker, study, self.series, self.side, kind),
            "series_number": _SERIES[kind],
            "series_description": one_line(f"{title}: {warning}"),
            "sop_instance_uid": self.uid(kind, number),
            "instance_number": number,
            "manufacturer": MAKER,
            "manufacturer_model_name": PICTURE_MARK,  # So that radedge never analyses its own result.
            "software_versions": __version__,
            "content_qualification": "RESEARCH",
        }

    def finish(self, result: Dataset) -> Dataset:
        """Adds what highdicom was not given: the side, the patient and the study."""
        if result.Modality != "SR":
            result.Laterality = self.side
        self.source.copy_identity(result)
        return result

    @property
    def _maker(self) -> object:
        return __version__, self.origin.bundle_hash, sorted(self.settings.items())


def build_capture(context: ResultContext, picture: Image.Image, index: int, number: int) -> Dataset:
    """``index`` is the stored frame or slice that it shows."""
    source = context.source
    capture = SCImage(
        np.asarray(picture),
        "RGB",
        8,
        "PATIENT",
        source.images[0].StudyInstanceUID,
        patient_orientation=("L", "F"),
        **context.arguments("explanation", number),
    )
    capture.PatientOrientation = []  # highdicom wants one, but a page of panels has none.
    capture.ConversionType, capture.ImageComments = "WSD", context.caution
    # Whatever the scanner burnt into the frame may be in the picture.
    capture.BurnedInAnnotation = "NO" if word(source.dataset, "BurnedInAnnotation") == "NO" else "YES"
    if word(source.dataset, "LossyImageCompression") == "01":
        capture.LossyImageCompression = "01"
    capture.SourceImageSequence = source.references([index])
    return context.finish(capture)
