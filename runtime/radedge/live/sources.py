"""Sources of video: files, played at their own rate, and devices, streams and pipelines.

The last three are read in a process of their own. A thread could not be saved from a driver that hangs or a
decoder that crashes, and the libraries print addresses, passwords included. The process can also be another
Python's: PyPI's OpenCV has no GStreamer, and JetPack's needs an older NumPy than ours.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import selectors
import subprocess
import sys
import time
from bisect import bisect_right
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from threading import Event
from typing import Any, Literal, Protocol

import numpy as np

from radedge.core.frames import MAX_SIDE, Frame, Pixels
from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError, WrongKindError
from radedge.live import grab
from radedge.readers import Frames
from radedge.readers.faults import REMEDY
from radedge.readers.files import read_frames

State = Literal["opening", "analysing", "late", "blank", "declined", "unusable", "stalled", "lost", "ended"]

KINDS = "a device such as /dev/video0, a video file, a DICOM cine, an rtsp:// address or a GStreamer pipeline"
PYTHONS = (sys.executable, "/usr/bin/python3")
OPENING, SILENCE, PAUSE = 20.0, 5.0, 1.0  # Seconds: for the first frame, for any other, and between tries.

# The libraries' own words are never passed on, as they quote the address.
_CAUSES = {
    rb"failed: 40[13]|Unauthorized": "The user name or password was refused.",
    rb"failed: 404": "The server has no such stream. Check the path in the address.",
    rb"Connection refused": "The connection was refused. Check the address and the port.",
    rb"Failed to resolve|No route to host|unreachable": "The host cannot be reached. Check the network.",
    rb"no element|no property|syntax error|could not link": "It cannot be built. Try it with gst-launch-1.0.",
    rb"resource busy": "Another program is using it.",
}

_REMEDIES = {
    "V4L2": ("OpenCV with V4L2", "Run: pip install --force-reinstall opencv-python-headless"),
    "GStreamer": ("OpenCV with GStreamer", "Install JetPack's OpenCV, or run: apt install python3-opencv"),
    "FFmpeg": ("PyAV", "Run: pip install 'radedge[video]'"),
}

_USUAL_INTERVAL = 1 / 30  # For a file that gives no rate.
_FASTEST = 1 / 120  # A cardiac cine can have 500 frames a second. Decoding them all would starve the model.
_LONGEST_STEP = 2.0  # A longer pause in a recording would be taken for a stall.
_SLACK = 0.25  # Seconds that a slow decoder may owe. Beyond that the file plays slowly.


@dataclass(frozen=True, eq=False)
class Capture:
    pixels: Pixels
    """The whole frame. Nothing writes to it again."""
    index: int
    """In its file, or since the device was opened."""
    time: float
    """When it was grabbed or, in a file, was due. By ``time.monotonic``."""
    skipped: int = 0
    """Frames that the source passed over just before it."""
    frame: Frame | None = None
    """From a file, with what its header says."""


@dataclass(frozen=True)
class Gap:
    """Why there is no verdict. The reason is shown on the page, so it names no file and no address."""

    state: State
    reason: str


ENDED = Gap("ended", "The recording has ended.")


class Source(Protocol):
    name: str
    """For results and the terminal: a path, or the kind of source. An address may hold a password."""
    title: str
    """For the page. A file's name may be a patient's."""
    recorded: bool
    panes: tuple[Box, ...]
    """The tissue regions in a file's header."""
    notes: tuple[str, ...]

    @property
    def identity(self) -> str:
        """What tells it from other sources in a later run. It holds no password."""

    def captures(self, stop: Event) -> Generator[Capture | Gap, None, None]:
        """Each frame at its own time, until ``stop`` is set or ``ENDED`` is given."""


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
        return Grabber("GStreamer pipeline", "GStreamer pipeline", "GStreamer", with_sink(text))
    # A mistyped address still holds its password.
    subject = "SOURCE" if re.search(r"[:@=]", text) or not text else text
    cause = "it is not a file or a camera" if os.path.exists(text) else "there is no such file"  # noqa: PTH110
    raise UsageError(f"{subject}: {cause}. Give {KINDS}.")


def parse_size(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"(\d{1,5})[xX×](\d{1,5})", text.strip()):
        width, height = map(int, found.groups())
        if min(width, height) > 0 and max(width, height) <= MAX_SIDE:
            return width, height
    raise UsageError(f"--size {text}: it is not a frame's size. Give WIDTHxHEIGHT, such as 1920x1080.")


def usual_size(region: Box | None) -> tuple[int, int]:
    """What to ask a device for when no size is given. It gives the nearest that it has.

    A region that fits OpenCV's own 640×480 was most likely measured on that.
    """
    return (640, 480) if region and region.x1 <= 640 and region.y1 <= 480 else (1920, 1080)


def with_sink(pipeline: str) -> str:
    """Ends it in a sink that gives BGR and keeps one frame. The properties of a user's own sink win."""
    sink = re.search(r"!\s*appsink\b([^!]*)$", pipeline)
    start, own = (pipeline[: sink.start()], sink[1]) if sink else (pipeline, "")
    ending = "videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1"
    return f"{start.strip().removesuffix('!').strip()} ! {ending} {own.strip()}".strip()


class Recording:
    """A cine or a video file. Each frame has its own time, as screen recordings have no steady rate."""

    title = "Recording"
    recorded = True

    def __init__(self, frames: Frames, *, loop: bool) -> None:
        self.name, self.notes = frames.source, frames.notes
        self.identity = os.path.realpath(frames.source)
        self.panes = frames.panes or ((frames.region,) if frames.region else ())
        if frames.interval:
            steps = np.diff(frames.times, append=frames.times[-1] + frames.interval).clip(0, _LONGEST_STEP)
        else:
            steps = np.full(len(frames), _USUAL_INTERVAL)
            self.notes += (f"The file gives no frame rate; it is played at {1 / _USUAL_INTERVAL:.0f}.",)
        self._frames, self._loop = frames, loop
        self._ends: list[float] = steps.cumsum().tolist()

    def captures(self, stop: Event) -> Generator[Capture | Gap, None, None]:
        length, start, last, pause = len(self._frames), time.monotonic(), -1, 0.0
        while not stop.wait(pause):
            now = time.monotonic()
            start = max(start, now - self._due(last + 1) - _SLACK)
            # The clock chooses the frame, so a slow decoder skips some.
            laps, within = divmod(now - start, self._ends[-1])
            number = max(last + 1, int(laps) * length + bisect_right(self._ends, within))
            if not self._loop:
                if last == length - 1:
                    yield ENDED
                    return
                number = min(number, length - 1)
            frame, due = self._frames[number % length], min(start + self._due(number), now)
            try:
                pixels = frame.decode()
            except InputError as error:
                yield Gap("unusable", str(error).removeprefix(f"{self.name}: "))
            else:
                yield Capture(pixels, frame.index, due, number - last - 1, frame)
            last, pause = number, max(start + self._due(number + 1), now + _FASTEST) - time.monotonic()

    def _due(self, number: int) -> float:
        """Seconds from the start, for a frame that is counted through every loop."""
        laps, index = divmod(number, len(self._ends))
        return laps * self._ends[-1] + (self._ends[index - 1] if index else 0)


@dataclass
class Grabber:
    """A device, a stream or a pipeline."""

    name: str
    title: str
    backend: str
    """V4L2, FFmpeg or GStreamer."""
    address: str
    size: tuple[int, int] | None = None
    """The width and height to ask a device for."""
    recorded: bool = False
    panes: tuple[Box, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Grabber of {self.name}>"

    def __post_init__(self) -> None:
        self._python = _python_with(self.backend, self.name)

    @property
    def identity(self) -> str:
        return re.sub(r"(?<=//)[^/@]*@|(?:user-pw|passphrase)=\S*", "", self.address)

    def captures(self, stop: Event) -> Generator[Capture | Gap, None, None]:
        while True:
            gap = yield from self._attempt(stop)
            if stop.is_set():
                return
            yield gap
            if stop.wait(PAUSE):
                return

    def _attempt(self, stop: Event) -> Generator[Capture, None, Gap]:
        job, patience = {"backend": self.backend, "address": self.address, "size": self.size}, OPENING
        with closing(_Process(self._python, job)) as process:
            while capture := process.capture(patience, stop):
                patience = SILENCE
                yield capture
        return Gap("lost", f"{self._cause(process)} Trying again.")

    def _cause(self, process: _Process) -> str:
        if self.backend == "V4L2" and not os.access(self.address, os.R_OK | os.W_OK):
            if os.access(self.address, os.F_OK):
                return "This user may not open the device. Add it to the group video."
            return "There is no such device. Check its cable and its name."
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, process.complaints):
                return cause
        return {
            None: "It has gone silent.",
            grab.FINISHED: "It stopped sending.",
            grab.NOT_OPENED: "It cannot be opened. Check that it is on, and not in use.",
        }.get(process.status, "Its decoder crashed.")


def _is_camera(path: str) -> bool:
    """By another name, such as one from a udev rule."""
    return os.path.realpath(path).startswith("/dev/video")


def _recording(path: str, loop: bool) -> Source:
    try:
        frames = read_frames(path)
    except WrongKindError as error:
        raise WrongKindError(str(error).replace(REMEDY, f"Give {KINDS}.")) from None
    if len(frames) == 1:
        raise InputError(f"{path}: it is a still image. Give it to `radedge classify`.")
    return Recording(frames, loop=loop)


def _python_with(backend: str, name: str) -> str:
    for python in PYTHONS:
        with suppress(OSError), closing(_Process(python, {"backend": backend, "address": None})) as process:
            process.capture(OPENING, Event())
            if process.status == grab.FINISHED:
                return python
    library, remedy = _REMEDIES[backend]
    raise UsageError(f"{name}: it needs {library}, and neither this Python nor the system's has it. {remedy}")


class _Process:
    """One run of ``grab``."""

    def __init__(self, python: str, job: Mapping[str, Any]) -> None:
        self.status: int | None = None
        """Once it has ended by itself."""
        self.complaints = b""
        """The end of its stderr."""
        pipe = subprocess.PIPE
        # In its own session, so that Ctrl-C reaches us alone.
        self._child = child = subprocess.Popen(
            [python, grab.__file__], bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        assert child.stdin and child.stdout and child.stderr  # noqa: PT018
        self._frames, self._errors = child.stdout.fileno(), child.stderr.fileno()
        with suppress(OSError, AttributeError):  # Linux's usual 64 KiB costs a hundred switches a frame.
            fcntl.fcntl(self._frames, fcntl.F_SETPIPE_SZ, 1 << 20)
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(job).encode() + b"\n")
        self._pipes = selectors.DefaultSelector()
        for each in (self._frames, self._errors):
            self._pipes.register(each, selectors.EVENT_READ)

    def capture(self, patience: float, stop: Event) -> Capture | None:
        """None if it has ended, or gives no frame in time."""
        deadline, header = time.monotonic() + patience, bytearray(grab.HEADER.size)
        if not self._fill(memoryview(header), deadline, stop):
            return None
        moment, index, skipped, rows, columns = grab.HEADER.unpack(header)
        pixels = np.empty((rows, columns, 3), np.uint8)
        if not self._fill(pixels.data.cast("B"), deadline + SILENCE, stop):
            return None
        return Capture(pixels, index, moment, skipped)

    def close(self) -> None:
        self._pipes.close()
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):  # Even a killed process can be stuck in a driver.
            self._child.wait(SILENCE)
        for pipe in filter(None, (self._child.stdin, self._child.stdout, self._child.stderr)):
            pipe.close()

    def _fill(self, rest: memoryview, deadline: float, stop: Event) -> bool:
        while len(rest):
            if stop.is_set() or time.monotonic() > deadline:
                return False
            ready = {key.fd for key, _ in self._pipes.select(0.1)}
            if self._errors in ready:
                if not (text := os.read(self._errors, 1 << 16)):
                    self._pipes.unregister(self._errors)
                self.complaints = (self.complaints + text)[-4096:]
            if self._frames in ready:
                if not (count := os.readv(self._frames, [rest])):
                    with suppress(subprocess.TimeoutExpired):
                        self.status = self._child.wait(SILENCE)
                    return False
                rest = rest[count:]
        return True
