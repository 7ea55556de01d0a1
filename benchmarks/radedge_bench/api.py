"""What ``radedge api`` adds to the Python call: ``python -m radedge_bench.api --help``."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote, urlsplit

import cv2
import numpy as np
import typer
from numpy.typing import NDArray

from radedge.api.protocol import HEADER_LENGTH
from radedge.bundle.folder import DEMO_ULTRASOUND
from radedge.cli.options import Device, Engine, Precision
from radedge.cli.terminal import say_running
from radedge.errors import RadedgeError
from radedge.phantoms import ultrasound
from radedge.pipelines.loading import load
from radedge.readers import read
from radedge.system.cores import cpu_name
from radedge.web import TOKEN

BUDGET = 1.5  # Milliseconds that a raw 640×480 frame may cost over the Python call.
_TURN = 10  # Calls that each side makes in its turn, so that a change in the machine's speed falls on both.


class Request(NamedTuple):
    path: str
    body: bytes
    headers: Mapping[str, str]

    def send(self, connection: HTTPConnection) -> None:
        """It parses the answer's JSON too, as a client must."""
        connection.request("POST", self.path, self.body, dict(self.headers))
        response = connection.getresponse()
        content = response.read()
        answer = json.loads(content[: int(response.headers.get(HEADER_LENGTH, len(content)))])
        if response.status != 200:
            raise RadedgeError(f"The server answered {response.status}: {answer['error']}")
        if isinstance(answer, list) and all(line["status"] != "ok" for line in answer):
            raise RadedgeError(answer[0]["reason"])


def raw(model: str, name: str, values: NDArray[Any]) -> Request:
    """It asks for every output, in binary."""
    tensor: dict[str, Any] = {"name": name, "datatype": values.dtype.name.upper(), "shape": values.shape}
    tensor["parameters"] = {"binary_data_size": values.nbytes}
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return Request(
        f"/v2/models/{quote(model)}/infer", header + values.tobytes(), {HEADER_LENGTH: str(len(header))}
    )


def upload(path: Path) -> Request:
    return Request("/v1/analyse", path.read_bytes(), {})


@contextmanager
def server(arguments: Sequence[str]) -> Iterator[Callable[[], HTTPConnection]]:
    """Gives the function that makes a connection to it."""
    command = [sys.executable, "-m", "radedge", "api", "--port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {TOKEN: ""}) as child:
        try:
            assert child.stdout
            if not (address := child.stdout.readline().strip()):
                raise typer.Exit(2)
            yield partial(HTTPConnection, urlsplit(address).netloc)
        finally:
            child.terminate()


def compare(title: str, python: Callable[[], object], http: Callable[[], object], runs: int) -> float:
    """Prints a row of the table, and gives the difference of the medians."""
    times: tuple[list[float], list[float]] = [], []
    for start in range(0, runs, _TURN):
        for call, own in zip((python, http), times, strict=True):
            call()  # It warms the caches, and the other side's threads stop spinning meanwhile.
            for _ in range(min(_TURN, runs - start)):
                started = time.perf_counter()
                call()
                own.append(1000 * (time.perf_counter() - started))
    (direct, served), slow = np.median(times, axis=1), np.percentile(times[1], 99)
    figures = direct, served, slow, served - direct, served / direct
    print(f"{title:<34}", *(f"{figure:9.2f}" for figure in figures))
    return float(served - direct)


def rate(connect: Callable[[], HTTPConnection], request: Request, clients: int, runs: int) -> float:
    """Requests a second, when each client sends its next as soon as it has an answer."""

    def client(count: int) -> None:
        with closing(connect()) as connection:
            for _ in range(count):
                request.send(connection)

    counts, started = [-(-runs // clients)] * clients, time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, counts))
    return sum(counts) / (time.perf_counter() - started)


def phantom(width: int, height: int, *, colour: bool) -> NDArray[Any]:
    """A scan on a black screen, as a frame grabber gives it."""
    ((pixels, _),) = ultrasound.sweep(np.random.default_rng(0), "malignant")
    scan = cv2.resize(pixels, (height, height * 5 // 6))
    screen = np.zeros((height, width), np.uint8)
    screen[height // 12 :, (width - height) // 2 :][: len(scan), :height] = scan
    return np.dstack([screen] * 3) if colour else screen


def main(
    bundle: Annotated[str, typer.Option(help="For ultrasound, unless --file is given.")] = DEMO_ULTRASOUND,
    file: Annotated[
        list[Path] | None, typer.Option(help="Time this file, in place of phantoms. Repeat it for more.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed calls in each row.")] = 200,
    clients: Annotated[int, typer.Option(min=1, max=32, help="How many call at once, at the end.")] = 8,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
) -> None:
    """Time the server beside the Python call, in turns. A file's Python call reads it and makes its lines."""
    # The model may never have met a phantom, and a declined frame is not timed.
    options = [bundle, f"--device={device}", f"--engine={engine}", f"--precision={precision}", "--any-image"]
    kind = None if file else "radformer"
    with (
        load(bundle, device, precision, engine=engine, pipeline=kind, any_image=True) as loaded,
        server(options) as connect,
        closing(connect()) as connection,
        tempfile.TemporaryDirectory() as scratch,
    ):
        model: Any = loaded
        name, requests, added = model.provenance.bundle_name, {}, []
        say_running(model.provenance.to_dict())
        print(f"{cpu_name()}, {os.cpu_count()} threads; milliseconds")
        print(" " * 34, *(f"{head:>9}" for head in ("Python", "HTTP", "HTTP p99", "added", "ratio")))

        def row(title: str, python: Callable[[], object], request: Request) -> float:
            requests[title] = request
            return compare(title, python, partial(request.send, connection), runs)

        def lines_of(path: Path) -> list[dict[str, Any]]:
            results = model.stream(read(path)) if hasattr(model, "stream") else [model(read(path))]
            return [result.to_dict() for result in results]

        files = list(file or ())
        for width, height, colour in (
            () if file else ((640, 480, False), (640, 480, True), (1920, 1080, True))
        ):
            frame, title = (
                phantom(width, height, colour=colour),
                f"{width}×{height} {'RGB' if colour else 'grey'}",
            )
            added.append(row(f"/v2 {title}", partial(model, frame), raw(name, "frame", frame)))
            if colour:
                files.append(Path(scratch, f"{width}×{height}.png"))
                cv2.imwrite(str(files[-1]), frame)
        for path in files:
            row(f"/v1/analyse {path.name:.21}", partial(lines_of, path), upload(path))
        for route in dict.fromkeys(request.path for request in requests.values()):
            title, request = next(each for each in requests.items() if each[1].path == route)
            alone, together = (rate(connect, request, count, runs) for count in (1, clients))
            print(f"{title}: {alone:.1f} a second from one client, and {together:.1f} from {clients}")
        if added:
            print(
                f"A raw 640×480 frame costs at most {max(added[:2]):.2f} ms more. The budget is {BUDGET} ms."
            )


if __name__ == "__main__":
    typer.run(main)
