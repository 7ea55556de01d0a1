"""Draws reports, a panel each: python -m radedge_bench.chart CHART REPORT.json..."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path

import typer
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from radedge.core.frames import PICTURE_MARK
from radedge.errors import UsageError
from radedge_bench.contender import Json
from radedge_bench.report import is_ungated, number, workload_of

_OURS, _PEER, _INK = "#0072b2", "0.72", "0.25"
_STYLE = {"text.parse_math": False, "font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "radedge"}
_LABELS = {
    "eager": "Eager PyTorch",
    "graphs": "PyTorch, CUDA graphs",
    "compiled": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "plain": "OpenVINO",
    "nncf": "OpenVINO with NNCF",
    "ultralytics": "Ultralytics export",
    "openvino": "OpenVINO",
    "tensorrt": "TensorRT",
    "native": "its own kernels",
    "torch": "PyTorch",
}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"{path}: a chart is PNG or SVG. End its name with .png or .svg.")


def draw(reports: Sequence[Json], path: Path) -> None:
    heights = [0.24 * len(_timed(report)) + 0.75 for report in reports]
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(9, sum(heights) + 0.3), dpi=110, layout="constrained")
        ratios = {"height_ratios": [height - 0.5 for height in heights], "width_ratios": [5, 2.2]}
        for panel, report in zip(
            figure.subplots(len(reports), 2, squeeze=False, gridspec_kw=ratios), reports, strict=True
        ):
            _panel(report, *panel)
        notices = dict.fromkeys(report["notice"] for report in reports if "notice" in report)
        legend = "Bars are medians, and dots are means. Ratios are to eager PyTorch in the same run."
        if any(is_ungated(row) for report in reports for _, row in _timed(report)):
            legend += " † Has not passed its gate here."
        figure.supxlabel("\n".join([legend, *textwrap.wrap(" ".join(notices), 140)]), size=8, color=_INK)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Software": PICTURE_MARK} if path.suffix.lower() == ".png" else None)


def _timed(report: Json) -> list[tuple[str, Json]]:
    rows = [(name, row) for name, row in report["contenders"].items() if "milliseconds" in row]
    return sorted(rows, key=lambda pair: -pair[1]["milliseconds"]["p50"])


def _panel(report: Json, axes: Axes, beside: Axes) -> None:
    rows, machine, workload = _timed(report), report["machine"], workload_of(report)
    unit, scale = workload.time_unit
    longest = scale * max((row["milliseconds"][key] for _, row in rows for key in ("p50", "mean")), default=1)
    for y, (_, row) in enumerate(rows):
        median, ours = scale * row["milliseconds"]["p50"], row["kind"] == "radedge"
        axes.barh(y, median, 0.7, color=_OURS if ours else _PEER)
        axes.plot(scale * row["milliseconds"]["mean"], y, "o", color=_INK, markersize=3)
        cells = (
            (0.3, "right", f"{number(median)} {unit}"),
            (0.58, "right", f"{row['speed_up']:.1f}×" if "speed_up" in row else ""),
            (0.68, "left", {True: "yes", False: "no", None: ""}[row.get("agrees")]),
        )
        for x, side, text in cells:
            look = {"ha": side, "va": "center", "weight": "bold" if ours and side == "right" else "normal"}
            beside.text(x, y, text, look)
    beside.text(0.68, -0.6, "Agrees\nwith FP32", size=8, color=_INK, va="bottom")
    axes.set_yticks(range(len(rows)), [_label(name, row) for name, row in rows])
    axes.set(xlim=(0, 1.03 * longest), ylim=(len(rows) - 0.4, -0.6), xticks=[])
    beside.set_ylim(axes.get_ylim())
    beside.set_axis_off()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    where = machine["gpu"] or f"{machine['threads']} cores of {machine['cpu'].partition(' (')[0]}"
    axes.set_title(f"{workload.title}: {where}", loc="left", size=10, weight="bold")


def _label(name: str, row: Json) -> str:
    who = _LABELS.get(row["kind"]) or f"radedge on {_LABELS[name.split('-')[1]]}"
    safeguards = ", all safeguards" * name.endswith("-defaults")
    return f"{who}, {row['precision'].upper()}{safeguards}" + "†" * is_ungated(row)


def main(chart: Path, reports: list[typer.FileText]) -> None:
    """Draw the JSON reports of `radedge bench` in one chart."""
    draw([json.load(report) for report in reports], chart)


if __name__ == "__main__":
    typer.run(main)
