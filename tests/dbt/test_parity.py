"""Whole pipelines against the authors' outputs and Ultralytics' own predictions."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import radedge
from radedge.core.geometry import overlaps
from radedge_build.dbt.build import build_dbt
from radedge_build.dbt.yolo import import_ultralytics
from support.detectors import as_detected, make_yolo, phantom
from support.places import PLACES, options_for
from support.shared import shared, shared_json


@pytest.mark.parametrize("place", PLACES)
def test_protopnet_gives_the_authors_answers(authors_bundle, place):
    vectors = shared_json("vectors/protopnet_expected.json")
    close = {"abs": vectors["tolerance"]["float32_abs"]}
    with options_for(place) as options, radedge.load(authors_bundle, **options) as model:
        for case in vectors["cases"]:
            lesion = model.classify_crop(np.asarray(Image.open(shared("vectors/" + case["image"]))))
            assert lesion.logits == pytest.approx(case["logits"], **close)
            assert lesion.to_dict()["probabilities"]["cancer"] == pytest.approx(case["p_cancer"], **close)
            assert lesion.similarity_maps.max(axis=(1, 2)) == pytest.approx(case["similarities"], **close)
            for found, top in zip(lesion.prototypes, case["top3"], strict=False):
                y0, y1, x0, x1 = top["box_y0_y1_x0_x1"]
                assert found.id == top["prototype"]
                assert found.label == vectors["classes"][vectors["prototype_classes"][found.id]]
                assert found.crop_box == pytest.approx(
                    (x0, y0, x1, y1), abs=vectors["tolerance"]["box_pixels"]
                )
                assert lesion.similarity_maps[found.id] == pytest.approx(
                    np.array(top["activation_map"]), **close
                )
            assert sum(p.similarity * p.weight for p in lesion.prototypes) == pytest.approx(
                lesion.logits.max(), abs=1e-5
            )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_prototypes_own_picture_is_at_distance_zero(authors_bundle, precision):
    with radedge.load(authors_bundle, "cpu", precision) as model:
        for prototype in model.classify_crop(phantom(0, (50, 50)).astype(np.uint8)).prototypes:
            best = model.classify_crop(prototype.example.pixels).prototypes[0]
            odds = np.exp(best.similarity)
            distance = (1 - 1e-4 * odds) / (odds - 1)
            assert best.id == prototype.id
            assert -1e-9 < distance < (1e-5 if precision == "fp32" else 1e-2)


def assert_ultralytics_agrees(model, yolo, values, size):
    cpu = torch.device("cpu")  # On a GPU, Ultralytics would convolve in TF32.
    boxes = yolo.predict(as_detected(values), imgsz=size, conf=0.1, iou=0.1, verbose=False, device=cpu)[
        0
    ].boxes
    expected = boxes.data[(boxes.xywh[:, 2:] > 0).all(1)].cpu().numpy()
    # Once clipped to the slice, two boxes may overlap enough to be one finding.
    merged = [np.nanmax(overlaps(box, expected[:n]), initial=0) >= 0.3 for n, box in enumerate(expected)]
    expected, findings = expected[~np.array(merged, bool)], model(values).findings
    assert len(findings) == len(expected) > 0
    assert np.abs([finding.box for finding in findings] - expected[:, :4]).max() <= 1
    assert np.abs([finding.score for finding in findings] - expected[:, 4]).max() <= 1e-3


@pytest.fixture(autouse=True)
def _threads():
    import torch

    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)  # Predicting lowers it.


@pytest.mark.parametrize("name", ["yolov5n", "yolov8n"])
def test_boxes_on_real_slices_are_ultralytics_own(dbt_parts, tmp_path, name):
    paths = sorted(shared("data/mammography/malignant").iterdir())[::12]
    slices = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]
    assert {values.shape for values in slices} == {(2457, 1890), (2457, 1996)}
    weights = make_yolo(name, tmp_path / "best.pt", slices, 1280, share=0.0005)
    yolo = import_ultralytics().YOLO(weights)
    with radedge.load(build_dbt([weights], dbt_parts[1], tmp_path / "bundle").path, "cpu") as model:
        for values in slices:
            assert_ultralytics_agrees(model, yolo, values, 1280)


@pytest.fixture(scope="module")
def one_detector(dbt_parts, tmp_path_factory):
    return build_dbt(dbt_parts[0][1:], dbt_parts[1], tmp_path_factory.mktemp("one") / "bundle", size=320).path


@pytest.mark.parametrize("place", PLACES)
def test_boxes_at_odd_sizes_are_ultralytics_own(dbt_parts, one_detector, place):
    yolo = import_ultralytics().YOLO(dbt_parts[0][1])
    with options_for(place) as options, radedge.load(one_detector, **options) as model:
        for seed, shape in enumerate([(307, 250), (211, 533), (641, 401), (97, 97), (307, 250)]):
            assert_ultralytics_agrees(model, yolo, phantom(seed, shape), 320)
