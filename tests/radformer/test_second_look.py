"""A doubtful frame runs again in FP32."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.core.classes import Classes
from radedge.core.decision import Decision
from radedge.core.frames import Frame
from radedge.core.geometry import Box, Window
from radedge.errors import BlankFrameError, DeclinedError, NonFiniteError
from radedge.execution.sequence import Picture
from radedge.execution.stream import run_many
from radedge.pipelines.radformer.clips import decide
from radedge.pipelines.radformer.layout import Layout, Pane, windows_over
from radedge.pipelines.radformer.windows import Margins, Windows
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


class Scripted(Windows):
    """Windows whose outputs are given, for the variant and for FP32."""

    def __init__(self, low, exact, margins):
        super().__init__(low, None, None, margins)
        self._exact = exact

    def again(self, answer, doubt):
        self.doubts.append(doubt)
        return answer._replace(outputs=self._exact[answer.window], second_look=doubt)


@pytest.fixture(scope="module")
def template(small_bundle):
    with radedge.load(small_bundle, "cpu") as model:
        picture = Picture(SCANS[0], Window.whole(SCANS[0].shape, 224))
        return model._judge, run_many(model._runner(1), [picture])[0]


def judged(template, random, panes, *, threshold=None, time=None, centre=(0, 0, 0)):
    """FP32's result for made-up outputs, and the variant's without and with its second look."""
    judge, outputs = template
    classes = Classes(("normal", "benign", "malignant"), decision=Decision(threshold=threshold))
    reference = SimpleNamespace(distance=lambda means: float(means[0]))
    judge = replace(judge, settings=replace(judge.settings, classes=classes), reference=reference)
    layout = Layout((99, 999), [Pane(None, windows_over(box)) for box in panes], ())
    exact, low = {}, {}
    for window in (window for pane in layout.panes for window in pane.windows):
        logits, distance = random.normal(centre, 1, (3, 3)), random.uniform(0.3, 1.05 - 0.5 * bool(time), 1)
        exact[window] = {**outputs, "logits": logits, "stage_means": distance}
        moved = logits + random.choice([-0.149, 0.149], (3, 3)), distance + random.choice([-0.049, 0.049])
        low[window] = {**outputs, "logits": moved[0], "stage_means": moved[1]}

    def result(own, margins):
        try:
            return judge(Frame("", 0, None, time=time), layout, Scripted(own, exact, margins))
        except DeclinedError:
            return None

    return result(exact, None), result(low, None), result(low, Margins(0.3, 0.3, 0.05))


@pytest.mark.parametrize("threshold", [None, -1.5, 1.0])
def test_movement_within_the_margins_changes_no_class_window_or_decline(template, threshold):
    random = np.random.default_rng(0)
    layouts = [Box(0, 0, 99, 99)], [Box(0, 0, 200, 99)], [Box(0, 0, 200, 99), Box(300, 0, 500, 99)]
    rows = [judged(template, random, layouts[n % 3], threshold=threshold) for n in range(240)]
    exact, unguarded, guarded = (
        [r and (r.label, r.analysed_area) for r in side] for side in zip(*rows, strict=True)
    )
    assert guarded == exact
    assert unguarded != exact
    assert {r.second_look for *_, r in rows if r} == {None, "margin", "window", "distance"}


def test_movement_within_the_margins_changes_no_clips_verdict(template):
    random, verdicts = np.random.default_rng(0), []
    for _ in range(60):
        frames = [
            judged(template, random, [Box(0, 0, 99, 99)], time=(n + 1) / 6, centre=(-9, 0, -0.4))
            for n in range(8)
        ]
        verdicts.append([])
        for side in zip(*frames, strict=True):
            lines = [{**result.to_dict(), "frame": n} for n, result in enumerate(side)]
            verdicts[-1].append(side[decide(lines, side[0].classes)].label)
    exact, unguarded, guarded = zip(*verdicts, strict=True)
    assert guarded == exact
    assert unguarded != exact


def test_the_margin_is_kept_in_a_format_that_older_releases_refuse(small_bundle, tmp_path):
    folder, bundle = shutil.copytree(small_bundle, tmp_path / "copy"), with_second_look(small_bundle, 0.5)
    (folder / "manifest.json").write_text(text := bundle.manifest.to_json())
    assert '"format": 3' in text
    assert Bundle.open(folder) == replace(bundle, path=folder)
    variant = replace(bundle.manifest.variants["fp16"], second_look=None, margins={"logits": 0.5})
    assert '"format": 4' in bundle.manifest.with_variant("fp16", variant).to_json()
