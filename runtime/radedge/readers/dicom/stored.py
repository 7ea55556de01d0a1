"""Decode the bytes of one frame into stored values, for any modality."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import uid

from radedge.core.frames import MAX_FRAMES
from radedge.errors import InputError
from radedge.readers import jpeg
from radedge.readers.dicom.header import UNDEFINED_LENGTH, Header, PixelData
from radedge.readers.faults import check_bytes, check_count, check_size, damaged

Values = NDArray[np.integer[Any]]

_SAMPLES = {
    **dict.fromkeys(["MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"], 1),
    **dict.fromkeys(["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_PARTIAL_422", "YBR_ICT", "YBR_RCT"], 3),
}
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)


@dataclass(frozen=True)
class Encoding:
    """How each frame of a file is stored."""

    syntax: str
    rows: int
    columns: int
    samples: int
    bits_allocated: int
    bits_stored: int
    signed: bool
    planar: bool
    photometric: str

    @classmethod
    def from_header(cls, header: Header) -> Encoding:
        dataset, syntax = header.dataset, header.syntax
        if syntax not in _DECODERS:
            name = syntax.name if syntax.keyword else "private or unknown"
            raise InputError(
                f"the transfer syntax ({name}) is not supported. Export the file uncompressed, or as "
                "JPEG, JPEG-LS, JPEG 2000 or RLE."
            )
        encoding = cls(
            syntax=str(syntax),
            rows=int(dataset.Rows),
            columns=int(dataset.Columns),
            samples=int(dataset.get("SamplesPerPixel") or 1),
            bits_allocated=int(dataset.BitsAllocated),
            bits_stored=int(dataset.get("BitsStored") or dataset.BitsAllocated),
            signed=dataset.get("PixelRepresentation") == 1,
            planar=dataset.get("PlanarConfiguration") == 1,
            photometric=str(dataset.PhotometricInterpretation).strip(),
        )
        check_size(encoding.columns, encoding.rows)
        if _SAMPLES.get(encoding.photometric) != encoding.samples:
            raise InputError(
                f"the colour space is unknown, or does not go with {encoding.samples} samples a pixel. "
                "Export the file as MONOCHROME2, RGB, YBR or PALETTE COLOR."
            )
        if encoding.bits_allocated not in (8, 16, 32) or encoding.bits_stored > encoding.bits_allocated:
            raise InputError(
                f"samples of {encoding.bits_stored} bits in {encoding.bits_allocated} are not supported. "
                "Export the file with 8 or 16 bits."
            )
        return encoding

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, self.columns) if self.samples == 1 else (self.rows, self.columns, self.samples)

    @property
    def compressed(self) -> bool:
        return self.syntax not in uid.UncompressedTransferSyntaxes

    @property
    def big_endian(self) -> bool:
        return self.syntax == uid.ExplicitVRBigEndian

    @property
    def native_size(self) -> int:
        """Bytes in an uncompressed frame."""
        samples = 2 if self.photometric.endswith("_422") else self.samples
        return self.rows * self.columns * samples * self.bits_allocated // 8

    @property
    def decoded_colours(self) -> str:
        """The colour space that ``decode_frame`` gives. Some codecs convert to RGB by themselves."""
        if self.photometric in ("YBR_ICT", "YBR_RCT") or (self.samples == 3 and self.syntax in _LOSSY_JPEG):
            return "RGB"
        return self.photometric.removesuffix("_422")


def decode_samples(data: bytes, encoding: Encoding, threads: int = 1) -> Values:
    """An array of ``encoding.shape`` just as the codec gives it, which may be a view of ``data``."""
    decode = _DECODERS[encoding.syntax]
    values = _jpeg_2000(data, encoding, threads) if decode is _jpeg_2000 else decode(data, encoding)
    _check_shape(values.shape, encoding)
    if 8 * values.itemsize > encoding.bits_allocated:
        raise damaged(f"the header gives {encoding.bits_allocated} bits, but the pixel data has more")
    return values


def decode_frame(data: bytes, encoding: Encoding) -> Values:
    """A new array of ``encoding.shape``, in native byte order, with unused high bits cleared."""
    dtype = f"{'i' if encoding.signed else 'u'}{encoding.bits_allocated // 8}"
    values = decode_samples(data, encoding).astype(dtype, order="C")
    if spare := encoding.bits_allocated - encoding.bits_stored:
        # Old files keep overlays up there. Shifting back also extends the sign.
        values <<= spare
        values >>= spare
    return values


def _check_shape(shape: tuple[int, ...], encoding: Encoding) -> None:
    found, wanted = ("×".join(map(str, (*each, 1)[:3])) for each in (shape, encoding.shape))
    if found != wanted:
        raise damaged(f"the header gives frames of {wanted} samples, but the pixel data has {found}")


def _from_planes(values: Values, encoding: Encoding) -> Values:
    planes = values.reshape(encoding.samples, encoding.rows, encoding.columns)
    return np.moveaxis(planes, 0, 2).reshape(encoding.shape)


def _native(data: bytes, encoding: Encoding) -> Values:
    values = np.frombuffer(data, f"{'>' if encoding.big_endian else '<'}u{encoding.bits_allocated // 8}")
    if encoding.photometric.endswith("_422"):  # Y Y Cb Cr for each pair of pixels
        return values.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]].reshape(encoding.shape)
    return _from_planes(values, encoding) if encoding.planar else values.reshape(encoding.shape)


def _rle(data: bytes, encoding: Encoding) -> Values:
    """One PackBits segment for each byte of each sample, high byte first (PS3.5, annex G)."""
    count, *offsets = struct.unpack_from("<16I", data)
    size, pixels = encoding.bits_allocated // 8, encoding.rows * encoding.columns
    if count != encoding.samples * size:
        raise damaged(f"an RLE frame has {count} segments, not {encoding.samples * size}")
    # Pillow refuses a short segment and ignores padding. As one long row, runs may cross rows.
    segments = [
        np.asarray(Image.frombytes("L", (pixels, 1), data[start:end], "packbits", "L"))
        for start, end in pairwise([*offsets[:count], len(data)])
    ]
    by_sample = np.concatenate(segments).reshape(encoding.samples, size, pixels).swapaxes(1, 2)
    return _from_planes(np.ascontiguousarray(by_sample).view(f">u{size}"), encoding)


def _jpeg_header(data: bytes, encoding: Encoding) -> jpeg.Header:
    """Checked before decoding, since a codec allocates whatever the stream asks for."""
    header = jpeg.parse(data)
    _check_shape((header.height, header.width, header.components), encoding)
    return header


def _jpeg(data: bytes, encoding: Encoding) -> Values:
    import imagecodecs

    header = _jpeg_header(data, encoding)
    stored: str | None
    if encoding.samples == 1:
        stored = wanted = "GRAYSCALE"
    elif header.lossless:
        stored = wanted = "RGB"  # the same on both sides, so nothing is converted
    else:
        # Where the stream and the DICOM header disagree, the stream is right.
        stored = None if header.names_colours else "RGB" if encoding.photometric == "RGB" else "YCbCr"
        wanted = "RGB"
    if encoding.samples == 3 and header.lossless == (encoding.syntax in _LOSSY_JPEG):
        raise damaged("the pixel data does not match the transfer syntax")
    return jpeg.decode_whole(data, partial(imagecodecs.jpeg8_decode, colorspace=stored, outcolorspace=wanted))


def _jpeg_ls(data: bytes, encoding: Encoding) -> Values:
    import imagecodecs

    _jpeg_header(data, encoding)
    return imagecodecs.jpegls_decode(data)


def codestream(data: bytes, encoding: Encoding) -> bytes:
    """The bare JPEG 2000 of a frame, once it is known to have the right size and an end."""
    start = data.index(b"\xff\x4f\xff\x51")  # some writers wrap the codestream in JP2 boxes
    right, bottom, left, top, components = struct.unpack_from(">4I16xH", data, start + 8)
    _check_shape((bottom - top, right - left, components), encoding)
    sampling = data[start + 42 : start + 42 + 3 * components]
    if {*sampling[1::3], *sampling[2::3]} != {1}:  # OpenJPEG would guess at the colour space
        raise InputError("JPEG 2000 with subsampled colours is not supported. Export the file as RGB.")
    if b"\xff\xd9" not in data[-8:]:
        raise damaged("the JPEG 2000 data is truncated")
    return data[start:]


def _jpeg_2000(data: bytes, encoding: Encoding, threads: int = 1) -> Values:
    import imagecodecs

    # HTJ2K too: htj2k_decode is faster, but on a fault it prints a traceback and returns half a picture.
    return imagecodecs.jpeg2k_decode(codestream(data, encoding), planar=False, numthreads=threads)


_DECODERS: dict[str, Callable[[bytes, Encoding], Values]] = {
    **dict.fromkeys(map(str, uid.UncompressedTransferSyntaxes), _native),
    **dict.fromkeys(map(str, uid.RLETransferSyntaxes), _rle),
    **dict.fromkeys(map(str, uid.JPEGTransferSyntaxes), _jpeg),
    **dict.fromkeys(map(str, uid.JPEGLSTransferSyntaxes), _jpeg_ls),
    **dict.fromkeys(map(str, uid.JPEG2000TransferSyntaxes), _jpeg_2000),
}
SYNTAXES = frozenset(_DECODERS)

_ITEM = b"\xfe\xff\x00\xe0"
_DELIMITER = b"\xfe\xff\xdd\xe0"
_STREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP")
_MAX_FRAGMENTS = 10 * MAX_FRAMES


class _Fragment(NamedTuple):
    offset: int
    length: int
    starts_stream: bool


def locate(header: Header) -> tuple[Encoding, int, Callable[[int], bytes]]:
    """How a file's frames are stored, how many there are, and how to fetch one."""
    if header.pixel_data is None:
        raise damaged("the DICOM file has no pixel data from frame 0 on, so it may be truncated")
    encoding = Encoding.from_header(header)
    count = int(header.dataset.get("NumberOfFrames") or 1)
    check_count(count)
    return encoding, count, locate_frames(header.pixel_data, encoding, count)


def locate_frames(pixel_data: PixelData, encoding: Encoding, count: int) -> Callable[[int], bytes]:
    """A function from a frame's index to its bytes. Refuses a file that lacks any of its frames."""
    if encoding.compressed != (pixel_data.length == UNDEFINED_LENGTH):
        raise damaged("the pixel data does not match the transfer syntax")
    with pixel_data.open() as file:
        if encoding.compressed:
            return partial(
                _joined, pixel_data, _group(file, _fragments(file, pixel_data.offset, count), count)
            )
        _check_native(file, pixel_data, encoding.native_size, count)
    # Big-endian OW stores each pair of 8-bit samples as one word (PS3.5, annex D).
    swapped = encoding.big_endian and encoding.bits_allocated == 8 and pixel_data.vr == "OW"
    return partial(_native_frames, pixel_data, encoding.native_size, swapped)


def _read(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    data = file.read(length)
    if len(data) < length:
        raise damaged("the pixel data is truncated")
    return data


def _check_native(file: BinaryIO, pixel_data: PixelData, size: int, count: int) -> None:
    def lacks(index: int) -> bool:
        end = (index + 1) * size
        file.seek(pixel_data.offset + end - 1)
        return end > pixel_data.length or not file.read(1)

    if lacks(count - 1):
        first = bisect_left(range(count), True, key=lacks)
        raise damaged(f"the pixel data is truncated at frame {first} of {count}")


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
