"""Each DBT image step, on the host and as the real kernels, against the references and each other."""

from contextlib import closing
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from radedge.core.geometry import Letterbox, Window, overlaps
from radedge.cuda.gpu import Gpu
from radedge.cuda.staging import VIEW, Staging
from radedge.pipelines.dbt.cuda_steps import CudaClassification, CudaDetection
from radedge.pipelines.dbt.host_steps import HostClassification, HostDetection
from radedge.pipelines.dbt.settings import FULL, MAX_BOXES, NMS, NOT_FINITE
from radedge.pipelines.dbt.tissue import surveyed
from support.places import on_gpu, real_gpu, simulated
from support.shared import shared, shared_json
from support.steps import put

RULES = SimpleNamespace(confidence=0.1, nms_iou=0.1, ensemble_iou=0.3, ensemble_confidence=0.05)


def run(device, *calls):
    """Each call is a step's name and arguments. Arrays are updated in place, and lists are frames."""
    detecting = hasattr(HostDetection, calls[0][0])
    if device is None:
        steps = HostDetection(RULES) if detecting else HostClassification()
        for name, *arguments in calls:
            getattr(steps, name)(*(_pictures(a) if isinstance(a, list) else a for a in arguments))
        return
    with closing(Gpu(device)) as gpu, gpu.in_use():
        steps = CudaDetection(RULES, gpu, 5000) if detecting else CudaClassification(gpu, 16)
        for name, *arguments in calls:
            placed = [_on_gpu(gpu, argument) for argument in arguments]
            getattr(steps, name)(*placed)
            for argument, there in zip(arguments, placed, strict=True):
                if isinstance(argument, np.ndarray):
                    argument[...] = gpu.read(there)


def _pictures(frames):
    return [surveyed(frame).picture(Window.whole(frame.shape, 224)) for frame in frames]


def _on_gpu(gpu, value):
    if isinstance(value, list):
        value = np.array(
            [Staging(gpu).view_of(*picture, streaming=True) for picture in _pictures(value)], VIEW
        )
        gpu.device.synchronize(gpu.copy_stream)
    return put(gpu, value) if isinstance(value, np.ndarray) else value


@pytest.fixture(params=["host", "kernels", "kernels-backwards", *on_gpu("gpu")])
def steps(request):
    if request.param.startswith("kernels"):
        with simulated(backwards=request.param.endswith("backwards")) as device:
            yield partial(run, device)
    else:
        yield partial(run, real_gpu() if request.param == "gpu" else None)


def shown(steps, values, limit=None, canvas=None):
    """The levels that a detector sees. By default, at the slice's own size."""
    image = np.zeros((1, 1, *(canvas or values.shape)), "f4")
    steps(("equalise", [values]), ("letterbox", [values], limit or values.shape, image))
    levels = np.rint(image[0, 0] * 255).astype(np.uint8)
    assert np.array_equal(levels / np.float32(255), image[0, 0])
    return levels


def by_the_book(values):
    def stretch(v):
        return (255 * (v.astype(int) - v.min()) // max(int(np.ptp(v)), 1)).astype(np.uint8)

    return stretch(cv2.createCLAHE(2.0, (8, 8)).apply(stretch(values)))


def test_turned_and_equalised_slices_are_the_authors(steps):
    vectors = np.load(shared("vectors/dbt_preprocessing.npz"))
    assert surveyed(vectors["stored"][0]).survey.needs_turning("R")
    for stored, expected in zip(vectors["stored"], vectors["slices_clahe"], strict=True):
        assert np.array_equal(shown(steps, stored[::-1, ::-1]), expected)


def test_clahe_is_opencvs_at_any_size_and_depth(steps):
    random = np.random.default_rng(0)
    for shape in [(1, 1), (3, 5), (64, 64), (64, 61), (9, 300), *random.integers(8, 200, (4, 2)).tolist()]:
        top = int(random.choice([3, 255, 1023, 65535]))
        values = (top * random.random(shape) ** 3).astype(np.uint16)
        assert np.array_equal(shown(steps, values), by_the_book(values)), shape
    assert not shown(steps, np.full((20, 20), 700, np.uint16)).any()


def test_a_real_slice_reaches_the_detectors_as_opencv_would_bring_it(steps):
    path = shared("data/mammography/malignant/DBT-P01139_DBT-S01170_rcc_slice045.jpg")
    values = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).astype(np.uint16) * 4
    expected = np.pad(cv2.resize(by_the_book(values), (1040, 1280)), ((0, 0), (8, 8)), constant_values=114)
    assert np.array_equal(shown(steps, values, (1280, 1280), (1280, 1056)), expected)


@pytest.mark.parametrize("shape", [(192, 128), (37, 30), (61, 203), (333, 7), (1, 40), (96, 96)])
def test_the_letterbox_is_opencvs_up_and_down(steps, shape):
    values = np.random.default_rng(1).integers(0, 1024, shape, np.uint16)
    place, expected = Letterbox.fit(shape, (96, 96), (96, 128)), np.full((96, 128), 114, np.uint8)
    expected[place.box.slices] = cv2.resize(by_the_book(values), (place.width, place.height))
    assert np.array_equal(shown(steps, values, (96, 96), (96, 128)), expected)


def select(steps, boxes, confidence):
    """On a canvas of 1024×1024 that the slice fills. Gives boxes in its pixels, and the flags."""
    kept, flags = np.ones((1, MAX_BOXES, 5)), np.full((1, 1), -1, "i4")
    raw = np.array(boxes, "f4").T[None].copy(), np.array([confidence], "f4")
    steps(("select_boxes", [np.zeros((4, 4), np.uint16)], (1024, 1024), *raw, kept, flags))
    assert not kept[0, kept[0, :, 4] == 0].any()
    return kept[0, kept[0, :, 4] > 0] * (1024, 1024, 1024, 1024, 1), flags.item()


@pytest.mark.parametrize("seed", range(3))
def test_suppression_is_greedy_and_the_same_everywhere(steps, seed):
    random = np.random.default_rng(seed)
    boxes = np.column_stack([random.uniform(60, 960, (3000, 2)), random.uniform(20, 120, (3000, 2))])
    confidence = (random.random(3000) ** 6).round(2)  # With many ties.
    found, flags = select(steps, boxes, confidence)
    corners, expected = (
        np.column_stack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]),
        [],
    )
    for cell in sorted(np.flatnonzero(confidence > 0.1), key=lambda cell: -confidence[cell]):
        if not (overlaps(corners[cell], corners[expected]) > 0.1).any():
            expected.append(cell)
    np.testing.assert_allclose(found, np.column_stack([corners, confidence])[expected], atol=1e-3)
    assert flags == 0
    assert np.array_equal(found, select(partial(run, None), boxes, confidence)[0])


@pytest.mark.parametrize("nms", NMS)
def test_classes_are_suppressed_as_torchvision_does(steps, nms):
    import torch
    from torchvision.ops import batched_nms, box_convert

    random = np.random.default_rng(0)
    boxes = random.uniform((200, 200, 20, 20), (800, 800, 200, 200), (400, 4)).astype("f4")
    by_class = (random.random((1, 3, 400)) ** 9).astype("f4")
    kept, classes, best = np.ones((1, MAX_BOXES, 5)), np.ones((1, MAX_BOXES), "i4"), by_class.max(axis=1)
    raw = boxes.T[None].copy(), best, kept, np.zeros((1, 1), "i4")
    steps(("select_boxes", [np.zeros((4, 4), np.uint16)], (1024, 1024), *raw, nms, by_class, classes))
    kinds = by_class[0].argmax(axis=0)
    groups = torch.tensor({"by class": kinds, "agnostic": 0 * kinds, "none": np.arange(400)}[nms])
    cells = batched_nms(
        box_convert(torch.tensor(boxes), "cxcywh", "xyxy"), torch.tensor(best[0]), groups, 0.1
    )
    cells = [cell for cell in cells.tolist() if best[0, cell] > 0.1]
    assert kept[0, :, 4].tolist() == [*best[0, cells], *[0] * (MAX_BOXES - len(cells))]
    assert classes[0, : len(cells)].tolist() == kinds[cells].tolist()


@pytest.mark.parametrize(("count", "flag"), [(0, 0), (MAX_BOXES, 0), (MAX_BOXES + 1, FULL), (900, FULL)])
def test_a_full_list_keeps_the_best_and_says_so(steps, count, flag):
    boxes = [(16 + 32 * (n % 30), 16 + 32 * (n // 30), 10, 10) for n in range(900)]
    confidence = np.where(np.arange(900) < count, np.random.default_rng(0).uniform(0.2, 1, 900), 0).astype(
        "f4"
    )
    found, flags = select(steps, boxes, confidence)
    assert found[:, 4].tolist() == sorted(confidence.tolist(), reverse=True)[: min(count, MAX_BOXES)]
    assert flags == flag


def test_boxes_are_clipped_and_an_empty_one_ends_its_round(steps):
    found, _ = select(steps, [(0, 1024, 40, 40), (500, 500, 0, 0)], [0.9, 0.8])
    assert found[:, :4].tolist() == [[0, 1004, 20, 1024], [500, 500, 500, 500]]


@pytest.mark.parametrize(
    ("box", "confidence"), [((9, 9, 9, 9), np.nan), ((9, 9, 9, 9), np.inf), ((9, np.nan, 9, 9), 0.5)]
)
def test_an_output_that_is_not_finite_is_flagged(steps, box, confidence):
    found, flags = select(steps, [(99, 99, 9, 9), box], [0.9, confidence])
    assert (len(found), flags) == (0, NOT_FINITE)


def ensemble(steps, first, second):
    lists, found = np.zeros((2, 1, MAX_BOXES, 5)), np.ones((1, 2 * MAX_BOXES, 5))
    for target, rows in zip(lists, (first, second), strict=True):
        target[0, : len(rows)] = corners_of(rows)
    steps(("ensemble", *lists, found))
    return found[0, found[0, :, 4] > 0]


def corners_of(rows):
    rows = np.reshape(rows, (-1, 5))
    return np.column_stack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2, rows[:, 4]])


def test_the_ensemble_is_the_authors(steps):
    for case in shared_json("vectors/ensemble_cases.json")["cases"]:
        found, expected = ensemble(steps, case["v5"], case["v8"]), corners_of(case["expected"])
        in_order = [sorted(rows.round(9).tolist()) for rows in (found, expected)]
        np.testing.assert_allclose(*in_order, atol=1e-6, err_msg=case["name"])


def test_a_crowded_ensemble_conserves_confidence(steps):
    lists = np.random.default_rng(0).uniform((0, 0, 0.05, 0.05, 0.1), (1, 1, 0.1, 0.1, 1), (2, MAX_BOXES, 5))
    found = ensemble(steps, *lists)
    assert MAX_BOXES < len(found) < 2 * MAX_BOXES - 50
    assert found[:, 4].sum() == pytest.approx(lists[:, :, 4].sum() / 2)
    assert np.array_equal(found, ensemble(partial(run, None), *lists))


def test_crops_are_resized_as_pillow_does(steps):
    random = np.random.default_rng(0)
    crops = [random.integers(0, 256, shape, np.uint8) for shape in [(1, 1), (31, 31), (224, 224), (700, 650)]]
    images = np.zeros((4, 1, 224, 224), "f4")
    steps(("prepare_crops", crops, images))
    resized = np.stack(
        [Image.fromarray(crop).resize((224, 224), Image.Resampling.BILINEAR) for crop in crops]
    )
    assert np.array_equal(images[:, 0], resized / np.float32(127.5) - 1)


def explain(steps, maps, ranked=None):
    maps = np.array(maps, "f4")
    ids = np.zeros((len(maps), ranked or maps.shape[1]), "i4")
    boxes = np.zeros((*ids.shape, 4), "i4")
    steps(("rank_prototypes", maps, ids), ("box_prototypes", maps, ids, boxes))
    return ids.tolist(), boxes


def test_prototype_boxes_are_the_authors(steps):
    cases = shared_json("vectors/protopnet_expected.json")["cases"]
    ids, boxes = explain(steps, [[top["activation_map"] for top in case["top3"]] for case in cases])
    assert ids == [[0, 1, 2]] * len(cases)
    assert boxes[:, :, [1, 3, 0, 2]].tolist() == [
        [top["box_y0_y1_x0_x1"] for top in case["top3"]] for case in cases
    ]


def test_many_prototypes_are_ranked_with_the_lowest_id_on_a_tie(steps):
    maps = np.random.default_rng(0).normal(size=(2, 300, 7, 7)).round(1)
    ids, boxes = explain(steps, maps, 4)
    assert ids == np.argsort(-maps.max(axis=(2, 3)), kind="stable")[:, :4].tolist()
    assert np.array_equal(boxes, explain(partial(run, None), maps, 4)[1])


def test_a_flat_map_gives_the_whole_crop_and_equal_peaks_share_a_box(steps):
    peaks = np.full((7, 7), 0.1)
    peaks[1, 1] = peaks[5, 5] = 2
    ids, boxes = explain(steps, [[np.full((7, 7), 0.37), peaks, np.full((7, 7), np.nan)]])
    assert ids == [[1, 0, 2]]
    x0, y0, x1, y1 = boxes[0, 0].tolist()
    assert 16 < x0 == y0 == 224 - x1 == 224 - y1 < 48
    assert boxes[0, 1:].tolist() == [[0, 0, 224, 224]] * 2
