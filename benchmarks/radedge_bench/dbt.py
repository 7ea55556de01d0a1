"""The DBT benchmark: from a file to explained findings."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radedge.bundle import Bundle
from radedge.core.geometry import Box
from radedge.core.results import Floats
from radedge.core.volumes import Volume
from radedge.errors import BlankFrameError, InputError
from radedge.pipelines.dbt import slices as decoding
from radedge.readers import discover_volumes
from radedge_bench.contender import (
    EAGER,
    Contender,
    Job,
    Json,
    Program,
    Workload,
)

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    """What two contenders are compared on."""

    box: Box
    slice: int
    score: float
    logits: Floats
    top_prototype: int


class VolumeRef(NamedTuple):
    """A volume, in a form that can be sent to another process."""

    inputs: Sequence[Path]
    position: int
    slices: int
    shown: int
    """The slice nearest the middle that is not blank."""

    def open(self) -> Volume:
        found = next(islice(discover_volumes(self.inputs), self.position, None))
        assert isinstance(found, Volume)
        return found


class DbtProgram(Program):
    def __init__(self, job: Job, contender: Contender) -> None:
        super().__init__(job, contender)
        self.inputs, bundle = [reference.open() for reference in job.inputs], Bundle.open(job.bundle)
        self._baseline: Any = None
        if contender.kind in (EAGER, "ultralytics"):
            from radedge_bench.researcher import Exported, Researcher

            self._baseline = (
                Researcher(bundle, job.device)
                if contender.kind == EAGER
                else Exported(bundle, job.device, contender.precision)
            )
            self.answer = lambda volume: [Answer(*each) for each in self._baseline(volume)]
            return
        model = self.load(bundle)
        self.answer = lambda volume: [
            Answer(f.box, f.slice, f.score, f.logits, f.prototypes[0].id) for f in model(volume).findings
        ]

    def first_result(self) -> None:
        self.answer(_one_slice(self.inputs[0], self.job.inputs[0].shown))

    def warm_up(self) -> None:
        """One slice prepares for a volume's shape. Its windows, and a GPU's decoder, need every slice."""
        for volume, reference in zip(self.inputs, self.job.inputs, strict=True):
            if self._baseline:
                self._baseline.warm_up(volume)
            else:
                whole = self.job.options.get("region") or self.job.on_gpu
                self.answer(volume if whole else _one_slice(volume, reference.shown))

    def reference(self, count: int) -> list[Any]:
        from radedge_bench.researcher import read_in_parallel

        self._baseline.read = read_in_parallel  # The timing is over.
        return super().reference(count)

    def seconds_alone(self) -> dict[str, float]:
        """Each part of the work with the CPU to itself. In a real run they overlap."""
        volume, marks = self.inputs[0], [time.perf_counter()]
        with Path(str(volume.source)).open("rb") as file:
            while file.read(1 << 24):
                pass
        marks.append(time.perf_counter())
        slices = {index: item.values for index, item in decoding.on_cpu(volume, range(len(volume)), True)}
        marks.append(time.perf_counter())
        self.answer(replace(volume, decode=lambda index: np.asarray(slices[index]), codestreams=None))
        marks.append(time.perf_counter())
        return dict(zip(("reading", "decoding", "inferring"), np.diff(marks).tolist(), strict=True))


class Tomosynthesis(Workload):
    program, unit, wanted = DbtProgram, "volume", "tomosynthesis DICOM files"
    runs, further, ultralytics = (3, 3), ("seconds_alone",), True
    title, time_unit = "Tomosynthesis, file to findings", ("s", 1e-3)
    charted = "Same findings\nas FP32", 1

    def inputs(self, model: object, paths: Sequence[Path], count: int) -> tuple[list[VolumeRef], int]:
        """The first volumes that can be read and show something, and how many inputs failed on the way."""
        volumes: list[VolumeRef] = []
        failures = 0
        for position, found in enumerate(discover_volumes(paths)):
            try:
                if isinstance(found, Volume):
                    slices = decoding.on_cpu(found, range(len(found)), True)
                    shown = [index for index, item in slices if not item.blank]
                    if not shown:
                        raise BlankFrameError(f"{found.source}: it is blank. Check the export.")
                    volumes.append(VolumeRef(paths, position, len(found), shown[len(shown) // 2]))
                elif found.status == "failed":
                    raise InputError(found.reason)
            except InputError as error:
                failures += 1
                log.warning("failed: %s", error)
            if len(volumes) == count:
                break
        return volumes, failures

    def options(self, model: Any) -> Json:
        return {"region": model.region, "stride": model.stride}

    def facts(self, job: Job) -> Json:
        return {**job.options, "slices": sum(volume.slices for volume in job.inputs)}

    def rates(self, seconds: Sequence[float]) -> Json:
        return {"volumes_an_hour": 3600 / float(np.mean(seconds))}

    def agreement(
        self, found: Sequence[Sequence[Answer]], expected: Sequence[Sequence[Answer]]
    ) -> dict[str, float]:
        """Two findings are the same if they are on one slice, with every side within a pixel."""
        found, expected = found[: len(expected)], expected[: len(found)]
        pairs = [
            (a, b)
            for ours, theirs in zip(found, expected, strict=True)
            for b in theirs
            for a in [a for a in ours if a.slice == b.slice and np.abs(np.subtract(a.box, b.box)).max() <= 1][
                :1
            ]
        ]
        # A box that rounds the other way gives another crop.
        same_crop = [(a, b) for a, b in pairs if a.box == b.box]
        return {
            "findings": sum(map(len, found)),
            "baseline_findings": sum(map(len, expected)),
            "same_findings": len(pairs),
            "same_class": sum(bool(a.logits.argmax() == b.logits.argmax()) for a, b in pairs),
            "same_top_prototype": sum(a.top_prototype == b.top_prototype for a, b in pairs),
            "largest_score_difference": max((abs(a.score - b.score) for a, b in pairs), default=0.0),
            "largest_logit_difference": max(
                (float(np.abs(a.logits - b.logits).max()) for a, b in same_crop), default=0.0
            ),
        }

    def agreement_cells(self, agreed: Json) -> dict[str, str]:
        return {
            "same findings": f"{agreed['same_findings']}/{agreed['baseline_findings']}",
            "others": str(agreed["findings"] - agreed["same_findings"]),
            "same class": str(agreed["same_class"]),
        }

    def notes(self, report: Json, ours: Json) -> Iterator[str]:
        yield f"Searched: {'the breast' if report['region'] else 'whole slices'}, stride {report['stride']}"
        if alone := ours.get("seconds_alone"):
            parts = ", ".join(f"{part} {seconds:.2f}" for part, seconds in alone.items())
            yield f"Seconds for the first volume, each part alone: {parts}"


def _one_slice(volume: Volume, index: int) -> Volume:
    return replace(volume, depths=(0,), decode=lambda _: volume.decode(index), codestreams=None)
