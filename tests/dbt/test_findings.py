"""From boxes to findings and crops."""

from types import SimpleNamespace

import numpy as np
import pytest

from radedge.core.contrast import span_of, stretch
from radedge.core.geometry import Box, Letterbox, overlaps
from radedge.core.volumes import Volume
from radedge.pipelines.dbt import lesions
from radedge.pipelines.dbt.lesions import (
    CropCache,
    Detection,
    in_pixels,
    link_3d,
    nms_3d,
    square_around,
    whole_pixels,
)
from radedge.pipelines.dbt.settings import Settings
from support.shared import shared


def counted(slices):
    decoded = []

    def decode(index):
        decoded.append(index)
        return slices[index]

    return Volume(None, tuple(range(len(slices))), decode, decode), decoded


@pytest.mark.parametrize("way", ["held", "decoded again", "clahe"])
def test_slices_squares_and_crops_are_the_authors(way):
    vectors = np.load(shared("vectors/dbt_preprocessing.npz"))
    turned = vectors["stored"][:, ::-1, ::-1]
    assert np.array_equal([stretch(values) for values in turned], vectors["slices_plain"])
    for number, (x, y, width, height) in enumerate(vectors["boxes_xywh"].tolist()):
        box, (volume, decoded) = Box(x, y, x + width, y + height), counted(vectors["stored"])
        square = square_around(box, turned.shape[1:])
        assert [square.x0, square.y0, square.width] == vectors["squares_x_y_side"][number].tolist()
        cache = CropCache(volume, SimpleNamespace(**vars(Settings) | {"crop_clahe": way == "clahe"}), True)
        if way != "decoded again":
            cache.offer(1, turned[1], span_of(turned[1]), np.array([[*box, 0.5]]))
        ((_, crop),) = cache.crops([Detection(box, 1, (1, 2), 0.5)], turned=True)
        assert np.array_equal(crop, vectors[f"crop_{'clahe' if way == 'clahe' else 'plain'}_{number}"])
        assert decoded == ([] if way == "held" else [1])


def test_only_the_best_squares_are_held_and_a_slice_is_decoded_once_for_the_rest(monkeypatch):
    monkeypatch.setattr(lesions, "HELD_BYTES", 2 * 2 * 10 * 10)
    slices = np.random.default_rng(0).integers(0, 1024, (3, 40, 90), np.uint16)
    boxes = [
        np.array([[x, 5, x + 10, 15, score] for x, score in each])
        for each in ([(0, 0.2), (20, 0.3)], [(40, 0.9)], [(60, 0.8)])
    ]
    volume, decoded = counted(slices)
    cache = CropCache(volume, Settings, True)
    for index, values in enumerate(slices):
        cache.offer(index, values, span_of(values), boxes[index])
    findings = list(nms_3d(boxes, volume.depths, (40, 90), 0.3, 0.25))
    found = dict(cache.crops(findings, turned=False))
    assert decoded == [0]
    for number, finding in enumerate(findings):
        assert np.array_equal(found[number], stretch(stretch(slices[finding.slice])[finding.box.slices]))


def test_a_box_that_a_later_slice_sets_free_needs_no_second_decoding():
    slices = np.random.default_rng(0).integers(0, 1024, (4, 20, 20), np.uint16)
    boxes = [np.array([[0, 0, 10, 10, score]]) for score in (0.3, 0.5, 0.7, 0.2)]
    volume, decoded = counted(slices)
    cache = CropCache(volume, Settings, True)
    for index, values in enumerate(slices):
        cache.offer(index, values, span_of(values), boxes[index])
    findings = list(nms_3d(boxes, volume.depths, (20, 20), 0.3, 0.25))
    assert [finding.slice for finding in findings] == [2, 0]
    assert len(list(cache.crops(findings, turned=False))) == 2
    assert decoded == []


def merged(boxes, depths):
    by_slice = [np.reshape(boxes.get(index, []), (-1, 5)).astype(float) for index in range(len(depths))]
    return [
        (each.slice, each.slice_range, each.score) for each in nms_3d(by_slice, depths, (99, 99), 0.3, 0.25)
    ]


def test_the_best_box_absorbs_its_neighbours_within_a_quarter_of_the_slices():
    at = {2: 0.5, 4: 0.9, 7: 0.6, 8: 0.7}
    boxes = {index: [0, 0, 10, 10, score] for index, score in at.items()} | {
        5: [0, 0, 10, 2.9, 0.2],
        3: [0, 0, 10, 3, 0.1],
    }
    assert merged(boxes, range(12)) == [(4, (2, 8), 0.9), (8, (8, 9), 0.7), (5, (5, 6), 0.2)]
    assert merged({}, range(12)) == []


def test_neighbours_are_neighbours_in_the_breast_not_in_the_file():
    boxes = {0: [0, 0, 10, 10, 0.9], 1: [0, 0, 10, 10, 0.5], 3: [0, 0, 10, 10, 0.4]}
    assert merged(boxes, [0, 3, 2, 1]) == [(0, (0, 4), 0.9), (1, (1, 2), 0.5)]


def linked(boxes, count=22, **options):
    by_slice = [np.reshape(boxes.get(index, []), (-1, 5)).astype(float) for index in range(count)]
    return [
        (each.slice, each.slice_range) for each in link_3d(by_slice, range(count), (99, 99), 0.3, **options)
    ]


def test_a_lesion_is_one_finding_however_deep_or_slanted_and_though_a_slice_misses_it():
    boxes = {index: [2 * index, 0, 2 * index + 10, 10, 0.9 - abs(index - 3) / 50] for index in range(20)}
    del boxes[12]
    assert linked(boxes) == [(3, (0, 20))]
    assert linked({}) == []


def test_clear_slices_part_two_lesions_and_blank_ones_do_not():
    boxes = {index: [0, 0, 10, 10, score] for index, score in {3: 0.5, 4: 0.9, 7: 0.8, 8: 0.4}.items()}
    assert linked(boxes) == [(4, (3, 5)), (7, (7, 9))]
    assert linked(boxes, blank=[5, 6]) == [(4, (3, 9))]


def test_a_wide_box_does_not_join_two_lesions_that_lie_side_by_side():
    boxes = {4: [[0, 0, 10, 10, 0.9], [12, 0, 22, 10, 0.8]], 5: [0, 0, 22, 10, 0.2]}
    assert linked(boxes) == [(4, (4, 6)), (4, (4, 5))]


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_storage_changes_no_lesion(seed):
    random = np.random.default_rng(seed)
    corners = [random.uniform(0, 30, (random.integers(4), 2)) for _ in range(30)]
    by_depth = [np.column_stack([each, each + 20, random.random(len(each))]) for each in corners]
    depths = random.permutation(30).tolist()
    found = link_3d([by_depth[depth] for depth in depths], depths, (99, 99), 0.3)
    expected = link_3d(by_depth, range(30), (99, 99), 0.3)
    assert [(each.box, depths[each.slice]) for each in found] == [each[:2] for each in expected]


@pytest.mark.parametrize("seed", range(20))
def test_geometry_holds_for_any_box(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 3000, 2).tolist())
    corners = np.sort(random.uniform(-0.1, 1.1, (30, 2, 2)).clip(0, 1), axis=1).reshape(-1, 4)
    rows = in_pixels(np.column_stack([corners, random.random(30)]), shape)
    rows[::2, 2:4] = rows[::2, :2] + (rows[::2, 2:4] - rows[::2, :2]) / 3000  # Thinner than a pixel.
    whole = np.array([[0, 0, shape[1], shape[0]]])
    for row in rows:
        box = whole_pixels(row, shape)
        assert np.abs(row[:4] - box).max() <= 1
        assert box.turned(shape).turned(shape) == box
        square = square_around(box, shape)
        assert (square.height, square.width) == tuple(min(max(box.width, box.height), side) for side in shape)
        for inner, outer in [(box, np.array([square])), (square, whole)]:
            area = np.prod(outer[0, 2:] - outer[0, :2])
            assert overlaps(np.array(inner), outer)[0] == pytest.approx(inner.width * inner.height / area)
    place = Letterbox.fit(shape, (1280, 1280), (1280, 1280))
    assert max(place.width, place.height) == 1280
    assert place.to_fractions(np.array(place.box)).tolist() == [0, 0, 1, 1]
