"""Hand a file to the reader that its content calls for."""

from __future__ import annotations

import os
from pathlib import Path

from radedge.readers.faults import reading
from radedge.readers.images import read_image
from radedge.readers.kinds import identify
from radedge.readers.sequence import Frames


def read(path: str | os.PathLike[str]) -> Frames:
    """The frames of an image or an ultrasound DICOM file. Only headers are read until one is decoded.

    Raises ``WrongKindError`` for a file of another kind, and ``InputError`` for one that is missing,
    damaged or over the limits.
    """
    source = os.fspath(path)
    with reading(source):
        # Frames outlive this call, and the working folder may change.
        file = Path(source).absolute()
        kind = identify(file)
        if kind != "DICOM":
            return read_image(source, file, kind)
        from radedge.readers.dicom.ultrasound import read_ultrasound

        return read_ultrasound(source, file)
