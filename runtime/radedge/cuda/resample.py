"""Launches resample.cuh, which both classifiers' inputs go through."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from radedge.cuda.arrays import DeviceArray
from radedge.cuda.gpu import THREADS, Gpu, Kernels

_SIDE = 224
_TAPS = (2 + 152, _SIDE)  # struct Taps.


class Resampler:
    """``levels`` is channels×256: the value that each grey level becomes."""

    def __init__(self, gpu: Gpu, kernels: Kernels, levels: NDArray[np.float32], batch: int) -> None:
        self._launch = kernels.launch
        self._levels = gpu.array(levels.shape, np.float32)
        gpu.write(self._levels, levels)
        self._plans = gpu.array((batch, 2, *_TAPS), np.int32)

    def __call__(self, views: DeviceArray, images: DeviceArray) -> None:
        batch, channels, _, _ = images.shape
        self._launch("plan_resample", (2, batch, 1), views, self._plans)
        grid = (_SIDE * _SIDE // THREADS, batch, 1)
        self._launch("resample", grid, views, self._plans, self._levels, channels, images)
