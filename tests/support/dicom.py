"""Write small synthetic DICOM files."""

import itertools
import struct

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmwrite, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

LOSSLESS = [
    *uid.UncompressedTransferSyntaxes,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
]
PATIENT_NAME = "PLACEHOLDER^NOTANAME"
BIRTH_DATE = "19470923"


def picture(height=48, width=64, colour=False, seed=0):
    """A noisy uint8 ramp from black to white."""
    shape = (height, width, 3) if colour else (height, width)
    ramp = np.linspace(-20, 275, width).reshape((width, 1) if colour else width)
    return np.clip(ramp + np.random.default_rng(seed).normal(0, 12, shape), 0, 255).astype(np.uint8)


def region(x0, y0, x1, y1, spatial_format=1, data_type=1):
    """An item for ``regions``, 2D tissue by default. Ends are inclusive, as in DICOM."""
    item = Dataset()
    item.RegionSpatialFormat, item.RegionDataType, item.RegionFlags = spatial_format, data_type, 0
    item.RegionLocationMinX0, item.RegionLocationMinY0 = x0, y0
    item.RegionLocationMaxX1, item.RegionLocationMaxY1 = x1, y1
    return item


def write_ultrasound(path, frames, syntax=uid.ExplicitVRLittleEndian, regions=(), encoded=None, **attributes):
    """Write one H×W or H×W×3 array of stored values, or a list of them as a cine. Returns ``path``.

    ``attributes`` set DICOM keywords, and ``None`` removes one. ``encoded`` replaces the frames' bytes.
    """
    frames = [frames] if isinstance(frames, np.ndarray) else frames
    first = frames[0]
    bits = 8 * first.itemsize
    values = {
        "SOPClassUID": uid.UltrasoundMultiFrameImageStorage if frames[1:] else uid.UltrasoundImageStorage,
        "SOPInstanceUID": uid.generate_uid(entropy_srcs=["instance", path.name]),
        "SeriesInstanceUID": uid.generate_uid(entropy_srcs=["series"]),
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=["study"]),
        "Modality": "US",
        "PatientName": PATIENT_NAME,
        "PatientBirthDate": BIRTH_DATE,
        "PatientID": "TEST",
        "NumberOfFrames": len(frames) if frames[1:] else None,
        "Rows": first.shape[0],
        "Columns": first.shape[1],
        "SamplesPerPixel": 3 if first.ndim == 3 else 1,
        "PhotometricInterpretation": "RGB" if first.ndim == 3 else "MONOCHROME2",
        "PlanarConfiguration": 0 if first.ndim == 3 else None,
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": (attributes.get("BitsStored") or bits) - 1,
        "PixelRepresentation": int(first.dtype.kind == "i"),
        "SequenceOfUltrasoundRegions": list(regions) or None,
        **attributes,
    }
    dataset = Dataset()
    dataset.update({keyword: value for keyword, value in values.items() if value is not None})
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    if "PixelData" not in attributes:
        encoded = encoded or [encode(frame, syntax, values) for frame in frames]
        dataset.PixelData = encapsulate(encoded) if syntax.is_compressed else b"".join(encoded)
        dataset["PixelData"].VR = "OB" if syntax.is_compressed or bits == 8 else "OW"
    dcmwrite(path, dataset, enforce_file_format=True)
    return path


def encode(frame, syntax, attributes=None):
    """The bytes of one frame. Only baseline JPEG converts colours, from RGB to YCbCr."""
    attributes = attributes or {}
    bits = attributes.get("BitsStored", 8)
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
        return bytes(imagecodecs.jpeg8_encode(frame, level=100, bitspersample=bits, subsampling="444"))
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        space = "RGB" if frame.ndim == 3 else "GRAYSCALE"
        options = {"colorspace": space, "outcolorspace": space, "bitspersample": bits}
        return bytes(imagecodecs.jpeg8_encode(frame, lossless=True, **options))
    if syntax in uid.JPEGLSTransferSyntaxes:
        return bytes(imagecodecs.jpegls_encode(frame, level=2 if syntax == uid.JPEGLSNearLossless else 0))
    if syntax in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        pytest.importorskip("imagecodecs", "2026.3.6")  # Python 3.10's release only decodes HTJ2K
        return bytes(imagecodecs.htj2k_encode(frame, reversible=True))
    if syntax in uid.JPEG2000TransferSyntaxes:
        return bytes(imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True, mct=False))
    if syntax == uid.RLELossless:
        planes = frame.astype(frame.dtype.newbyteorder(">")).view(np.uint8)
        planes = planes.reshape(frame.shape[0] * frame.shape[1], -1).T
        segments = [imagecodecs.packbits_encode(plane.tobytes()) for plane in planes]
        segments = [segment + bytes(len(segment) % 2) for segment in segments]
        offsets = itertools.accumulate(map(len, segments[:-1]), initial=64)
        return struct.pack(f"<{len(segments) + 1}I", len(segments), *offsets).ljust(64, b"\0") + b"".join(
            segments
        )
    if attributes.get("PlanarConfiguration") == 1:
        frame = np.moveaxis(frame, 2, 0)
    return frame.astype(frame.dtype.newbyteorder("<" if syntax.is_little_endian else ">")).tobytes()
