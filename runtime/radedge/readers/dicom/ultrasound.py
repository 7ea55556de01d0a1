"""Ultrasound DICOM files as frames, with what their headers say of regions, shape, time and anatomy."""

from __future__ import annotations

import re
from functools import partial
from itertools import accumulate

from pydicom import uid
from pydicom.dataset import Dataset

from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.volumes import Identity
from radedge.errors import WrongKindError
from radedge.readers.clips import read_video
from radedge.readers.dicom import tomosynthesis
from radedge.readers.dicom.display import Display
from radedge.readers.dicom.frame_index import FrameIndex
from radedge.readers.dicom.header import (
    SECONDARY_CAPTURE,
    Header,
    is_own,
    items,
    number,
    numbers,
    patient_id,
    remedy_for,
    word,
    words,
)
from radedge.readers.dicom.placement import Groups
from radedge.readers.dicom.stored import VIDEO
from radedge.readers.faults import REMEDY, SCREEN_REMEDY, damaged
from radedge.readers.images import Frames
from radedge.readers.pixels import Layout, Pictures, pixel_aspect

_ULTRASOUND = {
    uid.UltrasoundImageStorage,
    uid.UltrasoundMultiFrameImageStorage,
    uid.EnhancedUSVolumeStorage,
    "1.2.840.10008.5.1.4.1.1.6",  # the retired single-frame class
    "1.2.840.10008.5.1.4.1.1.3",  # the retired multi-frame class
}
SOP_CLASSES = frozenset({*_ULTRASOUND, *SECONDARY_CAPTURE})
_TWO_D, _TISSUE, _COLOUR_FLOW, _CENTIMETRES = 1, 1, 2, 3  # PS3.3, C.8.5.5.1
_CORNERS = ("MinX0", "MinY0", "MaxX1", "MaxY1")
_MAX_REGIONS = 64
_NESTED = 0.9  # The share of a region that must lie in a larger one for it to add nothing.

# Words of Body Part Examined, Image Type and code meanings, then SNOMED CT and SNOMED RT codes.
# Those that a breast or a gallbladder study could carry by default, such as CHEST, are left out.
_TERMS = {
    "abdomen": "ABDOMEN ABDOMINAL RETROPERITONEAL RETROPERITONEUM LIVER GALLBLADDER BILEDUCT BILIARY "
    "PANCREAS SPLEEN KIDNEY RENAL ADRENAL STOMACH APPENDIX COLON 818981001 113345001 T-D4000 "
    "28231008 T-63000 10200004 T-62000 64033007 T-71000",
    "breast": "BREAST BREASTS 76752008 T-04000",
    "eye": "EYE ORBIT OPHTHALMIC",
    "fetus": "FETUS FETAL FETALHEART OBSTETRICAL OBSTETRIC OB PLACENTA",
    "head": "HEAD BRAIN SKULL NEONATALHEAD TRANSCRANIAL",
    "heart": "HEART CARDIAC CARDIOLOGY EPICARDIAL INTRACARDIAC TEE TTE 80891009 T-32000",
    "lung": "LUNG PLEURA",
    "musculoskeletal": "MUSCULOSKELETAL MSK SHOULDER ELBOW WRIST HAND FINGER HIP KNEE ANKLE FOOT TENDON",
    "neck": "NECK THYROID PARATHYROID PAROTID 69748006 T-B6000",
    "pelvis": "PELVIS PELVIC GYNECOLOGY GYN ENDOVAGINAL UTERUS OVARY CERVIX BLADDER",
    "prostate": "PROSTATE",
    "scrotum": "SCROTUM SCROTAL TESTIS",
    "vessels": "VASCULAR INTRAVASCULAR CAROTID AORTA ARTERY VEIN",
}
_ANATOMIES = {term: anatomy for anatomy, terms in _TERMS.items() for term in terms.split()}


def is_ultrasound(header: Header) -> bool:
    if header.sop_class not in SECONDARY_CAPTURE:
        return header.sop_class in _ULTRASOUND
    modality = header.dataset.get("Modality")
    if not modality and header.pixel_data is None:
        raise damaged("the DICOM header is truncated")
    return bool(modality == "US") and not is_own(header)


def identity_of(header: Header) -> Identity:
    """Refuses a file of another kind."""
    if not is_ultrasound(header):
        slices = tomosynthesis.kind_of(header) is tomosynthesis.Kind.SLICES
        remedy = SCREEN_REMEDY if slices else remedy_for(header, REMEDY)
        raise WrongKindError(f"this is {tomosynthesis.name(header)}, not an ultrasound image. {remedy}")
    return Identity(patient_id(header.dataset), word(header.dataset, "StudyInstanceUID"))


def read_ultrasound(source: str, header: Header) -> Frames:
    identity, dataset, index = identity_of(header), header.dataset, FrameIndex(header)
    layout = Layout(index.encoding.columns, index.encoding.rows)
    if header.syntax in VIDEO:
        video = _video(header, index)
        decode, count, notes, times = (
            partial(_video_frame, video),
            len(video.layouts),
            video.notes,
            video.times,
        )
        resized, layout = video.layouts[0][:2] != layout[:2], video.layouts[0]
    else:
        index.build()
        display = Display(dataset, index)
        decode, count, notes, times, resized = partial(display), index.count, display.notes, (), False
    regions, region_notes = _tissue_regions(dataset, layout, resized)
    aspect, aspect_notes = _aspect(dataset, list(regions.values()))
    panes = [_displayed(box, layout) for box in regions]
    return Frames(
        source,
        [layout._replace(aspect=aspect or layout.aspect)] * count,
        decode,
        (header.file,),
        (header,),
        region=panes[0] if panes else None,
        panes=tuple(sorted(panes)),
        anatomy=_anatomy(dataset),
        notes=(*notes, *region_notes, *aspect_notes),
        times=_times(dataset, count) or times,
        identity=identity,
    )


def _video(header: Header, index: FrameIndex) -> Pictures:
    video = read_video(header.file, index.video_spans())
    if len(video.layouts) < index.count:
        raise damaged(f"the header gives {index.count} frames, but the video holds {len(video.layouts)}")
    return video


def _video_frame(video: Pictures, index: int) -> Pixels:
    pixels = video.decode(index).narrow()
    if pixels.shape[1::-1] != video.layouts[0][:2]:  # The header's regions would not fit it.
        raise damaged(f"frame {index} differs in size from frame 0")
    return pixels


def _times(dataset: Dataset, count: int) -> list[float]:
    steps = numbers(dataset, "FrameTimeVector")[1:]  # the first is always 0 (PS3.3, C.7.6.5.1.2)
    rate = number(dataset, "CineRate") or number(dataset, "RecommendedDisplayFrameRate")
    step = number(dataset, "FrameTime")
    if step or len(steps) != count - 1 or min(steps, default=0) < 0 or not any(steps):
        step = step or sum(steps) / (len(steps) or 1) or (1000 / rate if rate else 0)
        if step <= 0:
            return []
        steps = [step] * (count - 1)
    return [milliseconds / 1000 for milliseconds in accumulate(steps, initial=0.0)]


def _tissue_regions(
    dataset: Dataset, layout: Layout, resized: bool
) -> tuple[dict[Box, Dataset], tuple[str, ...]]:
    """The panes with their items, the largest of tissue first; or a note on why they are of no use."""
    try:
        listed = list(dataset.get("SequenceOfUltrasoundRegions") or ())
    except Exception:  # pydicom parses on access, and has no one error for a bad value
        return {}, ("The header's ultrasound regions are corrupt, so they are not used.",)
    found = [(box, item) for item in listed if (box := _box_of(item, _TISSUE))]
    if listed and not found:
        return {}, ("The header has no 2D tissue region.",)
    if len(found) > _MAX_REGIONS:
        return {}, (f"The header has more than {_MAX_REGIONS} tissue regions, so they are not used.",)
    regions: dict[Box, Dataset] = {}
    for box, item in sorted(found, key=lambda pair: -pair[0].area):
        # Many machines write the frame's size for its last pixel, which overruns by one.
        inside = box.within((layout.height, layout.width))
        overrun = max(abs(a - b) for a, b in zip(box, inside, strict=True))
        if resized or overrun > 1 or min(inside.width, inside.height) < 1:
            fault = "was not made for" if resized else "overruns"
            return {}, (
                f"The header's tissue region {tuple(box)} {fault} the {layout.width}×{layout.height} frame, "
                "so its regions are not used.",
            )
        if all(inside.shared_area(larger) < _NESTED * inside.area for larger in regions):
            regions[inside] = item
    # Some scanners list a dual view's Doppler pane only as colour flow, though it shows tissue too.
    for item in listed[:_MAX_REGIONS]:
        if box := _box_of(item, _COLOUR_FLOW):
            inside = box.within((layout.height, layout.width))
            beside = all(inside.shared_area(other) < (1 - _NESTED) * inside.area for other in regions)
            if beside and min(inside.width, inside.height) > 0:
                regions[inside] = item
    return regions, ()


def _box_of(item: Dataset, data_type: int) -> Box | None:
    if (number(item, "RegionSpatialFormat"), number(item, "RegionDataType")) != (_TWO_D, data_type):
        return None
    x0, y0, x1, y1 = (number(item, f"RegionLocation{corner}") for corner in _CORNERS)
    if x0 is None or y0 is None or x1 is None or y1 is None or x1 <= x0 or y1 <= y0:
        return None
    return Box(int(x0), int(y0), int(x1) + 1, int(y1) + 1)  # DICOM's ends are inclusive


def _displayed(box: Box, layout: Layout) -> Box:
    shape = (layout.width, layout.height) if layout.orientation.transposed else (layout.height, layout.width)
    return Box(*layout.orientation.to_displayed(box, shape))


def _aspect(dataset: Dataset, regions: list[Dataset]) -> tuple[float | None, tuple[str, ...]]:
    """A pixel's height over its width, unless it is square. Writers put 1:1 by default, so that yields."""
    pairs = [Groups(dataset).numbers(0, "PixelMeasuresSequence", "PixelSpacing")]
    for item in regions[:1]:
        if all(number(item, f"PhysicalUnits{axis}Direction") == _CENTIMETRES for axis in "XY"):
            pairs.append([abs(number(item, f"PhysicalDelta{axis}") or 0) for axis in "YX"])
    pairs += [numbers(dataset, "PixelAspectRatio"), numbers(dataset, "ImagerPixelSpacing")]
    ratios = [pixel_aspect(*pair) for pair in pairs if len(pair) == 2 and min(pair) > 0]
    aspect = next((ratio for ratio in ratios if ratio != 1), None)
    if aspect and max(ratios) > 1.02 * min(ratios):
        return aspect, (
            f"The header gives its pixels several shapes; a height of {aspect:.3g} widths is used.",
        )
    return aspect, ()


def _anatomy(dataset: Dataset) -> str | None:
    """None unless every attribute that names a body part names the same."""
    texts = [word(dataset, "BodyPartExamined"), *words(dataset, "ImageType")[2:3]]
    for place in Groups(dataset).places(0, "FrameAnatomySequence"):
        for item in items(place, "AnatomicRegionSequence"):
            texts += [word(item, "CodeValue"), word(item, "CodeMeaning")]
    named = set()
    for text in map(str.upper, texts):
        whole = text.replace(" ", "")  # GALL BLADDER is not the bladder.
        terms = [whole] if whole in _ANATOMIES else re.findall("[A-Z]+", text.replace("GALL ", "GALL"))
        named |= {_ANATOMIES[term] for term in terms if term in _ANATOMIES}
    return named.pop() if len(named) == 1 else None
