import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle
from radedge.bundle.folder import DEMO_DBT
from radedge.engines.torch import Torch
from radedge.execution.tracing import Span, Stage
from radedge_bench import archive, benchmark, chart, radformer, screen, tuned
from radedge_bench.contender import (
    Contender,
    Job,
    Program,
    Run,
)
from radedge_bench.figures import figures, lead
from radedge_bench.report import text_of
from radedge_bench.trials import LoadMeter, Trial, Trials
from support.models import scan


@pytest.fixture
def bench(cli, small_bundle, tmp_path, quick_bench):
    """On a cine loop whose first frame is blank."""
    blank, *frames = (Image.fromarray(pixels) for pixels in (0 * scan(), scan(0), scan(1)))
    blank.save(tmp_path / "cine.tif", save_all=True, append_images=frames)

    def run(*options):
        common = "--runs", 2, "--json", tmp_path / "bench.json"
        status, table, messages = cli("bench", small_bundle, tmp_path / "cine.tif", *common, *options)
        return status, table + messages, status < 2 and json.loads((tmp_path / "bench.json").read_text())

    return run


def test_every_timing_has_its_agreement_and_a_failed_peer_stops_nobody(bench, tmp_path, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no compiler\nwas found")

    monkeypatch.setattr(tuned, "tuned_engine", broken)
    files = "--chart", tmp_path / "a.png", "--trace", tmp_path / "trace.json"
    status, text, report = bench(
        "--device", "cpu", "--batch", 2, "--precision", "fp32", "--skip", "torch", *files
    )
    rows = report["contenders"]
    ours, peers = rows["radedge-openvino-fp32"], [rows["eager-fp32"], rows["onnxruntime-fp32"]]
    peers.append(rows["plain-openvino-fp32"])
    assert (status, report["frames"]) == (0, 2)
    assert report["complete"]
    assert report["as_published"]
    assert not report.keys() & ours.keys() - {"precision", "gate", "runs"}
    assert "Failed: compiled-fp32: RuntimeError: no compiler was found" in text
    assert ours["speed_up"] == pytest.approx(
        rows["eager-fp32"]["milliseconds"]["p50"] / ours["milliseconds"]["p50"]
    )
    assert f"{ours['speed_up']:.2f}x" in text
    assert ours["best_peer"]["speed_up"] == pytest.approx(
        min(p["milliseconds"]["p50"] for p in peers) / ours["milliseconds"]["p50"]
    )
    assert ours["fastest_peer"] == ours["best_peer"]
    assert ours["networks_alone"] == {
        "name": "eager-fp32",
        "speed_up": rows["eager-fp32"]["engines_ms"] / ours["engines_ms"],
    }
    for row in (ours, *peers):
        assert [row["agreement"][key] for key in ("same_class", "roi_iou", "word_overlap")] == [1, 1, 1]
        assert row["agrees"]
        assert list(row["frames_per_second"]) == ["1", "2"]
        assert 0 < row["outside_engines"] < 1
    assert [name for name, row in rows.items() if "start_up_seconds" in row] == ["radedge-openvino-fp32"]
    assert [name for name, stage in ours["stages"].items() if "floor_ms" in stage] == [
        "global",
        "local",
        "fusion",
    ]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    turns = [e["name"] for e in sorted(events, key=lambda e: e.get("ts", 0)) if e["name"] in rows]
    assert sorted(turns[:5]) == sorted(turns[5:])
    assert turns[0] != turns[5]
    defaults = rows["radedge-openvino-fp32-defaults"]
    assert defaults["as_published_lead"]["mean_speed_up"] == pytest.approx(
        defaults["milliseconds"]["mean"] / ours["milliseconds"]["mean"]
    )
    assert "p99" not in text
    assert text.index("the fastest that agrees with FP32") < text.index("ms a frame")
    assert "other programs used 50% of the CPU" in text_of(report | {"other_load": 0.5})
    assert "other programs" not in text_of(report | {"other_load": 0.01})
    chart.draw([report], tmp_path / "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_on_a_gpu_stages_come_from_further_runs_and_absent_peers_are_listed(bench, simulator, monkeypatch):
    monkeypatch.setattr(Torch, "describe", lambda *_: "")
    monkeypatch.setattr(benchmark, "_without_cuda_provider", lambda: "No provider.")
    options = "--only", "tensorrt-fp32,onnxruntime", "--skip", "defaults", "--batch", 1, "--start-up", "none"
    status, text, report = bench("--device", "cuda", *options)
    ours = report["contenders"]["radedge-tensorrt-fp32"]
    assert (status, ours["runs"], report["reference"]) == (0, 2, "radedge-tensorrt-fp32")
    assert "Missing: onnxruntime-fp32: No provider." in text
    assert (next(iter(ours["stages"])), simulator.calls["stamp"]) == ("flag_blank", len(ours["stages"]) + 1)
    assert "peak_gpu_mib" in ours


def timed(name, times, answer=None):
    return Trial(Contender(*name.split("-")), runs=[Run(0, seconds, answer, []) for seconds in times])


def test_a_speed_up_is_over_the_rounds_that_both_ran():
    found = lead(timed("a-fp32", [10, 1, 1, 10]), timed("b-fp32", [20]))
    assert found["speed_up"] == 2
    assert "interval" not in found


def test_an_interval_is_of_paired_rounds_so_that_inputs_of_any_size_leave_it_narrow():
    sizes = [1, 30, 2, 50, 4, 9, 70, 3]
    steady = lead(timed("a-fp32", sizes), timed("b-fp32", [3 * size for size in sizes]))
    assert steady["interval"] == steady["mean_interval"] == pytest.approx([3, 3])
    uneven = lead(timed("a-fp32", [1] * 7 + [9]), timed("b-fp32", [4] * 8))
    assert (uneven["speed_up"], uneven["mean_speed_up"], uneven["least"]) == (4, 2, 4 / 9)
    assert uneven["mean_interval"][0] < 2 < uneven["mean_interval"][1]


def test_the_fastest_peer_is_told_from_the_fastest_that_agrees(small_bundle):
    with radedge.load(small_bundle, "cpu", as_published=True) as model:
        right = model(scan())
    wrong = replace(right, probabilities=np.roll(right.probabilities, 1))
    trials = Trials(Program, Job(None, "cpu", 1, ["frame"]), [], None)
    trials.all = [
        timed("eager-fp32", [8], right),
        timed("nncf-fp16", [6], wrong),
        timed("radedge-int8", [2], right),
    ]
    trials.choose_reference(1)
    rows = figures(trials, Bundle.open(small_bundle), {})["contenders"]
    assert "probability_shift" in rows["nncf-fp16"]["limits_failed"]
    leads = [rows["radedge-int8"][key] for key in ("fastest_peer", "fastest_agreeing_peer")]
    assert [(each["name"], each["speed_up"]) for each in leads] == [("nncf-fp16", 3), ("eager-fp32", 4)]
    assert "best_peer" not in rows["radedge-int8"]


def test_a_side_windows_early_exit_is_timed_and_has_no_floor(small_bundle):
    ours, trials = timed("radedge-fp32", [2]), Trials(Program, Job(None, "cpu", 1, ["frame"]), [], None)
    ours.runs[0].spans.append(Span(Stage("fusion.early", (("global_pooled", (1, 8)),)), 0, 1))
    ours.traced, trials.all = ours.runs, [ours]
    (row,) = figures(trials, Bundle.open(small_bundle), {"fp32": 1, "bytes": 1})["contenders"].values()
    assert row["stages"] == {"fusion.early": {"ms": 1000}}


def test_the_load_of_other_programs_leaves_out_the_benchmarks_own(monkeypatch):
    now = {"own": 5, "all": 100, "idle": 900}
    process = SimpleNamespace(cpu_times=lambda: (now["own"], 0, 0, 0), children=lambda recursive: [])
    monkeypatch.setattr("psutil.Process", lambda: process)
    monkeypatch.setattr(
        "psutil.cpu_times", lambda: SimpleNamespace(user=now["all"], nice=0, system=0, idle=now["idle"])
    )
    meter = LoadMeter()
    now |= {"own": 605, "all": 1000, "idle": 1000}
    assert meter.share() == pytest.approx(0.3)


def test_the_whole_screen_command_is_timed_on_volumes_that_are_no_duplicates(tmp_path):
    archive.write_sample(tmp_path / "a.dcm", "screen")
    report = screen.time_screen(
        DEMO_DBT, [tmp_path / "a.dcm"], 3, ["--device", "cpu", "--workers", "0", "--any-image"]
    )
    assert (report["volumes"], report["slices"], report["device"]) == (3, 3, "cpu")
    assert report["pictures"] == report["findings"] > 0
    assert report["peak_host_mib"]["command"] > 20


def test_a_contender_stops_at_its_budget(bench):
    _, _, report = bench("--device", "cpu", "--only", "onnxruntime", "--budget", 0, "--batch", 1)
    assert report["contenders"]["onnxruntime-fp32"]["runs"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--only", "egaer"), "eager-fp32, compiled-fp32"),
        (("--skip", "all"), "No contender is left"),
        (("--batch", 0), "Choose from 1 to"),
        (("--chart", "a.gif"), "PNG or SVG"),
    ],
)
def test_a_wrong_option_is_refused_before_any_timing(bench, options, message):
    status, text, _ = bench("--device", "cpu", *options)
    assert status == 2
    assert message in text


def test_a_slow_or_dead_process_puts_out_only_its_contender(small_bundle, tmp_path):
    Image.fromarray(scan()).save(tmp_path / "a.png")
    frames, _ = radformer.Ultrasound().inputs(lambda frame: None, [tmp_path], 1)
    job = Job(small_bundle, "cpu", 1, frames)
    trials = Trials(radformer.RadFormerProgram, job, [Contender("radedge", "fp32", "openvino")] * 2, None)
    try:
        trials.get_ready(0)
        assert all("--patience" in each.failure for each in trials.all)
        trials.get_ready(None)
        dead, alive = trials.all
        dead.worker._process.kill()
        trials.time_runs(2, 1, None, lambda: None)
    finally:
        trials.close()
    assert "died" in dead.failure
    assert (len(dead.runs), len(alive.runs)) == (0, 2)
    assert alive.figures["peak_host_mib"] > 20


def test_radedges_own_process_pays_for_no_peer():
    code = "import sys, radedge_bench.radformer, radedge_bench.dbt; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"torch", "onnx", "onnxruntime", "openvino"} & set(imported.stdout.split())
