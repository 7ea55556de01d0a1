"""Fitting calibrated probabilities and an operating point to a labelled run, and storing them in its bundle.

Only the model's own scores are read, so a run gives the same fit whether or not its bundle had one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from radedge.bundle import Bundle
from radedge.bundle.rewrite import rewrite
from radedge.core.classes import positive_class
from radedge.core.decision import SETTING, Decision
from radedge.errors import UsageError
from radedge.evaluation.froc import Matches
from radedge.evaluation.intervals import SEED, Flags, Floats, Patients
from radedge.evaluation.levels import Cases, Level, as_suspicion, measure_level
from radedge.evaluation.results import DetectionEvaluation, Evaluation, Fit
from radedge.evaluation.run import Run
from radedge.evaluation.truth import BREASTS, STUDIES, Truth

LEAST = 10  # Patients on each side, or false positives, below which nothing is fitted.
FOLDS = 50  # So many that a fold's threshold is close to the whole's.

_AMPLE = 100  # Patients on each side that studies of calibration ask for (Vergouwe et al. 2005).
_BEYOND = 0.01  # How far a threshold lies from a score that has no neighbour.
_MORE = "Label more. Nothing was stored."


class _TooFewError(UsageError):
    pass


def fit_decision(
    evaluation: Evaluation,
    bundle: str | PathLike[str],
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
    false_positives: float | None = None,
    level: str | None = None,
) -> Fit:
    """Calibrates, and fits an operating point for any target. ``UsageError`` if the data are too few.

    ``sensitivity`` or ``specificity``, from 0 to 1, is of the cases at ``level``: by default the rows of
    ``studies.csv``. ``false_positives`` is for each volume, and needs an evaluation against boxes. With no
    target, the bundle keeps the operating point that it has. Nothing changes until ``store_fit``.
    """
    target = _Target.of(sensitivity, specificity)
    if (truth := evaluation.truth) is None:
        raise UsageError("A fit needs the run folder of `radedge classify` or `screen`. Give one as SOURCE.")
    run, opened, warnings = truth.run, Bundle.open(bundle), []
    used, before = _check_same_model(run, opened), run.classes.decision or Decision()
    # What a run did not list cannot be brought back, so its least score stays.
    decision, aims, findings = Decision(least_score=before.least_score, data=truth.digest), [], {}
    folds, measured = 0, None
    if isinstance(evaluation, DetectionEvaluation) and not evaluation.overall:
        warnings.append("Only volumes with boxes count, so the fit has no normal ones. Add --labels.")
    if false_positives is not None:
        if not isinstance(evaluation, DetectionEvaluation):
            raise UsageError("--false-positives needs the true boxes. Give --boxes, or leave it out.")
        if not evaluation.complete:
            raise UsageError(
                f"{run.folder}: volumes with no result would dilute the false positives. "
                "Finish the run, or pass --screened-only."
            )
        least, held_out, folds = _fit_score(evaluation.matches, false_positives, before.least_score)
        decision, findings = replace(decision, least_score=least), evaluation.matches.at_score(held_out)
        aims.append(f"{false_positives:g} false positive{'s' * (false_positives != 1)} a volume")
        if not least:
            warnings.append("There are no more false positives than that already, so every finding stays.")
    try:
        cases = _whole_cases(truth, level)
        scores = _tipping_points(run, cases, decision.least_score)
        decision, measured, folds = _fit_verdicts(cases, scores, target, decision)
        warnings += _cautions(cases, scores, measured)
    except _TooFewError as error:
        if target or false_positives is None:
            raise
        warnings.append(f"Probabilities are not calibrated: {str(error).removesuffix(_MORE).strip()}")
    if target and measured:
        aims.append(f"{100 * target.share:g}% {target.name} of {measured.cases.unit}")
    decision, held = replace(decision, target=" and ".join(aims)), opened.manifest.decision
    if held and not aims:
        decision = replace(
            decision, threshold=held.threshold, least_score=held.least_score, target=held.target
        )
    elif held and held.target not in ("", decision.target):
        warnings.append(f"This replaces the bundle's operating point for {held.target}.")
    return Fit(opened, decision, measured, findings, folds, used, (*warnings, *_about_the_run(run)))


def store_fit(fit: Fit, copy: str | PathLike[str] | None = None) -> Bundle:
    """Replaces any earlier fit of its bundle, in place or in a ``copy``. Gives the new bundle."""
    record: dict[str, Any] = {**fit.to_dict(), "bundle": fit.run_bundle}
    if level := record["cross_validated"]:
        del level["roc"], level["reliability"]
    return _store(fit.bundle, record.pop("decision") | {"fit": record}, copy)


def clear_fit(bundle: str | PathLike[str], copy: str | PathLike[str] | None = None) -> Bundle:
    return _store(Bundle.open(bundle), None, copy)


def _store(bundle: Bundle, stored: dict[str, Any] | None, copy: str | PathLike[str] | None) -> Bundle:
    manifest = bundle.manifest.with_decision(stored)
    return Bundle(rewrite(bundle, manifest, None if copy is None else Path(copy)), manifest)


def _check_same_model(run: Run, bundle: Bundle) -> str:
    """Gives the hash of the run's bundle. Releases before 0.7 record no more, and a fit changes it."""
    used = str(run.description.get("bundle", {}).get("hash"))
    earlier = (bundle.manifest.settings.get(SETTING) or {}).get("fit", {}).get("bundle")
    if run.description.get("model") != bundle.model_hash and used not in (bundle.hash, earlier):
        raise UsageError(
            f"{bundle.path}: {run.folder} was made with another model, whose scores are not this one's. "
            "Give the bundle that made the run, or make the run again."
        )
    return used


def platt(scores: Floats, truth: Flags) -> tuple[float, float]:
    """A logistic regression's slope and intercept. Platt's softened targets keep them finite."""
    positives, negatives = int(truth.sum()), int((~truth).sum())
    targets = np.where(truth, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    rows = np.column_stack([scores, np.ones(len(scores))])

    def loss(weights: Floats) -> float:
        odds = rows @ weights
        return float(np.logaddexp(0, odds).sum() - targets @ odds)

    weights = np.array([0, math.log((positives + 1) / (negatives + 1))])
    least = loss(weights)
    for _ in range(100):  # Newton's method, with its step halved until it helps.
        fitted = as_suspicion(rows @ weights)
        curvature = (rows.T * (fitted * (1 - fitted))) @ rows + 1e-12 * np.eye(2)
        step = np.linalg.solve(curvature, rows.T @ (fitted - targets))
        while np.abs(step).max() > 1e-7 and (trial := loss(weights - step)) >= least:
            step /= 2
        if np.abs(step).max() <= 1e-7:
            break
        weights, least = weights - step, trial
    return float(weights[0]), float(weights[1])


@dataclass(frozen=True)
class _Target:
    name: str
    share: float

    @classmethod
    def of(cls, sensitivity: float | None, specificity: float | None) -> _Target | None:
        wanted = {"sensitivity": sensitivity, "specificity": specificity}
        targets = [cls(name, share) for name, share in wanted.items() if share is not None]
        if len(targets) > 1:
            raise UsageError("One threshold cannot meet two targets. Give --sensitivity or --specificity.")
        if targets and not 0 < targets[0].share < 1:
            raise UsageError(
                f"No sample can show a {targets[0].name} of {targets[0].share:g}. Give one such as 95%."
            )
        return targets[0] if targets else None

    def cases(self, truth: Flags) -> Flags:
        return truth if self.name == "sensitivity" else ~truth

    def misses(self, count: int) -> int:
        """How many of so many cases may be wrong. Negative if they are too few.

        A new case falls below the kth lowest of n with a chance of k / (n + 1). So the target is met on
        average in new cases, and not only in these.
        """
        return math.floor((1 - self.share) * (count + 1) + 1e-9) - 1

    def threshold(self, scores: Floats, truth: Flags, misses: int) -> float:
        """Halfway to the next score, so that rounding on another engine does not tip a case."""
        sign = 1 if self.name == "sensitivity" else -1
        own, finite = np.sort(sign * scores[self.cases(truth)]), sign * scores[np.isfinite(scores)]
        last = min(own[min(misses, len(own) - 1)], finite.max() + 2 * _BEYOND)
        beyond = finite[finite < last]
        return float(sign * (last + (beyond.max() if len(beyond) else last - 2 * _BEYOND)) / 2)


def _whole_cases(truth: Truth, level: str | None) -> Cases:
    """A case that lacks a part has a verdict at some thresholds and none at others, so it is left out."""
    levels, _ = truth.levels()
    usual = (BREASTS, STUDIES) if truth.run.pipeline.by_breast else (STUDIES,)
    if level and level not in levels:
        raise UsageError(f"No {level} are labelled. Give --level with one of {', '.join(levels)}.")
    if not levels:
        raise _TooFewError("The labels have no classes. Give a table that says which cases are cancer.")
    if not truth.run.classes:
        raise _TooFewError("The bundle has no classifier, so only --false-positives can be fitted.")
    if positive_class(truth.run.classes) is None:
        raise _TooFewError("The bundle has no class named malignant or cancer. Build it with --positive.")
    cases = levels[level or next(unit for unit in (*usual, *levels) if unit in levels)]
    assert cases.whole is not None
    return cases.only(cases.whole)


def _tipping_points(run: Run, cases: Cases, least_score: float) -> Floats:
    """For each case, the highest threshold at which it would be called positive."""
    wanted, points = {place for own in cases.inputs for place in own}, {}
    for place, lines in enumerate(run.lines()):
        if place in wanted and (answered := [line for line in lines if line["status"] == "ok"]):
            points[place] = run.pipeline.tipping_point(answered, run.classes, least_score)
    return np.array([max(points.get(place, -math.inf) for place in own) for own in cases.inputs], float)


def _fit_verdicts(
    cases: Cases, scores: Floats, target: _Target | None, decision: Decision
) -> tuple[Decision, Level, int]:
    patients, truth, scored = Patients(cases.patients), cases.truth, np.isfinite(scores)
    counts = [patients.among(scored & own) for own in (truth, ~truth)]
    if min(counts) < LEAST:
        raise _TooFewError(
            f"A fit needs {LEAST} patients with {cases.positive} {cases.unit} and {LEAST} with others, "
            f"each with a suspicion above 0. There are {counts[0]} and {counts[1]}. {_MORE}"
        )
    misses = 0
    if target:
        if target.misses(count := patients.among(target.cases(truth))) < 0:
            needed, kind = math.ceil(1 / (1 - target.share) - 1e-9) - 1, target.name == "sensitivity"
            raise _TooFewError(
                f"A {target.name} of {100 * target.share:g}% needs {needed} patients "
                f"{'with' if kind else 'without'} {cases.positive} {cases.unit}, and there are {count}. "
                "Label more, or ask for less. Nothing was stored."
            )
        misses, unfound = target.misses(int(target.cases(truth).sum())), int((truth & ~scored).sum())
        if target.name == "sensitivity" and unfound > misses:
            raise UsageError(
                f"No threshold reaches a sensitivity of {100 * target.share:g}%: {unfound} of {truth.sum()} "
                f"{cases.positive} {cases.unit} have no finding at all. Ask for less. Nothing was stored."
            )

    def fit(kept: Flags) -> tuple[float, float, float | None]:
        threshold = target.threshold(scores[kept], truth[kept], misses) if target else None
        return *platt(scores[kept & scored], truth[kept & scored]), threshold

    slope, intercept, threshold = fit(np.ones(len(truth), bool))
    if slope <= 0:
        raise UsageError(
            f"Suspicion is no higher for these {cases.positive} {cases.unit} than for the others, so nothing "
            "can be fitted. Check the labels. Nothing was stored."
        )
    odds, called, folds = np.full(len(truth), -np.inf), cases.called.copy(), _folds(patients, truth)
    for held in folds:
        own_slope, own_intercept, own_threshold = fit(~held)
        odds[held & scored] = own_slope * scores[held & scored] + own_intercept
        if own_threshold is not None:
            called[held] = scores[held] >= own_threshold
    level = measure_level(replace(cases, called=called, suspicion=as_suspicion(odds), odds=odds))
    # Calibration keeps the order of the cases, and pooled folds would only blur it.
    fitted = (level.figures.keys() - {"auc"}) if target else {"brier"}
    level = replace(
        level, figures={n: each for n, each in level.figures.items() if n in fitted}, thresholds=()
    )
    return replace(decision, slope=slope, intercept=intercept, threshold=threshold), level, len(folds)


def _fit_score(matches: Matches, rate: float, listed_from: float) -> tuple[float, Floats, int]:
    """The least score, that of each volume's fold, and the number of folds."""
    if not 0 < rate < math.inf:
        raise UsageError(f"--false-positives is {rate:g}. Give a number above 0, such as 2.")
    patients, volumes, (false, places) = Patients(matches.patients), len(matches.boxes), matches.false
    if patients.count < LEAST or rate * volumes < LEAST:
        raise UsageError(
            f"{rate:g} false positives a volume needs {LEAST} patients and {math.ceil(LEAST / rate)} "
            f"volumes, and there are {patients.count} and {volumes}. {_MORE}"
        )
    if listed_from and len(false) < math.floor(rate * volumes + 1e-9):
        raise UsageError(
            f"The run lists findings only from a score of {listed_from:.3g}, which leaves fewer false "
            "positives than that. Run `radedge evaluate BUNDLE --clear-fit`, and screen again."
        )

    def fit(kept: Flags) -> float:
        own, allowed = np.sort(false[kept[places]])[::-1], math.floor(rate * kept.sum() + 1e-9)
        if len(own) <= allowed:
            return listed_from
        scores = np.append(own, matches.best.values[kept[matches.best.volumes]])
        return float((own[allowed] + scores[scores > own[allowed]].min(initial=1)) / 2)

    held_out, folds = np.zeros(volumes), _folds(patients, matches.boxes > 0)
    for held in folds:
        held_out[held] = fit(~held)
    return fit(np.ones(volumes, bool)), held_out, len(folds)


def _folds(patients: Patients, positive: Flags) -> list[Flags]:
    """Patients are dealt out in a seeded order, those with a positive case first."""
    shuffled = np.random.default_rng(SEED).permutation(patients.count)
    dealt = np.lexsort((shuffled, patients.sums(positive) == 0)).argsort() % FOLDS
    return [dealt[patients.of] == fold for fold in range(min(FOLDS, patients.count))]


def _cautions(cases: Cases, scores: Floats, fitted: Level) -> Iterator[str]:
    fewer = min(
        Patients(cases.patients).among(np.isfinite(scores) & own) for own in (cases.truth, ~cases.truth)
    )
    if fewer < _AMPLE:
        yield (
            f"The fit rests on {fewer} patients of the rarer kind, where {_AMPLE} are advised. "
            "Go by the intervals, and confirm it on other patients."
        )
    before, after = np.mean((as_suspicion(scores) - cases.truth) ** 2), fitted.figures["brier"]
    if after and after.value > before:
        yield (
            f"Calibration did not help here: the Brier score is {after.value:.3f} with it, "
            f"and {before:.3f} with the model's own probabilities."
        )


def _about_the_run(run: Run) -> Iterator[str]:
    settings = run.description["settings"]
    if (precision := run.description.get("precision", "fp32")) != "fp32":
        yield (
            f"The run was in {precision}, whose scores differ a little from FP32's. "
            "For a fit that can be reproduced on any machine, make the run with --precision fp32."
        )
    options = ["--as-published"] * bool(settings.get("as_published"))
    options += [f"--stride {stride}"] if (stride := settings.get("stride", 1)) > 1 else []
    if options:
        yield f"The run used {' and '.join(options)}, so the fit holds only for runs that do too."
