"""Tomosynthesis DICOM files as volumes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from radedge.contrast import Span
from radedge.errors import InputError
from radedge.frames import Pixels
from radedge.readers.dicom import placement
from radedge.readers.dicom.frame_bytes import locate
from radedge.readers.dicom.header import Header
from radedge.readers.dicom.layer import Layer
from radedge.readers.dicom.stored import Encoding
from radedge.readers.dicom.values import number, word
from radedge.readers.dicom.voi import Rescale, Voi, inverted, read_table, read_window
from radedge.readers.faults import check_volume, damaged, reading_frame
from radedge.volumes import DECODERS, Codestreams, Identity, Volume, usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Stack:
    """The slices of a file or of a series. It keeps nothing else of their headers."""

    source: str
    layers: tuple[Layer, ...]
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
            partial(self._on_layer, Layer.data),
            largest,
            self.size[::-1],
            self._shades,
        )
        return Volume(
            self.source,
            self.depths,
            partial(self._on_layer, partial(Layer.decode, threads=threads)),
            partial(self._on_layer, partial(Layer.display, threads=threads)),
            self.laterality,
            self.identity,
            self.notes,
            codestreams if direct else None,
        )

    def _shades(self, index: int, span: Span) -> Pixels:
        return self._on_layer(partial(Layer.shades, span=span), index)

    def _on_layer(self, action: Callable[[Layer], T], index: int) -> T:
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
        Layer(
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
