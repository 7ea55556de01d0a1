"""The pages of a TIFF file, through tifffile, which is imported when first needed."""

from __future__ import annotations

import io
import math
import struct
from contextlib import suppress
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image

from radedge.core.frames import SourceFile
from radedge.core.geometry import Orientation
from radedge.errors import InputError
from radedge.readers.faults import check_bytes, check_count, check_size, damaged
from radedge.readers.pixels import ORIENTATIONS, Layout, Pictures, Samples, full_depth, pixel_aspect

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_TIFF_JPEG = (6, 7)
# tifffile drops a tag that it cannot read. Without one of these, the pixels would be other ones.
_PIXEL_TAGS = {256, 257, 258, 259, 262, 273, 274, 277, 278, 279, 284, 317, 320, 324, 325, 339, 347}


def read_tiff(file: SourceFile) -> Pictures:
    with file.open() as stream:
        offsets = _page_offsets(stream)
        tiff = _open(stream)
        if (tiff.imagej_metadata or {}).get("images", 1) > len(offsets):
            raise InputError("this ImageJ stack has pictures that are not TIFF pages. Save it as a BigTIFF.")
        pages: list[tuple[int, Layout]] = []
        thumbnails: list[tuple[int, Layout]] = []
        deep = False
        for offset in offsets:
            page = _page(tiff, offset)
            deep |= page.bitspersample in (16, 32, 64) and not page.is_reduced
            orientation = ORIENTATIONS.get(page.tags.valueof(ExifTags.Base.Orientation, 1), Orientation())
            layout = Layout(page.imagewidth, page.imagelength, orientation, _aspect(page))
            (thumbnails if page.is_reduced else pages).append((offset, layout))
    kept, layouts = zip(*(pages or thumbnails), strict=True)
    return Pictures(layouts, lambda index: _decode(file, kept[index]), deep=deep)


def _page_offsets(stream: IO[bytes]) -> list[int]:
    """tifffile ends the list of pages at a broken link, so a truncated file would pass for a shorter one."""
    head = stream.read(4)
    order, big = "<" if head.startswith(b"II") else ">", b"+" in head
    link, count, entry = (f"{order}Q", f"{order}Q", 20) if big else (f"{order}I", f"{order}H", 12)

    def take(layout: str) -> int:
        return int(struct.unpack(layout, stream.read(struct.calcsize(layout)))[0])

    stream.seek(8 if big else 4)
    offsets: dict[int, None] = {}
    while offset := take(link):
        if offset in offsets:
            raise damaged("the TIFF pages form a loop")
        offsets[offset] = None
        check_count(len(offsets))
        stream.seek(offset)
        stream.seek(take(count) * entry, io.SEEK_CUR)
    check_count(len(offsets))
    return list(offsets)


def _open(stream: IO[bytes]) -> TiffFile:
    from tifffile import TiffFile

    stream.seek(0)
    # For these microscopes' formats, it would read every page on opening.
    return TiffFile(stream, is_lsm=False, is_ndpi=False, is_scanimage=False)


def _page(tiff: TiffFile, offset: int) -> TiffPage:
    """By its offset, since going by its index takes longer the later it is."""
    from tifffile import TiffPage

    handle, form = tiff.filehandle, tiff.tiff
    handle.seek(offset)
    page = TiffPage(tiff, 0)
    handle.seek(offset)
    entries = handle.read(struct.unpack(form.tagnoformat, handle.read(form.tagnosize))[0] * form.tagsize)
    codes = np.frombuffer(entries, f"{tiff.byteorder}u2")[:: form.tagsize // 2].tolist()
    if any(code not in page.tags for code in _PIXEL_TAGS.intersection(codes)):
        raise damaged("the TIFF page's tags are truncated or corrupt")
    check_size(page.imagewidth, page.imagelength)
    check_bytes(
        max(page.nbytes, 8 * math.prod(page.chunks) if page.is_tiled else 0, sum(page.databytecounts))
    )
    return page


def _aspect(page: TiffPage) -> float:
    with suppress(ZeroDivisionError, TypeError, ValueError):
        (x, per_x), (y, per_y) = page.tags.valueof("XResolution"), page.tags.valueof("YResolution")
        return pixel_aspect(x / per_x, y / per_y)
    return 1.0


def _decode(file: SourceFile, offset: int) -> Samples:
    with file.open() as stream:
        page = _page(_open(stream), offset)
        # tifffile fills a strip that is missing with zeros.
        spans = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        whole = all(start and length and start + length <= file.stamp.size for start, length in spans)
        if not whole or len(spans) < math.prod(page.chunked):
            raise damaged("the TIFF page is truncated")
        if not _is_supported(page):
            raise InputError("the TIFF page's layout is not supported, or is corrupt. Save the image as PNG.")
        planes = page.asarray(squeeze=False, maxworkers=1)  # planes × 1 × H × W × samples
        palette = page.colormap if page.photometric == _PALETTE else None
    values = np.moveaxis(planes[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    if palette is not None:  # Some programs fill only the low 8 of its 16 bits.
        return Samples((palette >> 8 if palette.max() > 255 else palette).astype(np.uint8).T[values[..., 0]])
    if (bits := page.bitspersample) < 8:
        values = values.astype(np.uint8) * (255 // ((1 << bits) - 1))
    colour = page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
    if mode := _pillow_mode(page):
        pixels = values[..., : 3 if mode == "YCbCr" else 4].tobytes()
        image = Image.frombytes(mode, (page.imagewidth, page.imagelength), pixels)
        return Samples(full_depth(image.convert("RGBA") if mode == "RGBa" else image))
    values = np.ascontiguousarray(values[..., :3] if colour else values[..., 0])
    inverted = page.photometric == _WHITE_IS_ZERO
    if bits <= 8 and inverted:
        return Samples(~values)
    return Samples(values, inverted, bits if 8 < bits < 16 else None)


def _is_supported(page: TiffPage) -> bool:
    from tifffile import TIFF

    samples = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _PALETTE: 1, _RGB: 3, _YCBCR: 3, _CMYK: 4}
    return (
        page.samplesperpixel >= samples.get(page.photometric, math.inf)
        and page.imagedepth == 1
        and page.dtype is not None
        and page.dtype.kind != "c"
        and isinstance(page.bitspersample, int)
        and (page.bitspersample == 8 or page.photometric not in (_YCBCR, _CMYK))
        and page.compression in TIFF.DECOMPRESSORS
    )


def _pillow_mode(page: TiffPage) -> str | None:
    """For 8-bit colours that are not yet RGB."""
    if page.photometric == _YCBCR and page.compression not in _TIFF_JPEG:
        return "YCbCr"
    if page.photometric == _RGB and page.bitspersample == 8 and page.extrasamples[:1] == (1,):
        return "RGBa"  # Multiplied by its alpha.
    return "CMYK" if page.photometric == _CMYK else None
