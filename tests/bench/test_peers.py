"""A peer must give the baseline's answers, or its timing means nothing."""

import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from radedge.bundle import Bundle
from radedge.bundle.folder import DEMO_ULTRASOUND
from radedge.core.frames import Frame
from radedge.execution.tracing import Stage
from radedge_bench import dbt, radformer
from radedge_bench.contender import (
    Contender,
    Job,
)
from radedge_bench.eager import EagerRadFormer
from radedge_bench.figures import cost_of
from radedge_build.radformer.build import restore_radformer
from support.detectors import phantom
from support.models import scan
from support.places import real_gpu
from support.volumes import write_volume

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("demo", [False, True], ids=["small", "with a reference"])
def test_tuned_radformer_agrees_with_eager(small_bundle, demo, device):
    if device != "cpu":
        real_gpu("torch")
    bundle = Bundle.open(DEMO_ULTRASOUND if demo else small_bundle)
    frames = [Frame("a", 0, scan(seed).view) for seed in range(3)]
    expected = EagerRadFormer(bundle, "cpu").batch(frames)
    program = radformer.RadFormerProgram(
        Job(bundle.path, device, torch.get_num_threads(), frames), Contender("graphs", "fp32")
    )
    with program.resources:
        agreed = radformer.Ultrasound().agreement(bundle, list(map(program.answer, frames)), expected)
        streamed, _ = program.stream(2, 3, 0)
    assert [agreed[key] for key in ("same_class", "roi_iou", "word_overlap")] == [1, 1, 1]
    assert agreed["probability_shift"] < 1e-4
    assert streamed == 4


@pytest.fixture
def connections(monkeypatch):
    calls = []
    for name in ("socket.socket.connect", "socket.getaddrinfo"):
        monkeypatch.setattr(name, lambda *arguments: calls.append(arguments) or 1 / 0)
    return calls


@pytest.fixture(scope="module")
def screened(dbt_bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("volume") / "a.dcm"
    volumes, _ = dbt.Tomosynthesis().inputs(None, [write_volume(path, phantom(0)[None], laterality="L")], 1)

    def screen(kind, device="cpu"):
        program = dbt.DbtProgram(
            Job(dbt_bundle, device, torch.get_num_threads(), volumes), Contender(kind, "fp32")
        )
        with program.resources:
            program.warm_up()
            return [program.answer(program.inputs[0])]

    return screen, screen("eager")


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        *((kind, "cpu") for kind in ("graphs", "onnxruntime", "plain", "ultralytics")),
        pytest.param("graphs", "cuda:0", marks=pytest.mark.gpu),
    ],
)
def test_dbt_peers_find_what_the_researcher_finds(screened, dbt_bundle, kind, device, connections):
    if device != "cpu":
        real_gpu("torch")
    screen, expected = screened
    found = screen(kind, device)
    agreed = dbt.Tomosynthesis().agreement(Bundle.open(dbt_bundle), found, expected)
    assert (agreed["findings_kept"], agreed["findings_added"], agreed["same_prototype"]) == (1, 0, 1)
    for ours, theirs in zip(found[0].findings, expected[0].findings, strict=True):
        assert ours.slice == theirs.slice
        assert np.abs(np.subtract(ours.box, theirs.box)).max() <= 1
        assert ours.score == pytest.approx(theirs.score, abs=1e-3)
        if ours.box == theirs.box:  # A box that rounds the other way gives another crop.
            np.testing.assert_allclose(ours.logits, theirs.logits, atol=1e-3)
    assert not connections
    assert not sys.modules.get("openvino_telemetry")


def test_nncf_quantises_every_graph_on_the_timed_frames(small_bundle, connections):
    bundle, frames = Bundle.open(small_bundle), [Frame("a", 0, scan(seed).view) for seed in range(2)]
    program = radformer.RadFormerProgram(Job(small_bundle, "cpu", 1, frames), Contender("nncf", "int8"))
    with program.resources:
        found, engine = list(map(program.answer, frames)), program.answer.target.engine
    for model in engine.models.values():
        assert "FakeQuantize" in {node.get_type_name() for node in model.get_ops()}
    assert list(engine.models) == ["global", "local", "fusion"]
    agreed = radformer.Ultrasound().agreement(bundle, found, EagerRadFormer(bundle, "cpu").batch(frames))
    assert 0 < agreed["probability_shift"] < 0.5
    assert not connections


def test_operations_are_those_that_pytorch_counts(small_bundle):
    bundle, shape = Bundle.open(small_bundle), (2, 3, 224, 224)
    with FlopCounterMode(display=False) as counter:
        restore_radformer(bundle).global_stage(torch.zeros(shape))
    cost = cost_of(bundle.graphs("fp32")["global"].path, Stage("global", (("image", shape),)))
    assert cost.operations == counter.get_total_flops()
    assert cost.bytes_in("fp32") - cost.bytes_in("fp16") == 2 * cost.weights > 0
