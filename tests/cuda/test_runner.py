"""What the CUDA runner promises about the device, counted on the simulator."""

import gc
from inspect import signature

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.cuda.driver import Device
from radedge.engines.tensorrt import TensorRt
from radedge.errors import DeviceError, NonFiniteError
from support.detectors import phantom
from support.kernels import run_kernel
from support.models import assert_same, scan
from support.simulator import SimulatedDevice
from support.sketches import labels_of


def test_the_simulator_has_the_drivers_interface():
    for name in (name for name, member in vars(Device).items() if callable(member) and name[0] != "_"):
        assert [*signature(getattr(SimulatedDevice, name)).parameters] == [
            *signature(getattr(Device, name)).parameters
        ]


def test_a_frame_is_one_graph_launch_and_one_wait(simulator, small_bundle):
    with radedge.load(small_bundle, as_published=True) as model:
        model(scan())
        simulator.calls.clear()
        simulator.downloaded = 0
        for size in (100, 900, 300):
            assert model(scan(0, size, size + 50)).provenance.device == "cuda:0"
        assert simulator.calls == dict.fromkeys(["launch", "replay", "download", "record", "wait"], 3)
        assert (
            simulator.downloaded / 3 < 1.05 * 30 * 24 * 24 * 4
        )  # Ten maps for each ranking, and little else.


def test_a_wide_frames_windows_are_one_graph_launch(simulator, small_bundle):
    with radedge.load(small_bundle) as model:
        model.prepare()
        simulator.calls.clear()
        assert len(model(scan(0, 300, 600)).windows) == 3
        assert simulator.calls["replay"] == 1
        assert simulator.calls["begin_capture"] == 0


def test_a_stream_uploads_the_next_frame_before_waiting_for_this_one(simulator, small_bundle):
    with radedge.load(small_bundle, as_published=True) as model:
        simulator.calls.clear()
        for done, _ in enumerate(model.stream(scan(seed) for seed in range(4)), 1):
            assert (simulator.calls["wait"], simulator.calls["upload"]) == (done, min(done + 1, 4))
        assert not simulator.calls.keys() & {"synchronize", "allocate", "allocate_pinned"}


@pytest.mark.parametrize("batch", [1, 32])
def test_a_full_size_frame_keeps_to_its_budget_of_kernels(full_bundle, batch):
    """The networks' are counted in their plans, as the simulator would take minutes to run them."""
    networks = {
        name: len(labels_of(graph, batch)) for name, graph in Bundle.open(full_bundle).graphs("fp16").items()
    }
    assert networks["global"] <= 57
    assert networks["local"] <= 56
    assert networks["fusion"] <= 63


def test_a_frames_image_steps_keep_to_their_budget_of_kernels(simulator, small_bundle, monkeypatch):
    ran = []
    with radedge.load(small_bundle, engine="tensorrt", as_published=True) as model:
        monkeypatch.setattr("support.simulator.run_kernel", lambda *given: ran.append(run_kernel(*given)))
        model(scan())
    assert len(ran) == 9


def test_a_batch_is_one_launch(simulator, small_bundle):
    with radedge.load(small_bundle, batch=4, as_published=True) as model:
        simulator.calls.clear()
        assert len(list(model.stream([scan()] * 7))) == 7
        assert (simulator.calls["replay"], simulator.calls["wait"]) == (2, 2)


def test_a_larger_frame_grows_the_staging_once_and_records_no_new_graph(simulator, small_bundle):
    with radedge.load(small_bundle, as_published=True) as model:
        simulator.calls.clear()
        for _ in range(3):
            model(scan(0, 1200, 1600, colour=True))
        assert (simulator.calls["allocate"], simulator.calls["begin_capture"]) == (1, 0)


def test_more_callers_share_the_one_graph(simulator, small_bundle):
    with radedge.load(small_bundle, as_published=True) as model:
        for result in model.stream([scan()] * 3):
            assert_same(model(scan()), result)
    assert simulator.calls["begin_capture"] == 1


def test_the_graph_equals_the_uncaptured_path(simulator, small_bundle, monkeypatch):
    frames = [scan(0), scan(1, 500, 333, colour=True), scan(0)]
    with radedge.load(small_bundle, as_published=True) as model:
        replayed = [model(pixels) for pixels in frames]
    monkeypatch.setattr("radedge.cuda.gpu.Gpu.capture", lambda gpu, enqueue: enqueue)
    monkeypatch.setattr(simulator, "replay", lambda enqueue, stream: enqueue())
    with radedge.load(small_bundle, as_published=True) as model:
        for pixels, expected in zip(frames, replayed, strict=True):
            assert_same(model(pixels), expected)


@pytest.mark.parametrize("output", ["logits", "channel_sum", "word_scores", "features"])
def test_an_overflow_is_an_error_and_never_a_class(simulator, small_bundle, output):
    with radedge.load(small_bundle, as_published=True) as model:
        simulator.tensorrt.tamper = lambda outputs: outputs.get(output, np.zeros(1)).fill(np.nan)
        with pytest.raises(NonFiniteError, match="overflowed"):
            model(scan())
        assert [result.status for result in model.stream([scan()])] == ["failed"]


def test_an_engine_with_right_logits_and_wrong_words_is_refused(simulator, small_bundle):
    def reverse_words(outputs):
        if "word_scores" in outputs:
            outputs["word_scores"] = outputs["word_scores"][:, :, ::-1]

    simulator.tensorrt.tamper = reverse_words
    with pytest.raises(DeviceError, match=r"fusion.onnx.*known answers: word_scores is off"):
        radedge.load(small_bundle, "cuda")
    assert simulator.leaks == 0


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_plan_for_a_shape_with_no_known_answers_is_held_to_the_cpus(simulator, precision, monkeypatch):
    def shift_boxes(outputs):
        for name in outputs.keys() & {"detector0_boxes"}:
            outputs[name] = outputs[name] * 2

    # TensorRT's stand-in plays the native engine, which the simulator would take a minute to run.
    monkeypatch.setattr(TensorRt, "plan_for_each_shape", True)
    with radedge.load(
        "demo-dbt", "cuda", precision, engine="tensorrt", region=False, any_image=True
    ) as model:
        assert model(phantom(0, (100, 333))).searched == 1
        simulator.tensorrt.tamper = shift_boxes
        with pytest.raises(DeviceError, match="detector0_boxes is off"):
            model(phantom(0, (333, 100)))


def test_a_model_that_is_dropped_frees_the_device(simulator, small_bundle):
    radedge.load(small_bundle)(scan())
    gc.collect()
    assert simulator.leaks == 0
