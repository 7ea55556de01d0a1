"""The DBT model, as a program uses it."""

import json
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.core.volumes import Volume
from radedge.errors import BlankFrameError, BundleError, DeviceError, InputError, NonFiniteError, UsageError
from radedge.pipelines.dbt import model as dbt_model
from support.detectors import assert_same_findings, phantom
from support.places import CUDA_PLACES, options_for
from support.volumes import write_volume

SLICES = np.stack([phantom(seed // 2) + np.uint16(seed % 2) * (phantom(0) > 500) for seed in range(5)]).clip(
    0, 1023
)


@pytest.fixture(scope="module")
def model(dbt_bundle):
    with radedge.load(dbt_bundle, "cpu") as loaded:
        yield loaded


def test_findings_are_best_first_whole_and_the_same_on_every_run(model, tmp_path):
    done = []
    result = model(radedge.read(write_volume(tmp_path / "a.dcm", SLICES)), done.append)
    assert result.slices == sum(done) == 5
    assert not result.turned
    assert not result.truncated
    assert result.notes == ()
    scores = [finding.score for finding in result.findings]
    assert len(scores) > 5
    assert scores == sorted(scores, reverse=True)
    assert any(stop - start > 1 for start, stop in (finding.slice_range for finding in result.findings))
    for finding in result.findings:
        assert finding.slice in range(*finding.slice_range)
    finding = max(result.findings, key=lambda finding: finding.crop.std())
    assert model.classify_crop(finding.crop).to_dict().items() <= finding.to_dict().items()
    assert json.loads(json.dumps(result.to_dict()))["findings"] == model(SLICES).to_dict()["findings"]


def test_a_turned_volume_gives_the_same_findings_at_their_stored_places(model, tmp_path):
    upright, turned = (
        model(SLICES),
        model(radedge.read(write_volume(tmp_path / "a.dcm", SLICES[:, ::-1, ::-1]))),
    )
    assert turned.turned
    for a, b in zip(upright.findings, turned.findings, strict=True):
        assert np.array_equal(
            SLICES[a.slice][a.box.slices], SLICES[:, ::-1, ::-1][b.slice][b.box.slices][::-1, ::-1]
        )
        assert (a.box.turned(upright.shape), a.crop_area.turned(upright.shape)) == (b.box, b.crop_area)
        assert (a.score, a.prototypes) == (b.score, b.prototypes)


def test_monochrome1_and_2_twins_give_the_same_findings(model, tmp_path):
    twin = radedge.read(write_volume(tmp_path / "a.dcm", 1023 - SLICES, photometric="MONOCHROME1"))
    assert model(twin).to_dict()["findings"] == model(SLICES).to_dict()["findings"]


@pytest.mark.parametrize("place", ["torch", *CUDA_PLACES])
def test_every_place_gives_the_same_findings(dbt_bundle, model, tmp_path, place):
    turned = radedge.read(write_volume(tmp_path / "a.dcm", SLICES[:3], laterality="R"))
    volumes = [turned, phantom(7, (300, 245)), phantom(8, (180, 333)), turned]
    with options_for(place) as options, radedge.load(dbt_bundle, **options, batch=4) as other:
        results = [other(volume) for volume in volumes]
    for result, volume in zip(results, volumes, strict=True):
        assert_same_findings(result, model(volume))


@pytest.mark.parametrize("place", ["torch", "simulator", "simulator-native"])
def test_no_engine_takes_a_graph_that_was_replaced_after_its_check(dbt_bundle, place, tmp_path, monkeypatch):
    monkeypatch.setenv("RADEDGE_CACHE", str(tmp_path / "cache"))
    bundle = Bundle.open(shutil.copytree(dbt_bundle, tmp_path / "bundle"))
    graphs = bundle.graphs("fp32")
    monkeypatch.setattr(Bundle, "graphs", lambda *_: graphs)
    changed = onnx.load(graphs["classifier"].path)
    changed.doc_string = "another model"
    onnx.save(changed, graphs["classifier"].path)
    with options_for(place) as options, pytest.raises(BundleError, match="changed since it was loaded"):
        radedge.load(bundle.path, **options)


def test_on_a_gpu_a_slice_is_one_replay_and_a_new_size_builds_no_plan(dbt_bundle, simulator):
    with radedge.load(dbt_bundle, "cuda") as model:
        simulator.calls.clear()
        findings = model(SLICES).findings
        assert simulator.calls["replay"] == len(SLICES) + -(-len(findings) // 8)
        assert simulator.calls["launch"] == simulator.calls["replay"]  # Of the upload.
        assert not {"allocate", "synchronize"} & simulator.calls.keys()
        model(phantom(0, (100, 400)))
    assert len(simulator.tensorrt.builds) == 3


def test_an_engine_that_is_wrong_only_at_the_narrow_width_is_caught(dbt_bundle, simulator):
    with radedge.load(dbt_bundle, "cuda") as model:
        simulator.tensorrt.tamper = lambda outputs: outputs.get("detector0_confidence", np.zeros(1)).fill(0)
        with pytest.raises(DeviceError, match="known answers: detector0_confidence"):
            model(phantom(0, (2457 // 8, 1890 // 8)))


@pytest.mark.parametrize("output", ["detector1_confidence", "logits"])
def test_an_overflow_is_an_error_not_a_clean_volume(dbt_bundle, simulator, output):
    with radedge.load(dbt_bundle, "cuda", "fp16") as model:
        simulator.tensorrt.tamper = lambda outputs: outputs.get(output, np.zeros(1)).fill(np.nan)
        with pytest.raises(NonFiniteError, match=r"overflowed in fp16.*--precision fp32"):
            model(SLICES)


def test_a_blank_volume_fails_and_a_blank_slice_is_noted(model, tmp_path):
    with pytest.raises(BlankFrameError, match="all 3 slices are blank"):
        model(np.random.default_rng(0).integers(7, 9, (3, 50, 40), np.uint16))
    slices = SLICES[:, ::-1, ::-1].copy()
    slices[[0, 3]] = slices[[0, 3]] > 400
    result = model(radedge.read(write_volume(tmp_path / "a.dcm", slices, laterality="L")))
    assert result.turned
    assert result.notes == ("Blank, and so not searched: slices 1, 4.",)
    assert {finding.slice for finding in result.findings} <= {1, 2, 4}


def test_dropping_findings_is_said(model, monkeypatch):
    everything = model(SLICES)
    monkeypatch.setattr(dbt_model, "MAX_FINDINGS", 2)
    result = model(SLICES)
    assert result.truncated
    assert result.notes == ("Only the best 2 findings were kept.",)
    assert result.to_dict()["findings"] == everything.to_dict()["findings"][:2]


def test_a_full_list_of_boxes_is_said(model, monkeypatch):
    monkeypatch.setattr(model, "settings", replace(model.settings, confidence=0.0, nms_iou=1.0))
    result = model(phantom(0, (320, 128)))
    assert result.truncated
    assert result.notes == ("Only a detector's best 300 boxes were kept on slice 1.",)


def test_memory_does_not_grow_with_depth(model):
    def peak(count):
        values = phantom(0, (1228, 998))
        tracemalloc.start()
        model(Volume(None, tuple(range(count)), lambda index: values.copy(), None))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(120) < 1.3 * peak(12)


def test_threads_may_share_a_model(model):
    volumes = [SLICES[:2], phantom(1, (200, 90)), phantom(2, (90, 200)), phantom(3, (200, 200))]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, volumes))
    assert [result.to_dict() for result in results] == [model(volume).to_dict() for volume in volumes]


@pytest.mark.parametrize(
    ("crop", "message"),
    [
        (np.zeros((224, 224), "u1"), "blank"),
        (np.zeros((224, 224), "f4"), "not uint8"),
        (np.random.default_rng(0).integers(0, 255, (224, 224, 3), "u1"), "colour"),
    ],
)
def test_a_crop_that_cannot_be_judged_is_refused(model, crop, message):
    with pytest.raises(InputError, match=message):
        model.classify_crop(crop)


def test_a_closed_model_says_so(dbt_bundle):
    with radedge.load(dbt_bundle, "cpu") as model:
        pass
    with pytest.raises(UsageError, match="closed"):
        model(SLICES)


@pytest.mark.parametrize(
    "change",
    [
        lambda settings: settings.pop("classifier"),
        lambda settings: settings["detectors"].pop(),
        lambda settings: settings["detectors"][0].update(limit=[640, 640]),
        lambda settings: settings["detectors"][0].update(strides=[0]),
        lambda settings: settings["classifier"].update(source_boxes=[[0, 0, 9, 9]] * 6),
        lambda settings: settings["classifier"].update(prototype_classes=[2] * 6),
        lambda settings: settings.update(confidence=7.0),
    ],
)
def test_a_manifest_that_does_not_fit_its_files_is_refused(dbt_bundle, tmp_path, change):
    manifest = shutil.copytree(dbt_bundle, tmp_path / "copy") / "manifest.json"
    content = json.loads(manifest.read_text())
    change(content["settings"])
    manifest.write_text(json.dumps(content))
    with pytest.raises(BundleError, match="damaged"):
        radedge.load(manifest.parent, "cpu")
