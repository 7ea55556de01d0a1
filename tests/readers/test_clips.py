"""Video files, animations, and video inside DICOM."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from radedge.errors import InputError, WrongKindError
from radedge.readers import clips, read, read_volume
from support.dicom import region, write_ultrasound
from support.video import write_clip

COUNT = 40
FORMATS = {
    "MP4": ("mp4", "libx264", {"g": "12", "muxing": {"movflags": "faststart"}}),
    "open GOP": ("mp4", "libx264", {"g": "12", "x264-params": "open-gop=1:bframes=3:b-adapt=0"}),
    "HEVC": ("mov", "libx265", {}),
    "AVI": ("avi", "mpeg4", {"bf": "2"}),
    "H.264 in AVI": ("avi", "libx264", {"g": "12"}),
    "MJPEG": ("avi", "mjpeg", {}),
    "Matroska": ("matroska", "libx264", {"g": "12"}),
    "WMV": ("asf", "wmv2", {}),
    "transport stream": ("mpegts", "mpeg2video", {"bf": "2"}),
    "program stream": ("vob", "mpeg2video", {"bf": "2"}),
    "bare H.264": ("h264", "libx264", {"g": "12"}),
}
ANIMATIONS = {"GIF": {}, "WEBP": {"lossless": True, "method": 0}, "PNG": {}}
WITHOUT_LENGTH = ("transport stream", "program stream", "bare H.264")


def numbered(count=COUNT, height=48, width=96):
    """A bar moves right by two pixels a frame."""
    frames = np.full((count, height, width), 40, np.uint8)
    for index, frame in enumerate(frames):
        frame[:, 2 * (index % COUNT) :][:, :4] = 220
    return list(frames)


def number_of(frame):
    return int(np.argmax(np.atleast_3d(np.asarray(frame))[..., 0].mean(0) > 130)) // 2


@pytest.fixture
def path(tmp_path, capfd):
    yield tmp_path / "clip"
    assert capfd.readouterr() == ("", "")


def write(path, name):
    if name in ANIMATIONS:
        first, *rest = map(Image.fromarray, numbered())
        first.save(path, name, save_all=True, append_images=rest, duration=40, **ANIMATIONS[name])
        return path
    container, codec, options = FORMATS[name]
    return write_clip(path, numbered(), container, codec, **options)


@pytest.mark.parametrize("name", [*FORMATS, *ANIMATIONS])
def test_frames_come_in_any_order(path, name):
    frames = read(write(path, name))
    assert [number_of(frame) for frame in frames] == list(range(COUNT))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 25)
    assert bool(frames.notes) == (name in WITHOUT_LENGTH)
    in_order = [np.asarray(frame) for frame in frames]
    for index in (39, 25, 24, 23, 11, 12, 0, 36, 13):
        np.testing.assert_array_equal(read(path)[index] if index == 24 else frames[index], in_order[index])


@pytest.mark.parametrize("name", [*FORMATS, *ANIMATIONS])
def test_a_truncated_clip_never_passes_for_whole(path, name):
    data = write(path, name).read_bytes()
    for length in [*np.random.default_rng(0).integers(0, len(data), 8), len(data) - 3]:
        for ending in (b"", bytes(len(data) - length)):
            path.write_bytes(data[:length] + ending)
            try:
                frames = read(path)
                numbers = [number_of(frame) for frame in frames]
            except InputError:
                continue
            assert numbers == list(range(COUNT)) or (name in WITHOUT_LENGTH and frames.notes), (
                length,
                ending[:1],
            )


def test_damage_costs_only_the_frames_that_depend_on_it(path):
    av = pytest.importorskip("av")
    with av.open(str(write_clip(path, numbered(), g="10", bf="0", sc_threshold="0"))) as file:
        place, size = [(packet.pos, packet.size) for packet in file.demux()][15]
    data = path.read_bytes()
    path.write_bytes(data[:place] + b"\xff" * size + data[place + size :])
    failed = []
    for frame in read(path):
        try:
            assert number_of(frame) == frame.index
        except InputError:
            failed.append(frame.index)
    assert failed == [15, 16, 17, 18, 19]


@pytest.mark.parametrize("spread", [8, 64])
def test_threads_a_little_out_of_order_do_not_decode_frames_over_and_over(path, monkeypatch, spread):
    frames = read(write_clip(path, numbered(600), g="1000", sc_threshold="0", preset="ultrafast"))
    decoded, decode = [], clips._decoded

    def counted(*arguments):
        for each in decode(*arguments):
            decoded.append(each[0])
            yield each

    monkeypatch.setattr(clips, "_decoded", counted)
    order = np.argsort(np.arange(600) + np.random.default_rng(0).uniform(0, spread, 600)).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda index: number_of(frames[index]), order)) == [
            each % COUNT for each in order
        ]
    assert len(decoded) < 2 * 600


def test_frames_that_were_passed_over_are_not_all_kept():
    class Picture:
        pass

    alive = weakref.WeakSet()

    def frames_from(start):
        for index in range(start, 1000):
            alive.add(picture := Picture())
            yield index, picture

    player = clips._Player(frames_from, [0] * 1000, clips.Layout(640, 480))
    for index in range(0, 1000, 3):
        player.frame(index)
    gc.collect()
    assert len(alive) < 20


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True)])
def test_a_clip_is_turned_as_a_player_shows_it(path, degrees, mirrored):
    pixels = np.zeros((48, 96), np.uint8)
    pixels[:16, :32] = 255

    def prepare(stream):
        if not hasattr(stream, "set_display_rotation"):
            pytest.skip("this PyAV cannot write a rotation")
        stream.set_display_rotation(degrees, hflip=mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(3, 4)

    frame = read(write_clip(path, [pixels] * 2, prepare=prepare))[1]
    expected = np.rot90(pixels, degrees // 90)[:, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(np.asarray(frame)[..., 0] > 128, expected > 128)
    assert frame.aspect == pytest.approx(3 / 4 if degrees % 180 else 4 / 3)


@pytest.mark.parametrize("container", ["mpegts", "h264"])
def test_a_change_of_resolution_is_seen(path, container):
    parts = [write_clip(path, numbered(5, height), container).read_bytes() for height in (48, 64)]
    path.write_bytes(b"".join(parts))
    frames = read(path)
    assert [np.asarray(frame).shape[0] for frame in frames] == [48] * 5 + [64] * 5
    assert np.asarray(read(path)[7]).shape[0] == 64
    assert np.all(np.diff([frame.time for frame in frames]) > 0)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_never_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "other.mp4", numbered(3))
    (tmp_path / "list.mp4").write_text(text)
    write_ultrasound(tmp_path / "list.dcm", numbered(3), uid.MPEG4HP41, encoded=[text.encode()])
    for name in ("list.mp4", "list.dcm"):
        with pytest.raises(InputError):
            read(name)


@pytest.mark.parametrize(
    ("syntax", "name"),
    [
        (uid.MPEG4HP41F, "MP4"),
        (uid.HEVCMP51, "HEVC"),
        (uid.MPEG2MPML, "program stream"),
        (uid.MPEG4HP41, "bare H.264"),
    ],
)
def test_video_inside_dicom(path, syntax, name):
    data = encapsulate([write(path, name).read_bytes()], fragments_per_frame=3, has_bot=False)
    colour = [np.zeros((48, 96, 3), np.uint8)] * COUNT
    options = {"PixelData": data, "PhotometricInterpretation": "YBR_PARTIAL_420", "FrameTime": 20}
    frames = read(write_ultrasound(path, colour, syntax, [region(0, 8, 95, 47)], **options))
    assert [number_of(frame) for frame in frames] == list(range(COUNT))
    assert frames[3].time == pytest.approx(0.06)
    assert (frames.region, frames.notes) == ((0, 8, 96, 48), ())
    with pytest.raises(InputError, match="41 frames, but the video holds 40"):
        read(write_ultrasound(path, colour, syntax, NumberOfFrames=41, **options))


def test_without_pyav_a_clip_fails_and_says_what_to_install(path, monkeypatch):
    write(path, "MP4")
    monkeypatch.setattr(clips, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"radedge\[video\]") as caught:
        read(path)
    assert not isinstance(caught.value, WrongKindError)


@pytest.mark.parametrize("name", ["MP4", "GIF"])
def test_a_clip_is_no_volume(path, name):
    with pytest.raises(WrongKindError, match="Give a Breast Tomosynthesis"):
        read_volume(write(path, name))
