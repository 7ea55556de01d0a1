"""Each image step, on the host and as the real kernels, against the authors' outputs and each other."""

import zlib
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image

from radedge.core.frames import Frame
from radedge.core.geometry import Box, Window
from radedge.pipelines.radformer.host_steps import enlarge, otsu
from support.models import scan
from support.places import on_gpu, real_gpu, simulated
from support.shared import shared, shared_json
from support.steps import run_step, to_bytes

host = partial(run_step, None)


@pytest.fixture(params=["host", "kernels", "kernels-backwards", *on_gpu("gpu")])
def step(request):
    if request.param.startswith("kernels"):
        with simulated(backwards=request.param.endswith("backwards")) as device:
            yield partial(run_step, device)
    else:
        yield partial(run_step, real_gpu() if request.param == "gpu" else None)


@pytest.fixture(scope="module")
def cases():
    return shared_json("vectors/radformer_expected.json")["images"]


def test_inputs_of_both_branches_are_the_authors_to_the_byte(step, cases):
    images = step("prepare_input", [Image.open(shared("data/" + case["image"])) for case in cases])
    crops = step("crop_release", images, np.array([[*case["box"], 0] for case in cases], "i4"))
    assert [zlib.crc32(to_bytes(x)) for x in images] == [case["input"]["uint8_crc32"] for case in cases]
    assert [zlib.crc32(to_bytes(x)) for x in crops] == [case["local_input"]["uint8_crc32"] for case in cases]


def test_boxes_and_thresholds_are_the_authors(step, cases):
    cases = shared_json("vectors/radformer_roi_cases.json")["cases"] + cases
    _, rois = step("find_roi", np.array([case["channel_sum"] for case in cases], "f4"))
    assert rois.tolist() == [[*case["box"], case["otsu_threshold"]] for case in cases]


def odd_frames():
    random = np.random.default_rng(1)
    sizes = [
        (224, 224),
        (225, 224),
        (224, 227),
        (1, 1),
        (2, 90),
        (1080, 1920),
        *random.integers(20, 700, (6, 2)),
    ]
    frames = [random.integers(0, 256, (*size, 3)[: 2 + i % 2], np.uint8) for i, size in enumerate(sizes)]
    return [*frames, frames[-1][::-1, ::2, ::-1], frames[-2][:, :, None]]


def test_resize_is_pillows_at_any_size(step):
    frames = odd_frames()
    for pixels, image in zip(frames, step("prepare_input", frames), strict=True):
        source = Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")
        width, height = (int(224 * side / min(source.size)) for side in source.size)
        left, top = round((width - 224) / 2), round((height - 224) / 2)
        expected = np.asarray(source.resize((width, height), Image.Resampling.BILINEAR))
        assert np.array_equal(to_bytes(image), expected[top : top + 224, left : left + 224])


def test_the_largest_frame_fits_the_taps(step):
    pixels = np.tile(np.random.default_rng(2).integers(0, 256, (100, 100), np.uint8), (100, 100))
    expected = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BILINEAR)
    assert np.array_equal(to_bytes(step("prepare_input", [pixels])[0])[:, :, 1], expected)


def test_only_the_tissue_region_is_read(step):
    pixels, region = scan(colour=True), Box(30, 21, 200, 170)
    framed, cut = step("prepare_input", [Frame("a", 0, pixels.view, region), pixels[region.slices]])
    assert np.array_equal(framed, cut)


def random_boxes(count):
    random = np.random.default_rng(3)
    edges = [
        np.sort([random.choice(225, 2, replace=False) for _ in "xy"]).T.ravel() for _ in range(count - 3)
    ]
    return np.array(
        [[*box, 0] for box in [(0, 0, 224, 224), (0, 0, 1, 223), (223, 223, 224, 224), *edges]], "i4"
    )


def test_release_crop_is_the_same_everywhere(step):
    images = host("prepare_input", odd_frames())
    boxes = random_boxes(len(images))
    assert np.array_equal(step("crop_release", images, boxes), host("crop_release", images, boxes))


def test_paper_crop_cuts_the_frame_at_full_resolution(step):
    frames = odd_frames()[:-1]
    boxes = random_boxes(len(frames))
    for pixels, box, crop in zip(
        frames, boxes.tolist(), step("crop_paper", frames, boxes, crop="paper"), strict=True
    ):
        cut = Window.centre_crop(Box(0, 0, pixels.shape[1], pixels.shape[0]), 224).box_to_frame(Box(*box[:4]))
        expected = Image.fromarray(pixels[cut.slices]).convert("RGB")
        for size in ((224, cut.height), (224, 224)):  # Horizontal first, even for a sliver.
            expected = expected.resize(size, Image.Resampling.BILINEAR)
        assert np.array_equal(to_bytes(crop), expected)


def channel_sums():
    """Smooth maps, peaky ones, and ones of a few values, which tie components and levels."""
    random = np.random.default_rng(4)
    size = 20, 7, 7
    maps = [random.uniform(0, 900, size), random.exponential(1, size) ** 3, random.integers(0, 3, size)]
    return np.concatenate([*maps, random.random(size) < 0.1, np.ones((1, 7, 7))]).astype("f4")


def test_release_roi_is_the_same_everywhere(step):
    for found, expected in zip(
        step("find_roi", channel_sums()), host("find_roi", channel_sums()), strict=True
    ):
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("method", ["otsu", "fixed", "hysteresis", "whole"])
def test_paper_roi_spans_the_whole_mask(step, method):
    sums = channel_sums()
    heats, rois = step("find_roi", sums, crop="paper", binarisation=method)
    for values, heat, roi in zip(sums, heats, rois.tolist(), strict=True):
        np.testing.assert_allclose(heat, 255 * (values - values.min()) / (np.ptp(values) or 1), rtol=1e-6)
        levels = enlarge(heat).astype(np.uint8)
        mask = {"otsu": levels > otsu(levels), "whole": levels >= 0}.get(method, levels >= 120)
        while method == "hysteresis":
            grown = cv2.dilate(mask.view(np.uint8), np.ones((3, 3))).view(bool) & (levels >= 50)
            if np.array_equal(grown, mask):
                break
            mask = grown
        rows, columns = np.nonzero(mask if mask.any() else ~mask)
        assert roi[:4] == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_a_row_that_rounding_frays_into_many_runs_gives_the_same_roi(step):
    # Two opposite slopes cancel on one row, which lies on the threshold.
    sums, slope = np.zeros((2, 7, 7), "f4"), np.linspace(-70, 70, 7, dtype="f4")
    sums[:, 2], sums[:, 3], sums[:, 5, 5] = 120 + slope * 31 / 64, 120 - slope * 33 / 64, 255
    sums[:, 2:4] *= np.float32(1 - 1e-7) ** np.arange(2)[:, None, None]
    expected = host("find_roi", sums, crop="paper", binarisation="fixed")
    starts = [np.diff((enlarge(heat) >= 120).astype(int)).clip(0).sum(axis=1).max() for heat in expected[0]]
    assert max(starts) > 5
    assert np.array_equal(step("find_roi", sums, crop="paper", binarisation="fixed")[1], expected[1])


def test_an_overflowed_heat_map_still_gives_a_box_inside_the_input(step):
    sums = channel_sums()[:3]
    sums[0, 3, 3], sums[1, 0, 0], sums[2] = np.inf, np.nan, np.nan
    heats, rois = step("find_roi", sums)
    for heat, (x0, y0, x1, y1, _) in zip(heats, rois, strict=True):
        assert not np.isfinite(heat).all()
        assert 0 <= x0 < x1 <= 224
        assert 0 <= y0 < y1 <= 224


@pytest.mark.parametrize("width", [10, 300, 2048])
def test_words_are_ranked_by_signed_value_with_the_lowest_id_on_ties(step, width):
    random = np.random.default_rng(width)
    scores = random.normal(size=(2, 3, width)).astype("f4")
    scores[0, 1], scores[0, 2], scores[1, 0] = scores[0, 1].round(), scores[0, 2] * 0, -abs(scores[1, 0])
    scores[1, 1, 7] = np.nan
    features = random.random((2, width, 24, 24), "f4")
    ids, weights, maps = step("top_words", scores, features)
    for frame, rank in np.ndindex(2, 3):
        values = np.nan_to_num(scores[frame, rank], nan=1e9)
        best = sorted(range(width), key=lambda word, values=values: (-values[word], word))[:10]
        assert ids[frame, rank].tolist() == best
        np.testing.assert_array_equal(weights[frame, rank], scores[frame, rank, best])
        assert np.array_equal(maps[frame, rank], features[frame, best])


def test_blank_means_at_most_two_grey_levels_in_the_analysed_area(step):
    def frame(*marks, colour=False):
        pixels = (
            np.full((100, 300, 3), (200, 30, 30), np.uint8) if colour else np.full((100, 300), 9, np.uint8)
        )
        for y, x, value in marks:
            pixels[y, x] = value
        return pixels

    blank = [frame(), frame((5, 150, 10)), frame((5, 5, 255)), frame(colour=True)]
    shown = [
        frame((49, 199, 11)),
        frame((0, 101, 8), (99, 151, 10)),
        frame((3, 133, 0), colour=True),
        scan() // 64,
    ]
    assert step("flag_blank", blank + shown).ravel().tolist() == [1] * 4 + [0] * 4
