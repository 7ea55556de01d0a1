"""An evaluation as files."""

from __future__ import annotations

import json
import logging
from os import PathLike
from pathlib import Path

from radedge._version import __version__
from radedge.errors import UsageError
from radedge.evaluation.results import DetectionEvaluation
from radedge.frames import PICTURE_MARK
from radedge.outputs.files import create
from radedge.outputs.folder import FIGURES, PLOT

FORMAT = 1

# Found near the start of the files that this module wrote.
_MARKS = {FIGURES: b'"command": "evaluate"', PLOT: b"Software\0" + PICTURE_MARK.encode()}

log = logging.getLogger(__name__)


def save(result: DetectionEvaluation, folder: str | PathLike[str]) -> list[Path]:
    """Replaces an earlier evaluation, and nothing else. Gives the files written."""
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder}: it is a file. Give a folder with -o.")
    for name, mark in _MARKS.items():
        if (folder / name).exists() and not _starts_with_mark(folder / name, mark):
            raise UsageError(f"{folder / name}: `radedge evaluate` did not write it. Move it, or change -o.")

    report = {"format": FORMAT, "radedge": __version__, "command": "evaluate", **result.to_dict()}
    contents = {FIGURES: json.dumps(report, indent=2, allow_nan=False).encode() + b"\n"}
    try:
        from radedge.evaluation.plot import froc_png
    except ModuleNotFoundError as error:
        log.warning("No plot: it needs %s. Run: pip install 'radedge[plot]'", error.name)
        (folder / PLOT).unlink(missing_ok=True)  # It would show other figures.
    else:
        contents[PLOT] = froc_png(result)

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in contents.items():
        with create(folder / name) as file:
            file.write(content)
    return [folder / name for name in contents]


def _starts_with_mark(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return mark in file.read(512)
