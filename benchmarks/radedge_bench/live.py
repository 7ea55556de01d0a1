"""Latency and memory of ``radedge live``: ``python -m radedge_bench.live --help``. Linux only."""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

from radedge.bundle.folder import DEMO_ULTRASOUND
from radedge.cli.options import Device, Engine, Precision, parse_region
from radedge.cli.terminal import say_running, show_logs
from radedge.core.geometry import Box
from radedge.live.scans import ScanArea
from radedge.live.server import Server
from radedge.live.session import Session
from radedge.live.sources import open_source
from radedge.live.viewers import Viewers
from radedge.phantoms import ultrasound
from radedge.pipelines.loading import load
from radedge.system.cores import cpu_name
from radedge.web import Access

WARM_UP, SAMPLES, SWEEP = 60, 10, 30


class Record:
    """Its arrays are filled beforehand, so that they do not show as growth."""

    def __init__(self, session: Session, frames: int) -> None:
        self.captured, self.done = np.full((2, frames), np.nan)
        self.dropped = np.full(frames, -1)
        self.memory: dict[int, float] = {}
        self._session = session
        self._sampled = set(np.linspace(1, frames, SAMPLES + 1).round().astype(int).tolist())

    def __call__(self, captured: float, done: float) -> None:
        count = self._session.analysed - WARM_UP
        if count > 0:
            self.captured[count - 1], self.done[count - 1] = captured, done
            self.dropped[count - 1] = self._session.dropped
        if count in self._sampled:
            self.memory[count] = allocated()
        if count == len(self.done):
            self._session.stop()


def allocated() -> float:
    """MiB of ours and the grabber's. Mapped files are left out, as their eviction could hide a leak."""
    children = [pid for task in Path("/proc/self/task").glob("*") for pid in _read(task / "children").split()]
    grabbers = [pid for pid in children if "grab.py" in _read(Path("/proc", pid, "cmdline"))]
    statuses = "".join(_read(Path("/proc", pid, "status")) for pid in ["self", *grabbers])
    return sum(map(int, re.findall(r"(?:RssAnon|VmSwap):\s*(\d+)", statuses))) / 1024


def _read(path: Path) -> str:
    with suppress(OSError):  # It has just ended.
        return path.read_text()
    return ""


def view(port: int, tab: int, parent: Connection) -> None:
    """Asks for every picture as the page does, but draws none.

    Once told to stop, it sends back when each came, and whether it had a verdict.
    """
    connection, last, frame, pictures = HTTPConnection("127.0.0.1", port), "", None, []
    while not parent.poll():
        request = json.dumps({"tab": str(tab), "id": last})
        connection.request("POST", "/next", request, {"Content-Type": "application/json"})
        message = json.load(connection.getresponse())
        last = message["id"]
        if "jpeg" in message and message["frame"] != frame:
            frame = message["frame"]
            pictures.append((time.monotonic(), message["state"] == "live"))
    parent.send(pictures)


def phantom_screen(folder: Path, rate: float, labels: Sequence[str]) -> str:
    """A 1920×1080 screen in MJPEG, as USB grabbers give it. Its scan is wide enough to need three windows.

    It has a scene for each label. Malignant is the cheapest, as nothing in a side window could be graver.
    """
    path, screen = str(folder / "screen.avi"), np.zeros((1080, 1920, 3), np.uint8)
    screen[:90] = (90, 50, 30)
    cv2.putText(screen, "PHANTOM   ID 000000   L12-5   Breast", (30, 60), 0, 1.2, (230, 230, 230), 2)
    for row, setting in enumerate(["MI 0.9", "Frq 12.0", "Gn 54", "DR 69", "D 4.0 cm"]):
        cv2.putText(screen, setting, (1660, 160 + 40 * row), 0, 0.9, (200, 200, 200), 2)
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), rate, (1920, 1080))
    random = np.random.default_rng(0)
    for label in labels:
        for pixels, _ in ultrasound.sweep(random, label, SWEEP):
            screen[120:1000, 320:1600] = cv2.resize(pixels, (1280, 880))[..., None]
            writer.write(screen)
    writer.release()
    return path


def main(
    bundle: str = DEMO_ULTRASOUND,
    source: Annotated[str | None, typer.Option(help="As for `radedge live`. Default: a screen.")] = None,
    region: Annotated[str | None, typer.Option(help="As for `radedge live`.")] = None,
    rate: Annotated[float, typer.Option(min=1, help="The phantom's frames a second.")] = 30,
    scene: Annotated[
        str | None, typer.Option(help="normal, benign or malignant. Default: each in turn.")
    ] = None,
    frames: Annotated[int, typer.Option(min=2)] = 1800,
    viewers: Annotated[int, typer.Option(min=0, help="Processes that fetch every frame.")] = 1,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
) -> None:
    show_logs()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        video = open_source(source or phantom_screen(scratch, rate, [scene] if scene else ultrasound.LABELS))
        # A declined frame has no time to record, and the model may never have met a phantom.
        model = stack.enter_context(
            load(bundle, device, precision, engine=engine, pipeline="radformer", any_image=True)
        )
        say_running(model.provenance.to_dict())
        area = ScanArea(video, scratch, region=Box(*parse_region(region)) if region else None, any_image=True)
        session = Session(model, video, area)
        session.observe = record = Record(session, frames)
        server = stack.enter_context(Server(Access(), 0))
        stack.enter_context(server.serving(Viewers(session, model.provenance, scratch)))
        pipes = [multiprocessing.Pipe() for _ in range(viewers)]
        for tab, (_, theirs) in enumerate(pipes):
            viewer = multiprocessing.get_context("spawn").Process(
                target=view, args=(server.server_address[1], tab, theirs)
            )
            viewer.start()
            theirs.close()
            stack.callback(viewer.kill)
        session.run()
        for ours, _ in pipes:
            ours.send(None)
        seen = [np.array(ours.recv()).reshape(-1, 2) for ours, _ in pipes]

    p50, p99, most = 1000 * np.percentile(record.done - record.captured, [50, 99, 100])
    pace, dropped = (frames - 1) / np.ptp(record.done), np.ptp(record.dropped)
    print(f"{cpu_name()}, {os.cpu_count()} threads; viewers: {viewers}")
    print(f"{frames:,} frames analysed at {pace:.1f} a second, and {dropped:,} dropped")
    print(f"Capture to result: p50 {p50:.1f} ms, p99 {p99:.1f} ms, maximum {most:.1f} ms")
    for pictures in seen:
        times, judged = pictures[pictures[:, 0] >= record.done[0]].T
        if len(times) > 1:
            usual, longest = 1000 * np.percentile(np.diff(times), [99, 100])
            print(
                f"Pictures at a viewer: {(len(times) - 1) / np.ptp(times):.1f} a second, {judged.mean():.1%} "
                f"with a verdict; between two, p99 {usual:.0f} ms, maximum {longest:.0f} ms"
            )
    print("Anonymous MiB:", ", ".join(f"{size:.1f} at {count:,}" for count, size in record.memory.items()))


if __name__ == "__main__":
    typer.run(main)
