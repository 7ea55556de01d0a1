import base64
import os
import re
import socketserver
import struct
import subprocess
import sys
import threading
from contextlib import closing, suppress
from fractions import Fraction
from itertools import count, islice, pairwise

import av
import cv2
import numpy as np
import pytest
from pydicom import uid

from radedge.errors import InputError, UsageError
from radedge.live import sources
from radedge.live.sources import ENDED, Capture, Gap, open_source, with_sink
from support.dicom import encode, picture, write_ultrasound

SECRET = "s3cret-word"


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


class Rtsp(socketserver.StreamRequestHandler):
    """Enough of a camera: Basic authentication, and MPEG-4 in RTP on the same connection."""

    def handle(self):
        with suppress(OSError):
            while request := b"\n".join(iter(lambda: self.rfile.readline().strip(), b"")).decode():
                self.answer(request)

    def answer(self, request):
        status, extra, body = "200 OK", "Session: 1\r\n", ""
        if base64.b64encode(f"viewer:{SECRET}".encode()).decode() not in request:
            status, extra = "401 Unauthorized", 'WWW-Authenticate: Basic realm="test"\r\n'
        elif request.startswith("DESCRIBE"):
            body = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 MP4V-ES/90000\r\na=control:one\r\n"
        elif request.startswith("SETUP"):
            extra += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
        number = re.search(r"CSeq: (\d+)", request)[1]
        head = f"RTSP/1.0 {status}\r\nCSeq: {number}\r\n{extra}Content-Length: {len(body)}\r\n\r\n"
        self.wfile.write((head + body).encode())
        if request.startswith("PLAY"):
            for step in count():
                if self.server.hung.wait(0.01):
                    break
                packet = struct.pack(">BBHII", 0x80, 0x80 | 96, step, 3000 * step, 1) + self.server.frame
                self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)


def key_frame(width, height):
    codec = av.CodecContext.create("mpeg4", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = width, height, "yuv420p", Fraction(1, 30)
    frame = av.VideoFrame.from_ndarray(np.full((height, width, 3), (200, 0, 0), np.uint8), format="rgb24")
    return bytes((codec.encode(frame) + codec.encode(None))[0])


@pytest.fixture
def camera():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Rtsp) as server:
        server.daemon_threads, server.hung = True, threading.Event()
        server.frame = key_frame(64, 48)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.hung.set()
        server.shutdown()


def test_a_stream_that_stalls_is_lost_and_reopened_and_its_password_never_shows(camera, monkeypatch, capfd):
    monkeypatch.setattr(sources, "SILENCE", 0.5)
    address = f"rtsp://viewer:{SECRET}@127.0.0.1:{camera.server_address[1]}/scan?key={SECRET}"
    source = open_source(address)
    with closing(source.captures(threading.Event())) as captures:
        assert next(captures).pixels.mean((0, 1)) == pytest.approx((200, 0, 0), abs=6)
        camera.frame = key_frame(96, 64)  # A change of resolution is not scaled away.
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


FAKE_OPENCV = """
import os, types, numpy
CAP_V4L2, CAP_GSTREAMER, CAP_PROP_FRAME_WIDTH, CAP_PROP_FRAME_HEIGHT, COLOR_BGR2RGB = range(5)
videoio_registry = types.SimpleNamespace(hasBackend=lambda backend: True)
cvtColor = lambda pixels, code: pixels[..., ::-1].copy()
class VideoCapture(dict):
    def __init__(self, address, backend):
        print("noise on stdout", address, flush=True)
        self.left = 3
    isOpened = lambda self: True
    set = dict.__setitem__
    def grab(self):
        self.left -= 1
        return self.left >= 0
    def retrieve(self):
        size = self.get(CAP_PROP_FRAME_HEIGHT, 480), self.get(CAP_PROP_FRAME_WIDTH, 640)
        return True, numpy.full((*size, 3), (1, 2, 3), numpy.uint8)
"""


@pytest.fixture
def fake_opencv(tmp_path, monkeypatch):
    """For the grabbing process alone. It has V4L2 and GStreamer, and there is no PyAV."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(sources, "PYTHONS", ["/nowhere/python", sys.executable])
    (tmp_path / "av.py").write_text("raise ImportError")
    (tmp_path / "cv2.py").write_text(FAKE_OPENCV)
    return tmp_path / "cv2.py"


def test_a_device_is_asked_for_its_size(fake_opencv):
    source = open_source("7", size=(1920, 1080))
    (capture,) = taken(source, 1)
    assert (source.name, capture.pixels.shape) == ("/dev/video7", (1080, 1920, 3))
    assert (capture.pixels == (3, 2, 1)).all()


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
