"""The plots of an evaluation. Importing this needs matplotlib."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from radedge.core.frames import PICTURE_MARK
from radedge.evaluation.froc import Curve
from radedge.evaluation.intervals import Estimate
from radedge.evaluation.levels import Level
from radedge.evaluation.measures import Measures
from radedge.evaluation.results import (
    ALL_VOLUMES,
    FOUND,
    MEAN,
    NO_RESULT,
    WITH_BOXES,
    DetectionEvaluation,
    Evaluation,
    classifier_of,
)
from radedge.outputs.folder import CONFUSION, FIGURES, FROC, RELIABILITY, ROC, VERDICTS

_BLUE, _ORANGE = "#0072b2", "#d55e00"  # Distinct with any colour vision.
_OTHERS = (_BLUE, "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "0.3")
_RIGHT = max(WITH_BOXES.values()) + 1
_MARKED = (0.5, 0.7, 0.8, 0.9, 0.95, 1)  # The thresholds that first reach these sensitivities are named.


def plots(result: Evaluation) -> dict[str, bytes]:
    """PNG files by name."""
    figures = {}
    # Not the user's own style. A $ in a class's name or a notice is not the start of a formula.
    with style.context(["default", {"text.parse_math": False}]):
        if isinstance(result, DetectionEvaluation):
            figures[FROC] = _froc(result)
        if classifier := classifier_of(result):
            figures[CONFUSION] = _confusion(*classifier)
            if any(each.roc for each in classifier[0].per_class):
                figures[ROC] = _roc(*classifier)
        levels = _distinct([level for unit, level in result.levels.items() if unit != FOUND])
        if ranked := {title: level for title, level in levels.items() if level.thresholds}:
            figures[VERDICTS] = _panels(ranked, _verdicts, "Suspicion is marked at some thresholds. ")
        if result.fit and (fitted := result.fit.level):
            levels[f"{fitted.cases.unit.capitalize()} with the fit, cross-validated"] = fitted
        if binned := {title: level for title, level in levels.items() if level.reliability}:
            figures[RELIABILITY] = _panels(binned, _reliability, "A point is a group of cases. ")
        return {name: _png(figure, result) for name, figure in figures.items()}


def _new(width: float, height: float, title: str) -> tuple[Figure, Axes]:
    # Not pyplot, which would choose a backend for the whole process.
    figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, loc="left", weight="bold", pad=18)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _png(figure: Figure, result: Evaluation) -> bytes:
    # A picture gets passed on without its messages.
    cautions = textwrap.wrap(result.notice, 70)
    if result.warnings:
        cautions.append(f"{'' if result.complete else 'Incomplete. '}Read the warnings in {FIGURES}")
    if cautions:
        figure.suptitle("\n".join(cautions), size=10, color="#b00020")
    png = io.BytesIO()
    figure.savefig(png, format="png", backend="agg", metadata={"Software": PICTURE_MARK})
    return png.getvalue()


def _distinct(levels: Sequence[Level]) -> dict[str, Level]:
    """By title. Where every study has one input, they share a panel."""
    alike = [list(own) for _, own in groupby(levels, lambda level: level.cases.inputs)]
    return {" = ".join(each.cases.unit for each in own).capitalize(): own[0] for own in alike}


def _panels(levels: Mapping[str, Level], draw: Callable[[Axes, Level], str], caption: str) -> Figure:
    """``draw`` gives a panel's figure in words."""
    figure = Figure(figsize=(max(4.6 * len(levels), 6), 5.8), dpi=150, layout="constrained")
    for (title, level), axes in zip(
        levels.items(), figure.subplots(1, len(levels), squeeze=False)[0], strict=True
    ):
        axes.plot([0, 1], [0, 1], color="0.7", lw=1, ls=":")
        cases = level.cases
        counts = f"{cases.truth.sum():,} {cases.positive}, {(~cases.truth).sum():,} other"
        counts += f", {lost:,} with no verdict" if (lost := (~cases.answered).sum()) else ""
        axes.set_title(f"{title}\n{counts}\n{draw(axes, level)}", loc="left", size=11)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.9")
    figure.supxlabel(f"{caption}Bars are 95% intervals, by patient.", size=9)
    return figure


def _verdicts(axes: Axes, level: Level) -> str:
    _, sensitivity, specificity = np.transpose(level.thresholds)
    start = level.counts["negative_no_verdict"] / (~level.cases.truth).sum()
    across, up = [0, start, *1 - specificity], [0, 0, *sensitivity]
    axes.plot(across, up, color=_BLUE, lw=2, label="ROC")
    last = None
    for each in level.thresholds_for(_MARKED):
        point = np.array([1 - each.specificity, each.sensitivity])
        if last is None or (np.abs(point - last) > (0.15, 0.045)).any():
            axes.plot(*point, "o", color=_BLUE, ms=4)
            name, last = each.shown(3), point
            axes.annotate(name, tuple(point), (7, -11), textcoords="offset points", color=_BLUE, size=9)
    found, cleared = level.figures["sensitivity"], level.figures["specificity"]
    assert found
    assert cleared
    point_and_bars = 1 - cleared.value, found.value, _bar(found), _bar(cleared)[::-1]
    label = f"The verdicts: sensitivity {found.value:.2f},\nspecificity {cleared.value:.2f}"
    axes.errorbar(*point_and_bars, fmt="o", color=_ORANGE, lw=1, capsize=3, label=label)
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity")
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    return _in_words("AUC", level.figures["auc"])


def _reliability(axes: Axes, level: Level) -> str:
    cases = level.cases
    counts, edges = np.histogram(cases.suspicion[cases.answered], 20, (0, 1))
    axes.stairs(0.15 * counts / counts.max(), edges, fill=True, color="0.85")
    means, observed = [each.suspicion for each in level.reliability], [e.observed for e in level.reliability]
    bars = np.hstack([_bar(each) for each in observed])
    axes.errorbar(means, [each.value for each in observed], bars, fmt="o-", color=_BLUE, lw=1, capsize=3)
    axes.set(xlabel="Mean suspicion (grey: its histogram)", ylabel=f"Share that are {cases.positive}")
    return _in_words("Brier score", level.figures["brier"])


def _bar(figure: Estimate) -> list[list[float]]:
    return [[figure.value - figure.low], [figure.high - figure.value]]


def _in_words(name: str, figure: Estimate | None) -> str:
    return f"{name} {figure.value:.3f} ({figure.low:.3f} to {figure.high:.3f})" if figure else ""


def _roc(measures: Measures, scope: str) -> Figure:
    figure, axes = _new(6, 6.4, f"ROC, each class against the rest\n{scope}")
    axes.plot([0, 1], [0, 1], color="0.7", lw=1, ls=":")
    lines, labels = [], []
    for number, (name, each) in enumerate(zip(measures.classes, measures.per_class, strict=True)):
        chief = name == measures.positive
        # Of two classes, one's curve is the other's mirrored.
        if each.roc and (chief or len(measures.classes) > 2 or not measures.positive):
            colour = _ORANGE if chief else _OTHERS[number % len(_OTHERS)]
            lines += axes.plot(*np.transpose(each.roc), color=colour, lw=3 if chief else 1.3)
            labels.append(f"{name} ({each.cases:,}): AUC {each.auc:.3f}")
    if measures.sensitivity is not None and measures.specificity is not None:
        point = 1 - measures.specificity, measures.sensitivity
        lines += axes.plot(*point, "o", color=_ORANGE, markeredgecolor="black", ms=9, clip_on=False)
        labels.append(f"The predictions of {measures.positive}")
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel="1 - specificity", ylabel="Sensitivity")
    axes.grid(color="0.9")
    figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _confusion(measures: Measures, scope: str) -> Figure:
    figure, axes = _new(6, 5.2, f"Confusion matrix: accuracy {measures.accuracy:.3f}\n{scope}")
    counts, columns = np.array(measures.confusion), list(measures.classes)
    if any(measures.unanswered):
        counts, columns = np.column_stack([counts, measures.unanswered]), [*columns, NO_RESULT]
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)  # By row, so that a rare class shows.
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", size=14, color=colour)
    axes.set_xticks(range(len(columns)), columns, rotation=45 if len("".join(columns)) > 40 else 0)
    axes.set_yticks(range(len(measures.classes)), measures.classes)
    axes.set(xlabel="Predicted class", ylabel="True class")
    return figure


def _froc(result: DetectionEvaluation) -> Figure:
    figure, axes = _new(7, 5.2, _in_words("DBTex FROC: mean sensitivity", result.intervals[MEAN]))
    axes.set(xlim=(-0.05, _RIGHT), ylim=(-0.01, 1.02))
    _draw(axes, result, result.positive, WITH_BOXES, "Volumes with boxes", _BLUE, inner=False)
    if result.overall:
        _draw(axes, result, result.overall, ALL_VOLUMES, "All volumes", _ORANGE, inner=True)
    axes.set(xlabel="False positives per volume", ylabel=f"Sensitivity (true boxes: {result.boxes:,})")
    axes.grid(color="0.9")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw(
    axes: Axes,
    result: DetectionEvaluation,
    curve: Curve,
    rates: Mapping[str, int],
    name: str,
    colour: str,
    *,
    inner: bool,
) -> None:
    """An ``inner`` curve is thinner, so that both show where they coincide, and is labelled above."""
    width, size = (1.3, 6) if inner else (3, 10)
    axes.plot(
        curve.false_positives, curve.sensitivity, color=colour, lw=width, label=f"{name} ({curve.volumes:,})"
    )
    if (end := curve.false_positives[-1]) < _RIGHT:  # No threshold reaches this part.
        axes.plot([end, _RIGHT], [curve.sensitivity[-1]] * 2, color=colour, lw=width / 1.5, ls=":")
    for figure, rate in rates.items():
        estimate = result.intervals[figure]
        assert estimate
        value = estimate.value
        axes.errorbar(rate + 0.04 * inner, value, _bar(estimate), color=colour, lw=0.8, capsize=2)
        axes.plot(rate, value, "o", color=colour, markeredgecolor="white", ms=size, clip_on=False, zorder=3)
        # Above and to the left, or below and to the right, is clear of a rising curve.
        offset = (-5, 6) if inner else (5, -13 if value > 0.06 else 6)
        axes.annotate(
            f"{value:.3f}",
            (rate, value),
            offset,
            textcoords="offset points",
            ha="right" if inner else "left",
            color=colour,
        )
