"""Every call to the CUDA driver. Handles and addresses are plain integers.

Tests put a simulator in place of ``Device``, so nothing here decides anything.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from radedge.errors import DeviceError, UnavailableError


def open_device(ordinal: int) -> Device:
    """Raises ``DeviceError`` with the remedy if there is no such GPU."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise UnavailableError(
            "cuda-bindings is not installed. Run: pip install 'radedge[cuda13]' "
            "(cuda12 on JetPack 6, or with a driver before 580)."
        ) from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # DynamicLibNotFoundError is one.
        raise UnavailableError(
            "no NVIDIA driver was found. Install one if this machine has an NVIDIA GPU."
        ) from None
    if status:
        raise UnavailableError(
            f"the driver found no usable GPU ({status.name}). Check nvidia-smi, "
            "or on a Jetson that this user is in the groups video and render."
        )
    return Device(driver, ordinal)


def is_jetson(device: Device) -> bool:
    """GB10 shares its memory with the CPU too, but takes the libraries of a desktop."""
    return device.integrated and device.capability < (12, 0)


class Device:
    """One GPU, through its primary context, which PyTorch, CuPy and TensorRT share."""

    def __init__(self, driver: Any, ordinal: int) -> None:
        self._cu = driver
        count = self._call("cuDeviceGetCount")
        if ordinal >= count:
            raise DeviceError(f"there is no GPU {ordinal}: the driver sees {count}, numbered from 0.")
        self._device = self._call("cuDeviceGet", ordinal)
        self._context = None
        self.ordinal = ordinal
        self.name: str = self._call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.capability = (
            self._attribute("COMPUTE_CAPABILITY_MAJOR"),
            self._attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
        self.integrated = bool(self._attribute("INTEGRATED"))
        self.memory_bytes = int(self._call("cuDeviceTotalMem", self._device))
        version = int(self._call("cuDriverGetVersion"))
        self.cuda_version = version // 1000, version % 1000 // 10
        """The newest that the driver supports."""

    @property
    def bus(self) -> str:
        """Its PCI address, by which nvidia-smi knows it. Asked only then, as a Jetson's GPU has none."""
        return str(self._call("cuDeviceGetPCIBusId", 32, self._device).split(b"\0")[0].decode())

    @contextmanager
    def current(self) -> Iterator[None]:
        """Every other method needs this. The thread's own context is put back afterwards."""
        if self._context is None:
            # Never released: other libraries may still be using it when the process ends.
            self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_pinned(self, size: int) -> int:
        return int(self._call("cuMemHostAlloc", size, self._cu.CU_MEMHOSTALLOC_DEVICEMAP))

    def mapped(self, pinned: int) -> int:
        """The address at which kernels see pinned memory."""
        return int(self._call("cuMemHostGetDevicePointer", pinned, 0))

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def owner_of(self, address: int) -> int | None:
        """The GPU that holds this address, if one does."""
        attribute = self._cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = self._cu.cuPointerGetAttribute(attribute, address)
        return None if status else int(ordinal)

    def upload(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", target, source, size, stream)

    def download(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", target, source, size, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, stream)

    def create_stream(self) -> int:
        return int(self._call("cuStreamCreate", int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy", stream)

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def create_event(self) -> int:
        return int(self._call("cuEventCreate", int(self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def destroy_event(self, event: int) -> None:
        self._call("cuEventDestroy", event)

    def record(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def wait_for(self, stream: int, event: int) -> None:
        """The stream waits; the host goes on."""
        self._call("cuStreamWaitEvent", stream, event, 0)

    def wait(self, event: int) -> None:
        self._call("cuEventSynchronize", event)

    def create_timer(self) -> int:
        """An event that keeps the time at which it was reached."""
        return int(self._call("cuEventCreate", int(self._cu.CUevent_flags.CU_EVENT_DEFAULT)))

    def stamp(self, timer: int, stream: int) -> None:
        """Only while capturing: every replay records the timer."""
        external = int(self._cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
        self._call("cuEventRecordWithFlags", timer, stream, external)

    def elapsed(self, start: int, end: int) -> int:
        """Nanoseconds between two timers that have been reached."""
        return round(1e6 * float(self._call("cuEventElapsedTime", start, end)))

    def free_memory(self) -> int:
        return int(self._call("cuMemGetInfo"))

    def load_module(self, cubin: bytes) -> int:
        return int(self._call("cuModuleLoadData", cubin))

    def unload_module(self, module: int) -> None:
        self._call("cuModuleUnload", module)

    def function(self, module: int, name: str, shared: int = 0) -> int:
        """``shared`` is the dynamic shared memory that its launches will ask for."""
        function = self._call("cuModuleGetFunction", module, name.encode())
        if shared:
            names = self._cu.CUfunction_attribute
            self._call(
                "cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared
            )
            # Kernels overlap only if they divide the cache alike.
            self._call(
                "cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
            )
        return int(function)

    def launch(
        self,
        function: int,
        grid: tuple[int, int, int],
        threads: int,
        arguments: Sequence[int],
        stream: int,
        shared: int = 0,
        early: bool = False,
    ) -> None:
        """Arguments are addresses or integers; an ``int`` parameter reads the low half of its word.

        An ``early`` kernel waits for the one before it by itself, so may start before that has ended.
        """
        early = early and self.capability >= (9, 0)
        config, pointers, _alive = _launch_of(
            self._cu, grid, threads, tuple(arguments), stream, shared, early
        )
        self._call("cuLaunchKernelEx", config, function, pointers, 0)

    def begin_capture(self, stream: int) -> None:
        # Thread-local, so that the application's other threads can go on using CUDA.
        mode = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", stream, mode)

    def end_capture(self, stream: int) -> int:
        graph = self._call("cuStreamEndCapture", stream)
        try:
            return int(self._call("cuGraphInstantiate", graph, 0))
        finally:
            self._call("cuGraphDestroy", graph)

    def replay(self, graph: int, stream: int) -> None:
        self._call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        self._call("cuGraphExecDestroy", graph)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

    def _call(self, name: str, *arguments: object) -> Any:
        status, *values = getattr(self._cu, name)(*arguments)
        if status:
            full = status.name == "CUDA_ERROR_OUT_OF_MEMORY"
            remedy = "Use a smaller batch, or free the GPU's memory" if full else "Run `radedge doctor`"
            raise DeviceError(f"CUDA: {name} failed with {status.name}. {remedy}.")
        return values[0] if values else None


@lru_cache(maxsize=256)
def _launch_of(
    cu: Any,
    grid: tuple[int, int, int],
    threads: int,
    arguments: tuple[int, ...],
    stream: int,
    shared: int,
    early: bool,
) -> tuple[Any, int, object]:
    """A launch's configuration, the address of its arguments, and what holds them. Each frame repeats one."""
    values = np.array(arguments, np.int64)
    pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.int64)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, stream
    if early:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config, pointers.ctypes.data, (values, pointers)
