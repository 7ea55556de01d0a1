"""The program that reads video with OpenCV, for ``grabber``.

The system's Python may run it, so it imports nothing from radedge. It takes its job as a line of JSON on
stdin, where `ps` does not show a password. It writes a ``HEADER`` and RGB pixels for each frame.
"""

from __future__ import annotations

import json
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any

HEADER = struct.Struct("<dQQII")  # Time, index, frames skipped, rows, columns.
FINISHED, NO_BACKEND, NOT_OPENED = 0, 3, 4  # Exit statuses.

_LONGEST_STEP = 2.0  # A longer pause in a recording would be taken for a stall.
_SLACK = 0.25  # Seconds that a slow decoder may owe. Beyond that the file plays slowly.


def main() -> int:
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print to stdout too.
    os.environ.setdefault("GST_DEBUG", "1")  # Or OpenCV waits in silence on a pipeline that was half built.
    try:
        import cv2
    except ImportError:
        return NO_BACKEND
    backend = getattr(cv2, f"CAP_{job['backend'].upper()}")
    if not cv2.videoio_registry.hasBackend(backend):
        return NO_BACKEND
    if not job["address"]:
        return FINISHED
    # Each of FFmpeg's threads holds back a frame, and it would start one for every core.
    few_threads = backend == cv2.CAP_FFMPEG and hasattr(cv2, "CAP_PROP_N_THREADS")
    video = cv2.VideoCapture(job["address"], backend, [cv2.CAP_PROP_N_THREADS, 2] if few_threads else [])
    # FFmpeg would draw a text file as a film.
    if not video.isOpened() or video.get(cv2.CAP_PROP_FOURCC) == int.from_bytes(b"ansi", "little"):
        return NOT_OPENED
    if job["size"] and backend == cv2.CAP_V4L2:
        video.set(cv2.CAP_PROP_FRAME_WIDTH, job["size"][0])
        video.set(cv2.CAP_PROP_FRAME_HEIGHT, job["size"][1])

    def send(pixels: Any, *header: float) -> None:
        rgb = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        output.writelines([HEADER.pack(*header, *rgb.shape[:2]), rgb.data])
        output.flush()

    grabs = _played(cv2, video, job["interval"], job["loop"]) if job["interval"] else _grabbed(video)
    sending: Future[None] | None = None
    skipped = 0
    with ThreadPoolExecutor(1) as sender:
        for index, moment in grabs:
            # Grabbing never waits for the reader, or frames would queue in the driver or the socket.
            if sending and not sending.done():
                skipped += 1
                continue
            found, pixels = video.retrieve()
            if found:
                sending = sender.submit(send, pixels, moment, index, skipped)
            skipped = 0 if found else skipped + 1
    return FINISHED


def _grabbed(video: Any) -> Iterator[tuple[int, float]]:
    for index in count():
        if not video.grab():
            return
        yield index, time.monotonic()


def _played(cv2: Any, video: Any, usual: float, loop: bool) -> Iterator[tuple[int, float]]:
    """By the file's own time stamps, since screen recordings have no steady rate."""
    rate = video.get(cv2.CAP_PROP_FPS)
    interval, due = 1 / rate if 1 <= rate <= 1000 else usual, 0.0
    while True:
        index, last = -1, float("inf")
        for index, now in _grabbed(video):
            stamp = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            due += min(stamp - last, _LONGEST_STEP) if stamp > last else interval
            due, last = due if due > now - _SLACK else now, stamp
            time.sleep(max(due - now, 0))
            yield index, due
        if not (loop and index >= 0 and video.set(cv2.CAP_PROP_POS_FRAMES, 0)):
            return


def _end_with_parent() -> None:
    """Even if it was killed, so that nothing keeps the device."""
    os.read(0, 1)
    os._exit(FINISHED)


if __name__ == "__main__":
    os._exit(main())  # Releasing a stream that has stalled can hang.
