"""What ``read`` promises for any file, and how it refuses."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from radedge.errors import FileChangedError, InputError, MachineError, WrongKindError
from radedge.readers import InputFile, discover, read
from radedge.readers.dicom import frame_index
from radedge.readers.series import SeriesGrouper
from radedge.readers.volumes import reopen
from support.dicom import picture, write_ultrasound
from support.video import write_clip
from support.volumes import breast, write_series, write_volume


@pytest.mark.parametrize(
    ("name", "content", "error", "cause"),
    [
        ("notes.txt", b"Gallbladder\n", WrongKindError, "a text file"),
        ("table.csv", b"BMI,age,label\n24,51,benign\n", WrongKindError, "a text file"),
        ("._x.png", b"\0\x05\x16\x07" + bytes(40), WrongKindError, "AppleDouble"),
        ("report", b"%PDF-1.7", WrongKindError, "a PDF"),
        ("loop.mp4", b"\0\0\0\x18ftypmp42", InputError, "truncated|PyAV"),
        ("lost.avi", bytes(300), InputError, "unknown kind"),
        ("voice", b"\0\0\0\x18ftypM4A ", WrongKindError, "a sound file"),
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
    with pytest.raises(InputError, match=rf"{name}: .*({cause}).*\. [A-Z].*\.$") as caught:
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
    for suffix in ("png", "jpg", "bmp", "gif"):
        Image.fromarray(picture(colour=True)).save(tmp_path / f"image.{suffix}")
    script = (
        "import sys; from radedge.readers import discover, read\n"
        "print(len([read(found.path)[0].decode() for found in discover(sys.argv[1:])]))\n"
        "print({'pydicom', 'imagecodecs', 'tifffile', 'av'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "4\nset()\n"


def test_a_missing_codec_library_is_named(tmp_path, monkeypatch):
    frames = read(write_ultrasound(tmp_path / "scan", picture(), uid.JPEGLSLossless))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(MachineError, match="needs imagecodecs"):
        np.asarray(frames[0])


WRITERS = {
    "PNG": lambda path, pixels: Image.fromarray(pixels).save(path, "PNG"),
    "TIFF": lambda path, pixels: Image.fromarray(pixels).save(path, "TIFF"),
    "DICOM": write_ultrasound,
    "deflated": lambda path, pixels: write_ultrasound(path, pixels, uid.DeflatedExplicitVRLittleEndian),
    "volume": lambda path, pixels: write_volume(path, pixels[None]),
    "clip": lambda path, pixels: write_clip(path, [pixels] * 3),
}
each_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@each_format
@pytest.mark.parametrize("in_place", [False, True])
def test_pixels_never_come_from_another_file_than_the_header(tmp_path, write, in_place):
    path, other = tmp_path / "scan", tmp_path / "other"
    write(path, picture())
    write(other, picture(seed=1))
    os.utime(path, (0, 0))
    opened = read(path)
    assert opened.files[0].stamp.inode == path.stat().st_ino
    if in_place:
        path.write_bytes(other.read_bytes())
    else:
        other.replace(path)
    with pytest.raises(FileChangedError, match=r"scan: .*changed or replaced"):
        np.asarray(opened[0])


@each_format
@pytest.mark.parametrize(
    "error",
    [MemoryError(), *(OSError(code, os.strerror(code)) for code in (errno.EIO, errno.ESTALE, errno.EMFILE))],
    ids=["memory", "EIO", "ESTALE", "EMFILE"],
)
def test_a_fault_of_the_machine_is_not_the_files(tmp_path, monkeypatch, write, error):
    def fail(*arguments):
        raise error

    write(path := tmp_path / "scan", picture())
    opened = read(path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fail)
        patch.setattr(Path, "iterdir", fail)
        for attempt in (
            lambda: read(path),
            lambda: np.asarray(opened[0]),
            lambda: list(discover([tmp_path])),
        ):
            with pytest.raises(MachineError):
                attempt()
    assert np.asarray(opened[0]).shape[:2] == (48, 64)


def test_only_reading_for_pixels_builds_the_frame_index(tmp_path, monkeypatch):
    built, locate = [], frame_index._locate
    monkeypatch.setattr(frame_index, "_locate", lambda *arguments: built.append(1) or locate(*arguments))
    scan, paths = write_ultrasound(tmp_path / "scan", picture()), write_series(tmp_path, breast(3))
    grouper = SeriesGrouper()
    for path in paths:
        grouper.add(InputFile(path, False))
    (candidate,) = grouper.close()
    assert InputFile(scan, True).inspect().identity.patient == "TEST"
    assert [file.path for file in candidate.volume().files] == paths
    assert not built

    volume = reopen(list(map(str, paths)))
    np.testing.assert_array_equal(volume, breast(3))
    assert len(built) == 3
    assert [header.dataset.InstanceNumber for header in volume.headers] == [1, 2, 3]
    assert volume.headers[0].dataset.get_item("PatientID").is_raw
