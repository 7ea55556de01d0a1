"""Files and folders in, lazy frames out."""

from radedge.readers.discovery import Found, discover
from radedge.readers.files import read
from radedge.readers.pillow import from_pillow
from radedge.readers.sequence import Frames

__all__ = ["Found", "Frames", "discover", "from_pillow", "read"]
