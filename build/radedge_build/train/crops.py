"""The crops that ProtoPNet learns from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from radedge.core.contrast import stretch
from radedge.core.frames import Pixels
from radedge.core.geometry import Window
from radedge.execution.host import resample
from radedge.pipelines.dbt.lesions import square_around
from radedge.pipelines.dbt.settings import LEVELS, SIDE
from radedge_build.train.marks import Mark
from radedge_build.train.slices import from_slices

# The paper's Table 2 makes this many copies of a crop, each with one change.
_COPIES = {"none": 1, "shift": 2, "rotate": 10, "skew": 10, "shear": 10, "flip": 2, "equalise": 1}
_COPIES |= {"brightness": 1, "contrast": 1}
_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float32) * (SIDE - 1)


@dataclass(frozen=True, eq=False)
class Crop:
    pixels: Pixels
    lesion: Mark
    slice: int


def crops_of(marks: Sequence[Mark]) -> list[Crop]:
    def make(stretched: Pixels, index: int, own: Sequence[Mark]) -> list[Crop]:
        crops = []
        for mark in own:
            if mark.box and index in mark.slices:
                square = stretch(stretched[square_around(mark.box, stretched.shape[:2]).slices])
                crops.append(Crop(resample(square, Window.whole(square.shape[:2], SIDE)), mark, index))
        return crops

    made = from_slices(marks, lambda own: {index for mark in own for index in mark.slices}, make)
    return [crop for crops in made for crop in crops]


def as_input(crops: Sequence[Pixels], device: torch.device) -> Tensor:
    grey = torch.from_numpy(LEVELS[0, np.stack(crops)]).to(device)[:, None]
    return grey.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def augmented(pixels: Pixels, random: Generator) -> Pixels:
    """One of the paper's copies, drawn afresh each epoch."""
    change = random.choice(list(_COPIES), p=np.array([*_COPIES.values()]) / sum(_COPIES.values()))
    middle, corners = (SIDE - 1) / 2, _CORNERS.copy()
    if change == "none":
        return pixels
    if change == "flip":
        return np.flip(pixels, int(random.integers(2)))
    if change == "equalise":
        return np.asarray(cv2.equalizeHist(pixels), np.uint8)
    if change in ("brightness", "contrast"):
        pivot, gains = (0, (0.8, 1.2)) if change == "brightness" else (pixels.mean(), (0.6, 1.5))
        return np.asarray(np.clip(pivot + (pixels - float(pivot)) * random.uniform(*gains), 0, 255), np.uint8)
    if change == "shift":
        corners += SIDE * random.uniform(-0.1, 0.1, 2)
    elif change == "rotate":
        turn = cv2.getRotationMatrix2D((middle, middle), random.uniform(-170, 170), 1)
        corners[:] = corners @ turn[:, :2].T + turn[:, 2]
    elif change == "skew":
        corners[random.integers(4), random.integers(2)] += SIDE * random.uniform(-0.2, 0.2)
    else:
        axis = random.integers(2)
        corners[:, axis] += (corners[:, 1 - axis] - middle) * np.tan(np.radians(random.uniform(-10, 10)))
    move = cv2.getPerspectiveTransform(_CORNERS, corners)
    # Black corners would become prototypes.
    return np.asarray(
        cv2.warpPerspective(pixels, move, (SIDE, SIDE), borderMode=cv2.BORDER_REFLECT), np.uint8
    )
