"""What a DBT bundle fixes besides its weights."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from radedge.bundle import Bundle
from radedge.bundle.folder import damaged
from radedge.bundle.manifest import FILE_NAME, STAGE_MEANS, Shape, Weights, field
from radedge.core.classes import Classes, check_classes, decision_of
from radedge.core.decision import Decision
from radedge.core.geometry import Box, Letterbox, Size

PIPELINE = "dbt"
CLASSIFIER = "classifier"
CONFIDENCE = "_confidence"  # Ends the name of a detector's scores.
CLASS_CONFIDENCE = "_class" + CONFIDENCE  # Of each class's, if it has several.
REGION = "region"  # The mode that searches only around the breast, as a manifest names it.
SIDE = 224  # Of a crop.
MAP_SIDE = 7
MAX_INPUT_SIDE = 4096
MAX_BOXES = 300  # From one detector on one slice, as in Ultralytics. boxes.cuh has the same number.
MAX_RANKED = 100  # Prototypes that are listed for a crop.
_FIRST_FAMILIES = ("yolov5", "yolov5u", "yolov8")  # Those of bundle formats 1 to 3.
FAMILIES = (*_FIRST_FAMILIES, "yolov3u", "yolov6", "yolov9", "yolov10", "yolo11", "yolo12", "yolo26")
# Which boxes a better one suppresses: its own class's, any, or none. boxes.cuh has the same order.
NMS = ("by class", "agnostic", "none")
USUAL_SLICE, NARROW_SLICE = (2457, 1996), (2457, 1890)  # Those of BCS-DBT. Each has known answers.
FULL, NOT_FINITE = 1, 2  # A detector's flags. boxes.cuh has the same numbers.
# The classifier's input for each grey level.
LEVELS = (np.arange(256, dtype=np.float32) / np.float32(127.5) - np.float32(1))[None]

Tensors = tuple[dict[str, Shape], dict[str, Shape]]


@dataclass(frozen=True)
class Detector:
    family: str
    weights: Weights
    limit: Size
    """The rows and columns that a slice is scaled to fit."""
    fixed: bool
    """Whether the graph takes only an input of ``limit``."""
    strides: tuple[int, ...]
    """Of each grid of boxes. An anchor-based detector has several grids at each stride."""
    classes: tuple[str, ...] = ()
    """Empty if it has only one."""
    nms: str = NMS[0]

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"the detector family {self.family!r} is not one of {', '.join(FAMILIES)}")
        if self.nms not in NMS:
            raise ValueError(f"the suppression {self.nms!r} is not one of {', '.join(NMS)}")
        if self.classes:
            check_classes(self.classes)
        sizes = (*self.limit, *self.strides)
        if len(self.limit) != 2 or not all(type(n) is int and 0 < n <= MAX_INPUT_SIDE for n in sizes):
            raise ValueError(f"a detector's sizes {list(sizes)} are not all from 1 to {MAX_INPUT_SIDE}")
        if not self.fixed and any(side % self.step for side in self.limit):
            raise ValueError(f"the size {self.limit[0]} is not a multiple of {self.step}")

    @property
    def step(self) -> int:
        return max((32, *self.strides))

    def canvas(self, shape: Size) -> Size:
        """The graph's input for a slice: padded only as far as its coarsest grid needs."""
        return self.limit if self.fixed else Letterbox.least_canvas(shape, self.limit, self.step)

    def cells(self, canvas: Size) -> int:
        return sum((canvas[0] // stride) * (canvas[1] // stride) for stride in self.strides)

    def tensors(self, name: str, canvas: Size) -> Tensors:
        return detector_tensors(name, canvas, self.cells(canvas), len(self.classes))


@dataclass(frozen=True)
class Classifier:
    weights: Weights
    prototype_classes: tuple[int, ...]
    last_layer: tuple[tuple[float, ...], ...]
    """Classes×prototypes."""
    source_boxes: tuple[Box, ...] = ()
    """Where each prototype lies in its picture, if the bundle has the pictures."""

    @classmethod
    def from_json(cls, data: object) -> Classifier:
        return cls(
            Weights.from_json(field(data, "weights", dict)),
            tuple(map(int, field(data, "prototype_classes", list))),
            tuple(tuple(map(float, row)) for row in field(data, "last_layer", list)),
            tuple(Box(*map(int, box)) for box in field(data, "source_boxes", list)),
        )


@dataclass(frozen=True)
class Settings:
    detectors: tuple[Detector, ...]
    """Of two, the second's boxes seek partners among the first's."""
    classifier: Classifier | None
    classes: tuple[str, ...] = ("benign", "cancer")
    """The classifier's. Empty if there is none."""
    confidence: float = 0.1
    nms_iou: float = 0.1
    ensemble_iou: float = 0.3
    ensemble_confidence: float = 0.05
    merge_iou: float = 0.3
    merge_reach: float = 0.25
    """As a share of the slices."""
    crop_clahe: bool = False
    positive: str | None = None
    """The class that suspicion is of."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", Classes(self.classes, self.positive, decision_of(self.classes)))
        if len(self.detectors) not in (1, 2):
            raise ValueError(f"there are {len(self.detectors)} detectors, not one or two")
        for name in _SHARES:
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is {getattr(self, name)}, not from 0 to 1")
        if (classifier := self.classifier) is None:
            if self.classes or self.positive:
                raise ValueError("there are classes, but no classifier")
            return
        check_classes(self.classes, self.positive)
        count = len(classifier.prototype_classes)
        if [len(row) for row in classifier.last_layer] != [count] * len(self.classes):
            raise ValueError(
                f"the classifier has {len(classifier.last_layer)} classes, not {len(self.classes)}"
            )
        if not all(math.isfinite(weight) for row in classifier.last_layer for weight in row):
            raise ValueError("the last layer holds NaN or infinity")
        if not set(classifier.prototype_classes) <= set(range(len(self.classes))):
            raise ValueError("a prototype belongs to no class")
        if len(classifier.source_boxes) not in (0, count):
            raise ValueError("only some prototypes have a picture")

    @classmethod
    def of(cls, bundle: Bundle) -> Settings:
        """Also checks that the bundle's graphs are those that the pipeline runs."""
        try:
            settings = cls._from_json(bundle.manifest.settings)
            found = {name: (each.inputs, dict(each.outputs)) for name, each in bundle.manifest.graphs.items()}
            found["detector0"][1].pop(STAGE_MEANS, None)
            wanted = {
                name: detector.tensors(name, detector.canvas(USUAL_SLICE))
                for name, detector in settings.named_detectors.items()
            }
            if settings.classifier:
                prototypes = len(settings.classifier.prototype_classes)
                wanted[CLASSIFIER] = classifier_tensors(prototypes, len(settings.classes))
            if found != wanted:
                raise ValueError("its tensors are not those of these detectors and this classifier")
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise damaged(bundle.path / FILE_NAME, cause) from None
        return settings

    @property
    def least_score(self) -> float:
        """A finding with a lower score is not listed."""
        return (decision_of(self.classes) or Decision()).least_score

    @property
    def named_detectors(self) -> dict[str, Detector]:
        return {f"detector{index}": detector for index, detector in enumerate(self.detectors)}

    @property
    def format(self) -> int:
        """The earliest bundle format that can hold these settings."""
        plain = (
            each.family in _FIRST_FAMILIES and not each.classes and each.nms != "none"
            for each in self.detectors
        )
        return 1 if self.classifier and all(plain) else 4

    def to_dict(self) -> dict[str, Any]:
        """A detector's later keys are left out where they say nothing, so that earlier runs still resume."""
        data = asdict(self)
        for detector in data["detectors"]:
            for key in ("classes", "nms"):
                if detector[key] == getattr(Detector, key):
                    del detector[key]
        return data

    @classmethod
    def _from_json(cls, data: Any) -> Settings:
        classifier = None if data["classifier"] is None else field(data, "classifier", dict)
        shares: dict[str, Any] = {name: field(data, name, float) for name in _SHARES}
        return cls(
            tuple(
                Detector(
                    field(item, "family", str),
                    Weights.from_json(field(item, "weights", dict)),
                    tuple(field(item, "limit", list)),
                    field(item, "fixed", bool),
                    tuple(field(item, "strides", list)),
                    tuple(field({"classes": [], **item}, "classes", list)),
                    item.get("nms", Detector.nms),
                )
                for item in field(data, "detectors", list)
            ),
            None if classifier is None else Classifier.from_json(classifier),
            Classes(field(data, "classes", list), decision=Decision.of(data)),
            crop_clahe=field(data, "crop_clahe", bool),
            positive=data.get("positive"),
            **shares,
        )


_SHARES = ("confidence", "nms_iou", "ensemble_iou", "ensemble_confidence", "merge_iou", "merge_reach")


def detector_tensors(name: str, canvas: Size, cells: int, classes: int = 0) -> Tensors:
    """Grey from 0 to 1 in. Out come each cell's centre x, centre y, width and height, and its confidence.

    With several ``classes``, that is the best of theirs, which follow.
    """
    outputs: dict[str, Shape] = {f"{name}_boxes": (4, cells), name + CONFIDENCE: (cells,)}
    if classes:
        outputs[name + CLASS_CONFIDENCE] = (classes, cells)
    return {f"{name}_image": (1, *canvas)}, outputs


def classifier_tensors(prototypes: int, classes: int) -> Tensors:
    outputs = {"similarity_maps": (prototypes, MAP_SIDE, MAP_SIDE), "logits": (classes,)}
    return {"crop": (1, SIDE, SIDE)}, outputs


def answers_file(detector: str, canvas: Size) -> str:
    """For a canvas other than that of the graph's signature."""
    return f"answers/{detector}-{canvas[0]}x{canvas[1]}.npz"


def picture_file(prototype: int) -> str:
    return f"prototypes/{prototype}.png"
