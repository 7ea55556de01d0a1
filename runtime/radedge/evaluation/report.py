"""An evaluation as files."""

from __future__ import annotations

import json
import logging
from os import PathLike
from pathlib import Path

from radedge._version import __version__
from radedge.errors import UsageError
from radedge.evaluation.results import Evaluation
from radedge.outputs.folder import EVALUATION, FIGURES, is_evaluation
from radedge.system.files import create

FORMAT = 1

log = logging.getLogger(__name__)


def save(result: Evaluation, folder: str | PathLike[str]) -> list[Path]:
    """Replaces an earlier evaluation, and nothing else. Gives the files written."""
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder}: it is a file. Give a folder with -o.")

    report = {"format": FORMAT, "radedge": __version__, "command": "evaluate", **result.to_dict()}
    contents = {FIGURES: json.dumps(report, indent=2, allow_nan=False).encode() + b"\n"}
    try:
        from radedge.evaluation.plot import plots
    except ModuleNotFoundError as error:
        log.warning("No plot: it needs %s. Run: pip install 'radedge[plot]'", error.name)
    else:
        contents |= plots(result)
    for path in (folder / name for name in contents):
        if path.exists() and not is_evaluation(path):
            raise UsageError(f"{path}: `radedge evaluate` did not write it. Move it, or change -o.")

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in EVALUATION:
        if name in contents:
            with create(folder / name) as file:
                file.write(contents[name])
        elif is_evaluation(folder / name):  # It would show other figures.
            (folder / name).unlink()
    return [folder / name for name in contents]
