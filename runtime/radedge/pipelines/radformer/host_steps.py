"""RadFormer's image steps on the CPU. They define the answers that the kernels must give."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radedge.core.classes import Floats
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Window
from radedge.execution.host import as_image, resample, resized_across, square_of
from radedge.pipelines.radformer.settings import SIDE, Settings, paper_cut, release_cut

Array = NDArray[Any]
HostFrames = Sequence[tuple[Pixels, Window]]

_RELEASE_MIDDLE = slice(74, 149)


class _Resized(NamedTuple):
    """The work on one window that the others of its pane need too."""

    source: weakref.ref[Pixels]
    window: Window
    across: Image.Image


class HostSteps:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last: _Resized | None = None

    def flag_blank(self, frames: HostFrames, blank: Array) -> None:
        for row, (pixels, window) in enumerate(frames):
            area = pixels[window.area.slices]
            blank[row] = is_flat(area[::16, ::16]) and is_flat(area)  # A sample settles any real frame.

    def prepare_input(self, frames: HostFrames, image: Array) -> None:
        for (pixels, window), target in zip(frames, image, strict=True):
            last = self._last
            # Each frame's panes are new views, even if its memory is an earlier frame's.
            if not (last and last.source() is pixels and _is_beside(window, last.window)):
                plain = _grey_if_so(pixels)
                last = _Resized(weakref.ref(pixels), window, resized_across(plain, window))
            self._last = last._replace(window=window)
            self._normalise(square_of(last.across, window), target)

    def find_roi(self, channel_sum: Array, heat_map: Array, roi: Array) -> None:
        for row, sums in enumerate(channel_sum):
            heat_map[row], box, threshold = find_roi(sums, self._settings)
            roi[row] = (*box, threshold)

    def crop_release(self, image: Array, roi: Array, crop: Array) -> None:
        """Every oddity here is in the code that the weights were trained with."""
        for planes, found, target in zip(image, roi, crop, strict=True):
            # The planar image is read as if it were interleaved.
            middle = planes.reshape(SIDE, SIDE, 3)[_RELEASE_MIDDLE, _RELEASE_MIDDLE]
            values = enlarge(middle, Box(*found[:4]))
            wrapped = (values * np.float32(256)).astype(np.int32).astype(np.uint8)
            self._normalise(resample(wrapped, release_cut(Box.whole(wrapped.shape))), target)

    def crop_paper(self, frames: HostFrames, roi: Array, crop: Array) -> None:
        for (pixels, window), found, target in zip(frames, roi, crop, strict=True):
            cut = paper_cut(window, Box(*found[:4].tolist()))
            plain = _grey_if_so(pixels[cut.region.slices])
            self._normalise(resample(plain, replace(cut, region=Box.whole(plain.shape))), target)

    def top_words(self, word_scores: Array, features: Array, ids: Array, weights: Array, maps: Array) -> None:
        # NaN goes to the top, where the caller will see it.
        costs, count = np.where(np.isnan(word_scores), -np.inf, -word_scores), ids.shape[2]
        limits = np.partition(costs, count - 1)[:, :, count - 1]
        for row in np.ndindex(limits.shape):
            (best,) = (costs[row] <= limits[row]).nonzero()
            ids[row] = best[costs[row][best].argsort(kind="stable")[:count]]
            weights[row] = word_scores[row][ids[row]]
        maps[...] = features[np.arange(len(ids))[:, None, None], ids]

    def _normalise(self, square: Pixels, target: Array) -> None:
        planes = [square] * 3 if square.ndim == 2 else cv2.split(square)
        for plane, levels, normalised in zip(planes, self._settings.levels, target, strict=True):
            cv2.LUT(plane, levels, normalised)


def _is_beside(window: Window, other: Window) -> bool:
    return (window.region, window.width) == (other.region, other.width) and window != other


def _grey_if_so(pixels: Pixels) -> Pixels:
    """One channel, if all three are equal, as most scans' are. Resizing it takes under half as long."""
    if pixels.shape[2:] != (3,) or np.ptp(pixels[::32, ::32], axis=2).any():
        return pixels
    first, *others = cv2.split(pixels)
    return pixels if any(cv2.norm(first, other, cv2.NORM_INF) for other in others) else np.asarray(first)


def is_flat(pixels: Pixels) -> bool:
    grey = pixels if pixels.ndim == 2 else np.asarray(as_image(pixels).convert("L"))
    return int(grey.max()) - int(grey.min()) < 2


WHOLE = Box(0, 0, SIDE, SIDE)


def find_roi(sums: Floats, settings: Settings) -> tuple[Floats, Box, int]:
    """The heat map, the box in the input, and the threshold."""
    paper = settings.crop == "paper"
    with np.errstate(all="ignore"):  # An overflowed network is reported from the heat map.
        # The release divides by the maximum, not by the range.
        divisor = sums.max() - sums.min() if paper else sums.max()
        heat = np.float32(255) * (sums - sums.min()) / divisor if divisor != 0 else np.zeros_like(sums)
        levels = np.fmin(np.fmax(enlarge(heat), 0), 255).astype(np.uint8)
    if settings.mask_levels is None:
        threshold = otsu(levels)
        weak = strong = threshold + 1
    else:
        weak, strong = settings.mask_levels
        threshold = strong
    return heat, _paper_box(levels, weak, strong) if paper else _release_box(levels >= weak), threshold


def enlarge(values: Floats, box: Box = WHOLE) -> Floats:
    """The part inside ``box`` of a square array resized to the input's size: bilinear, in float32.

    Equal to OpenCV's ``INTER_LINEAR`` with IPP. OpenCV itself rounds differently on Arm.
    """
    low, high, fraction = _neighbours(len(values))
    for axis, kept in ((1, box.slices[1]), (0, box.slices[0])):
        a, b = values.take(low[kept], axis), values.take(high[kept], axis)
        # In float64 and rounded once, as a fused multiply-add is.
        blended = (b - a) * fraction[kept].reshape(-1, *[1] * (values.ndim - 1 - axis))
        blended += a
        values = blended.astype(np.float32)
    return values


def otsu(levels: Pixels) -> int:
    """The lowest level with the greatest between-class variance; 0 if there is only one level."""
    histogram = _counts(levels, 256)
    below, below_sum = histogram.cumsum(), (histogram * np.arange(256)).cumsum()
    # Exact integers up to the last two operations, so that ties fall the same way in the kernel.
    gap = (below_sum[-1] * below - levels.size * below_sum).astype(np.float64)
    return int((gap * gap / np.maximum(below * (levels.size - below), 1)).argmax())


def _counts(values: NDArray[Any], size: int) -> NDArray[np.int64]:
    """``np.bincount``, without first widening every value."""
    return np.asarray(cv2.calcHist([values], [0], None, [size], [0, size]), np.int64).ravel()


@cache
def _neighbours(size: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]:
    source = np.clip((np.arange(SIDE) + 0.5) * size / SIDE - 0.5, 0, size - 1)
    low = source.astype(np.intp)
    return low, np.minimum(low + 1, size - 1), (source - low).astype(np.float32).astype(np.float64)


def _release_box(mask: NDArray[np.bool_]) -> Box:
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=8, ltype=cv2.CV_16U)
    if count == 1:
        return WHOLE
    if count > 2:
        areas = _counts(labels, count)[1:]
        largest = (labels == label for label in (np.flatnonzero(areas == areas.max()) + 1).tolist())
        # OpenCV's labels are not in row-major order, which is what breaks a tie.
        mask = min(largest, key=lambda each: int(each.argmax()))
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    # The release loses the last row and column, and gives up on an axis that is then empty.
    x0, x1 = (x, x + width - 1) if width > 1 else (0, SIDE)
    y0, y1 = (y, y + height - 1) if height > 1 else (0, SIDE)
    return Box(x0, y0, x1, y1)


def _paper_box(levels: Pixels, weak: int, strong: int) -> Box:
    mask = levels >= weak
    if weak < strong:
        _, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=8)
        mask = np.isin(labels, np.unique(labels[levels >= strong]))
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return Box(x, y, x + width, y + height) if width else WHOLE
