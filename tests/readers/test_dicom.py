"""Synthetic ultrasound in each transfer syntax and colour space."""

import io
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from radedge.errors import InputError, WrongKindError
from radedge.readers import read
from support.dicom import LOSSLESS, encode, picture, region, write_ultrasound

pytestmark = pytest.mark.filterwarnings("error")

GREY, COLOUR = picture(), picture(colour=True)
TO_YBR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]).T
YBR = np.rint(COLOUR @ TO_YBR + (0, 128, 128)).astype(np.uint8)


def keyword(value):
    return getattr(value, "keyword", None)


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).max()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan"


@pytest.fixture
def shown(path):
    return lambda *arguments, **options: np.asarray(read(write_ultrasound(path, *arguments, **options))[0])


@pytest.mark.parametrize("syntax", LOSSLESS, ids=keyword)
@pytest.mark.parametrize("colour", [False, True])
def test_lossless_cines_of_odd_size(path, syntax, colour):
    pictures = [picture(33, 35, colour, seed) for seed in range(3)]
    np.testing.assert_array_equal(list(read(write_ultrasound(path, pictures, syntax))), pictures)


@pytest.mark.parametrize("syntax", [*LOSSLESS, uid.JPEGExtended12Bit], ids=keyword)
def test_twelve_bits(shown, syntax):
    assert difference(shown(GREY.astype(np.uint16) << 4 | 8, syntax, BitsStored=12), GREY) == 0


@pytest.mark.parametrize("syntax", LOSSLESS, ids=keyword)
def test_ybr_reads_as_rgb(shown, syntax):
    assert difference(shown(YBR, syntax, PhotometricInterpretation="YBR_FULL"), COLOUR) <= 1


def test_other_colour_layouts(shown):
    assert difference(shown(COLOUR, PlanarConfiguration=1), COLOUR) == 0
    assert difference(shown(COLOUR.astype(np.uint16) * 257), COLOUR) == 0
    assert difference(shown(YBR, PlanarConfiguration=1, PhotometricInterpretation="YBR_FULL"), COLOUR) <= 1
    assert difference(shown(COLOUR, uid.JPEGLSNearLossless), COLOUR) <= 2


@pytest.mark.parametrize("space", ["YBR_FULL_422", "YBR_PARTIAL_422"])
def test_uncompressed_422(shown, space):
    ybr = YBR
    if "PARTIAL" in space:
        ybr = np.rint(COLOUR @ TO_YBR * (219, 224, 224) / 255 + (16, 128, 128)).astype(np.uint8)
    wide = COLOUR.repeat(2, axis=1)
    pixels = shown(wide, encoded=[ybr[..., [0, 0, 1, 2]].tobytes()], PhotometricInterpretation=space)
    assert difference(pixels, wide) <= 2


def test_jpeg_ls_with_one_scan_for_each_colour(shown):
    scans = [imagecodecs.jpegls_encode(np.ascontiguousarray(COLOUR[..., index])) for index in range(3)]
    data = b"\xff\xd8\xff\xf7\0\x11\x08\0\x30\0\x40\x03\x01\x11\0\x02\x11\0\x03\x11\0"
    for number, scan in enumerate(scans, 1):
        start = scan.index(b"\xff\xda")
        data += scan[start : start + 5] + bytes([number]) + scan[start + 6 : -2]
    assert difference(shown(COLOUR, uid.JPEGLSLossless, encoded=[data + b"\xff\xd9"]), COLOUR) == 0


def test_subsampled_jpeg_2000_is_refused(shown):
    data = encode(YBR, uid.JPEG2000).replace(b"\7\1\1" * 3, b"\7\1\1" + b"\7\2\1" * 2)
    with pytest.raises(InputError, match="subsampled"):
        shown(YBR, uid.JPEG2000, encoded=[data])


@pytest.mark.parametrize("declared", ["RGB", "YBR_FULL", "YBR_FULL_422"])
@pytest.mark.parametrize("keep_rgb", [False, True])
def test_a_jpeg_that_names_its_colours_overrules_the_header(shown, declared, keep_rgb):
    stream = io.BytesIO()
    Image.fromarray(COLOUR).save(stream, "JPEG", quality=100, subsampling=0, keep_rgb=keep_rgb)
    pixels = shown(
        COLOUR, uid.JPEGBaseline8Bit, encoded=[stream.getvalue()], PhotometricInterpretation=declared
    )
    assert difference(pixels, COLOUR) <= 4


@pytest.mark.parametrize(("declared", "expected"), [("RGB", YBR), ("YBR_FULL", COLOUR)])
def test_a_bare_jpeg_follows_the_header(shown, declared, expected):
    data = encode(COLOUR, uid.JPEGBaseline8Bit).replace(b"JFIF", b"none")
    pixels = shown(COLOUR, uid.JPEGBaseline8Bit, encoded=[data], PhotometricInterpretation=declared)
    assert difference(pixels, expected) <= 4


@pytest.mark.parametrize("shape", [None, "INVERSE"])
def test_monochrome1_is_inverted_once(shown, shape):
    options = {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": shape}
    assert difference(shown(255 - GREY, **options), GREY) == 0
    assert difference(shown(4095 - (GREY.astype(np.uint16) << 4), BitsStored=12, **options), GREY) == 0


def test_signed_values_and_overlay_bits(shown):
    assert difference(shown((GREY.astype(np.int16) - 128) * 16, BitsStored=12), GREY) == 0
    assert difference(shown(GREY.astype(np.uint16) << 4 | 0x8000, BitsStored=12), GREY) == 0


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_deep_grey_takes_the_first_window(shown, path, function):
    stored = GREY.astype(np.uint16) * 3 + 1000
    pixels = shown(
        stored, BitsStored=12, WindowCenter=[1400, 9], WindowWidth=[500, 9], VOILUTFunction=function
    )
    expected = pydicom.pixels.apply_windowing(stored, pydicom.dcmread(path)) * 255 / 4095
    assert np.abs(pixels - expected).max() <= 0.51


def palette(tables, descriptor, prefix=""):
    attributes = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour, table in zip(("Red", "Green", "Blue"), tables, strict=True):
        attributes[f"{colour}PaletteColorLookupTableDescriptor"] = descriptor
        attributes[f"{prefix}{colour}PaletteColorLookupTableData"] = table.tobytes()
    return attributes


@pytest.mark.parametrize(
    ("syntax", "dtype", "scale", "bits"),
    [
        (uid.ImplicitVRLittleEndian, "<u2", 257, 16),
        (uid.ExplicitVRBigEndian, ">u2", 256, 16),
        (uid.ExplicitVRLittleEndian, "<u2", 1, 16),
        (uid.ExplicitVRLittleEndian, "<u2", 1, 8),
        (uid.RLELossless, "u1", 1, 8),
    ],
)
def test_palettes(shown, syntax, dtype, scale, bits):
    tables = np.random.default_rng(0).integers(0, 256, (3, 200))
    pixels = shown(GREY, syntax, **palette((tables * scale).astype(dtype), [200, 20, bits]))
    assert difference(pixels, tables.T[np.clip(GREY, 20, 219) - 20]) == 0


def test_segmented_palette_with_16_bit_indices(shown):
    # One entry, a ramp, a drop to black, then the ramp again by reference to byte 6.
    segments = np.array([0, 1, 0, 1, 32767, 65534, 0, 1, 0, 2, 1, 6, 0], "<u2")
    indices = GREY.astype(np.uint16) * 257
    pixels = shown(indices, **palette([segments] * 3, [0, 0, 16], "Segmented"))
    assert difference(pixels, np.dstack([indices % 32768 * 2 >> 8] * 3)) == 0


def test_big_endian_words_of_8_bit_samples(path):
    pictures = [picture(5, 7, seed=seed) for seed in range(2)]
    words = np.frombuffer(np.array(pictures).tobytes(), "<u2").astype(">u2").tobytes()
    data = write_ultrasound(path, pictures, uid.ExplicitVRBigEndian, encoded=[words]).read_bytes()
    path.write_bytes(data.replace(b"\x7f\xe0\x00\x10OB", b"\x7f\xe0\x00\x10OW"))
    np.testing.assert_array_equal(list(read(path)), pictures)


@pytest.mark.parametrize("syntax", uid.UncompressedTransferSyntaxes, ids=keyword)
def test_no_preamble(path, syntax):
    data = write_ultrasound(path, GREY, syntax).read_bytes()
    starts = [128, 132] if syntax.is_deflated else [128, 132, 144 + int.from_bytes(data[140:144], "little")]
    for start in starts:
        path.write_bytes(data[start:])
        assert difference(read(path)[0], GREY) == 0


@pytest.mark.parametrize(
    ("syntax", "table"), [(uid.JPEGLSLossless, False), (uid.JPEG2000Lossless, False), (uid.RLELossless, True)]
)
def test_frames_split_into_fragments(path, syntax, table):
    pictures = [picture(seed=seed) for seed in range(3)]
    data = encapsulate([encode(each, syntax) for each in pictures], fragments_per_frame=3, has_bot=table)
    np.testing.assert_array_equal(
        list(read(write_ultrasound(path, pictures, syntax, PixelData=data))), pictures
    )


@pytest.mark.parametrize(
    "sop_class",
    ["1.2.840.10008.5.1.4.1.1.3", "1.2.840.10008.5.1.4.1.1.6", uid.SecondaryCaptureImageStorage],
)
def test_retired_classes_and_captures(shown, sop_class):
    assert difference(shown(GREY, SOPClassUID=sop_class), GREY) == 0


def test_the_class_decides_rather_than_the_modality(shown):
    assert difference(shown(GREY, Modality=None), GREY) == 0
    with pytest.raises(WrongKindError, match="CT Image Storage"):
        shown(GREY, SOPClassUID=uid.CTImageStorage)


@pytest.mark.parametrize(
    ("regions", "box", "note"),
    [
        ([region(0, 0, 9, 9), region(4, 8, 59, 39)], (4, 8, 60, 40), ""),
        ([region(0, 0, 63, 47, 3), region(0, 0, 63, 47, 1, 2), region(1, 2, 9, 9)], (1, 2, 10, 10), ""),
        ([region(4, 8, 64, 48)], (4, 8, 64, 48), ""),
        ([region(4, 8, 65, 47), region(0, 0, 9, 9)], None, "overruns the 64×48 frame"),
        ([region(4, 8, 63, 49)], None, "overruns"),
        ([region(0, 0, 63, 47, 3)], None, "no 2D tissue"),
        ([region(30, 30, 4, 4), region(None, 0, 9, 9)], None, "no 2D tissue"),
        ([], None, ""),
    ],
)
def test_tissue_region(path, regions, box, note):
    frame = read(write_ultrasound(path, GREY, regions=regions))[0]
    assert frame.region == box
    assert [note in each for each in frame.notes] == ([True] if note else [])
    assert difference(frame, GREY) == 0


@pytest.mark.parametrize(
    ("attributes", "seconds"),
    [
        ({"FrameTime": 40}, 0.04),
        ({"FrameTimeVector": [0, 10, 30]}, 0.02),
        ({"CineRate": 20}, 0.05),
        ({}, None),
    ],
)
def test_cine_rate(path, attributes, seconds):
    assert read(write_ultrasound(path, [GREY] * 3, **attributes)).interval == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("syntax", "attributes", "message"),
    [
        (uid.ExplicitVRLittleEndian, {"Rows": 20_000}, "64×20000 pixels, over the limit"),
        (uid.ExplicitVRLittleEndian, {"Rows": 0}, "64×0"),
        (uid.ExplicitVRLittleEndian, {"NumberOfFrames": 2_000_000_000}, "limit of 100,000"),
        (uid.ExplicitVRLittleEndian, {"NumberOfFrames": 2}, "truncated"),
        (uid.ExplicitVRLittleEndian, {"PixelData": None}, "no pixel data"),
        (uid.ExplicitVRLittleEndian, {"PhotometricInterpretation": "RGB"}, "colour space"),
        (uid.ExplicitVRLittleEndian, {"PhotometricInterpretation": "PALETTE COLOR"}, "no palette"),
        (uid.RLELossless, {"NumberOfFrames": 2}, "2 frames, but the pixel data holds 1"),
        (uid.JPEGBaseline8Bit, {"Rows": 47}, "47×64×1 samples, but the pixel data has 48×64×1"),
        (uid.JPEG2000Lossless, {"Rows": 47}, "47×64×1 samples, but the pixel data has 48×64×1"),
        (uid.MPEG2MPML, {}, "MPEG2 Main Profile"),
    ],
)
def test_refusals(shown, syntax, attributes, message):
    with pytest.raises(InputError, match=message) as caught:
        shown(GREY, syntax, **attributes)
    assert type(caught.value) is InputError


@pytest.mark.parametrize(
    "syntax",
    [uid.ExplicitVRLittleEndian, uid.JPEGBaseline8Bit, uid.DeflatedExplicitVRLittleEndian],
    ids=keyword,
)
def test_a_long_cine_streams_in_constant_memory(path, syntax):
    pictures = [np.full((128, 160, 3), (index % 256, 128, 128), np.uint8) for index in range(850)]
    write_ultrasound(path, pictures, syntax, PhotometricInterpretation="YBR_FULL")
    np.asarray(read(path)[0])  # imports are not part of the measure
    tracemalloc.start()
    try:
        reds = [int(np.asarray(frame)[0, 0, 0]) for frame in read(path)[:: 17 if syntax.is_deflated else 1]]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert difference(reds, np.arange(0, 850, 17 if syntax.is_deflated else 1) % 256) <= 2
    assert peak < (12e6 if syntax.is_deflated else 2e6)  # the pixels take 52 MB


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.DeflatedExplicitVRLittleEndian], ids=keyword)
def test_threads_read_frames_in_any_order(path, syntax):
    pictures = [picture(400, 500, seed=seed) for seed in range(12)]
    frames = read(write_ultrasound(path, pictures, syntax))
    order = np.random.default_rng(0).integers(0, 12, 24).tolist()
    with ThreadPoolExecutor(4) as pool:
        decoded = list(pool.map(lambda index: np.asarray(frames[index]), order))
    np.testing.assert_array_equal(decoded, [pictures[index] for index in order])
