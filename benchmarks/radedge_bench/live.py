"""Latency and memory of ``radedge live``: ``python -m radedge_bench.live --help``. Linux only."""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from radedge.bundle.folder import DEMO_ULTRASOUND
from radedge.cli.options import Device, Engine, Precision
from radedge.cli.terminal import say_running, show_logs
from radedge.live.access import Access
from radedge.live.captures import Source
from radedge.live.cine import Cine
from radedge.live.framing import parse_region
from radedge.live.server import Server
from radedge.live.session import Analysis, Session
from radedge.live.sources import open_source
from radedge.live.viewers import Viewers
from radedge.phantoms import ultrasound
from radedge.phantoms.dicom import write_cine
from radedge.pipelines.loading import load
from radedge.readers.files import read_frames
from radedge.system.cores import cpu_name

WARM_UP, SAMPLES = 60, 10


class Record:
    """Its arrays are filled beforehand, so that they do not show as growth."""

    def __init__(self, session: Session, frames: int) -> None:
        self.captured, self.done = np.full((2, frames), np.nan)
        self.dropped = np.full(frames, -1)
        self.memory: dict[int, float] = {}
        self._session = session
        self._sampled = set(np.linspace(1, frames, SAMPLES + 1).round().astype(int).tolist())

    def __call__(self, analysis: Analysis) -> None:
        count = self._session.analysed - WARM_UP
        if count > 0:
            self.captured[count - 1], self.done[count - 1] = analysis.captured, analysis.done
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


def view(port: int, tab: int) -> None:
    """Asks for every frame as the page does, but draws none."""
    connection, last = HTTPConnection("127.0.0.1", port), ""
    while True:
        request = json.dumps({"tab": str(tab), "id": last})
        connection.request("POST", "/next", request, {"Content-Type": "application/json"})
        last = json.load(connection.getresponse())["id"]


def phantom(folder: Path, rate: float) -> Source:
    sweep = ultrasound.sweep(np.random.default_rng(0), "malignant", 50)
    write_cine(folder / "phantom.dcm", [pixels for pixels, _ in sweep])
    times = [index / rate for index in range(len(sweep))]
    return Cine(replace(read_frames(folder / "phantom.dcm"), times=times), loop=True)


def main(
    bundle: str = DEMO_ULTRASOUND,
    source: Annotated[str | None, typer.Option(help="As for `radedge live`. Default: a phantom.")] = None,
    region: str | None = None,
    rate: Annotated[float, typer.Option(min=1, help="The phantom's frames a second.")] = 30,
    frames: Annotated[int, typer.Option(min=2)] = 1800,
    viewers: Annotated[int, typer.Option(min=0, help="Processes that fetch every frame.")] = 1,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
) -> None:
    show_logs()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        video = open_source(source) if source else phantom(scratch, rate)
        model = stack.enter_context(load(bundle, device, precision, engine=engine, pipeline="radformer"))
        say_running(model.provenance.to_dict())
        session = Session(model, video, region=parse_region(region) if region else None)
        session.observe = record = Record(session, frames)
        server = stack.enter_context(Server(Access(), 0))
        stack.enter_context(server.serving(Viewers(session, model.provenance, scratch)))
        for tab in range(viewers):
            viewer = multiprocessing.get_context("spawn").Process(
                target=view, args=(server.server_address[1], tab)
            )
            viewer.start()
            stack.callback(viewer.kill)
        session.run()

    p50, p99, most = 1000 * np.percentile(record.done - record.captured, [50, 99, 100])
    pace, dropped = (frames - 1) / np.ptp(record.done), np.ptp(record.dropped)
    print(f"{cpu_name()}, {os.cpu_count()} threads; viewers: {viewers}")
    print(f"{frames:,} frames at {pace:.1f} a second, and {dropped:,} dropped")
    print(f"Capture to result: p50 {p50:.1f} ms, p99 {p99:.1f} ms, maximum {most:.1f} ms")
    print("Anonymous MiB:", ", ".join(f"{size:.1f} at {count:,}" for count, size in record.memory.items()))


if __name__ == "__main__":
    typer.run(main)
