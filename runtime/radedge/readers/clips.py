"""Video through PyAV, and animated GIF, WebP and PNG through Pillow."""

from __future__ import annotations

import io
import struct
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageSequence

from radedge.core.frames import MAX_PIXELS, SourceFile
from radedge.core.geometry import Orientation
from radedge.errors import InputError
from radedge.readers.faults import check_count, check_size, damaged
from radedge.readers.pixels import Layout, Pictures, Samples, full_depth, pixel_aspect

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video.stream import VideoStream

T = TypeVar("T")
Span = tuple[int, int]  # An offset and a length.

# None of these demuxers is a playlist or a list of files, and FFmpeg is allowed no protocol to open one.
_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,avi,matroska,asf,flv,mpeg,mpegts,mpegvideo,h264,hevc",
    "protocol_whitelist": "none",
}
_PROBE_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
# By default, decoders paint over damage with parts of earlier frames.
_DECODER_OPTIONS = {"err_detect": "explode", **_PROBE_OPTIONS}
_BUFFER_BYTES = 256 << 10

# Frames that were decoded on the way to another wait for their threads, within these bounds.
_WAITING_FRAMES, _WAITING_PIXELS = 256, 200_000_000
_NEAR = 16  # To go this many frames on costs less than to open the file again.


def has_video_decoder() -> bool:
    return find_spec("av") is not None


def read_video(file: SourceFile, spans: Sequence[Span] | None = None) -> Pictures:
    """A video file, or the stream that lies in ``spans`` of a DICOM file."""
    if not has_video_decoder():
        raise InputError(
            "this is a video, and reading it needs PyAV, which is optional because it holds GPL code. "
            "Install it with: pip install 'radedge[video]'."
        )
    video = _index(file, spans)
    # Counted in display order, so a frame that refers back across a key frame starts at the one before.
    keys = (index if video.packets[number].key else 0 for number, index in video.frames.items())
    player = _Player(partial(_frames_from, video), list(accumulate(keys, max)), video.layout)
    converters = threading.local()

    def decode(index: int) -> Samples:
        from av.video.reformatter import VideoReformatter

        file.check()
        frame = player.frame(index)
        check_size(frame.width, frame.height)
        if not hasattr(converters, "own"):
            converters.own = VideoReformatter()
        rgb = converters.own.reformat(frame, format="rgb24", threads=1)
        return Samples(np.array(rgb.to_ndarray(), order="C"))

    return Pictures([video.layout] * len(video.frames), decode, video.notes, video.times)


def read_animation(file: SourceFile, kind: str, layout: Layout) -> Pictures:
    """Each frame is painted over the one before, so all are decoded once to find their times."""
    milliseconds = []
    with file.open() as data:
        image: Any = Image.open(data, formats=[kind])
        check_count(count := image.n_frames)
        for frame in ImageSequence.Iterator(image):
            check_size(*frame.size)
            frame.load()
            milliseconds.append(frame.info.get("duration") or 0)
        if len(milliseconds) < count:
            raise damaged("the clip is truncated")

    def frames_from(start: int) -> Iterator[tuple[int, Samples]]:
        view = _FileView(file)
        with view.checked():
            image = Image.open(io.BufferedReader(view, _BUFFER_BYTES), formats=[kind])
            for index, frame in enumerate(ImageSequence.Iterator(image)):
                frame.load()
                view.check()
                yield index, Samples(full_depth(frame))

    player = _Player(frames_from, [0] * count, layout)
    times = [each / 1000 for each in accumulate(milliseconds[:-1], initial=0)]

    def decode(index: int) -> Samples:
        file.check()
        return Samples(player.frame(index).values.copy())

    return Pictures([layout] * count, decode, times=times if times[-1] else ())


class _FileView(io.RawIOBase):
    """Spans of a file, read as one. It holds no file open, so a paused decoder needs no closing.

    A fault of the file or the disk looks like the end of the data, and ``check`` then raises it.
    Otherwise a decoder would take it for damage.
    """

    def __init__(self, file: SourceFile, spans: Sequence[Span] | None = None) -> None:
        self._file, self._spans = file, spans or [(0, file.stamp.size)]
        self._starts = list(accumulate((length for _, length in self._spans), initial=0))
        self._position = 0
        self._error: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(offset + (0, self._position, self._starts[-1])[whence], 0)
        return self._position

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        target, filled = memoryview(buffer), 0
        try:
            with self._file.open() as data:
                while filled < len(target) and self._position < self._starts[-1]:
                    span = bisect_right(self._starts, self._position) - 1
                    data.seek(self._spans[span][0] + self._position - self._starts[span])
                    part = data.read(min(len(target) - filled, self._starts[span + 1] - self._position))
                    if not part:
                        break
                    target[filled : filled + len(part)] = part
                    filled, self._position = filled + len(part), self._position + len(part)
        except (OSError, MemoryError, InputError) as error:
            self._error = error
            return 0
        return filled

    def check(self) -> None:
        if self._error:
            raise self._error

    @contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.check()


class _Player(Generic[T]):
    """Frames by index, for any thread, from a decoder that only runs forwards.

    ``starts`` has, for each frame, the first frame that must be decoded to reach it.
    """

    def __init__(
        self,
        frames_from: Callable[[int], Iterator[tuple[int, T]]],
        starts: Sequence[int],
        layout: Layout,
    ) -> None:
        self._frames_from, self._starts = frames_from, starts
        self._most = max(min(_WAITING_FRAMES, _WAITING_PIXELS // (layout.width * layout.height)), 1)
        self._room = min(_NEAR, self._most)
        self._lock = threading.Lock()
        self._running: Iterator[tuple[int, T]] | None = None
        self._next = 0
        self._waiting: dict[int, T] = {}
        self._last: tuple[int, T] | None = None
        self._failed: dict[int, int] = {}
        """By start, a frame that could not be reached from it."""

    def frame(self, index: int) -> T:
        with self._lock:
            if self._last is None or self._last[0] != index:
                self._last = index, self._waiting.pop(index) if index in self._waiting else self._reach(index)
            return self._last[1]

    def _reach(self, index: int) -> T:
        start = self._starts[index]
        if index < self._failed.get(start, index + 1):
            if self._next > index >= self._next - self._most:  # Threads are further apart than was thought.
                self._room = min(4 * self._room, self._most)
            on_the_way = min(start, index - _NEAR) <= self._next <= index
            if on_the_way and (frame := self._advance(index)) is not None:
                return frame
            # Some key frames cannot start a decoder, which only the clip's own start can tell from damage.
            for origin in [start] if self._failed or not start else [start, 0]:
                self._running, self._next = self._frames_from(origin), origin
                if (frame := self._advance(index)) is not None:
                    return frame
            self._failed[start] = index
        raise damaged(f"frame {index} is corrupt, or depends on one that is")

    def _advance(self, index: int) -> T | None:
        running, self._running = self._running, None  # It is let go after an error, or the last frame.
        for number, frame in running or ():
            self._next = number + 1
            if number > index:
                break
            if number == index:
                self._running = running if self._next < len(self._starts) else None
                return frame
            self._waiting[number] = frame
            if len(self._waiting) > self._room:
                del self._waiting[next(iter(self._waiting))]
        return None


class _PacketInfo(NamedTuple):
    place: tuple[int | None, int]
    """Its offset and size, by which it is known after a seek."""
    pts: int | None
    dts: int | None
    key: bool
    hidden: bool
    """An edit list has trimmed it away, but other frames may depend on it."""


@dataclass(frozen=True)
class _Video:
    """Packets are known by their number in the file, since timestamps may be absent or repeat."""

    file: SourceFile
    spans: Sequence[Span] | None
    packets: Sequence[_PacketInfo]
    frames: dict[int, int]
    """From a packet's number to its frame's index, in display order."""
    layout: Layout
    times: Sequence[float]
    notes: tuple[str, ...]

    @cached_property
    def numbers(self) -> list[int]:
        return list(self.frames)

    @cached_property
    def by_place(self) -> dict[tuple[int | None, int], int]:
        counts = Counter(each.place for each in self.packets)
        return {each.place: number for number, each in enumerate(self.packets) if counts[each.place] == 1}


class _CorruptError(Exception):
    """FFmpeg has refused its data. ``reading`` turns this into an ``InputError``."""


@contextmanager
def _opened(view: _FileView) -> Iterator[tuple[InputContainer, VideoStream]]:
    import av

    try:
        options: dict[str, Any] = {"container_options": _CONTAINER_OPTIONS, "options": _PROBE_OPTIONS}
        if int(av.__version__.split(".")[0]) < 19:  # These fail on a title that is not UTF-8.
            options["metadata_errors"] = "ignore"
        with view.checked(), av.open(view, "r", buffer_size=_BUFFER_BYTES, **options) as container:
            if not (videos := _videos(container)):
                raise damaged("the file holds no video, or is truncated")
            if videos[0].codec_context is None:
                raise InputError("the video's codec is not supported. Export the clip as H.264.")
            videos[0].codec_context.options = dict(_DECODER_OPTIONS)
            videos[0].codec_context.thread_count = 1  # Threads report damage late, and outlive no fork.
            yield container, videos[0]
    except av.error.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        # Its error numbers, such as EIO, are about the data. The view has raised any fault of the disk.
        raise _CorruptError from None


def _videos(container: InputContainer) -> list[VideoStream]:
    """Without cover art."""
    return [each for each in container.streams.video if not each.disposition & each.disposition.attached_pic]


def _index(file: SourceFile, spans: Sequence[Span] | None) -> _Video:
    view = _FileView(file, spans)
    with _opened(view) as (container, stream):
        packets: list[_PacketInfo] = []
        for packet in _packets(container, stream):
            check_count(len(packets) + 1)
            # A transport stream flags each joint between recordings, so there the decoder must judge.
            if packet.is_corrupt and container.format.name != "mpegts":
                raise damaged(f"the video is truncated or corrupt after {len(packets)} frames")
            place = packet.pos, packet.size
            packets.append(_PacketInfo(place, packet.pts, packet.dts, packet.is_keyframe, packet.is_discard))
        if not packets or len(packets) < len(stream.index_entries):
            raise damaged(f"the video is truncated or corrupt after {len(packets)} frames")
        notes = ["The file holds several videos; only the first is read."] * (len(_videos(container)) > 1)
        # DICOM gives its own count of frames.
        if not spans and not _check_length(view, container, stream, packets):
            notes.append("This format does not record a clip's length, so a missing end may go unnoticed.")
        order = _listed_order(container, stream, packets)
    with _opened(_FileView(file, spans)) as (container, stream):
        frames = _decoded(stream, enumerate(_packets(container, stream)))
        number, first = next(frames, (0, None))
        if first is None:
            raise damaged("the video has no frames")
        layout = _layout(first, stream)
        if not order or order[0] != number:
            order = list(dict.fromkeys([number, *(later for later, _ in frames)]))
        times = _times([packets[number] for number in order], stream)
    indices = {number: index for index, number in enumerate(order)}
    return _Video(file, spans, packets, indices, layout, times, tuple(notes))


def _packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet[Any]]:
    return (packet for packet in container.demux(stream) if packet.size)


def _listed_order(container: InputContainer, stream: VideoStream, packets: list[_PacketInfo]) -> list[int]:
    """The packets in display order, if each is sure to give one frame. Else only decoding can tell."""
    shown = [number for number, packet in enumerate(packets) if not packet.hidden]
    codec = stream.codec_context.codec
    if codec.intra_only:
        return shown
    stamps = {packets[number].pts: number for number in shown}
    trusted = codec.name in ("h264", "hevc") and container.format.name.startswith(("mov", "matroska"))
    if trusted and None not in stamps and len(stamps) == len(shown):
        return sorted(shown, key=lambda number: packets[number].pts or 0)
    return []


def _check_length(
    view: _FileView, container: InputContainer, stream: VideoStream, packets: list[_PacketInfo]
) -> bool:
    """Refuses a file that is shorter than it says, and gives False if it does not say."""
    name, size = container.format.name, view.seek(0, io.SEEK_END)

    def at(offset: int, length: int) -> bytes:
        view.seek(offset)
        return view.read(length) or b""

    stated: int | None = None
    if name.startswith("mov") and stream.frames:  # Its index of frames has been checked.
        return True
    if name == "avi":  # One RIFF chunk for each gigabyte.
        stated = 0
        while (head := at(stated, 8)).startswith(b"RIFF"):
            stated += 8 + int.from_bytes(head[4:], "little")
    elif name.startswith("matroska"):  # The segment's length, whose leading zeros give its own width.
        start = (head := at(0, 256)).index(b"\x18\x53\x80\x67") + 4
        width = 9 - head[start].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[start : start + width], "big") & unknown
        stated = None if length == unknown else start + width + length
    elif name == "asf":  # The File Properties object.
        start = (head := at(0, 1 << 16)).find(b"\xa1\xdc\xab\x8c\x47\xa9")
        stated = int.from_bytes(head[start + 40 : start + 48], "little") if start >= 0 else None
    cut = size < (stated or 0) or (name == "mpegts" and size % 188 and size % 192)
    # An unfinished copy can have its full size, and zeros where its last frames should be.
    end = max(packet.pts or packet.dts or 0 for packet in packets) * (stream.time_base or 0)
    lacking = ((container.duration or 0) / 1e6 - end) * (stream.average_rate or 0)
    padded = name == "asf" and container.streams.audio  # Its sound may run on, and end in padding.
    if cut or (lacking > 1.5 and not any(at(max(size - 256, 0), 256)) and not padded):
        raise damaged(f"the video is truncated after {len(packets)} frames")
    return bool(stated)


def _layout(frame: VideoFrame, stream: VideoStream) -> Layout:
    check_size(frame.width, frame.height)
    orientation = Orientation()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # It shows the stored point (x, y) at (a·x + c·y, b·x + d·y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        orientation = Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
    aspect = pixel_aspect(1, float(stream.sample_aspect_ratio or 1))
    return Layout(frame.width, frame.height, orientation, aspect)


def _times(shown: list[_PacketInfo], stream: VideoStream) -> list[float]:
    for stamps in ([packet.pts for packet in shown], [packet.dts for packet in shown]):
        known = sorted({stamp for stamp in stamps if stamp is not None})
        if len(known) == len(shown) and stream.time_base:
            return [float((stamp - known[0]) * stream.time_base) for stamp in known]
    rate = stream.guessed_rate or stream.average_rate
    return [float(index / rate) for index in range(len(shown))] if rate else []


def _decoded(
    stream: VideoStream, packets: Iterable[tuple[int, Packet[Any]]]
) -> Iterator[tuple[int, VideoFrame]]:
    """Frames in display order, each with the number of its packet."""
    decoder = stream.codec_context
    shape = decoder.sample_aspect_ratio or 1  # As at the start of the file.
    for number, packet in chain(packets, [(0, None)]):
        if packet is not None:
            packet.pts, packet.dts, packet.is_corrupt = number, None, False
        frames = decoder.decode(packet)
        if pixel_aspect(float(shape), float(decoder.sample_aspect_ratio or 1)) != 1:
            raise InputError("the shape of the pixels changes during the clip. Split it there.")
        for frame in frames:
            if frame.is_corrupt or frame.pts is None:
                raise _CorruptError
            yield frame.pts, frame


def _frames_from(video: _Video, start: int) -> Iterator[tuple[int, VideoFrame]]:
    """Frames with their indices, as far as the first that is damaged."""
    first = video.numbers[start] if start else 0
    view = _FileView(video.file, video.spans)
    with suppress(_CorruptError), _opened(view) as (container, stream):
        packets = (
            _sought(video, container, stream, first) if start else enumerate(_packets(container, stream))
        )
        # Frames that are shown before the key frame need what came before it.
        wanted = (each for each in packets if each[0] >= first and video.frames.get(each[0], start) >= start)
        for number, frame in _decoded(stream, wanted):
            view.check()
            if number in video.frames:
                yield video.frames[number], frame


def _sought(
    video: _Video, container: InputContainer, stream: VideoStream, number: int
) -> Iterator[tuple[int, Packet[Any]]]:
    """Numbered packets, from that one or an earlier one."""
    import av

    key = video.packets[number]
    if stamps := [stamp for stamp in (key.pts, key.dts) if stamp is not None]:
        with suppress(av.error.FFmpegError):
            container.seek(min(stamps), stream=stream)
            for packet in _packets(container, stream):  # The first may be a part of one.
                if (found := video.by_place.get((packet.pos, packet.size))) is None:
                    continue
                if found <= number:
                    yield from enumerate(chain([packet], _packets(container, stream)), found)
                    return
                break
    # Not every format can seek. To pass over packets is still far quicker than to decode them.
    with _opened(_FileView(video.file, video.spans)) as (again, same):
        yield from enumerate(_packets(again, same))
