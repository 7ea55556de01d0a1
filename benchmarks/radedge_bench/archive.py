"""How a run's CPU time grows with its archive: ``python -m radedge_bench.archive [screen|classify]``.

A model's time is the same for every input, and would hide the rest, so a stand-in answers for it.
"""

from __future__ import annotations

import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pydicom

from radedge.bundle.folder import DEMO_DBT, DEMO_ULTRASOUND
from radedge.cli.app import main as radedge
from radedge.core.results import Line
from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume
from radedge.pipelines.base import Job, pipeline_for

SIZES = 2_000, 20_000

_SERIES, _INSTANCE = "2.25.11111111111", "2.25.22222222222"  # Placeholders, of the length of every UID here.


def write_sample(path: Path, command: str) -> None:
    """One frame or slice with a lesion."""
    random = np.random.default_rng(0)
    if command == "screen":
        slices, (lesion,) = breast.volume(random, ["cancer"], "L")
        write_volume(path, slices[[lesion.slice]], "L", compressed=False)
    else:
        write_cine(path, [frame for frame, _ in ultrasound.sweep(random, "malignant")])


def write_folders(folder: Path, sample: Path, count: int) -> None:
    """A file for each input, ten to a folder."""
    template = _template(sample, 1)
    for number in range(count):
        (folder / str(number // 10)).mkdir(parents=True, exist_ok=True)
        (folder / str(number // 10) / f"IM{number % 10}").write_bytes(template(number))


def write_flat_series(folder: Path, sample: Path, count: int) -> None:
    """One folder of series, each of two slices and a sidecar file."""
    folder.mkdir()
    templates = [_template(sample, instance) for instance in (1, 2)]
    for number in range(count):
        for instance, template in enumerate(templates):
            (folder / f"{number}-{instance}.dcm").write_bytes(template(number))
        (folder / f"{number}.json").write_text("{}")


def _template(sample: Path, instance: int) -> Callable[[int], bytes]:
    """Gives a tiny file with the sample's header, for a series' number. pydicom would take much longer."""
    dataset, file = pydicom.dcmread(sample), io.BytesIO()
    dataset.Rows = dataset.Columns = 8
    dataset.PixelData, dataset.InstanceNumber = bytes(8 * dataset.BitsAllocated), instance
    dataset.SeriesInstanceUID, dataset.SOPInstanceUID = _SERIES, _INSTANCE
    dataset.save_as(file)
    return lambda number: (
        file.getvalue()
        .replace(_SERIES.encode(), b"2.25.1%010d" % number)
        .replace(_INSTANCE.encode(), b"2.25.2%09d%d" % (number, instance))
    )


def cpu_seconds(command: str, inputs: Path, output: Path) -> float:
    """Of the whole command, with its worker in this process."""
    bundle = DEMO_DBT if command == "screen" else DEMO_ULTRASOUND
    options = "-o", str(output), "--device", "cpu", "--workers", "0", "--no-pictures", "--any-image"
    with Path(os.devnull).open("w") as log, redirect_stdout(log), redirect_stderr(log):
        start = time.process_time()
        with suppress(SystemExit):
            radedge([command, bundle, str(inputs), *options])
        return time.process_time() - start


def answered(output: Path) -> Iterator[Line]:
    with (output / "results.jsonl").open() as file:
        yield from (line for line in map(json.loads, file) if line["status"] == "ok")


def time_layout(command: str, write: Callable[[Path, Path, int], None], sizes: Sequence[int]) -> None:
    def stand_in(model: object, jobs: Sequence[Job], *unused: object) -> Iterator[list[Line]]:
        return ([line | {"source": job.source}] for job in jobs)

    print(write.__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        write_sample(sample := Path(scratch, "sample.dcm"), command)
        cpu_seconds(command, sample, Path(scratch, "real"))  # It also compiles the model.
        (line,) = answered(Path(scratch, "real"))
        for count in sizes:
            inputs, output = Path(scratch, f"in-{count}"), Path(scratch, f"out-{count}")
            write(inputs, sample, count)
            with patch.object(pipeline_for(command), "run", stand_in):
                first, again = cpu_seconds(command, inputs, output), cpu_seconds(command, inputs, output)
            if (done := sum(1 for _ in answered(output))) != count:
                sys.exit(f"Only {done} of {count} inputs got a result.")
            print(
                f"{count:>7,} inputs: {first:.1f} CPU seconds, {1000 * first / count:.2f} ms each. "
                f"Resuming the finished run: {again:.1f}."
            )


def main(command: str = "screen", *sizes: str) -> None:
    for write in (write_folders, write_flat_series) if command == "screen" else (write_folders,):
        time_layout(command, write, list(map(int, sizes)) or SIZES)


if __name__ == "__main__":
    main(*sys.argv[1:])
