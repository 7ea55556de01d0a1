"""The FROC plot. Importing this needs matplotlib."""

from __future__ import annotations

import io

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from radedge.evaluation.results import RATE_ALL, RATES, Curve, DetectionEvaluation
from radedge.frames import PICTURE_MARK

_BLUE, _ORANGE = "#0072b2", "#d55e00"  # Distinct with any colour vision.
_RIGHT = RATES[-1] + 1


def froc_png(result: DetectionEvaluation) -> bytes:
    # Not pyplot, which would choose a backend for the whole process; and not the user's own style.
    with style.context("default"):
        figure = Figure(figsize=(7, 5.2), dpi=150, layout="constrained")
        axes = figure.add_subplot(xlim=(-0.05, _RIGHT), ylim=(-0.01, 1.02))
        _draw(axes, result.positive, RATES, "Volumes with boxes", _BLUE, inner=False)
        if result.overall:
            _draw(axes, result.overall, (RATE_ALL,), "All volumes", _ORANGE, inner=True)
        axes.set(xlabel="False positives per volume", ylabel=f"Sensitivity (true boxes: {result.boxes:,})")
        mean = result.figures["mean_sensitivity_positive"]
        axes.set_title(f"DBTex FROC: mean sensitivity {mean:.3f}", loc="left", weight="bold", pad=18)
        if result.warnings:  # A picture gets passed on without its messages.
            caution = f"{'' if result.complete else 'Incomplete. '}Read the warnings in evaluation.json"
            axes.set_title(caution, loc="right", size=8, color="#b00020", pad=18)
        axes.grid(color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        png = io.BytesIO()
        figure.savefig(png, format="png", backend="agg", metadata={"Software": PICTURE_MARK})
    return png.getvalue()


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
