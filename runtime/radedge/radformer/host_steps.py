"""RadFormer's image steps on the CPU. They define the answers that the kernels must give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from radedge.frames import Pixels
from radedge.geometry import Box, Window
from radedge.radformer.host_roi import enlarge, find_roi
from radedge.radformer.settings import SIDE, Settings, paper_cut, release_cut
from radedge.running.resample import as_image, resample

Array = NDArray[Any]
HostFrames = Sequence[tuple[Pixels, Window]]

_RELEASE_MIDDLE = slice(74, 149)


class HostSteps:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def flag_blank(self, frames: HostFrames, blank: Array) -> None:
        for row, (pixels, window) in enumerate(frames):
            area = pixels[window.area.slices]
            blank[row] = _is_flat(area[::16, ::16]) and _is_flat(area)  # A sample settles any real frame.

    def prepare_input(self, frames: HostFrames, image: Array) -> None:
        for (pixels, window), target in zip(frames, image, strict=True):
            self._resample(pixels, window, target)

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
            self._resample(wrapped, release_cut(Box.whole(wrapped.shape)), target)

    def crop_paper(self, frames: HostFrames, roi: Array, crop: Array) -> None:
        for (pixels, window), found, target in zip(frames, roi, crop, strict=True):
            self._resample(pixels, paper_cut(window, Box(*found[:4].tolist())), target)

    def top_words(self, word_scores: Array, features: Array, ids: Array, weights: Array, maps: Array) -> None:
        # NaN goes to the top, where the caller will see it.
        costs, count = np.where(np.isnan(word_scores), -np.inf, -word_scores), ids.shape[2]
        limits = np.partition(costs, count - 1)[:, :, count - 1]
        for row in np.ndindex(limits.shape):
            (best,) = (costs[row] <= limits[row]).nonzero()
            ids[row] = best[costs[row][best].argsort(kind="stable")[:count]]
            weights[row] = word_scores[row][ids[row]]
        maps[...] = features[np.arange(len(ids))[:, None, None], ids]

    def _resample(self, pixels: Pixels, window: Window, target: Array) -> None:
        square = resample(pixels, window)
        planes = [square] * 3 if square.ndim == 2 else cv2.split(square)
        for plane, levels, normalised in zip(planes, self._settings.levels, target, strict=True):
            cv2.LUT(plane, levels, normalised)


def _is_flat(pixels: Pixels) -> bool:
    grey = pixels if pixels.ndim == 2 else np.asarray(as_image(pixels).convert("L"))
    return int(grey.max()) - int(grey.min()) < 2
