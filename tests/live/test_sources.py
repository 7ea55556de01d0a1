import os
import subprocess
import sys
import threading
from contextlib import closing
from itertools import islice, pairwise

import cv2
import numpy as np
import pytest
from pydicom import uid

from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError
from radedge.live import sources
from radedge.live.sources import ENDED, Capture, Gap, open_source, usual_size, with_sink
from support.camera import SECRET
from support.dicom import encode, picture, write_ultrasound


def taken(source, limit=None):
    with closing(source.captures(threading.Event())) as captures:
        return list(islice(captures, limit))


def write_video(path, frames=6, rate=50, codec="MJPG"):
    """Frame n is red, with 20 n of blue."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), rate, (64, 48))
    for number in range(frames):
        writer.write(np.full((48, 64, 3), (20 * number, 0, 200), np.uint8))
    writer.release()
    return str(path)


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(sources, "PAUSE", 0)


class Clock:
    """Stands in for both the time and the event that is waited on."""

    now = 100.0

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now += max(seconds, 0)


@pytest.mark.parametrize(
    ("header", "interval"),
    [({"FrameTime": 76}, 0.076), ({"FrameTimeVector": [0, 50, 50]}, 0.05), ({}, 1 / 30)],
)
def test_a_cine_keeps_its_own_rate_and_skips_when_late(tmp_path, monkeypatch, header, interval):
    frames = [picture(seed=seed) for seed in range(3)]
    source = open_source(str(write_ultrasound(tmp_path / "cine.dcm", frames, **header)))
    monkeypatch.setattr(sources, "time", clock := Clock())
    captures = source.captures(clock)
    played = list(islice(captures, 4))
    clock.now += 3.2 * interval
    played.append(next(captures))
    assert [(each.index, each.skipped) for each in played] == [(0, 0), (1, 0), (2, 0), (0, 0), (0, 2)]
    assert [each.time for each in played] == pytest.approx([100 + n * interval for n in (0, 1, 2, 3, 6)])
    assert all(np.array_equal(each.pixels, frames[each.index]) for each in played)
    assert bool(source.notes) == (not header)


def test_a_damaged_frame_costs_only_itself_and_a_cine_can_end(tmp_path, monkeypatch):
    good, syntax = encode(picture(), uid.JPEG2000Lossless), uid.JPEG2000Lossless
    path = write_ultrasound(tmp_path / "name.dcm", [picture()] * 3, syntax, encoded=[good, good[:40], good])
    monkeypatch.setattr(sources, "time", clock := Clock())
    first, damaged, last, end = open_source(str(path), loop=False).captures(clock)
    assert (first.index, damaged.state, last.index, end) == (0, "unusable", 2, ENDED)
    assert "name.dcm" not in damaged.reason


def test_a_video_file_is_paced_in_rgb_and_ends_or_loops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "concat:a b!.avi")
    source = open_source("concat:a b!.avi", loop=False)
    *played, end = taken(source)
    assert end is ENDED
    for each in played:
        assert each.pixels.mean((0, 1)) == pytest.approx((200, 0, 20 * each.index), abs=4)
    for before, after in pairwise(played):
        assert after.index - before.index == after.skipped + 1
        assert after.time - before.time >= (after.skipped + 1) / 50 - 1e-6
    again = taken(open_source("concat:a b!.avi"), 9)
    assert all(isinstance(each, Capture) for each in again)
    assert any(after.index <= before.index for before, after in pairwise(again))


def test_a_stream_that_stalls_is_lost_and_reopened_and_its_password_never_shows(camera, monkeypatch, capfd):
    monkeypatch.setattr(sources, "SILENCE", 0.5)
    camera.play([np.full((48, 64, 3), (200, 0, 0), np.uint8)])
    address = f"{camera.address}?key={SECRET}"
    source = open_source(address)
    with closing(source.captures(threading.Event())) as captures:
        assert next(captures).pixels.mean((0, 1)) == pytest.approx((200, 0, 0), abs=6)
        camera.play([np.zeros((64, 96, 3), np.uint8)])  # A change of resolution is not scaled away.
        assert any(each.pixels.shape == (64, 96, 3) for each in islice(captures, 500))
        camera.hung.set()
        lost = next(each for each in captures if isinstance(each, Gap))
        assert lost == Gap("lost", "It has gone silent. Trying again.")
        camera.hung.clear()
        assert next(captures).index == 0
    source.address = address.replace("viewer", "stranger")
    (refused,) = taken(source, 1)
    assert refused.reason.startswith("The user name or password was refused.")
    assert SECRET not in f"{source} {source.name} {source.title} {capfd.readouterr()}"


# A device that gives the nearest of its sizes. Its pixels tell its format and its rate.
FAKE_OPENCV = """
import os, types, numpy
CAP_V4L2, CAP_GSTREAMER, COLOR_BGR2RGB = range(3)
CAP_PROP_FRAME_WIDTH, CAP_PROP_FRAME_HEIGHT, CAP_PROP_FPS, CAP_PROP_FOURCC = range(4)
YUYV, MJPG = (int.from_bytes(name, "little") for name in (b"YUYV", b"MJPG"))
MODES = {YUYV: [(640, 480, 30)]}
videoio_registry = types.SimpleNamespace(hasBackend=lambda backend: True)
cvtColor = lambda pixels, code: pixels[..., ::-1].copy()
class VideoCapture:
    def __init__(self, address, backend):
        print("noise on stdout", address, flush=True)
        self.left = 3
        self.asked = [640, 480, 30, YUYV]
    isOpened = lambda self: True
    def set(self, key, value):
        if key != CAP_PROP_FOURCC or value in MODES:
            self.asked[key] = value
    def get(self, key):
        width, _, _, code = self.asked
        return (*min(MODES[code], key=lambda mode: abs(mode[0] - width)), code)[key]
    def grab(self):
        self.left -= 1
        return self.left >= 0
    def retrieve(self):
        width, height, rate, code = map(self.get, range(4))
        return True, numpy.full((height, width, 3), (1, rate, code % 256), numpy.uint8)
"""


@pytest.fixture
def fake_opencv(tmp_path, monkeypatch):
    """For the grabbing process alone. It has V4L2 and GStreamer, and there is no PyAV."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(sources, "PYTHONS", ["/nowhere/python", sys.executable])
    (tmp_path / "av.py").write_text("raise ImportError")
    (tmp_path / "cv2.py").write_text(FAKE_OPENCV)
    return tmp_path / "cv2.py"


USB_2 = "{YUYV: [(640, 480, 30), (1920, 1080, 5)], MJPG: [(640, 480, 60), (1920, 1080, 30)]}"


@pytest.mark.parametrize(
    ("modes", "region", "expected"),
    [
        (USB_2, None, (1920, "M", 30)),
        (USB_2, Box(320, 100, 1600, 980), (1920, "M", 30)),
        (USB_2, Box(0, 40, 640, 480), (640, "Y", 30)),
        ("{YUYV: [(1920, 1080, 30)], MJPG: [(1920, 1080, 60)]}", None, (1920, "Y", 30)),
        ("{YUYV: [(720, 576, 25)], MJPG: [(720, 576, 25)]}", None, (720, "Y", 25)),
        ("{YUYV: [(640, 480, 30)]}", None, (640, "Y", 30)),
    ],
)
def test_a_device_gives_mjpeg_only_where_that_gives_the_rate(fake_opencv, modes, region, expected):
    fake_opencv.write_text(f"{FAKE_OPENCV}\nMODES = {modes}")
    source = open_source("7", size=usual_size(region))
    (capture,) = taken(source, 1)
    code, rate, blue = capture.pixels[0, 0].tolist()
    assert (source.name, blue) == ("/dev/video7", 1)
    assert (capture.pixels.shape[1], chr(code), rate) == expected


def test_a_crash_in_the_decoder_is_only_a_loss(fake_opencv):
    source = open_source(f"rtspsrc user-pw={SECRET} ! decodebin")
    fake_opencv.write_text(FAKE_OPENCV.replace("self.left = 3", "os.kill(os.getpid(), 9)"))
    with closing(source.captures(threading.Event())) as captures:
        assert next(captures) == Gap("lost", "Its decoder crashed. Trying again.")
        fake_opencv.write_text(FAKE_OPENCV)
        assert next(captures).pixels.shape == (480, 640, 3)


def test_no_grabbing_process_outlives_a_parent_that_is_killed(fake_opencv):
    fake_opencv.write_text(FAKE_OPENCV.replace("self.left = 3", "__import__('time').sleep(60)"))
    job = '{"backend": "V4L2", "address": "/dev/video7", "size": null}'
    with subprocess.Popen([sys.executable, sources.grab.__file__], stdin=subprocess.PIPE, text=True) as child:
        child.communicate(job + "\n", timeout=30)  # Its stdin closes, as when the parent dies.
    assert child.returncode == sources.grab.FINISHED


def test_a_missing_backend_or_opencv_is_named_with_its_remedy(fake_opencv):
    with pytest.raises(UsageError, match=r"^RTSP stream: it needs PyAV.*radedge\[video\]"):
        open_source(f"rtsp://viewer:{SECRET}@127.0.0.1/scan")
    fake_opencv.write_text("raise ImportError")
    with pytest.raises(UsageError, match=r"^GStreamer pipeline: it needs OpenCV with GStreamer.*apt install"):
        open_source("videotestsrc ! appsink")


def test_a_device_that_is_unplugged_is_waited_for():
    (gap,) = taken(open_source("/dev/v4l/by-id/not-plugged-in"), 1)
    assert gap == Gap("lost", "There is no such device. Check its cable and its name. Trying again.")


def test_a_pipeline_is_given_a_sink():
    ending = "v4l2src ! jpegdec ! videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1"
    for given in ("v4l2src ! jpegdec", " v4l2src ! jpegdec ! ", "v4l2src ! jpegdec !appsink"):
        assert with_sink(given) == ending
    assert with_sink("v4l2src ! jpegdec ! appsink sync=false") == f"{ending} sync=false"


def test_what_is_not_video_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("Some notes.\n" * 400)
    cut = write_video(tmp_path / "cut.mp4", codec="mp4v")
    os.truncate(cut, 200)
    for path in (tmp_path / "notes.txt", cut):
        with pytest.raises(InputError, match=f"{path}: "):
            open_source(str(path))
    with pytest.raises(InputError, match=r"still.dcm: it is a still image. Give it to `radedge classify`"):
        open_source(str(write_ultrasound(tmp_path / "still.dcm", picture())))
    with pytest.raises(InputError, match=r"not an ultrasound image. Give a device"):
        open_source(str(write_ultrasound(tmp_path / "ct.dcm", picture(), SOPClassUID=uid.CTImageStorage)))
    with pytest.raises(UsageError, match=f"{tmp_path}: it is not a file"):
        open_source(str(tmp_path))
    with pytest.raises(UsageError, match=r"^absent.mp4: there is no such file"):
        open_source("absent.mp4")
    for mistyped in (f"rtsp:/viewer:{SECRET}@127.0.0.1/a", f"rstp://viewer:{SECRET}!@127.0.0.1/a"):
        with pytest.raises(UsageError, match=r"^SOURCE: there is no such file"):
            open_source(mistyped)
