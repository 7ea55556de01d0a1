"""From the trials, however far they have come, to the figures, their table and the trace."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from radedge.bundle import Bundle
from radedge.cli.terminal import printable
from radedge.engines.graphs import StaticGraph
from radedge.execution.tracing import Span, Stage
from radedge.system.files import create
from radedge_bench.contender import (
    EAGER,
    OURS,
    TUNED,
    Contender,
    Json,
    Workload,
)
from radedge_bench.dbt import Tomosynthesis
from radedge_bench.radformer import Ultrasound
from radedge_bench.trials import Trial, Trials

WORKLOADS: dict[str, Workload] = {"radformer": Ultrasound(), "dbt": Tomosynthesis()}  # By pipeline.

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}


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
    baseline = next((contender for contender in timed if contender.kind == EAGER), None)
    for contender, each in timed.items():
        row = rows[contender]
        if trials.reference:
            agreed = workload.agreement([run.answer for run in each.runs], trials.reference[1])
            row["agreement"] = {key: value if math.isfinite(value) else None for key, value in agreed.items()}
        row |= workload.rates([run.seconds for run in each.runs])
        if baseline:
            row["speed_up"] = trials.speed_up(each, timed[baseline])
        if contender.kind == OURS:
            peers = [other for other in timed if other.kind != OURS]
            leads = {peer: trials.speed_up(each, timed[peer]) for peer in peers}
            row |= _least("best_peer", {p: leads[p] for p in peers if p.precision == contender.precision})
            row |= _least("fastest_peer", leads)
            pytorch = [peer for peer in peers if peer.kind in (EAGER, *TUNED) and "engines_ms" in rows[peer]]
            if ours := row.get("engines_ms"):
                row |= _least("networks_alone", {peer: rows[peer]["engines_ms"] / ours for peer in pytorch})
    return {
        "reference": trials.reference and trials.reference[0],
        "peak_rates": dict(peaks),
        "contenders": {contender.name: row for contender, row in rows.items()},
    }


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


def text_of(report: Json) -> str:
    machine, unit, workload = report["machine"], report["unit"], workload_of(report)
    timed = {name: row for name, row in report["contenders"].items() if "milliseconds" in row}
    ours = f"radedge-{report['engine']}-{report['precision']}"
    parts = [
        [
            *([report["notice"]] if "notice" in report else []),
            f"{machine['gpu'] or machine['cpu']}; {machine['engine']}; {machine['baseline']}",
            f"{report['runs']} interleaved runs on {report[f'{unit}s']} {unit}(s)",
        ],
        _grid(
            f"ms a {unit}",
            {name: _timing(row, report["runs"]) | agreement_of(row, workload) for name, row in timed.items()},
        ),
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


def agreement_of(row: Json, workload: Workload) -> dict[str, str]:
    if not (agreed := row.get("agreement")):
        return {}
    apart = agreed["largest_logit_difference"]
    return workload.agreement_cells(agreed) | {"logits": "overflow" if apart is None else f"{apart:.0e}"}


def _least(key: str, leads: Mapping[Contender, float]) -> Json:
    """The peer over which radedge has the least lead, if there is any."""
    peer = min(leads, key=leads.__getitem__, default=None)
    return {key: {"name": peer.name, "speed_up": leads[peer]}} if peer else {}


def _row(each: Trial, bundle: Bundle, peaks: Mapping[str, float]) -> Json:
    contender = each.contender
    status = "missing" if contender.missing else "failed" if each.failure else "ok"
    row: Json = {"kind": contender.kind, "precision": contender.precision, "status": status}
    if status != "ok":
        row["reason"] = contender.missing or each.failure
    if each.runs:
        values = np.percentile([1e3 * run.seconds for run in each.runs], [50, 90, 99, 100])
        times = dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))
        row |= {"runs": len(each.runs), "milliseconds": times}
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
    engines = Counter(span.stage for run in each.traced for span in run.spans if span.stage.inputs)
    for stage, calls in engines.items():
        try:
            cost, row = cost_of(bundle.path / files[stage.name], stage), stages[stage.name]
        except ValueError:  # An imported detector whose shapes cannot be followed has no floor.
            continue
        parts: dict[str, float] = {"operations": cost.operations, "bytes": cost.bytes_in(precision)}
        parts["floor_ms"] = 1e3 * max(cost.operations / peaks[precision], parts["bytes"] / peaks["bytes"])
        row |= {key: row.get(key, 0) + value * calls / len(each.traced) for key, value in parts.items()}


def _timing(row: Json, runs: int) -> dict[str, str]:
    cells = {key: number(value) for key, value in row["milliseconds"].items()}
    cells["runs"] = str(row["runs"]) if row["runs"] < runs else ""
    cells["vs eager"] = f"{row['speed_up']:.2f}x" if "speed_up" in row else ""
    cells["vs peer"], cells["vs any"] = _lead(row, "best_peer"), _lead(row, "fastest_peer")
    return cells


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
    if "speed_up" in row:
        peer = row.get("best_peer") or row.get("fastest_peer")
        against = f", {peer['speed_up']:.2f}x {peer['name']}" if peer else ""
        yield f"Speed-up of {ours} at p50: {row['speed_up']:.2f}x eager PyTorch{against}"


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
