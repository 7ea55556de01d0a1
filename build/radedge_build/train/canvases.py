"""The letterboxed slices that a detector learns from."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import cv2
import numpy as np
from numpy.random import Generator

from radedge.core.contrast import equalise
from radedge.core.frames import Pixels
from radedge.core.geometry import Letterbox, Size
from radedge.core.results import Floats
from radedge.pipelines.dbt.host_steps import PADDING, letterboxed
from radedge_build.train.marks import Mark
from radedge_build.train.slices import from_slices

STRIDE = 32


@dataclass(frozen=True, eq=False)
class Canvas:
    shape: Size
    boxes: Floats
    """Rows of x0, y0, x1, y1 on the canvas."""
    split: str
    store: IO[bytes]
    offset: int

    def load(self) -> Pixels:
        data = os.pread(self.store.fileno(), self.shape[0] * self.shape[1], self.offset)
        return np.frombuffer(data, np.uint8).reshape(self.shape)


def canvases_of(marks: Sequence[Mark], size: int, negatives: int, store: IO[bytes]) -> list[Canvas]:
    """Their pixels go to ``store``, as an archive's would not fit in memory."""
    lock, limit = threading.Lock(), (size, size)

    def make(stretched: Pixels, index: int, own: Sequence[Mark]) -> Canvas:
        rows, columns = shape = stretched.shape[0], stretched.shape[1]
        canvas = Letterbox.least_canvas(shape, limit, STRIDE)
        place, image = Letterbox.fit(shape, limit, canvas), letterboxed(equalise(stretched), limit, canvas)
        # A lesion that shows here is boxed even if another chose the slice, or it would be learnt as tissue.
        boxes = np.reshape([mark.box for mark in own if mark.box and mark.spans(index)], (-1, 4))
        fractions = np.clip(boxes / ([columns, rows] * 2), 0, 1)
        corners = fractions * ([place.width, place.height] * 2) + [place.left, place.top] * 2
        with lock:
            offset = store.tell()
            store.write(image.tobytes())
            store.flush()
        return Canvas(canvas, corners.astype(np.float32), own[0].split, store, offset)

    return from_slices(marks, lambda own: chosen_slices(own, negatives), make)


def chosen_slices(marks: Sequence[Mark], negatives: int) -> set[int]:
    """A volume's. Beyond its own slices a lesion may have faded, and a box or none could both be wrong."""
    lesions, depths = [mark for mark in marks if mark.box], marks[0].depths
    doubtful = set()
    for mark in lesions:
        own = [depths[index] for index in mark.slices]
        doubtful |= {
            i for i, depth in enumerate(depths) if mark.spans(i) and not min(own) <= depth <= max(own)
        }
    clear = [index for index in range(len(depths)) if not any(mark.spans(index) for mark in lesions)]
    spread = {clear[(2 * n + 1) * len(clear) // (2 * negatives)] for n in range(negatives) if clear}
    return {i for mark in lesions for i in mark.slices} - doubtful | {mark.slice for mark in marks} | spread


def augmented(image: Pixels, boxes: Floats, shape: Size, random: Generator) -> tuple[Pixels, Floats]:
    """The paper's Table 2: shift, scale and both flips, with no mosaic. The result has ``shape``."""
    scale, size = random.uniform(0.5, 1.5) * random.choice([-1, 1], 2), np.array(shape[::-1])
    shift = size * random.uniform(0.4, 0.6, 2) - scale * image.shape[::-1] / 2
    # OpenCV's origin is a pixel's centre, and a box's its corner.
    move = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])
    moved = cv2.warpAffine(image, move, shape[::-1], borderValue=(PADDING,))
    corners = np.sort(boxes.reshape(-1, 2, 2) * scale + shift, axis=1)
    inside = np.clip(corners, 0, size)
    kept = np.diff(inside, axis=1).prod(axis=(1, 2)) > np.diff(corners, axis=1).prod(axis=(1, 2)) / 4
    return np.asarray(moved, np.uint8), inside[kept].reshape(-1, 4).astype(np.float32)
