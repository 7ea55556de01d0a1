"""Which predictions of one volume find which of its true boxes. ``dbtex`` gives the columns."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from radedge.evaluation.dbtex import Floats

MIN_RADIUS = 100  # Pixels.
MIN_IOU = 0.1  # Berti et al. 2025, section 2.5.


def nearest_hits(predictions: Floats, boxes: Floats) -> NDArray[np.intp]:
    """The DBTex rule. For each prediction, the index of the box that it hits, or -1."""
    found, true = predictions[:, None], boxes[None]
    offsets = (found[..., :2] + found[..., 2:4] / 2) - (true[..., :2] + true[..., 2:4] / 2)
    in_plane = (offsets**2).sum(axis=-1)  # Squares keep a centre right on the limit exact.
    radius = np.maximum(MIN_RADIUS**2, (true[..., 2:4] ** 2).sum(axis=-1) / 4)
    depth, within = _depths(predictions, boxes)
    hits = (in_plane <= radius) & within
    return np.where(hits.any(axis=1), np.where(hits, in_plane + depth**2, np.inf).argmin(axis=1), -1)


def count_overlapped(predictions: Floats, boxes: Floats) -> int:
    """The paper's rule. Best score first, each prediction takes the free box that it overlaps most."""
    predictions = predictions[np.argsort(-predictions[:, -1], kind="stable")]
    found, true = predictions[:, None], boxes[None]
    ends = np.minimum(found[..., :2] + found[..., 2:4], true[..., :2] + true[..., 2:4])
    shared = (ends - np.maximum(found[..., :2], true[..., :2])).clip(0).prod(axis=-1)
    iou = shared / (found[..., 2:4].prod(axis=-1) + true[..., 2:4].prod(axis=-1) - shared)
    iou *= (iou > MIN_IOU) & _depths(predictions, boxes)[1]
    free = np.ones(len(boxes), bool)
    for overlaps in iou[iou.any(axis=1)]:
        if (offers := overlaps * free).any():
            free[offers.argmax()] = False
    return int((~free).sum())


def _depths(predictions: Floats, boxes: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Slices between each centre and each box, and whether that is within a quarter of the volume."""
    depth = np.abs((predictions[:, 4] + predictions[:, 5] / 2)[:, None] - boxes[:, 4])
    # A centre is half a slice from its own slice, so in a lone image nothing would ever hit.
    return depth, depth <= np.maximum(boxes[:, 5] / 4, 0.5)
