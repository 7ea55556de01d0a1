"""The FROC, ROC and confusion plots. Importing this needs matplotlib."""

from __future__ import annotations

import io
import textwrap

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from radedge.core.frames import PICTURE_MARK
from radedge.evaluation.measures import Measures
from radedge.evaluation.results import (
    NO_RESULT,
    RATE_ALL,
    RATES,
    Curve,
    DetectionEvaluation,
    Evaluation,
    classifier_of,
)
from radedge.outputs.folder import CONFUSION, FIGURES, FROC, ROC

_BLUE, _ORANGE = "#0072b2", "#d55e00"  # Distinct with any colour vision.
_OTHERS = (_BLUE, "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "0.3")
_RIGHT = RATES[-1] + 1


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
    mean = result.figures["mean_sensitivity_positive"]
    figure, axes = _new(7, 5.2, f"DBTex FROC: mean sensitivity {mean:.3f}")
    axes.set(xlim=(-0.05, _RIGHT), ylim=(-0.01, 1.02))
    _draw(axes, result.positive, RATES, "Volumes with boxes", _BLUE, inner=False)
    if result.overall:
        _draw(axes, result.overall, (RATE_ALL,), "All volumes", _ORANGE, inner=True)
    axes.set(xlabel="False positives per volume", ylabel=f"Sensitivity (true boxes: {result.boxes:,})")
    axes.grid(color="0.9")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw(axes: Axes, curve: Curve, rates: tuple[int, ...], name: str, colour: str, *, inner: bool) -> None:
    """An ``inner`` curve is thinner, so that both show where they coincide, and is labelled above."""
    width, size = (1.3, 6) if inner else (3, 10)
    axes.plot(
        curve.false_positives, curve.sensitivity, color=colour, lw=width, label=f"{name} ({curve.volumes:,})"
    )
    if (end := curve.false_positives[-1]) < _RIGHT:  # No threshold reaches this part.
        axes.plot([end, _RIGHT], [curve.sensitivity[-1]] * 2, color=colour, lw=width / 1.5, ls=":")
    for rate in rates:
        value = curve.at(rate)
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
