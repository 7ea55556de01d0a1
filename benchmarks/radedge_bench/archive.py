"""How a run grows with its archive: ``python -m radedge_bench.archive [screen|classify]``. Linux only."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from radedge.bundle.folder import DEMO_DBT, DEMO_ULTRASOUND
from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume

SIZES = 200, 2000


def write_archive(folder: Path, command: str, count: int) -> None:
    """DICOM files of one slice or frame, ten to a folder. Each has a lesion, and so a picture."""
    random = np.random.default_rng(0)
    slices, (lesion,) = breast.volume(random, ["cancer"], "L")
    ((frame, _),) = ultrasound.sweep(random, "malignant")
    pixels = cv2.resize(slices[lesion.slice], (256, 320)) if command == "screen" else frame
    for number in range(count):
        (path := folder / str(number // 10) / f"IM{number % 10}").parent.mkdir(parents=True, exist_ok=True)
        own = pixels ^ random.integers(2, size=pixels.shape, dtype=pixels.dtype)  # Or they are duplicates.
        if command == "screen":
            write_volume(path, own[None], "L")
        else:
            write_cine(path, [own])


def measure(*arguments: object) -> tuple[float, list[int]]:
    """Seconds, and the peak resident MiB of the command and of each of its workers."""
    start, peaks = time.perf_counter(), {}
    command = [sys.executable, "-m", "radedge", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as run:
        while run.poll() is None:
            with suppress(OSError, IndexError):  # It has just ended.
                threads = Path(f"/proc/{run.pid}/task").glob("*/children")
                for pid in [run.pid, *(int(child) for each in threads for child in each.read_text().split())]:
                    peaks[pid] = (
                        int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10
                    )
            time.sleep(0.05)
        if run.returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-2000:]}It exited with {run.returncode}: {' '.join(command)}")
    return time.perf_counter() - start, list(peaks.values())


def main(command: str = "screen") -> None:
    bundle, seconds = DEMO_DBT if command == "screen" else DEMO_ULTRASOUND, []
    for count in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            write_archive(Path(scratch, "in"), command, count)
            arguments = command, bundle, Path(scratch, "in"), "-o", Path(scratch, "out")
            (took, peaks), (again, _) = measure(*arguments), measure(*arguments)
        seconds.append(took)
        print(f"{count:>5} inputs: {took:.1f} s, again {again:.1f} s. Peak MiB, the run's first: {peaks}")
    print(f"{SIZES[1] // SIZES[0]} times the inputs took {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main(*sys.argv[1:])
