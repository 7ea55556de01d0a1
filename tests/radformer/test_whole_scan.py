"""Panes, windows and declining. The demo is trained, so it can tell the phantoms' lesions apart."""

import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle
from radedge.bundle.folder import Early
from radedge.core.frames import Frame
from radedge.core.geometry import Box, Orientation
from radedge.engines.selection import ENGINES
from radedge.errors import BlankFrameError, DeclinedError, UsageError
from radedge.execution.sequence import Picture
from radedge.execution.stream import run_many
from radedge.execution.tracing import Trace
from radedge.phantoms import ultrasound
from radedge.pipelines.domain import Reference
from radedge.pipelines.radformer.clips import UNLIKE, decide
from radedge.pipelines.radformer.layout import windows_over
from support.models import assert_same, scan
from support.places import CUDA_PLACES, options_for
from support.shared import ROOT

DEMO = ROOT / "engines/demo-ultrasound"
CLASSES = ("normal", "benign", "malignant")


@pytest.fixture(scope="module")
def demo():
    with radedge.load(DEMO, "cpu", "fp32", any_image=True) as model:
        yield model


@pytest.fixture(scope="module")
def model(small_bundle):
    with radedge.load(small_bundle, "cpu") as model:
        yield model


@pytest.fixture(scope="module")
def squares():
    """The centre of a phantom of each class."""
    found = {}
    for seed, label in enumerate(CLASSES):
        pixels = ultrasound.sweep(np.random.default_rng(seed), label)[0][0]
        side = min(pixels.shape)
        left = (pixels.shape[1] - side) // 2
        found[label] = pixels[:side, left : left + side]
    return found


def frame_of(pixels, **known):
    return Frame("scan.dcm", 0, pixels.view, **{"region": Box.whole(pixels.shape), **known})


def test_windows_overlap_and_reach_both_ends():
    random = np.random.default_rng(0)
    for _ in range(300):
        x, y, width, height = map(int, random.integers(60, 1500, 4))
        pane, aspect = Box(x, y, x + width, y + height), random.choice([1, 0.75, 4 / 3])
        areas = [window.area for window in windows_over(pane, aspect)]
        long = max(width / (height * aspect), height * aspect / width)
        assert all(pane.shared_area(area) == area.area for area in areas)
        assert all(area.width == pytest.approx(area.height * aspect, rel=0.06) for area in areas)
        if long > 1.27:
            ordered = sorted(areas)
            assert ordered[0].joined(ordered[-1]) == pane
            assert all(a.shared_area(b) > 0.35 * a.area for a, b in pairwise(ordered))
        assert len(areas) == 1 or long > 1.24


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("way", [1, -1])
def test_a_cancer_at_the_end_of_a_long_scan_decides(demo, squares, axis, way):
    parts = [squares["normal"], squares["normal"], squares["malignant"]][::way]
    result = demo(frame_of(pixels := np.concatenate(parts, axis)))
    side = len(squares["normal"])
    assert result.label == "malignant"
    assert result.covered == (Box.whole(pixels.shape),)
    start = 2 * side * (way > 0)
    lesion = Box(0, 0, side, side).shifted(start * axis, start * (1 - axis))
    assert result.analysed_area.shared_area(lesion) >= lesion.area / 2


@pytest.mark.parametrize("colour", [False, True])
def test_a_side_window_runs_each_stage_once_and_equals_a_run_of_its_own(demo, squares, colour):
    wide = np.dstack([np.hstack([squares["normal"], squares["malignant"]])] * 3)
    wide[5, -5, 0] += colour  # One pixel, which no sample would meet.
    with (trace := Trace()).on():
        result = demo(frame_of(wide))
    stages = Counter(span.stage.name for span in trace.spans)
    assert stages["global"] == len(result.windows) == 3
    assert stages["fusion"] == sum(look.label is not None for look in result.windows)
    window = next(each for each in windows_over(result.region) if each.area == result.analysed_area)
    assert window != windows_over(result.region)[0]
    (alone,) = run_many(demo._runner(1), [Picture(wide, window)])
    assert np.array_equal(result.logits["fusion"], alone["logits"][2])


def test_the_global_head_alone_gives_the_whole_fusions_logits():
    graph = replace(Bundle.open(DEMO).graphs("int8")["fusion"], early=Early("global_pooled", "logits"))
    buffers = {name: np.full((1, *shape), 0.5, "f4") for name, shape in graph.signature.tensors.items()}
    (engine := ENGINES["openvino"].load_on_cpu(graph, buffers)).early()
    early = buffers["logits"][0].copy()
    engine()
    assert np.array_equal(early[0], buffers["logits"][0, 0])
    assert (early[1:] == 0.5).all()


def test_either_pane_of_a_dual_view_decides(demo, squares):
    side = len(squares["normal"])
    panes = Box(0, 0, side, side), Box(side, 0, 2 * side, side)
    alone = demo(frame_of(squares["malignant"]))
    for place, pane in enumerate(panes):
        parts = [squares["malignant" if index == place else "normal"] for index in range(2)]
        result = demo(frame_of(np.hstack(parts), region=panes[0], panes=panes))
        assert result.region == pane
        assert result.panes == panes
        assert np.array_equal(result.logits["fusion"], alone.logits["fusion"])


@pytest.mark.parametrize("place", CUDA_PLACES)
def test_a_gpu_runs_all_windows_at_once_and_decides_as_the_cpu_does(model, small_bundle, place):
    frames = [scan(0, 100, 200), scan(1, 330, 100), scan(2, 100, 100)]
    with options_for(place) as options, radedge.load(small_bundle, **options) as on_gpu:
        for pixels, streamed in zip(frames, on_gpu.stream(frames), strict=True):
            for result in (streamed, on_gpu(pixels)):
                assert result.windows == model(pixels).windows
                assert_same(result, model(pixels), 1e-4)


def test_a_screen_around_a_scan_changes_only_its_place(model):
    screen = np.zeros((480, 640), np.uint8)
    screen[:40], screen[100:280, 200:440] = 90, scan()
    inside, alone = model(screen), model(scan())
    assert inside.panes == (Box(200, 100, 440, 280),)
    assert np.array_equal(inside.logits["fusion"], alone.logits["fusion"])


def test_as_published_takes_one_centre_square_of_the_whole_frame(small_bundle):
    with radedge.load(small_bundle, "cpu", as_published=True) as model:
        line = model(np.pad(scan(), ((10, 10), (80, 80)))).to_dict()
    assert [window["box"] for window in line["windows"]] == [[100, 0, 300, 200]]
    assert line["as_published"] is True


def test_a_region_overrides_what_is_found(small_bundle):
    with radedge.load(small_bundle, "cpu", region=(20, 10, 150, 140)) as model:
        assert model(scan()).panes == (Box(20, 10, 150, 140),)
    with pytest.raises(UsageError, match="not a box"):
        radedge.load(small_bundle, "cpu", region=True)


def test_tall_pixels_are_analysed_in_their_true_shape(model):
    result = model(frame_of(scan(0, 150, 200), aspect=4 / 3))
    assert [look.box for look in result.windows] == [Box(0, 0, 200, 150)]


@pytest.mark.parametrize("turn", [(0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 1, 0), (1, 0, 1)])
def test_a_turned_file_is_analysed_as_displayed_with_boxes_as_stored(model, turn):
    shown, orientation = scan(), Orientation(*map(bool, turn))
    stored = orientation.stored(shown)
    result, upright = model(frame_of(shown, orientation=orientation)), model(frame_of(shown))
    assert np.array_equal(orientation.displayed(stored[result.roi.box.slices]), shown[upright.roi.box.slices])
    assert np.array_equal(orientation.displayed(result.heat_map), upright.heat_map)
    assert orientation.to_displayed(result.analysed_area, shown.shape) == upright.analysed_area


def test_a_pillow_image_is_turned_by_its_tag(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(scan()[::-1, ::-1]).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(model(Image.open(tmp_path / "a.png")).probabilities, model(scan()).probabilities)


def test_what_is_no_scan_is_declined_by_any_bundle(model, small_bundle):
    bars = np.repeat(np.arange(0, 256, 32, dtype=np.uint8), 40)[None].repeat(240, 0)
    with pytest.raises(DeclinedError, match="no tissue"):
        model(bars)
    with pytest.raises(BlankFrameError):
        model(np.zeros_like(bars))
    assert [result.status for result in model.stream([bars, scan()])] == ["declined", "ok"]
    with radedge.load(small_bundle, "cpu", any_image=True) as lax:
        assert lax(bars).to_dict()["any_image"] is True


def test_another_body_part_and_an_unlike_scan_are_declined(squares):
    with radedge.load(DEMO, "cpu", "fp32") as model:
        assert Reference.of(model.bundle)
        own = frame_of(ultrasound.sweep(np.random.default_rng(0), "normal")[0][0], anatomy="breast")
        assert model(own).distance < 1
        with pytest.raises(DeclinedError, match="heart"):
            model(replace(own, anatomy="heart"))
        with pytest.raises(DeclinedError, match="unlike"):
            model(scan(0, 224, 224))


def test_an_unjudged_pane_leaves_only_the_gravest_verdict_standing(squares):
    side = len(squares["normal"])
    panes = Box(0, 0, side, side), Box(side, 0, 2 * side, side)
    normal, cancer = (
        frame_of(np.hstack([squares[label], scan(0, side, side)]), panes=panes)
        for label in ("normal", "malignant")
    )
    with radedge.load(DEMO, "cpu", "fp32") as model:
        assert "A pane was unlike" in model(cancer).notes[-1]
        with pytest.raises(DeclinedError):
            model(normal)


def clip(*stretches, rate=30):
    """Each stretch is a number of frames, and their logits or the reason why they were declined."""
    rows = [row for count, row in stretches for _ in range(count)]
    return [
        {"source": "a", "frame": n, "status": "declined", "reason": f"a: {row}"}
        if isinstance(row, str)
        else {"source": "a", "frame": n, "status": "ok", "logits": {"fusion": row}}
        | ({"time": n / rate} if rate else {})
        for n, row in enumerate(rows)
    ]


NORMAL, BENIGN, DOUBTFUL, MALIGNANT = [4, 0, 0], [0, 4, 0], [0, 3, 3.4], [0, 0, 4]


@pytest.mark.parametrize(
    ("lines", "label"),
    [
        (clip((40, BENIGN), (3, MALIGNANT), (40, BENIGN)), "benign"),
        (clip((40, BENIGN), (12, DOUBTFUL), (40, BENIGN)), "benign"),
        (clip((20, BENIGN), (30, DOUBTFUL)), "malignant"),
        (clip((300, NORMAL), (10, MALIGNANT), (300, NORMAL)), "malignant"),
        (clip((300, NORMAL), (10, BENIGN), (2, MALIGNANT), (300, NORMAL)), "benign"),
        (clip((30, NORMAL), (1, MALIGNANT), rate=3), "malignant"),
        (clip((30, NORMAL), (1, DOUBTFUL), rate=None), "malignant"),
        (clip((100, NORMAL), (90, [-5, 3, 3.4]), (20, NORMAL)), "malignant"),
        (clip((30, NORMAL)), "normal"),
    ],
)
def test_a_clip_is_judged_over_time(lines, label):
    assert CLASSES[np.argmax(lines[decide(lines, CLASSES)]["logits"]["fusion"])] == label


def test_any_clip_has_a_deciding_frame_no_milder_than_most_of_it():
    random = np.random.default_rng(0)
    for _ in range(200):
        lines = clip(
            *((int(random.integers(1, 9)), random.normal(0, 2, 3)) for _ in range(random.integers(1, 6)))
        )
        levels = sorted(np.argmax(line["logits"]["fusion"]) for line in lines)
        assert np.argmax(lines[decide(lines, CLASSES)]["logits"]["fusion"]) >= levels[len(levels) // 2]


def test_a_model_gives_a_clip_one_verdict(demo, squares):
    labels = ["normal"] * 3 + ["malignant"] * 2 + ["normal"] * 3
    frames = [replace(frame_of(squares[label]), index=n, time=n / 6) for n, label in enumerate(labels)]
    assert demo(frames).frame in (3, 4)
    assert demo([replace(frame, time=frame.time / 5) for frame in frames]).label == "normal"


@pytest.mark.parametrize(
    ("stretches", "stands"),
    [
        ([(30, UNLIKE), (20, MALIGNANT)], False),
        ([(12, UNLIKE), (40, NORMAL)], False),
        ([(12, UNLIKE), (40, MALIGNANT)], True),
        ([(3, UNLIKE), (40, NORMAL)], True),
        ([(60, "no tissue"), (12, MALIGNANT)], True),
        ([(60, "no tissue"), (2, NORMAL)], False),
    ],
)
def test_frames_that_could_hide_a_lesion_leave_a_clip_no_mild_verdict(stretches, stands):
    assert isinstance(decide(clip(*stretches), CLASSES), int) == stands


def test_a_declined_clip_says_how_many_frames_and_why():
    assert decide(clip((3, "no tissue"), (1, NORMAL)), CLASSES)["reason"] == "a: in 3 of 4 frames, no tissue"


def test_classify_counts_what_it_declines_and_evaluate_gives_coverage(cli, small_bundle, tmp_path):
    (folder := tmp_path / "in/normal").mkdir(parents=True)
    Image.fromarray(scan()).save(folder / "scan.png")
    Image.linear_gradient("L").save(folder / "ramp.png")
    status, _, errors = cli("classify", small_bundle, folder, "-o", tmp_path / "out", "--workers", 0)
    assert status == 0
    assert "1 ok, 1 declined" in errors
    assert "ramp.png,declined,," in (tmp_path / "out/inputs.csv").read_text()
    assert cli("evaluate", tmp_path / "out", "--labels", tmp_path / "in")[0] == 0
    figures = json.loads((tmp_path / "out/evaluation.json").read_text())
    assert figures["coverage"] == 0.5
    assert figures["classifier"]["unanswered"] == [1, 0, 0]
