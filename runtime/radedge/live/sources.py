"""From the SOURCE on the command line to something that gives frames."""

from __future__ import annotations

import os
import re
from pathlib import Path

from radedge.errors import InputError, UsageError, WrongKindError
from radedge.live.captures import Source
from radedge.live.cine import Cine
from radedge.live.grabber import Grabber
from radedge.readers.faults import REMEDY, reading
from radedge.readers.files import identify, read_frames

KINDS = "a device such as /dev/video0, a video file, a DICOM cine, an rtsp:// address or a GStreamer pipeline"


def open_source(text: str, *, size: tuple[int, int] | None = None, loop: bool = True) -> Source:
    """A file is checked now. Anything else may not be switched on yet, so it is waited for."""
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises on a name that is too long.)
        return _recording(text, loop)
    if re.match(r"rtsps?://", text, re.IGNORECASE):
        scheme, rest = text.split(":", 1)
        return Grabber("RTSP stream", "RTSP stream", "FFmpeg", f"{scheme.lower()}:{rest}")
    if re.fullmatch(r"\d+|/dev/(video|v4l/)\S*", text) or (text.startswith("/dev/") and _is_camera(text)):
        device = f"/dev/video{text}" if text.isdigit() else text
        return Grabber(device, "Capture device", "V4L2", device, size=size)
    if re.match(r"\s*\w+(\s.*)?!", text, re.DOTALL):
        return Grabber("GStreamer pipeline", "GStreamer pipeline", "GStreamer", completed(text))
    # A mistyped address still holds its password.
    subject = "SOURCE" if re.search(r"[:@=]", text) or not text else text
    cause = "it is not a file or a camera" if os.path.exists(text) else "there is no such file"  # noqa: PTH110
    raise UsageError(f"{subject}: {cause}. Give {KINDS}.")


def completed(pipeline: str) -> str:
    """Ends it in a sink that gives BGR and keeps one frame. The properties of a user's own sink win."""
    sink = re.search(r"!\s*appsink\b([^!]*)$", pipeline)
    start, own = (pipeline[: sink.start()], sink[1]) if sink else (pipeline, "")
    ending = "videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1"
    return f"{start.strip().removesuffix('!').strip()} ! {ending} {own.strip()}".strip()


def _is_camera(path: str) -> bool:
    """By another name, such as one from a udev rule."""
    return os.path.realpath(path).startswith("/dev/video")


def _recording(path: str, loop: bool) -> Source:
    try:
        with reading(path):
            video = identify(Path(path)) == "video"
    except WrongKindError:
        video = True
    if video:
        # Absolute, or FFmpeg would take a name with a colon for a protocol.
        return Grabber(path, "Video file", "FFmpeg", str(Path(path).absolute()), recorded=True, loop=loop)
    try:
        frames = read_frames(path)
    except WrongKindError as error:
        raise WrongKindError(str(error).replace(REMEDY, f"Give {KINDS}.")) from None
    if len(frames) == 1:
        raise InputError(f"{path}: it is a still image. Give it to `radedge classify`.")
    return Cine(frames, loop=loop)
