"""The DBT benchmark: from a file to explained findings."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from radedge.dbt import decoding
from radedge.dbt.model import DbtModel
from radedge.engines.torch.engine import true_precision
from radedge.errors import InputError
from radedge.readers import discover_volumes
from radedge.volumes import Volume
from radedge_bench.machine import machine
from radedge_bench.researcher import Found, Researcher
from radedge_bench.summary import OURS, summary
from radedge_calibration.timing import interleave

log = logging.getLogger(__name__)

BASELINE = "researcher"


def usable_volumes(model: DbtModel, inputs: Sequence[Path], count: int) -> tuple[list[Volume], int]:
    """The first volumes that get an answer, and how many inputs failed on the way. It is our warm-up."""
    volumes: list[Volume] = []
    failures = 0
    for found in discover_volumes(inputs):
        try:
            if isinstance(found, Volume):
                model(found)
                volumes.append(found)
            elif found.status == "failed":
                raise InputError(found.reason)
        except InputError as error:
            failures += 1
            log.warning("failed: %s", error)
        if len(volumes) == count:
            break
    return volumes, failures


def benchmark(model: DbtModel, volumes: Sequence[Volume], *, runs: int) -> dict[str, Any]:
    researcher, on_gpu = Researcher(model.bundle, model.provenance.device), model.place.gpu is not None

    def ours(volume: Volume) -> list[Found]:
        findings = model(volume).findings
        return [Found(f.box, f.slice, f.score, f.logits, f.prototypes[0].id) for f in findings]

    for volume in volumes:
        researcher.warm_up(volume)
    log.info("Timing %d runs on %d volumes", runs, len(volumes))
    contenders: dict[str, Callable[[Volume], list[Found]]] = {BASELINE: researcher, OURS: ours}
    laps = interleave(contenders, volumes, runs=runs, warm_up=0, pause=0.02)
    expected = laps[BASELINE].answers[: len(volumes)]
    if on_gpu:  # The baseline is timed with PyTorch's default of TF32, which is no reference.
        with true_precision():
            expected = [researcher(volume) for volume in volumes]
    return {
        **model.provenance.to_dict(),
        "region": model.region,
        "stride": model.stride,
        "machine": machine(model),
        "volumes": len(volumes),
        "slices": sum(map(len, volumes)),
        **summary(laps, BASELINE),
        "volumes_an_hour": {name: 3600 / float(np.mean(lap.seconds)) for name, lap in laps.items()},
        "seconds_alone": seconds_alone(model, volumes[0]),
        "agreement": agreement(laps[OURS].answers[: len(volumes)], expected),
    }


def seconds_alone(model: DbtModel, volume: Volume) -> dict[str, float]:
    """Each part of the work with the CPU to itself. In a real run they overlap."""
    marks = [time.perf_counter()]
    with Path(str(volume.source)).open("rb") as file:
        while file.read(1 << 24):
            pass
    marks.append(time.perf_counter())
    slices = dict(decoding.on_cpu(volume, range(len(volume))))
    marks.append(time.perf_counter())
    model(replace(volume, decode=lambda index: np.asarray(slices[index]), codestreams=None))
    marks.append(time.perf_counter())
    return dict(zip(("reading", "decoding", "inferring"), np.diff(marks).tolist(), strict=True))


def agreement(found: Sequence[Sequence[Found]], expected: Sequence[Sequence[Found]]) -> dict[str, float]:
    """Two findings are the same if they are on one slice, with every side within a pixel."""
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


def lines(report: dict[str, Any]) -> list[str]:
    agreed = report["agreement"]
    return [
        f"Searched: {'the breast' if report['region'] else 'whole slices'}, stride {report['stride']}",
        "Volumes an hour: "
        + ", ".join(f"{name} {rate:,.1f}" for name, rate in report["volumes_an_hour"].items()),
        "Seconds for the first volume, each part alone: "
        + ", ".join(f"{name} {s:.2f}" for name, s in report["seconds_alone"].items()),
        f"Agreement: {agreed['same_findings']} of the baseline's {agreed['baseline_findings']} findings "
        f"(radedge has {agreed['findings']}); the same class for {agreed['same_class']} "
        f"and top prototype for {agreed['same_top_prototype']}",
        f"Scores within {agreed['largest_score_difference']:.1e}, "
        f"logits within {agreed['largest_logit_difference']:.1e}",
    ]
