"""A compiled graph, as it is cached and queued."""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from typing import NamedTuple

from radedge.cuda.gpu import Gpu

SCRATCH, WEIGHTS = "#scratch", "#weights"  # Beside the graph's tensors, the memory that a launch may name.


class GpuSpec(NamedTuple):
    """All that a plan depends on in a GPU."""

    capability: tuple[int, int]
    processors: int
    shared_bytes: int
    """Of each processor."""


class Launch(NamedTuple):
    module: int
    name: str
    blocks: int
    threads: int
    shared: int
    arguments: list[tuple[str, int]]
    """Each is some memory's name, and a number of bytes into it."""


class Plan(NamedTuple):
    cubins: list[bytes]
    launches: list[Launch]
    scratch: int
    weights: str
    """The hash of the packed weights, which plans for other batch sizes share."""

    def to_bytes(self) -> bytes:
        return json.dumps([[b64encode(cubin).decode() for cubin in self.cubins], *self[1:]]).encode()

    @classmethod
    def from_bytes(cls, content: memoryview) -> Plan:
        cubins, launches, scratch, weights = json.loads(bytes(content))
        return cls(
            [b64decode(each) for each in cubins], [Launch(*each) for each in launches], scratch, weights
        )

    def bind(self, addresses: Mapping[str, int], gpu: Gpu) -> Callable[[], None]:
        """A function that queues its kernels, on the memory at these addresses."""
        device, stream = gpu.device, gpu.stream
        modules = [gpu.module(cubin) for cubin in self.cubins]
        functions = [device.function(modules[each.module], each.name, each.shared) for each in self.launches]

        def enqueue() -> None:
            for function, each in zip(functions, self.launches, strict=True):
                arguments = [addresses[name] + offset for name, offset in each.arguments]
                grid = each.blocks, 1, 1
                device.launch(function, grid, each.threads, arguments, stream, each.shared, True)

        return enqueue
