"""Labelled sets of phantoms, laid out as real data is."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from radedge.errors import UsageError
from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_volume
from radedge.readers.labels import cells_of
from radedge_build.train.folder import write_table
from radedge_build.train.loop import shown

# Streams of their own, so that no seed gives the scans that the demo is then shown.
_ULTRASOUND, _DBT = 1, 2


def write_ultrasound(folder: Path, count: int, seed: int) -> None:
    """Images and ``labels.csv``."""
    _make_empty(folder)
    rows = []
    for number in shown(range(count), "phantoms"):
        label = ultrasound.LABELS[number % len(ultrasound.LABELS)]
        ((pixels, box),) = ultrasound.sweep(np.random.default_rng([_ULTRASOUND, seed, number]), label)
        name = f"phantom-{seed}-{number}"
        Image.fromarray(pixels).save(folder / f"{name}.png", compress_level=1)
        rows.append({"path": f"{name}.png", "label": label, "patient": name, **cells_of(box)})
    write_table(folder / "labels.csv", rows)


def write_dbt(folder: Path, count: int, seed: int) -> None:
    """``volumes/``, and ``boxes.csv``, ``labels.csv`` and ``paths.csv`` as BCS-DBT has them."""
    _make_empty(folder)
    boxes, labels, paths = [], [], []
    for number in shown(range(count), "phantoms"):
        random = np.random.default_rng([_DBT, seed, number])
        kinds = random.choice(breast.LABELS, random.choice(4, p=[0.1, 0.4, 0.3, 0.2])).tolist()
        side, name = "LR"[number % 2], f"phantom-{seed}-{number}"
        slices, lesions = breast.volume(random, kinds, side)
        write_volume(folder / "volumes" / f"{name}.dcm", slices, side, compressed=False)
        volume = {"PatientID": name, "StudyUID": name, "View": f"{side.lower()}cc"}
        paths.append({**volume, "descriptive_path": f"volumes/{name}.dcm"})
        worst = "Cancer" if "cancer" in kinds else "Benign" if kinds else "Normal"
        labels.append(
            volume | {each: int(each == worst) for each in ("Normal", "Actionable", "Benign", "Cancer")}
        )
        for label, box, middle in lesions:
            cells = {column.title(): value for column, value in cells_of(box).items()}
            boxes.append({**volume, "Slice": middle, **cells, "Class": label, "VolumeSlices": len(slices)})
    for name, rows in (("boxes", boxes), ("labels", labels), ("paths", paths)):
        write_table(folder / f"{name}.csv", rows)


def _make_empty(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise UsageError(f"{folder}: it holds other files. Give an empty or new folder with -o.")
