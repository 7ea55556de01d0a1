"""The pages of a TIFF file, each reached in constant time."""

from __future__ import annotations

import ctypes
import io
import mmap
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, _imaging
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from radedge.errors import InputError
from radedge.readers.faults import check_count, check_size, damaged
from radedge.readers.pixels import Samples, full_depth

_Tag = ExifTags.Base
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_PLANAR = 2
_REMEDY = "Save the image as PNG."
# Pillow turns a TIFF by its Orientation as it loads, but results are in stored pixels.
_TURN_BACK = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class _Patched(io.BufferedReader):
    """A file whose first bytes read as ``head``."""

    def __init__(self, path: Path, head: bytes) -> None:
        super().__init__(io.FileIO(path))
        self._head = head

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        data = super().read(size)
        patch = self._head[start : start + len(data)]
        return patch + data[len(patch) :] if patch else data


@dataclass(frozen=True)
class Pages:
    """Pages are a linked list, which decoders walk from the start. So each is shown to them as the first."""

    path: Path
    prefix: bytes
    """The file's header, up to the link to the first page."""
    link: str
    """The ``struct`` format of a link."""
    offsets: tuple[int, ...]

    @classmethod
    def scan(cls, path: Path) -> Pages:
        with path.open("rb") as file:
            prefix = file.read(4)
            if prefix == b"MM\0+":  # Pillow would parse it as a classic TIFF
                raise InputError(f"big-endian BigTIFF is not supported. {_REMEDY}")
            order = "<" if prefix.startswith(b"II") else ">"
            big = b"+" in prefix
            prefix += file.read(4 if big else 0)
            link, count, entry = (order + "Q", order + "Q", 20) if big else (order + "I", order + "H", 12)

            def take(layout: str) -> tuple[int, ...]:
                return struct.unpack(layout, file.read(struct.calcsize(layout)))

            thumbnails: dict[int, bool] = {}
            while offset := take(link)[0]:
                if offset in thumbnails:
                    raise damaged("the TIFF pages form a loop")
                file.seek(offset)
                (entries,) = take(count)
                tag, _, _, flags = take(f"{order}HH{link[1]}I")  # tags are sorted, and this is the lowest
                thumbnails[offset] = tag == _Tag.NewSubfileType and bool(flags & 1)
                check_count(len(thumbnails))
                file.seek(offset + struct.calcsize(count) + entries * entry)

        offsets = tuple(offset for offset, small in thumbnails.items() if not small) or tuple(thumbnails)
        check_count(len(offsets))
        pages = cls(path, prefix, link, offsets)
        pages._tags(0)
        return pages

    def decode(self, index: int) -> Samples:
        tags = self._tags(index)
        if max(tags.get(_Tag.BitsPerSample, (1,))) <= 8:
            return Samples(self._by_pillow(index))
        photometric = tags.get(_Tag.PhotometricInterpretation)
        if tags.get(_Tag.SamplesPerPixel, 1) > 1 and photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            samples = self._deep_samples(index, tags.get(_Tag.PlanarConfiguration) == _PLANAR)
            values = samples[..., :3] if photometric == _RGB else samples[..., 0]
        else:
            values = self._by_pillow(index)
        return Samples(values, photometric == _WHITE_IS_ZERO)  # Pillow inverts only up to 8 bits

    def size(self, index: int) -> tuple[int, int]:
        tags = self._tags(index)
        return tags[_Tag.ImageWidth], tags[_Tag.ImageLength]

    def _head(self, index: int) -> bytes:
        return self.prefix + struct.pack(self.link, self.offsets[index])

    def _tags(self, index: int) -> ImageFileDirectory_v2:
        """The tags of a page, whose size is then known to be within the limits."""
        tags = ImageFileDirectory_v2(self._head(index))
        with self.path.open("rb") as file:
            file.seek(self.offsets[index])
            tags.load(file)
        check_size(tags[_Tag.ImageWidth], tags[_Tag.ImageLength])
        return tags

    def _by_pillow(self, index: int) -> NDArray[Any]:
        _mute_libtiff()
        with _Patched(self.path, self._head(index)) as file:
            try:
                image = TiffImageFile(file)
            except SyntaxError:
                raise InputError(
                    f"the TIFF page's layout is not supported, or is corrupt. {_REMEDY}"
                ) from None
            turn = _TURN_BACK.get(image.getexif().get(_Tag.Orientation, 1))
            return full_depth(image if turn is None else image.transpose(turn))

    def _deep_samples(self, index: int, planar: bool) -> NDArray[Any]:
        """Pillow keeps only the high byte of 16-bit colour, and a 12-bit picture would come out black."""
        import imagecodecs

        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
            data.write(self._head(index))  # to this process's copy only
            samples = imagecodecs.tiff_decode(data, index=0)
        return np.ascontiguousarray(np.moveaxis(samples, 0, 2)) if planar else samples


@cache
def _mute_libtiff() -> None:
    """libtiff prints each fault to stderr before Pillow raises it, and Pillow has no switch for that."""
    with suppress(AttributeError):  # a static libtiff exports nothing
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)
