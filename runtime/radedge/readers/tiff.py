"""The pages of a TIFF file, each reached in constant time."""

from __future__ import annotations

import io
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from radedge.frames import Pixels
from radedge.readers.depth import to_eight_bits
from radedge.readers.faults import check_count, check_size, damaged
from radedge.readers.pillow import from_pillow

_Tag = ExifTags.Base
_WHITE_IS_ZERO = 0
_PLANAR = 2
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
        from PIL.TiffImagePlugin import TiffImageFile

        with path.open("rb") as file:
            prefix = file.read(4)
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
        with _Patched(path, pages._head(0)) as file:
            check_size(*TiffImageFile(file).size)
        return pages

    def decode(self, index: int) -> Pixels:
        from PIL.TiffImagePlugin import TiffImageFile

        with _Patched(self.path, self._head(index)) as file:
            image = TiffImageFile(file)
            check_size(*image.size)
            tags = image.tag_v2
            deep = max(tags.get(_Tag.BitsPerSample, (1,))) > 8
            if deep and image.mode in ("RGB", "RGBA"):
                return self._deep_colour(index, tags.get(_Tag.PlanarConfiguration) == _PLANAR)
            turn = _TURN_BACK.get(image.getexif().get(_Tag.Orientation, 1))
            pixels = from_pillow(image if turn is None else image.transpose(turn))
        # Pillow inverts only up to 8 bits.
        return ~pixels if deep and tags.get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO else pixels

    def _head(self, index: int) -> bytes:
        return self.prefix + struct.pack(self.link, self.offsets[index])

    def _deep_colour(self, index: int, planar: bool) -> Pixels:
        """Pillow keeps only the high byte of 16-bit colour, and a 12-bit picture would come out black."""
        import imagecodecs

        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
            data.write(self._head(index))  # to this process's copy only
            samples = imagecodecs.tiff_decode(data, index=0)
        return np.ascontiguousarray(
            to_eight_bits((np.moveaxis(samples, 0, 2) if planar else samples)[..., :3])
        )
