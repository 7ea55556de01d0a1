"""From the trials, however far they have come, to the figures and the trace."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from radedge.bundle import Bundle
from radedge.engines.static import StaticGraph
from radedge.execution.tracing import Span, Stage
from radedge.system.files import create
from radedge_bench.contender import EAGER, OURS, TUNED, Contender, Json, Workload, without_decision
from radedge_bench.dbt import Tomosynthesis
from radedge_bench.radformer import Ultrasound
from radedge_bench.trials import Trial, Trials
from radedge_calibration.measures import COUNTS, failures_of, judge

WORKLOADS: dict[str, Workload] = {"radformer": Ultrasound(), "dbt": Tomosynthesis()}  # By pipeline.

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}
_FEWEST_FOR_INTERVAL, _RESAMPLES = 5, 2000


class Cost(NamedTuple):
    operations: int
    """Multiplications and additions in convolutions and matrix products, as the graph is written."""
    weights: int
    ends: int
    """The elements of its inputs and outputs, which are always FP32."""

    def bytes_in(self, precision: str) -> int:
        """The least that must cross memory, if every value in between stayed in a cache."""
        return self.weights * _BYTES[precision] + 4 * self.ends


@cache
def cost_of(path: Path, stage: Stage) -> Cost:
    graph, operations, weights = StaticGraph(onnx.load(path), dict(stage.inputs or ())), 0, set()
    for node in graph.nodes:
        if node.kind in ("Conv", "Gemm", "MatMul"):
            first, second = (graph.shapes[name] for name in node.inputs[:2])
            terms = math.prod(second[1:]) if node.kind == "Conv" else first[-1]
            operations += 2 * terms * math.prod(graph.shapes[node.outputs[0]])
            weights |= graph.constants.keys() & node.inputs
    sizes = (
        sum(math.prod(graph.shapes[n]) for n in names) for names in (weights, graph.inputs + graph.outputs)
    )
    return Cost(operations, *sizes)


def figures(trials: Trials, bundle: Bundle, peaks: Mapping[str, float]) -> Json:
    workload = WORKLOADS[bundle.manifest.pipeline]
    rows = {each.contender: _row(each, bundle, peaks) for each in trials.all}
    timed = {each.contender: each for each in trials.all if each.runs}
    for contender, each in timed.items():
        rows[contender] |= workload.figures(each.runs)
        if contender.defaults:  # It sees more of each input than the baseline, so its answers may differ.
            rows[contender]["declined"] = sum(run.answer is None for run in each.runs)
        elif trials.reference:
            rows[contender] |= _agreement(workload, bundle, each, trials.reference[1])
    baseline = next((contender for contender in timed if contender.kind == EAGER), None)
    peers = [contender for contender in timed if contender.kind != OURS]
    for contender, each in timed.items():
        row = rows[contender]
        if baseline:
            row["eager"] = lead(each, timed[baseline])
            row["speed_up"] = row["eager"]["speed_up"]
        if contender.kind != OURS:
            continue
        leads = {peer: lead(each, timed[peer]) for peer in peers}
        row |= _least("fastest_peer", leads)
        row |= _least("fastest_agreeing_peer", {p: leads[p] for p in peers if rows[p].get("agrees")})
        row |= _least("best_peer", {p: leads[p] for p in peers if p.precision == contender.precision})
        if contender.defaults and (alike := timed.get(contender._replace(defaults=False))):
            row["as_published_lead"] = lead(alike, each)
        elif contender.precision != "fp32" and (exact := timed.get(contender._replace(precision="fp32"))):
            row["fp32"] = lead(each, exact)
        pytorch = [peer for peer in peers if peer.kind in (EAGER, *TUNED) and "engines_ms" in rows[peer]]
        if ours := row.get("engines_ms"):
            alone = {p: {"name": p.name, "speed_up": rows[p]["engines_ms"] / ours} for p in pytorch}
            row |= _least("networks_alone", alone)
    return {
        "reference": trials.reference and trials.reference[0],
        "other_load": trials.other_load,
        "peak_rates": dict(peaks),
        "contenders": {contender.name: row for contender, row in rows.items()},
    }


def lead(each: Trial, other: Trial) -> Json:
    """How many times as fast ``each`` is, over the rounds that both ran: a round has one input for all.

    The 95% intervals come from resampling whole rounds, so that the machine's drift cancels.
    """
    pairs = np.array(
        [(theirs.seconds, ours.seconds) for ours, theirs in zip(each.runs, other.runs, strict=False)]
    )
    found: Json = {"name": other.contender.name, "least": float(np.divide(*pairs.T).min())}
    drawn = np.random.default_rng(0).choice(pairs, (_RESAMPLES, len(pairs)))
    for prefix, centre in (("", np.median), ("mean_", np.mean)):
        found[f"{prefix}speed_up"] = float(np.divide(*centre(pairs, axis=0)))
        if len(pairs) >= _FEWEST_FOR_INTERVAL:
            ratios = np.divide(*centre(drawn, axis=1).T)
            found[f"{prefix}interval"] = np.percentile(ratios, [2.5, 97.5]).tolist()
    return found


def chrome_trace(trials: Trials) -> Json:
    """A row for each contender. Their processes share a clock."""
    events: list[Json] = []
    for row, each in enumerate(trials.all, 1):
        events.append({"ph": "M", "pid": row, "name": "process_name", "args": {"name": each.contender.name}})
        for run in {id(run): run for run in (*each.runs, *each.traced)}.values():
            spans = [Span(Stage(each.contender.name), run.start, run.seconds), *run.spans]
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


def _agreement(workload: Workload, bundle: Bundle, each: Trial, expected: list[Any]) -> Json:
    """A benchmark has too few inputs for the gate's least numbers of cases, so those limits are left out."""
    found = [run.answer for run in each.runs[: len(expected)]]
    values = workload.agreement(without_decision(bundle), found, expected[: len(found)])
    measured = {name: value for name, value in values.items() if value is not None and name not in COUNTS}
    failed = failures_of(judge(measured, {}))
    return {"agreement": dict(values), "limits_failed": failed, "agrees": not failed}


def _least(key: str, leads: Mapping[Contender, Json]) -> Json:
    """The peer over which radedge has the least lead, if there is any."""
    return {key: min(leads.values(), key=lambda each: each["speed_up"])} if leads else {}


def _row(each: Trial, bundle: Bundle, peaks: Mapping[str, float]) -> Json:
    contender = each.contender
    status = "missing" if contender.missing else "failed" if each.failure else "ok"
    row: Json = {"kind": contender.kind, "precision": contender.precision, "status": status}
    if status != "ok":
        row["reason"] = contender.missing or each.failure
    if each.runs:
        spent = [1e3 * run.seconds for run in each.runs]
        values = np.percentile(spent, [50, 90, 99, 100])
        times = dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))
        row |= {"runs": len(each.runs), "milliseconds": times | {"mean": float(np.mean(spent))}}
    if any(run.spans for run in each.traced):
        stages = dict.fromkeys(span.stage for run in each.traced for span in run.spans)
        row["stages"] = {
            name: {"ms": float(np.median(_spent(each, {stage for stage in stages if stage.name == name})))}
            for name in dict.fromkeys(stage.name for stage in stages)
        }
        inside = _spent(each, {stage for stage in stages if stage.inputs is not None})
        row["engines_ms"] = float(np.median(inside))
        # Run by run where the timed runs were traced, so that drift cancels.
        same_runs = each.traced[0] is each.runs[0]
        whole = [1e3 * run.seconds for run in each.runs] if same_runs else row["milliseconds"]["p50"]
        row["outside_engines"] = 1 - float(np.median(np.divide(inside, whole)))
        if contender.kind == OURS and contender.precision in peaks:
            _add_floors(row["stages"], each, bundle, peaks)
    return row | each.figures


def _spent(each: Trial, stages: set[Stage]) -> list[float]:
    """Milliseconds in each traced run."""
    return [1e3 * sum(span.seconds for span in run.spans if span.stage in stages) for run in each.traced]


def _add_floors(stages: Json, each: Trial, bundle: Bundle, peaks: Mapping[str, float]) -> None:
    """For a whole run, in which an engine may be called many times and at several shapes."""
    precision, files = each.contender.precision, bundle.manifest.variants["fp32"].graphs
    # A side window's early exit is only part of a graph, so it has no floor.
    engines = Counter(span.stage for run in each.traced for span in run.spans if span.stage.name in files)
    for stage, calls in engines.items():
        try:
            cost, row = cost_of(bundle.path / files[stage.name], stage), stages[stage.name]
        except ValueError:  # An imported detector whose shapes cannot be followed has no floor.
            continue
        parts: dict[str, float] = {"operations": cost.operations, "bytes": cost.bytes_in(precision)}
        parts["floor_ms"] = 1e3 * max(cost.operations / peaks[precision], parts["bytes"] / peaks["bytes"])
        row |= {key: row.get(key, 0) + value * calls / len(each.traced) for key, value in parts.items()}
