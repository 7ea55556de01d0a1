import json
import subprocess
import sys

import pytest
from PIL import Image

from radedge.bundle import Bundle
from radedge.bundle.folder import DEMO_DBT
from radedge.engines.torch import Torch
from radedge_bench import archive, benchmark, chart, radformer, screen, tuned
from radedge_bench.contender import (
    Contender,
    Job,
    Program,
    Run,
)
from radedge_bench.report import figures
from radedge_bench.trials import Trials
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
    status, text, report = bench("--device", "cpu", "--batch", 2, "--skip", "torch", *files)
    rows = report["contenders"]
    ours, peers = rows["radedge-openvino-fp32"], [rows["eager-fp32"], rows["onnxruntime-fp32"]]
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
        assert [row["agreement"][key] for key in ("same_class", "same_box", "shared_words")] == [1, 1, 1]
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
    assert sorted(turns[:3]) == sorted(turns[3:])
    assert turns[0] != turns[3]
    chart.draw([report], tmp_path / "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_on_a_gpu_stages_come_from_further_runs_and_absent_peers_are_listed(bench, simulator, monkeypatch):
    monkeypatch.setattr(Torch, "describe", lambda *_: "")
    monkeypatch.setattr(benchmark, "_without_cuda_provider", lambda: "No provider.")
    options = "--only", "tensorrt-fp32,onnxruntime", "--batch", 1, "--start-up", "none"
    status, text, report = bench("--device", "cuda", *options)
    ours = report["contenders"]["radedge-tensorrt-fp32"]
    assert (status, ours["runs"], report["reference"]) == (0, 2, "radedge-tensorrt-fp32")
    assert "Missing: onnxruntime-fp32: No provider." in text
    assert (next(iter(ours["stages"])), simulator.calls["stamp"]) == ("flag_blank", len(ours["stages"]) + 1)
    assert "peak_gpu_mib" in ours


def test_a_speed_up_is_over_the_inputs_that_both_reached():
    trials = Trials(
        Program, Job(None, "cpu", 1, ["large", "small", "small"]), [Contender("a", "fp32")] * 2, None
    )
    ours, stopped = trials.all
    ours.runs, stopped.runs = ([Run(0, s, None, []) for s in times] for times in ([10, 1, 1, 10], [20]))
    assert trials.speed_up(ours, stopped) == 2


def test_a_precision_that_no_peer_has_is_compared_with_the_fastest(small_bundle):
    contenders = [
        Contender("graphs", "fp32"),
        Contender("compiled", "fp16"),
        Contender("radedge", "int8", "native"),
    ]
    trials = Trials(Program, Job(None, "cpu", 1, ["frame"]), contenders, None)
    for each, seconds in zip(trials.all, (8, 6, 2), strict=True):
        each.runs = [Run(0, seconds, None, [])]
    ours = figures(trials, Bundle.open(small_bundle), {})["contenders"]["radedge-native-int8"]
    assert ours["fastest_peer"] == {"name": "compiled-fp16", "speed_up": 3}
    assert "best_peer" not in ours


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
