"""Runs a variant through the real pipeline, beside FP32."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, Tensors
from radedge.bundle.manifest import Report
from radedge.cli.terminal import counter
from radedge.engines import Custom
from radedge.engines.selection import WITHOUT_INT8, Place, accelerates
from radedge.errors import BlankFrameError, InputError
from radedge.pipelines.loading import load
from radedge_calibration.cases import Case
from radedge_calibration.emulator import EMULATOR
from radedge_calibration.headroom import PeakMeter, Peaks, headroom_of, in_fp16
from radedge_calibration.measures import Comparison, Values
from radedge_calibration.report import mode_of
from radedge_calibration.subject import Subject, subject_of
from radedge_calibration.timing import interleave

log = logging.getLogger(__name__)

_RUNS = {"frame": 30, "slice": 5}


class Gate:
    """FP32's outcomes on some cases. A case that FP32 cannot answer is told, counted and left out."""

    def __init__(
        self,
        subject: Subject,
        bundle: Bundle,
        place: Place,
        cases: Sequence[Case],
        observe: Callable[[Tensors], None] = lambda buffers: None,
    ) -> None:
        self._subject, self._bundle, self._place = subject, bundle, place
        self.cases: list[Case] = []
        self._expected: list[Any] = []
        with self._load(bundle, "fp32") as model, counter(f"of {len(cases)} in fp32") as advance:
            model.observe = observe
            for case in cases:
                try:
                    self._expected.append(subject.run(model, case))
                    self.cases.append(case)
                except InputError as error:
                    log.warning("failed: %s", error)
                advance(1)
        self.failures = len(cases) - len(self.cases)

    def at_best(self) -> Comparison:
        """What a perfect variant would get."""
        return self._subject.compare(self.cases, self._expected, self._expected)

    def compare(self, bundle: Bundle, precision: str, *, region: bool = False) -> Comparison:
        subject = self._subject_for(bundle, region)
        if _overflows(bundle, precision):
            return subject.compare(self.cases, self._expected, [None] * len(self.cases))
        found = []
        with (
            self._load(bundle, precision, region) as model,
            counter(f"of {len(self.cases)} in {mode_of(precision, region)}") as advance,
        ):
            for case, expected in zip(self.cases, self._expected, strict=True):
                try:
                    found.append(subject.run(model, case, expected))
                except InputError:
                    found.append(None)
                advance(1)
        return subject.compare(self.cases, self._expected, found)

    @cached_property
    def peaks(self) -> Mapping[str, Peaks]:
        """By stage, in FP32 on the CPU: of each case's frame, or of a few slices around its best finding."""
        meter, subject = PeakMeter(), self._subject
        with (
            load(self._bundle, "cpu", "fp32", engine=meter.engine, **subject.options) as model,
            counter(f"of {len(self.cases)} for their largest activations") as advance,
        ):
            for case, expected in zip(self.cases, self._expected, strict=True):
                with suppress(BlankFrameError):
                    subject.specimen(case, expected)[0](model)
                advance(1)
        return meter.peaks

    def headroom(self, bundle: Bundle, precision: str) -> Values:
        """Nothing, for a variant that no GPU runs in FP16."""
        tensors = in_fp16(bundle, precision)
        return {"headroom": headroom_of(tensors, self.peaks)} if tensors else {}

    def milliseconds(self, bundle: Bundle, precision: str, *, region: bool = False) -> dict[str, float]:
        """The median for a unit with no second look, by mode. Empty where the precision is only emulated."""
        if not self.cases or self.engine_for(precision) is EMULATOR or _overflows(bundle, precision):
            return {}
        run, units = self._subject.specimen(self.cases[0], self._expected[0])
        variant = replace(bundle.manifest.variants[precision], second_look=None)
        bundle = replace(bundle, manifest=bundle.manifest.with_variant(precision, variant))
        with self._load(bundle, "fp32") as first, self._load(bundle, precision, region) as second:
            contenders = {"fp32": lambda _: run(first), mode_of(precision, region): lambda _: run(second)}
            try:
                laps = interleave(contenders, [None], runs=_RUNS[self._subject.unit], warm_up=1)
            except InputError:  # It overflowed, which the comparison shows.
                return {}
        return {name: lap.milliseconds()["p50"] / units for name, lap in laps.items()}

    def engine_for(self, precision: str) -> str | Custom:
        """OpenVINO computes 16-bit graphs in FP32 where the CPU lacks the type, which would pass anything."""
        place = self._place
        if precision == "int8":  # A GPU's host may have no OpenVINO, and the fallback works on the CPU.
            return EMULATOR if place.engine in WITHOUT_INT8 else place.engine
        lacking = place.engine == "openvino" and precision != "fp32" and not accelerates(place, precision)
        return EMULATOR if lacking else place.engine

    def _subject_for(self, bundle: Bundle, region: bool) -> Subject:
        return subject_of(bundle, region=True) if region else self._subject

    def _load(self, bundle: Bundle, precision: str, region: bool = False) -> Any:
        engine, options = self.engine_for(precision), self._subject_for(bundle, region).options
        return load(_presumed(bundle, precision), self._place.device, precision, engine=engine, **options)


def _presumed(bundle: Bundle, precision: str) -> Bundle:
    """A variant's old verdicts are not this run's, and would only raise warnings."""
    variant, passed = bundle.manifest.variants[precision], Report("", "", "passed", None, {})
    gate = "reference" if precision == "fp32" else "passed"
    presumed = replace(variant, gate=gate, reports=(), region=(passed,))
    return replace(bundle, manifest=bundle.manifest.with_variant(precision, presumed))


def _overflows(bundle: Bundle, precision: str) -> bool:
    """On the inputs of its known answers, so that no engine would load it."""
    answers = map(KnownAnswers.load, bundle.graphs(precision).values())
    return not all(np.isfinite(value).all() for each in answers for value in each.outputs.values())
