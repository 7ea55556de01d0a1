"""Files and folders in, lazy frames and volumes out."""

from radedge.readers.any_file import read
from radedge.readers.discovery import Found, discover, empty_folders
from radedge.readers.file_paths import FilePaths
from radedge.readers.items import as_volume
from radedge.readers.pillow import from_pillow
from radedge.readers.sequence import Frames
from radedge.readers.volume_files import discover_volumes, read_volume

__all__ = [
    "FilePaths",
    "Found",
    "Frames",
    "as_volume",
    "discover",
    "discover_volumes",
    "empty_folders",
    "from_pillow",
    "read",
    "read_volume",
]
