"""YOLO11, YOLO26, several classes and end-to-end exports, against Ultralytics' own predictions."""

import csv
import json
import shutil

import numpy as np
import onnx
import pytest
import torch

import radedge
from radedge.core.geometry import overlaps
from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.dbt.settings import Settings
from radedge_build.dbt.build import build_dbt, restore_yolo
from radedge_build.dbt.yolo import import_ultralytics
from support.detectors import ClassicYolo, as_detected, assert_rtx_builds, export_onnx, make_yolo, phantom
from support.places import PLACES, options_for
from support.volumes import write_volume

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

SIZE, CLASSES = 160, ("mass", "distortion", "calcifications")
SLICES = [phantom(seed, (307, 250), side) for seed in (0, 1) for side in "LR"]


@pytest.fixture(autouse=True)
def _threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)  # Predicting and exporting lower it.


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("yolos"), {"width": 0.0625, "share": 0.04}
    return {
        "yolo11": make_yolo("yolo11n", folder / "11.pt", SLICES, SIZE, classes=CLASSES, **options),
        "yolo26": make_yolo("yolo26n", folder / "26.pt", SLICES, SIZE, **options),
    }


@pytest.fixture(scope="module")
def bundles(weights):
    return {
        name: build_dbt([path], None, path.with_name(name), nms_free=name == "yolo26")
        for name, path in weights.items()
    }


def exported(path, folder, **options):
    yolo = import_ultralytics().YOLO(shutil.copy(path, folder))
    return folder / yolo.export(format="onnx", simplify=False, **{"imgsz": (SIZE, SIZE)} | options)


def predicted(path, values, **options):
    """Rows of x0, y0, x1, y1, confidence and class, less those that a better one takes into its finding."""
    options = {"imgsz": SIZE, "conf": 0.1, "iou": 0.1, "device": torch.device("cpu")} | options
    boxes = import_ultralytics().YOLO(path).predict(as_detected(values), verbose=False, **options)[0].boxes
    kept = np.empty((0, 6))
    for row in boxes.data[(boxes.xywh[:, 2:] > 0).all(1)].numpy():
        kept = kept if (overlaps(row, kept) >= 0.3).any() else np.vstack([kept, row])
    return kept


def assert_finds(bundle, values, expected, place="openvino"):
    with options_for(place) as options, radedge.load(bundle.path, **options) as model:
        findings, (detector,) = model(values).findings, model.settings.detectors
    assert len(findings) == len(expected) > 1
    assert np.abs([finding.box for finding in findings] - expected[:, :4]).max() <= 1
    assert np.abs([finding.score for finding in findings] - expected[:, 4]).max() <= 1e-4
    names = detector.classes or [None]
    assert [finding.detector_class for finding in findings] == [names[int(n)] for n in expected[:, 5]]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", ["yolo11", "yolo26"])
def test_boxes_and_classes_are_ultralytics_own(weights, bundles, family, place):
    expected = predicted(weights[family], SLICES[0], nms=False if family == "yolo26" else None)
    assert len(set(expected[:, 5])) > 1 or family == "yolo26"
    assert_finds(bundles[family], SLICES[0], expected, place)


def test_the_native_engine_runs_attention_and_several_classes(weights, bundles):
    assert_finds(bundles["yolo11"], SLICES[0], predicted(weights["yolo11"], SLICES[0]), "simulator-native")


@pytest.mark.parametrize("family", ["yolo11", "yolo26"])
def test_a_bundle_says_what_it_is_and_gives_its_model_back(weights, bundles, family):
    bundle, image = bundles[family], torch.rand(1, 1, 64, 96).expand(-1, 3, -1, -1)
    assert Settings.of(bundle).detectors[0].family == family
    assert list(bundle.manifest.variants) == ["fp32", "fp16"]
    assert json.loads((bundle.path / "manifest.json").read_text())["format"] == 4
    original = import_ultralytics().YOLO(weights[family]).model.eval()
    original.end2end, head = family == "yolo26", original.model[-1]
    head.postprocess = lambda rows: rows.mT
    restored = restore_yolo(bundle.graphs("fp32")["detector0"])
    np.testing.assert_allclose(restored(image)[0][:, 4:], original(image)[0][:, 4:].detach(), atol=1e-5)


def test_tensorrt_builds_attention_and_several_classes(bundles):
    assert_rtx_builds(bundles["yolo11"])


def test_of_two_heads_the_one_that_ultralytics_takes_is_built(weights, tmp_path):
    bundle = build_dbt([weights["yolo26"]], None, tmp_path / "usual")
    assert_finds(bundle, SLICES[2], predicted(weights["yolo26"], SLICES[2]))
    model = import_ultralytics().YOLO(weights["yolo26"]).model
    model.end2end, model.args = True, import_ultralytics().cfg.get_cfg()
    model.criterion = model.init_criterion()  # As in a checkpoint from the middle of a training.
    torch.save({"model": model.fuse(verbose=False), "train_args": {"imgsz": SIZE}}, tmp_path / "fused.pt")
    bundle = build_dbt([tmp_path / "fused.pt"], None, tmp_path / "fused")
    assert_finds(bundle, SLICES[2], predicted(weights["yolo26"], SLICES[2], nms=False))
    with pytest.raises(UsageError, match="no detector has a one-to-one head"):
        build_dbt([weights["yolo11"]], None, tmp_path / "none", nms_free=True)


@pytest.mark.parametrize(
    ("family", "options", "rule"),
    [
        ("yolo26", {"nms": False, "dynamic": True}, ("none", 0.1, 0.1)),
        ("yolo11", {"nms": True, "conf": 0.15, "iou": 0.05, "dynamic": True}, ("by class", 0.15, 0.05)),
        ("yolo11", {"nms": True, "conf": 0.1, "iou": 0.2, "agnostic_nms": True}, ("agnostic", 0.1, 0.2)),
    ],
)
def test_an_end_to_end_export_keeps_its_own_rule(weights, tmp_path, family, options, rule):
    path = exported(weights[family], tmp_path, **options)
    bundle = build_dbt([path], None, tmp_path / "bundle")
    settings = Settings.of(bundle)
    assert settings.detectors[0].family == family
    assert (settings.detectors[0].nms, settings.confidence, settings.nms_iou) == rule
    expected = predicted(path, SLICES[0])
    for place in ("openvino", "torch"):
        assert_finds(bundle, SLICES[0], expected, place)
    if rule[0] == "by class":
        with pytest.raises(UsageError, match=r"confidence differs, 0\.1 and 0\.15"):
            build_dbt([path, weights["yolo26"]], None, tmp_path / "both")


def test_a_classic_export_with_several_classes_multiplies_each_by_its_objectness(tmp_path):
    classic = ClassicYolo(classes=2)
    model = onnx.load(path := export_onnx(classic, tmp_path / "a.onnx"))
    onnx.helper.set_model_props(model, {"names": "['mass', 'calc']"})
    onnx.save(model, path)
    values = phantom(3, (96, 96))
    with radedge.load(build_dbt([path], None, tmp_path / "bundle", size=96).path, "cpu") as loaded:
        best = loaded(values).findings[0]
    rows = classic(torch.from_numpy(as_detected(values) / np.float32(255)).permute(2, 0, 1)[None])[0]
    scores = rows[:, 4:5] * rows[:, 5:]
    assert best.score == pytest.approx(scores.max().item(), abs=1e-5)
    assert best.detector_class == ("mass", "calc")[scores.amax(0).argmax()]

    for recorded, message in [({"task": "segment"}, "task is segment"), ({"names": "['a']"}, "2 classes")]:
        onnx.helper.set_model_props(model, recorded)
        onnx.save(model, path)
        with pytest.raises(CheckpointError, match=message):
            build_dbt([path], None, tmp_path / "refused")


def test_with_no_classifier_nothing_is_cleared(bundles):
    with radedge.load(bundles["yolo11"].path, "cpu") as model:
        findings = model(SLICES[0]).findings
        with pytest.raises(UsageError, match="no classifier"):
            model.classify_crop(findings[0].crop)
    assert {finding.label for finding in findings} == {"unclassified"}
    assert [finding.suspicion for finding in findings] == pytest.approx([each.score for each in findings])
    assert findings[0].detector_class in findings[0].headline
    assert max(np.ptp(finding.crop) for finding in findings) > 200


def test_a_run_with_no_classifier_has_its_pictures_tables_and_dicom(cli, bundles, tmp_path):
    volume, run = write_volume(tmp_path / "a.dcm", np.stack(SLICES[:1] * 2)), tmp_path / "run"
    status, _, messages = cli("screen", bundles["yolo11"].path, volume, "-o", run, "--dicom", "--workers", 0)
    assert status == 0, messages
    studies, findings = (
        list(csv.DictReader((run / name).read_text("utf-8-sig").splitlines()))
        for name in ("studies.csv", "findings.csv")
    )
    assert {row["label"] for row in (*studies, *findings)} == {"unclassified"}
    assert {row["detector_class"] for row in findings} <= set(CLASSES)
    assert (run / findings[0]["picture"]).exists()
    assert b"has no classifier" in next(run.glob("dicom/*-sr.dcm")).read_bytes()
