"""Writes each input's pictures, arrays and DICOM objects. They are named by source, so any worker can."""

from __future__ import annotations

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.core.frames import PICTURE_MARK
from radedge.core.results import Line, Provenance
from radedge.readers.faults import quiet, reading
from radedge.readers.files import open_file
from radedge.readers.images import ImageFile
from radedge.system.files import create

if TYPE_CHECKING:
    from radedge.outputs.dicom.source import Objects, Source
    from radedge.readers.dicom.header import Header

FOLDERS = PICTURES, REVIEW, ARRAYS, DICOM = "pictures", "review", "arrays", "dicom"
OWN_FILE = re.compile(r"[\w-]*-[0-9a-f]{12}(\.png|-\d{5}\.(npz|png|jpg)|-(sr|pr|sc\d\d)\.dcm)")


@dataclass(frozen=True)
class Writer:
    """A pipeline draws what the switches ask for, and hands it to the ``add_`` methods."""

    path: Path
    numbers: Mapping[str, int] = field(default_factory=dict)
    """By source, its number in the ledger. A path alone could later be another file's."""
    pictures: bool = False
    arrays: bool = False
    dicom: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The run's options, which DICOM objects record."""
    digest: Callable[[str], str | None] = lambda source: None
    """Of a source's content, from which DICOM objects derive their UIDs."""
    review: bool = False
    """Whether to write the plain slices and frames that the worklist scrolls through."""

    def add_arrays(self, source: str | None, frame: int, arrays: Mapping[str, NDArray[Any]]) -> str:
        name = f"{ARRAYS}/{self._stem(source)}-{frame:05d}.npz"
        with create(self.path / name) as file:
            np.savez(file, allow_pickle=False, **arrays)
        return name

    def add_picture(self, source: str | None, picture: Image.Image, number: int | None = None) -> str:
        name = f"{PICTURES}/{self._stem(source)}{'' if number is None else f'-{number:05d}'}.png"
        with create(self.path / name) as file:
            _png(picture, file)
        return name

    def review_stem(self, source: str | None) -> str:
        """For the ``review`` key of a line, whose ``runs`` list the frames that were added."""
        return f"{REVIEW}/{self._stem(source)}"

    def add_for_review(self, source: str | None, frame: int, picture: Image.Image) -> None:
        """JPEG, as a lossless copy would take ten times as long and fill an archive's disk."""
        with create(self.path / _review_file(self.review_stem(source), frame)) as file:
            picture.save(file, "JPEG", quality=90, comment=PICTURE_MARK)

    def add_dicom(self, source: str, headers: Sequence[Header], objects: Callable[[Source], Objects]) -> Line:
        """All of an input's objects or none. ``headers`` came with its pixels. Gives its lines' keys."""
        from radedge.outputs.dicom.source import Source, UnfiledError

        names = []
        try:
            with quiet:
                for kind, dataset in objects(Source.of(source, headers)):
                    names.append(f"{DICOM}/{self._stem(source)}-{kind}.dcm")
                    with create(self.path / names[-1]) as file:
                        dataset.save_as(file, enforce_file_format=True)
        except UnfiledError as error:
            return {"dicom": [], "no_dicom": str(error).removeprefix(f"{source}: ")}
        except BaseException:
            self.remove([{"dicom": names}])
            raise
        return {"dicom": names}

    def add_no_result(self, files: Sequence[str], origin: Provenance, status: str, reason: str) -> Line:
        """A DICOM report of why an input has no verdict. Raises ``InputError`` if a header cannot be read."""
        from radedge.outputs.dicom.report import build_no_result

        def objects(source: Source) -> Objects:
            yield "sr", build_no_result(source, files, origin, self.settings, status, reason)

        with reading(files[0]):
            headers = [each for each in map(open_file, files) if not isinstance(each, ImageFile)]
        return self.add_dicom(files[0], headers, objects)

    def remove(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """The files that these lines name."""
        for file in self._named_by(lines):
            file.unlink(missing_ok=True)

    def has_all(self, lines: Iterable[Mapping[str, Any]]) -> bool:
        """Whether the files that these lines name are there. A power cut can leave one empty."""
        try:
            return all(file.stat().st_size for file in self._named_by(lines))
        except FileNotFoundError:
            return False

    def remove_others(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """The files that none of a run's lines name, as a worker leaves when it is lost or stopped."""
        files = {file for folder in FOLDERS for file in (self.path / folder).glob("*")}
        for file in files and files.difference(self._named_by(lines)):
            if OWN_FILE.fullmatch(file.name.removeprefix(".").removesuffix(".partial")):
                file.unlink()

    def _named_by(self, lines: Iterable[Mapping[str, Any]]) -> Iterator[Path]:
        names: set[str | None] = set()
        for line in lines:
            names |= {
                line.get("picture"),
                line.get("arrays"),
                *line.get("pictures", ()),
                *line.get("dicom", ()),
            }
            if review := line.get("review"):
                names |= {_review_file(review["stem"], frame) for run in review["runs"] for frame in run}
        for name in filter(None, names):
            folder, _, file = name.partition("/")
            if folder in FOLDERS and OWN_FILE.fullmatch(file):
                yield self.path / name

    def _stem(self, source: str | None) -> str:
        """Recognisable, safe on any file system, and different for two files of one name."""
        readable = re.sub(r"[^\w-]+", "_", Path(str(source)).stem)[:48].lstrip("-")
        mark = os.fsencode(f"{self.numbers[str(source)]}:{source}")
        return f"{readable}-{hashlib.sha256(mark).hexdigest()[:12]}"


def url_of(picture: str | None) -> str | None:
    """With "./", no name can be taken for a scheme or a host."""
    return "./" + quote(os.fsencode(picture)) if picture else None


def _review_file(stem: str, frame: int) -> str:
    return f"{stem}-{frame:05d}.jpg"


def _png(picture: Image.Image, file: IO[bytes]) -> None:
    """Writes an RGB picture. Pillow tries every filter on every row, which doubles the time and saves 4%."""
    pixels = np.asarray(picture).reshape(picture.height, -1)
    rows = np.full((picture.height, 1 + pixels.shape[1]), 2, np.uint8)  # Filter 2 subtracts the row above.
    rows[0, 1:] = pixels[0]
    np.subtract(pixels[1:], pixels[:-1], out=rows[1:, 1:])
    chunks = (
        b"IHDR" + struct.pack(">2I5B", *picture.size, 8, 2, 0, 0, 0),
        b"tEXtSoftware\0" + PICTURE_MARK.encode(),
        b"IDAT" + zlib.compress(rows.data, 1),  # Speckle hardly compresses further.
        b"IEND",
    )
    file.write(b"\x89PNG\r\n\x1a\n")
    for chunk in chunks:
        file.write(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)))
