"""A benchmark's figures as text, with the ratios that matter most first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from radedge.cli.terminal import printable
from radedge_bench.contender import OURS, Json, Workload
from radedge_bench.figures import WORKLOADS
from radedge_bench.trials import BUSY
from radedge_calibration.measures import RULES

_FEWEST_RUNS = {
    "p50": 1,
    "mean": 1,
    "p90": 20,
    "p99": 100,
    "max": 1,
}  # With fewer, it is only the slowest run.
_LEADS = {
    "fastest_peer": "the fastest peer",
    "fastest_agreeing_peer": "the fastest that agrees with FP32",
    "eager": "eager PyTorch",
    "fp32": "radedge in FP32",
}


def text_of(report: Json) -> str:
    machine, unit = report["machine"], report["unit"]
    timed = {name: row for name, row in report["contenders"].items() if "milliseconds" in row}
    ours = f"radedge-{report['engine']}-{report['precision']}"
    parts = [
        [
            *([report["notice"]] if "notice" in report else []),
            f"{machine['gpu'] or machine['cpu']}; {machine['engine']}; {machine['baseline']}",
            f"{report['runs']} interleaved runs on {report[f'{unit}s']} {unit}(s)",
            *_warning(report),
        ],
        *(_leads(name, timed.get(name, {})) for name in (ours, f"{ours}-defaults")),
        _grid(f"ms a {unit}", {name: _timing(row, report["runs"]) for name, row in timed.items()}),
        list(_agreement(report, timed)),
        _grid("", {name: _footprint(row) for name, row in timed.items()}),
        _grid(ours, {name: _stage(row) for name, row in timed.get(ours, {}).get("stages", {}).items()}),
        list(_notes(report, ours)),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def workload_of(report: Json) -> Workload:
    return next(each for each in WORKLOADS.values() if each.unit == report["unit"])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.3f}"


def is_ungated(row: Json) -> bool:
    return row.get("gate", "passed") not in ("passed", "reference")


def _warning(report: Json) -> Iterator[str]:
    if report["other_load"] > BUSY:
        yield (
            f"Warning: other programs used {report['other_load']:.0%} of the CPU, so these times cannot be "
            "trusted. Run it again on an idle machine."
        )


def _leads(name: str, row: Json) -> Sequence[str]:
    rows = {
        f"against {title}": {
            "which is": row[key]["name"],
            "at p50": _ratio(row[key]),
            "on average": _ratio(row[key], "mean_"),
            "at worst": f"{row[key]['least']:.2f}x",
        }
        for key, title in _LEADS.items()
        if key in row
    }
    return _grid(name, rows)


def _ratio(lead: Json, prefix: str = "") -> str:
    interval = lead.get(f"{prefix}interval")
    return f"{lead[f'{prefix}speed_up']:.2f}x" + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def _timing(row: Json, runs: int) -> dict[str, str]:
    times = row["milliseconds"]
    cells = {key: number(times[key]) if row["runs"] >= least else "" for key, least in _FEWEST_RUNS.items()}
    cells["runs"] = str(row["runs"]) if row["runs"] < runs else ""
    cells["vs eager"] = _ratio(row["eager"]) if "eager" in row else ""
    looks = row["kind"] == OURS and row["precision"] != "fp32" and "second_looks" in row
    return cells | {"second looks": f"{row['second_looks']:.0%}" if looks else ""}


def _agreement(report: Json, timed: Mapping[str, Json]) -> Iterator[str]:
    columns = workload_of(report).agreement_columns
    rows = {
        name: {key: _measure(row["agreement"].get(key)) for key in columns}
        | {"agrees": "yes" if row["agrees"] else "no"}
        for name, row in timed.items()
        if "agreement" in row
    }
    if rows:
        yield from _grid(f"against {report['reference'].replace('tf32', 'fp32')}", rows)
        for key, meaning in columns.items():
            yield f"{key}: {meaning}. The gate's limit is {RULES[key].sign} {RULES[key].limit:g}."
        yield "agrees: it is within all of the gate's limits, apart from those on the number of cases."
        for name in rows:
            if failed := timed[name]["limits_failed"]:
                yield f"{name} fails {', '.join(failed)}."


def _measure(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"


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
    yield from workload_of(report).notes(report, report["contenders"].get(ours, {}))
    yield from _cost_of_defaults(report["contenders"].get(f"{ours}-defaults", {}))
    for name, row in report["contenders"].items():
        if row["status"] != "ok":
            yield f"{row['status'].capitalize()}: {name}: {row['reason']}"
        elif is_ungated(row):
            yield f"A timing only: {name} has not passed its gate ({row['gate']})."
    row = report["contenders"].get(ours, {})
    if peer := row.get("networks_alone"):
        yield f"The networks alone, against PyTorch's best: {peer['speed_up']:.2f}x {peer['name']}"
    yield "Brackets hold 95% intervals, which need at least five runs."
    if "speed_up" in row:
        peer = row.get("fastest_peer")
        against = f", {peer['speed_up']:.2f}x {peer['name']}" if peer else ""
        yield f"Speed-up of {ours} at p50: {row['speed_up']:.2f}x eager PyTorch{against}"


def _cost_of_defaults(row: Json) -> Iterator[str]:
    if cost := row.get("as_published_lead"):
        windows = f", with {row['windows_a_frame']:.2f} windows a frame" if "windows_a_frame" in row else ""
        yield f"On average the defaults take {_ratio(cost, 'mean_')} the time of --as-published{windows}."
    if row.get("declined"):
        yield f"The defaults declined {row['declined']} of {row['runs']} runs, which may have ended early."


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
