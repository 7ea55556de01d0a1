"""The DBT benchmark: from a file to explained findings."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radedge.bundle import Bundle
from radedge.core.findings import Screening
from radedge.core.volumes import Volume
from radedge.errors import BlankFrameError, InputError
from radedge.pipelines.dbt import slices as decoding
from radedge.readers import discover_volumes
from radedge_bench.contender import EAGER, OURS, Contender, Job, Json, Program, Run, Workload

log = logging.getLogger(__name__)

_CALIBRATION_SLICES = 12


class VolumeRef(NamedTuple):
    """A volume, in a form that can be sent to another process."""

    inputs: Sequence[Path]
    position: int
    slices: int
    shown: Sequence[int]
    """The slices that are not blank."""

    @property
    def middle(self) -> int:
        return self.shown[len(self.shown) // 2]

    def open(self) -> Volume:
        found = next(islice(discover_volumes(self.inputs), self.position, None))
        assert isinstance(found, Volume)
        return found


class DbtProgram(Program):
    def __init__(self, job: Job, contender: Contender) -> None:
        super().__init__(job, contender)
        self.inputs, bundle = [reference.open() for reference in job.inputs], Bundle.open(job.bundle)
        self._baseline: Any = None
        self._screens = contender.kind == OURS and contender.precision != "fp32"
        if contender.kind in (EAGER, "ultralytics"):
            from radedge_bench.researcher import Exported, Researcher

            self.answer = self._baseline = (
                Researcher(bundle, job.device)
                if contender.kind == EAGER
                else Exported(bundle, job.device, contender.precision, self.calibration_inputs())
            )
        else:
            self.answer = self.load(bundle)

    def calibration_inputs(self) -> list[Volume]:
        """Single slices, spread through every volume."""
        count = -(-_CALIBRATION_SLICES // len(self.inputs))
        return [
            volume.part([index])
            for volume, reference in zip(self.inputs, self.job.inputs, strict=True)
            for index in dict.fromkeys(
                reference.shown[(len(reference.shown) * n) // (count + 1)] for n in range(1, count + 1)
            )
        ]

    def first_result(self) -> None:
        self.attempt(self.inputs[0].part([self.job.inputs[0].middle]))

    def warm_up(self) -> None:
        """One slice prepares for a volume's shape. radedge's windows, and a GPU's decoder, need all."""
        for volume, reference in zip(self.inputs, self.job.inputs, strict=True):
            if self._baseline:
                self._baseline.warm_up(volume)
            else:
                whole = self.job.options.get("region") or self.job.on_gpu or self._screens
                self.attempt(volume if whole else volume.part([reference.middle]))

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
    agreement_columns: Mapping[str, str] = {
        "findings_kept": "the share of FP32's findings that it has too",
        "findings_changed": "how many of FP32's it lost, or moved by over a pixel or 0.005 in score",
        "findings_added": "its other findings, as a share of FP32's",
        "same_class": "the share of the kept findings with the same class",
        "same_prototype": "the share of them with the same top prototypes",
    }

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
                    volumes.append(VolumeRef(paths, position, len(found), shown))
                elif found.status == "failed":
                    raise InputError(found.reason)
            except InputError as error:
                failures += 1
                log.warning("failed: %s", error)
            if len(volumes) == count:
                break
        return volumes, failures

    def options(self, model: Any) -> Json:
        """A second look brings its own region, which is none of the other contenders' business."""
        return {"region": None if model.margins else model.region, "stride": model.stride}

    def facts(self, job: Job) -> Json:
        return {**job.options, "slices": sum(volume.slices for volume in job.inputs)}

    def figures(self, runs: Sequence[Run]) -> Json:
        figures = {"volumes_an_hour": 3600 / float(np.mean([run.seconds for run in runs]))}
        if looks := [run.answer for run in runs if run.answer and run.answer.second_look]:
            figures["second_looks"] = sum(r.second_look.fp32 for r in looks) / sum(r.searched for r in looks)
        return figures

    def agreement(
        self, bundle: Bundle, found: Sequence[Screening], expected: Sequence[Screening]
    ) -> Mapping[str, float | None]:
        from radedge_calibration.cases import Case
        from radedge_calibration.tomosynthesis import Found, Outcome, TomosynthesisComparator

        cases = [Case(range(result.slices), "") for result in expected]
        old, new = (
            [Outcome(list(map(Found.of, result.findings)), []) for result in side]
            for side in (expected, found)
        )
        return TomosynthesisComparator(bundle).compare(cases, old, new).values

    def notes(self, report: Json, ours: Json) -> Iterator[str]:
        where = {True: "the breast", False: "whole slices", None: "as each precision's gate allows"}
        yield f"Searched: {where[report['region']]}, stride {report['stride']}"
        if alone := ours.get("seconds_alone"):
            parts = ", ".join(f"{part} {seconds:.2f}" for part, seconds in alone.items())
            yield f"Seconds for the first volume, each part alone: {parts}"
