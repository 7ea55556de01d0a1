"""The DBT benchmark: from a file to explained findings."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radedge.bundle import Bundle
from radedge.core.contrast import is_blank, span_of
from radedge.core.geometry import Box
from radedge.core.results import Floats
from radedge.core.volumes import Volume
from radedge.errors import BlankFrameError, InputError
from radedge.pipelines.dbt import slices as decoding
from radedge.pipelines.loading import load
from radedge.readers import discover_volumes
from radedge_bench.lineup import EAGER, Entry
from radedge_bench.seat import Job, Seat

log = logging.getLogger(__name__)


class Found(NamedTuple):
    """What two contenders are compared on."""

    box: Box
    slice: int
    score: float
    logits: Floats
    top_prototype: int


class Chosen(NamedTuple):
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


def usable_volumes(inputs: Sequence[Path], count: int) -> tuple[list[Chosen], int]:
    """The first volumes that can be read and show something, and how many inputs failed on the way."""
    volumes: list[Chosen] = []
    failures = 0
    for position, found in enumerate(discover_volumes(inputs)):
        try:
            if isinstance(found, Volume):
                slices = decoding.on_cpu(found, range(len(found)))
                shown = [index for index, values in slices if not is_blank(span_of(np.asarray(values)))]
                if not shown:
                    raise BlankFrameError(f"{found.source}: it is blank. Check the export.")
                volumes.append(Chosen(inputs, position, len(found), shown[len(shown) // 2]))
            elif found.status == "failed":
                raise InputError(found.reason)
        except InputError as error:
            failures += 1
            log.warning("failed: %s", error)
        if len(volumes) == count:
            break
    return volumes, failures


class DbtSeat(Seat):
    def __init__(self, job: Job, entry: Entry) -> None:
        super().__init__(job, entry)
        self.inputs, bundle = [chosen.open() for chosen in job.inputs], Bundle.open(job.bundle)
        self._program: Any = None
        if entry.kind in (EAGER, "ultralytics"):
            from radedge_bench.exported import Exported
            from radedge_bench.researcher import Researcher

            self.answer = self._program = (
                Researcher(bundle, job.device)
                if entry.kind == EAGER
                else Exported(bundle, job.device, entry.precision)
            )
            return
        model = load(bundle, **self.placement(bundle), region=job.region, stride=job.stride)
        self.resources.enter_context(model)
        self.answer = lambda volume: [
            Found(f.box, f.slice, f.score, f.logits, f.prototypes[0].id) for f in model(volume).findings
        ]

    def first_result(self) -> None:
        self.answer(_one_slice(self.inputs[0], self.job.inputs[0].shown))

    def warm_up(self) -> None:
        """A slice of each volume brings out its shape. Its windows, and a GPU's decoder, take all of it."""
        for volume, chosen in zip(self.inputs, self.job.inputs, strict=True):
            if self._program:
                self._program.warm_up(volume)
            else:
                whole = self.job.region or self.job.on_gpu
                self.answer(volume if whole else _one_slice(volume, chosen.shown))

    def reference(self, count: int) -> list[Any]:
        from radedge_bench.researcher import read_in_parallel

        self._program.read = read_in_parallel  # The timing is over.
        return super().reference(count)

    def seconds_alone(self) -> dict[str, float]:
        """Each part of the work with the CPU to itself. In a real run they overlap."""
        volume, marks = self.inputs[0], [time.perf_counter()]
        with Path(str(volume.source)).open("rb") as file:
            while file.read(1 << 24):
                pass
        marks.append(time.perf_counter())
        slices = dict(decoding.on_cpu(volume, range(len(volume))))
        marks.append(time.perf_counter())
        self.answer(replace(volume, decode=lambda index: np.asarray(slices[index]), codestreams=None))
        marks.append(time.perf_counter())
        return dict(zip(("reading", "decoding", "inferring"), np.diff(marks).tolist(), strict=True))


def _one_slice(volume: Volume, index: int) -> Volume:
    return replace(volume, depths=(0,), decode=lambda _: volume.decode(index), codestreams=None)


def agreement(found: Sequence[Sequence[Found]], expected: Sequence[Sequence[Found]]) -> dict[str, float]:
    """Two findings are the same if they are on one slice, with every side within a pixel."""
    found, expected = found[: len(expected)], expected[: len(found)]
    pairs = [
        (a, b)
        for ours, theirs in zip(found, expected, strict=True)
        for b in theirs
        for a in [a for a in ours if a.slice == b.slice and np.abs(np.subtract(a.box, b.box)).max() <= 1][:1]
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
