"""An explanation's picture as a Secondary Capture, which every viewer shows."""

from __future__ import annotations

import numpy as np
from highdicom.sc import SCImage
from PIL import Image
from pydicom.dataset import Dataset

from radedge.outputs.dicom.envelope import Envelope
from radedge.readers.dicom.values import word


def build_capture(envelope: Envelope, picture: Image.Image, index: int, number: int) -> Dataset:
    """``index`` is the stored frame or slice that it shows."""
    source = envelope.source
    capture = SCImage(
        np.asarray(picture),
        "RGB",
        8,
        "PATIENT",
        source.images[0].StudyInstanceUID,
        patient_orientation=("L", "F"),
        **envelope.arguments("explanation", number),
    )
    capture.PatientOrientation = []  # highdicom wants one, but a page of panels has none.
    capture.ConversionType, capture.ImageComments = "WSD", envelope.caution
    # Whatever the scanner burnt into the frame may be in the picture.
    capture.BurnedInAnnotation = "NO" if word(source.dataset, "BurnedInAnnotation") == "NO" else "YES"
    if word(source.dataset, "LossyImageCompression") == "01":
        capture.LossyImageCompression = "01"
    capture.SourceImageSequence = source.references([index])
    return envelope.seal(capture)
