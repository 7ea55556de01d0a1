"""A presentation state that draws a volume's findings on its own frames, as they are stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from highdicom import VOILUT, ModalityLUTTransformation, PresentationLUTTransformation, pr
from highdicom.color import CIELabColor
from highdicom.pr import SoftcopyVOILUTTransformation
from pydicom import uid
from pydicom.dataset import Dataset

from radedge.core.findings import Finding, Screening
from radedge.core.volumes import Volume
from radedge.outputs.dicom.context import ResultContext
from radedge.outputs.dicom.report import outline
from radedge.outputs.dicom.source import Source, one_line
from radedge.readers.dicom.display import Rescale, inverted, read_table, read_window
from radedge.readers.dicom.header import number, word
from radedge.readers.dicom.placement import Groups


def build_presentation(context: ResultContext, result: Screening, volume: Volume) -> Dataset:
    source = context.source
    best = pr.GraphicLayer("FINDINGS", 2, "Each finding on its best slice", CIELabColor(87, 0, 75))
    others = pr.GraphicLayer("EXTENT", 1, "Its other slices", CIELabColor(73, -10, -41))
    notice = pr.GraphicLayer("NOTICE", 3, "What the results are for", CIELabColor(80, 14, 72))
    band = pr.TextObject(context.caution, "DISPLAY", bounding_box=(0.02, 0.9, 0.98, 0.99))
    annotations = [pr.GraphicAnnotation(source.images[:1], notice, text_objects=[band])]
    for rank, finding in enumerate(result.findings, 1):
        name = f"Finding {rank}"
        box = pr.GraphicObject(
            "POLYLINE", outline(finding.box), "PIXEL", tracking_id=name, tracking_uid=context.uid(name)
        )
        # The anchor is on the side that has more room.
        x = finding.box.x1 if finding.box.x0 + finding.box.x1 < result.shape[1] else finding.box.x0
        text = f"{rank}: {finding.headline}"
        label = pr.TextObject(one_line(text), "PIXEL", anchor_point=(float(x), float(finding.box.y1)))
        for layer, slices, texts in (
            (best, [finding.slice], [label]),
            (others, other_slices(finding, volume.depths), None),
        ):
            if slices:
                drawn = pr.GraphicAnnotation(source.images[:1], layer, None, None, [box], texts)
                drawn.add_new("ReferencedImageSequence", "SQ", source.references(slices))
                annotations.append(drawn)
    rescale, windows = windows_of(source, volume, result.findings[0].slice)
    shape = "INVERSE" if inverted(source.dataset) else "IDENTITY"
    state = pr.GrayscaleSoftcopyPresentationState(
        source.images,
        device_serial_number=context.origin.bundle_hash[:16],
        content_label="RADEDGE",
        content_description=one_line(context.origin.notice or context.caution),
        graphic_annotations=annotations,
        graphic_layers=[others, best, notice],
        modality_lut_transformation=rescale,
        voi_lut_transformations=windows,
        presentation_lut_transformation=PresentationLUTTransformation(presentation_lut_shape=shape),
        **context.arguments("boxes", 1),
    )
    del state.GraphicAnnotationSequence[0].ReferencedImageSequence  # So the notice is on every image.
    return context.finish(state)


def other_slices(finding: Finding, depths: Sequence[int]) -> list[int]:
    """Where else it was seen. Empty if frames are stored out of order, as its range then spans others."""
    in_order = list(depths) in (sorted(depths), sorted(depths, reverse=True))
    return [index for index in range(*finding.slice_range) if in_order and index != finding.slice]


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
