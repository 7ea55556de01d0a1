"""Runs a variant through the real pipeline, beside FP32."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, Tensors
from radedge.bundle.manifest import Report
from radedge.cli.terminal import counter
from radedge.core.results import Unanswered
from radedge.engines.base import Engine, Target
from radedge.errors import BlankFrameError, DeclinedError, InputError, UsageError
from radedge.execution.model import Observer
from radedge.pipelines.dbt.settings import REGION
from radedge.pipelines.domain import DISTANCE, NEAR_THE_LIMIT, SETTING, Reference
from radedge.pipelines.loading import load
from radedge_calibration.cases import Case, Data
from radedge_calibration.graphs import EMULATOR
from radedge_calibration.headroom import PeakMeter, in_fp16
from radedge_calibration.measures import (
    Comparison,
    Margins,
    compare_distances,
    mean,
    mode_of,
)
from radedge_calibration.timing import interleave

log = logging.getLogger(__name__)

_COMPARATORS = {
    "radformer": "radedge_calibration.ultrasound:UltrasoundComparator",
    "dbt": "radedge_calibration.tomosynthesis:TomosynthesisComparator",
}


Loader = Callable[[Bundle, str], Any]  # Gives the model of a precision, where the gate runs.


class Backbone(NamedTuple):
    """Where a pipeline's reference gets its features, and how it sets its limit."""

    graph: str
    kept: float
    """The share of a set's own held-out rows that the limit keeps."""
    padding: float | None = None
    """If the tissue covers only part of the graph's input, the value that the input is padded with."""


class Comparator(ABC):
    """All that calibration asks of a pipeline. An outcome is the little that it keeps of a result.

    Every outcome has ``features``: an array of stage means for each thing in it that gets a distance.
    """

    unit: str
    """What is timed."""
    timed_runs: int
    """Of its ``workload``. With none, only ``milliseconds`` gives a speed."""
    most_cases: int
    """How many are worth calibrating on."""
    kept_in_fp32: tuple[str, ...] = ()
    """The stages that no variant lowers."""
    raises_layers = True
    """Whether a draft that calibration's own cases find wanting is tried again with fewer layers lowered."""
    peak_cases: int | None = None
    """How many cases' activations are measured for FP16's headroom, if not all."""
    peaks_of_every_run = False
    """Whether on the CPU they are measured as the variant runs, in place of a further run of ``workload``."""
    options: Mapping[str, Any]
    """For ``load``."""
    quick_options: Mapping[str, Any]
    """For ``load``, when only the features are wanted."""
    backbone: Backbone

    def __init__(self, bundle: Bundle, *, region: bool = False) -> None:
        if region:
            raise UsageError(f"{bundle.path}: --region is for a DBT bundle. Leave it out.")

    @abstractmethod
    def cases(self, data: Data) -> Iterator[Case | Unanswered]: ...

    @abstractmethod
    def run(self, model: Any, case: Case, expected: Any = None) -> Any:
        """The case's outcome, given FP32's unless this is FP32. Raises ``InputError``."""

    @abstractmethod
    def compare(self, cases: Sequence[Case], expected: Sequence[Any], found: Sequence[Any]) -> Comparison:
        """A case that the variant could not answer has None in ``found``."""

    @abstractmethod
    def workload(self, case: Case, expected: Any) -> tuple[Callable[[Any], object], int]:
        """A run of a model on decoded pixels, and how many units it is."""

    def features(self, model: Any, case: Case) -> Sequence[NDArray[np.float32]]:
        """All that the case can give a reference. Raises ``InputError``."""
        features: Sequence[NDArray[np.float32]] = self.run(model, case).features
        return features

    def thinned(self, cases: Sequence[Case]) -> Sequence[Case]:
        """Calibration's own cases, less any parts of them that would add only time."""
        return cases

    def margins(
        self, draft: Bundle, precision: str, cases: Sequence[Case], expected: Sequence[Any], load: Loader
    ) -> Margins:
        """For the second look of a draft that has none yet, from calibration's own cases."""
        return {}

    def second_look_text(self, margins: Margins) -> str:
        """For the report: what these margins do."""
        return ""

    def milliseconds(self, expected: Sequence[Any], found: Sequence[Any]) -> tuple[float, float] | None:
        """For a unit in FP32 and in the variant, with its second looks. None has ``workload`` timed."""
        return None

    def sample_weight(self, stage: str, buffers: Tensors) -> float:
        """How much more than usual this run's input is wanted for calibrating the stage."""
        return 1.0

    def with_answers(self, bundle: Bundle, precision: str, folder: Path) -> Bundle:
        """The bundle with any further known answers that ``options`` need. ``folder`` is for their files."""
        return bundle


def outcomes_of(
    comparator: Comparator, model: Any, cases: Sequence[Case], expected: Sequence[Any], purpose: str
) -> list[Any]:
    """A variant's, with None for a case that it cannot answer."""
    found = []
    with counter(f"of {len(cases)} {purpose}") as advance:
        for case, old in zip(cases, expected, strict=True):
            try:
                found.append(comparator.run(model, case, old))
            except InputError:
                found.append(None)
            advance(1)
    return found


def comparator_of(bundle: Bundle, *, region: bool = False) -> Comparator:
    """With ``region``, its models search only around the breast."""
    if (name := _COMPARATORS.get(bundle.manifest.pipeline)) is None:
        raise UsageError(
            f"{bundle.path}: this radedge cannot calibrate a {bundle.manifest.pipeline!r} bundle."
        )
    comparator: Comparator = resolve_name(name)(bundle, region=region)
    return comparator


def without_reference(bundle: Bundle) -> Bundle:
    """Its models still give the features of every scan, and decline none for being unlike the others."""
    settings = {key: value for key, value in bundle.manifest.settings.items() if key != SETTING}
    return replace(bundle, manifest=replace(bundle.manifest, settings=settings))


class Gate:
    """FP32's outcomes on some cases. A case that FP32 cannot answer is logged and left out.

    Models run without the reference, and distances are measured here. So the gate sees how far a declined
    case moves too.
    """

    def __init__(
        self,
        comparator: Comparator,
        bundle: Bundle,
        target: Target,
        cases: Sequence[Case],
        observer: Observer | None = None,
    ) -> None:
        self._comparator, self._bundle, self._target = comparator, bundle, target
        self._reference, self.failures = Reference.of(bundle), 0
        self.cases: list[Case] = []
        self._expected: list[Any] = []
        with (
            self._load(bundle, "fp32", observer=observer) as model,
            counter(f"of {len(cases)} in fp32") as advance,
        ):
            for case in cases:
                try:
                    self._expected.append(comparator.run(model, case))
                    self.cases.append(case)
                except DeclinedError as error:
                    log.info("left out: %s", error)
                except InputError as error:
                    log.warning("failed: %s", error)
                    self.failures += 1
                advance(1)

    def first(self, count: int) -> Gate:
        """The same, on no more than so many of its cases."""
        part = copy(self)
        part.cases, part._expected = self.cases[:count], self._expected[:count]
        return part

    def at_best(self) -> Comparison:
        """What a perfect variant would get."""
        return self._compare(self._comparator, self._expected)

    def compare(
        self, bundle: Bundle, precision: str, *, region: bool = False, headroom: bool = False
    ) -> Comparison:
        """``headroom`` is measured only for a variant that a GPU runs some of in FP16."""
        comparator = self._comparator_for(bundle, region)
        meter = PeakMeter(bundle, tensors) if headroom and (tensors := in_fp16(bundle, precision)) else None
        overflows = _overflows(bundle, precision)
        together = comparator.peaks_of_every_run and not (self._target.gpu or overflows)
        found: list[Any] = [None] * len(self.cases)
        if not overflows:
            with self._load(bundle, precision, region, observer=meter if together else None) as model:
                purpose = f"in {mode_of(precision, region)}"
                found = outcomes_of(comparator, model, self.cases, self._expected, purpose)
        if meter and not together:
            self._run_workloads(meter)
        variant = bundle.manifest.variants[precision]
        margin = NEAR_THE_LIMIT if variant.second_look else variant.margins.get(DISTANCE)
        comparison = self._compare(comparator, found, margin)
        return comparison._replace(
            values=comparison.values | ({"headroom": meter.headroom} if meter else {}),
            milliseconds=None if overflows else comparator.milliseconds(self._expected, found),
        )

    def margins(self, draft: Bundle, precision: str) -> Margins:
        if _overflows(draft, precision):
            return {}
        return self._comparator.margins(draft, precision, self.cases, self._expected, self._load)

    def milliseconds(self, bundle: Bundle, precision: str, *, region: bool = False) -> dict[str, float]:
        """The median for a unit with no second look, by mode. Empty where the precision is only emulated."""
        timed = self.cases and self._comparator.timed_runs
        if not timed or self.engine_for(precision) is EMULATOR or _overflows(bundle, precision):
            return {}
        run, units = self._comparator.workload(self.cases[0], self._expected[0])
        variant = replace(bundle.manifest.variants[precision], second_look=None, margins={})
        bundle = replace(bundle, manifest=bundle.manifest.with_variant(precision, variant))
        with self._load(bundle, "fp32") as first, self._load(bundle, precision, region) as second:
            contenders = {"fp32": lambda _: run(first), mode_of(precision, region): lambda _: run(second)}
            try:
                laps = interleave(contenders, [None], runs=self._comparator.timed_runs, warm_up=1)
            except InputError:  # It overflowed, which the comparison shows.
                return {}
        return {name: lap.milliseconds()["p50"] / units for name, lap in laps.items()}

    def engine_for(self, precision: str) -> Engine:
        """OpenVINO computes 16-bit graphs in FP32 where the CPU lacks the type, which would pass anything."""
        target = self._target
        if precision == "int8":  # A GPU's host may have no OpenVINO, and the fallback works on the CPU.
            return target.engine if target.engine.int8 else EMULATOR
        lacking = (
            target.engine.name == "openvino" and precision != "fp32" and not target.accelerates(precision)
        )
        return EMULATOR if lacking else target.engine

    def _run_workloads(self, observer: Observer) -> None:
        """In FP32 on the CPU: each case's frame, or a few slices around its best finding."""
        comparator, bundle = self._comparator, without_reference(self._bundle)
        cases = self.cases[: comparator.peak_cases]
        with (
            load(bundle, "cpu", "fp32", observer=observer, **comparator.options) as model,
            counter(f"of {len(cases)} for their largest activations") as advance,
        ):
            for case, expected in zip(cases, self._expected, strict=False):
                with suppress(BlankFrameError, DeclinedError):
                    comparator.workload(case, expected)[0](model)
                advance(1)

    def _compare(
        self, comparator: Comparator, found: Sequence[Any], margin: float | None = None
    ) -> Comparison:
        """A case that FP32 declines has no verdict to keep, so only its distances are compared.

        ``margin`` is how near the reference's limit the variant takes a second look, if it does.
        """
        if not (reference := self._reference):
            return comparator.compare(self.cases, self._expected, found)
        kept: list[int] = []
        before: list[float] = []
        after: list[float] = []
        for place, (old, new) in enumerate(zip(self._expected, found, strict=True)):
            distances = list(map(reference.distance, old.features))
            if new is None or min(distances) <= 1:
                kept.append(place)
            if new is not None:
                before += distances
                after += map(reference.distance, new.features)
        cases = [self.cases[place] for place in kept]
        expected, answers = ([each[place] for place in kept] for each in (self._expected, found))
        verdicts = comparator.compare(cases, expected, answers)
        moves = compare_distances(before, after, margin)
        values = verdicts.values | moves.values | {"declined": len(found) - len(kept)}
        # With its reference, the variant also takes one near the limit.
        if margin is not None and "second_looks" in values:
            values["second_looks"] = mean(
                [
                    new.second_look
                    or any(abs(reference.distance(each) - 1) <= margin for each in new.features)
                    for new in filter(None, answers)
                ]
            )
        return verdicts._replace(values=values, drift=verdicts.drift | moves.drift)

    def _comparator_for(self, bundle: Bundle, region: bool) -> Comparator:
        return comparator_of(bundle, region=True) if region else self._comparator

    def _load(self, bundle: Bundle, precision: str, region: bool = False, **more: Any) -> Any:
        engine, options = self.engine_for(precision), self._comparator_for(bundle, region).options
        return load(
            _as_if_passed(without_reference(bundle), precision, region),
            self._target.device,
            precision,
            engine=engine,
            **options,
            **more,
        )


def _as_if_passed(bundle: Bundle, precision: str, region: bool) -> Bundle:
    """A variant's old verdicts are not this run's, and would only raise warnings."""
    variant, passed = bundle.manifest.variants[precision], Report("", "", "passed", None, {})
    gate = "reference" if precision == "fp32" else "passed"
    cleared = replace(variant, gate=gate, reports=(), modes={REGION: (passed,) * region})
    return replace(bundle, manifest=bundle.manifest.with_variant(precision, cleared))


def _overflows(bundle: Bundle, precision: str) -> bool:
    """On the inputs of its known answers, so that no engine would load it."""
    answers = map(KnownAnswers.load, bundle.graphs(precision).values())
    return not all(np.isfinite(value).all() for each in answers for value in each.outputs.values())
