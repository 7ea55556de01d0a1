"""A model's latency on phantoms, and its power meanwhile."""

from __future__ import annotations

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from shutil import which
from statistics import fmean
from typing import Any

import numpy as np

from radedge.acceptance.suites import suite_of
from radedge.cuda.driver import Device, is_jetson
from radedge.errors import UnavailableError

SECONDS = 2.0  # Of timing. NVML averages power over the last second.


def latency(model: Any, batch: int | None = None) -> dict[str, float]:
    """Milliseconds from a phantom on the host to its result. With ``batch``, for that many frames."""
    suite = suite_of(model.bundle)
    source = cycle(suite.timed)

    def run() -> None:
        if batch and suite.batches_inputs:
            suite.stream(model, islice(source, batch))
        else:
            model(next(source))

    run()  # What is prepared on first use is no part of it.
    marks = [time.perf_counter()]
    while len(marks) < 2 or marks[-1] - marks[0] < SECONDS:
        run()
        marks.append(time.perf_counter())
    p50, p99 = np.percentile(1e3 * np.diff(marks), [50, 99]).round(3).tolist()
    return {"p50_ms": p50, "p99_ms": p99, "runs": len(marks) - 1}


@contextmanager
def power(gpu: Device | None) -> Iterator[Callable[[], dict[str, float]]]:
    """Samples power while inside. Gives a function that ends that, and tells each rail's mean watts."""
    if gpu and not is_jetson(gpu):  # nvidia-smi is NVML's own client, and comes with the driver.
        command = [
            "nvidia-smi",
            f"--id={gpu.bus}",
            "--query-gpu=name,power.draw",
            "--format=csv",
            "-lms",
            "100",
        ]
    else:
        command = ["tegrastats", "--interval", "100"]

    def watts() -> dict[str, float]:
        if not sampler:
            raise UnavailableError(f"{command[0]} is not on the PATH.")
        sampler.terminate()
        sampler.wait()
        output.seek(0)
        if rails := _rails(output.read().decode(errors="replace")):
            return rails
        raise UnavailableError(f"{command[0]} gave no reading. On a Jetson it may need root.")

    with tempfile.TemporaryFile() as output:
        sampler = None
        if which(command[0]):
            sampler = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            yield watts
        finally:
            if sampler:
                sampler.kill()
                sampler.wait()


def _rails(text: str) -> dict[str, float]:
    """Over the later half of the samples, as the first still reflect an idle GPU."""
    samples: dict[str, list[float]] = {}
    for rail, milliwatts in re.findall(r"(\w+) (\d+)mW", text):  # As in VDD_IN 5120mW/4980mW.
        samples.setdefault(rail, []).append(int(milliwatts) / 1000)
    for reading in re.findall(r", ([\d.]+) W", text):
        samples.setdefault("GPU", []).append(float(reading))
    return {rail: round(fmean(values[len(values) // 2 :]), 2) for rail, values in samples.items()}
