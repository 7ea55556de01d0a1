"""``radedge doctor --test`` passes a sound simulator, and catches each fault that is put into it."""

import json
import os
import sys
import time
from itertools import count

import numpy as np
import pytest

import radedge
from radedge.acceptance import checks, report, suites, timing
from radedge.bundle import Bundle
from radedge.bundle.folder import DEMO_ULTRASOUND
from radedge.engines.base import Target
from radedge.engines.selection import ENGINES
from radedge.errors import DeviceError, UnavailableError
from radedge.pipelines.dbt.cuda_steps import CudaDetection, CudaSlices
from radedge.pipelines.radformer.cuda_steps import CudaSteps
from support import bare, fake_tensorrt
from support.gpu_decoder import decoding_on
from support.places import real_gpu

PER_VARIANT = {"known answers", "changing sizes", "kernels"}


@pytest.fixture
def doctor(cli, tmp_path, monkeypatch):
    """Gives the exit status and the report."""
    monkeypatch.setattr(timing, "SECONDS", 0)

    def run(*arguments):
        status = cli("doctor", "--test", "-o", tmp_path / "report.json", *arguments)[0]
        return status, json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def quick(monkeypatch):
    """Leaves out the slowest check, which has tests of its own."""
    monkeypatch.setattr(checks, "every_kernel", lambda *_: "left out")


def named(written, status, **subject):
    return {
        row["check"]
        for row in written["checks"]
        if row["status"] == status and subject.items() <= row.items()
    }


def test_a_sound_gpu_passes_and_what_could_not_be_checked_is_named(
    simulator, doctor, small_bundle, monkeypatch
):
    monkeypatch.setattr(timing, "which", lambda name: None)
    status, written = doctor("--bundle", small_bundle)
    assert (status, written["status"]) == (0, "passed")
    assert written["gpu"]["sms"] == 8
    assert "all kernels" in named(written, "passed")
    assert named(written, "passed", precision="fp32") == PER_VARIANT
    assert named(written, "passed", precision="fp16") == {*PER_VARIANT, "overflow"}
    assert named(written, "measured") == {"latency", "memory"}
    assert named(written, "not checked") == {"GPU decoding", "power"}
    assert all(row["figures"]["gpu_mib"] > 0 for row in written["checks"] if row["check"] == "memory")


def test_a_hidden_overflow_fails_and_the_other_checks_go_on(simulator, doctor, small_bundle, quick):
    simulator.tensorrt.tamper = lambda outputs: [
        np.nan_to_num(each, False, 0, 0, 0) for each in outputs.values()
    ]
    status, written = doctor("--bundle", small_bundle)
    assert (status, written["status"]) == (1, "failed")
    assert named(written, "failed") == {"overflow"}
    assert named(written, "passed", precision="fp16") == PER_VARIANT


def test_wrong_answers_fail_and_a_missing_demo_is_not_checked(simulator, doctor, quick, monkeypatch):
    monkeypatch.setattr(report, "installed", lambda name: name == DEMO_ULTRASOUND)
    simulator.tensorrt.tamper = lambda outputs: outputs.get("channel_sum", np.zeros(1)).fill(1)
    status, written = doctor()
    assert status == 1
    assert named(written, "failed") == {"known answers"}
    assert not named(written, "passed", bundle=DEMO_ULTRASOUND)
    assert named(written, "not checked", bundle="demo-dbt") == {"bundle"}


def test_a_gpu_that_nothing_can_use_is_a_failure(simulator, doctor, small_bundle, quick, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    assert named(doctor("--bundle", small_bundle)[1], "failed") == {"any engine"}
    simulator.cuda_version = 12, 6
    assert "GPU" in named(doctor("--bundle", small_bundle, "--device", "cuda")[1], "failed")


def test_a_crash_leaves_a_report_that_names_the_check(simulator, doctor, small_bundle, monkeypatch):
    monkeypatch.setattr(checks, "every_kernel", lambda *_: sys.exit(139))
    _, written = doctor("--bundle", small_bundle)
    assert written["status"] == "incomplete"
    assert named(written, "running") == {"all kernels"}


@pytest.mark.parametrize(
    ("steps", "step", "buffer"),
    [
        (CudaSteps, "crop_release", "crop"),
        (CudaDetection, "ensemble", "found"),
        (CudaSlices, "cut_crops", "crop"),
    ],
)
def test_a_kernel_that_differs_from_the_host_is_named(simulator, monkeypatch, steps, step, buffer):
    monkeypatch.setattr(steps, step, lambda *_: None)
    monkeypatch.setattr(suites.radformer, "BINARISATIONS", ("otsu",))
    monkeypatch.setattr(suites.ULTRASOUND, "phantoms", suites.ULTRASOUND.phantoms[:2])
    with pytest.raises(DeviceError, match=f"the host differ in {buffer}"):
        checks.every_kernel(simulator)


def test_an_engine_that_a_cuda_graph_does_not_record_is_caught(simulator, small_bundle, monkeypatch):
    execute = fake_tensorrt.IExecutionContext.execute_async_v3
    monkeypatch.setattr(
        fake_tensorrt.IExecutionContext,
        "execute_async_v3",
        lambda context, stream: stream in simulator._captures or execute(context, stream),
    )
    with pytest.raises(DeviceError, match="another answer in a CUDA graph"):
        checks.kernels(Bundle.open(small_bundle), "fp32", Target(simulator, ENGINES["tensorrt"]))


def test_a_result_that_depends_on_earlier_frames_is_caught(simulator, small_bundle):
    with radedge.load(small_bundle, "cuda", as_published=True) as model:
        runs = count()
        simulator.tensorrt.tamper = lambda outputs: outputs.get("attention", np.zeros(1)).fill(next(runs))
        with pytest.raises(DeviceError, match="another attention"):
            checks.changing_sizes(model)


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda number, values: values, "passed"),
        (lambda number, values: values * (number != 2), "failed"),  # Silent zeros, at one depth only.
        (lambda number, values: ..., "failed"),  # It claims success and writes nothing.
    ],
)
def test_gpu_decoding_is_held_to_the_stored_values(simulator, doctor, quick, monkeypatch, spoil, status):
    monkeypatch.setattr(report.AcceptanceTest, "_engine", lambda *_, **__: None)
    with decoding_on(simulator, spoil=spoil):
        assert "GPU decoding" in named(doctor()[1], status)


def test_the_dbt_kernels_are_checked_with_a_real_engines_outputs(simulator, dbt_bundle):
    assert "4 pictures" in checks.kernels(
        Bundle.open(dbt_bundle), "fp32", Target(simulator, ENGINES["tensorrt"])
    )


@pytest.mark.parametrize(
    ("tool", "lines", "expected"),
    [
        ("nvidia-smi", "name, power.draw [W]\nH100, 70.00 W\nH100, 210.50 W", {"GPU": 210.5}),
        (
            "tegrastats",
            "cpu@46.8C VDD_IN 5120mW/4980mW VDD_SOC 1400mW/900mW",
            {"VDD_IN": 5.12, "VDD_SOC": 1.4},
        ),
        ("nvidia-smi", "name, power.draw [W]\nH100, [N/A]", None),
    ],
)
def test_power_is_read_from_the_machines_own_tool(simulator, tmp_path, monkeypatch, tool, lines, expected):
    (tmp_path / tool).write_text(f"#!/bin/sh\necho '{lines}'\ntouch {tmp_path}/said\nexec sleep 60\n")
    (tmp_path / tool).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    simulator.integrated = tool == "tegrastats"
    with timing.power(simulator) as watts:
        while not (tmp_path / "said").exists():
            time.sleep(0.01)
        if expected:
            assert watts() == expected
        else:
            with pytest.raises(UnavailableError, match="gave no reading"):
                watts()


def test_the_base_install_tests_its_cpu(small_bundle, tmp_path):
    code = (
        "from radedge.acceptance import timing; timing.SECONDS = 0\nfrom radedge.cli.app import main; main()"
    )
    arguments = "doctor", "--test", "--bundle", small_bundle, "-o", tmp_path / "report.json"
    done = bare.python(code, "torch onnx onnxruntime safetensors pytest cuda", *arguments)
    written = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 0, done.stdout
    assert named(written, "passed", engine="openvino", precision="fp32") == {
        "known answers",
        "changing sizes",
    }
    assert named(written, "not checked", engine="torch") == {"import"}
    assert "GPU" in named(written, "not checked")


@pytest.mark.gpu
def test_a_real_gpu_passes(doctor):
    real_gpu()
    status, written = doctor("--device", "cuda")
    assert status == 0, [row for row in written["checks"] if row["status"] == "failed"]
