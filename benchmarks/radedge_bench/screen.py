"""``python -m radedge_bench.screen``: times the whole ``screen`` command, pictures included. Linux only."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import pydicom
import typer
from pydicom.uid import generate_uid

from radedge_bench.archive import measure


def write_copies(sources: Sequence[Path], folder: Path, count: int) -> None:
    """Each has its own UIDs, so that none is skipped as a duplicate."""
    folder.mkdir()
    for number, source in zip(range(count), cycle(sources)):
        volume = pydicom.dcmread(source)
        volume.SOPInstanceUID = volume.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        volume.SeriesInstanceUID = generate_uid()
        volume.save_as(folder / f"{number:04}.dcm")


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
