"""An evaluation or a comparison as lines of text. Every figure says what it counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from radedge.core.classes import about_probabilities
from radedge.evaluation.comparison import Change, Comparison
from radedge.evaluation.dbtex import MIN_IOU
from radedge.evaluation.intervals import RESAMPLES, Estimate, Interval
from radedge.evaluation.levels import Level
from radedge.evaluation.measures import Measures, RoiMeasures
from radedge.evaluation.paired import Paired
from radedge.evaluation.results import (
    ALL_VOLUMES,
    FOUND,
    MEAN,
    NO_RESULT,
    WITH_BOXES,
    ClassifierEvaluation,
    DetectionEvaluation,
    Estimates,
    Evaluation,
    Fit,
    classifier_of,
)
from radedge.evaluation.truth import NAMED

INTERVALS = f"In brackets are 95% intervals, from {RESAMPLES:,} resamples of the patients."

_OF_A_CLASS = ("sensitivity", "specificity", "precision", "AUC")
_SHOWN = (0.8, 0.9, 0.95, 1)  # The ROC's thresholds that first reach these sensitivities.


def summary(result: Evaluation) -> Iterator[str]:
    if not result.complete:
        yield "INCOMPLETE: the run was cut short, or lacks some of these cases."
    yield from result.notice.splitlines()
    yield INTERVALS
    if result.truth and result.truth.run.classes.decision:
        yield about_probabilities(result.truth.run.classes)
        yield "These figures are fair only if the fit had none of these patients."
    levels = [level for unit, level in result.levels.items() if unit != FOUND]
    for level in reversed(levels):
        yield from _level(
            level, f"{level.cases.unit.capitalize()}{f', split {result.split}' * bool(result.split)}"
        )
    if levels:
        yield from _thresholds(levels[-1])
    if result.marks:
        counts, share = result.marks
        yield ""
        yield f"The reader's marks: {', '.join(f'{count:,} {mark}' for mark, count in counts.items())}"
        yield _estimate("right", share, "marks that are not unsure")
    if isinstance(result, DetectionEvaluation):
        yield from _detections(result)
    if classifier := classifier_of(result):
        yield from _classifier(result, *classifier)
    if isinstance(result, ClassifierEvaluation) and result.roi:
        yield from _roi(result.roi)


def fit_summary(fit: Fit) -> Iterator[str]:
    decision = fit.decision
    yield ""
    yield "The fit"
    if fit.level and decision.slope is not None:
        scaling = f"{decision.intercept:.3f} + {decision.slope:.3f} × the model's"
        yield f"  Calibrated log odds are {scaling}, where {fit.level.cases.truth.mean():.1%} are positive."
    yield f"  {decision.describe(fit.level.cases.positive if fit.level else '') or 'Verdicts do not change.'}"
    held_out = f"with the fit, each patient left out of it ({fit.folds} folds)"
    if fit.findings:
        yield ""
        yield f"Findings {held_out}"
        yield from _listed(fit.findings)
    if fit.level:
        yield from _level(fit.level, f"{fit.level.cases.unit.capitalize()} {held_out}")


def counted(level: Level) -> str:
    """Its cases and patients."""
    cases = level.cases
    patients = f"{level.patients:,} patient{'s' * (level.patients != 1)}"
    guessed = not any(name.startswith(NAMED) for name in cases.patients)
    return (
        f"{len(cases.truth):,}, of which {cases.truth.sum():,} {cases.positive}; "
        f"{f'no patient IDs, so taken as {patients}' if guessed else patients}"
    )


def _level(level: Level, title: str) -> Iterator[str]:
    figures, unit, positive = level.figures, level.cases.unit, level.cases.positive
    yield ""
    yield f"{title}: {counted(level)}"
    meanings = {
        "sensitivity": f"{positive} {unit} are called so",
        "specificity": f"other {unit} are called otherwise",
        "PPV": f"{unit} called {positive} are so",
        "NPV": f"{unit} called otherwise are not {positive}",
        "AUC": "ranked by suspicion",
        "Brier": "the mean squared error of suspicion",
    }
    for name, meaning in meanings.items():
        if name.lower() in figures:
            yield _estimate(name, figures[name.lower()], meaning)
    if "sensitivity_with_verdict" in figures:
        lost, others = (level.counts[f"{truth}_no_verdict"] for truth in ("positive", "negative"))
        yield (
            f"  No verdict: {lost:,} {positive} and {others:,} other. "
            "Sensitivity, specificity and AUC count them as wrong. Without them:"
        )
        yield _estimate(
            "sensitivity", figures["sensitivity_with_verdict"], f"{positive} {unit} with a verdict"
        )
        yield _estimate("specificity", figures["specificity_with_verdict"], f"other {unit} with a verdict")


def _thresholds(level: Level) -> Iterator[str]:
    points = level.thresholds_for(_SHOWN)
    if points:
        yield ""
        yield f"Thresholds on the ROC of these {level.cases.unit}. To choose one fairly, use --fit."
        rows = [[each.shown(4), *map(_figure, each[1:])] for each in points]
        yield from table([""] * len(rows), ["suspicion from", "sensitivity", "specificity"], rows)


def _listed(figures: Estimates) -> Iterator[str]:
    yield _estimate("sensitivity", figures["sensitivity"], "true boxes are hit")
    false = figures["false_positives"]
    assert false
    yield line(
        "FP per volume", false.value, false[1:3], f"{false.part:,} in {false.whole:,} volumes hit no box"
    )


def _detections(result: DetectionEvaluation) -> Iterator[str]:
    def at(name: str, rate: int) -> str:
        return _estimate(f"sensitivity at {rate} FP", result.intervals[name], "of the true boxes")

    figures, found, overall = result.figures, result.true_positives, result.overall
    yield ""
    yield f"Findings of any class, as listed, in {'all volumes' if overall else 'volumes with boxes'}"
    yield from _listed(result.listed)
    yield f"DBTex FROC, by false positives (FP) per volume, volumes with boxes ({result.positive.volumes:,})"
    yield from (at(name, rate) for name, rate in WITH_BOXES.items())
    yield _estimate("mean sensitivity", result.intervals[MEAN], "of those four")
    yield f"DBTex FROC, all volumes{f' ({overall.volumes:,})' if overall else ': needs --labels'}"
    yield from (at(name, rate) for name, rate in ALL_VOLUMES.items() if overall)
    yield f"IoU above {MIN_IOU} and score at least {result.min_score:g}, volumes with boxes"
    yield line("recall", figures["recall"], None, f"{found:,} of {result.boxes:,} boxes")
    kept = found + result.false_positives
    yield line("precision", figures["precision"], None, f"{found:,} of {kept:,} predictions")


def _classifier(result: Evaluation, measures: Measures, scope: str) -> Iterator[str]:
    yield ""
    yield f"Classifier, {scope}"
    if isinstance(result, DetectionEvaluation):
        yield "  Missed boxes and false positives are not in these figures. They say nothing of a verdict."
    right = sum(row[index] for index, row in enumerate(measures.confusion))
    remark = f"{right:,} of {measures.cases:,} get their own class"
    yield line("accuracy", measures.accuracy, measures.accuracy_interval, remark)
    absent = [name for name, each in zip(measures.classes, measures.per_class, strict=True) if not each.cases]
    remark = f"the mean of the classes' sensitivities{f'; no cases of {absent[0]}' if absent else ''}"
    yield line("balanced accuracy", measures.balanced_accuracy, measures.balanced_accuracy_interval, remark)
    if isinstance(result, ClassifierEvaluation):
        yield line(
            "coverage", result.coverage, None, f"the share with a verdict; {result.declined:,} declined"
        )

    yield f"Each class against the rest, {scope}{'; no verdict counts as wrong' * any(measures.unanswered)}"
    rows = [
        [f"{each.cases:,}", *(_figure(getattr(each, name.lower())) for name in _OF_A_CLASS)]
        for each in measures.per_class
    ]
    yield from table(measures.classes, ["cases", *_OF_A_CLASS], rows)

    yield "Confusion matrix: true classes down, predicted across"
    columns = [*measures.classes, *[NO_RESULT] * any(measures.unanswered)]
    counts = zip(measures.confusion, measures.unanswered, strict=True)
    rows = [[f"{count:,}" for count in (*row, lost)[: len(columns)]] for row, lost in counts]
    yield from table(measures.classes, columns, rows)


def _roi(roi: RoiMeasures) -> Iterator[str]:
    yield ""
    yield f"ROI, images with boxes ({roi.images:,})"
    yield line("mIoU", roi.mean_iou, None, "of the ROI and the true box")
    yield line("mean intersection", roi.mean_intersection, None, "the share of the true box that is covered")
    yield line("ROI / image area", roi.area_of_image, None, "the scan area")
    yield line("ROI / input area", roi.area_of_input, None, "the window that decided")


def table(names: Sequence[str], columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first = max(map(len, names))
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    for name, cells in zip(["", *names], [columns, *rows], strict=True):
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)])


def line(name: str, value: float | None, interval: Interval | None, remark: str) -> str:
    bounds = f"({interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
    return f"  {name:<21}{_figure(value):<7}{bounds:<18}{remark}".rstrip()


def _estimate(name: str, figure: Estimate | None, remark: str) -> str:
    if figure is None:
        return line(name, None, None, "there are no such cases")
    counts = "" if figure.whole is None else f"{figure.part:,} of {figure.whole:,} "
    return line(name, figure.value, (figure.low, figure.high), counts + remark)


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def comparison_summary(comparison: Comparison) -> Iterator[str]:
    """Slices count from 1 here, as in pictures."""
    yield from comparison.notice.splitlines()
    yield from (f"{name}: {folder}" for name, folder in zip("AB", comparison.folders, strict=True))
    for key, values in comparison.setup.items():
        old, new = (_setting(key, each) for each in values)
        yield f"  {key}: {'differs' if old == new else f'{old} -> {new}'}"
    for name, outcomes in zip("AB", comparison.only, strict=True):
        if outcomes:
            yield ""
            yield f"Only in {name}: {len(outcomes):,}"
            yield from (f"  {each.verdict}  {each.source}" for each in outcomes)
    if comparison.findings:
        yield ""
        yield "Findings that changed, with their suspicion"
        yield from map(_change, comparison.findings)
    for unit, (_, changes) in comparison.verdicts.items():
        if changes:
            yield ""
            yield f"{unit.capitalize()} whose verdict changed, with their suspicion"
            yield from map(_change, changes)

    first, second = map(len, comparison.only)
    yield ""
    yield f"Inputs: {comparison.shared:,} in both runs, {first:,} only in A, {second:,} only in B"
    for unit, (count, changes) in comparison.verdicts.items():
        kinds = Counter(f"{each.first} -> {each.second}" for each in changes).most_common()
        detail = f" ({', '.join(f'{number:,} {kind}' for kind, number in kinds)})" if kinds else ""
        yield f"  {len(changes):,} of {count:,} {unit} changed their verdict{detail}"
    if (findings := comparison.findings) is not None:
        fresh, lost = sum(not each.first for each in findings), sum(not each.second for each in findings)
        yield f"  Findings: {fresh:,} new, {lost:,} gone, {len(findings) - fresh - lost:,} with another label"
    if shift := comparison.largest_shift:
        same = shift.first_suspicion == shift.second_suspicion
        yield "  No suspicion moved" if same else f"  Suspicion moved most for:{_change(shift)[1:]}"
    for unit, tests in reversed(list(comparison.tests.items())):
        yield ""
        yield f"Paired tests on labelled {unit}"
        columns = ["cases", "A", "B", "B - A", "95% interval", "right only in A", "in B", "p"]
        yield from table(
            [name.replace("auc", "AUC") for name in tests], columns, list(map(_test, tests.values()))
        )
    if comparison.tests:
        yield ""
        yield "No verdict counts as wrong. Tests go by patient: exact McNemar, and DeLong for the AUC."
        yield "Each p is two-sided and unadjusted. A large p does not show that the runs are alike."


def _setting(key: str, value: Any) -> str:
    if key == "bundle" and value:
        return f"{value['name']} {value['hash'][:8]}"
    if key == "decision" and value:
        return str(value.get("target") or "calibrated")
    return (
        "..." if isinstance(value, dict) or len(str(value)) > 60 else "none" if value is None else str(value)
    )


def _change(change: Change) -> str:
    old, new = (
        f"{label or 'not listed'}{'' if suspicion is None else f' {suspicion:.3f}'}"
        for label, suspicion in (
            (change.first, change.first_suspicion),
            (change.second, change.second_suspicion),
        )
    )
    place = "" if change.slice is None else f", slice {change.slice + 1}, box {list(change.box or ())}"
    return f"  {old} -> {new}  {change.name}{place}"


def _test(test: Paired) -> list[str]:
    interval = f"{test.interval[0]:+.3f} to {test.interval[1]:+.3f}" if test.interval else "n/a"
    counts = ["" if count is None else f"{count:,}" for count in (test.lost, test.gained)]
    p = "n/a" if test.p is None else "<0.001" if test.p < 0.001 else f"{test.p:.3f}"
    values = _figure(test.first), _figure(test.second), f"{test.second - test.first:+.3f}"
    return [f"{test.cases:,}", *values, interval, *counts, p]
