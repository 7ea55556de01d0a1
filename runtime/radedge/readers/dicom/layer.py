"""One stored tomosynthesis slice: its checked values, and how a viewer shows them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pydicom import uid

from radedge.contrast import Span, look_up, span_of, stretch
from radedge.frames import Pixels
from radedge.readers.dicom.stored import Encoding, Values, codestream, decode_samples
from radedge.readers.dicom.voi import Rescale, Voi
from radedge.readers.faults import damaged
from radedge.readers.integrity import check_jpeg_2000, check_lossless_jpeg
from radedge.volumes import Stored

_LOSSLESS_JPEG = (uid.JPEGLossless, uid.JPEGLosslessSV1)
_LOSSLESS_2000 = (uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL)
LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)


@dataclass(frozen=True)
class Layer:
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
