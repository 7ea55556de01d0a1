"""A compiled graph, as it is cached."""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from typing import NamedTuple

SCRATCH, WEIGHTS = "#scratch", "#weights"  # Beside the graph's tensors, the memory that a launch may name.


class Target(NamedTuple):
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
    def from_bytes(cls, content: bytes) -> Plan:
        cubins, launches, scratch, weights = json.loads(content)
        return cls(
            [b64decode(each) for each in cubins], [Launch(*each) for each in launches], scratch, weights
        )
