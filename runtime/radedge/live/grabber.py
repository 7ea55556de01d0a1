"""Devices, streams, pipelines and video files, read by OpenCV in a process of their own.

A thread could not be saved from a driver that hangs or a decoder that crashes, and the libraries print
addresses, passwords included. The process can also be another Python's: PyPI's OpenCV has no GStreamer,
and JetPack's needs an older NumPy than ours.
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
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np

from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError
from radedge.live import grab
from radedge.live.captures import ENDED, USUAL_INTERVAL, Capture, Gap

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


@dataclass
class Grabber:
    name: str
    title: str
    backend: str
    """V4L2, FFmpeg or GStreamer."""
    address: str
    recorded: bool = False
    loop: bool = True
    size: tuple[int, int] | None = None
    """The width and height to ask a device for."""
    region: Box | None = None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Grabber of {self.name}>"

    def __post_init__(self) -> None:
        self._python = _python_with(self.backend, self.name)
        if self.recorded:
            with closing(self._attempt(Event())) as captures:
                if next(captures, None) is None:
                    raise InputError(
                        f"{self.name}: it is not a cine, or a video that FFmpeg can read. "
                        "Copy or export it again."
                    )

    def captures(self, stop: Event) -> Generator[Capture | Gap, None, None]:
        while True:
            gap = yield from self._attempt(stop)
            if stop.is_set():
                return
            if gap is ENDED and self.loop:  # It cannot seek, so it is opened again.
                continue
            yield gap
            if gap is ENDED or stop.wait(PAUSE):
                return

    def _attempt(self, stop: Event) -> Generator[Capture, None, Gap]:
        interval = USUAL_INTERVAL if self.recorded else None
        job = {key: getattr(self, key) for key in ("backend", "address", "size", "loop")}
        delivered = False
        with closing(_Process(self._python, job | {"interval": interval})) as process:
            while capture := process.capture(SILENCE if delivered else OPENING, stop):
                delivered = True
                yield capture
        if self.recorded and delivered and process.status == grab.FINISHED:
            return ENDED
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


def _python_with(backend: str, name: str) -> str:
    for python in PYTHONS:
        with suppress(OSError), closing(_Process(python, {"backend": backend, "address": None})) as process:
            process.capture(OPENING, Event())
            if process.status == grab.FINISHED:
                return python
    remedy = (
        "Install JetPack's OpenCV, or run: apt install python3-opencv"
        if backend == "GStreamer"
        else "Run: pip install --force-reinstall opencv-python-headless"
    )
    raise UsageError(
        f"{name}: it needs OpenCV with {backend}, and neither this Python nor the system's has it. {remedy}"
    )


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
