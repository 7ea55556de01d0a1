"""Brings a frame to the GPU and describes it to the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import MAX_SIDE
from radedge.core.geometry import Box, Window
from radedge.cuda.arrays import LEGACY_STREAM, DeviceArray, GpuImage
from radedge.cuda.driver import Device
from radedge.cuda.gpu import THREADS, Gpu, Kernels, bytes_at
from radedge.cuda.nvrtc import HEADERS
from radedge.errors import InputError

# struct View in view.cuh.
VIEW = np.dtype(
    [(name, np.int64) for name in ("pixels", "row_stride", "column_stride", "channel_stride")]
    + [(name, np.int64) for name in ("upload_from", "upload_bytes")]
    + [(name, np.int32) for name in ("width", "height", "resized_width", "resized_height", "left", "top")]
)

_FIRST_CAPACITY = 4 << 20  # Holds a 1280×1024 colour frame.
_UPLOAD_BLOCKS = 128
_SIDE = 224  # Of the squares that resample.cuh makes.
_TAPS = (2 + 152, _SIDE)  # struct Taps.


def pixel_view(address: int) -> tuple[int, ...]:
    """A view of one grey pixel, enlarged beyond any network's input."""
    return address, 0, 0, 0, 0, 0, 1, 1, MAX_SIDE, MAX_SIDE, 0, 0


def sizes_of(window: Window) -> tuple[int, ...]:
    """The last fields of a view."""
    return window.region.width, window.region.height, window.width, window.height, window.left, window.top


def download(device: Device, image: GpuImage) -> NDArray[Any]:
    """A copy on the host, made once the work that writes the frame is done."""
    reach = [stride * (size - 1) for stride, size in zip(image.strides, image.shape, strict=True)]
    before = -sum(min(step, 0) for step in reach)
    span = np.empty(sum(map(abs, reach)) + image.dtype.itemsize, np.uint8)
    stream = image.stream or LEGACY_STREAM
    with device.current():
        _check_owner(device, image)
        device.download(span.ctypes.data, image.address - before, span.nbytes, stream)
        device.synchronize(stream)
    return np.ndarray(image.shape, image.dtype, span, before, image.strides)


def _check_owner(device: Device, image: GpuImage) -> None:
    if device.owner_of(image.address) != device.ordinal:
        raise InputError(f"the frame is not on GPU {device.ordinal}, where the model is. Copy it there.")


class Uploader:
    """Starts each batch. It is outside the graph, so that it runs while the graph is being launched."""

    def __init__(self, gpu: Gpu, views: DeviceArray) -> None:
        self._kernels, self._views = gpu.kernels(HEADERS / "upload.cu"), views

    def run(self, pinned_views: int, *, with_pixels: bool) -> None:
        grid = _UPLOAD_BLOCKS if with_pixels else 1, self._views.shape[0], 1
        self._kernels.launch("upload", grid, pinned_views, self._views)


class Staging:
    """Room for one frame, pinned and on the device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pinned = _Room(gpu, gpu.device.allocate_pinned, gpu.device.free_pinned)
        self._on_device = _Room(gpu, gpu.device.allocate, gpu.device.free)
        self._host, self._mapped = np.empty(0, np.uint8), 0  # The pinned room, as NumPy and kernels see it.
        self._event = gpu.event()

    def view_of(self, pixels: NDArray[Any] | GpuImage, window: Window, *, streaming: bool) -> tuple[int, ...]:
        """A row of the view table. When streaming, the frame starts its way at once, on the copy stream."""
        region = window.region
        if isinstance(pixels, GpuImage):
            layout = self._from_gpu(pixels, region, streaming)
        else:
            layout = self._from_host(pixels[region.slices], streaming)
        return (*layout, *sizes_of(window))

    def _from_host(self, pixels: NDArray[Any], streaming: bool) -> tuple[int, ...]:
        device, size = self._gpu.device, pixels.nbytes
        pinned, address = self._pinned.reserve(size), self._on_device.reserve(size)
        if self._host.size != self._pinned.capacity:
            self._host, self._mapped = bytes_at(pinned, self._pinned.capacity), device.mapped(pinned)
        # A frame that is turned by 180° is copied in its stored order, which is faster. Its view turns it.
        way = -1 if streaming and max(pixels.strides[:2]) < 0 else 1
        np.ndarray(pixels.shape, pixels.dtype, self._host)[...] = pixels if way > 0 else pixels[::-1, ::-1]
        step = size // (pixels.shape[0] * pixels.shape[1])
        first = address if way > 0 else address + size - step
        layout = first, way * pixels.shape[1] * step, way * step, int(pixels.shape[2:] == (3,))
        if not streaming:
            return (*layout, self._mapped, size)
        device.upload(address, pinned, size, self._gpu.copy_stream)
        return (*layout, 0, 0)

    def _from_gpu(self, image: GpuImage, region: Box, streaming: bool) -> tuple[int, ...]:
        gpu, device = self._gpu, self._gpu.device
        _check_owner(device, image)
        strides = (*image.strides[:2], image.strides[2] if image.shape[2:] == (3,) else 0)
        address = image.address + region.y0 * strides[0] + region.x0 * strides[1]
        # PyTorch and PyCUDA name no stream yet work on the default one.
        device.record(self._event, image.stream or LEGACY_STREAM)
        device.wait_for(gpu.copy_stream if streaming else gpu.stream, self._event)
        if not streaming:
            return (address, *strides, 0, 0)
        # The producer may write its next frame here, so take a copy and hold the producer back until then.
        reach = [s * n for s, n in zip(strides, (region.height - 1, region.width - 1, 2), strict=True)]
        before, size = -sum(min(step, 0) for step in reach), sum(map(abs, reach)) + image.dtype.itemsize
        copy = self._on_device.reserve(size)
        device.copy(copy, address - before, size, gpu.copy_stream)
        device.record(self._event, gpu.copy_stream)
        if image.stream:
            device.wait_for(image.stream, self._event)
        else:
            device.wait(self._event)  # Its next write could be on any stream.
        return (copy + before, *strides, 0, 0)


class _Room:
    """Memory that grows by doubling. The graph finds it through a view, so is not recorded again."""

    def __init__(self, gpu: Gpu, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free = allocate, free
        self.capacity = self._address = 0
        gpu.resources.callback(self._release)
        self.reserve(_FIRST_CAPACITY)

    def reserve(self, size: int) -> int:
        if size > self.capacity:
            self._release()
            capacity = 1 << (size - 1).bit_length()
            self._address, self.capacity = self._allocate(capacity), capacity
        return self._address

    def _release(self) -> None:
        if self.capacity:
            self.capacity = 0
            self._free(self._address)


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
