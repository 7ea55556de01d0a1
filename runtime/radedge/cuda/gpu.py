"""One runner's share of a GPU: its streams, and everything that must be freed with it."""

from __future__ import annotations

import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from radedge.cuda import nvrtc
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.driver import Device
from radedge.errors import DeviceError, UsageError

THREADS = 256  # In every block; view.cuh has the same number.


class Gpu:
    """Methods are called inside ``in_use``, except ``drain`` and ``close``."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.resources = ExitStack()
        """Unwound on closing, with the context current and the streams idle."""
        self._turn = threading.Condition()
        self._waiters = 0
        with device.current():
            self.stream, self.copy_stream = device.create_stream(), device.create_stream()
        self._release = weakref.finalize(
            self, _release, device, (self.stream, self.copy_stream), self.resources
        )
        self._release.atexit = False  # By then the driver may be gone, and it frees everything anyway.

    @contextmanager
    def in_use(self, *, exclusive: bool = True) -> Iterator[Device]:
        """Make the context current on this thread. Only waiting needs no exclusive use."""
        with self._turn:
            if not self._release.alive:
                raise UsageError("The model is closed. Load it again.")
            if exclusive:
                with self.device.current():
                    yield self.device
                return
            self._waiters += 1
        try:
            with self.device.current():
                yield self.device
        finally:
            with self._turn:
                self._waiters -= 1
                self._turn.notify_all()

    def array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        address = self.device.allocate(max(math.prod(shape) * np.dtype(dtype).itemsize, 1))
        self.resources.callback(self.device.free, address)
        return DeviceArray(address, shape, np.dtype(dtype))

    def pinned(self, size: int) -> NDArray[np.uint8]:
        address = self.device.allocate_pinned(size)
        self.resources.callback(self.device.free_pinned, address)
        return bytes_at(address, size)

    def event(self) -> int:
        event = self.device.create_event()
        self.resources.callback(self.device.destroy_event, event)
        return event

    def module(self, cubin: bytes) -> int:
        module = self.device.load_module(cubin)
        self.resources.callback(self.device.unload_module, module)
        return module

    def kernels(self, source: Path, *, early: bool = False) -> Kernels:
        """``early`` promises that each of them starts with ``await_previous``."""
        module = self.module(nvrtc.cubin_of(source, self.device.capability))
        return Kernels(self.device, module, self.stream, early)

    def write(self, target: DeviceArray, value: NDArray[Any]) -> None:
        """Waits, so it is for set-up only."""
        source = np.ascontiguousarray(value, target.dtype).reshape(target.shape)
        self.device.upload(target.address, source.ctypes.data, source.nbytes, self.stream)
        self.device.synchronize(self.stream)

    def read(self, source: DeviceArray) -> NDArray[Any]:
        """Waits, so it is for set-up only."""
        value = np.empty(source.shape, source.dtype)
        self.device.download(value.ctypes.data, source.address, value.nbytes, self.stream)
        self.device.synchronize(self.stream)
        return value

    def capture(self, enqueue: Callable[[], None]) -> int:
        """Record what ``enqueue`` puts on the stream into a graph."""
        device = self.device
        # Libraries set themselves up on first use, and cannot while capturing.
        enqueue()
        device.synchronize(self.stream)
        collecting = gc.isenabled()
        gc.disable()  # A collected object might free GPU memory, which would spoil the capture.
        try:
            device.begin_capture(self.stream)
            try:
                enqueue()
            except BaseException:
                with suppress(DeviceError):
                    device.destroy_graph(device.end_capture(self.stream))
                raise
            graph = device.end_capture(self.stream)
        finally:
            if collecting:
                gc.enable()
        self.resources.callback(device.destroy_graph, graph)
        return graph

    def drain(self) -> None:
        with suppress(UsageError), self.in_use() as device:  # Closing has drained it.
            device.synchronize(self.copy_stream)
            device.synchronize(self.stream)

    def close(self) -> None:
        with self._turn:
            self._turn.wait_for(lambda: not self._waiters)
            self._release()


class Kernels:
    """The kernels of one ``.cu`` file, launched on the compute stream."""

    def __init__(self, device: Device, module: int, stream: int, early: bool) -> None:
        self._device, self._module, self._stream, self._early = device, module, stream, early
        self._functions: dict[str, int] = {}

    def launch(self, name: str, grid: tuple[int, int, int], *arguments: DeviceArray | int) -> None:
        if name not in self._functions:
            self._functions[name] = self._device.function(self._module, name)
        values = [value.address if isinstance(value, DeviceArray) else value for value in arguments]
        self._device.launch(self._functions[name], grid, THREADS, values, self._stream, 0, self._early)


def bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    # Not a ctypes array: each length would make a new type, which takes time and is never freed.
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _release(device: Device, streams: tuple[int, int], resources: ExitStack) -> None:
    # After a fault every call fails, and the first error has already been raised.
    with suppress(DeviceError), device.current():
        for stream in streams:
            device.synchronize(stream)
        resources.close()
        for stream in streams:
            device.destroy_stream(stream)
