"""Small files that claim to be huge, read under a cap on memory and time."""

import io
import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid

from support.dicom import encode, picture, write_ultrasound
from support.volumes import breast, write_volume

HUGE, MILLION, GREY = 60_000, 1_000_000, picture()

# The caps count from after the imports. Time is the CPU's, which a busy machine does not stretch.
READER = """
import json, resource, sys, time, imagecodecs, numpy, radedge, radedge.readers.dicom.tomosynthesis
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    start, message = time.thread_time(), "it was read"
    try:
        numpy.asarray(radedge.read(path)[0])
    except radedge.errors.InputError as error:
        message = str(error)
    print(json.dumps([message, time.thread_time() - start]))
"""


def saved(kind):
    Image.fromarray(GREY).save(data := io.BytesIO(), kind)
    return data.getvalue()


def patched(data, marker, skip, layout, *values):
    struct.pack_into(layout, data := bytearray(data), data.index(marker) + skip, *values)
    return bytes(data)


def png(path):
    header = b"IHDR" + struct.pack(">II5B", HUGE, HUGE, 8, 0, 0, 0, 0)
    path.write_bytes(patched(saved("PNG"), b"IHDR", 0, ">17sI", header, zlib.crc32(header)))


def tiff(path):
    wide = patched(saved("TIFF"), struct.pack("<HHI", 256, 4, 1), 8, "<I", HUGE)
    path.write_bytes(patched(wide, struct.pack("<HHI", 257, 4, 1), 8, "<I", HUGE))


def tiff_pages(path):
    pages = np.zeros(MILLION, "<u2,V12,<u4")
    pages["f0"], pages["f2"] = 1, 8 + 18 * np.arange(1, MILLION + 1)
    path.write_bytes(b"II*\0\x08\0\0\0" + pages.tobytes())


def long_png(path):
    path.write_bytes(saved("PNG"))
    os.truncate(path, 2 << 30)


def long_frame(path):
    data = write_ultrasound(path, GREY, uid.JPEGBaseline8Bit).read_bytes()
    with path.open("wb") as file:
        file.write(patched(data[:-8], b"\xff\xd8\xff", -4, "<I", 2 << 30))
        file.seek(data.index(b"\xff\xd8\xff") + (2 << 30))
        file.write(data[-8:])


def long_element(path):
    data = write_ultrasound(path, GREY, ICCProfile=b"mark").read_bytes()
    path.write_bytes(patched(data, b"mark", -4, "<I", 2 << 30))
    os.truncate(path, 3 << 30)


def stream(syntax, *patch):
    return lambda path: write_ultrasound(path, GREY, syntax, encoded=[patched(encode(GREY, syntax), *patch)])


def volume(**claims):
    def write(path):
        (dataset := dcmread(write_volume(path, breast()))).update(claims)
        dataset.save_as(path)

    return write


OVER, ANOTHER = "over the limit", "the pixel data has 60000×60000"
CLAIMS = {
    "PNG": (png, OVER),
    "JPEG": (lambda path: path.write_bytes(patched(saved("JPEG"), b"\xff\xc0", 5, ">HH", HUGE, HUGE)), OVER),
    "BMP": (lambda path: path.write_bytes(patched(saved("BMP"), b"BM", 18, "<ii", HUGE, HUGE)), OVER),
    "TIFF": (tiff, OVER),
    "TIFF pages": (tiff_pages, "limit of 100,000"),
    "ultrasound": (lambda path: write_ultrasound(path, GREY, Rows=HUGE, Columns=HUGE), OVER),
    "cine": (lambda path: write_ultrasound(path, GREY, NumberOfFrames=MILLION), "limit of 100,000"),
    "JPEG frame": (stream(uid.JPEGBaseline8Bit, b"\xff\xc0", 5, ">HH", HUGE, HUGE), ANOTHER),
    "JPEG-LS frame": (stream(uid.JPEGLSLossless, b"\xff\xf7", 5, ">HH", HUGE, HUGE), ANOTHER),
    "JPEG 2000 frame": (stream(uid.JPEG2000Lossless, b"\xff\x51", 6, ">II", HUGE, HUGE), ANOTHER),
    "slices": (volume(Rows=HUGE, Columns=HUGE), OVER),
    "volume": (volume(NumberOfFrames=MILLION), "the limit"),
    "bytes of an image": (long_png, "limit of 1 GiB"),
    "bytes of a frame": (long_frame, "limit of 1 GiB"),
    "bytes of a header": (long_element, "limit of 256 MiB"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("claim") / "scan" for _ in CLAIMS]
    for path, (write, _) in zip(paths, CLAIMS.values(), strict=True):
        write(path)
    done = subprocess.run([sys.executable, "-c", READER, *paths], capture_output=True, text=True)
    for path in paths:
        path.unlink()
    assert (done.returncode, done.stderr) == (0, "")
    return dict(zip(CLAIMS, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
@pytest.mark.parametrize("name", CLAIMS)
def test_a_claim_past_a_limit_is_refused_at_once(outcomes, name):
    message, seconds = outcomes[name]
    assert CLAIMS[name][1] in message
    assert seconds < 1
