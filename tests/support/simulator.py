"""A GPU made of host memory, in place of ``radedge.cuda.driver.Device``, and stricter than the driver.

Queued work runs only when something waits for it, and only what that wait needs, so a missing
dependency gives a wrong answer every time. New memory is poisoned.
"""

import ctypes
import itertools
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial, wraps

import numpy as np

from radedge.cuda import nvrtc
from radedge.cuda.arrays import LEGACY_STREAM
from radedge.cuda.gpu import bytes_at
from radedge.errors import DeviceError
from support.kernels import library_of, run_kernel

_libc = ctypes.CDLL(None)  # Its allocator is the one that AddressSanitizer watches.


def _driver_call(method):
    @wraps(method)
    def call(self, *arguments):
        assert getattr(self._thread, "depth", 0), f"{method.__name__} with no current context"
        with self._lock:
            self.calls[method.__name__] += 1
            return method(self, *arguments)

    return call


def _not_while_capturing(method):
    @wraps(method)
    def call(self, *arguments):
        assert not getattr(self._thread, "capturing", False), f"{method.__name__} during capture"
        return method(self, *arguments)

    return _driver_call(call)


class SimulatedDevice:
    ordinal, name, capability, processors, integrated = 0, "Simulated GPU", (8, 7), 8, False
    shared_bytes, memory_bytes, bus, cuda_version = 164 << 10, 8 << 30, "0000:00:00.0", (13, 0)

    def __init__(self, backwards=False):
        self.backwards = backwards
        self.calls = Counter()
        self.downloaded = 0
        self.memory, self.pinned = {}, {}
        self.handles = {}
        self._queues = {LEGACY_STREAM: deque()}
        self._captures = {}
        self._numbers = itertools.count(100)
        self._thread = threading.local()
        self._lock = threading.RLock()

    @property
    def leaks(self):
        return len(self.memory) + len(self.pinned) + len(self.handles) + len(self._queues) - 1

    @contextmanager
    def current(self):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        try:
            yield
        finally:
            self._thread.depth -= 1

    @_not_while_capturing
    def allocate(self, size):
        return _allocate(self.memory, size)

    @_not_while_capturing
    def free(self, address):
        self._free(self.memory, address)

    @_not_while_capturing
    def allocate_pinned(self, size):
        return _allocate(self.pinned, size)

    @_driver_call
    def mapped(self, pinned):
        assert pinned in self.pinned
        return pinned

    @_not_while_capturing
    def free_pinned(self, address):
        self._free(self.pinned, address)

    @_driver_call
    def owner_of(self, address):
        return self.ordinal if _within(self.memory, address, 1) else None

    @_driver_call
    def upload(self, target, source, size, stream):
        self._transfer(target, source, size, stream, [target], source)

    @_driver_call
    def download(self, target, source, size, stream):
        self._transfer(target, source, size, stream, [source], target)
        self.enqueue(stream, lambda: setattr(self, "downloaded", self.downloaded + size))

    @_driver_call
    def copy(self, target, source, size, stream):
        self._transfer(target, source, size, stream, [target, source], None)

    @_driver_call
    def create_stream(self):
        stream = next(self._numbers)
        self._queues[stream] = deque()
        return stream

    @_driver_call
    def destroy_stream(self, stream):
        assert not self._queues.pop(stream), "a stream was destroyed with work queued"

    @_not_while_capturing
    def synchronize(self, stream):
        assert stream not in self._captures
        self._run(stream)

    @_driver_call
    def create_event(self):
        return self._handle([None])

    @_driver_call
    def destroy_event(self, event):
        del self.handles[event]

    @_driver_call
    def record(self, event, stream):
        assert stream not in self._captures
        reached = threading.Event()
        self.enqueue(stream, reached.set)
        self.handles[event][0] = stream, reached

    @_driver_call
    def wait_for(self, stream, event):
        self.enqueue(stream, partial(self._run, *self.handles[event][0]))

    @_not_while_capturing
    def wait(self, event):
        self._run(*self.handles[event][0])

    @_not_while_capturing
    def create_timer(self):
        return self._handle([])

    @_driver_call
    def stamp(self, timer, stream):
        assert stream in self._captures
        self.enqueue(stream, lambda: self.handles[timer].append(time.perf_counter_ns()))

    @_not_while_capturing
    def elapsed(self, start, end):
        assert len(self.handles[start]) == len(self.handles[end])
        return self.handles[end][-1] - self.handles[start][-1]

    @_driver_call
    def free_memory(self):
        return self.memory_bytes - sum(self.memory.values())

    @_not_while_capturing
    def load_module(self, cubin):
        if nvrtc.version()[0] > self.cuda_version[0]:  # Each major version has its own ELF ABI.
            raise DeviceError("CUDA: cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE.")
        return self._handle(library_of(cubin.decode()))  # The fixture passes the source as the cubin.

    @_not_while_capturing
    def unload_module(self, module):
        del self.handles[module]

    @_not_while_capturing
    def function(self, module, name, shared=0):
        assert shared <= self.shared_bytes - 1024  # The driver keeps that much for each block.
        function = getattr(self.handles[module], f"launch_{name}")
        function.library, function.shared = self.handles[module], shared
        return function

    @_driver_call
    def launch(self, function, grid, threads, arguments, stream, shared=0, early=False):
        assert 0 < threads <= 1024
        assert shared <= function.shared
        assert min(grid) > 0
        assert max(grid[1:]) <= 65535
        arguments = list(arguments)

        def run():
            for value in arguments:
                known = any(_within(table, value, 1) for table in (self.memory, self.pinned))
                assert abs(value) < 1 << 20 or known, "not a device address"
            run_kernel(function, grid, threads, arguments, self.backwards, shared)

        self.enqueue(stream, run)

    @_not_while_capturing
    def begin_capture(self, stream):
        assert stream != LEGACY_STREAM
        self._captures[stream], self._thread.capturing = [], True

    @_driver_call
    def end_capture(self, stream):
        assert self._thread.capturing
        self._thread.capturing = False
        return self._handle(self._captures.pop(stream))

    @_not_while_capturing
    def replay(self, graph, stream):
        for work in self.handles[graph]:
            self.enqueue(stream, work)

    @_driver_call
    def destroy_graph(self, graph):
        del self.handles[graph]

    # The rest is for the libraries that share the device.

    def enqueue(self, stream, work):
        with self._lock:
            capturing = getattr(self._thread, "capturing", False)
            assert capturing == (stream in self._captures), "work strayed into or out of a capture"
            (self._captures if capturing else self._queues)[stream].append(work)

    def view(self, address, shape, dtype=np.float32):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert _within(self.memory, address, size), "not device memory"
        return bytes_at(address, size).view(dtype).reshape(shape)

    def _handle(self, content):
        handle = next(self._numbers)
        self.handles[handle] = content
        return handle

    def _transfer(self, target, source, size, stream, on_device, on_host):
        if on_host is not None and stream in self._captures:
            assert _within(self.pinned, on_host, size), "a graph copies pageable memory"

        def move():
            assert all(_within(self.memory, address, size) for address in on_device), "outside device memory"
            ctypes.memmove(target, source, size)

        self.enqueue(stream, move)

    def _run(self, stream, until=None):
        while not (until and until.is_set()) and self._queues[stream]:
            self._queues[stream].popleft()()

    def _free(self, table, address):
        for stream in self._queues:  # As in the driver, freeing waits for everything.
            self._run(stream)
        del table[address]
        _libc.free(ctypes.c_void_p(address))


def _allocate(table, size):
    assert size > 0
    address = ctypes.c_void_p()
    assert _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(256), ctypes.c_size_t(size)) == 0
    ctypes.memset(address, 0xFF, size)
    table[address.value] = size
    return address.value


def _within(table, address, size):
    return any(start <= address and address + size <= start + length for start, length in table.items())
