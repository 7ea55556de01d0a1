"""The demo's two halves. Each goes the way of any user's file, and sets what was found beside the truth."""

from __future__ import annotations

import json
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from radedge.bundle.installed import DEMO_DBT, DEMO_ULTRASOUND
from radedge.classify import classify_files
from radedge.cli.runs import recorded
from radedge.cli.terminal import say, show
from radedge.errors import UsageError
from radedge.evaluation.matching import MIN_IOU
from radedge.geometry import overlaps
from radedge.loading import load
from radedge.outputs.folder import PICTURES, RESULTS, RunFolder
from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume
from radedge.screen import screen_files

_SWEEP = 12  # Frames over each scene.
_LOOKS = {"normal": "no lesion", "benign": "smooth", "malignant": "spiculated", "cancer": "spiculated"}


@dataclass(frozen=True)
class Demonstration:
    output: Path
    options: dict[str, Any]
    """For ``load``."""
    force: bool

    def ultrasound(self) -> bool:
        """Whether every frame got an answer."""
        cine, random = self.output / "phantom-cine.dcm", np.random.default_rng(0)
        folder = self._folder("ultrasound", cine)
        start = time.perf_counter()
        with load(DEMO_ULTRASOUND, **self.options) as model:
            loading = time.perf_counter() - start
            scenes = [ultrasound.sweep(random, label, _SWEEP) for label in ultrasound.LABELS]
            write_cine(cine, [pixels for scene in scenes for pixels, _ in scene])
            with recorded("classify", folder, model.provenance, asdict(model.settings)):
                start = time.perf_counter()
                (outcome,) = classify_files(model, [cine], folder, pictures=True, arrays=False)
                seconds = time.perf_counter() - start
        if outcome.first_fault:
            say(f"{outcome.first_fault.status}: {outcome.first_fault.reason}")
            return False
        show(f"Ultrasound: {cine}")
        lines = _lines(folder.path)
        for number, truth in enumerate(ultrasound.LABELS):
            own = lines[number * _SWEEP : (number + 1) * _SWEEP]
            ((label, count),) = Counter(line["label"] for line in own).most_common(1)
            probability = np.mean([line["probabilities"][label] for line in own])
            frames = f"frames {own[0]['frame']} to {own[-1]['frame']}"
            verdict = f"{label:<10} {probability:.2f}  on {count} of {_SWEEP}"
            show(f"  {frames:<16} {verdict}  (planted: {_LOOKS[truth]})")
        _conclude(folder, model.provenance.notice, loading, seconds, outcome.frames, "frame")
        return True

    def tomosynthesis(self) -> bool:
        """Whether the volume got an answer."""
        file = self.output / "phantom-volume.dcm"
        folder = self._folder("dbt", file, screening=True)
        start = time.perf_counter()
        with load(DEMO_DBT, **self.options) as model:
            loading = time.perf_counter() - start
            slices, planted = breast.volume(np.random.default_rng(0), breast.LABELS, "L")
            write_volume(file, slices, "L")
            with recorded("screen", folder, model.provenance, asdict(model.settings)):
                start = time.perf_counter()
                (result,) = screen_files(
                    model, [file], folder, table=None, pictures=True, progress=lambda _: None
                )
                seconds = time.perf_counter() - start
        if result.status != "ok":
            say(f"{result.status}: {result.reason}")
            return False
        show(f"Tomosynthesis: {file}")
        boxes, found = np.array([lesion.box for lesion in planted]), set()
        for finding in result.findings:
            shared, truth = overlaps(np.array(finding.box), boxes), "nothing"
            if shared.max() > MIN_IOU:
                lesion = planted[shared.argmax()]
                truth = f"{_LOOKS[lesion.label]}, on slice {lesion.slice}{'; seen again' * (lesion in found)}"
                found.add(lesion)
            verdict = f"{finding.label:<10} {finding.probabilities.max():.2f}  score {finding.score:.2f}"
            show(f"  slice {finding.slice:<10} {verdict}  (planted: {truth})")
        for lesion in set(planted) - found:
            show(f"  slice {lesion.slice:<10} missed  (planted: {_LOOKS[lesion.label]})")
        _conclude(folder, model.provenance.notice, loading, seconds, result.slices, "slice")
        return True

    def _folder(self, name: str, phantom: Path, *, screening: bool = False) -> RunFolder:
        """An earlier demo's results are replaced, and no others."""
        if self.output.exists() and not self.output.is_dir():
            raise UsageError(f"{self.output}: it is a file. Give a folder with -o.")
        try:
            ours = all(Path(line["source"]).name == phantom.name for line in _lines(self.output / name))
        except (OSError, ValueError, LookupError, TypeError):
            ours = False
        self.output.mkdir(mode=0o700, parents=True, exist_ok=True)
        return RunFolder(self.output / name, replace=ours or self.force, screening=screening)


def _lines(folder: Path) -> list[Any]:
    return [json.loads(line) for line in (folder / RESULTS).read_bytes().splitlines()]


def _conclude(folder: RunFolder, notice: str, loading: float, seconds: float, count: int, unit: str) -> None:
    show(
        f"  {count} {unit}s in {seconds:.1f} s: {1000 * seconds / count:.0f} ms a {unit}, with reading and "
        f"drawing. Loading took {loading:.1f} s."
    )
    show(f"  Results: {folder.path / RESULTS}")
    for picture in sorted((folder.path / PICTURES).glob("*.png")):
        show(f"  Picture: {picture}")
    show(f"  {notice}")
