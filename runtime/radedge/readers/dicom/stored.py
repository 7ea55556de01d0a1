"""Decode the bytes of one frame into stored values, for any modality."""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid

from radedge.errors import InputError
from radedge.readers import clips, jpeg
from radedge.readers.dicom.header import Header
from radedge.readers.faults import check_size, damaged

Values = NDArray[np.integer[Any]]

VIDEO = frozenset(map(str, uid.MPEGTransferSyntaxes))
JPEG_XL = tuple(f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112))  # The first is lossless.

_SAMPLES = {
    **dict.fromkeys(["MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"], 1),
    **dict.fromkeys(["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_PARTIAL_422", "YBR_ICT", "YBR_RCT"], 3),
    **dict.fromkeys(["YBR_PARTIAL_420", "XYB"], 3),  # Of video, and of JPEG XL.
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
    paired: bool = False
    """Uncompressed 4:2:2, in which two pixels share their colour."""

    @classmethod
    def from_header(cls, header: Header) -> Encoding:
        dataset, syntax = header.dataset, header.syntax
        if syntax not in _DECODERS and syntax not in VIDEO:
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
        if encoding.compressed or not encoding.photometric.endswith("_422"):
            return encoding
        # Programs that decompress JPEG write three samples a pixel, but often leave the header as it was.
        whole = encoding.native_size * int(dataset.get("NumberOfFrames") or 1)
        return replace(encoding, paired=not header.pixel_data or header.pixel_data.length < whole)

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
        samples = 2 if self.paired else self.samples
        return self.rows * self.columns * samples * self.bits_allocated // 8

    @property
    def colours(self) -> str:
        """The colour space that the header gives to decoded values. Some codecs convert to RGB."""
        if self.photometric in ("YBR_ICT", "YBR_RCT", "XYB"):
            return "RGB"
        return self.photometric.removesuffix("_422").removesuffix("_420")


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


def colour_space(data: bytes, values: Values, encoding: Encoding) -> str:
    """Of the ``values`` that ``data`` gave: ``RGB``, ``YBR_FULL`` or ``YBR_PARTIAL``."""
    syntax, declared = encoding.syntax, encoding.colours
    if syntax in _LOSSY_JPEG:
        return "RGB"
    claimed, doubtful = None, False
    if syntax in uid.JPEGTransferSyntaxes:
        claimed = jpeg.parse(data).colours
        doubtful = claimed != declared
    elif syntax in uid.JPEG2000TransferSyntaxes:
        claimed = "RGB" if jpeg.transforms_colours(codestream(data, encoding)) else None
        doubtful = declared != "RGB" if claimed else encoding.photometric in ("YBR_ICT", "YBR_RCT")
    elif syntax in JPEG_XL:
        claimed, doubtful = "RGB", declared != "RGB"
    elif not encoding.compressed:
        doubtful = encoding.photometric.endswith("_422") and not encoding.paired
    space = (_likely_colours(values, encoding) or claimed or declared) if doubtful else declared
    return declared if space[:3] == declared[:3] else space


def _likely_colours(values: Values, encoding: Encoding) -> str | None:
    """Scans are mostly grey, which in RGB has equal channels, and in YBR two that lie at mid-range."""
    first, second, third = np.moveaxis(values[::4, ::4].astype(np.int32), 2, 0)
    middle = 1 << (encoding.bits_stored - 1)
    as_rgb = (np.abs(first - second) + np.abs(second - third)).mean()
    as_ybr = (np.abs(second - middle) + np.abs(third - middle)).mean()
    return "RGB" if 2 * as_rgb <= as_ybr else "YBR_FULL" if 2 * as_ybr <= as_rgb else None


def _check_shape(shape: tuple[int, ...], encoding: Encoding) -> None:
    found, wanted = ("×".join(map(str, (*each, 1)[:3])) for each in (shape, encoding.shape))
    if found != wanted:
        raise damaged(f"the header gives frames of {wanted} samples, but the pixel data has {found}")


def _from_planes(values: Values, encoding: Encoding) -> Values:
    planes = values.reshape(encoding.samples, encoding.rows, encoding.columns)
    return np.moveaxis(planes, 0, 2).reshape(encoding.shape)


def _native(data: bytes, encoding: Encoding) -> Values:
    values = np.frombuffer(data, f"{'>' if encoding.big_endian else '<'}u{encoding.bits_allocated // 8}")
    if encoding.paired:  # Y Y Cb Cr for each pair of pixels
        return values.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]].reshape(encoding.shape)
    return _from_planes(values, encoding) if encoding.planar else values.reshape(encoding.shape)


def _rle(data: bytes, encoding: Encoding) -> Values:
    """One PackBits segment for each byte of each sample, high byte first (PS3.5, annex G)."""
    count, *offsets = struct.unpack_from("<16I", data)
    size, pixels = encoding.bits_allocated // 8, encoding.rows * encoding.columns
    if count != encoding.samples * size:
        raise damaged(f"an RLE frame has {count} segments, not {encoding.samples * size}")
    segments = [
        _unpack_bits(data[start:end], pixels, min(encoding.rows, encoding.columns))
        for start, end in pairwise([*offsets[:count], len(data)])
    ]
    by_sample = np.concatenate(segments).reshape(encoding.samples, size, pixels).swapaxes(1, 2)
    return _from_planes(np.ascontiguousarray(by_sample).view(f">u{size}"), encoding)


def _unpack_bits(data: bytes, pixels: int, row: int) -> NDArray[np.uint8]:
    """Padding is ignored, but a spare row or column would shear the picture."""
    import imagecodecs

    plane = np.frombuffer(imagecodecs.packbits_decode(data, out=pixels + row + 128), np.uint8)
    if not pixels <= len(plane) < pixels + max(row, 2):
        raise damaged("the RLE data is truncated, or is of another size than the header gives")
    return plane[:pixels]


def _jpeg_header(data: bytes, encoding: Encoding) -> jpeg.Header:
    """Checked before decoding, since a codec allocates whatever the stream asks for."""
    header = jpeg.parse(data)
    _check_shape((header.height, header.width, header.components), encoding)
    return header


def _jpeg(data: bytes, encoding: Encoding) -> Values:
    import imagecodecs

    header = _jpeg_header(data, encoding)
    if encoding.samples == 3 and header.lossless == (encoding.syntax in _LOSSY_JPEG):
        raise damaged("the pixel data does not match the transfer syntax")

    def decode(stored: str | None) -> Values:
        wanted = "RGB" if encoding.samples == 3 else stored
        return jpeg.decode_whole(
            data, partial(imagecodecs.jpeg8_decode, colorspace=stored, outcolorspace=wanted)
        )

    if encoding.samples == 1:
        return decode("GRAYSCALE")
    if header.lossless:
        return decode("RGB")  # Nothing is converted here. ``colour_space`` says what the values are.
    if header.subsampled:
        return decode(None)
    if encoding.colours != "RGB" and header.colours != "RGB":
        return decode("YCbCr")
    values = decode("RGB")
    space = (
        "RGB" if header.colours == encoding.colours else _likely_colours(values, encoding) or header.colours
    )
    if space is None:
        raise InputError(
            "its colours are ambiguous: the header says RGB, but unmarked JPEG is usually YCbCr, "
            "and the pixels fit either. Export the file uncompressed."
        )
    return values if space == "RGB" else decode("YCbCr")


def _jpeg_ls(data: bytes, encoding: Encoding) -> Values:
    import imagecodecs

    header = _jpeg_header(data, encoding)
    if header.end == len(data) and data.endswith(b"\0"):  # It may be the byte that makes the length even.
        with suppress(imagecodecs.JpeglsError):
            return imagecodecs.jpegls_decode(data[:-1] + b"\xff\xd9")
    return imagecodecs.jpegls_decode(jpeg.closed(data, header))


def _jpeg_xl(data: bytes, encoding: Encoding) -> Values:
    import imagecodecs

    # Given an array, the codec refuses a stream of another size before it allocates anything.
    values = np.empty(encoding.shape, np.uint8 if encoding.bits_stored <= 8 else np.uint16)
    return imagecodecs.jpegxl_decode(data, numthreads=1, out=values)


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
    **dict.fromkeys(JPEG_XL, _jpeg_xl),
}
# What can be read here. Only ultrasound may be video.
SYNTAXES = frozenset(_DECODERS) | (VIDEO if clips.has_video_decoder() else frozenset())
