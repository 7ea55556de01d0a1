import math
from dataclasses import replace

import cv2
import numpy as np
import pytest

import radedge
from radedge.cli.options import parse_region
from radedge.core.classes import Classes
from radedge.core.decision import Decision
from radedge.core.geometry import Box
from radedge.errors import DeclinedError, UsageError
from radedge.live.messages import STUCK
from radedge.live.scans import WHOLE_FRAME, ScanArea, Stillness, thumbnail
from radedge.live.session import ANALYSING, LATE, STALLED, Meter, Session
from radedge.live.sources import Gap, open_source, parse_size
from radedge.live.verdicts import HOLD, SMOOTHING, WINDOW, Refusal, Smoother
from support.screens import NAME, noisy, screen, write
from support.video import write_clip

LOST = Gap("lost", "It has gone silent.")


def declined():
    raise DeclinedError("it is unlike the others.")


def test_the_newest_frame_wins_and_the_others_are_counted(start, held, model, scans, until):
    held.go.clear()
    rig = start(classify=held)
    rig.source.offer(scans["normal"])
    until(lambda: held.seen)
    for _ in range(8):
        rig.source.offer(scans["normal"])
    rig.source.offer(scans["malignant"], skipped=3)
    held.go.set()
    until(lambda: rig.session.analysed == 2)
    assert (held.seen, rig.session.dropped) == ([0, 9], 8 + 3)
    assert rig.current.scan.pixels is scans["malignant"]
    assert np.array_equal(rig.current.verdict.result.probabilities, model(scans["malignant"]).probabilities)


def test_pictures_go_on_while_the_model_is_busy_and_keep_its_verdict_only_in_its_scene(start, held, sweeps):
    rig = start(classify=held)
    first = rig.feed(sweeps["benign"][0]).verdict
    held.go.clear()
    rig.source.offer(sweeps["benign"][1])
    views = [rig.feed(pixels) for pixels in [*sweeps["benign"][2:4], *sweeps["normal"][:3]]]
    assert [view.scan.frame.index for view in views] == [1, 2, 3, 4, 5]
    assert [view.verdict for view in views] == [first] * 3 + [ANALYSING] * 2


def test_a_menu_over_a_fixed_region_is_taken_down_while_the_model_is_busy(start, held, scans):
    held.go.clear()
    rig = start(classify=held, region=Box(0, 0, 480, 400))
    write(menu := np.zeros((400, 480, 3), np.uint8), NAME, 10, 60, 14)
    rig.source.offer(scans["benign"])
    assert rig.feed(menu).state == "declined"


def test_a_loss_is_not_overwritten_by_a_frame_that_was_under_way(start, held, scans, until):
    held.go.clear()
    rig = start(classify=held)
    rig.source.offer(scans["normal"])
    until(lambda: held.seen)
    rig.source.offer(LOST)
    held.go.set()
    until(lambda: rig.session.analysed)
    assert rig.current == LOST


def test_every_frame_of_the_demo_s_cine_has_its_own_verdict_and_probabilities(start, model, sweeps):
    rig = start()
    for frames in sweeps.values():
        for pixels in frames[:3]:
            verdict, own = rig.feed(pixels).verdict, model(pixels)
            assert verdict.result.label == own.label
            assert own.classes[np.argmax(verdict.smoothed)] == own.label


def test_a_lesion_that_comes_into_view_is_another_scene_but_a_sway_is_not(start, sweeps):
    rig, random = (
        start(region=Box(0, 0, 480, 400), classify=lambda frame: declined()),
        np.random.default_rng(0),
    )
    first = rig.feed(pixels := sweeps["normal"][0]).scan
    assert all(rig.feed(later).scan.resembles(first) for later in sweeps["normal"][1:])
    assert not rig.feed(np.roll(pixels, 70, axis=1)).scan.resembles(first)
    for x in random.integers(40, 440, 8).tolist():
        inside = cv2.circle(np.zeros_like(pixels), (x, 160), 30, 1, -1)
        assert not rig.feed(np.where(inside, pixels // 5, pixels)).scan.resembles(first)


@pytest.mark.parametrize("between", [np.zeros((400, 480, 3), np.uint8), LOST, "time"])
def test_smoothing_starts_afresh_after_any_interruption(start, sweeps, between):
    rig, frames = start(max_age=60), sweeps["benign"]
    rig.feed(frames[0], age=61 if isinstance(between, str) else 0)
    if not isinstance(between, str):
        assert rig.feed(between).state == ("lost" if between is LOST else "blank")
    _, verdict, figures = rig.feed(frames[1])
    assert verdict.smoothed == tuple(verdict.result.probabilities.tolist())
    assert not figures
    assert verdict.scene == 2
    assert not any(values for _, values in verdict.trace[-2:-1])  # The trace is broken there.


@pytest.fixture
def smooth(start, scans):
    """Adds one picture again and again, at any time and with any logits. Gives what is then to be shown."""
    scan, verdict, _ = start().feed(scans["benign"])
    smoother = Smoother()

    def add(time, logits, classes=verdict.result.classes):
        result = logits
        if not isinstance(logits, Gap):
            result = replace(verdict.result, classes=classes, logits={"fusion": np.float32(logits)})
        smoother.add(replace(scan, captured=time), result)
        return smoother.current

    return add


def test_a_close_call_does_not_flip_the_verdict_but_a_clear_or_lasting_one_does(smooth):
    benign, close, clear = [0, 5, 0], [0, 2, 2.5], [0, 2, 3.5]
    first = smooth(0, benign)
    assert smooth(0.03, close) is first
    assert smooth(0.06, benign).result.label == "benign"
    assert smooth(0.06 + HOLD + 0.01, close).result.label == "malignant"
    assert smooth(5, benign).result.label == "benign"
    assert smooth(5.03, clear).result.label == "malignant"


def test_smoothing_decides_by_the_operating_point(smooth):
    classes = Classes(("normal", "benign", "malignant"), decision=Decision(threshold=-2.0))
    smooth(0, [0, 4, 3.5], classes)
    second = smooth(0.1, [0, 4, 2.5], classes)
    assert second.result.label == "malignant"
    assert np.argmax(second.smoothed) == 1
    assert second.scene == 1  # The largest probability would have disagreed, and started afresh.
    assert smooth(0.13, [0, 4, 1.9], classes) is second


def test_a_refusal_outlasts_the_verdicts_just_after_it(smooth):
    smooth(0, Gap("declined", "It is unlike the others."))
    assert isinstance(smooth(0.03, [0, 5, 0]), Refusal)
    assert smooth(HOLD + 0.01, [0, 5, 0]).result.label == "benign"


@pytest.mark.parametrize("rate", [4, 30, 120])
def test_smoothing_goes_by_time_and_history_is_bounded(smooth, rate):
    meter, random = Meter(), np.random.default_rng(rate)
    smooth(0, [0, 9, 0])
    for step in range(1, rate // 2 + 1):
        normal, benign, _ = smooth(step / rate, [0, 1, 0]).smoothed
    assert math.log(benign / normal) == pytest.approx(1 + 8 * math.exp(-0.5 / SMOOTHING), abs=1e-3)
    delays = random.uniform(0.01, 0.2, 12 * rate)
    for step, delay in enumerate(delays, rate + 1):
        shown = smooth(step / rate, random.normal(size=3))
        meter.add(step / rate - delay, step / rate)
        assert shown.result.classes[np.argmax(shown.smoothed)] == shown.result.label
        assert step / rate - shown.scan.captured < HOLD
    assert len(shown.trace) <= 10 * WINDOW + 1
    p50, p99 = 1000 * np.percentile(delays[-int(WINDOW * rate) - 1 :], [50, 99], method="inverted_cdf")
    assert meter.figures() == pytest.approx({"fps": rate, "p50": p50, "p99": p99})


def test_a_stall_is_blamed_on_the_source_or_on_the_model_as_is_due(start, held, sweeps):
    rig, frames = start(classify=held, max_age=60), sweeps["normal"]
    assert rig.feed(frames[0], age=62) == STALLED
    held.go.clear()
    rig.source.offer(frames[1], age=61)
    assert rig.current == STALLED  # Though the model is busy.
    rig.source.offer(frames[2], age=30)
    assert rig.feed(frames[3]).verdict == LATE


def unchanged(frames):
    """The longest time for which frames that come at 25 a second count as one picture."""
    stillness = Stillness()
    return max(stillness.add(number / 25, thumbnail(np.asarray(each))) for number, each in enumerate(frames))


@pytest.mark.parametrize(("quality", "noise"), [("23", 0), ("35", 0), ("28", 3)])
def test_a_picture_that_is_stuck_in_h264_is_noticed(tmp_path, sweeps, quality, noise):
    moving, random = [pixels[80:280, 100:340] for pixels in sweeps["benign"]], np.random.default_rng(0)
    frames = moving + [noisy(random, moving[-1], noise) for _ in range(64)]
    clip = write_clip(tmp_path / "stuck.mp4", frames, crf=quality, g="12", preset="veryfast")
    decoded = list(map(np.asarray, radedge.read(clip)))
    assert not np.array_equal(decoded[14], decoded[-1])
    assert unchanged(decoded) >= STUCK
    assert unchanged(decoded[:12]) < 0.1


def test_a_probe_that_is_held_still_is_not_stuck_while_its_speckle_lives(sweeps):
    pixels, random = sweeps["benign"][0], np.random.default_rng(0)
    speckle = (cv2.blur(random.standard_normal(pixels.shape, np.float32), (5, 3)) for _ in range(60))
    assert unchanged(cv2.add(pixels, 24 * each, dtype=cv2.CV_8U) for each in speckle) < STUCK / 4


def test_a_region_is_analysed_in_place_and_holds_only_for_one_size(start, model, scans, caplog):
    region, framed = Box(50, 70, 530, 470), np.pad(scans["benign"], ((70, 10), (50, 30), (0, 0)))
    rig = start(region=region)
    assert "leaves the 480×400 frame" in rig.feed(scans["benign"]).reason
    result, alone = rig.feed(framed).verdict.result, model(scans["benign"])
    assert (result.region, result.roi.box, result.notes) == (region, alone.roi.box.shifted(50, 70), ())
    assert np.array_equal(result.probabilities, alone.probabilities)
    assert "is 560×490, not 560×480" in rig.feed(np.pad(framed, ((10, 0), (0, 0), (0, 0)))).reason
    assert rig.feed(framed).verdict.result.region == region
    assert "probe: the region 50,70,530,470 leaves" in caplog.text


def test_the_scan_area_is_found_and_follows_the_screen(start, model, scans):
    rig, random = start(), np.random.default_rng(0)
    for scan in scans.values():
        pixels, box, _ = screen(random, scan)
        result = rig.feed(pixels).verdict.result
        assert result.panes == (box,)
        assert np.array_equal(result.probabilities, model(scan).probabilities)


def test_as_published_takes_the_whole_screen_and_says_so(start, scans):
    seen = []
    rig = start(classify=lambda frame: seen.append(frame) or declined(), as_published=True)
    rig.feed(np.pad(scans["benign"], ((60, 0), (0, 0), (0, 0))))
    assert seen[0].panes == ()
    assert seen[0].notes == (WHOLE_FRAME,)


def test_a_banner_does_not_make_a_blank_scan_area_count(start):
    pixels = np.zeros((300, 300, 3), np.uint8)
    pixels[:40, ::2] = 255
    assert start(region=Box(0, 40, 300, 300)).feed(pixels).state == "blank"


def test_a_fault_in_the_source_ends_the_run(start, model, tmp_path):
    class Broken(type(start().source)):
        def captures(self, stop):
            yield LOST
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Session(model, Broken(), ScanArea(Broken(), tmp_path)).run()


def test_a_file_that_changes_resolution_loses_its_region(start, tmp_path, scans, until):
    sizes = (480, 400), (640, 480)
    parts = (write_clip(tmp_path / "part.ts", [cv2.resize(scans["benign"], s)] * 4, "mpegts") for s in sizes)
    (path := tmp_path / "two.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    rig = start(open_source(str(path)), region=Box(0, 40, 480, 400), size=(480, 400))
    assert until(lambda: "is 640×480, not 480×400" in getattr(rig.current, "reason", ""))


def test_regions_and_sizes_are_parsed_or_refused():
    for corners in np.random.default_rng(0).integers(-2, 12, (300, 4)).tolist():
        text = ", ".join(map(str, corners))
        if min(corners) >= 0 and corners[0] < corners[2] and corners[1] < corners[3]:
            assert parse_region(text) == tuple(corners)
        else:
            with pytest.raises(UsageError, match="X0,Y0,X1,Y1"):
                parse_region(text)
    assert parse_size("1920x1080") == (1920, 1080)
    for text in ("", "1080", "0x10", "99999x10", "10x10x3"):
        with pytest.raises(UsageError, match="WIDTHxHEIGHT"):
            parse_size(text)
