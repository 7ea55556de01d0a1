"""What ``read`` promises for any file, and how it refuses."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from radedge.errors import InputError, WrongKindError
from radedge.readers import read
from support.dicom import picture, write_ultrasound


@pytest.mark.parametrize(
    ("name", "content", "error", "cause"),
    [
        ("notes.txt", b"Gallbladder\n", WrongKindError, "a text file"),
        ("table.csv", b"BMI,age,label\n24,51,benign\n", WrongKindError, "a text file"),
        ("._x.png", b"\0\x05\x16\x07" + bytes(40), WrongKindError, "AppleDouble"),
        ("report", b"%PDF-1.7", WrongKindError, "a PDF"),
        ("loop.mp4", b"\0\0\0\x18ftypmp42", WrongKindError, "a video"),
        ("blob.bin", bytes(300), WrongKindError, "unknown kind"),
        (".gitkeep", b"", WrongKindError, "empty"),
        ("x.png", b"", InputError, "empty"),
        ("IM0001", b"", InputError, "empty"),
        ("x.JPG", b"<html>404</html>", InputError, "a text file"),
        ("x.dcm", bytes(300), InputError, "unknown kind"),
        ("x.txt", b"\x89PNG\r\n\x1a\n", InputError, "truncated"),
        ("x", bytes(128) + b"DICM" + bytes(10_000), InputError, "corrupt"),
        ("loop", b"II*\0\x08\0\0\0\x01\0" + bytes(12) + b"\x08\0\0\0", InputError, "loop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, name, content, error, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"{name}: .*{cause}.*\. [A-Z].*\.$") as caught:
        read(tmp_path / name)
    assert type(caught.value) is error


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(WrongKindError, match="pipe, socket or device"):
        read(tmp_path / "pipe.png")
    with pytest.raises(WrongKindError, match="is a folder"):
        read(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        read(tmp_path / "missing.png")


def test_frames_are_a_lazy_sequence(tmp_path, monkeypatch):
    path = write_ultrasound(tmp_path / "cine", [picture(seed=seed) for seed in range(4)])
    monkeypatch.chdir(tmp_path)
    frames = read("cine")
    monkeypatch.chdir(tmp_path.parent)
    assert (frames[-1].source, frames[-1].index) == ("cine", 3)
    assert [frame.index for frame in frames[1::2]] == [1, 3]
    with pytest.raises(IndexError):
        frames[4]
    np.asarray(frames[0])[:] = 0
    np.testing.assert_array_equal(frames[0], picture())
    path.unlink()
    with pytest.raises(InputError, match="cine: cannot be read"):
        np.asarray(frames[0])


@pytest.mark.skipif(sys.platform != "linux", reason="lists /proc/self/fd")
def test_no_file_stays_open(tmp_path):
    for suffix in ("png", "jpg", "bmp", "tif"):
        Image.fromarray(picture()).save(tmp_path / f"image.{suffix}")
    for syntax in (uid.RLELossless, uid.DeflatedExplicitVRLittleEndian):
        write_ultrasound(tmp_path / syntax, picture(), syntax)
    held = [read(path) for path in tmp_path.iterdir()]
    assert {np.asarray(frames[0]).shape for frames in held} == {(48, 64)}
    assert not [link for link in Path("/proc/self/fd").iterdir() if tmp_path in link.resolve().parents]


def test_8_bit_images_import_no_dicom_library(tmp_path):
    for suffix in ("png", "jpg", "bmp", "tif"):
        Image.fromarray(picture(colour=True)).save(tmp_path / f"image.{suffix}")
    script = (
        "import sys; from radedge.readers import discover, read\n"
        "print(len([read(found.path)[0].decode() for found in discover(sys.argv[1:])]))\n"
        "print({'pydicom', 'imagecodecs'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "4\nset()\n"


def test_a_missing_codec_library_is_named(tmp_path, monkeypatch):
    frames = read(write_ultrasound(tmp_path / "scan", picture(), uid.JPEGLSLossless))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(InputError, match="needs imagecodecs"):
        np.asarray(frames[0])
