"""Seeded truncation and corruption: a clean error or a whole picture, and nothing printed."""

import io
import traceback
from functools import partial

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from radedge.errors import InputError, WrongKindError
from radedge.readers import read
from support.dicom import BIRTH_DATE, PATIENT_NAME, encode, picture, region, write_ultrasound
from support.tiff import tiff_encode

ROUNDS = 60
COLOUR = picture(32, 40, colour=True)
COMPRESSED = [
    uid.JPEGBaseline8Bit,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.RLELossless,
]


def image(kind, path, **options):
    Image.fromarray(COLOUR).save(path, kind, **options)


def deep(encoder, path, **options):
    path.write_bytes(encoder(COLOUR.astype(np.uint16) * 257, **options))


def cine(syntax, path):
    write_ultrasound(path, [COLOUR, ~COLOUR], syntax, regions=[region(2, 2, 30, 30)], FrameTime=40)


WRITERS = {
    **{kind: partial(image, kind) for kind in ("PNG", "JPEG", "BMP", "TIFF")},
    "LZW pages": partial(
        image, "TIFF", compression="tiff_lzw", save_all=True, append_images=[Image.fromarray(~COLOUR)]
    ),
    "deep PNG": partial(deep, imagecodecs.png_encode),
    "deep TIFF": partial(deep, tiff_encode, compression="lzw"),
    **{syntax.keyword: partial(cine, syntax) for syntax in [*uid.UncompressedTransferSyntaxes, *COMPRESSED]},
}


@pytest.fixture(autouse=True)
def _nothing_is_printed(capfd, recwarn):
    yield
    assert capfd.readouterr() == ("", "")
    assert not [str(warning.message) for warning in recwarn]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.dcm"


def outcome(path):
    """The frames, or the error once it has been checked for form and privacy."""
    try:
        return [np.asarray(frame) for frame in read(path)]
    except InputError as caught:
        error = caught
    assert str(error).startswith(f"{path}: ")
    assert str(error).endswith(".")
    text = "".join(traceback.format_exception(error))
    assert not [secret for secret in (*PATIENT_NAME.split("^"), BIRTH_DATE) if secret in text]
    return error


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_truncated_file_fails_or_has_lost_nothing(path, write):
    write(path)
    data, whole = path.read_bytes(), outcome(path)
    random = np.random.default_rng(1)
    for length in [
        *random.integers(0, len(data), ROUNDS // 2),
        *random.integers(0, 900, ROUNDS // 2),
        -1,
        -9,
    ]:
        path.write_bytes(data[:length])
        result = outcome(path)
        assert not isinstance(result, WrongKindError), length
        if not isinstance(result, InputError):
            np.testing.assert_array_equal(result, whole, f"cut at {length}")


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_corrupt_file_fails_or_gives_frames(path, write):
    write(path)
    data = np.frombuffer(path.read_bytes(), np.uint8)
    random = np.random.default_rng(2)
    failures = 0
    for reach in [100, 1200, len(data)] * (ROUNDS // 3):
        changed = data.copy()
        changed[random.integers(0, min(reach, len(data)), 3)] = random.integers(0, 256, 3)
        path.write_bytes(changed)
        result = outcome(path)
        if isinstance(result, InputError):
            failures += 1
        else:
            assert all(pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)) for pixels in result)
    assert failures


@pytest.mark.parametrize("syntax", COMPRESSED, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["open", "closed"])
@pytest.mark.parametrize("pixels", [picture(), picture(colour=True)], ids=["grey", "colour"])
def test_a_truncated_frame_fails_alone(path, syntax, ending, pixels):
    data = encode(pixels, syntax)
    for share in (0.02, 0.3, 0.6, 0.9):
        write_ultrasound(path, [pixels] * 2, syntax, encoded=[data[: int(len(data) * share)] + ending, data])
        cut, whole = read(path)
        assert np.asarray(whole).shape == pixels.shape
        with pytest.raises(InputError, match="truncated"):
            np.asarray(cut)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
def test_a_jpeg_file_closed_early_is_not_padded_with_grey(path, options):
    stream = io.BytesIO()
    Image.fromarray(picture(200, 200, colour=True)).save(stream, "JPEG", **options)
    path.write_bytes(stream.getvalue()[: stream.tell() // 2] + b"\xff\xd9")
    assert "truncated" in str(outcome(path))


@pytest.mark.parametrize("tag", [b"\x08\0\x16\0UI", b"\x08\0\x60\0CS", b"\x28\0\x04\0CS", b"\x28\0\x08\0IS"])
def test_a_name_in_the_wrong_element_is_not_quoted(path, tag):
    data = write_ultrasound(path, [COLOUR] * 2, SOPClassUID=uid.SecondaryCaptureImageStorage).read_bytes()
    start = data.index(tag) + len(tag)
    name = PATIENT_NAME.encode()
    path.write_bytes(data[:start] + bytes([len(name), 0]) + name + data[start + 2 + data[start] :])
    assert isinstance(outcome(path), InputError)
