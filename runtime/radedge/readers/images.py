"""Image files at their full depth, and the lazy sequence of frames that every reader gives."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.core.contrast import stretch
from radedge.core.frames import MAX_PIXELS, PICTURE_MARK, Frame, Pixels, SourceFile
from radedge.core.geometry import Box
from radedge.core.volumes import Identity, Stored, Volume
from radedge.errors import InputError, WrongKindError
from radedge.readers import clips, jpeg, tiff
from radedge.readers.faults import (
    VOLUME_REMEDY,
    check_bytes,
    check_size,
    check_volume,
    damaged,
    reading,
    reading_frame,
    too_large,
)
from radedge.readers.pixels import (
    DEPTH_NOTE,
    Layout,
    Pictures,
    Samples,
    full_depth,
    orientation_of,
    pixel_aspect,
    sampled_histogram,
)

if TYPE_CHECKING:
    from radedge.readers.dicom.header import Header


_CLIP_KINDS = {"video": "a video", "GIF": "a GIF image", "WEBP": "a WebP image"}
# Pillow's weights. They sum to 2**16, so three equal channels give their own value.
_LUMA = np.array([19595, 38470, 7471], np.uint32)


@dataclass(frozen=True)
class ImageFile:
    """An image or a clip that is not DICOM. Use it inside ``reading``."""

    file: SourceFile
    kind: str
    """As ``identify`` gives it."""
    scan: Callable[[], Pictures]

    @cached_property
    def pictures(self) -> Pictures:
        return self.scan()

    def frames(self, source: str) -> Frames:
        layouts, decode, notes, times, deep = self.pictures
        others = sampled_histogram(len(layouts), lambda index: decode(index).values)
        return Frames(
            source,
            layouts,
            lambda index: decode(index).narrow(others),
            (self.file,),
            notes=(*notes, DEPTH_NOTE) if deep else notes,
            times=times,
            image=self,
        )

    def volume(self, source: str, page: int | None = None) -> Volume:
        """One page or all, as slices in their stored pixels."""
        if self.kind in _CLIP_KINDS:
            raise WrongKindError(f"this is {_CLIP_KINDS[self.kind]}. {VOLUME_REMEDY}")
        sizes = [layout[:2] for layout in self.pictures.layouts]
        pages = range(len(sizes)) if page is None else [page]
        check_volume(len(pages), *sizes[pages[0]])
        if odd := next((each for each in pages if sizes[each] != sizes[pages[0]]), None):
            raise InputError(
                f"frame {odd} differs in size from frame 0, so this is no volume. Split the pages."
            )

        def decode(index: int) -> Stored:
            with reading_frame(source, pages[index]):
                return _grey(self.pictures.decode(pages[index]))

        return replace(
            plain_volume(source, len(pages), decode), notes=self.pictures.notes, files=(self.file,)
        )


@dataclass(frozen=True)
class ImageFrame(Frame):
    """A frame of an image file, which the tomosynthesis model reads at its full depth."""

    image: ImageFile | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Frames(Sequence[Frame]):
    """Holds no open file, so it needs no closing. Any thread may use it."""

    source: str
    layouts: Sequence[Layout] = field(repr=False)
    decode: Callable[[int], Pixels] = field(repr=False)
    """A frame before it is turned for display."""
    files: tuple[SourceFile, ...] = field(default=(), repr=False)
    """The one file, as it was read."""
    headers: tuple[Header, ...] = field(default=(), repr=False)
    """Its header, if it is DICOM."""
    region: Box | None = None
    panes: tuple[Box, ...] = ()
    anatomy: str | None = None
    notes: tuple[str, ...] = ()
    times: Sequence[float] = field(default=(), repr=False)
    """Each frame's, in seconds from the first. Empty if the file gives none."""
    image: ImageFile | None = field(default=None, repr=False)
    identity: Identity = field(default=Identity(), repr=False)

    @property
    def interval(self) -> float | None:
        """Mean seconds from one frame to the next."""
        return self.times[-1] / (len(self) - 1) if len(self.times) > 1 else None

    def __len__(self) -> int:
        return len(self.layouts)

    @overload
    def __getitem__(self, index: int) -> Frame: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Frame]: ...

    def __getitem__(self, index: int | slice) -> Frame | Sequence[Frame]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        _, _, orientation, aspect = self.layouts[index]
        make: Callable[..., Frame] = partial(ImageFrame, image=self.image) if self.image else Frame
        return make(
            self.source,
            index,
            partial(self._displayed, index),
            self.region,
            self.notes,
            panes=self.panes,
            aspect=1 / aspect if orientation.transposed else aspect,
            orientation=orientation,
            anatomy=self.anatomy,
            time=self.times[index] if self.times else None,
        )

    def _displayed(self, index: int) -> Pixels:
        with reading(self.source, f"frame {index}" if len(self) > 1 else "the image"):
            return np.ascontiguousarray(self.layouts[index].orientation.displayed(self.decode(index)))


def plain_volume(source: str | None, count: int, decode: Callable[[int], Stored]) -> Volume:
    """A volume that has no header: slices are in order, and are shown from least to greatest."""
    return Volume(source, tuple(range(count)), decode, lambda index: stretch(decode(index)))


def read_image(file: SourceFile, kind: str) -> ImageFile:
    if kind in ("TIFF", "video"):
        return ImageFile(file, kind, partial(tiff.read_tiff if kind == "TIFF" else clips.read_video, file))
    if kind in ("GIF", "WEBP"):
        return ImageFile(file, kind, partial(_read_by_pillow, file, kind))
    pictures = _read_by_pillow(file, kind)  # At once, so that a walk passes over radedge's own pictures.
    return ImageFile(file, kind, lambda: pictures)


def _read_by_pillow(file: SourceFile, kind: str) -> Pictures:
    check_bytes(file.stamp.size)
    with file.open() as stream:
        head = stream.read(26)
        image = _open(stream, kind)
        if image.info.get("Software") == PICTURE_MARK or image.info.get("comment") == PICTURE_MARK.encode():
            raise WrongKindError("this is a picture that radedge drew, not a scan. Give the original image.")
        several = getattr(image, "is_animated", False)
        if kind == "PNG":
            _find_late_exif(stream, image)
        if not _has_its_end(stream, kind):
            raise damaged("the file is truncated")
    across, down = (
        image.info.get("jfif_density") or image.info.get("aspect") or image.info.get("dpi") or (1, 1)
    )
    layout = Layout(*image.size, orientation_of(image), pixel_aspect(float(across), float(down)))
    if several and kind != "JPEG":
        return clips.read_animation(file, kind, layout)
    notes = ("The file holds several pictures; only the first is read.",) if several else ()
    return Pictures([layout], partial(_decode, file, kind), notes, deep=kind == "PNG" and head[24] == 16)


def _find_late_exif(stream: IO[bytes], image: Image.Image) -> None:
    """Some programs write it after a PNG's pixels, where Pillow only finds it by decoding them."""
    stream.seek(8)
    while len(head := stream.read(8)) == 8 and head[4:].isalpha() and head[4:] != b"IEND":
        length = int.from_bytes(head[:4], "big")
        if head[4:] == b"eXIf":
            image.info["exif"] = stream.read(min(length, 1 << 20))
            return
        stream.seek(length + 4, io.SEEK_CUR)


def _has_its_end(stream: IO[bytes], kind: str) -> bool:
    """GIF and WebP have no count of frames, so one that stops early would pass for a shorter one."""
    size = stream.seek(0, io.SEEK_END)
    if kind == "GIF":
        stream.seek(max(size - 4096, 0))
        return stream.read().rstrip(b"\0\r\n").endswith(b"\0;")
    if kind == "WEBP":
        stream.seek(4)
        end = 8 + int.from_bytes(stream.read(8)[:4], "little")
        while stream.tell() < end:
            name, length = struct.unpack("<4sI", stream.read(8))
            if not name.strip().isalnum():
                return False
            stream.seek(length + length % 2, io.SEEK_CUR)
    return True


def _open(file: IO[bytes], kind: str) -> Image.Image:
    try:
        image = Image.open(file, formats=[kind])
    except Image.DecompressionBombError:
        raise too_large(f"more than {MAX_PIXELS:,}") from None
    check_size(*image.size)
    return image


def _decode(file: SourceFile, kind: str, index: int) -> Samples:
    with file.open() as stream:
        data = stream.read()
    decode = partial(_pixels, kind)
    if kind == "JPEG":
        return Samples(jpeg.decode_whole(data, decode))
    if kind == "PNG":
        _open(io.BytesIO(data), kind).verify()  # loading alone skips the checksums of the pixels
        if data[24] == 16 and data[25] != 0:  # IHDR's depth and colour type
            return Samples(_deep_png(data))
    return Samples(decode(data))


def _pixels(kind: str, data: bytes) -> NDArray[Any]:
    return full_depth(_open(io.BytesIO(data), kind))


def _deep_png(data: bytes) -> NDArray[Any]:
    """Pillow keeps only the high byte of 16-bit colour, and a 12-bit picture would come out black."""
    import imagecodecs

    samples = np.atleast_3d(imagecodecs.png_decode(data))
    return samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]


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
