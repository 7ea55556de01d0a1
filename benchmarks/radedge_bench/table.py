"""A report as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from radedge.cli.terminal import printable

Json = Mapping[str, Any]


def text_of(report: Json) -> str:
    machine, unit = report["machine"], report["unit"]
    timed = {name: row for name, row in report["contenders"].items() if "milliseconds" in row}
    ours = f"radedge-{report['engine']}-{report['precision']}"
    parts = [
        [
            *([report["notice"]] if "notice" in report else []),
            f"{machine['gpu'] or machine['cpu']}; {machine['engine']}; {machine['baseline']}",
            f"{report['runs']} interleaved runs on {report[f'{unit}s']} {unit}(s)",
        ],
        _grid(f"ms a {unit}", {name: _timing(row, report["runs"]) for name, row in timed.items()}),
        _grid("", {name: _footprint(row) for name, row in timed.items()}),
        _grid(ours, {name: _stage(row) for name, row in timed.get(ours, {}).get("stages", {}).items()}),
        list(_notes(report, ours)),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.3f}"


def is_ungated(row: Json) -> bool:
    return row.get("gate", "passed") not in ("passed", "reference")


def agreement_of(row: Json) -> dict[str, str]:
    if not (agreed := row.get("agreement")):
        return {}
    if "same_findings" in agreed:
        extra = agreed["findings"] - agreed["same_findings"]
        cells = {
            "same findings": f"{agreed['same_findings']}/{agreed['baseline_findings']}",
            "others": str(extra),
            "same class": str(agreed["same_class"]),
        }
    else:
        keys = {"same class": "same_class", "box": "same_box", "words": "shared_words"}
        cells = {label: f"{agreed[key]:.0%}" for label, key in keys.items()}
    apart = agreed["largest_logit_difference"]
    return cells | {"logits": "overflow" if apart is None else f"{apart:.0e}"}


def _timing(row: Json, runs: int) -> dict[str, str]:
    cells = {key: number(value) for key, value in row["milliseconds"].items()}
    cells["runs"] = str(row["runs"]) if row["runs"] < runs else ""
    cells["vs eager"] = f"{row['speed_up']:.2f}x" if "speed_up" in row else ""
    cells["vs peer"], cells["vs any"] = _lead(row, "best_peer"), _lead(row, "fastest_peer")
    return cells | agreement_of(row)


def _lead(row: Json, key: str) -> str:
    return f"{row[key]['speed_up']:.2f}x" if key in row else ""


def _footprint(row: Json) -> dict[str, str]:
    cells = {"engines ms": "", "vs PyTorch": _lead(row, "networks_alone"), "outside": ""}
    if "engines_ms" in row:
        cells |= {"engines ms": number(row["engines_ms"]), "outside": f"{row['outside_engines']:.1%}"}
    cells |= {f"/s batch {batch}": number(rate) for batch, rate in row.get("frames_per_second", {}).items()}
    if "volumes_an_hour" in row:
        cells["volumes/h"] = f"{row['volumes_an_hour']:,.1f}"
    keys = {"start-up s": "start_up_seconds", "host MiB": "peak_host_mib", "GPU MiB": "peak_gpu_mib"}
    return cells | {label: number(row[key]) if row.get(key) else "" for label, key in keys.items()}


def _stage(stage: Json) -> dict[str, str]:
    cells = {"ms": number(stage["ms"])}
    if "floor_ms" in stage:
        cells |= {"G operations": number(stage["operations"] / 1e9), "MB": number(stage["bytes"] / 1e6)}
        cells |= {"floor ms": number(stage["floor_ms"]), "of peak": f"{stage['floor_ms'] / stage['ms']:.0%}"}
    return cells


def _notes(report: Json, ours: str) -> Iterator[str]:
    if rates := dict(report["peak_rates"]):
        memory = f"memory {number(rates.pop('bytes') / 1e9)} GB/s"
        yield "Peak rates: " + ", ".join(
            [*(f"{k} {number(v / 1e9)} Gop/s" for k, v in rates.items()), memory]
        )
    if "region" in report:
        yield f"Searched: {'the breast' if report['region'] else 'whole slices'}, stride {report['stride']}"
    if alone := report.get("seconds_alone"):
        yield "Seconds for the first volume, each part alone: " + ", ".join(
            f"{k} {s:.2f}" for k, s in alone.items()
        )
    if report["reference"]:
        yield f"Agreement is with {report['reference'].replace('tf32', 'fp32')}."
    for name, row in report["contenders"].items():
        if row["status"] != "ok":
            yield f"{row['status'].capitalize()}: {name}: {row['reason']}"
        elif is_ungated(row):
            yield f"A timing only: {name} has not passed its gate ({row['gate']})."
    row = report["contenders"].get(ours, {})
    if peer := row.get("networks_alone"):
        yield f"The networks alone, against PyTorch's best: {peer['speed_up']:.2f}x {peer['name']}"
    if "speed_up" in report:
        peer = row.get("best_peer") or row.get("fastest_peer")
        against = f", {peer['speed_up']:.2f}x {peer['name']}" if peer else ""
        yield f"Speed-up of {ours} at p50: {report['speed_up']:.2f}x eager PyTorch{against}"


def _grid(corner: str, rows: Mapping[str, Mapping[str, str]]) -> Sequence[str]:
    """A column that is empty throughout is left out."""
    fullest = sorted(rows.values(), key=len, reverse=True)
    columns = [
        key for key in dict.fromkeys(k for row in fullest for k in row) if any(r.get(key) for r in fullest)
    ]
    table = [
        [corner, *columns],
        *([name, *(row.get(key, "") for key in columns)] for name, row in rows.items()),
    ]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in table
    ]
    return lines if columns else []
