"""Find files, tell their formats by content, and hand each to its reader."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from radedge.core.frames import SourceFile
from radedge.core.results import Unanswered
from radedge.core.volumes import Identity
from radedge.errors import InputError, WrongKindError
from radedge.readers.faults import REMEDY, VOLUME_REMEDY, damaged, quiet, reading
from radedge.readers.images import Frames, ImageFile, read_image

if TYPE_CHECKING:
    from radedge.readers.dicom.header import Header

_FORMATS = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",  # "BM" alone also starts a table of BMIs
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "video": rb"RIFF....AVI |\0\0..ftyp(?!hei|mif1|msf1|avi[fs]|M4[ABP] )"  # AVI, MP4
    rb"|\0...(moov|mdat|wide|free)"  # MOV
    rb"|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|FLV\x01"  # Matroska and WebM, WMV, FLV
    rb"|\0\0\x01[\xba\xb3]|\0\0\0\x01([\x09\x27\x47\x67]|[\x40\x46]\x01)"  # MPEG programs and bare streams
    rb"|G[\0\x40].{186}G.{187}G|.{4}G[\0\x40].{190}G.{191}G",  # MPEG transport streams
}
# With no preamble, a file opens on an early element of group 2 or 8, then a VR or a short length.
_BARE_DICOM = rb"DICM\x02\0|[\x02\x08]\0.\0([A-Z]{2}|.\0\0\0)|\0\x08\0.[A-Z]{2}"
_APPLE_DOUBLE = b"\0\x05\x16\x07"
_OTHERS = {
    "a HEIF or AVIF image": rb"....ftyp(hei|mif1|msf1|avi[fs])",
    "a JPEG 2000 image": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "a JPEG XL image": rb"\0\0\0\x0cJXL |\xff\x0a",
    "a sound file": rb"....ftypM4|RIFF....WAVE|ID3",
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
# A file that is named as a clip is never passed over by a reader of clips, whatever it holds.
_CLIP_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".gif", ".webp"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".mxf", ".dv"),
}


def identify(path: Path, remedy: str = REMEDY) -> str:
    """``DICOM``, ``video``, or Pillow's name for an image format.

    A file's name only decides whether other content is a fault, or a file of another kind.
    """
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise WrongKindError("this is a folder. Give one of the files in it.")
    if not stat.S_ISREG(mode):  # opening a pipe would block
        raise WrongKindError(f"this is a pipe, socket or device. {remedy}")
    with path.open("rb") as file:
        head = file.read(512)

    if head[128:132] == b"DICM":  # first, because a preamble may hold a TIFF header
        return "DICOM"
    for kind, magic in _FORMATS.items():
        if re.match(magic, head, re.DOTALL):
            return kind
    if re.match(_BARE_DICOM, head, re.DOTALL):
        return "DICOM"
    raise _refusal(path, head, remedy)


def open_file(source: str, remedy: str = REMEDY) -> ImageFile | Header:
    """Reads no more than a header. Call it inside ``reading``."""
    kind = identify(path := Path(source), remedy)
    if kind != "DICOM":
        return read_image(SourceFile.at(path), kind)
    from radedge.readers.dicom.header import read_header

    return read_header(path)


def identified(error: InputError, file: ImageFile | Header | None) -> InputError:
    """The error with its file's study, so that the study does not pass for whole."""
    if file is not None and not isinstance(file, ImageFile):
        from radedge.readers.dicom import placement

        with quiet:
            error.identity = placement.identity(file.dataset)
    return error


def frames_of(source: str, file: ImageFile | Header) -> Frames:
    if isinstance(file, ImageFile):
        return file.frames(source)
    from radedge.readers.dicom.ultrasound import read_ultrasound

    return read_ultrasound(source, file)


def read_frames(path: str | os.PathLike[str]) -> Frames:
    """An image, a clip or an ultrasound DICOM file. Tomosynthesis is refused like any other kind."""
    source = os.fspath(path)
    with reading(source):
        return frames_of(source, open_file(source))


class FileInfo(NamedTuple):
    file: SourceFile
    identity: Identity = Identity()


class InputFile(NamedTuple):
    path: Path
    named: bool
    """Given directly, rather than met in a folder."""
    error: InputError | None = None
    """Set if ``path`` is a folder that cannot be listed."""

    def inspect(self) -> FileInfo:
        """Refuses what ``read`` would for its kind, but does not look for its frames."""
        if self.error:
            raise self.error
        source, opened = str(self.path), None
        try:
            with reading(source):
                if isinstance(opened := open_file(source), ImageFile):
                    return FileInfo(opened.file)
                from radedge.readers.dicom.ultrasound import identity_of

                return FileInfo(opened.file, identity_of(opened))
        except InputError as error:
            raise identified(error, opened) from None

    def read(self) -> Frames:
        if self.error:
            raise self.error
        return read_frames(self.path)

    def is_skipped(self, error: InputError) -> bool:
        """A file of the wrong kind is skipped when met in a folder, but has failed when named."""
        return isinstance(error, WrongKindError) and not self.named

    def unanswered(self, error: InputError) -> Unanswered:
        return Unanswered(
            str(self.path), None, "skipped" if self.is_skipped(error) else error.status, str(error)
        )


def discover(
    inputs: Iterable[str | os.PathLike[str]], exclude: Iterable[str | os.PathLike[str]] = ()
) -> Iterator[InputFile]:
    """Each file once: inputs in the order given, and folders depth first, sorted by name.

    Links are followed. No file is opened, so missing paths, pipes and devices are yielded too, for
    ``read`` to refuse. Folders in ``exclude`` are not walked.
    """
    pending = [Path(each) for each in inputs][::-1]
    named = {os.path.realpath(path) for path in pending}
    seen = {os.path.realpath(path) for path in exclude}
    while pending:
        path = pending.pop()
        real = os.path.realpath(path)
        if real in seen:
            continue
        seen.add(real)
        # Path.is_dir() raises on a path that may not be searched.
        if not os.path.isdir(path):  # noqa: PTH112
            yield InputFile(path, real in named)
            continue
        try:
            with reading(str(path)):
                pending += sorted(path.iterdir(), reverse=True)
        except InputError as error:
            yield InputFile(path, real in named, error)


def empty_folders(
    inputs: Iterable[Path], walk: Callable[[list[Path]], Iterator[InputFile]] = discover
) -> Iterator[Unanswered]:
    for path in inputs:
        if next(walk([path]), None) is None:
            yield Unanswered.failure(str(path), f"{path}: the folder has no files. Check the path.")


def _refusal(path: Path, head: bytes, remedy: str) -> InputError:
    if head.startswith(_APPLE_DOUBLE):
        return WrongKindError(f"this is an AppleDouble file, which holds macOS metadata. {remedy}")
    suffix = path.suffix.lower()
    expected = suffix in _IMAGE_SUFFIXES or (suffix in _CLIP_SUFFIXES and remedy != VOLUME_REMEDY)
    if not head:
        # DICOM files often have no extension, or a UID for a name.
        maybe_dicom = not suffix.strip(".0123456789") and not path.name.startswith(".")
        if expected or maybe_dicom:
            return damaged("the file is empty")
        return WrongKindError(f"the file is empty. {remedy}")
    names = (name for name, magic in _OTHERS.items() if re.match(magic, head, re.DOTALL))
    name = next(names, "data of an unknown kind")
    if expected:
        return InputError(f"the name ends in {suffix}, but this is {name}. {remedy}")
    return WrongKindError(f"this is {name}. {remedy}")
