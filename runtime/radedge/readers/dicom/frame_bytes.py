"""Find the bytes of each frame once, so that any frame is then one seek away."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from radedge.frames import MAX_FRAMES
from radedge.readers.dicom.header import UNDEFINED_LENGTH, PixelData
from radedge.readers.dicom.stored import Encoding
from radedge.readers.faults import damaged

_ITEM = b"\xfe\xff\x00\xe0"
_DELIMITER = b"\xfe\xff\xdd\xe0"
_STREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP")
_MAX_FRAGMENTS = 10 * MAX_FRAMES


class _Fragment(NamedTuple):
    offset: int
    length: int
    starts_stream: bool


def locate_frames(pixel_data: PixelData, encoding: Encoding, count: int) -> Callable[[int], bytes]:
    """A function from a frame's index to its bytes. Refuses a file that lacks any of its frames."""
    if encoding.compressed != (pixel_data.length == UNDEFINED_LENGTH):
        raise damaged("the pixel data does not match the transfer syntax")
    with pixel_data.open() as file:
        if encoding.compressed:
            return partial(_joined, pixel_data, _group(file, _fragments(file, pixel_data.offset), count))
        needed = count * encoding.native_size
        if pixel_data.length < needed:
            raise damaged(f"the pixel data is truncated: it has {pixel_data.length:,} of {needed:,} bytes")
        _read(file, pixel_data.offset + needed - 1, 1)
    # Big-endian OW stores each pair of 8-bit samples as one word (PS3.5, annex D).
    swapped = encoding.big_endian and encoding.bits_allocated == 8 and pixel_data.vr == "OW"
    return partial(_native, pixel_data, encoding.native_size, swapped)


def _read(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    data = file.read(length)
    if len(data) < length:
        raise damaged("the pixel data is truncated")
    return data


def _native(pixel_data: PixelData, size: int, swapped: bool, index: int) -> bytes:
    start = index * size
    with pixel_data.open() as file:
        if not swapped:
            return _read(file, pixel_data.offset + start, size)
        lead = start % 2
        words = bytearray(_read(file, pixel_data.offset + start - lead, (lead + size + 1) // 2 * 2))
    words[::2], words[1::2] = words[1::2], words[::2]
    return bytes(words[lead : lead + size])


def _joined(pixel_data: PixelData, frames: list[list[_Fragment]], index: int) -> bytes:
    with pixel_data.open() as file:
        return b"".join(_read(file, fragment.offset, fragment.length) for fragment in frames[index])


def _fragments(file: BinaryIO, offset: int) -> list[_Fragment]:
    """Every item, the offset table first. Reaching the delimiter proves that none is cut short."""
    fragments: list[_Fragment] = []
    while len(fragments) <= _MAX_FRAGMENTS:
        tag, length = struct.unpack("<4sI", _read(file, offset, 8))
        if tag == _DELIMITER:
            return fragments
        if tag != _ITEM:
            break
        fragments.append(_Fragment(offset + 8, length, file.read(6).startswith(_STREAM_STARTS)))
        offset += 8 + length
    raise damaged("the pixel data is corrupt")


def _group(file: BinaryIO, items: list[_Fragment], count: int) -> list[list[_Fragment]]:
    """Split fragments into frames. Offset tables are optional and often wrong, so they come last."""
    table, first, *rest = items
    fragments = [first, *rest]
    starts = [0] + [index for index, fragment in enumerate(rest, 1) if fragment.starts_stream]
    if len(fragments) == count:
        starts = list(range(count))
    elif len(starts) != count and table.length == 4 * count:
        offsets = set(struct.unpack(f"<{count}I", _read(file, table.offset, table.length)))
        starts = [index for index, each in enumerate(fragments) if each.offset - first.offset in offsets]
    if len(starts) != count:
        raise damaged(f"the header gives {count} frames, but the pixel data holds {len(starts)}")
    return [fragments[start:end] for start, end in pairwise([*starts, len(fragments)])]
