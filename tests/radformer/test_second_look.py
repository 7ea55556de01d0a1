"""A doubtful frame runs again in FP32."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.core.frames import Frame
from radedge.core.geometry import Box
from radedge.errors import BlankFrameError, NonFiniteError
from support.models import assert_same, scan
from support.places import CUDA_PLACES, options_for
from support.variants import with_second_look

SCANS = [scan(seed, colour=seed % 2) for seed in range(4)]


@pytest.fixture(scope="module")
def split(small_bundle):
    """A margin that two of the scans are within."""
    with radedge.load(small_bundle, "cpu") as model:
        return float(np.median([model(pixels).margin for pixels in SCANS]))


@pytest.mark.parametrize("place", CUDA_PLACES)
def test_only_frames_within_the_margin_get_fp32s_result(small_bundle, split, place):
    with (
        options_for(place) as options,
        radedge.load(with_second_look(small_bundle, split), precision="fp16", **options) as model,
        radedge.load(small_bundle, precision="fp32", **options) as reference,
    ):
        pairs = [(model(pixels), reference(pixels)) for pixels in SCANS]
        with pytest.raises(BlankFrameError):
            model(np.zeros((99, 99), np.uint8))
    assert [found.second_look for found, _ in pairs].count("margin") == 2
    for found, expected in pairs:
        assert found.to_dict().get("second_look") == found.second_look
        if expected.margin < split:
            assert_same(found, expected, 1e-5)
        else:
            assert not np.array_equal(found.logits["fusion"], expected.logits["fusion"])


@pytest.mark.parametrize("place", ["openvino", *CUDA_PLACES])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_stream_keeps_its_order_and_its_frames_may_be_overwritten(small_bundle, place, batch):
    region, memory = Box(10, 30, 200, 170), np.empty_like(SCANS[0])
    cut = Frame("cut.png", 0, lambda: SCANS[1], region)

    def frames():
        yield "no frame"
        for pixels in SCANS[::2]:
            memory[...] = pixels
            yield memory
            memory[...] = 0
        yield cut

    with (
        options_for(place) as options,
        radedge.load(with_second_look(small_bundle, 1e9), precision="fp16", batch=batch, **options) as model,
        radedge.load(small_bundle, precision="fp32", **options) as reference,
    ):
        refused, *results = model.stream(frames())
        assert refused.status == "failed"
        for found, frame in zip(results, [*SCANS[::2], cut], strict=True):
            assert_same(found, reference(frame), 1e-5)


def test_an_overflow_gets_a_second_look_that_needs_no_preparing(small_bundle, simulator, monkeypatch):
    overflows = []

    def overflow(outputs):
        if "logits" in outputs and overflows:
            outputs["logits"] = outputs["logits"] * overflows.pop()

    simulator.tensorrt.tamper = overflow
    with radedge.load(with_second_look(small_bundle, 1e-9), "cuda", "fp16", engine="tensorrt") as model:
        monkeypatch.setattr(simulator, "begin_capture", None)
        overflows[:] = [np.float32("nan")]
        assert model(scan()).second_look == "overflow"
        assert model(scan()).second_look is None
        overflows[:] = [np.float32("nan")] * 2
        with pytest.raises(NonFiniteError, match="overflowed in fp32"):
            model(scan())


def test_the_margin_is_kept_in_a_format_that_older_releases_refuse(small_bundle, tmp_path):
    folder, bundle = shutil.copytree(small_bundle, tmp_path / "copy"), with_second_look(small_bundle, 0.5)
    (folder / "manifest.json").write_text(text := bundle.manifest.to_json())
    assert '"format": 3' in text
    assert Bundle.open(folder) == replace(bundle, path=folder)
