"""A gate's report, as text and as a picture."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from radedge.bundle.manifest import Manifest, Report
from radedge.core.frames import PICTURE_MARK
from radedge_calibration.measures import RULES, Measure, mode_of

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "0.72"  # Distinct with any colour vision.
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Sheet:
    """All that the table and the plot show."""

    manifest: Manifest
    precision: str
    calibration: Mapping[str, Any]
    report: Report
    region: bool = False
    second_look: str = ""
    """What the variant's margins do."""

    @property
    def mode(self) -> str:
        return mode_of(self.precision, self.region)

    @property
    def measures(self) -> list[Measure]:
        return [Measure(**each) for each in self.report.figures["measures"]]

    @property
    def title(self) -> str:
        return f"{self.manifest.name} in {self.mode}: the gate {self.report.gate}"

    @property
    def place(self) -> str:
        return f"{self.report.figures.get('library', self.report.engine)} on {self.report.device}"

    def lines(self) -> Iterator[str]:
        figures, precision = self.report.figures, self.precision
        yield from (self.title, self.place, *self.manifest.notice.splitlines(), "")
        yield f"{'Measure':<38}{'Value':>7}  Limit"
        for each in self.measures:
            verdict = "" if each.limit is None else "ok" if each.passed else "FAILED"
            row = f"{RULES[each.name].title:<38}{number(each.value):>7}  {limit_of(each):<9}{verdict}"
            yield row.rstrip()
        if self.calibration:
            yield from ("", *self._layers())
        yield from textwrap.wrap(self.second_look, 100)
        if sizes := figures.get("bytes"):
            yield ""
            if precision != "fp32":
                yield f"Size: {sizes[precision] / 1e6:.1f} MB, against {sizes['fp32'] / 1e6:.1f} in fp32"
            yield f"Speed: {self.speed()}"

    def speed(self) -> str:
        times, speed_up = self.report.figures["milliseconds"], self.report.speed_up
        if speed_up is None:
            return "not measured here"
        return (
            f"{times[self.mode]:.1f} ms a {self.report.figures['unit']}, "
            f"against {times['fp32']:.1f} in fp32: {speed_up:.2f}x"
        )

    def _layers(self) -> Iterator[str]:
        attempts = len(self.calibration["attempts"])
        yield f"{self.calibration['share']:.0%} of the work is in {self.precision}. Attempts: {attempts}."
        for name, stage in self.calibration["stages"].items():
            lowered = stage["layers"] - len(stage["raised"]) - len(stage["always_float"])
            method = f", ranges by {stage['method']}" if stage["method"] and lowered else ""
            yield f"{name}: {lowered} of {stage['layers']} layers, {stage['share']:.0%} of its work{method}"
            for title, key in (("Always float", "always_float"), ("Raised to float", "raised")):
                if stage[key] and lowered:
                    text = f"{title}: {', '.join(stage[key])}"
                    yield from textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")


def plot(sheet: Sheet) -> bytes:
    gated = [each for each in sheet.measures if each.limit is not None]
    stages = sheet.calibration.get("stages", {})
    # Not the user's own style. A $ in a name is not the start of a formula.
    with style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        heights = [len(gated) + 1, *([1.7 * len(stages) + 1] if stages else []), 2.6]
        figure = Figure(figsize=(8, 0.3 * sum(heights) + 2), dpi=110, layout="constrained")
        notice = textwrap.wrap(sheet.manifest.notice, 100)
        figure.suptitle("\n".join([sheet.title, sheet.place, *notice]), size=10, weight="bold")
        grid = figure.add_gridspec(len(heights), height_ratios=[height + 1.5 for height in heights])
        first, *middle, last = (figure.add_subfigure(grid[row]) for row in range(len(heights)))
        _measures(first.add_subplot(), gated)
        for part in middle:
            _layers(part.add_subplot(), sheet)
        size, speed = last.subplots(1, 2)
        figures = sheet.report.figures
        _pair(size, "Size, MB", {name: count / 1e6 for name, count in figures["bytes"].items()})
        ratio = f": {sheet.report.speed_up:.2f}x" if sheet.report.speed_up else ": not measured here"
        _pair(speed, f"ms a {figures['unit']}{ratio}", figures["milliseconds"])
        png = io.BytesIO()
        figure.savefig(png, format="png", backend="agg", metadata={"Software": PICTURE_MARK})
    return png.getvalue()


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def limit_of(measure: Measure) -> str:
    return "" if measure.limit is None else f"{measure.sign} {measure.limit:g}"


def _used(measure: Measure) -> float:
    """How much of its allowance a measure takes up: 1 is the limit, and anything past 2 is drawn as 2."""
    assert measure.limit is not None
    if measure.value is None:
        return 2.0
    if measure.sign == "<=":
        taken, allowed = measure.value, measure.limit
    elif isinstance(measure.value, int):  # A count of cases.
        taken, allowed = measure.limit, measure.value
    else:
        taken, allowed = 1 - measure.value, 1 - measure.limit
    return min(taken / allowed, 2.0) if allowed else 2.0 * (taken > 0)


def _measures(axes: Axes, measures: list[Measure]) -> None:
    _rows(axes, "Each measure against its limit", [RULES[each.name].title for each in measures])
    for row, each in enumerate(measures):
        colour = _BLUE if each.passed else _ORANGE
        axes.plot([0, _used(each)], [row] * 2, color=colour, lw=3, marker="o", markevery=[1], clip_on=False)
        text = f"{number(each.value)}  ({limit_of(each)}){'' if each.passed else '  FAILED'}"
        axes.text(2.08, row, text, va="center", color="black" if each.passed else _ORANGE)
    axes.axvline(1, color="black", lw=1)
    axes.set_xlim(0, 2)
    axes.set_xticks([0, 1, 2], ["best", "limit", "twice as far, or more"])


def _layers(axes: Axes, sheet: Sheet) -> None:
    stages = sheet.calibration["stages"]
    _rows(axes, f"Each stage's work in {sheet.precision} (blue) and in float (grey)", list(stages))
    for row, stage in enumerate(stages.values()):
        axes.barh(row, 1, 0.5, color=_GREY)
        axes.barh(row, stage["share"], 0.5, color=_BLUE)
        names = stage["raised"] + stage["always_float"]
        shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
        text = f"{len(names)} of {stage['layers']} layers in float"
        listed = textwrap.wrap(shown, 62, max_lines=2, placeholder=" ...")
        axes.text(1.03, row, "\n".join([text, *listed]), va="center", size=7.5)
    axes.set_xlim(0, 1)
    axes.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])


def _pair(axes: Axes, title: str, values: dict[str, float]) -> None:
    if not values:
        axes.set_title(title, loc="left", size=9, weight="bold")
        axes.set_axis_off()
        return
    _rows(axes, title, list(values))
    bars = axes.barh(range(len(values)), list(values.values()), 0.6, color=[_GREY, _BLUE])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlim=(0, 1.2 * max(values.values())), xticks=[])
    axes.spines["bottom"].set_visible(False)


def _rows(axes: Axes, title: str, names: list[str]) -> None:
    axes.set_title(title, loc="left", size=9, weight="bold")
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
