"""From a contest, however far it has come, to the figures and the trace."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from radedge.bundle import Bundle
from radedge.execution.tracing import Span, Stage
from radedge.system.files import create
from radedge_bench import dbt, radformer
from radedge_bench.contest import Contender, Contest
from radedge_bench.floor import cost_of
from radedge_bench.lineup import EAGER, OURS, TUNED, Entry
from radedge_calibration.timing import Laps

Json = dict[str, Any]


def figures(contest: Contest, bundle: Bundle, chosen: Entry, peaks: Mapping[str, float]) -> Json:
    """``chosen`` is the radedge that the summary is about."""
    is_dbt = bundle.manifest.pipeline == "dbt"
    rows = {each.entry: _row(each, bundle, peaks) for each in contest.contenders}
    timed = {each.entry: each for each in contest.contenders if each.laps}
    baseline = next((entry for entry in timed if entry.kind == EAGER), None)
    for entry, each in timed.items():
        row = rows[entry]
        if contest.reference:
            agreement = dbt.agreement if is_dbt else radformer.agreement
            agreed = agreement([lap.answer for lap in each.laps], contest.reference[1])
            row["agreement"] = {key: value if math.isfinite(value) else None for key, value in agreed.items()}
        if is_dbt:
            row["volumes_an_hour"] = 3600 / float(np.mean([lap.seconds for lap in each.laps]))
        if baseline:
            row["speed_up"] = contest.speed_up(each, timed[baseline])
        if entry.kind == OURS:
            peers = [other for other in timed if other.kind != OURS]
            leads = {peer: contest.speed_up(each, timed[peer]) for peer in peers}
            row |= _least("best_peer", {p: leads[p] for p in peers if p.precision == entry.precision})
            row |= _least("fastest_peer", leads)
            pytorch = [peer for peer in peers if peer.kind in (EAGER, *TUNED) and "engines_ms" in rows[peer]]
            if ours := row.get("engines_ms"):
                row |= _least("networks_alone", {peer: rows[peer]["engines_ms"] / ours for peer in pytorch})
    pair = {"researcher" if is_dbt else "eager PyTorch": baseline, OURS: chosen}
    summed_up = {name: rows[entry] for name, entry in pair.items() if entry in timed and entry}
    return {
        **{
            key: {name: row[key] for name, row in summed_up.items()}
            for key in ("milliseconds", *["volumes_an_hour"] * is_dbt)
        },
        **{
            k: v
            for k, v in summed_up.get(OURS, {}).items()
            if k in ("speed_up", "agreement", "seconds_alone")
        },
        "reference": contest.reference and contest.reference[0],
        "peak_rates": dict(peaks),
        "contenders": {entry.name: row for entry, row in rows.items()},
    }


def _least(key: str, leads: Mapping[Entry, float]) -> Json:
    """The peer over which radedge has the least lead, if there is any."""
    peer = min(leads, key=leads.__getitem__, default=None)
    return {key: {"name": peer.name, "speed_up": leads[peer]}} if peer else {}


def _row(each: Contender, bundle: Bundle, peaks: Mapping[str, float]) -> Json:
    entry = each.entry
    status = "missing" if entry.missing else "failed" if each.failure else "ok"
    row: Json = {"kind": entry.kind, "precision": entry.precision, "status": status}
    if status != "ok":
        row["reason"] = entry.missing or each.failure
    if each.laps:
        times = Laps[None]([lap.seconds for lap in each.laps]).milliseconds()
        row |= {"runs": len(each.laps), "milliseconds": times}
    if any(lap.spans for lap in each.traced):
        stages = dict.fromkeys(span.stage for lap in each.traced for span in lap.spans)
        row["stages"] = {
            name: {"ms": float(np.median(_spent(each, {stage for stage in stages if stage.name == name})))}
            for name in dict.fromkeys(stage.name for stage in stages)
        }
        inside = _spent(each, {stage for stage in stages if stage.inputs is not None})
        row["engines_ms"] = float(np.median(inside))
        # Run by run where the timed runs were traced, so that drift cancels.
        same_runs = each.traced[0] is each.laps[0]
        whole = [1e3 * lap.seconds for lap in each.laps] if same_runs else row["milliseconds"]["p50"]
        row["outside_engines"] = 1 - float(np.median(np.divide(inside, whole)))
        if entry.kind == OURS and entry.precision in peaks:
            _add_floors(row["stages"], each, bundle, peaks)
    return row | each.figures


def _spent(each: Contender, stages: set[Stage]) -> list[float]:
    """Milliseconds in each traced run."""
    return [1e3 * sum(span.seconds for span in lap.spans if span.stage in stages) for lap in each.traced]


def _add_floors(stages: Json, each: Contender, bundle: Bundle, peaks: Mapping[str, float]) -> None:
    """For a whole run, in which an engine may be called many times and at several shapes."""
    precision, files = each.entry.precision, bundle.manifest.variants["fp32"].graphs
    engines = Counter(span.stage for lap in each.traced for span in lap.spans if span.stage.inputs)
    for stage, calls in engines.items():
        try:
            cost, row = cost_of(bundle.path / files[stage.name], stage), stages[stage.name]
        except ValueError:  # An imported detector whose shapes cannot be followed has no floor.
            continue
        parts: dict[str, float] = {"operations": cost.operations, "bytes": cost.bytes_in(precision)}
        parts["floor_ms"] = 1e3 * max(cost.operations / peaks[precision], parts["bytes"] / peaks["bytes"])
        row |= {key: row.get(key, 0) + value * calls / len(each.traced) for key, value in parts.items()}


def chrome_trace(contest: Contest) -> Json:
    """A row for each contender. Their processes share a clock."""
    events: list[Json] = []
    for row, each in enumerate(contest.contenders, 1):
        events.append({"ph": "M", "pid": row, "name": "process_name", "args": {"name": each.entry.name}})
        for lap in {id(lap): lap for lap in (*each.laps, *each.traced)}.values():
            spans = [Span(Stage(each.entry.name), lap.start, lap.seconds), *lap.spans]
            events += [
                {"ph": "X", "pid": row, "tid": 0, "name": stage.name, "ts": 1e6 * start, "dur": 1e6 * seconds}
                for stage, start, seconds in spans
            ]
    return {"traceEvents": events}


def save(content: Json, path: Path) -> None:
    """Whole or not at all, so that a time-out leaves the last figures."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with create(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
