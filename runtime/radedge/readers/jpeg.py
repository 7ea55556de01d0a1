"""The header of a JPEG or JPEG-LS stream, and a guard against streams that stop early."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from radedge.readers.faults import damaged

Sample = TypeVar("Sample", bound=np.generic)

_START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = b"\xff\xd9"
_FILLER = bytes(range(1, 255))


@dataclass(frozen=True)
class Header:
    precision: int
    height: int
    width: int
    components: int
    lossless: bool
    names_colours: bool
    """The stream itself shows whether it is RGB or YCbCr."""
    end: int
    """The offset of the end-of-image marker."""
    start: int
    """The offset of the first scan's data."""
    segments: dict[int, bytes]
    """By marker, the last segment of each kind before that."""


def parse(data: bytes) -> Header:
    segments: dict[int, bytes] = {}
    position = 2
    while _START_OF_SCAN not in segments:
        position = data.index(b"\xff", position) + 1
        marker = data[position]
        if marker not in (0x00, 0xFF):  # fill bytes
            (length,) = struct.unpack_from(">H", data, position + 1)
            segments[marker] = data[position + 3 : position + 1 + length]
            position += 1 + length
    end = data.find(_END_OF_IMAGE, position)
    if end < 0:
        raise damaged("the JPEG data is truncated")
    (process,) = _START_OF_FRAME & segments.keys()
    frame = segments[process]
    precision, height, width, components = struct.unpack_from(">BHHB", frame)
    names_colours = (
        segments.get(0xE0, b"").startswith((b"JFIF", b"JFXX"))
        or segments.get(0xEE, b"").startswith(b"Adobe")
        or frame[6::3] == b"RGB"
        or len(set(frame[7::3])) > 1  # only chroma is ever subsampled
    )
    return Header(
        precision, height, width, components, process == 0xC3, names_colours, end, position, segments
    )


def decode_whole(data: bytes, decode: Callable[[bytes], NDArray[Sample]]) -> NDArray[Sample]:
    """``decode(data)``, refusing a scan that was cut short and then closed with an end marker.

    libjpeg silently fills the rest of such a picture with mid-grey. So if the last pixel is near
    mid-grey, decode again with bytes added to the scan: only an unfinished scan reads them.
    """
    header = parse(data)
    pixels = decode(data)
    grey = 1 << (header.precision - 1)
    if np.abs(pixels[-1, -1].astype(int) - grey).max() <= grey // 8:
        extended = decode(data[: header.end].rstrip(b"\xff") + _FILLER + data[header.end :])
        if not np.array_equal(pixels, extended):
            raise damaged("the JPEG data is truncated")
    return pixels
