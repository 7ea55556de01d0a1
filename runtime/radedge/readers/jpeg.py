"""The headers of JPEG, JPEG-LS and JPEG 2000 streams, and checks for damage that decoders let pass."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from radedge.readers.faults import damaged

Sample = TypeVar("Sample", bound=np.generic)

_START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = b"\xff\xd9"
_FILLER = bytes(range(1, 255))
_PROGRESSIVE = 0xC2

_COD, _SOT, _SOP, _EPH, _SOD, _EOC = 0xFF52, 0xFF90, 0xFF91, 0xFF92, 0xFF93, 0xFFD9
_SIZ, _QCD = 0xFF51, 0xFF5C
_ANY_SIZE = {0xFF50, 0xFF55, 0xFF57, 0xFF59, 0xFF64}  # CAP, TLM, PLM, CPF and COM hold at any resolution.
_PLT = 0xFF58
_RAW_BITS = 0x41  # code-block styles: high throughput, and arithmetic bypass
# An arithmetic coder adapts, so it writes no long run of zeros. Raw bits can: 4,096 equal signs in a block.
_ZEROS, _RAW_ZEROS = bytes(64), bytes(1024)

_DHT, _DRI = 0xC4, 0xDD
_SPARE_BYTES = 2  # some encoders flush a whole word
_BAND = 64  # rows that stay in cache


@dataclass(frozen=True)
class Header:
    precision: int
    height: int
    width: int
    components: int
    lossless: bool
    colours: str | None
    """``RGB`` or ``YBR_FULL``, if the stream's markers say."""
    subsampled: bool
    end: int
    """The offset of the end-of-image marker, or the stream's length if it has none."""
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
    (process,) = _START_OF_FRAME & segments.keys()
    frame = segments[process]
    precision, height, width, components = struct.unpack_from(">BHHB", frame)
    if (end := data.find(_END_OF_IMAGE, position)) < 0:
        # Without the marker, only a stream of one scan can be known to be whole.
        if process == _PROGRESSIVE or segments[_START_OF_SCAN][0] != components:
            raise damaged("the JPEG data is truncated")
        end = len(data)
    colours = "RGB" if frame[6::3] == b"RGB" else None
    if segments.get(0xE0, b"").startswith((b"JFIF", b"JFXX")):
        colours = "YBR_FULL"
    elif (adobe := segments.get(0xEE, b"")).startswith(b"Adobe"):
        colours = "YBR_FULL" if adobe[11] else "RGB"
    lossless, subsampled = process == 0xC3, len(set(frame[7::3])) > 1
    return Header(
        precision, height, width, components, lossless, colours, subsampled, end, position, segments
    )


def closed(data: bytes, header: Header) -> bytes:
    """With the end marker that some writers leave out."""
    return data if header.end < len(data) else data.rstrip(b"\xff") + _END_OF_IMAGE


def decode_whole(data: bytes, decode: Callable[[bytes], NDArray[Sample]]) -> NDArray[Sample]:
    """``decode(data)``, refusing a scan that was cut short, whether or not an end marker follows.

    libjpeg silently fills the rest of such a picture with mid-grey. So if the last pixel is near
    mid-grey, decode again with bytes added to the scan: only an unfinished scan reads them.
    """
    header = parse(data)
    pixels = decode(closed(data, header))
    grey = 1 << (header.precision - 1)
    ends_grey = np.abs(pixels[-1, -1].astype(int) - grey).max() <= grey // 8
    unmarked = header.end == len(data)
    if ends_grey or unmarked:
        extended = decode(
            data[: header.end].rstrip(b"\xff") + _FILLER + (data[header.end :] or _END_OF_IMAGE)
        )
        # A scan that was cut at a restart marker passes over the added bytes.
        restarts = any(header.segments.get(_DRI, b""))
        if not np.array_equal(pixels, extended) or (unmarked and ends_grey and restarts):
            raise damaged("the JPEG data is truncated")
    return pixels


def transforms_colours(codestream: bytes) -> bool:
    """Whether JPEG 2000 holds a colour transform, so that its decoder gives RGB."""
    position = 2
    while _word(codestream, position) not in (_COD, 0):
        position += 2 + _word(codestream, position + 2)
    return bool(codestream[position + 8])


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


def halved_jpeg_2000(data: bytes) -> bytes | None:
    """A lossless, grey codestream with a header for its picture at half the size.

    A decoder then stops before the finest detail, which is most of the work. That needs one tile whose
    packets come coarsest first, as is usual; any other gives None. Pillow's ``reduce`` would hold the
    interpreter's lock throughout, so that no other slice could be decoded or searched meanwhile.
    """
    first, _ = _segments(data, 2, _SOT)
    segments = list(_header(data, 2, _SOT))
    size, coding = (dict(segments).get(marker, b"") for marker in (_SIZ, _COD))
    if len(coding) < 14 or {marker for marker, _ in segments} - _ANY_SIZE != {_SIZ, _COD, _QCD}:
        return None
    width, height, left, top, *tile, tile_left, tile_top = struct.unpack_from(">8I", size, 6)
    precincts, order, layers, levels, reversible = struct.unpack_from(">BBHxB3xB", coding, 4)
    one_tile = tile[0] >= width and tile[1] >= height and not any((left, top, tile_left, tile_top))
    # The orders are LRCP, RLCP, RPCL, PCRL and CPRL. With one precinct a level, the last two are RPCL.
    coarsest_first = order in (1, 2) or (layers == 1 if order == 0 else not precincts & 1)
    own_coding = any(marker != _PLT for marker, _ in _header(data, first + 12, _SOD))
    if not (one_tile and coarsest_first and reversible and levels) or own_coding:
        return None
    sides = struct.pack(">2I", *(-(-side // 2) for side in (width, height)))
    changed = {
        _SIZ: size[4:6] + sides + bytes(8) + sides + size[30:],
        _COD: coding[4:9] + bytes([levels - 1]) + coding[10 : len(coding) - (precincts & 1)],
    }
    header = (
        struct.pack(">2H", marker, len(changed[marker]) + 2) + changed[marker] if marker in changed else whole
        for marker, whole in segments
    )
    return b"".join([data[:2], *header, memoryview(data)[first:]])


def _header(data: bytes, position: int, until: int) -> Iterator[tuple[int, bytes]]:
    """Each marker, with its whole segment."""
    while (marker := _word(data, position)) != until:
        if marker >> 8 != 0xFF:
            raise damaged("the JPEG 2000 data is truncated or corrupt")
        end = position + 2 + _word(data, position + 2)
        yield marker, data[position:end]
        position = end


def _segments(data: bytes, position: int, until: int) -> tuple[int, int]:
    """The offset of the marker that ends a header, and the code-block style that the header gives."""
    style = 0
    for marker, segment in _header(data, position, until):
        style = segment[12] if marker == _COD else style
        position += len(segment)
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
    header = parse(data)
    if b"\xff\xd9" in data[header.end + 2 :]:
        raise damaged("the JPEG data is corrupt")
    _, _, table, predictor, _, shift = header.segments[_START_OF_SCAN]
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
