"""PNG, JPEG, BMP and TIFF files, at their full depth."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.errors import WrongKindError
from radedge.frames import MAX_PIXELS, PICTURE_MARK, Pixels
from radedge.readers import jpeg, tiff
from radedge.readers.depth import Samples
from radedge.readers.faults import check_bytes, check_size, too_large
from radedge.readers.kinds import ImageKind
from radedge.readers.pillow import full_depth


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
