"""The Python API, which must behave alike wherever it runs."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.core.frames import Frame
from radedge.core.geometry import Box
from radedge.errors import BlankFrameError, InputError, UsageError
from support.models import assert_same, scan
from support.places import CUDA_PLACES, PLACES, options_for

FRAMES = [
    scan(0),
    scan(1, 400, 260, colour=True),
    scan(2, 97, 131),
    scan(3, 1300, 1500, colour=True),
    scan(4),
]


@pytest.fixture(params=["openvino", *CUDA_PLACES])
def model(request, small_bundle):
    with options_for(request.param) as options, radedge.load(small_bundle, **options) as model:
        yield model


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("bundle", ["small_bundle", "paper_bundle"])
def test_every_place_agrees_with_eager_pytorch(request, bundle, place):
    from radedge_bench.eager import EagerRadFormer

    path = request.getfixturevalue(bundle)
    with options_for(place) as options, radedge.load(path, as_published=True, **options) as model:
        eager = EagerRadFormer(model.bundle, "cpu")
        for pixels in FRAMES:
            result, expected = model(pixels), eager.batch([Frame("a", 0, pixels.view)])[0]
            assert result.roi.input_box == expected.roi.input_box
            assert [word.id for word in result.words] == [word.id for word in expected.words]
            np.testing.assert_allclose(result.logits["fusion"], expected.logits["fusion"], atol=1e-4)


def test_a_result_has_the_documented_parts(model):
    result = model(FRAMES[0])
    assert result.probabilities.sum() == pytest.approx(1)
    assert result.label == result.classes[result.probabilities.argmax()]
    assert (result.heat_map.shape, result.word_maps.shape) == ((7, 7), (10, 24, 24))
    np.testing.assert_allclose(result.attention.sum(axis=3), np.ones((2, 16, 2)), atol=1e-5)
    line = json.loads(json.dumps(result.to_dict()))
    assert line.keys() >= {"source", "status", "bundle", "device", "engine", "precision", "frame", "label"}
    assert (line["precision"], line["gate"]) == ("fp32", "reference")
    assert list(line["probabilities"]) == ["normal", "benign", "malignant"]
    assert list(line["logits"]) == ["global", "local", "fusion"]
    assert list(line["roi"]) == ["box", "input_box", "threshold"]
    assert [list(word) for word in line["words"]] == [["id", "weight", "lexicon"]] * 10


def test_a_later_frame_neither_changes_nor_inherits_an_earlier_result(model):
    first = model(FRAMES[0])
    kept = first.word_maps.copy()
    other = model(FRAMES[3])
    assert np.array_equal(first.word_maps, kept)
    assert not np.array_equal(other.word_maps, kept)
    assert_same(model(FRAMES[0]), first)


@pytest.mark.parametrize("batch", [1, 2, 3, 8])
def test_a_stream_equals_single_calls(model, batch):
    frames = [*FRAMES[:2], Frame("lazy", 7, FRAMES[2].view), *FRAMES[3:]]
    results = list(model.stream(frames, batch))
    assert [result.frame for result in results] == [0, 1, 7, 3, 4]
    for result, pixels in zip(results, FRAMES, strict=True):
        assert_same(result, model(pixels), 1e-4)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_camera_may_reuse_its_buffer(model, batch):
    def camera():
        buffer = np.empty_like(scan())
        for seed in range(5):
            buffer[...] = scan(seed)
            yield buffer

    for seed, result in enumerate(list(model.stream(camera(), batch))):
        assert_same(result, model(scan(seed)), 1e-4)


@pytest.mark.parametrize("batch", [1, 2])
def test_bad_frames_keep_their_place_in_a_stream(model, batch):
    def broken():
        raise InputError("cine.dcm: frame 1 is truncated. Copy it again.")

    frames = [np.zeros((50, 50), np.uint8), Frame("cine.dcm", 1, broken), FRAMES[0], None, 1.5, FRAMES[1]]
    results = list(model.stream(frames, batch))
    assert [result.status for result in results] == ["skipped", "failed", "ok", "failed", "failed", "ok"]
    assert (results[0].label, results[1].reason) == (None, "cine.dcm: frame 1 is truncated. Copy it again.")
    assert_same(results[5], model(FRAMES[1]), 1e-4)


def test_frames_taken_before_a_source_fails_are_answered(model):
    def unplugged():
        yield from (Frame("probe", index, FRAMES[0].view) for index in range(3))
        raise OSError("unplugged")

    seen = []
    with pytest.raises(OSError, match="unplugged"):
        seen.extend(result.frame for result in model.stream(unplugged(), 2))
    assert seen == [0, 1, 2]


def test_streams_can_be_nested_and_abandoned(model):
    outer, inner = model.stream(FRAMES), model.stream(FRAMES[::-1])
    assert_same(next(outer), model(FRAMES[0]))
    assert_same(next(inner), model(FRAMES[-1]))
    outer.close()
    assert_same(next(model.stream(FRAMES[2:])), model(FRAMES[2]))
    assert_same(next(inner), model(FRAMES[-2]))


def test_decoding_runs_ahead_on_other_threads_but_not_far(model):
    threads = []

    def decode():
        threads.append(threading.current_thread())
        return FRAMES[0]

    frames = (Frame("cine", index, decode) for index in range(850))
    next(model.stream(frames))
    assert threading.current_thread() not in threads
    assert 1 < next(frames).index < 10


def test_load_in_one_thread_and_call_from_others(model):
    expected = [model(pixels) for pixels in FRAMES[:3]]
    with ThreadPoolExecutor(3) as pool:
        for found, wanted in zip(pool.map(model, FRAMES[:3] * 3), expected * 3, strict=True):
            assert_same(found, wanted)


def test_boxes_are_in_the_stored_pixels_of_the_frame(model):
    banner = np.full((300, 400), 255, np.uint8)
    banner[70:250, 100:340] = FRAMES[0]
    inside, alone = model(Frame("a", 0, banner.view, Box(100, 70, 340, 250))), model(FRAMES[0])
    assert inside.roi.box == alone.roi.box.shifted(100, 70)
    assert inside.analysed_area == alone.analysed_area.shifted(100, 70)
    assert inside.word_area == pytest.approx(np.add(alone.word_area, [100, 70, 100, 70]))


def test_grey_rgb_and_pillow_give_one_result(model, tmp_path):
    grey = FRAMES[0]
    Image.fromarray(grey).save(tmp_path / "a.png")
    for twin in (
        np.dstack([grey] * 3),
        Image.fromarray(grey).convert("RGBA"),
        radedge.read(tmp_path / "a.png"),
    ):
        assert_same(model(twin), model(grey))


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (np.full((90, 90), 7, np.uint8), BlankFrameError, "blank"),
        (np.ones((90, 90), np.float32), InputError, "float32"),
        (np.ones((3, 90, 90), np.uint8), InputError, r"\(3, 90, 90\)"),
        (np.ones((0, 90), np.uint8), InputError, "too thin"),
        (np.ones((2, 900), np.uint8), InputError, "too thin"),
        (np.broadcast_to(np.uint8(1), (60000, 60000)), InputError, "past the limit"),
        ("scan.png", InputError, "radedge.read"),
    ],
)
def test_what_cannot_be_classified_is_refused(small_bundle, image, error, message):
    with radedge.load(small_bundle, "cpu") as model, pytest.raises(error, match=message):
        model(image)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "gpu"},
        {"engine": "tvm"},
        {"device": "cpu", "engine": "tensorrt"},
        {"precision": "int8"},
        {"rank": "size"},
        {"words": 33},
        {"batch": 0},
    ],
)
def test_a_wrong_option_is_named(small_bundle, options):
    with pytest.raises(UsageError, match=str([*options.values()][-1])):
        radedge.load(small_bundle, **options)


def test_a_stream_takes_files_of_one_frame_but_no_path_or_lone_image(small_bundle, tmp_path):
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.png")
    with radedge.load(small_bundle, "cpu") as model:
        assert next(model.stream([radedge.read(tmp_path / "a.png")])).source == str(tmp_path / "a.png")
        assert [result.status for result in model.stream(np.stack([FRAMES[0]] * 2))] == ["ok", "ok"]
        for mistake in ("cine.dcm", FRAMES[0], scan(0, 100, 100, colour=True)):
            with pytest.raises(UsageError):
                next(model.stream(mistake))


def test_the_ranking_and_its_length_can_be_chosen(small_bundle):
    with radedge.load(small_bundle, "cpu", rank="gradient", words=3) as model:
        result = model(FRAMES[0])
    assert [word.id for word in result.words] == result.rankings["gradient"].ids.tolist()
    assert result.word_maps.shape == (3, 24, 24)


def test_a_closed_model_says_so(model):
    stream = model.stream(FRAMES)
    next(stream)
    model.close()
    with pytest.raises(UsageError, match="closed"):
        model(FRAMES[0])
    with pytest.raises(UsageError, match="closed"):
        list(stream)


@pytest.mark.parametrize("bundle", ["small_bundle", "paper_bundle"])
def test_word_tiles_are_centred_on_the_patches_that_their_cells_see(request, bundle):
    with radedge.load(request.getfixturevalue(bundle), "cpu") as model:
        result = model(scan(0, 448, 448))  # Twice the input's size.
    (x0, y0, x1, y1), area = result.roi.input_box, result.word_area
    for cell in (0, 23):
        centre = 8 * cell + 33 / 2
        share = centre / 224 if bundle == "paper_bundle" else (centre + 16) / 256
        tile = [area[axis] + (cell + 0.5) / 24 * (area[axis + 2] - area[axis]) for axis in (0, 1)]
        assert tile == pytest.approx([2 * (x0 + share * (x1 - x0)), 2 * (y0 + share * (y1 - y0))])
