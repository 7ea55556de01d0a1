"""How a run's CPU time grows with its archive: ``python -m radedge_bench.archive [screen|classify|serve]``.

A model's time is the same for every input, and would hide the rest, so a stand-in answers for it.
"""

from __future__ import annotations

import io
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pydicom

from radedge.archive.jobs import Done, Loaded, More, RunConfig
from radedge.bundle.folder import DEMO_DBT, DEMO_ULTRASOUND
from radedge.cli.app import main as radedge
from radedge.core.results import Line, Provenance
from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume
from radedge.pipelines.base import Job, built_in, pipeline_for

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
    """Gives a tiny file like the sample for a series' number, far sooner than pydicom could."""
    dataset, file = pydicom.dcmread(sample), io.BytesIO()
    for element in [element for element in dataset if element.VR == "SQ"]:  # Parsing them would take most.
        del dataset[element.tag]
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
        try:
            radedge([command, bundle, str(inputs), *options])
        except SystemExit as stop:
            if stop.code:
                sys.exit(f"`radedge {command}` exited with {stop.code}.")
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


class _StandInWorker:
    """It has no model. It fails one input in a hundred, and hands back a copy of any other as its report."""

    name = "the stand-in"

    def __init__(self) -> None:
        self._count = 0

    def load(self, config: RunConfig) -> Loaded:
        return Loaded({}, Provenance(self.name, "0" * 64, "cpu", "none", "fp32", "reference").to_dict())

    def run(
        self, config: RunConfig, jobs: Sequence[Job], beat: Callable[[int], None], more: More | None = None
    ) -> Iterator[Done]:
        (job,) = jobs
        self._count += 1
        shutil.copy(job.source, Path(config.output, "sr.dcm"))
        line = {"status": "ok", "dicom": ["sr.dcm"]}
        yield Done(job.id, [line if self._count % 100 else {"status": "failed", "reason": "it is blank."}])

    def close(self) -> None:
        pass


def time_node(count: int) -> None:
    """Half of the jobs are images, and half are series of one slice. All come before any is analysed.

    Nothing goes over the network, whose cost for each object does not depend on the backlog.
    """
    from radedge.node.analyser import Analyser
    from radedge.node.jobs import Instance, results_of
    from radedge.node.spool import Spool

    pipelines, templates, delivered = list(built_in()), [], 0
    logging.getLogger("radedge.node").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for pipeline in pipelines:
            write_sample(sample := Path(scratch, pipeline.command), pipeline.command)
            templates.append(_template(sample, 1))
        times = [time.process_time()]
        with closing(Spool(Path(scratch, "spool"), 0, 3600)) as spool:
            for number in range(count):
                (file := spool.scratch / "sent").write_bytes(templates[number % 2](number))
                spool.admit(file, Instance.read(file, pipelines))
        times.append(time.process_time())
        with closing(Spool(spool.path, 0, 3600)) as spool:
            times.append(time.process_time())
            for pipeline in pipelines:
                config = RunConfig(pipeline.command, "", "", "", "", "cpu", "auto")
                (analyser := Analyser(config, _StandInWorker, spool)).load()
                while analyser.step():
                    pass
            times.append(time.process_time())
            while job := spool.next_delivery():
                for result in results_of(job):
                    spool.delivered(result)
                    delivered += 1
                spool.release(job)
            times.append(time.process_time())
    if delivered != count:
        sys.exit(f"Only {delivered} of {count} inputs got a report.")
    stages = zip(("receiving", "restarting", "analysing", "delivering"), np.diff(times), strict=True)
    total, parts = times[-1] - times[0], ", ".join(f"{name} {seconds:.1f}" for name, seconds in stages)
    print(f"{count:>7,} inputs: {total:.1f} CPU seconds, {1000 * total / count:.2f} ms each ({parts}).")


def main(command: str = "screen", *sizes: str) -> None:
    counts = list(map(int, sizes)) or SIZES
    if command == "serve":
        for count in counts:
            time_node(count)
    else:
        for write in (write_folders, write_flat_series) if command == "screen" else (write_folders,):
            time_layout(command, write, counts)


if __name__ == "__main__":
    main(*sys.argv[1:])
