"""Tomosynthesis DICOM files as volumes, told from the other things that a mammography unit stores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import TypeVar

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset

from radedge.core.contrast import Span, look_up, span_of, stretch
from radedge.core.frames import Pixels, SourceFile
from radedge.core.volumes import DECODERS, Codestreams, Identity, Stored, Volume
from radedge.errors import InputError, WrongKindError
from radedge.readers.dicom import placement
from radedge.readers.dicom.display import Rescale, Voi, inverted, read_voi
from radedge.readers.dicom.frame_index import FrameIndex
from radedge.readers.dicom.header import SECONDARY_CAPTURE, Header, describe, is_own, number, remedy_for, word
from radedge.readers.dicom.stored import JPEG_XL, VIDEO, Encoding, Values, codestream, decode_samples
from radedge.readers.faults import VOLUME_REMEDY, check_volume, damaged, reading_frame
from radedge.readers.jpeg import check_jpeg_2000, check_lossless_jpeg, halved_jpeg_2000
from radedge.system.cores import usable_cores

T = TypeVar("T")

LOSSY = frozenset(
    {
        uid.JPEGBaseline8Bit,
        uid.JPEGExtended12Bit,
        uid.JPEGLSNearLossless,
        uid.JPEG2000,
        uid.JPEG2000MC,
        uid.HTJ2K,
        *JPEG_XL[1:],
        *VIDEO,
    }
)
_LOSSLESS_JPEG = (uid.JPEGLossless, uid.JPEGLosslessSV1)
_LOSSLESS_2000 = (uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL)


class Kind(Enum):
    SLICES = "breast tomosynthesis"
    PROJECTIONS = "tomosynthesis projection data"
    SYNTHETIC = "a synthetic 2D view"
    HOLOGIC_PROJECTIONS = "tomosynthesis projection data in Hologic's private SCO format"
    HOLOGIC = "tomosynthesis in Hologic's private SCO format"
    MAMMOGRAM = "a plain mammogram for processing"
    UNMARKED = "a plain mammogram"
    """Or one slice of a series that only shows its nature by a run of positions."""
    OTHER = ""


_PROJECTIONS = {
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
}
_MAMMOGRAM = uid.DigitalMammographyXRayImageStorageForPresentation
_RAW_MAMMOGRAM = uid.DigitalMammographyXRayImageStorageForProcessing
# Archives that lack the tomosynthesis class are sent slices in these, with Modality MG.
_BORROWED = {_MAMMOGRAM, uid.CTImageStorage, *SECONDARY_CAPTURE}
SOP_CLASSES = frozenset({uid.BreastTomosynthesisImageStorage, *_BORROWED})
_MARKS = {"TOMOSYNTHESIS", "TOMO", "VOLUME"}
_HOLOGIC_GROUP = 0x7E01

_RECONSTRUCTED = "Give the reconstructed slices of the same view."
_REMEDIES = {
    Kind.PROJECTIONS: _RECONSTRUCTED,
    Kind.HOLOGIC_PROJECTIONS: _RECONSTRUCTED,
    Kind.SYNTHETIC: _RECONSTRUCTED,
    Kind.HOLOGIC: "Export it from the scanner or the archive as Breast Tomosynthesis Image Storage.",
}


@dataclass(frozen=True)
class Stack:
    """The slices of a file or of a series."""

    source: str
    slices: tuple[StoredSlice, ...]
    depths: tuple[int, ...]
    laterality: str | None
    identity: Identity = field(repr=False)
    notes: tuple[str, ...]
    padding: tuple[int, int] | None
    files: tuple[SourceFile, ...]
    headers: tuple[Header, ...]

    @property
    def size(self) -> tuple[int, int]:
        return self.slices[0].encoding.columns, self.slices[0].encoding.rows

    def volume(self) -> Volume:
        threads = max(1, usable_cores() // min(DECODERS, len(self.slices)))
        largest = self.slices[0].largest
        direct = all(stored.direct and stored.largest == largest for stored in self.slices)
        codestreams = Codestreams(
            partial(self._on_slice, StoredSlice.data),
            largest,
            self.size[::-1],
            self._shades,
            partial(self._on_slice, partial(StoredSlice.halved, threads=threads)),
        )
        return Volume(
            self.source,
            self.depths,
            partial(self._on_slice, partial(StoredSlice.decode, threads=threads)),
            partial(self._on_slice, partial(StoredSlice.display, threads=threads)),
            self.laterality,
            self.identity,
            self.notes,
            codestreams if direct else None,
            padding=self.padding,
            files=self.files,
            headers=self.headers,
            shades=self._shades,
        )

    def _shades(self, index: int, span: Span) -> Pixels:
        return self._on_slice(partial(StoredSlice.shades, span=span), index)

    def _on_slice(self, action: Callable[[StoredSlice], T], index: int) -> T:
        stored = self.slices[index]
        source = self.source if stored.source == self.source else f"{self.source} (slice in {stored.source})"
        with reading_frame(source, index):
            return action(stored)


@dataclass(frozen=True)
class StoredSlice:
    source: str
    fetch: Callable[[], bytes]
    encoding: Encoding
    inverted: bool
    rescale: Rescale
    voi: Voi | None

    @property
    def largest(self) -> int:
        return (1 << self.encoding.bits_stored) - 1

    @property
    def offset(self) -> int:
        return 1 << (self.encoding.bits_stored - 1) if self.encoding.signed else 0

    @property
    def direct(self) -> bool:
        """Whether any JPEG 2000 decoder gives the slice's values, with no further step."""
        encoding = self.encoding
        plain = encoding.bits_allocated == 16 and not encoding.signed and not self.inverted
        return plain and encoding.syntax in _LOSSLESS_2000

    def data(self) -> bytes:
        data = self.fetch()
        if self.encoding.syntax in uid.JPEG2000TransferSyntaxes:
            data = codestream(data, self.encoding)
            check_jpeg_2000(data)
        return data

    def decode(self, threads: int) -> Stored:
        data = self.data()
        samples = decode_samples(data, self.encoding, threads)
        if self.encoding.syntax in _LOSSLESS_JPEG:
            check_lossless_jpeg(data, samples)
        values = self._in_range(samples)
        if self.offset:  # Codecs differ on whether they extend the sign; the mask serves both.
            values += self.offset
            values &= self.largest
        if self.inverted:
            values ^= self.largest
        return values

    def halved(self, threads: int) -> Stored | None:
        """Of a ``direct`` slice. All its bytes are checked, though most are not decoded."""
        if (data := halved_jpeg_2000(self.data())) is None:
            return None
        rows, columns = (-(-side // 2) for side in (self.encoding.rows, self.encoding.columns))
        samples = decode_samples(data, replace(self.encoding, rows=rows, columns=columns), threads)
        # The wavelet overshoots a little beside a saturated spot. More than that may be damage.
        if samples.dtype != np.uint16 or samples.max() > self.largest + self.largest // 4:
            return None
        return np.minimum(samples, self.largest).astype(np.uint16, copy=False)

    def display(self, threads: int) -> Pixels:
        values = self.decode(threads)
        return look_up(self.shades(span_of(values)), values)

    def shades(self, span: Span) -> Pixels:
        """The grey level that is shown for each value, in a slice of this least and largest value."""
        levels = np.arange(self.largest + 1)
        if self.voi is None:
            return stretch(levels[None], span).ravel()
        # Windows are given in stored values, and come before the inversion.
        table = self.voi(self.rescale.apply(levels - self.offset))
        return ~table[::-1] if self.inverted else table

    def _in_range(self, samples: Values) -> Stored:
        """Values beyond Bits Stored are often the only trace of damage, so they are never masked off."""
        values: Stored = np.require(samples, np.uint16, ["C", "W"])
        if self.encoding.bits_stored == 16:
            return values
        signed = values.view(np.int16) if self.offset else values
        low, high = int(signed.min()) if self.offset else 0, int(signed.max())
        lossy = self.encoding.syntax in LOSSY
        overshoot = self.largest if lossy else 0
        if low < -self.offset - overshoot or high > self.largest + overshoot:
            raise damaged(
                f"the pixel data is corrupt: it holds {low if low < -self.offset else high}, which does not "
                f"fit the header's {self.encoding.bits_stored} bits"
            )
        top = self.largest - (self.offset if samples.dtype.kind == "i" else 0)
        if lossy and (low < -self.offset or high > top):
            np.clip(signed, -self.offset, top, out=signed)
        return values


def read_stack(source: str, header: Header, *, for_pixels: bool = True) -> Stack:
    """Discovery does without ``for_pixels``. It then neither looks for the frames nor keeps the header."""
    dataset = header.dataset
    check_volume(*(int(number(dataset, name) or 1) for name in ("NumberOfFrames", "Columns", "Rows")))
    index = FrameIndex(header)
    encoding, count = index.encoding, index.count
    _check_supported(dataset, encoding, count)
    if for_pixels:
        index.build()
    groups, invert = placement.Groups(dataset), inverted(dataset)
    slices = tuple(
        StoredSlice(
            source,
            partial(index.fetch, frame),
            encoding,
            invert,
            *read_voi(groups, frame, encoding.big_endian),
        )
        for frame in range(count)
    )
    notes = []
    if count == 1:
        notes.append("The file holds a single slice, which is screened as a volume of one.")
    if len(groups.per_frame) not in (0, count):
        notes.append(f"The header describes {len(groups.per_frame)} frames, but the file has {count}.")
    side, identity = placement.laterality(dataset), placement.identity(dataset)
    padding, headers = _padding(dataset, slices[0]), (header,) if for_pixels else ()
    return Stack(
        source, slices, groups.depths(count), side, identity, tuple(notes), padding, (header.file,), headers
    )


def kind_of(header: Header) -> Kind:
    dataset, sop_class = header.dataset, header.sop_class
    if sop_class in _PROJECTIONS:
        return Kind.PROJECTIONS
    own = sop_class in (uid.BreastTomosynthesisImageStorage, _MAMMOGRAM, _RAW_MAMMOGRAM)
    if is_own(header) or (not own and word(dataset, "Modality") != "MG"):
        return Kind.OTHER
    types = placement.image_type(dataset)
    if "TOMO_PROJ" in types:
        return Kind.PROJECTIONS
    if "GENERATED_2D" in types:
        return Kind.SYNTHETIC
    if sop_class in SECONDARY_CAPTURE and _hologic(dataset):
        return Kind.HOLOGIC_PROJECTIONS if types[:1] == ("ORIGINAL",) else Kind.HOLOGIC
    if sop_class in (uid.BreastTomosynthesisImageStorage, uid.CTImageStorage):
        return Kind.SLICES
    if sop_class in _BORROWED:
        if _MARKS.intersection(types):
            return Kind.SLICES
        return Kind.UNMARKED if placement.is_single(dataset) else Kind.OTHER
    return Kind.MAMMOGRAM if own else Kind.OTHER


def may_hold_slices(header: Header) -> bool:
    """Judged by the class alone, which even a truncated header gives."""
    return header.sop_class in SOP_CLASSES


def name(header: Header) -> str:
    kind = kind_of(header)
    return describe(header) if kind is Kind.OTHER else f"{kind.value}, stored as {describe(header)}"


def refusal(header: Header) -> WrongKindError:
    remedy = _REMEDIES.get(kind_of(header), remedy_for(header, VOLUME_REMEDY))
    if word(header.dataset, "Modality") == "US" and not is_own(header):
        remedy = "Give it to `radedge classify`."
    return WrongKindError(f"this is {name(header)}, not a readable tomosynthesis volume. {remedy}")


def _hologic(dataset: Dataset) -> bool:
    """The Pixel Data of such a file is only a preview; the images are in this private group."""
    creators = dataset[(_HOLOGIC_GROUP, 0x10) : (_HOLOGIC_GROUP, 0x100)]
    return any("HOLOGIC" in str(creator.value).upper() for creator in creators)


def _check_supported(dataset: Dataset, encoding: Encoding, count: int) -> None:
    if encoding.syntax in VIDEO:
        raise InputError("the slices are stored as video. Export them uncompressed, or as JPEG 2000.")
    if not encoding.photometric.startswith("MONOCHROME") or encoding.bits_allocated > 16:
        raise InputError(
            f"the slices are {encoding.photometric} of {encoding.bits_allocated} bits. Export them as grey "
            "of 8 or 16 bits."
        )
    if count > 1 and word(dataset, "ConcatenationUID") and number(dataset, "InConcatenationTotalNumber") != 1:
        raise InputError("this is one part of a volume that was split between files. Export it as one file.")


def _padding(dataset: Dataset, stored: StoredSlice) -> tuple[int, int] | None:
    """Pixel Padding Value and Range Limit (PS3.3, C.7.5.1.1.2), shifted and inverted as the pixels are."""
    if (value := number(dataset, "PixelPaddingValue")) is None:
        return None
    limit = number(dataset, "PixelPaddingRangeLimit")
    # Writers confuse US and SS here, so only the 16 bits count.
    bits = [int(end) & 0xFFFF for end in (value, value if limit is None else limit)]
    low, high = sorted(end - (0x10000 if stored.offset and end >> 15 else 0) + stored.offset for end in bits)
    low, high = max(low, 0), min(high, stored.largest)
    if low > high:
        return None
    return (stored.largest - high, stored.largest - low) if stored.inverted else (low, high)
