"""PNG, JPEG, BMP and TIFF files."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from radedge.errors import InputError
from radedge.readers import from_pillow, read
from support.dicom import picture
from support.tiff import tiff_encode

pytestmark = pytest.mark.filterwarnings("error")

GREY, COLOUR = picture(), picture(colour=True)
WIDENINGS = {
    "times 257": lambda v: v * 257,
    "shifted 8": lambda v: v << 8,
    "unscaled": lambda v: v,
    "shifted 2": lambda v: v << 2,
    "shifted 4": lambda v: v << 4,
    "full 10": lambda v: np.rint(v * (1023 / 255)).astype(np.uint16),
    "full 12": lambda v: (v.astype(int) * 4095 // 255).astype(np.uint16),
    "replicated 12": lambda v: v << 4 | v >> 4,
}
MODES = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA"],
    "JPEG": ["L", "RGB", "CMYK"],
    "BMP": ["1", "L", "P", "RGB", "RGBA"],
    "TIFF": ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.dcm"


def rgb(pixels):
    return np.broadcast_to(np.atleast_3d(np.asarray(pixels)), (*np.shape(pixels)[:2], 3))


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind in MODES for mode in MODES[kind]])
def test_8_bit_images_equal_pillow(path, kind, mode):
    Image.fromarray(np.dstack([COLOUR, GREY])).convert("RGB" if mode == "P" else "RGBA").convert(mode).save(
        path, kind
    )
    (frame,) = read(path)
    assert np.asarray(frame).dtype == np.uint8
    with Image.open(path) as image:
        np.testing.assert_array_equal(rgb(frame), image.convert("RGB"))


def test_palette_transparency_is_dropped(path):
    Image.fromarray(GREY).convert("P").save(path, "PNG", transparency=bytes(range(256)))
    np.testing.assert_array_equal(read(path)[0], rgb(GREY))


@pytest.mark.parametrize("widen", WIDENINGS.values(), ids=WIDENINGS)
@pytest.mark.parametrize("encode", [imagecodecs.png_encode, tiff_encode], ids=["PNG", "TIFF"])
def test_a_widened_picture_comes_back_exactly(path, encode, widen):
    for original in (GREY, GREY // 3, COLOUR, COLOUR // 3):
        path.write_bytes(encode(widen(original.astype(np.uint16))))
        np.testing.assert_array_equal(read(path)[0], original)


def test_a_very_dark_16_bit_picture_stays_dark():
    dark = GREY // 32
    np.testing.assert_array_equal(from_pillow(Image.fromarray(dark.astype(np.uint16) * 257)), dark)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_true_depth_keeps_the_top_bits(bits):
    noise = np.random.default_rng(0).integers(0, 1 << (bits - 8), GREY.shape, np.uint16)
    np.testing.assert_array_equal(
        from_pillow(Image.fromarray(GREY.astype(np.uint16) << (bits - 8) | noise)), GREY
    )


@pytest.mark.parametrize("original", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("encode", [imagecodecs.png_encode, tiff_encode], ids=["PNG", "TIFF"])
def test_16_bit_alpha_does_not_set_the_depth(path, encode, original):
    samples = np.dstack([original.astype(np.uint16) << 4, np.full(GREY.shape, 0xFFFF, np.uint16)])
    options = {"extrasample": 2, "photometric": "rgb" if original.ndim == 3 else "minisblack"}
    path.write_bytes(encode(samples, **(options if encode is tiff_encode else {})))
    np.testing.assert_array_equal(read(path)[0], original)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (GREY.astype(np.uint16) * 257, {"byteorder": ">"}, GREY),
        (~(GREY.astype(np.uint16) * 257), {"photometric": "miniswhite"}, GREY),
        (GREY.astype(np.float32) / 255, {}, GREY),
        (GREY.astype(np.int32), {}, GREY),
        (COLOUR.astype(np.uint16) << 4, {"compression": "lzw", "bigtiff": True}, COLOUR),
        (
            np.moveaxis(COLOUR, 2, 0).astype(np.uint16, order="C"),
            {"planarconfig": "separate", "photometric": "rgb"},
            COLOUR,
        ),
    ],
)
def test_tiff_layouts(path, samples, options, expected):
    path.write_bytes(tiff_encode(samples, **options))
    np.testing.assert_array_equal(read(path)[0], expected)


@pytest.mark.parametrize(
    ("samples", "options"), [(GREY, {"bigtiff": True, "byteorder": ">"}), (GREY.astype(np.float64), {})]
)
def test_rare_tiff_layouts_are_refused(path, samples, options):
    path.write_bytes(tiff_encode(samples, **options))
    with pytest.raises(InputError, match="not supported"):
        np.asarray(read(path)[0])


@pytest.mark.parametrize("value", [np.nan, -1, 1e6])
def test_values_with_no_grey_level_are_refused(value):
    with pytest.raises(InputError, match="outside 0 to 65535"):
        from_pillow(Image.new("F", (4, 4), value))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_orientation_is_ignored(path, kind):
    exif = Image.Exif()
    decoded = []
    for exif[0x0112] in range(1, 9):
        Image.fromarray(GREY).save(path, kind, exif=exif)
        decoded.append(np.asarray(read(path)[0]))
    assert decoded[0].shape == GREY.shape
    np.testing.assert_array_equal(decoded, [decoded[0]] * 8)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_tiff_pages_are_frames(path, options):
    pages = [GREY, COLOUR, picture(20, 30)]
    first, *rest = map(Image.fromarray, pages)
    first.save(path, "TIFF", save_all=True, append_images=rest, **options)
    frames = read(path)
    assert [frame.index for frame in frames] == [0, 1, 2]
    for index in (2, 0, 1):
        np.testing.assert_array_equal(frames[index], pages[index])


def test_pages_of_16_bit_colour(path):
    pages = np.array([picture(colour=True, seed=seed) for seed in range(2)])
    path.write_bytes(tiff_encode(pages.astype(np.uint16) << 4, photometric="rgb"))
    np.testing.assert_array_equal(list(read(path)), pages)


def test_a_tiff_thumbnail_is_not_a_frame(path):
    thumbnail = Image.new("L", (8, 6))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(GREY).save(path, "TIFF", save_all=True, append_images=[thumbnail])
    np.testing.assert_array_equal(list(read(path)), [GREY])


def test_an_animated_png_says_that_frames_were_left(path):
    Image.fromarray(GREY).save(path, "PNG", save_all=True, append_images=[Image.fromarray(~GREY)])
    (frame,) = read(path)
    assert "only the first" in frame.notes[0]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_end_in_grey_and_have_a_trailer(path, progressive):
    Image.fromarray(np.vstack([GREY, np.full_like(GREY, 128)])).save(path, "JPEG", progressive=progressive)
    path.write_bytes(path.read_bytes() + b"trailer")
    with Image.open(path) as image:
        np.testing.assert_array_equal(read(path)[0], image)


@pytest.mark.parametrize("size", [(16_385, 1), (11_000, 11_000), (60_000, 60_000)])
def test_size_limits_are_checked_from_the_header(path, size):
    data = imagecodecs.png_encode(GREY)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match="over the limit"):
        read(path)
