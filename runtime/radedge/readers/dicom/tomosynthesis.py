"""Tomosynthesis DICOM files as volumes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import TypeVar

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset

from radedge.core.contrast import Span, look_up, span_of, stretch
from radedge.core.frames import Pixels
from radedge.core.volumes import DECODERS, Codestreams, Identity, Stored, Volume
from radedge.errors import InputError, WrongKindError
from radedge.readers.dicom import placement
from radedge.readers.dicom.display import Rescale, Voi, inverted, read_table, read_window
from radedge.readers.dicom.header import SECONDARY_CAPTURE, Header, describe, is_own, number, remedy_for, word
from radedge.readers.dicom.placement import image_type, is_single
from radedge.readers.dicom.stored import Encoding, Values, codestream, decode_samples, locate
from radedge.readers.faults import VOLUME_REMEDY, check_volume, damaged, reading_frame
from radedge.readers.jpeg import check_jpeg_2000, check_lossless_jpeg
from radedge.system.cores import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Stack:
    """The slices of a file or of a series. It keeps nothing else of their headers."""

    source: str
    layers: tuple[StoredSlice, ...]
    depths: tuple[int, ...]
    laterality: str | None
    identity: Identity = field(repr=False)
    notes: tuple[str, ...]

    @property
    def size(self) -> tuple[int, int]:
        return self.layers[0].encoding.columns, self.layers[0].encoding.rows

    def volume(self) -> Volume:
        threads = max(1, usable_cores() // min(DECODERS, len(self.layers)))
        largest = self.layers[0].largest
        direct = all(layer.direct and layer.largest == largest for layer in self.layers)
        codestreams = Codestreams(
            partial(self._on_layer, StoredSlice.data),
            largest,
            self.size[::-1],
            self._shades,
        )
        return Volume(
            self.source,
            self.depths,
            partial(self._on_layer, partial(StoredSlice.decode, threads=threads)),
            partial(self._on_layer, partial(StoredSlice.display, threads=threads)),
            self.laterality,
            self.identity,
            self.notes,
            codestreams if direct else None,
        )

    def _shades(self, index: int, span: Span) -> Pixels:
        return self._on_layer(partial(StoredSlice.shades, span=span), index)

    def _on_layer(self, action: Callable[[StoredSlice], T], index: int) -> T:
        layer = self.layers[index]
        source = self.source if layer.source == self.source else f"{self.source} (slice in {layer.source})"
        with reading_frame(source, index):
            return action(layer)


def read_stack(source: str, header: Header) -> Stack:
    dataset = header.dataset
    check_volume(*(int(number(dataset, name) or 1) for name in ("NumberOfFrames", "Columns", "Rows")))
    encoding, count, fetch = locate(header)
    _check_whole(header, encoding, count)
    groups, invert = placement.Groups(dataset), inverted(dataset)
    layers = tuple(
        StoredSlice(
            source,
            partial(fetch, frame),
            encoding,
            invert,
            Rescale.read(groups.places(frame, "PixelValueTransformationSequence")[0]),
            _voi(groups, frame, encoding),
        )
        for frame in range(count)
    )
    notes = []
    if count == 1:
        notes.append("The file holds a single slice, which is screened as a volume of one.")
    if len(groups.per_frame) not in (0, count):
        notes.append(f"The header describes {len(groups.per_frame)} frames, but the file has {count}.")
    side, identity = placement.laterality(dataset), placement.identity(dataset)
    return Stack(source, layers, groups.depths(count), side, identity, tuple(notes))


def _check_whole(header: Header, encoding: Encoding, count: int) -> None:
    if not encoding.photometric.startswith("MONOCHROME") or encoding.bits_allocated > 16:
        raise InputError(
            f"the slices are {encoding.photometric} of {encoding.bits_allocated} bits. Export them as grey "
            "of 8 or 16 bits."
        )
    if header.pixel_data and not encoding.compressed:
        # One spare byte makes the length even. With more, the frames would be cut in the wrong places.
        length, needed = header.pixel_data.length, count * encoding.native_size
        if length > needed + 1:
            raise damaged(f"the header's {count} frames take {needed:,} bytes, but there are {length:,}")
    dataset = header.dataset
    if count > 1 and word(dataset, "ConcatenationUID") and number(dataset, "InConcatenationTotalNumber") != 1:
        raise InputError("this is one part of a volume that was split between files. Export it as one file.")


def _voi(groups: placement.Groups, frame: int, encoding: Encoding) -> Voi | None:
    for place in groups.places(frame, "FrameVOILUTSequence"):
        if voi := read_window(place) or read_table(place, encoding.big_endian):
            return voi
    return None


_LOSSLESS_JPEG = (uid.JPEGLossless, uid.JPEGLosslessSV1)
_LOSSLESS_2000 = (uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL)
LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)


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
_MARKS = {"TOMOSYNTHESIS", "TOMO", "VOLUME"}
_HOLOGIC_GROUP = 0x7E01

_RECONSTRUCTED = "Give the reconstructed slices of the same view."
_REMEDIES = {
    Kind.PROJECTIONS: _RECONSTRUCTED,
    Kind.HOLOGIC_PROJECTIONS: _RECONSTRUCTED,
    Kind.SYNTHETIC: _RECONSTRUCTED,
    Kind.HOLOGIC: "Export it from the scanner or the archive as Breast Tomosynthesis Image Storage.",
}


def kind_of(header: Header) -> Kind:
    dataset, sop_class = header.dataset, header.sop_class
    if sop_class in _PROJECTIONS:
        return Kind.PROJECTIONS
    own = sop_class in (uid.BreastTomosynthesisImageStorage, _MAMMOGRAM, _RAW_MAMMOGRAM)
    if is_own(header) or (not own and word(dataset, "Modality") != "MG"):
        return Kind.OTHER
    types = image_type(dataset)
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
        return Kind.UNMARKED if is_single(dataset) else Kind.OTHER
    return Kind.MAMMOGRAM if own else Kind.OTHER


def may_hold_slices(header: Header) -> bool:
    """Judged by the class alone, which even a truncated header gives."""
    return header.sop_class == uid.BreastTomosynthesisImageStorage or header.sop_class in _BORROWED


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
