"""``python -m radedge_bench.screen``: times the whole ``screen`` command, pictures included. Linux only."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import pydicom
import typer
from pydicom.uid import generate_uid


def write_copies(sources: Sequence[Path], folder: Path, count: int) -> None:
    """Each has its own UIDs, so that none is skipped as a duplicate."""
    folder.mkdir()
    for number, source in zip(range(count), cycle(sources)):
        volume = pydicom.dcmread(source)
        volume.SOPInstanceUID = volume.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        volume.SeriesInstanceUID = generate_uid()
        volume.save_as(folder / f"{number:04}.dcm")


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


def time_screen(bundle: str, sources: Sequence[Path], count: int, options: Sequence[str]) -> dict[str, Any]:
    """A first run on the sources themselves compiles for their shapes, and is timed apart."""
    with tempfile.TemporaryDirectory(prefix="radedge-") as scratch:
        archive, run = Path(scratch, "archive"), Path(scratch, "run")
        first, _ = measure("screen", bundle, *sources, "-o", Path(scratch, "first"), *options)
        write_copies(sources, archive, count)
        seconds, peaks = measure("screen", bundle, archive, "-o", run, *options)
        rows = [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]
        pictures = len(list(run.rglob("*.png")))
    if (screened := sum(row["status"] == "ok" for row in rows)) != count:
        raise SystemExit(f"Only {screened} of {count} volumes were screened. Give tomosynthesis DICOM files.")
    return {key: rows[0][key] for key in ("device", "engine", "precision", "gate")} | {
        "options": list(options),
        "volumes": count,
        "sources": len(sources),
        "slices": sum(row["slices"] for row in rows),
        "seconds": seconds,
        "seconds_a_volume": seconds / count,
        "first_run_seconds": first,
        "findings": sum(len(row["findings"]) for row in rows),
        "pictures": pictures,
        "peak_host_mib": {"command": peaks[0], "workers": peaks[1:]},
    }


app = typer.Typer(add_completion=False)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def main(
    context: typer.Context,
    bundle: str,
    folder: Annotated[Path, typer.Argument(help="Its .dcm files are copied in turn to make the archive.")],
    count: Annotated[int, typer.Option(min=1, help="Volumes in the archive.")] = 50,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the figures here.")] = None,
) -> None:
    """Time `radedge screen` on an archive. Further options go to that command."""
    if not (sources := sorted(folder.glob("*.dcm"))[:count]):
        raise typer.BadParameter(f"{folder}: it has no .dcm file. Give a folder of tomosynthesis volumes.")
    print(text := json.dumps(time_screen(bundle, sources, count, context.args), indent=2))
    if json_file:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        json_file.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    app()
