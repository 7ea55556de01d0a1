"""Files and folders in, lazy frames and volumes out."""

from radedge.readers.files import InputFile, discover, empty_folders
from radedge.readers.images import Frames
from radedge.readers.pixels import from_pillow
from radedge.readers.series import FilePaths
from radedge.readers.volumes import as_volume, discover_volumes, read, read_volume

__all__ = [
    "FilePaths",
    "Frames",
    "InputFile",
    "as_volume",
    "discover",
    "discover_volumes",
    "empty_folders",
    "from_pillow",
    "read",
    "read_volume",
]
