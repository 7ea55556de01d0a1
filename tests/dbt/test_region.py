"""The breast region: its geometry, its steps on the host and as kernels, and the model that uses it."""

from dataclasses import replace

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.core import contrast
from radedge.core.geometry import Box, Letterbox
from radedge.cuda.staging import VIEW, Staging
from radedge.errors import UsageError
from radedge.pipelines.dbt.cuda_steps import CudaDetection
from radedge.pipelines.dbt.host_steps import HostDetection, letterboxed
from radedge.pipelines.dbt.region import Regions, regions_of
from radedge.pipelines.dbt.settings import MAX_BOXES, Settings
from radedge.pipelines.dbt.tissue import cleaned, surveyed
from support.detectors import assert_same_findings, phantom
from support.gpu_decoder import with_decoder
from support.steps import put
from support.volumes import write_volume

SHAPE = 307, 250


def breast(seed, width, side="L"):
    values = np.pad(phantom(seed, (SHAPE[0], width)), ((0, 0), (0, SHAPE[1] - width)))
    return values if side == "L" else values[::-1, ::-1]


def patch_in(random, shape):
    """A slice with one patch of tissue on a background that is not zero, and the patch's box."""
    height, width = (
        int(random.integers(1, side * share + 2)) for side, share in zip(shape, (0.99, 0.6), strict=True)
    )
    top, left = int(random.integers(shape[0] - height + 1)), int(random.integers(shape[1] - width + 1))
    values, box = random.integers(40, 43, shape, np.uint16), Box(left, top, left + width, top + height)
    values[box.slices] = random.integers(900, 1024, (height, width))
    return values, box


def test_a_window_is_on_the_grid_and_holds_every_pixel_that_tissue_touches_and_a_margin():
    random, used = np.random.default_rng(0), 0
    for _ in range(300):
        side, step = int(random.choice([320, 384, 640])), int(random.choice([32, 64]))
        regions, rows = Regions((side, side), step), int(random.integers(20, 900))
        shape = rows, int(rows * random.uniform(0.5, 1.1))
        values, box = patch_in(random, shape)
        assert surveyed(values).survey.tissue == box
        if (region := regions.around(box, shape)) is None:
            continue
        used += 1
        canvas = Letterbox.least_canvas(shape, regions.limit, step)
        place, (height, width) = Letterbox.fit(shape, regions.limit, canvas), region.size
        left, top = region.window.left + place.left, region.window.top + place.top
        assert region.size in regions.shapes
        assert left % step == top % step == 0
        assert 0 <= left <= canvas[1] - width
        assert 0 <= top <= canvas[0] - height
        lit = letterboxed(np.where(values > 99, 255, 114).astype(np.uint8), regions.limit, canvas) > 114
        margin, (ys, xs) = side // 40, np.nonzero(lit)
        if len(ys):
            assert left <= max(xs.min() - margin, 0) <= min(xs.max() + margin, canvas[1] - 1) < left + width
            assert top <= max(ys.min() - margin, 0) <= min(ys.max() + margin, canvas[0] - 1) < top + height
        assert region.area.joined(box) == region.area
    assert used > 150


def test_a_faint_edge_or_a_noisy_background_widens_the_search_and_a_label_does_not():
    def window(values):
        return Regions((320, 320), 32).around(cleaned(values).survey.tissue, SHAPE)

    values = breast(0, 100)
    assert window(values).size == (320, 128)
    labelled, faint = values.copy(), values.copy()
    labelled[5:15, 236:240], faint[150, 150] = 400, 5
    assert window(labelled) == window(values)
    assert window(faint).area.x1 > 150
    assert window(values + np.random.default_rng(0).integers(0, 9, SHAPE, np.uint16)) is None


def view_of(gpu, picture):
    view = np.array([Staging(gpu).view_of(*picture, streaming=True)], VIEW)
    gpu.device.synchronize(gpu.copy_stream)
    return put(gpu, view)


def test_a_window_has_the_whole_canvases_pixels_and_its_boxes_come_back_to_the_slice(gpu, dbt_bundle):
    settings, regions = Settings.of(Bundle.open(dbt_bundle)), Regions((160, 160), 32)
    host, kernels = HostDetection(settings), CudaDetection(settings, gpu, 1)
    for values in (breast(0, 90), breast(1, 120, "R")):
        region = regions.around(surveyed(values).survey.tissue, SHAPE)
        picture, place = surveyed(values).picture(region.window), Letterbox.fit(SHAPE, (160, 160), (160, 160))
        left, top = region.window.left + place.left, region.window.top + place.top
        whole = letterboxed(contrast.equalise(contrast.stretch(values)), (160, 160), (160, 160))
        expected = whole[top:, left:][: region.size[0], : region.size[1]] / np.float32(255)
        image = np.zeros((1, 1, *region.size), "f4")
        raw = np.array([[[40], [50], [10], [20]]], "f4"), np.ones((1, 1), "f4")
        given = [image, *raw, np.zeros((1, MAX_BOXES, 5)), np.zeros((1, 1), "i4")]
        there = [put(gpu, array) for array in given]
        for steps, frames, (image, *rest) in (
            (host, [picture], given),
            (kernels, view_of(gpu, picture), there),
        ):
            steps.equalise(frames)
            steps.letterbox(frames, None, image)
            steps.select_boxes(frames, None, *rest)
        assert all(np.array_equal(a, gpu.read(b)) for a, b in zip(given, there, strict=True))
        assert np.array_equal(given[0][0, 0], expected)
        assert np.array_equal(
            given[3][0, 0, :4], place.to_fractions(np.array([35, 40, 45, 60]) + [left, top] * 2)
        )


@pytest.fixture(scope="module")
def model(dbt_bundle):
    with radedge.load(dbt_bundle, "cpu", region=True) as loaded:
        yield loaded


def test_each_slice_has_its_own_window_whatever_came_before(model, tmp_path):
    slices = np.stack([breast(0, 100), breast(1, 170), breast(2, 100)])
    result = model(slices)
    assert (result.to_dict()["region"], result.searched, result.provenance.gate) == (
        [0, 0, 172, 307],
        3,
        "not run",
    )
    assert model(slices[:1]).region.x1 < 172
    assert model(np.stack([slices[0], phantom(0) + phantom(0, side="R")])).to_dict()["region"] is None
    assert model(slices).to_dict() == result.to_dict()
    turned = model(radedge.read(write_volume(tmp_path / "a.dcm", slices[:, ::-1, ::-1])))
    assert turned.region == result.region.turned(SHAPE)
    assert [f.box.turned(SHAPE) for f in turned.findings] == [f.box for f in result.findings] != []


def test_slices_that_a_gpu_decodes_get_the_same_windows_and_one_graph_serves_both_sides(
    dbt_bundle, model, simulator, tmp_path
):
    slices = np.stack([breast(0, 100), breast(1, 100, "R"), breast(2, 170), breast(3, 100)])
    volume = radedge.read(write_volume(tmp_path / "a.dcm", slices, laterality="R"))
    with with_decoder(dbt_bundle, simulator, region=True, stride=2) as (other, decoder):
        result = other(volume)
        assert (len(other._runners._evictable), len(simulator.tensorrt.builds)) == (3, 3)
    assert (result.region, result.searched, decoder.decoded) == (model(volume).region, 4, 4)
    assert_same_findings(result, model(volume))


def test_what_cannot_use_the_region_is_refused(dbt_bundle, small_bundle):
    with pytest.raises(UsageError, match="for tomosynthesis"):
        radedge.load(small_bundle, stride=2)
    bundle = Bundle.open(dbt_bundle)
    first, second = bundle.manifest.settings["detectors"]
    for change, message in (
        ({"fixed": True, "limit": [320, 288]}, "one size"),
        ({"limit": [320, 352]}, "differ"),
    ):
        settings = {**bundle.manifest.settings, "detectors": [first, second | change]}
        with pytest.raises(UsageError, match=message):
            regions_of(replace(bundle, manifest=replace(bundle.manifest, settings=settings)))
