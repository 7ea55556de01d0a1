"""A presentation state replaces its images' grey scale, so it has to carry theirs (PS3.4, N.2)."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from highdicom import VOILUT, ModalityLUTTransformation
from highdicom.pr import SoftcopyVOILUTTransformation
from pydicom import uid

from radedge.outputs.dicom.source import Source
from radedge.readers.dicom.placement import Groups
from radedge.readers.dicom.values import number, word
from radedge.readers.dicom.voi import Rescale, inverted, read_table, read_window
from radedge.volumes import Volume


class _Window(NamedTuple):
    centre: float
    width: float
    function: str = "LINEAR"


def windows_of(
    source: Source, volume: Volume, typical: int
) -> tuple[ModalityLUTTransformation, list[SoftcopyVOILUTTransformation]]:
    """What ``volume.display`` applies. Slices with no window get the range of the ``typical`` one."""
    common = _rescale(source, 0)  # The state has room for only one, so other slices' windows are moved.
    sharing: defaultdict[_Window | bytes | None, list[int]] = defaultdict(list)
    for index in range(len(volume)):
        sharing[_grey_scale(source, index, common)].append(index)
    windows = []
    for scale, slices in sharing.items():
        if isinstance(scale, bytes):
            window = SoftcopyVOILUTTransformation(voi_luts=[VOILUT(0, np.frombuffer(scale, np.uint16))])
        else:
            centre, width, function = scale or _range(source, volume, typical, common)
            named = None if function == "LINEAR" else function
            window = SoftcopyVOILUTTransformation(centre, width, voi_lut_function=named)
        if len(sharing) > 1:
            window.add_new("ReferencedImageSequence", "SQ", source.references(slices))
        windows.append(window)
    return ModalityLUTTransformation(float(common.intercept), float(common.slope), "US"), windows


def _rescale(source: Source, index: int) -> Rescale:
    file, frame = source.locate(index)
    return Rescale.read(
        Groups(source.headers[file].dataset).places(frame, "PixelValueTransformationSequence")[0]
    )


def _grey_scale(source: Source, index: int, common: Rescale) -> _Window | bytes | None:
    """A window, or the 16-bit entries of a table that starts at 0."""
    file, frame = source.locate(index)
    header, own = source.headers[file], _rescale(source, index)
    gain = common.slope / own.slope
    for place in Groups(header.dataset).places(frame, "FrameVOILUTSequence"):
        if read_window(place):
            centre, width = (number(place, name) or 0 for name in ("WindowCenter", "WindowWidth"))
            function = word(place, "VOILUTFunction")
            return _Window(
                (centre - own.intercept) * gain + common.intercept,
                width * abs(gain),
                function if function in ("SIGMOID", "LINEAR_EXACT") else "LINEAR",
            )
        if table := read_table(place, header.syntax == uid.ExplicitVRBigEndian):
            count = int(np.clip(common.apply(np.array(1 << _bits(source))), 2, 1 << 16))
            shown = table((np.arange(count) - common.intercept) / gain + own.intercept)
            return (shown.astype(np.uint16) * 257).tobytes()
    return None


def _range(source: Source, volume: Volume, index: int, common: Rescale) -> _Window:
    values, bits = volume.decode(index), _bits(source)
    ends = np.array([values.min(), values.max()], np.int64)
    if inverted(source.dataset):
        ends = (1 << bits) - 1 - ends
    if number(source.dataset, "PixelRepresentation"):
        ends -= 1 << (bits - 1)
    low, high = sorted(common.apply(ends).tolist())
    return _Window((low + high + 1) / 2, high - low + 1)


def _bits(source: Source) -> int:
    return int(number(source.dataset, "BitsStored") or number(source.dataset, "BitsAllocated") or 16)
