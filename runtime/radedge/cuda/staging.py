"""Brings a frame to the GPU and describes it to the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from radedge.cuda.arrays import DeviceArray, GpuImage
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu, bytes_at
from radedge.cuda.nvrtc import HEADERS
from radedge.errors import InputError
from radedge.frames import Pixels
from radedge.geometry import Box

if TYPE_CHECKING:
    from radedge.running.contract import Picture

# struct View in view.cuh.
VIEW = np.dtype(
    [(name, np.int64) for name in ("pixels", "row_stride", "column_stride", "channel_stride")]
    + [(name, np.int64) for name in ("upload_from", "upload_bytes")]
    + [(name, np.int32) for name in ("width", "height", "resized_width", "resized_height", "left", "top")]
)

_FIRST_CAPACITY = 4 << 20  # Holds a 1280×1024 colour frame.
_UPLOAD_BLOCKS = 64


class Uploader:
    """The graph's own upload. A copy node has a fixed size, but a kernel can read it from the view."""

    def __init__(self, gpu: Gpu) -> None:
        self._kernels = gpu.kernels(HEADERS / "upload.cu")

    def run(self, views: DeviceArray) -> None:
        self._kernels.launch("upload", (_UPLOAD_BLOCKS, views.shape[0], 1), views)


class Staging:
    """Room for one frame, pinned and on the device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._room = _Room(gpu.device)
        gpu.resources.callback(self._room.free)
        self._room.reserve(_FIRST_CAPACITY)
        self._event = gpu.event()

    def view_of(self, picture: Picture, *, streaming: bool) -> tuple[int, ...]:
        """A row of the view table. When streaming, the frame starts its way at once, on the copy stream."""
        pixels, window = picture
        region = window.region
        if isinstance(pixels, GpuImage):
            place = self._from_gpu(pixels, region, streaming)
        else:
            place = self._from_host(pixels[region.slices], streaming)
        return (*place, region.width, region.height, window.width, window.height, window.left, window.top)

    def _from_host(self, pixels: Pixels, streaming: bool) -> tuple[int, ...]:
        room, size = self._room, pixels.size
        room.reserve(size)
        room.host[:size].reshape(pixels.shape)[...] = pixels
        channels = size // (pixels.shape[0] * pixels.shape[1])
        place = room.address, pixels.shape[1] * channels, channels, int(channels == 3)
        if not streaming:
            return (*place, room.mapped, size)
        self._gpu.device.upload(room.address, room.pinned, size, self._gpu.copy_stream)
        return (*place, 0, 0)

    def _from_gpu(self, image: GpuImage, region: Box, streaming: bool) -> tuple[int, ...]:
        gpu, device = self._gpu, self._gpu.device
        if device.owner_of(image.address) != device.ordinal:
            raise InputError(f"the frame is not on GPU {device.ordinal}, where the model is. Copy it there.")
        strides = (*image.strides[:2], image.strides[2] if image.shape[2:] == (3,) else 0)
        address = image.address + region.y0 * strides[0] + region.x0 * strides[1]
        device.record(self._event, image.stream)
        device.wait_for(gpu.copy_stream if streaming else gpu.stream, self._event)
        if streaming:
            # The producer may write its next frame here, so take a copy and make it wait for that.
            reach = [s * n for s, n in zip(strides, (region.height - 1, region.width - 1, 2), strict=True)]
            before, size = -sum(min(step, 0) for step in reach), sum(map(abs, reach)) + 1
            self._room.reserve(size)
            device.copy(self._room.address, address - before, size, gpu.copy_stream)
            device.record(self._event, gpu.copy_stream)
            device.wait_for(image.stream, self._event)
            address = self._room.address + before
        return (address, *strides, 0, 0)


class _Room:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._capacity = self.address = self.pinned = 0

    def reserve(self, size: int) -> None:
        """Grows by doubling. Graphs find the memory through views, so none is recorded again."""
        if size > self._capacity:
            self.free()
            capacity = 1 << (size - 1).bit_length()
            self.address = self._device.allocate(capacity)
            self.pinned = self._device.allocate_pinned(capacity)
            self.mapped, self.host = self._device.mapped(self.pinned), bytes_at(self.pinned, capacity)
            self._capacity = capacity

    def free(self) -> None:
        if self.address:
            self._device.free(self.address)
        if self.pinned:
            self._device.free_pinned(self.pinned)
        self._capacity = self.address = self.pinned = 0
