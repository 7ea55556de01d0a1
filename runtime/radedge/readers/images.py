"""PNG, JPEG, BMP and TIFF files, at their full depth."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.core.contrast import stretch
from radedge.core.frames import MAX_PIXELS, PICTURE_MARK, Frame, Pixels
from radedge.core.geometry import Box
from radedge.core.volumes import Identity, Stored, Volume
from radedge.errors import InputError, WrongKindError
from radedge.readers import jpeg, tiff
from radedge.readers.faults import (
    ImageKind,
    check_bytes,
    check_size,
    check_volume,
    reading,
    reading_frame,
    too_large,
)
from radedge.readers.pixels import Samples, full_depth


@dataclass(frozen=True)
class ImageFile:
    pages: int
    size: Callable[[int], tuple[int, int]]
    """The width and height of a page."""
    decode: Callable[[int], Samples]
    notes: tuple[str, ...] = ()

    def pixels(self, page: int) -> Pixels:
        return self.decode(page).narrow()


def read_image(path: Path, kind: ImageKind) -> ImageFile:
    if kind == "TIFF":
        pages = tiff.Pages.scan(path)
        return ImageFile(len(pages.offsets), pages.size, pages.decode)
    check_bytes(path.stat().st_size)
    with path.open("rb") as file:
        image = _open(file, kind)
        animated = getattr(image, "is_animated", False)
    if image.info.get("Software") == PICTURE_MARK:
        raise WrongKindError("this is a picture that radedge drew, not a scan. Give the original image.")
    notes = ("The file holds several pictures; only the first is read.",) if animated else ()
    return ImageFile(1, [image.size].__getitem__, partial(_decode, path, kind), notes)


def _open(file: IO[bytes], kind: ImageKind) -> Image.Image:
    try:
        image = Image.open(file, formats=[kind])
    except Image.DecompressionBombError:
        raise too_large(f"more than {MAX_PIXELS:,}") from None
    check_size(*image.size)
    return image


def _decode(path: Path, kind: ImageKind, index: int) -> Samples:
    data = path.read_bytes()
    decode = partial(_pixels, kind)
    if kind == "JPEG":
        return Samples(jpeg.decode_whole(data, decode))
    if kind == "PNG":
        _open(io.BytesIO(data), kind).verify()  # loading alone skips the checksums of the pixels
        if data[24] == 16 and data[25] != 0:  # IHDR's depth and colour type
            return Samples(_deep_png(data))
    return Samples(decode(data))


def _pixels(kind: ImageKind, data: bytes) -> NDArray[Any]:
    return full_depth(_open(io.BytesIO(data), kind))


def _deep_png(data: bytes) -> NDArray[Any]:
    """Pillow keeps only the high byte of 16-bit colour, and a 12-bit picture would come out black."""
    import imagecodecs

    samples = np.atleast_3d(imagecodecs.png_decode(data))
    return samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]


# Pillow's weights. They sum to 2**16, so three equal channels give their own value.
_LUMA = np.array([19595, 38470, 7471], np.uint32)


def image_volume(source: str, image: ImageFile, pages: Sequence[int]) -> Volume:
    """Call it inside ``reading``."""
    size = image.size(pages[0])
    check_volume(len(pages), *size)
    if odd := next((page for page in pages[1:] if image.size(page) != size), None):
        raise InputError(f"frame {odd} differs in size from frame 0, so this is no volume. Split the pages.")
    return plain_volume(source, len(pages), partial(_page, source, image, pages), image.notes)


def plain_volume(
    source: str | None, count: int, decode: Callable[[int], Stored], notes: tuple[str, ...] = ()
) -> Volume:
    """A volume that has no header: slices are in order, and are shown from least to greatest."""
    return Volume(source, tuple(range(count)), decode, lambda index: stretch(decode(index)), notes=notes)


def _page(source: str, image: ImageFile, pages: Sequence[int], index: int) -> Stored:
    with reading_frame(source, pages[index]):
        return _grey(image.decode(pages[index]))


def _grey(samples: Samples) -> Stored:
    values = samples.values
    if values.dtype.kind != "u" or values.itemsize > 2:
        values = _fitted(values)
    if values.ndim == 3 and values.dtype == np.uint8:
        values = np.asarray(Image.fromarray(values).convert("L"))
    elif values.ndim == 3:
        values = (values @ _LUMA + 0x8000) >> 16
    grey: Stored = np.require(values, np.uint16, ["C", "W"])
    return ~grey if samples.inverted else grey


def _fitted(values: NDArray[Any]) -> Stored:
    """Signed, 32-bit and floating-point values. Whole numbers are only shifted, if they then fit."""
    wide = values.astype(np.float64)
    if not np.isfinite(wide).all():
        raise InputError("some pixels are NaN or infinite. Save the image with 8 or 16 bits.")
    wide -= wide.min()
    if wide.max() > 0xFFFF or (wide % 1).any():
        wide *= 0xFFFF / wide.max()
    return np.asarray(np.rint(wide), np.uint16)


@dataclass(frozen=True)
class ImageFrame(Frame):
    """A frame of an image file, which the tomosynthesis model reads at its full depth."""

    image: ImageFile | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Frames(Sequence[Frame]):
    """Holds no pixels and no open file, so it needs no closing and any thread may use it."""

    source: str
    length: int
    decode: Callable[[int], Pixels] = field(repr=False)
    region: Box | None = None
    notes: tuple[str, ...] = ()
    interval: float | None = None
    """Mean seconds from one frame to the next, where the header gives it."""
    image: ImageFile | None = field(default=None, repr=False)
    identity: Identity = field(default=Identity(), repr=False)

    def __len__(self) -> int:
        return self.length

    @overload
    def __getitem__(self, index: int) -> Frame: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Frame]: ...

    def __getitem__(self, index: int | slice) -> Frame | Sequence[Frame]:
        if isinstance(index, slice):
            return [self[each] for each in range(self.length)[index]]
        index = range(self.length)[index]
        parts = self.source, index, partial(self._pixels, index), self.region, self.notes
        return ImageFrame(*parts, image=self.image) if self.image else Frame(*parts)

    def _pixels(self, index: int) -> Pixels:
        with reading(self.source, f"frame {index}" if self.length > 1 else "the image"):
            return self.decode(index)
