"""What a RadFormer bundle fixes besides its weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.bundle.folder import damaged
from radedge.bundle.manifest import FILE_NAME, STAGE_MEANS, Shape, field
from radedge.core.classes import Classes, check_classes, decision_of
from radedge.core.frames import ANATOMIES
from radedge.core.geometry import Box, Window

PIPELINE = "radformer"
SIDE = 224  # Of both networks' inputs.
HEAT_SIDE = 7
MAP_SIDE = 24
HEADS = ("global", "local", "fusion")
GLOBAL, FUSION = HEADS.index("global"), HEADS.index("fusion")
CROPS = ("release", "paper")
BINARISATIONS = ("otsu", "fixed", "hysteresis", "whole")


def release_cut(box: Box) -> Window:
    """The release resizes the ROI to 256 and keeps the middle 224."""
    return Window(box, 256, 256, 16, 16, SIDE)


def paper_cut(window: Window, box: Box) -> Window:
    """The paper cuts the ROI from the frame itself, and stretches it to the square."""
    return Window(window.box_to_frame(box), SIDE, SIDE, 0, 0, SIDE)


@dataclass(frozen=True)
class Settings:
    classes: tuple[str, ...] = ("normal", "benign", "malignant")
    crop: str = "release"
    binarisation: str = "otsu"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    positive: str | None = None
    """The class that suspicion is of."""
    anatomy: str | None = None
    """The body part that the weights know, as one of ``ANATOMIES``."""

    def __post_init__(self) -> None:
        check_classes(self.classes, self.positive)
        object.__setattr__(self, "classes", Classes(self.classes, self.positive, decision_of(self.classes)))
        if self.anatomy not in (None, *ANATOMIES):
            raise ValueError(f"the anatomy {self.anatomy!r} is not one of {', '.join(ANATOMIES)}")
        if self.crop not in CROPS:
            raise ValueError(f"the crop mode {self.crop!r} is not one of {', '.join(CROPS)}")
        if self.binarisation not in BINARISATIONS:
            raise ValueError(
                f"the binarisation {self.binarisation!r} is not one of {', '.join(BINARISATIONS)}"
            )
        if self.crop == "release" and self.binarisation != "otsu":
            raise ValueError(f"the binarisation {self.binarisation!r} needs the paper crop mode")
        for values in (self.mean, self.std):
            if len(values) != 3 or not all(isinstance(value, float) and 0 < value <= 1 for value in values):
                raise ValueError(f"{list(values)} is not a mean or deviation for three channels")

    @classmethod
    def of(cls, bundle: Bundle) -> Settings:
        """Also checks that the bundle's graphs are those that the pipeline runs."""
        manifest = bundle.manifest
        try:
            settings = cls(
                classes=Classes(field(manifest.settings, "classes", list), decision=manifest.decision),
                crop=field(manifest.settings, "crop", str),
                binarisation=field(manifest.settings, "binarisation", str),
                mean=tuple(field(manifest.settings, "mean", list)),
                std=tuple(field(manifest.settings, "std", list)),
                positive=manifest.settings.get("positive"),
                anatomy=manifest.settings.get("anatomy"),
            )
            found = {name: (graph.inputs, dict(graph.outputs)) for name, graph in manifest.graphs.items()}
            found["global"][1].pop(STAGE_MEANS, None)
            (width,) = found["global"][1]["global_pooled"]
            layers, heads, _, _ = found["fusion"][1]["attention"]
            if found != tensors(width, len(settings.classes), layers, heads):
                raise ValueError("its tensors are not those of a RadFormer with these classes")
        except (KeyError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise damaged(bundle.path / FILE_NAME, cause) from None
        return settings

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        """The normalised value of each grey level in each channel, 3×256.

        The release crop magnifies the last bit, so it is worked out here once, in three float32
        roundings, and every device looks it up.
        """
        mean, std = (np.array(values, np.float32)[:, None] for values in (self.mean, self.std))
        levels = (np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std
        return np.asarray(levels, np.float32)

    @property
    def mask_levels(self) -> tuple[int, int] | None:
        """The mask is what reaches the first level and touches the second. None for Otsu's level."""
        return {"otsu": None, "fixed": (120, 120), "hysteresis": (50, 120), "whole": (0, 0)}[
            self.binarisation
        ]


def tensors(
    width: int, classes: int, layers: int, heads: int
) -> dict[str, tuple[dict[str, Shape], dict[str, Shape]]]:
    """Each graph's inputs and outputs. A name is one buffer, whichever graphs use it."""
    picture, pooled = (3, SIDE, SIDE), (width,)
    return {
        "global": ({"image": picture}, {"global_pooled": pooled, "channel_sum": (HEAT_SIDE, HEAT_SIDE)}),
        "local": ({"crop": picture}, {"local_pooled": pooled, "features": (width, MAP_SIDE, MAP_SIDE)}),
        "fusion": (
            {"global_pooled": pooled, "local_pooled": pooled},
            {"logits": (len(HEADS), classes), "word_scores": (3, width), "attention": (layers, heads, 2, 2)},
        ),
    }
