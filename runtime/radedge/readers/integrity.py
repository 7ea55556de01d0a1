"""Signs of damage in compressed frames that their decoders overlook. None of these formats has a checksum."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.readers import jpeg
from radedge.readers.faults import damaged

_COD, _SOT, _SOP, _EPH, _SOD, _EOC = 0xFF52, 0xFF90, 0xFF91, 0xFF92, 0xFF93, 0xFFD9
_RAW_BITS = 0x41  # code-block styles: high throughput, and arithmetic bypass
# An arithmetic coder adapts, so it writes no long run of zeros. Raw bits can: 4,096 equal signs in a block.
_ZEROS, _RAW_ZEROS = bytes(64), bytes(1024)

_DHT, _SOS, _DRI = 0xC4, 0xDA, 0xDD
_SPARE_BYTES = 2  # some encoders flush a whole word
_BAND = 64  # rows that stay in cache


def check_jpeg_2000(data: bytes) -> None:
    """Every tile is there at its stated length, and holds only bytes that a coder could have written."""
    first, style = _segments(data, 2, _SOT)
    for start, end, tile_style in _tile_parts(data, first):
        body = np.frombuffer(data, np.uint8, end - start, start)
        # Coders follow 0xFF with at most 0x8F (T.800, A.1.1). Random bytes break that once in 600.
        following = body[1:][body[:-1] == 0xFF]
        markers = following[following > 0x8F]
        if ((markers != _SOP & 0xFF) & (markers != _EPH & 0xFF)).any():
            raise damaged("the JPEG 2000 data is corrupt")
        style |= tile_style
        if data.find(_RAW_ZEROS if style & _RAW_BITS else _ZEROS, start, end) >= 0:
            raise damaged("the JPEG 2000 data is corrupt: part of it is zeroed")


def _segments(data: bytes, position: int, until: int) -> tuple[int, int]:
    """The offset of the marker that ends a header, and the code-block style that the header gives."""
    style = 0
    while (marker := _word(data, position)) != until:
        if marker >> 8 != 0xFF:
            raise damaged("the JPEG 2000 data is truncated or corrupt")
        if marker == _COD:
            style = data[position + 12]
        position += 2 + _word(data, position + 2)
    return position, style


def _tile_parts(data: bytes, position: int) -> Iterator[tuple[int, int, int]]:
    right, bottom, width, height, left, top = struct.unpack_from(">2I8x4I", data, 8)
    wanted = -((left - right) // width) * -((top - bottom) // height)
    tiles = set()
    while _word(data, position) == _SOT:
        tile, length = struct.unpack_from(">HI", data, position + 4)
        end = position + length if length else data.rindex(b"\xff\xd9")  # 0 means "to the end"
        start, style = _segments(data, position, _SOD)
        if not start < end <= len(data) - 2:
            break
        yield start + 2, end, style
        tiles.add(tile)
        position = end
    if _word(data, position) != _EOC or len(tiles) != wanted:
        raise damaged("the JPEG 2000 data is truncated or corrupt")


def _word(data: bytes, position: int) -> int:
    return int.from_bytes(data[position : position + 2], "big")


def check_lossless_jpeg(data: bytes, values: NDArray[Any]) -> None:
    """The scan is as long as the code for the grey ``values`` that it gave.

    Of a scan that ends early or late, libjpeg only warns, and imagecodecs drops the warning.
    """
    header = jpeg.parse(data)
    if b"\xff\xd9" in data[header.end + 2 :]:
        raise damaged("the JPEG data is corrupt")
    _, _, table, predictor, _, shift = header.segments[_SOS]
    costs = _costs(header.segments[_DHT], table >> 4)
    if not header.lossless or predictor != 1 or shift or any(header.segments.get(_DRI, b"")) or costs is None:
        return
    above = np.array([1 << (header.precision - 1), *values[:-1, 0]], np.uint16)
    bits = int(costs[values[:, 0] - above].sum())
    for top in range(0, len(values), _BAND):
        band = values[top : top + _BAND].astype(np.uint16, copy=False)
        bits += int(costs.take(band[:, 1:] - band[:, :-1]).sum(dtype=np.uint32))
    scan = data[header.start : header.end].rstrip(b"\xff")
    stuffed = np.count_nonzero(np.frombuffer(scan, np.uint8) == 0xFF)
    if not 0 <= len(scan) - stuffed - (bits + 7) // 8 <= _SPARE_BYTES:
        raise damaged("the JPEG data is truncated or corrupt")


def _costs(segment: bytes, table: int) -> NDArray[np.uint8] | None:
    """The bits that each difference takes, modulo 2**16 (T.81, H.1.2.2). None if the table is elsewhere."""
    if segment[0] != table:
        return None
    lengths = np.repeat(np.arange(1, 17), list(segment[1:17]))
    by_category = np.zeros(256, np.uint8)
    by_category[list(segment[17 : 17 + len(lengths)])] = lengths
    categories = np.frexp(np.arange(1 << 16).astype(np.int16).astype(np.float32))[1]
    return np.asarray(by_category[categories] + categories % 16, np.uint8)
