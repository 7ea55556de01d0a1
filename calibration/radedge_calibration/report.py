"""A gate's report, as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from radedge.bundle.manifest import Manifest, Report
from radedge_calibration.measures import RULES, Measure


def failures_of(measures: Sequence[Measure]) -> list[str]:
    return [measure.name for measure in measures if not measure.passed]


def mode_of(precision: str, region: bool) -> str:
    return f"{precision} with the region" if region else precision


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def limit_of(measure: Measure) -> str:
    return "" if measure.limit is None else f"{measure.sign} {measure.limit:g}"


@dataclass(frozen=True)
class Sheet:
    """All that the table and the plot show."""

    manifest: Manifest
    precision: str
    calibration: Mapping[str, Any]
    report: Report
    region: bool = False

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
        if (variant := self.manifest.variants.get(precision)) and variant.second_look and "bytes" in figures:
            yield f"A frame whose two best logits are within {variant.second_look:g} runs again in fp32."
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
