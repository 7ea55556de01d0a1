"""Plans and their cache on the simulator, and real builds with TensorRT-RTX."""

import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.engines.tensorrt import TensorRt, build_plan, import_tensorrt, progress_monitor
from radedge.errors import DeviceError, UnavailableError
from radedge.execution.cuda import CudaRunner
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import USUAL_SLICE, Settings
from radedge.system import cache
from support import fake_tensorrt
from support.models import scan
from support.shared import ROOT


def builds_on_load(simulator, bundle, **options):
    before = len(simulator.tensorrt.builds)
    with radedge.load(bundle, "cuda", engine="tensorrt", as_published=True, **options) as model:
        assert next(model.stream([scan()])).status == "ok"
    return len(simulator.tensorrt.builds) - before


def test_plans_are_cached_by_graph_batch_version_and_gpu(simulator, small_bundle, paper_bundle, monkeypatch):
    assert builds_on_load(simulator, small_bundle) == 3
    assert builds_on_load(simulator, small_bundle) == 0
    assert builds_on_load(simulator, paper_bundle) == 0  # Its graphs are the same.
    assert builds_on_load(simulator, small_bundle, precision="fp16") == 3
    assert builds_on_load(simulator, small_bundle, batch=2) == 3
    monkeypatch.setattr(fake_tensorrt, "__version__", "10.3.0")
    assert builds_on_load(simulator, small_bundle) == 3
    simulator.name = "Another GPU"
    assert builds_on_load(simulator, small_bundle) == 3
    simulator.processors = 16
    assert builds_on_load(simulator, small_bundle) == 3


def test_each_build_starts_from_the_timings_of_the_last(simulator, small_bundle):
    builds_on_load(simulator, small_bundle)
    assert simulator.tensorrt.builds == [b"", b"timed;", b"timed;timed;"]


def test_a_truncated_or_stale_plan_is_rebuilt_with_a_message(simulator, small_bundle, caplog):
    builds_on_load(simulator, small_bundle)
    os.truncate(next(cache.folder().rglob("local-*.plan")), 40)
    assert builds_on_load(simulator, small_bundle) == 1
    assert "truncated or damaged" in caplog.text
    simulator.tensorrt.driver += 1
    assert builds_on_load(simulator, small_bundle) == 3
    assert "no longer loads (The plan is from another driver)" in caplog.text
    assert builds_on_load(simulator, small_bundle) == 0


def test_an_unwritable_cache_costs_only_time(simulator, small_bundle, caplog):
    cache.folder().write_text("a file, not a folder")
    assert builds_on_load(simulator, small_bundle) == 3
    assert "RADEDGE_CACHE" in caplog.text


def test_an_old_tensorrt_is_named(simulator, small_bundle, monkeypatch):
    monkeypatch.setattr(fake_tensorrt, "__version__", "8.6.2")
    with pytest.raises(DeviceError, match=r"8\.6\.2 is too old"):
        radedge.load(small_bundle, engine="tensorrt")


@pytest.mark.parametrize(
    ("missing", "jetson", "cuda", "remedy"),
    [
        ("libnvdla_compiler.so", True, (12, 6), "apt install nvidia-l4t-dla-compiler"),
        ("libnvinfer.so.10", True, (13, 2), "Use JetPack's TensorRT"),
        ("libnvinfer.so.10", False, (12, 8), "pip install tensorrt-cu12"),
    ],
)
def test_a_broken_install_gives_its_cause_and_a_remedy_for_this_machine(
    simulator, monkeypatch, tmp_path, missing, jetson, cuda, remedy
):
    (tmp_path / "tensorrt.py").write_text(f"raise ImportError('{missing}: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    simulator.integrated, simulator.cuda_version = jetson, cuda
    with pytest.raises(DeviceError, match=f"{missing}.*{remedy}") as caught:
        import_tensorrt(simulator)
    assert not isinstance(caught.value, UnavailableError)


@pytest.fixture
def fake_rtx(simulator, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", fake_tensorrt)
    monkeypatch.setattr(fake_tensorrt, "__name__", "tensorrt_rtx")
    simulator.capability, simulator.integrated = (12, 1), True  # GB10.
    return simulator


def test_tensorrt_rtx_compiles_its_kernels_only_once(fake_rtx, small_bundle):
    for _ in range(2):
        builds_on_load(fake_rtx, small_bundle)
        assert fake_rtx.tensorrt.compilations == 3


@pytest.mark.parametrize("capability", [(8, 7), (9, 0), (11, 0)])
def test_tensorrt_rtx_is_refused_on_a_gpu_that_it_has_no_code_for(fake_rtx, capability):
    fake_rtx.capability = capability
    with pytest.raises(UnavailableError, match="has no code for"):
        import_tensorrt(fake_rtx)


def test_shapes_share_a_plan_and_each_has_one_scratch_of_its_own_size(simulator, dbt_bundle):
    bundle = Bundle.open(dbt_bundle)
    graphs, settings, runners = bundle.graphs("fp32"), Settings.of(bundle), []
    for window in ((320, 128), (160, 96)):
        sequence = DetectionSequence(bundle, settings, graphs, USUAL_SLICE, window)
        runners.append(CudaRunner(sequence, TensorRt(), 1, simulator))
        # The fake asks for as much as its input takes. So there are two inputs and one scratch.
        assert list(simulator.memory.values()).count(4 * np.prod(window)) == 3
    assert simulator.tensorrt.loads == 2
    for runner in runners:
        runner.close()


def test_ctrl_c_stops_a_build():
    def build():
        with progress_monitor(fake_tensorrt, "graph") as monitor:
            signal.raise_signal(signal.SIGINT)
            going_on.append(monitor.step_complete("Building", 0))

    going_on = []
    with pytest.raises(KeyboardInterrupt):
        build()
    assert going_on == [False]


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("bundle", "batch"), [("small_bundle", 4), ("full_bundle", 1)])
def test_tensorrt_rtx_builds_every_graph(request, rtx, bundle, batch, precision):
    for graph in Bundle.open(request.getfixturevalue(bundle)).graphs(precision).values():
        plan = build_plan(rtx, graph, batch, cache.Entry("rtx", "timings"), target="SM86")
        assert len(plan) > graph.path.stat().st_size / 3  # It holds the weights.


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_rtx_builds_every_dbt_graph(rtx, authors_bundle, precision):
    bundle = Bundle.open(authors_bundle)
    graphs = bundle.graphs(precision)
    detectors = DetectionSequence(bundle, Settings.of(bundle), graphs, USUAL_SLICE).graphs
    assert all(graph.profile for graph in detectors.values())
    for graph, batch in [*((graph, 1) for graph in detectors.values()), (graphs["classifier"], 8)]:
        assert build_plan(rtx, graph, batch, cache.Entry("rtx", "timings"), target="SM86")


def test_tensorrt_rtx_builds_weights_stored_in_half(rtx):
    bundle = Bundle.open(ROOT / "engines/demo-dbt")
    detector = DetectionSequence(bundle, Settings.of(bundle), bundle.graphs("fp32"), USUAL_SLICE).graphs[
        "detector0"
    ]
    for graph in (detector, *Bundle.open("demo-ultrasound").graphs("fp32").values()):
        assert build_plan(rtx, graph, 1, cache.Entry("rtx", "timings"), target="SM86")


def test_a_graph_that_tensorrt_refuses_is_named(rtx, small_bundle, tmp_path):
    import onnx

    graph = Bundle.open(small_bundle).graphs("fp32")["local"]
    model = onnx.load(graph.path)
    model.graph.node[2].op_type = "Unheard"
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(DeviceError, match=r"odd\.onnx: TensorRT cannot parse"):
        build_plan(rtx, replace(graph, path=tmp_path / "odd.onnx"), 1, cache.Entry("rtx", "t"), target="SM86")
