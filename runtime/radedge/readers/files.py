"""Hand a file to the reader that its content calls for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from radedge.readers.faults import reading
from radedge.readers.images import ImageFile, read_image
from radedge.readers.kinds import REMEDY, identify
from radedge.readers.sequence import Frames

if TYPE_CHECKING:
    from radedge.readers.dicom.header import Header


def open_file(source: str, remedy: str = REMEDY) -> ImageFile | Header:
    """Call it inside ``reading``."""
    # Frames outlive this call, and the working folder may change.
    file = Path(source).absolute()
    kind = identify(file, remedy)
    if kind != "DICOM":
        return read_image(file, kind)
    from radedge.readers.dicom.header import read_header

    return read_header(file)


def frames_of(source: str, file: ImageFile | Header) -> Frames:
    if isinstance(file, ImageFile):
        return Frames(source, file.pages, file.pixels, notes=file.notes, image=file)
    from radedge.readers.dicom.ultrasound import read_ultrasound

    return read_ultrasound(source, file)


def read_frames(path: str | os.PathLike[str]) -> Frames:
    """An image or an ultrasound DICOM file. Tomosynthesis is declined like any other kind."""
    source = os.fspath(path)
    with reading(source):
        return frames_of(source, open_file(source))
