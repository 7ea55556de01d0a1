"""A run folder: results, tables, pictures and arrays, readable by their owner alone."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from radedge._version import __version__
from radedge.errors import UsageError
from radedge.frames import PICTURE_MARK
from radedge.outputs.files import create, private
from radedge.results import Classification

FORMAT = 1
RESULTS, RUN, PICTURES, ARRAYS = "results.jsonl", "run.json", "pictures", "arrays"
PREDICTIONS = "predictions.csv"
FIGURES, FROC, ROC, CONFUSION = "evaluation.json", "froc.png", "roc.png", "confusion.png"
EVALUATION = (FIGURES, FROC, ROC, CONFUSION)  # From `radedge evaluate`.

_OWN_FILE = re.compile(r".*-[0-9a-f]{12}(\.png|-\d{5}\.(npz|png))")


class RunFolder:
    """Nothing is written until it is entered."""

    def __init__(self, path: Path, *, replace: bool = False, screening: bool = False) -> None:
        self.path = path
        # This name is a common one, so it is a run's own only in a folder that `screen` wrote.
        self._names = {RESULTS, RUN, *((PREDICTIONS,) if _screened(path) else ())}
        if screening and PREDICTIONS not in self._names and (path / PREDICTIONS).exists():
            raise UsageError(f"{path / PREDICTIONS}: radedge did not write it. Move it, or change -o.")
        self._names |= {PREDICTIONS} if screening else set()
        self._replace = replace
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path}: it is a file. Give a folder with -o.")
        if not replace and any((path / name).exists() for name in (RESULTS, RUN)):
            raise UsageError(f"{path}: it already holds results. Replace them with --force, or change -o.")

    def __enter__(self) -> RunFolder:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A folder that holds other things, such as a home folder, keeps its permissions.
        if not any(self.path.iterdir()) and self.path.stat().st_uid == os.getuid():
            self.path.chmod(0o700)
        if self._replace:
            for file in [file for name in ("", PICTURES, ARRAYS) for file in (self.path / name).glob("*")]:
                if self.wrote(file):
                    file.unlink()
        self._results = open(self.path / RESULTS, "xb", opener=private)
        return self

    def __exit__(self, *exception: object) -> None:
        self._results.close()

    def wrote(self, file: Path) -> bool:
        """Whether a file has the name and the place of one of this folder's outputs."""
        name = file.name.removeprefix(".").removesuffix(".partial")
        if name in self._names or (name in EVALUATION and is_evaluation(file)):
            return file.parent.resolve() == self.path.resolve()
        own = (self.path.resolve() / folder for folder in (PICTURES, ARRAYS))
        return bool(_OWN_FILE.fullmatch(name)) and file.parent.resolve() in own

    def describe(self, run: Mapping[str, Any]) -> None:
        description = {"format": FORMAT, "radedge": __version__, **run}
        with suppress(OSError):  # The working folder may have been deleted.
            description["working_folder"] = str(Path.cwd())  # Where relative sources start.
        with create(self.path / RUN) as file:
            file.write(json.dumps(description, indent=2).encode() + b"\n")

    def add_line(self, line: Mapping[str, Any]) -> None:
        self._results.write(json.dumps(line, allow_nan=False).encode() + b"\n")
        self._results.flush()  # An interrupted run keeps every finished line.

    def add_arrays(self, result: Classification) -> str:
        name = f"{ARRAYS}/{_stem(result.source)}-{result.frame:05d}.npz"
        arrays = {
            "classes": np.array(result.classes),
            "probabilities": result.probabilities,
            **{f"{head}_logits": values for head, values in result.logits.items()},
            "heat_map": result.heat_map,
            "threshold": np.array(result.roi.threshold),
            "box": np.array(result.roi.box),
            "input_box": np.array(result.roi.input_box),
            "analysed_area": np.array(result.analysed_area),
            "word_area": np.array(result.word_area),
            "attention": result.attention,
        }
        if notice := result.provenance.notice:
            arrays["notice"] = np.array(notice)
        for rank, ranking in result.rankings.items():
            arrays |= {
                f"{rank}_ids": ranking.ids,
                f"{rank}_weights": ranking.weights,
                f"{rank}_maps": ranking.maps,
            }
        with create(self.path / name) as file:
            np.savez(file, allow_pickle=False, **arrays)
        return name

    @staticmethod
    def picture_name(source: str | None, finding: int | None = None) -> str:
        return f"{PICTURES}/{_stem(source)}{'' if finding is None else f'-{finding:05d}'}.png"

    def add_picture(self, name: str, picture: Image.Image) -> None:
        info = PngInfo()
        info.add_text("Software", PICTURE_MARK)
        with create(self.path / name) as file:
            picture.save(file, "PNG", pnginfo=info, compress_level=1)  # Speckle hardly compresses further.


def is_evaluation(file: Path) -> bool:
    """Whether `radedge evaluate` wrote it. Its files have common names, so only their content can tell."""
    mark = b'"command": "evaluate"' if FIGURES in file.name else b"Software\0" + PICTURE_MARK.encode()
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return mark in opened.read(512)
    return False


def _screened(path: Path) -> bool:
    try:
        return bool(json.loads((path / RUN).read_bytes())["command"] == "screen")
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _stem(source: str | None) -> str:
    """Recognisable, safe on any file system, and different for two files of one name."""
    readable = re.sub(r"[^\w-]+", "_", Path(source or "frame").stem)[:48].lstrip("-")
    return f"{readable}-{hashlib.sha256(os.fsencode(source or '')).hexdigest()[:12]}"
