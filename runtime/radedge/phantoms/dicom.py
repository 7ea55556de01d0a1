"""Phantoms as DICOM files, with the headers that radedge reads from real ones."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import dcmwrite, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

from radedge.core.frames import Pixels
from radedge.core.volumes import Stored
from radedge.system.files import create

_MARGIN = 24  # Around the tissue region, where a scanner has its text.


def write_cine(path: Path, frames: Sequence[Pixels]) -> None:
    height, width = frames[0].shape
    region = _item(
        RegionSpatialFormat=1,
        RegionDataType=1,
        RegionFlags=0,
        RegionLocationMinX0=_MARGIN,
        RegionLocationMinY0=_MARGIN,
        RegionLocationMaxX1=_MARGIN + width - 1,
        RegionLocationMaxY1=_MARGIN + height - 1,
        PhysicalUnitsXDirection=3,  # Centimetres.
        PhysicalUnitsYDirection=3,
        PhysicalDeltaX=0.01,
        PhysicalDeltaY=0.01,
    )
    header = _item(
        SOPClassUID=uid.UltrasoundMultiFrameImageStorage,
        Modality="US",
        ImageType=["DERIVED", "PRIMARY"],
        FrameTime=40,
        FrameIncrementPointer=0x00181063,
        SequenceOfUltrasoundRegions=[region],
    )
    _write(path, header, np.pad(frames, ((0, 0), (_MARGIN,) * 2, (_MARGIN,) * 2)), 8, compressed=False)


def write_volume(path: Path, slices: Stored, laterality: str, *, compressed: bool = True) -> None:
    """A craniocaudal view. Compressed, it is lossless JPEG 2000, as in BCS-DBT."""
    shared = _item(
        FrameAnatomySequence=[_item(FrameLaterality=laterality)],
        PlaneOrientationSequence=[_item(ImageOrientationPatient=[0, -1, 0, 1, 0, 0])],
        PixelMeasuresSequence=[_item(PixelSpacing=[0.25, 0.25], SliceThickness=2)],
        FrameVOILUTSequence=[_item(WindowCenter=370, WindowWidth=540)],
    )
    header = _item(
        SOPClassUID=uid.BreastTomosynthesisImageStorage,
        Modality="MG",
        ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "NONE"],
        ViewCodeSequence=[
            _item(CodeValue="399162004", CodingSchemeDesignator="SCT", CodeMeaning="cranio-caudal")
        ],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            _item(PlanePositionSequence=[_item(ImagePositionPatient=[0, 0, 2 * depth])])
            for depth in range(len(slices))
        ],
    )
    _write(path, header, slices, 10, compressed=compressed)


def _write(path: Path, header: Dataset, frames: NDArray[Any], bits: int, *, compressed: bool) -> None:
    content = hashlib.sha256(frames.tobytes()).hexdigest()  # The same phantom is the same file.
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        setattr(
            header, keyword, f"2.25.{int(hashlib.sha256((keyword + content).encode()).hexdigest()[:31], 16)}"
        )
    header.PatientName, header.PatientID = "PHANTOM", f"phantom-{content[:8]}"
    header.Manufacturer, header.QualityControlImage = "radedge", "YES"
    header.NumberOfFrames, header.Rows, header.Columns = frames.shape
    header.SamplesPerPixel, header.PhotometricInterpretation, header.PixelRepresentation = 1, "MONOCHROME2", 0
    header.BitsAllocated, header.BitsStored, header.HighBit = 8 * frames.itemsize, bits, bits - 1
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless if compressed else uid.ExplicitVRLittleEndian
    if compressed:
        encode = imagecodecs.jpeg2k_encode
        data = encapsulate([bytes(encode(frame, codecformat="j2k", reversible=True)) for frame in frames])
    else:
        data = frames.tobytes()
    header.add_new("PixelData", "OB" if compressed or bits == 8 else "OW", data)
    with create(path) as file:
        dcmwrite(file, header, enforce_file_format=True)


def _item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset
