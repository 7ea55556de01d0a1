"""Which engine ``auto`` takes: with no record, after a failure, and after ``compile``."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import radedge
from radedge.acceptance import timing
from radedge.bundle import Bundle
from radedge.bundle.manifest import Report, Variant
from radedge.cuda import nvrtc
from radedge.engines import selection as choice
from radedge.engines.base import Target, hardware_of
from radedge.engines.native import Native
from radedge.engines.selection import ENGINES, GPU_ENGINES, arranged, candidates, record
from radedge.engines.tensorrt import TensorRt
from radedge.errors import DeviceError
from support import fake_tensorrt


@pytest.fixture
def gpu(simulator, monkeypatch):
    """Two engines in their real order. The fake does the native one's work too, to save time."""
    monkeypatch.setattr(choice, "GPU_ENGINES", GPU_ENGINES[:2])
    monkeypatch.setattr(Native, "_load_on_gpu", TensorRt._load_on_gpu)
    return simulator


@pytest.fixture
def times(monkeypatch):
    """Milliseconds by engine and precision. A simulator's own mean nothing."""
    table = {("native", "fp32"): 4, ("tensorrt", "fp32"): 3, ("native", "fp16"): 2, ("tensorrt", "fp16"): 2.5}
    monkeypatch.setattr(
        timing,
        "latency",
        lambda model, _: {"p50_ms": table[model.provenance.engine, model.provenance.precision]},
    )
    return table


def taken(bundle, device="cuda", precision="auto"):
    with radedge.load(bundle, device, precision) as model:
        return model.provenance.engine, model.provenance.precision


def with_reports(path, *rows):
    bundle = Bundle.open(path)
    reports = tuple(Report(engine, device, gate, 2.0, {}) for engine, device, gate in rows)
    variant = replace(bundle.manifest.variants["fp16"], gate="passed", reports=reports)
    return replace(bundle, manifest=bundle.manifest.with_variant("fp16", variant))


def fail_to_build(engine, graph, buffers, gpu):
    raise RuntimeError("no such operator")


def answer_wrongly(engine, graph, buffers, gpu):
    for name in graph.signature.outputs:
        gpu.write(buffers[name], np.ones(buffers[name].shape))
    return lambda: None


def test_with_no_record_the_native_engine_is_first(gpu, small_bundle, caplog):
    assert taken(small_bundle) == ("native", "fp32")
    assert "Using" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"), [(fail_to_build, "no such operator"), (answer_wrongly, "known answers")]
)
def test_an_engine_that_fails_gives_way_and_says_why(gpu, small_bundle, monkeypatch, caplog, fault, cause):
    monkeypatch.setattr(Native, "_load_on_gpu", fault)
    assert taken(small_bundle) == ("tensorrt", "fp32")
    assert cause in caplog.text
    assert "licence bars medical use" in caplog.text
    with pytest.raises(DeviceError, match=cause):
        radedge.load(small_bundle, engine="native")


def test_only_the_device_auto_goes_on_to_the_cpu(gpu, small_bundle, monkeypatch, caplog):
    monkeypatch.setattr(Native, "_load_on_gpu", fail_to_build)
    monkeypatch.setattr(fake_tensorrt, "__version__", "8.6.2")
    with pytest.raises(DeviceError, match=r"no such operator.*8\.6\.2 is too old"):
        radedge.load(small_bundle, "cuda")
    assert taken(small_bundle, "auto") == ("openvino", "fp32")
    assert "Running on the CPU, as the GPU cannot be used" in caplog.text


def test_cuda_13_packages_on_an_older_driver_are_named(gpu, small_bundle, monkeypatch, cli):
    gpu.cuda_version = 12, 6
    with pytest.raises(DeviceError, match=r"supports CUDA 12\.6.*CUDA 13 packages.*radedge\[cuda12\]"):
        radedge.load(small_bundle, "cuda")
    report = cli("doctor")[1]
    assert "radedge[cuda12]" in report
    assert "default: openvino on cpu" in report
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 9))
    assert taken(small_bundle) == ("native", "fp32")


def test_auto_takes_what_compile_found_fastest_until_the_machine_changes(
    gpu, small_bundle, times, cli, monkeypatch
):
    status, table, messages = cli("compile", small_bundle)
    assert status == 0
    assert "native    fp32  4.00 ms" in table
    assert "licence bars medical use" in messages
    builds = len(gpu.tensorrt.builds)
    assert taken(small_bundle) == taken(small_bundle, precision="fp32") == ("tensorrt", "fp32")
    assert len(gpu.tensorrt.builds) == builds
    assert taken(small_bundle, precision="fp16") == ("native", "fp16")
    for owner, name, value in (
        (fake_tensorrt, "__version__", "11.5.0"),
        (gpu, "processors", 4),
        (gpu, "cuda_version", (13, 2)),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert taken(small_bundle) == ("native", "fp32")
    cli("compile", small_bundle, "--engine", "native")
    assert taken(small_bundle) == ("native", "fp32")


def test_compile_records_no_engine_that_fails(gpu, small_bundle, times, cli, monkeypatch):
    times["native", "fp32"] = 1
    monkeypatch.setattr(Native, "_load_on_gpu", answer_wrongly)
    status, table, messages = cli("compile", small_bundle)
    assert status == 0
    assert "native    fp32  failed" in table
    assert "fastest on cuda:0 is tensorrt" in messages
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert cli("compile", small_bundle)[0] == 2


def test_compile_refuses_fp16_on_an_engine_that_hides_an_overflow(gpu, small_bundle, times, cli):
    gpu.tensorrt.tamper = lambda outputs: [np.nan_to_num(each, False, 0, 0, 0) for each in outputs.values()]
    status, table, _ = cli("compile", small_bundle, "--precision", "fp16", "--engine", "tensorrt")
    assert status == 2
    assert "hides an FP16 overflow" in table


def test_a_gate_verdict_outranks_the_record(gpu, small_bundle):
    targets = [Target(gpu, ENGINES[name]) for name in ("native", "tensorrt")]
    rows = ("native", targets[0].hardware, "failed"), ("tensorrt", targets[0].hardware, "passed")
    bundle = with_reports(small_bundle, *rows)
    for wanted in ("auto", "fp16"):
        record(bundle, wanted, targets[0], "fp16")
    assert candidates(bundle, "auto", targets[0]) == ["fp32"]
    assert arranged(bundle, "fp16", targets) == targets[::-1]


def test_a_named_precision_goes_to_an_engine_on_which_it_passed(gpu, small_bundle):
    hardware = hardware_of(gpu)
    bundle = with_reports(small_bundle, ("native", hardware, "failed"), ("tensorrt", hardware, "passed"))
    assert taken(bundle) == ("native", "fp32")  # Speed alone never brings in TensorRT and its licence.
    assert taken(bundle, precision="fp16") == ("tensorrt", "fp16")


def test_reports_are_kept_apart_by_sms_and_older_ones_still_count():
    rows = ("Orin", "passed", 2.0), ("Orin, 4 SMs", "failed", 1.5), ("H100", "failed", 3.0)
    variant = Variant("passed", {}, reports=tuple(Report("native", *row, {}) for row in rows))
    assert variant.gate_on("native", "Orin, 4 SMs") == "failed"
    assert variant.gate_on("native", "Orin, 16 SMs") == "passed"
    assert variant.speed_up_on("native", "Orin, 16 SMs") == 2.0


@pytest.mark.parametrize(("narrowed", "first"), [(True, "int8"), (False, "fp16")])
def test_a_mixed_int8_variant_keeps_its_lead_only_with_its_float_layers_in_fp16(
    gpu, small_bundle, narrowed, first
):
    bundle = with_reports(small_bundle)
    half = bundle.manifest.variants["fp16"]
    doubts = {"stages": {"local": {"near_overflow": not narrowed}}}
    int8 = Variant("passed", half.graphs, calibration={"share": 0.5, **doubts})
    bundle = replace(bundle, manifest=bundle.manifest.with_variant("int8", int8))
    assert candidates(bundle, "auto", Target(gpu, ENGINES["native"]))[0] == first
