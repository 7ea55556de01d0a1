"""Find the bytes of each frame in a file's Pixel Data."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from radedge.core.frames import MAX_FRAMES
from radedge.errors import InputError
from radedge.readers.dicom.header import UNDEFINED_LENGTH, Header, PixelData
from radedge.readers.dicom.stored import Encoding
from radedge.readers.faults import check_bytes, check_count, damaged

_ITEM = b"\xfe\xff\x00\xe0"
_DELIMITER = b"\xfe\xff\xdd\xe0"
_STREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP", b"\0\0\0\x0cJX", b"\xff\x0a")
_MAX_FRAGMENTS = 10 * MAX_FRAMES


class _Fragment(NamedTuple):
    offset: int
    length: int
    starts_stream: bool


class FrameIndex:
    """How a file's frames are stored, and how many there are. They are looked for when first needed."""

    def __init__(self, header: Header) -> None:
        if header.pixel_data is None:
            raise damaged("the DICOM file has no pixel data from frame 0 on, so it may be truncated")
        self.encoding = Encoding.from_header(header)
        self.count = int(header.dataset.get("NumberOfFrames") or 1)
        check_count(self.count)
        if self.encoding.compressed != (header.pixel_data.length == UNDEFINED_LENGTH):
            raise damaged("the pixel data does not match the transfer syntax")
        self._pixel_data = header.pixel_data
        self._fetch: Callable[[int], bytes] | None = None

    def build(self) -> Callable[[int], bytes]:
        """Refuses a file that lacks any of its frames."""
        self._fetch = self._fetch or _locate(self._pixel_data, self.encoding, self.count)
        return self._fetch

    def fetch(self, index: int) -> bytes:
        return self.build()(index)

    def video_spans(self) -> list[tuple[int, int]]:
        """The offset and length of each fragment. In video they are one stream, cut at any place."""
        with self._pixel_data.open() as file:
            items = _fragments(file, self._pixel_data.offset, self.count)
        if len(items) < 2:
            raise damaged("the pixel data is empty")
        return [(fragment.offset, fragment.length) for fragment in items[1:]]


def _locate(pixel_data: PixelData, encoding: Encoding, count: int) -> Callable[[int], bytes]:
    with pixel_data.open() as file:
        if encoding.compressed:
            return partial(
                _joined, pixel_data, _group(file, _fragments(file, pixel_data.offset, count), count)
            )
        _check_native(file, pixel_data, encoding, count)
    # Big-endian OW stores each pair of 8-bit samples as one word (PS3.5, annex D).
    swapped = encoding.big_endian and encoding.bits_allocated == 8 and pixel_data.vr == "OW"
    return partial(_native_frames, pixel_data, encoding.native_size, swapped)


def _read(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    data = file.read(length)
    if len(data) < length:
        raise damaged("the pixel data is truncated")
    return data


def _check_native(file: BinaryIO, pixel_data: PixelData, encoding: Encoding, count: int) -> None:
    size = encoding.native_size

    def lacks(index: int) -> bool:
        end = (index + 1) * size
        file.seek(pixel_data.offset + end - 1)
        return end > pixel_data.length or not file.read(1)

    if lacks(count - 1):
        first = bisect_left(range(count), True, key=lacks)
        raise damaged(f"the pixel data is truncated at frame {first} of {count}")
    surplus = pixel_data.length - count * size
    # Each column or row that the header leaves out would add so many bytes. One makes the length even.
    steps = (count * size // encoding.columns, count * size // encoding.rows)
    if surplus < max(min(steps), 2):
        return
    resized = any(surplus % step <= step % 2 for step in steps)
    if surplus >= size or resized or any(_read(file, pixel_data.offset + count * size, surplus)):
        raise damaged(
            f"the header's {count} frames take {count * size:,} bytes, but there are {pixel_data.length:,}, "
            "so their layout is unknown"
        )


def _native_frames(pixel_data: PixelData, size: int, swapped: bool, index: int) -> bytes:
    start = index * size
    with pixel_data.open() as file:
        if not swapped:
            return _read(file, pixel_data.offset + start, size)
        lead = start % 2
        words = bytearray(_read(file, pixel_data.offset + start - lead, (lead + size + 1) // 2 * 2))
    words[::2], words[1::2] = words[1::2], words[::2]
    return bytes(words[lead : lead + size])


def _joined(pixel_data: PixelData, frames: list[list[_Fragment]], index: int) -> bytes:
    check_bytes(sum(fragment.length for fragment in frames[index]))
    with pixel_data.open() as file:
        return b"".join(_read(file, fragment.offset, fragment.length) for fragment in frames[index])


def _fragments(file: BinaryIO, offset: int, count: int) -> list[_Fragment]:
    """Every item, the offset table first. Reaching the delimiter proves that none is cut short."""
    fragments: list[_Fragment] = []
    while len(fragments) <= _MAX_FRAGMENTS:
        file.seek(offset)
        head = file.read(14)
        if len(head) < 8:
            raise _broken(file, fragments[1:], count, "truncated")
        tag, length = struct.unpack_from("<4sI", head)
        if tag == _DELIMITER:
            return fragments
        if tag != _ITEM:
            break
        fragments.append(_Fragment(offset + 8, length, head[8:].startswith(_STREAM_STARTS)))
        offset += 8 + length
    raise _broken(file, fragments[1:], count, "corrupt")


def _broken(file: BinaryIO, fragments: list[_Fragment], count: int, state: str) -> InputError:
    """Names the first frame that is not whole, given the fragments before the break."""
    streams = any(fragment.starts_stream for fragment in fragments)  # RLE has no markers
    whole = 0
    for fragment in fragments:
        file.seek(fragment.offset + fragment.length - 3)
        end = file.read(3)
        whole += len(end) == 3 and (not streams or b"\xff\xd9" in end)
    return damaged(f"the pixel data is {state} at frame {min(whole, count - 1)} of {count}")


def _group(file: BinaryIO, items: list[_Fragment], count: int) -> list[list[_Fragment]]:
    """Split fragments into frames. Offset tables are optional and often wrong, so they come last."""
    if len(items) < 2:
        raise _broken(file, [], count, "truncated")
    table, first, *rest = items
    fragments = [first, *rest]
    starts = [0] + [index for index, fragment in enumerate(rest, 1) if fragment.starts_stream]
    if len(fragments) == count or (len(fragments) < count and not first.starts_stream):  # RLE has no markers
        starts = list(range(len(fragments)))
    elif len(starts) != count and table.length == 4 * count:
        offsets = set(struct.unpack(f"<{count}I", _read(file, table.offset, table.length)))
        starts = [index for index, each in enumerate(fragments) if each.offset - first.offset in offsets]
    if len(starts) != count:
        lack = f", so frame {len(starts)} is missing" if len(starts) < count else ""
        raise damaged(f"the header gives {count} frames, but the pixel data holds {len(starts)}{lack}")
    return [fragments[start:end] for start, end in pairwise([*starts, len(fragments)])]
