"""Synthetic ultrasound in each transfer syntax and colour space."""

import io
import re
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
from support.volumes import item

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


def unmarked(pixels, syntax):
    """JPEG of just these three components, with nothing in it to say what they are."""
    options = {"lossless": True} if syntax == uid.JPEGLosslessSV1 else {"level": 100, "subsampling": "444"}
    data = bytes(imagecodecs.jpeg8_encode(pixels, colorspace="RGB", outcolorspace="RGB", **options))
    data = re.sub(rb"(?s)R(\x11.)G(\x11.)B", b"\x01\\1\x02\\2\x03", data.replace(b"Adobe", b"other"), count=1)
    return re.sub(rb"(?s)(\xff\xda\0\x0c\x03)R(.)G(.)B", b"\\1\x01\\2\x02\\3\x03", data, count=1)


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGLosslessSV1], ids=keyword)
@pytest.mark.parametrize("stored", [COLOUR, YBR], ids=["RGB", "YBR"])
@pytest.mark.parametrize("marker", [b"", b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"], ids=["bare", "JFIF"])
def test_the_pixels_settle_what_a_jpeg_under_an_rgb_header_holds(shown, syntax, stored, marker):
    data = unmarked(stored, syntax)
    assert difference(shown(COLOUR, syntax, encoded=[data[:2] + marker + data[2:]]), COLOUR) <= 4


def test_colours_that_nothing_settles_are_refused(shown):
    noise = np.random.default_rng(0).integers(0, 256, COLOUR.shape, np.uint8)
    with pytest.raises(InputError, match="colours are ambiguous"):
        shown(noise, uid.JPEGBaseline8Bit, encoded=[unmarked(noise, uid.JPEGBaseline8Bit)])


def test_jpeg_2000_is_not_converted_from_ybr_twice(shown):
    data = imagecodecs.jpeg2k_encode(COLOUR, codecformat="j2k", reversible=True, mct=True)
    pixels = shown(COLOUR, uid.JPEG2000Lossless, encoded=[data], PhotometricInterpretation="YBR_FULL")
    assert difference(pixels, COLOUR) == 0


@pytest.mark.parametrize("stored", [COLOUR, YBR], ids=["RGB", "YBR"])
def test_decompressed_data_that_still_claims_422(path, stored):
    frames = read(write_ultrasound(path, [stored] * 2, PhotometricInterpretation="YBR_FULL_422"))
    assert difference(frames[1], COLOUR) <= 1


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless], ids=keyword)
@pytest.mark.parametrize(
    "claim",
    [
        {"Columns": 63},
        {"Rows": 47},
        {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"},
    ],
    ids=str,
)
def test_a_surplus_that_changes_the_layout_is_refused(shown, syntax, claim):
    with pytest.raises(InputError, match=r"layout is unknown|another size|segments|truncated or corrupt"):
        shown([COLOUR] * 2, syntax, **claim)


@pytest.mark.parametrize("padding", [b"..", bytes(500)])
def test_padding_after_the_pixels_is_harmless(shown, padding):
    assert difference(shown(GREY, encoded=[GREY.tobytes() + padding]), GREY) == 0


@pytest.mark.parametrize(
    "syntax", [uid.JPEGBaseline8Bit, uid.JPEGLosslessSV1, uid.JPEGLSLossless], ids=keyword
)
def test_a_whole_scan_needs_no_end_marker(shown, syntax):
    assert difference(shown(GREY, syntax, encoded=[encode(GREY, syntax)[:-2]]), shown(GREY, syntax)) == 0


@pytest.mark.parametrize(
    ("stored", "bits", "expected"),
    [(GREY, 8, GREY), (COLOUR, 8, COLOUR), (GREY.astype(np.uint16) << 4, 12, GREY)],
)
def test_jpeg_xl(path, stored, bits, expected):
    data = imagecodecs.jpegxl_encode(stored, lossless=True, bitspersample=bits)

    def write(encoded, **claims):  # pydicom cannot write this syntax, so one of the same length stands in.
        write_ultrasound(path, stored, uid.HTJ2KLossless, encoded=[encoded], BitsStored=bits, **claims)
        path.write_bytes(path.read_bytes().replace(b"1.2.4.201", b"1.2.4.110"))
        return np.asarray(read(path)[0])

    assert difference(write(data), expected) == 0
    with pytest.raises(InputError, match="truncated"):
        write(data[: len(data) // 2])
    with pytest.raises(InputError, match="corrupt"):
        write(data, Rows=64, Columns=48)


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


@pytest.mark.parametrize("bits", [8, 12])
def test_tables_and_the_windows_of_functional_groups(path, shown, bits):
    stored = GREY if bits == 8 else GREY.astype(np.uint16)
    table = item(LUTDescriptor=[256, 0, 8])
    table.add_new("LUTData", "OW", np.arange(256, dtype="<u2")[::-1].tobytes())
    assert difference(shown(stored, BitsStored=bits, VOILUTSequence=[table]), 255 - GREY) == 0

    def edge(centre):
        return item(FrameVOILUTSequence=[item(WindowCenter=centre, WindowWidth=2)])

    groups = {
        "SharedFunctionalGroupsSequence": [edge(50)],
        "PerFrameFunctionalGroupsSequence": [edge(99), item()],
    }
    frames = read(write_ultrasound(path, [stored] * 2, BitsStored=bits, **groups))
    assert difference(list(frames), [255 * (GREY >= 99), 255 * (GREY >= 50)]) == 0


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
    assert len(frame.notes) == bool(note)
    assert note in "".join(frame.notes)
    assert difference(frame, GREY) == 0


def test_panes_leave_out_regions_that_add_nothing(path):
    regions = [region(30, 0, 63, 47), region(0, 0, 29, 47), region(31, 1, 63, 47), region(5, 5, 20, 20)]
    frame = read(write_ultrasound(path, GREY, regions=regions))[0]
    assert frame.panes == ((0, 0, 30, 48), (30, 0, 64, 48))
    assert frame.region == (30, 0, 64, 48)


def test_a_pane_that_is_listed_only_as_colour_flow_is_a_pane(path):
    regions = [region(0, 0, 29, 47), region(30, 0, 63, 47, 1, 2), region(5, 5, 20, 20, 1, 2)]
    frame = read(write_ultrasound(path, GREY, regions=regions))[0]
    assert frame.panes == ((0, 0, 30, 48), (30, 0, 64, 48))
    assert frame.region == (0, 0, 30, 48)


def test_one_region_of_another_size_discredits_all(path):
    frame = read(write_ultrasound(path, GREY, regions=[region(0, 0, 49, 47), region(50, 0, 99, 40)]))[0]
    assert (frame.region, frame.panes) == (None, ())
    assert "overruns" in frame.notes[0]


def calibrated(across, down):
    tissue = region(0, 0, 63, 47)
    tissue.PhysicalUnitsXDirection = tissue.PhysicalUnitsYDirection = 3
    tissue.PhysicalDeltaX, tissue.PhysicalDeltaY = across, down
    return [tissue]


@pytest.mark.parametrize(
    ("attributes", "aspect"),
    [
        ({"PixelAspectRatio": [4, 3]}, 4 / 3),
        ({"PixelSpacing": [0.1, 0.2], "PixelAspectRatio": [1, 1]}, 0.5),
        ({"SharedFunctionalGroupsSequence": [item(PixelMeasuresSequence=[item(PixelSpacing=[3, 2])])]}, 1.5),
        ({"regions": calibrated(-0.02, 0.03)}, 1.5),
        ({"regions": calibrated(0.02, 0.02001)}, 1),
        ({"PixelAspectRatio": [0, 0]}, 1),
    ],
)
def test_the_shape_of_a_pixel(path, attributes, aspect):
    assert read(write_ultrasound(path, GREY, **attributes))[0].aspect == pytest.approx(aspect)


@pytest.mark.parametrize(
    ("attributes", "anatomy"),
    [
        ({"BodyPartExamined": "BREAST", "ImageType": ["ORIGINAL", "PRIMARY", "SMALL PARTS"]}, "breast"),
        ({"BodyPartExamined": "GALL BLADDER"}, "abdomen"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "FETAL HEART"]}, "fetus"),
        ({"AnatomicRegionSequence": [item(CodeValue="69748006", CodeMeaning="Glandula")]}, "neck"),
        ({"AnatomicRegionSequence": [item(CodeValue="x", CodeMeaning="Left breast structure")]}, "breast"),
        ({"BodyPartExamined": "BREAST", "ImageType": ["ORIGINAL", "PRIMARY", "ABDOMINAL"]}, None),
        ({"BodyPartExamined": "CHEST"}, None),
        ({}, None),
    ],
)
def test_anatomy(path, attributes, anatomy):
    assert read(write_ultrasound(path, GREY, **attributes))[0].anatomy == anatomy


def test_a_frame_knows_its_time_and_its_files_length(path):
    frames = read(write_ultrasound(path, [GREY] * 3, FrameTimeVector=[0, 10, 30]))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.01, 0.04])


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
        (uid.MPEG2MPML, {}, "corrupt|PyAV"),
        (uid.ExplicitVRLittleEndian, {"Rows": 24}, "layout is unknown"),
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
