"""From a bundle and images to a variant with its verdict."""

from __future__ import annotations

import logging
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from radedge._version import __version__
from radedge.bundle import Bundle
from radedge.bundle.folder import damaged
from radedge.bundle.manifest import FILE_NAME, LOWER, Report
from radedge.bundle.rewrite import check_rewritable
from radedge.engines.base import Target
from radedge.engines.selection import check_engine, choose
from radedge.errors import UsageError
from radedge.pipelines.base import graphs_of
from radedge.pipelines.dbt.settings import REGION
from radedge.pipelines.domain import SETTING
from radedge_calibration.activations import METHODS
from radedge_calibration.cases import Case, Data, read_cases, split, unseen
from radedge_calibration.drafts import Drafts, store
from radedge_calibration.gate import Gate, comparator_of
from radedge_calibration.graphs import EMULATOR
from radedge_calibration.measures import (
    COUNTS,
    RULES,
    Margins,
    Values,
    check_limits,
    failures_of,
    judge,
    mode_of,
    with_slack,
)
from radedge_calibration.reference import TooFewError, with_reference
from radedge_calibration.report import Sheet, plot
from radedge_calibration.stages import Fallback, Plan, Sampler, Stage

log = logging.getLogger(__name__)

_BLAME_CASES = 24  # Enough to tell which stage drifts.
_SAVED = 2 / 3  # Of a layer's time, by a lower precision.
_MOST_LOOKS = 0.25  # Beyond this share of second looks, raising a few layers may cost less than they do.


@dataclass(frozen=True)
class Calibration:
    sheets: Sequence[Sheet]
    """For whole slices, for the breast region, or both in that order."""
    failures: int
    """Inputs that could not be used."""
    folder: Path | None = None
    """The bundle that has the variant, unless nothing was stored."""
    plot: Path | None = None

    @property
    def passed(self) -> bool:
        return self.folder is not None and all(each.report.gate == "passed" for each in self.sheets)


class _Attempt(NamedTuple):
    plan: Plan
    margins: Margins
    failed: Sequence[str] = ()
    """The measures that calibration's own cases found wanting."""
    cost: float = 0.0
    """Roughly, a case's mean time with its second looks, where FP32's is 1."""


class Calibrator:
    """The bundle is not touched until a verdict is in."""

    def __init__(
        self,
        bundle: Bundle,
        precision: str,
        *,
        device: str = "auto",
        engine: str = "auto",
        limits: Mapping[str, float] | None = None,
        copy: Path | None = None,
        region: bool = False,
    ) -> None:
        if precision not in (choices := (*LOWER, "fp32") if region else LOWER):
            raise UsageError(f"There is no lower precision {precision!r}. Choose from {', '.join(choices)}.")
        self._bundle, self._precision, self._limits, self._copy = bundle, precision, limits or {}, copy
        self._original = bundle
        self._comparator, self._failures = comparator_of(bundle), 0
        self._region, self._asked = region, comparator_of(bundle, region=region)
        check_limits(self._limits, self._asked.compare([], [], []).values)
        check_rewritable(bundle, copy)
        self._target = choose(device, engine)
        if (device, engine, precision) == ("auto", "auto", "int8") and not self._target.engine.int8:
            self._target = choose("cpu", "auto")
        check_engine(self._target, precision)

    def calibrate(self, data: Data, *, method: str = "auto", fallback: bool = True) -> Calibration:
        """Makes the variant from some of the inputs. The others then judge it, once."""
        if method != "auto" and self._precision != "int8":
            raise UsageError("--method is for int8. Leave it out.")
        if method not in ("auto", *METHODS):
            raise UsageError(f"There is no method {method!r}. Choose from auto, {', '.join(METHODS)}.")
        if not fallback and not self._copy and self._has_passed():
            log.warning(
                "--no-fallback will replace the %s variant that passed. To keep it, stop and add -o.",
                self._precision,
            )
        cases = self._read(data)
        with tempfile.TemporaryDirectory(prefix="radedge-") as scratch:
            self._bundle = self._with_reference(cases, Path(scratch))
            return self._calibrate(cases, data, method, fallback)

    def gate_again(self, data: Data, *, force: bool = False) -> Calibration:
        """Judges the bundle's own variant on this device, with the region if asked, and adds the report."""
        bundle, precision = self._bundle, self._precision
        if precision not in bundle.manifest.variants:
            raise UsageError(f"{bundle.path}: it has no {precision} variant yet. Leave out --gate-only.")
        variant = bundle.manifest.variants[precision]
        if variant.calibration.get("split") and not data.labels:
            log.warning(
                "The first gate left out a train split. Give --labels, if these inputs have any of it."
            )
        held_out = unseen(self._read(data), str(variant.calibration.get("inputs", "")).split())
        log.info("The gate gets %d inputs that the variant was not calibrated on", len(held_out))
        gate = self._gate(held_out, self._target)
        if refusal := self._too_few(gate):
            return refusal
        with tempfile.TemporaryDirectory(prefix="radedge-") as scratch:
            trial = self._asked.with_answers(bundle, precision, Path(scratch))
            sheet = self._sheet(gate, trial, region=self._region)
            earlier = [
                (r.engine, r.device, r.gate)
                for r in (variant.modes.get(REGION, ()) if self._region else variant.reports)
            ]
            here = sheet.report.engine, sheet.report.device, "failed"
            if not (force or sheet.report.gate == "failed") and here in earlier:
                # A pass on other inputs does not undo a lost cancer.
                log.warning(
                    "The variant failed here before, and that verdict stands. Replace it with --force."
                )
                return Calibration([sheet], self._failures)
            return self._store(trial, sheet)

    def _with_reference(self, cases: Sequence[Case], folder: Path) -> Bundle:
        """The bundle, with a reference from these cases if it has none and they suffice."""
        bundle, target = self._original, self._target
        if SETTING in bundle.manifest.settings:
            return bundle
        try:
            added = with_reference(
                bundle, cases, folder, target.device, target.engine, in_place=not self._copy
            )
        except TooFewError as error:
            log.info("The bundle gets no reference. %s", error)
            return bundle
        log.info(
            "The bundle also gets a reference, and will decline what is unlike these %d inputs.", added.inputs
        )
        return added.bundle

    def _calibrate(self, cases: Sequence[Case], data: Data, method: str, fallback: bool) -> Calibration:
        bundle, precision, comparator = self._bundle, self._precision, self._comparator
        chosen, held_out = split(
            cases, comparator.most_cases, self._limits.get("cases", RULES["cases"].limit)
        )
        log.info("Calibration gets %d of the inputs, and the gate %d others", len(chosen), len(held_out))
        gate = self._gate(held_out, self._target)
        if fallback and (refusal := self._too_few(gate, ", or keep an unproven variant with --no-fallback")):
            return refusal
        observed, stages, runs = self._observe(comparator.thinned(chosen), method, data)

        with tempfile.TemporaryDirectory(prefix="radedge-") as scratch:
            drafts = Drafts(bundle, precision, stages, Path(scratch))
            raiser = Fallback(
                stages,
                runs,
                lambda plan: observed.first(_BLAME_CASES).compare(drafts.bundle(plan), precision).drift,
            )
            own = self._gate(observed.cases, self._target) if self._target.gpu else observed
            attempts = self._attempts(own, drafts, stages, raiser if fallback else None)
            # The fastest of those that were good enough, or else of all.
            plan, margins, *_ = min(attempts, key=lambda attempt: (bool(attempt.failed), attempt.cost))
            calibration = {
                "radedge": __version__,
                "inputs": " ".join(case.digest for case in observed.cases),
                "split": any(case.trained_on for case in cases),
                "share": raiser.share(plan),
                "stages": {name: stage.describe(plan[name]) for name, stage in stages.items()},
                "attempts": [{"share": raiser.share(each.plan), "failed": each.failed} for each in attempts],
            }
            draft = drafts.bundle(plan, calibration, margins)
            draft = comparator.with_answers(draft, precision, Path(scratch, "with-answers"))
            log.info("Judging the variant on the gate's %d inputs", len(gate.cases))
            sheet = self._sheet(gate, draft)
            if fallback and sheet.report.gate == "failed" and self._has_passed():
                log.warning("The bundle keeps the %s variant that passed before.", precision)
                return Calibration([sheet], self._failures)
            if not self._region:
                return self._store(draft, sheet)
            draft = self._asked.with_answers(draft, precision, Path(scratch, "with-windows"))
            return self._store(draft, sheet, self._sheet(gate, draft, region=True))

    def _observe(
        self, cases: Sequence[Case], method: str, data: Data
    ) -> tuple[Gate, dict[str, Stage], Mapping[str, int]]:
        """FP32's outcomes, each stage calibrated on what it was given meanwhile, and how often each ran."""
        sampler = Sampler(self._bundle.manifest.graphs, self._comparator.sample_weight)
        observed = self._gate(cases, choose("cpu", "auto"), observer=sampler)
        if not observed.cases:
            raise UsageError(f"{data.inputs[0]}: no input is left to calibrate on. Mend the faults listed.")
        # INT8's other layers run in FP16 only where the bundle has an FP16 variant.
        narrow = self._precision == "fp16" or (
            self._precision == "int8" and "fp16" in self._bundle.manifest.variants
        )
        stages = {}
        for name, graph in graphs_of(self._bundle, "fp32").items():
            lower = name not in self._comparator.kept_in_fp32
            if lower and not sampler.runs[name]:
                log.warning("No input reached %s, so it stays in FP32. Give inputs with findings.", name)
            stages[name] = Stage(
                graph,
                self._precision,
                sampler.of(name),
                narrow,
                lower=lower,
                bf16=not self._target.gpu and self._target.accelerates("bf16"),
            )
            stages[name].calibrate(method)
        # A stage that is kept in FP32 is part of the second look, whose share is reported apart.
        kept = self._comparator.kept_in_fp32
        return observed, stages, {name: 0 if name in kept else sampler.runs[name] for name in stages}

    def _attempts(
        self, own: Gate, drafts: Drafts, stages: Mapping[str, Stage], raiser: Fallback | None
    ) -> list[_Attempt]:
        """Raises layers until calibration's ``own`` cases keep within the gate's limits, with some slack."""
        precision, attempts = self._precision, list[_Attempt]()
        careful = raiser is not None and precision == "fp16"
        plan: Plan | None = {
            name: [layer for layer in stage.layers if not (careful and layer in stage.near_overflow)]
            for name, stage in stages.items()
        }
        while plan is not None:
            lowered = sum(map(len, plan.values()))
            log.info("Choosing the second look's margins, with %d layers in %s", lowered, precision)
            margins = own.margins(drafts.bundle(plan), precision)
            if raiser is None or not self._comparator.raises_layers:
                return [_Attempt(plan, margins)]
            values = own.compare(drafts.bundle(plan, margins=margins), precision).values
            measured: Values = {
                name: each for name, each in values.items() if name not in COUNTS and each is not None
            }
            failed = failures_of(list(map(with_slack, judge(measured, self._limits))))
            looks = values.get("second_looks") or 0
            cost = 1 - _SAVED * raiser.share(plan) + looks
            attempts.append(_Attempt(plan, margins, failed, cost))
            verdict = f"wanting in {', '.join(failed)}" if failed else f"good, with {looks:.0%} second looks"
            log.info("Attempt %d, on calibration's own inputs: %s", len(attempts), verdict)
            wanting = [*failed, "second_looks"] if looks > _MOST_LOOKS else failed
            symptoms = {RULES[name].drift for name in wanting} - {""}
            plan = raiser.after(plan, symptoms) if symptoms else None
            # Even with no second look, the next would be slower than one that is good enough.
            best = min((each.cost for each in attempts if not each.failed), default=math.inf)
            if plan and best <= 1 - _SAVED * raiser.share(plan):
                break
        return attempts

    def _read(self, data: Data) -> list[Case]:
        cases, failures = read_cases(self._comparator.cases(data), data)
        self._failures += failures
        if all(case.trained_on for case in cases):
            log.warning("Every input is in the train split, where a model is surest. Prefer others.")
        return cases

    def _gate(self, cases: Sequence[Case], target: Target, **options: Any) -> Gate:
        gate = Gate(self._comparator, self._bundle, target, cases, **options)
        self._failures += gate.failures
        return gate

    def _too_few(self, gate: Gate, remedy: str = "") -> Calibration | None:
        values = gate.at_best().values
        counts = [each for each in judge(values, self._limits) if each.name in COUNTS]
        if not failures_of(counts):
            return None
        if declined := values.get("declined"):
            log.warning(
                "The bundle declines %d of the inputs. If it should not, run `radedge reference` on them.",
                declined,
            )
        log.warning("The gate has too few cases. Give more inputs%s.", remedy)
        report = Report(*self._target.where, "failed", None, {"measures": list(map(asdict, counts))})
        return Calibration(
            [Sheet(self._bundle.manifest, self._precision, {}, report, self._region)], self._failures
        )

    def _has_passed(self) -> bool:
        variant = self._bundle.manifest.variants.get(self._precision)
        return variant is not None and "passed" in (variant.gate, *(each.gate for each in variant.reports))

    def _sheet(self, gate: Gate, trial: Bundle, *, region: bool = False) -> Sheet:
        """Runs the gate."""
        precision, target, variants = self._precision, self._target, trial.manifest.variants
        comparison = gate.compare(trial, precision, region=region, headroom=True)
        measures, engine = judge(comparison.values, self._limits), gate.engine_for(precision)
        mode = mode_of(precision, region)
        if comparison.milliseconds and engine is not EMULATOR:
            times = dict(zip(("fp32", mode), comparison.milliseconds, strict=True))
        elif times := gate.milliseconds(trial, precision, region=region):
            # On average, with the frames that then run in FP32 too.
            times[mode] += (comparison.values.get("second_looks") or 0) * times["fp32"]
        figures = {
            "radedge": __version__,
            "library": engine.describe(target.gpu),
            "measures": list(map(asdict, measures)),
            "bytes": {
                name: sum((trial.path / file).stat().st_size for file in variants[name].graphs.values())
                for name in ("fp32", precision)
            },
            "unit": self._comparator.unit,
            "milliseconds": times,
        }
        speed_up = times["fp32"] / times[mode] if times else None
        report = Report(
            str(engine), target.hardware, "failed" if failures_of(measures) else "passed", speed_up, figures
        )
        variant = variants[precision]
        text = self._comparator.second_look_text(variant.margins) if variant.margins else ""
        return Sheet(trial.manifest, precision, variant.calibration, report, region, text)

    def _store(self, source: Bundle, *sheets: Sheet) -> Calibration:
        try:
            drawn, _ = list(map(plot, sheets)), [list(sheet.lines()) for sheet in sheets]
        except (LookupError, TypeError, ValueError, AttributeError):
            raise damaged(
                self._bundle.path / FILE_NAME, "its record of the calibration is not whole"
            ) from None
        with tempfile.TemporaryDirectory(prefix="radedge-") as scratch:
            plots = [(sheet, Path(scratch, f"{sheet.mode}.png")) for sheet in sheets]
            for (_, path), picture in zip(plots, drawn, strict=True):
                path.write_bytes(picture)
            folder, name = store(self._original, self._bundle, source, plots, self._copy)
        return Calibration(sheets, self._failures, folder, folder / name)
