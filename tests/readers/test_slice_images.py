"""Pictures and arrays as volumes."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from radedge.core.contrast import stretch
from radedge.core.frames import PICTURE_MARK
from radedge.errors import InputError, WrongKindError
from radedge.readers import as_volume, read, read_volume
from support.dicom import picture, write_ultrasound
from support.tiff import tiff_encode
from support.volumes import breast, write_volume

GREY = picture() // 2 + 9
DEEP = breast(1)[0] * 61


def channels(values, count):
    alpha = [values[::-1]] * (count % 2 == 0)
    return np.dstack([values] * (count - len(alpha)) + alpha) if count > 1 else values


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("values", [GREY, GREY.astype(np.uint16) * 257, DEEP], ids=["8", "widened", "16"])
def test_png_keeps_its_depth_whatever_its_channels(tmp_path, values, count):
    path = tmp_path / "slice.png"
    path.write_bytes(imagecodecs.png_encode(channels(values, count)))
    for volume in (read_volume(path), as_volume(read(path)), as_volume(read(path)[0])):
        assert (len(volume), volume.source, volume.laterality) == (1, str(path), None)
        assert volume.decode(0).dtype == np.uint16
        np.testing.assert_array_equal(volume[0], values)
        np.testing.assert_array_equal(volume.display(0), stretch(DEEP if values is DEEP else GREY))


@pytest.mark.parametrize(
    "write",
    [
        lambda path: Image.fromarray(GREY).convert("RGB").save(path, "BMP"),
        lambda path: Image.fromarray(GREY).convert("P").save(path, "PNG"),
        lambda path: Image.fromarray(GREY.astype(np.int32) - 1000).save(path, "TIFF"),
        lambda path: Image.fromarray(GREY.astype(np.float32)).save(path, "TIFF"),
        lambda path: path.write_bytes(tiff_encode(channels(GREY.astype(np.uint16) * 4, 3))),
        lambda path: path.write_bytes(tiff_encode(~(GREY.astype(np.uint16) * 4), photometric="miniswhite")),
    ],
)
def test_other_formats_stretch_alike(tmp_path, write):
    write(tmp_path / "slice")
    wide = GREY.astype(int) - GREY.min()
    np.testing.assert_array_equal(read_volume(tmp_path / "slice").display(0), 255 * wide // wide.max())


def test_tiff_pages_are_slices_if_of_one_size(tmp_path):
    path = tmp_path / "stack.tif"
    Image.fromarray(GREY).save(path, save_all=True, append_images=[Image.fromarray(~GREY)])
    np.testing.assert_array_equal(read_volume(path), [GREY, ~GREY])
    Image.fromarray(GREY).save(path, save_all=True, append_images=[Image.fromarray(GREY[1:])])
    with pytest.raises(InputError, match="frame 1 differs in size"):
        read_volume(path)


def test_files_that_are_no_slices(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", PICTURE_MARK)
    Image.fromarray(GREY).save(tmp_path / "drawn.png", pnginfo=info)
    with pytest.raises(WrongKindError, match="radedge drew"):
        read_volume(tmp_path / "drawn.png")
    (tmp_path / "notes").write_text("Screening")
    with pytest.raises(WrongKindError, match=r"text file\. Give a Breast Tomosynthesis"):
        read_volume(tmp_path / "notes")
    frames = read(write_ultrasound(tmp_path / "scan", GREY))
    for each in (frames, frames[0]):
        with pytest.raises(WrongKindError, match="scan: this is ultrasound"):
            as_volume(each)


@pytest.mark.parametrize("array", [GREY, DEEP.T, DEEP.astype(">u2"), breast(3)[:, ::-1]])
def test_arrays(array):
    volume = as_volume(array)
    np.testing.assert_array_equal(volume, array.reshape(-1, *array.shape[-2:]))
    values = volume.decode(0)
    assert values.dtype == np.uint16
    assert values.flags.c_contiguous
    assert not np.shares_memory(values, array)
    assert (volume.source, volume.laterality) == (None, None)


def test_a_volume_and_its_slice(tmp_path):
    volume = read(write_volume(tmp_path / "volume", breast(), laterality="R"))
    assert as_volume(volume) is volume
    assert as_volume(volume[2]).laterality == "R"
    np.testing.assert_array_equal(as_volume(volume[2]), breast()[2:3])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (picture(colour=True), "could be a colour picture"),
        (GREY.astype(np.float32), "float32 of shape"),
        (GREY.astype(np.int16), "int16 of shape"),
        (GREY[None, None], "not uint8 or uint16 of H×W"),
        (GREY[:0], "not uint8 or uint16 of H×W"),
        (np.zeros((2457, 8, 8), np.uint8), "over the limit"),
        (np.zeros((300, 200, 22), np.uint16), "looks like H×W×slices"),
        ("volume.dcm", "Open it with radedge.read"),
        ([GREY], "type list"),
    ],
)
def test_what_is_no_volume(given, cause):
    with pytest.raises(InputError, match=cause):
        as_volume(given)
