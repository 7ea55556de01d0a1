import base64
import io
import math
import threading
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from radedge.cli.options import parse_region
from radedge.core.frames import Frame
from radedge.core.geometry import Box
from radedge.errors import DeclinedError, UsageError
from radedge.live.session import SMOOTHING, WHOLE_FRAME, WINDOW, Meter, Session, Smoother
from radedge.live.sources import Gap, open_source, parse_size
from radedge.live.viewers import moving_message
from support.screens import screen

LOST = Gap("lost", "It has gone silent.")


def declined():
    raise DeclinedError("it is no scan.")


class Held:
    """A model that answers only when it is let."""

    def __init__(self, model):
        self.model, self.seen, self.go = model, [], threading.Event()

    def __call__(self, frame):
        self.seen.append(frame.index)
        assert self.go.wait(30)
        return self.model(frame)


def test_the_newest_frame_wins_and_the_others_are_counted(start, model, scans, until):
    rig = start(classify=(held := Held(model)))
    rig.source.offer(scans["normal"])
    until(lambda: held.seen)
    for _ in range(8):
        rig.source.offer(scans["normal"])
    rig.source.offer(scans["malignant"], skipped=3)
    held.go.set()
    until(lambda: rig.session.watch(-1, 0)[0] == 2)
    assert (held.seen, rig.session.analysed, rig.session.dropped) == ([0, 9], 2, 8 + 3)
    assert rig.current.pixels is scans["malignant"]
    assert np.array_equal(rig.current.result.probabilities, model(scans["malignant"]).probabilities)


def test_a_loss_is_not_overwritten_by_a_frame_that_was_under_way(start, model, scans, until):
    rig = start(classify=(held := Held(model)))
    rig.source.offer(scans["normal"])
    until(lambda: held.seen)
    rig.source.offer(LOST)
    held.go.set()
    assert until(lambda: rig.session.watch(-1, 0)[0] == 2)
    assert rig.current == LOST


@pytest.mark.parametrize("between", [np.zeros((400, 480, 3), np.uint8), LOST, "size", "time"])
def test_smoothing_starts_afresh_after_any_interruption(start, scans, between):
    rig, seen = start(max_age=60), []
    rig.session.observe = seen.append
    if not isinstance(between, str):
        rig.feed(scans["normal"])
        assert rig.feed(between).state == ("lost" if between is LOST else "blank")
    elif between == "size":
        rig.feed(scans["normal"][:-8])
    else:
        rig.feed(scans["normal"], age=0.5)
        rig.session.max_age = 0.4
    rig.feed(scans["malignant"])
    rig.feed(LOST)
    assert seen[-1].smoothed == tuple(seen[-1].result.probabilities.tolist())
    assert not seen[-1].figures
    assert [values is None for _, values in seen[-1].trace] == [False, True, False]


def test_frames_in_a_row_are_smoothed(start, scans):
    rig = start()
    first, second = rig.feed(scans["normal"], age=SMOOTHING), rig.feed(scans["malignant"])
    kept = math.exp((first.captured - second.captured) / SMOOTHING)
    expected = kept * first.result.probabilities + (1 - kept) * second.result.probabilities
    assert second.smoothed == pytest.approx(expected, abs=1e-6)
    assert first.result.label != second.result.label


def test_an_old_verdict_is_withheld_whether_the_source_or_the_model_hangs(start, model, scans, until):
    rig = start(classify=(held := Held(model)), max_age=60)
    held.go.set()
    assert rig.feed(scans["normal"], age=61).state == "stalled"
    until(lambda: "No frame has come" in rig.current.reason)
    held.go.clear()
    rig.source.offer(scans["normal"])
    until(lambda: len(held.seen) == 2)
    assert "--max-age" in rig.current.reason
    held.go.set()


def test_a_repeated_picture_is_pointed_out(start, scans):
    rig = start()
    rig.feed(scans["normal"], age=30)
    assert "has not changed for" in moving_message(rig.feed(scans["normal"].copy()))["notes"][-1]
    assert moving_message(rig.feed(scans["benign"]))["notes"] == []


def test_a_region_is_analysed_in_place_and_holds_only_for_one_size(start, model, scans, caplog):
    region, framed = Box(50, 70, 530, 470), np.pad(scans["benign"], ((70, 10), (50, 30), (0, 0)))
    rig = start(region=region)
    assert "leaves the 480×400 frame" in rig.feed(scans["benign"]).reason
    result, alone = rig.feed(framed).result, model(scans["benign"])
    assert (result.region, result.roi.box, result.notes) == (region, alone.roi.box.shifted(50, 70), ())
    assert np.array_equal(result.probabilities, alone.probabilities)
    assert "is 560×490, not 560×480" in rig.feed(np.pad(framed, ((10, 0), (0, 0), (0, 0)))).reason
    assert rig.feed(framed).result.region == region
    assert "probe: the region 50,70,530,470 leaves" in caplog.text


def test_the_scan_area_is_found_and_follows_the_screen(start, model, scans):
    rig, random = start(), np.random.default_rng(0)
    for scan in scans.values():
        pixels, box, _ = screen(random, scan)
        result = rig.feed(pixels).result
        assert result.panes == (box,)
        assert np.array_equal(result.probabilities, model(scan).probabilities)


def test_as_published_takes_the_whole_screen_and_says_so(start, scans):
    seen = []
    rig = start(classify=lambda frame: seen.append(frame) or declined(), as_published=True)
    rig.feed(np.pad(scans["benign"], ((60, 0), (0, 0), (0, 0))))
    assert seen[0].panes == ()
    assert seen[0].notes == (WHOLE_FRAME,)


def test_a_file_that_changes_resolution_loses_its_region(start, tmp_path, scans, until):
    with (path := tmp_path / "two.ts").open("wb") as file:
        for width, height in ((480, 400), (640, 480)):
            writer = cv2.VideoWriter(
                str(part := tmp_path / "part.ts"), cv2.VideoWriter_fourcc(*"mpg2"), 25, (width, height)
            )
            for _ in range(4):
                writer.write(cv2.resize(scans["benign"], (width, height)))
            writer.release()
            file.write(part.read_bytes())
    rig = start(open_source(str(path)), region=Box(0, 40, 480, 400), size=(480, 400))
    assert until(lambda: "is 640×480, not 480×400" in getattr(rig.current, "reason", ""))


def test_a_banner_does_not_make_a_blank_scan_area_count(start):
    pixels = np.zeros((300, 300, 3), np.uint8)
    pixels[:40, ::2] = 255
    assert start(region=Box(0, 40, 300, 300)).feed(pixels).state == "blank"


def test_a_fault_in_the_source_ends_the_run(start, model):
    class Broken(type(start().source)):
        def captures(self, stop):
            yield LOST
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Session(model, Broken()).run()


def test_a_large_region_is_sent_smaller_with_its_own_coordinates(start, model, scans):
    pixels = scans["benign"].repeat(5, 0).repeat(5, 1)
    analysis = replace(
        start().feed(scans["benign"]), pixels=pixels, result=model(Frame("", 0, lambda: pixels))
    )
    message = moving_message(analysis)
    assert (message["region"], message["size"]) == ((0, 0, 2400, 2000), (2400, 2000))
    assert Image.open(io.BytesIO(base64.b64decode(message["jpeg"]))).size == (1200, 1000)


@pytest.mark.parametrize("rate", [4, 30, 240])
def test_smoothing_goes_by_time_and_history_is_bounded(rate):
    smoother, meter, random = Smoother(), Meter(), np.random.default_rng(rate)
    smoother.add(0, np.float32([1, 0]))
    for step in range(1, rate + 1):
        mean = smoother.add(step / rate, np.float32([0, 1]))
    assert mean[0] == pytest.approx(math.exp(-1 / SMOOTHING))
    delays = random.uniform(0.01, 0.2, 25 * rate)
    for step, delay in enumerate(delays, rate + 1):
        mean = smoother.add(step / rate, random.dirichlet([1, 1]).astype(np.float32))
        meter.add(step / rate - delay, step / rate)
        assert sum(mean) == pytest.approx(1)
    assert len(smoother.trace) <= 10 * WINDOW + 1
    p50, p99 = 1000 * np.percentile(delays[-int(WINDOW * rate) - 1 :], [50, 99], method="inverted_cdf")
    assert meter.figures() == pytest.approx({"fps": rate, "p50": p50, "p99": p99})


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
