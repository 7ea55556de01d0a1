"""The demo's two halves. Each goes the way of any user's file, and sets what was found beside the truth."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from radedge.archive.run import Run
from radedge.bundle.folder import DEMO_DBT, DEMO_ULTRASOUND
from radedge.cli.progress import Progress
from radedge.cli.runs import config_of
from radedge.cli.terminal import say, show
from radedge.core.geometry import overlaps
from radedge.core.results import Line
from radedge.errors import UsageError
from radedge.evaluation.dbtex import MIN_IOU
from radedge.outputs.folder import REPORT, RESULTS, RunFolder
from radedge.outputs.writer import PICTURES
from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume

_SWEEP = 12  # Frames over each scene.
_LOOKS = {"normal": "no lesion", "benign": "smooth", "malignant": "spiculated", "cancer": "spiculated"}


@dataclass(frozen=True)
class Demonstration:
    output: Path
    device: str
    engine: str
    precision: str
    force: bool

    def ultrasound(self) -> bool:
        """Whether every frame got an answer."""
        cine, random = self.output / "phantom-cine.dcm", np.random.default_rng(0)
        frames = [
            pixels for label in ultrasound.LABELS for pixels, _ in ultrasound.sweep(random, label, _SWEEP)
        ]
        lines, ending = self._run(DEMO_ULTRASOUND, cine, lambda: write_cine(cine, frames))
        if not lines:
            return False
        show(f"Ultrasound: {cine}")
        for number, truth in enumerate(ultrasound.LABELS):
            own = lines[number * _SWEEP : (number + 1) * _SWEEP]
            ((label, count),) = Counter(line["label"] for line in own).most_common(1)
            probability = np.mean([line["probabilities"][label] for line in own])
            span = f"frames {own[0]['frame'] + 1} to {own[-1]['frame'] + 1}"
            verdict = f"{label:<10} {probability:.2f}  on {count} of {_SWEEP}"
            show(f"  {span:<16} {verdict}  (planted: {_LOOKS[truth]})")
        for text in ending:
            show(f"  {text}")
        return True

    def tomosynthesis(self) -> bool:
        """Whether the volume got an answer."""
        file = self.output / "phantom-volume.dcm"
        slices, planted = breast.volume(np.random.default_rng(0), breast.LABELS, "L")
        lines, ending = self._run(DEMO_DBT, file, lambda: write_volume(file, slices, "L"))
        if not lines:
            return False
        show(f"Tomosynthesis: {file}")
        boxes, found = np.array([lesion.box for lesion in planted]), set()
        for finding in lines[0]["findings"]:
            shared, truth, label = overlaps(np.array(finding["box"]), boxes), "nothing", finding["label"]
            if shared.max() > MIN_IOU:
                lesion = planted[shared.argmax()]
                truth = f"{_LOOKS[lesion.label]}, on slice {lesion.slice + 1}"
                truth += "; seen again" * (lesion in found)
                found.add(lesion)
            verdict = f"{label:<10} {finding['probabilities'][label]:.2f}  score {finding['score']:.2f}"
            show(f"  slice {finding['slice'] + 1:<10} {verdict}  (planted: {truth})")
        for lesion in set(planted) - found:
            show(f"  slice {lesion.slice + 1:<10} missed  (planted: {_LOOKS[lesion.label]})")
        for text in ending:
            show(f"  {text}")
        return True

    def _run(self, bundle: str, phantom: Path, write: Callable[[], object]) -> tuple[list[Line], list[str]]:
        """The lines, unless one has no answer, and what to say after them."""
        screening = bundle == DEMO_DBT
        path, unit = self.output / ("dbt" if screening else "ultrasound"), "slice" if screening else "frame"
        config = config_of(bundle, None, path, {"device": self.device, "engine": self.engine}, self.precision)
        self._make_room(path, phantom)
        write()
        lines: list[Line] = []
        start = time.perf_counter()
        with Progress("files", f"{unit}s", lines.extend) as progress:
            Run(config, [phantom], workers=0, force=True)(
                RunFolder(path, [table.name for table in config.pipeline.tables]), progress
            )
        for line in lines:
            if line["status"] != "ok":
                say(f"{line['status']}: {line['reason']}")
                return [], []
        seconds, count = progress.seconds, lines[0].get("slices", len(lines))
        return lines, [
            f"{count} {unit}s in {seconds:.1f} s: {1000 * seconds / count:.0f} ms a {unit}, with reading and "
            f"drawing. Loading took {time.perf_counter() - start - seconds:.1f} s.",
            f"Results: {path / RESULTS}",
            f"Worklist: {path / REPORT}",
            *(f"Picture: {picture}" for picture in sorted((path / PICTURES).glob("*.png"))),
            lines[0]["notice"],
        ]

    def _make_room(self, path: Path, phantom: Path) -> None:
        """An earlier demo's results are replaced, and no others."""
        if self.output.exists() and not self.output.is_dir():
            raise UsageError(f"{self.output}: it is a file. Give a folder with -o.")
        if (path / RESULTS).exists() and not self.force:
            try:
                sources = [json.loads(line)["source"] for line in (path / RESULTS).read_bytes().splitlines()]
                ours = all(Path(source).name == phantom.name for source in sources)
            except (ValueError, LookupError, TypeError):
                ours = False
            if not ours:
                raise UsageError(f"{path}: it holds other results. Replace them with --force, or change -o.")
        self.output.mkdir(mode=0o700, parents=True, exist_ok=True)
