"""Enough of a video encoder on 127.0.0.1: RTSP with a password, and H.264 in RTP on the same connection."""

import base64
import re
import socketserver
import struct
import threading
from contextlib import suppress
from fractions import Fraction
from itertools import count

import av
import numpy as np

SECRET = "s3cret-word"
_PIECE = 1400
_DESCRIPTION = (
    "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
    "a=fmtp:96 packetization-mode=1\r\na=control:one\r\n"
)


class Camera(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, rate=30):
        super().__init__(("127.0.0.1", 0), _Rtsp)
        self.address = f"rtsp://viewer:{SECRET}@127.0.0.1:{self.server_address[1]}/scan"
        self.rate, self.hung, self.pictures = rate, threading.Event(), []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.hung.set()
        self.shutdown()
        self.server_close()

    def play(self, frames, **options):
        """Sends these RGB frames again and again, from now on. ``options`` go to the encoder."""
        codec = av.CodecContext.create("libx264", "w")
        codec.height, codec.width = frames[0].shape[:2]
        codec.pix_fmt, codec.time_base, codec.thread_count = "yuv420p", Fraction(1, self.rate), 1
        codec.options = {"preset": "ultrafast", "tune": "zerolatency"} | options
        video = [av.VideoFrame.from_ndarray(np.ascontiguousarray(each), "rgb24") for each in frames]
        self.pictures = [bytes(packet) for frame in [*video, None] for packet in codec.encode(frame)]


class _Rtsp(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            while request := b"\n".join(iter(lambda: self.rfile.readline().strip(), b"")).decode():
                self.answer(request)

    def answer(self, request):
        status, extra, body = "200 OK", "Session: 1;timeout=3600\r\n", ""
        if base64.b64encode(f"viewer:{SECRET}".encode()).decode() not in request:
            status, extra = "401 Unauthorized", 'WWW-Authenticate: Basic realm="test"\r\n'
        elif request.startswith("DESCRIBE"):
            body = _DESCRIPTION
        elif request.startswith("SETUP"):
            extra += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
        number = re.search(r"CSeq: (\d+)", request)[1]
        head = f"RTSP/1.0 {status}\r\nCSeq: {number}\r\n{extra}Content-Length: {len(body)}\r\n\r\n"
        self.wfile.write((head + body).encode())
        if request.startswith("PLAY"):
            self.stream()

    def stream(self):
        camera, sequence, playing, start = self.server, count(), None, 0
        for step in count():
            if camera.hung.wait(1 / camera.rate):
                return
            if camera.pictures is not playing:  # New frames start with their key frame.
                playing, start = camera.pictures, step
            *payloads, last = _payloads(playing[(step - start) % len(playing)])
            packets = (
                struct.pack(">BBHII", 0x80, 96 | mark, next(sequence) % 65536, step * 90000 // camera.rate, 1)
                + payload
                for payload, mark in [*((each, 0) for each in payloads), (last, 0x80)]
            )
            self.wfile.write(b"".join(struct.pack(">cBH", b"$", 0, len(each)) + each for each in packets))


def _payloads(picture):
    """Its NAL units, whole or in fragments, as in RFC 6184."""
    for unit in re.split(b"\x00?\x00\x00\x01", picture)[1:]:
        if len(unit) <= _PIECE:
            yield unit
            continue
        for at in range(1, len(unit), _PIECE):
            ends = 0x80 * (at == 1) | 0x40 * (at + _PIECE >= len(unit))
            yield bytes([unit[0] & 0xE0 | 28, ends | unit[0] & 0x1F]) + unit[at : at + _PIECE]
