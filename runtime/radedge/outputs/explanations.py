"""A run folder's pictures, arrays and DICOM objects: named by source, so any worker can write its own."""

from __future__ import annotations

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from radedge.core.frames import PICTURE_MARK
from radedge.core.results import Classification
from radedge.system.files import create

FOLDERS = PICTURES, ARRAYS, DICOM = "pictures", "arrays", "dicom"
OWN_FILE = re.compile(r"[\w-]*-[0-9a-f]{12}(\.png|-\d{5}\.(npz|png)|-(sr|pr|sc\d\d)\.dcm)")


@dataclass(frozen=True)
class Explanations:
    path: Path
    numbers: Mapping[str, int] = field(default_factory=dict)
    """By source, its number in the ledger. A path alone could later be another file's."""

    def add_arrays(self, result: Classification) -> str:
        name = f"{ARRAYS}/{self._stem(result.source)}-{result.frame:05d}.npz"
        arrays = {
            "classes": np.array(result.classes),
            "probabilities": result.probabilities,
            **{f"{head}_logits": values for head, values in result.logits.items()},
            "heat_map": result.heat_map,
            "threshold": np.array(result.roi.threshold),
            "box": np.array(result.roi.box),
            "input_box": np.array(result.roi.input_box),
            "analysed_area": np.array(result.analysed_area),
            "word_area": np.array(result.word_area),
            "attention": result.attention,
        }
        if notice := result.provenance.notice:
            arrays["notice"] = np.array(notice)
        for rank, ranking in result.rankings.items():
            arrays |= {
                f"{rank}_ids": ranking.ids,
                f"{rank}_weights": ranking.weights,
                f"{rank}_maps": ranking.maps,
            }
        with create(self.path / name) as file:
            np.savez(file, allow_pickle=False, **arrays)
        return name

    def picture_name(self, source: str | None, finding: int | None = None) -> str:
        return f"{PICTURES}/{self._stem(source)}{'' if finding is None else f'-{finding:05d}'}.png"

    def dicom_name(self, source: str, kind: str) -> str:
        return f"{DICOM}/{self._stem(source)}-{kind}.dcm"

    def add_picture(self, name: str, picture: Image.Image) -> None:
        with create(self.path / name) as file:
            _png(picture, file)

    def remove(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """The files that these lines name."""
        for line in lines:
            names = line.get("picture"), line.get("arrays"), *line.get("pictures", ()), *line.get("dicom", ())
            for name in filter(None, names):
                folder, _, file = name.partition("/")
                if folder in FOLDERS and OWN_FILE.fullmatch(file):
                    (self.path / name).unlink(missing_ok=True)

    def remove_all(self, source: str) -> None:
        """Whatever a source has, whole or begun. It lists the folders, so it is slow."""
        for folder in FOLDERS:
            for file in (self.path / folder).glob(f"*{self._stem(source)}*"):
                file.unlink(missing_ok=True)

    def _stem(self, source: str | None) -> str:
        """Recognisable, safe on any file system, and different for two files of one name."""
        readable = re.sub(r"[^\w-]+", "_", Path(str(source)).stem)[:48].lstrip("-")
        mark = os.fsencode(f"{self.numbers[str(source)]}:{source}")
        return f"{readable}-{hashlib.sha256(mark).hexdigest()[:12]}"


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
