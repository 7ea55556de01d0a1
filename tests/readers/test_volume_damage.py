"""A damaged volume fails with the frame's number, and prints nothing."""

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from radedge.errors import InputError, WrongKindError
from radedge.readers import read_volume
from support.dicom import BIRTH_DATE, encode
from support.volumes import breast, write_volume

SLICES = breast(3, 128, 128)
STREAMS = [uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.JPEGLSLossless, uid.JPEGLosslessSV1]
ALL = [*STREAMS, uid.RLELossless, uid.ExplicitVRLittleEndian]


def each(syntaxes):
    return pytest.mark.parametrize("syntax", syntaxes, ids=lambda syntax: syntax.keyword)


@pytest.fixture
def path(tmp_path, capfd, recwarn):
    yield tmp_path / "volume.dcm"
    assert capfd.readouterr() == ("", "")
    assert not recwarn


def frames(syntax):
    return [encode(values, syntax, {"BitsStored": 10}) for values in SLICES]


def assert_fails_at_1(path, syntax, encoded):
    volume = read_volume(write_volume(path, SLICES, syntax=syntax, encoded=encoded))
    np.testing.assert_array_equal(volume[2], SLICES[2])
    for step in (volume.decode, *(volume.codestreams or ())[:1]):
        with pytest.raises(InputError, match=r"volume.dcm: frame 1: .*\.$"):
            step(1)


@each(ALL)
def test_a_cut_file_names_its_first_broken_frame(path, syntax):
    data = write_volume(path, SLICES, syntax=syntax).read_bytes()
    for index, frame in enumerate(frames(syntax)):
        start = data.index(frame)
        for length in (start - 3 * syntax.is_compressed, start, start + 1, start + len(frame) - 4):
            path.write_bytes(data[:length])
            with pytest.raises(InputError, match=f"truncated at frame {index} of 3"):
                read_volume(path)


@each(STREAMS)
def test_an_unfinished_copy_names_its_first_broken_frame(path, syntax):
    data = write_volume(path, SLICES, syntax=syntax).read_bytes()
    path.write_bytes(data[: data.index(frames(syntax)[1]) + 500].ljust(len(data), b"\0"))
    with pytest.raises(InputError, match="corrupt at frame 1 of 3"):
        read_volume(path)


@each(ALL)
def test_a_wrong_number_of_frames(path, syntax):
    with pytest.raises(InputError, match=r"frame 3\b"):
        read_volume(write_volume(path, SLICES, syntax=syntax, NumberOfFrames=5))
    with pytest.raises(InputError, match="2 frames"):
        read_volume(write_volume(path, SLICES, syntax=syntax, NumberOfFrames=2))


@each(STREAMS)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["open", "closed"])
def test_a_cut_stream(path, syntax, ending):
    first, data, last = frames(syntax)
    for length in (30, len(data) // 2, len(data) - 20):
        assert_fails_at_1(path, syntax, [first, data[:length] + ending, last])


@each(STREAMS)
@pytest.mark.parametrize("fault", ["zeros", "ones", "noise", "lost"])
def test_a_bad_disk_block(path, syntax, fault):
    first, data, last = frames(syntax)
    random = np.random.default_rng(3)
    for start in random.integers(200, len(data) - 4100, 4):
        block = {"zeros": bytes(4096), "ones": b"\xff" * 4096, "noise": random.bytes(4096), "lost": b""}[
            fault
        ]
        assert_fails_at_1(path, syntax, [first, data[:start] + block + data[start + 4096 :], last])


@each(ALL)
def test_values_beyond_bits_stored(path, syntax):
    slices = SLICES.copy()
    slices[1, 5, 5] = 1024
    encoded = [encode(values, syntax, {"BitsStored": 16}) for values in slices]
    with pytest.raises(InputError, match=r"frame 1: .* 1024, .* 10 bits"):
        np.asarray(read_volume(write_volume(path, SLICES, syntax=syntax, encoded=encoded)))


@each(STREAMS)
def test_a_frame_of_another_size(path, syntax):
    first, _, last = frames(syntax)
    assert_fails_at_1(path, syntax, [first, encode(SLICES[1, :100], syntax, {"BitsStored": 10}), last])


@each(STREAMS)
def test_flat_and_patterned_slices_are_not_taken_for_damage(path, syntax):
    y, x = np.mgrid[:256, :256]
    patterns = [
        0 * x,
        0 * x + 65535,
        0 * x + 32769,
        x,
        x * y,
        x % 2,
        (x + y) % 2 * 65535,
        x & y & 1,
        x**2 // 7,
    ]
    slices = np.array(patterns, np.uint16)
    np.testing.assert_array_equal(read_volume(write_volume(path, slices, syntax=syntax)), slices)


def test_other_layouts_are_not_taken_for_damage(path):
    for syntax, encoder in [
        (uid.JPEG2000Lossless, lambda v: imagecodecs.jpeg2k_encode(v, codecformat="jp2", reversible=True)),
        (
            uid.JPEGLossless,
            lambda v: imagecodecs.jpeg8_encode(v, lossless=True, predictor=6, bitspersample=10),
        ),
    ]:
        volume = read_volume(write_volume(path, SLICES, syntax=syntax, encoded=[encoder(v) for v in SLICES]))
        np.testing.assert_array_equal(volume, SLICES)


@each([uid.JPEG2000Lossless, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_a_damaged_header_fails_cleanly_or_gives_slices(path, syntax):
    slices = breast(2, 8, 8)
    data = write_volume(path, slices, syntax=syntax, WindowCenter=5, WindowWidth=9).read_bytes()
    random = np.random.default_rng(4)
    for turn in range(160):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(132, len(data), 2)] = random.integers(0, 256, 2)
        cut = turn % 2
        path.write_bytes(data[: random.integers(len(data) - 2)] if cut else changed)
        try:
            volume = read_volume(path)
            result = [(volume.decode(index), volume.display(index))[0] for index in range(len(volume))]
        except InputError as error:
            result = error
        if isinstance(result, InputError):
            assert str(result).startswith(f"{path}: ")
            assert "NOTANAME" not in str(result)
            assert BIRTH_DATE not in str(result)
            assert not (cut and isinstance(result, WrongKindError))
        elif cut:
            np.testing.assert_array_equal(result, slices)
