"""The program that reads a device, a stream or a pipeline, for ``sources.Grabber``.

The system's Python may run it, so it imports nothing from radedge. It takes its job as a line of JSON on
stdin, where `ps` does not show a password. With no address, it only checks that its library is there.
It writes a ``HEADER`` and RGB pixels for each frame.
"""

from __future__ import annotations

import json
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

HEADER = struct.Struct("<dQQII")  # Time, index, frames skipped, rows, columns.
FINISHED, NO_BACKEND, NOT_OPENED = 0, 3, 4  # Exit statuses.
_RATE, _ENOUGH = 30, 29  # Frames a second. NTSC's are 29.97.

Grabs = Iterator[Callable[[], Any]]  # For each frame as it comes, a function that gives its RGB, or None.


class _NotOpenedError(Exception):
    pass


def main() -> int:
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print to stdout too.
    os.environ.setdefault("GST_DEBUG", "1")  # Or OpenCV waits in silence on a pipeline that was half built.

    def send(rgb: Any, *header: float) -> None:
        output.writelines([HEADER.pack(*header, *rgb.shape[:2]), rgb.data])
        output.flush()

    sending: Future[None] | None = None
    skipped = 0
    try:
        with ThreadPoolExecutor(1) as sender:
            for index, retrieve in enumerate(_stream(job) if job["backend"] == "FFmpeg" else _device(job)):
                moment = time.monotonic()
                # Grabbing never waits for the reader, or frames would queue in the driver or the socket.
                if (sending and not sending.done()) or (rgb := retrieve()) is None:
                    skipped += 1
                else:
                    sending, skipped = sender.submit(send, rgb, moment, index, skipped), 0
    except ImportError:
        return NO_BACKEND
    except _NotOpenedError:
        return NOT_OPENED
    return FINISHED


def _device(job: dict[str, Any]) -> Grabs:
    import cv2

    backend = getattr(cv2, f"CAP_{job['backend'].upper()}")
    if not cv2.videoio_registry.hasBackend(backend):
        raise ImportError
    if not job["address"]:
        return
    video = cv2.VideoCapture(job["address"], backend)
    if not video.isOpened():
        raise _NotOpenedError
    if job["size"]:
        _choose_format(video, *job["size"])

    def retrieve() -> Any:
        found, pixels = video.retrieve()
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if found else None

    while video.grab():
        yield retrieve


def _choose_format(video: Any, width: int, height: int) -> None:
    """Raw pixels if the device gives them at the size and the full rate, and else MJPEG if that does better.

    OpenCV always takes raw pixels, of which USB 2 carries under ten frames a second at 1920×1080.
    """
    import cv2

    def ask(code: float) -> tuple[bool, float, float]:
        video.set(cv2.CAP_PROP_FOURCC, code)  # First, since each format has its own sizes and rates.
        video.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        video.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        video.set(cv2.CAP_PROP_FPS, _RATE)
        columns, rows = video.get(cv2.CAP_PROP_FRAME_WIDTH), video.get(cv2.CAP_PROP_FRAME_HEIGHT)
        return (columns, rows) == (width, height), min(video.get(cv2.CAP_PROP_FPS), _ENOUGH), columns * rows

    raw = video.get(cv2.CAP_PROP_FOURCC)
    given = ask(raw)
    if given[:2] != (True, _ENOUGH) and ask(int.from_bytes(b"MJPG", "little")) <= given:
        ask(raw)


def _stream(job: dict[str, Any]) -> Grabs:
    """Through PyAV, since OpenCV would scale every frame to the first one's size and so hide a change."""
    import av
    import numpy as np
    from av.video.reformatter import VideoReformatter

    if not job["address"]:
        return
    av.logging.restore_default_callback()  # So that FFmpeg gives the cause of a failure on stderr.
    options: dict[str, Any] = {"options": {"rtsp_flags": "prefer_tcp"}}
    if int(av.__version__.split(".")[0]) < 19:  # These fail on a title that is not UTF-8.
        options["metadata_errors"] = "ignore"
    try:
        container = av.open(job["address"], "r", **options)
        video = container.streams.video[0]
    except (av.error.FFmpegError, IndexError):
        raise _NotOpenedError from None
    video.thread_type, video.thread_count = "AUTO", 2  # Each further thread holds back a frame.
    converter = VideoReformatter()

    def retrieve(frame: Any) -> Any:
        return np.ascontiguousarray(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())

    with suppress(av.error.FFmpegError):
        for packet in container.demux(video):
            with suppress(av.error.InvalidDataError):  # A lost packet costs only its own frames.
                yield from (partial(retrieve, frame) for frame in packet.decode())


def _end_with_parent() -> None:
    """Even if it was killed, so that nothing keeps the device."""
    os.read(0, 1)
    os._exit(FINISHED)


if __name__ == "__main__":
    os._exit(main())  # Releasing a stream that has stalled can hang.
