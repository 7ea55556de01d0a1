"""Tell what a file is from its first bytes."""

from __future__ import annotations

import re
import stat
from pathlib import Path
from typing import Literal

from radedge.errors import InputError, WrongKindError
from radedge.readers.faults import damaged

ImageKind = Literal["PNG", "JPEG", "BMP", "TIFF"]

REMEDY = "Give a PNG, JPEG, BMP or TIFF image, or an ultrasound DICOM file."
SCREEN_REMEDY = "Give it to `radedge screen`, or to a DBT model."
VOLUME_REMEDY = "Give a Breast Tomosynthesis DICOM file, a folder of its slices, or one slice as PNG or JPEG."

_IMAGES: dict[ImageKind, bytes] = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",  # "BM" alone also starts a table of BMIs
    "TIFF": rb"II[*+]\0|MM\0[*+]",
}
# With no preamble, a file opens on an early element of group 2 or 8, then a VR or a short length.
_BARE_DICOM = rb"DICM\x02\0|[\x02\x08]\0.\0([A-Z]{2}|.\0\0\0)|\0\x08\0.[A-Z]{2}"
_APPLE_DOUBLE = b"\0\x05\x16\x07"
_OTHERS = {
    "a GIF image": rb"GIF8[79]a",
    "a WebP image": rb"RIFF....WEBP",
    "a HEIF or AVIF image": rb"....ftyp(hei|mif1|avif)",
    "a JPEG 2000 image": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "a video": rb"RIFF....AVI |....ftyp|\x1a\x45\xdf\xa3",
    "a PDF document": rb"%PDF-",
    "a ZIP archive or Office document": rb"PK\x03\x04",
    "a gzip archive": rb"\x1f\x8b",
    "a NumPy array": rb"\x93NUMPY",
    "a macOS folder index": rb"\0\0\0\x01Bud1",
    "an Office document or Windows thumbnail cache": rb"\xd0\xcf\x11\xe0",
    "a text file": rb"\xff\xfe|\xfe\xff|[^\0-\x08\x0e-\x1a]+\Z",
}
DICOM_SUFFIXES = {".dcm", ".dicom"}
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".bmp", ".tif", ".tiff", *DICOM_SUFFIXES}


def identify(path: Path, remedy: str = REMEDY) -> ImageKind | Literal["DICOM"]:
    """The format of a file. Its name only decides whether unreadable content is a fault or another kind."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise WrongKindError("this is a folder. Give one of the files in it.")
    if not stat.S_ISREG(mode):  # opening a pipe would block
        raise WrongKindError(f"this is a pipe, socket or device. {remedy}")
    with path.open("rb") as file:
        head = file.read(512)

    if head[128:132] == b"DICM":  # first, because a preamble may hold a TIFF header
        return "DICOM"
    for kind, magic in _IMAGES.items():
        if re.match(magic, head, re.DOTALL):
            return kind
    if re.match(_BARE_DICOM, head, re.DOTALL):
        return "DICOM"
    raise _refusal(path, head, remedy)


def _refusal(path: Path, head: bytes, remedy: str) -> InputError:
    if head.startswith(_APPLE_DOUBLE):
        return WrongKindError(f"this is an AppleDouble file, which holds macOS metadata. {remedy}")
    suffix = path.suffix.lower()
    if not head:
        # DICOM files often have no extension, or a UID for a name.
        maybe_dicom = not suffix.strip(".0123456789") and not path.name.startswith(".")
        if suffix in _IMAGE_SUFFIXES or maybe_dicom:
            return damaged("the file is empty")
        return WrongKindError(f"the file is empty. {remedy}")
    names = (name for name, magic in _OTHERS.items() if re.match(magic, head, re.DOTALL))
    name = next(names, "data of an unknown kind")
    if suffix in _IMAGE_SUFFIXES:
        return InputError(f"the name ends in {suffix}, but this is {name}. {remedy}")
    return WrongKindError(f"this is {name}. {remedy}")
