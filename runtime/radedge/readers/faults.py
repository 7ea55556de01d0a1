"""Turn whatever goes wrong in a reader into an ``InputError`` that names the file."""

from __future__ import annotations

import errno
import logging
import re
import stat
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from radedge.core.frames import MAX_FRAMES, MAX_PIXELS, MAX_SIDE, past_limits
from radedge.core.volumes import MAX_SLICE_PIXELS, MAX_SLICE_SIDE, MAX_SLICES
from radedge.errors import InputError, WrongKindError

# With no handler at all, logging prints these libraries' complaints to stderr.
logging.getLogger("PIL").addHandler(logging.NullHandler())
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

MAX_PICTURE_BYTES = 1 << 30  # The most pixels, in 16-bit RGBA, take 800 MB.

_REMEDIES = {errno.ENOENT: "Check the path.", errno.EACCES: "Check its permissions."}


class _Quiet:
    """Mutes library warnings, which can quote a header, while any thread is reading.

    ``catch_warnings`` swaps process-wide state, so overlapping threads must share one use of it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"(PIL|pydicom|imagecodecs|radedge\.readers)\b")
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


quiet = _Quiet()


def damaged(cause: str) -> InputError:
    return InputError(f"{cause}. Copy or export the file again.")


def too_large(size: str) -> InputError:
    return InputError(
        f"the image is {size} pixels, over the limit of {MAX_SIDE:,} a side and {MAX_PIXELS:,} in all. "
        "Crop it or scale it down."
    )


def check_size(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise damaged(f"the header gives a size of {width}×{height} pixels")
    if past_limits(width, height):
        raise too_large(f"{width}×{height}")


def check_count(frames: int) -> None:
    if frames < 1:
        raise damaged("the file has no frames")
    if frames > MAX_FRAMES:
        raise InputError(f"the file has more frames than the limit of {MAX_FRAMES:,}. Split it.")


def check_bytes(size: int) -> None:
    """Of one picture as it is stored, which is read whole."""
    if size > MAX_PICTURE_BYTES:
        raise damaged(f"one picture takes {size:,} bytes, over the limit of {MAX_PICTURE_BYTES >> 30} GiB")


def check_volume(slices: int, width: int, height: int) -> None:
    if slices > MAX_SLICES:
        raise InputError(
            f"the volume has {slices:,} slices, over the limit of {MAX_SLICES:,}. Give one view at a time."
        )
    if max(width, height) > MAX_SLICE_SIDE or width * height > MAX_SLICE_PIXELS:
        raise InputError(
            f"slices are {width}×{height} pixels, over the limit of {MAX_SLICE_SIDE:,} a side and "
            f"{MAX_SLICE_PIXELS:,} in all. Scale them down."
        )


def unreadable(source: str, error: OSError) -> InputError:
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and the disk.")
    return InputError(f"{source}: cannot be read ({error.strerror}). {remedy}")


@contextmanager
def reading_frame(source: str, index: int) -> Iterator[None]:
    """``reading``, with the frame's number in every error."""
    with reading(f"{source}: frame {index}", "the pixel data"):
        yield


@contextmanager
def reading(source: str, subject: str = "the file") -> Iterator[None]:
    """Put ``source`` before each ``InputError``, and turn any other error into one.

    Parsers fail on bad bytes in every possible way. Their own words are dropped, from tracebacks too,
    because they can quote a patient's name.
    """
    try:
        with quiet:
            yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from None
    except ImportError as error:
        raise InputError(
            f"{source}: reading it needs {error.name}, which cannot be imported. Reinstall radedge with "
            "its dependencies."
        ) from None
    except Exception as error:
        # Pillow raises OSError for bad data too, and a bad offset makes seek() give EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise unreadable(source, error) from None
        raise damaged(f"{source}: {subject} is truncated or corrupt") from None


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
