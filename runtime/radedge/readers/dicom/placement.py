"""Which breast, view, series and depth a header gives to its frames (PS3.3, A.55)."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from pydicom.dataset import Dataset

from radedge.core.volumes import Identity
from radedge.readers.dicom.header import items, number, numbers, patient_id, word, words

# SNOMED CT and the older SNOMED RT (PS3.16, CID 4014).
_VIEW_CODES = {
    "cc": ("399162004", "R-10242"),
    "mlo": ("399368009", "R-10226"),
    "ml": ("399260004", "R-10224"),
    "lm": ("399352003", "R-10228"),
    "lmo": ("399099002", "R-10230"),
    "fb": ("399196006", "R-10244"),
    "sio": ("399188001", "R-102D0"),
    "iso": ("441555000", "R-40AAA"),
    "xccl": ("399192008", "R-1024A"),
    "xccm": ("399101009", "R-1024B"),
}
_VIEWS = {code: view for view, codes in _VIEW_CODES.items() for code in codes}
_POSITIONS = {side + view: view for view in (*_VIEW_CODES, "xcc", "at", "cv") for side in ("", "l", "r")}
_THICKEST_SLICE = 2  # Millimetres. Thicker ones are slabs, which overlap.


class Groups:
    """Functional groups. An attribute is looked for per frame, then shared, then at the top level."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._shared = items(dataset, "SharedFunctionalGroupsSequence")[:1]
        self.per_frame = items(dataset, "PerFrameFunctionalGroupsSequence")

    def places(self, frame: int, group: str) -> list[Dataset]:
        levels = self.per_frame[frame : frame + 1] + self._shared
        return [*(item for level in levels for item in items(level, group)[:1]), self._dataset]

    def numbers(self, frame: int, group: str, keyword: str) -> list[float]:
        return next((found for place in self.places(frame, group) if (found := numbers(place, keyword))), [])

    def orientation(self, frame: int) -> list[float]:
        return self.numbers(frame, "PlaneOrientationSequence", "ImageOrientationPatient")

    def depth(self, frame: int) -> float | None:
        """Millimetres along the slice's normal, to a ten-thousandth."""
        position = self.numbers(frame, "PlanePositionSequence", "ImagePositionPatient")
        axes = self.orientation(frame)
        if len(position) != 3 or len(axes) != 6:
            return None
        return round(float(np.cross(axes[:3], axes[3:]) @ position), 4)

    def depths(self, count: int) -> tuple[int, ...]:
        """Each frame's rank by depth if all depths differ, and else its stored index."""
        known: dict[float, int] = {}
        for frame in range(count):
            depth = self.depth(frame)
            if depth is None or depth in known:
                return tuple(range(count))
            known[depth] = frame
        ranks = {depth: rank for rank, depth in enumerate(sorted(known))}
        return tuple(ranks[depth] for depth in known)


def laterality(dataset: Dataset) -> str | None:
    sides = [word(place, "FrameLaterality") for place in Groups(dataset).places(0, "FrameAnatomySequence")]
    sides += [word(dataset, "ImageLaterality"), word(dataset, "Laterality")]
    return next((side.upper() for side in sides if side.upper() in ("L", "R")), None)


def identity(dataset: Dataset) -> Identity:
    side, view = laterality(dataset), _view(dataset)
    full = side.lower() + view if side and view else ""
    return Identity(patient_id(dataset), word(dataset, "StudyInstanceUID"), full)


def image_type(dataset: Dataset) -> tuple[str, ...]:
    """Image Type, then the first frame's Frame Type."""
    frame = Groups(dataset).places(0, "XRay3DFrameTypeSequence")[0]
    return tuple(value.upper() for value in (*words(dataset, "ImageType"), *words(frame, "FrameType")))


def series(dataset: Dataset) -> str:
    return word(dataset, "SeriesInstanceUID")


def instance(dataset: Dataset) -> int | None:
    value = number(dataset, "InstanceNumber")
    return None if value is None else int(value)


def expected(dataset: Dataset) -> int | None:
    return int(number(dataset, "ImagesInAcquisition") or 0) or None


def thickness(dataset: Dataset) -> float | None:
    """Of the compressed breast, in millimetres."""
    places = dataset, *items(dataset, "XRay3DAcquisitionSequence")
    return next(filter(None, (number(place, "BodyPartThickness") for place in places)), None)


def slab(dataset: Dataset) -> tuple[float, float]:
    """A slice's thickness and its distance from the next, in millimetres, or 0 if not known."""
    groups = Groups(dataset)
    thick, step = (
        abs(next(iter(groups.numbers(0, "PixelMeasuresSequence", keyword)), 0))
        for keyword in ("SliceThickness", "SpacingBetweenSlices")
    )
    return thick, step or thick * (thick <= _THICKEST_SLICE)


def is_single(dataset: Dataset) -> bool:
    return (number(dataset, "NumberOfFrames") or 1) == 1


def group(dataset: Dataset) -> Hashable:
    """Equal for the slices of one volume. A series may hold several views, and slabs beside slices."""
    views = items(dataset, "ViewCodeSequence")
    modifiers = [item for view in views for item in items(view, "ViewModifierCodeSequence")]
    return (
        series(dataset),
        identity(dataset),
        laterality(dataset),
        _view(dataset),
        tuple(word(item, "CodeValue") for item in views + modifiers),
        tuple(round(cosine, 1) for cosine in Groups(dataset).orientation(0)),
        image_type(dataset),
    )


def _view(dataset: Dataset) -> str:
    """Only known terms, since View Position could hold any text."""
    coded = [_VIEWS.get(word(item, "CodeValue")) for item in items(dataset, "ViewCodeSequence")]
    return next(filter(None, coded), _POSITIONS.get(word(dataset, "ViewPosition").lower(), ""))
