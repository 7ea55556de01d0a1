"""``radedge.read``: frames or a volume, whichever a path holds."""

from __future__ import annotations

import os

from radedge.readers.faults import reading
from radedge.readers.files import frames_of, open_file
from radedge.readers.images import ImageFile
from radedge.readers.sequence import Frames
from radedge.readers.volume_files import series_in_folder
from radedge.volumes import Volume


def read(path: str | os.PathLike[str]) -> Frames | Volume:
    """The frames of an image or an ultrasound DICOM file, or the volume in tomosynthesis DICOM.

    A folder that holds one tomosynthesis series, stored one file per slice, is a volume too. Only
    headers are read until a frame is decoded. Raises ``WrongKindError`` for a file of another kind,
    and ``InputError`` for one that is missing, damaged or over the limits.
    """
    source = os.fspath(path)
    # Path.is_dir() raises on a path that may not be searched.
    if os.path.isdir(source) and (volume := series_in_folder(source)):  # noqa: PTH112
        return volume
    with reading(source):
        file = open_file(source)
        if not isinstance(file, ImageFile):
            from radedge.readers.dicom import breast, tomosynthesis

            if breast.kind_of(file) is breast.Kind.SLICES:
                return tomosynthesis.read_stack(source, file).volume()
        return frames_of(source, file)
