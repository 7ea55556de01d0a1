"""PNG, JPEG, BMP and TIFF files."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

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


@pytest.mark.parametrize("bits", [10, 12, 16])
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
        (GREY.astype(np.float64), {}, GREY),
        (GREY, {"bigtiff": True, "byteorder": ">"}, GREY),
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


def test_a_tiff_that_states_12_bits_needs_no_guess(path):
    tifffile.imwrite(path, GREY.astype(np.uint16) // 3 * 16 + 7, bitspersample=12)
    np.testing.assert_array_equal(read(path)[0], GREY // 3)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (GREY, {"photometric": "miniswhite"}),
        (GREY > 99, {"photometric": "miniswhite"}),
        (COLOUR, {"tile": (16, 32), "compression": "zlib", "predictor": True}),
        (COLOUR, {"compression": "jpeg"}),
        (np.dstack([COLOUR // 2, GREY | 128]), {"extrasamples": ["assocalpha"]}),
    ],
)
def test_other_tiff_layouts_equal_pillow(path, samples, options):
    tifffile.imwrite(path, samples, **options)
    with Image.open(path) as image:
        np.testing.assert_array_equal(rgb(read(path)[0]), image.convert("RGB"))


def deep(original, bits):
    return original.astype(np.uint16) << (bits - 8) | np.random.default_rng(0).integers(
        0, 1 << (bits - 8), original.shape, np.uint16
    )


@pytest.mark.parametrize(
    "samples", [deep(GREY, 10), deep(GREY, 12), GREY.astype(np.uint16) * 4, GREY.astype(np.uint16)]
)
@pytest.mark.parametrize("spot", [np.s_[5, 5], np.s_[:4, :30]], ids=["hot pixel", "caption"])
def test_values_far_above_the_picture_do_not_set_its_depth(samples, spot):
    samples, expected = samples.copy(), GREY.copy()
    samples[spot], expected[spot] = 0xFFFF, 255
    np.testing.assert_array_equal(from_pillow(Image.fromarray(samples)), expected)


@pytest.mark.parametrize(
    "samples", [deep(GREY // 4, 16), deep(GREY // 5, 16), deep(GREY // 20, 16), deep(GREY // 2, 12)]
)
def test_a_dark_picture_of_unknown_depth_is_not_brightened(path, samples):
    path.write_bytes(imagecodecs.png_encode(samples))
    with pytest.raises(InputError, match="bit depth is ambiguous"):
        np.asarray(read(path)[0])


def test_a_dark_page_keeps_the_depth_of_the_others(path):
    tifffile.imwrite(path, np.array([deep(GREY, 12), deep(GREY // 20, 12)]), photometric="minisblack")
    np.testing.assert_array_equal(read(path)[1], GREY // 20)


@pytest.mark.parametrize("value", [np.nan, -1, 1e6])
def test_values_with_no_grey_level_are_refused(value):
    with pytest.raises(InputError, match="outside 0 to 65535"):
        from_pillow(Image.new("F", (4, 4), value))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_picture_is_turned_as_a_viewer_shows_it(path, kind):
    exif = Image.Exif()
    for exif[0x0112] in range(1, 9):
        Image.fromarray(COLOUR).save(path, kind, exif=exif)
        (frame,) = read(path)
        if exif[0x0112] == 1:
            stored = np.asarray(frame)
        with Image.open(path) as image:
            np.testing.assert_array_equal(frame, ImageOps.exif_transpose(image))
        np.testing.assert_array_equal(frame.orientation.stored(np.asarray(frame)), stored)


def test_an_orientation_after_the_pixels_of_a_png(path):
    exif = Image.Exif()
    exif[0x0112] = 3
    chunk, data = b"eXIf" + exif.tobytes()[6:], imagecodecs.png_encode(GREY)
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(data[:-12] + chunk + data[-12:])
    np.testing.assert_array_equal(read(path)[0], GREY[::-1, ::-1])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP"])
def test_unequal_resolutions_give_the_shape_of_a_pixel(path, kind):
    Image.fromarray(GREY).save(path, kind, dpi=(400, 300))
    assert read(path)[0].aspect == pytest.approx(4 / 3, rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
def test_a_whole_jpeg_needs_no_end_marker(path, options):
    Image.fromarray(COLOUR).save(path, "JPEG", **options)
    whole = np.asarray(read(path)[0])
    path.write_bytes(path.read_bytes()[:-2])
    np.testing.assert_array_equal(read(path)[0], whole)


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
