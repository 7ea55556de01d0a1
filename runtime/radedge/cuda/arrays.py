"""Descriptions of memory on a GPU: our buffers, and frames that other libraries own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from radedge.core.geometry import Box

LEGACY_STREAM = 1  # The same number in the array interface and in the driver.


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous array. It does not own its memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False), "version": 2}


@dataclass(frozen=True)
class GpuImage:
    """A caller's frame, from ``__cuda_array_interface__``."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: int | None
    """Where work that writes the frame may still be queued, if the producer says."""
    owner: object

    def part(self, box: Box) -> GpuImage:
        """A view of a box of the same memory."""
        corner = self.address + box.y0 * self.strides[0] + box.x0 * self.strides[1]
        return replace(self, address=corner, shape=(box.height, box.width, *self.shape[2:]))

    def turned(self) -> GpuImage:
        """A view of the same memory, turned by 180°."""
        last = sum(stride * (size - 1) for stride, size in zip(self.strides[:2], self.shape, strict=False))
        strides = (-self.strides[0], -self.strides[1], *self.strides[2:])
        return replace(self, address=self.address + last, strides=strides)

    @classmethod
    def from_interface(cls, interface: Mapping[str, Any], owner: object) -> GpuImage:
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        packed = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        strides = tuple(map(int, interface.get("strides") or packed))
        stream = int(interface.get("stream") or 0) or None
        return cls(int(interface["data"][0]), shape, strides, dtype, stream, owner)
