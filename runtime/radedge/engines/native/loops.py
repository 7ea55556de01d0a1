"""The kernels that store formulas and reductions. loops.cuh has their outlines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from radedge.bundle.manifest import Shape
from radedge.engines.native.values import FLOAT, LANES, Buffer, Code, Index, Location, Value, ceiling

# Small loops in a row share a launch, with one block for each frame. These limits are for a frame.
_SMALL_RESULTS, _SMALL_TERMS = 4096, 16384
_ONE_BLOCK, _MANY_BLOCKS = 1024, 256  # Threads in a block.
_BUSY = 1 << 16  # A reduction is shared out until it has about this many threads.


class Kernel(NamedTuple):
    label: str
    definition: str
    """All that follows its name."""
    buffers: list[Buffer]
    blocks: int
    threads: int
    shared: int
    resident: int
    """How many of its blocks a processor must have the registers for."""
    beside: bool = False
    """Whether it runs while the kernel before it does."""


class Reduction(NamedTuple):
    shape: Shape
    length: int
    term: Callable[[Code, Index, str], str]
    cost: int
    along: bool
    """Whether its terms lie closer in memory than its results do."""
    combine: str = "Sum"
    finish: str = "{}"

    def unrolled(self) -> Value:
        def formula(code: Code, index: Index) -> str:
            terms = (self.term(code, index, str(step)) for step in range(self.length))
            return self.finish.format(reduce(f"{self.combine}::of({{}}, {{}})".format, terms))

        return Value(self.shape, FLOAT, formula, self.length * self.cost)


@dataclass(frozen=True)
class Loop:
    source: Value | Reduction
    target: Location

    def is_small(self, frames: int) -> bool:
        """Whether one block can do each frame's part. With several, frames must be its first axis."""
        source = self.source
        count = math.prod(source.shape) // frames
        if frames > 1 and source.shape[:1] != (frames,):
            return False
        if isinstance(source, Value):
            return count <= _SMALL_RESULTS
        return count <= _ONE_BLOCK and count * source.length <= _SMALL_TERMS

    def write(self, code: Code, frames: int | None) -> tuple[str, int]:
        """Its statement, and how many blocks that needs: one for each of ``frames``, if that is given."""
        source, threads = self.source, _ONE_BLOCK if frames else _MANY_BLOCKS
        lanes = 1 if frames else self._lanes()
        count = math.prod(source.shape) // lanes
        store = code.block(lambda inner: self._store(inner, lanes))
        store = f"[&](unsigned i, const float* values, unsigned lane = 0) {store}"
        if isinstance(source, Value):
            share = count // frames if frames else threads
            load = code.block(lambda inner: f"return {inner.read(source, self._index(inner, lanes))}")
            outline = f"each<{threads}, {count}, {share}, {lanes}>"
            return f"{outline}([&](unsigned i, unsigned lane) {load}, {store});", ceiling(count, share)
        most = threads * frames // count if frames else min(_BUSY // count, threads if source.along else 32)
        team = 1 << max(min(most, source.length // 4), 1).bit_length() - 1
        share = count // frames if frames else threads // team
        term = code.block(lambda inner: f"return {source.term(inner, self._index(inner, 1), 'step')}")
        numbers = ", ".join(map(str, (threads, count, share, source.length, team, int(source.along))))
        statement = f"reduce<{numbers}, {source.combine}>([&](unsigned i, unsigned step) {term}, {store});"
        return statement, ceiling(count, share)

    def _lanes(self) -> int:
        """A thread takes several channels of a pixel, where either side has them next to each other."""
        source = self.source
        if not isinstance(source, Value) or len(source.shape) != 4 or source.shape[1] % LANES:
            return 1
        return LANES if source.channels_last or self.target.strides[1] == 1 else 1

    def _index(self, code: Code, lanes: int) -> Index:
        """Neighbouring threads write neighbouring memory."""
        sizes = list(self.source.shape)
        if lanes > 1:
            sizes[1] //= lanes
        order = sorted(range(len(sizes)), key=lambda axis: -self.target.strides[axis])
        found = code.unravel("i", tuple(sizes[axis] for axis in order))
        index = [found[order.index(axis)] for axis in range(len(sizes))]
        if lanes > 1:
            index[1] = code.lane_from(code.count(f"{index[1]} * {lanes}"))
        return index

    def _store(self, code: Code, lanes: int) -> str:
        source, target = self.source, self.target
        address = target.address(code, self._index(code, lanes))
        if isinstance(source, Reduction):
            return f"*({address}) = {source.finish.format('*values')}"
        apart, whole = (target.strides[1], target.whole_lanes) if lanes > 1 else (0, False)
        return f"put<{lanes}, {apart}, {int(whole)}>({address}, values, {target.buffer.type.per_step.hex()}f)"


def kernel_of(loops: Sequence[Loop], frames: int) -> Kernel:
    """Of one loop, or of several small ones."""
    pointers: dict[Buffer, str] = {}
    several = len(loops) > 1
    written = [loop.write(Code(pointers), frames if several else None) for loop in loops]
    body = "\n__syncthreads();\n".join(statement for statement, _ in written)
    # One block cannot hide a trip to memory, so its constants are sent for while it waits its turn.
    constants = [buffer for buffer in pointers if buffer.content is not None and several]
    early = "".join(
        f"if (threadIdx.x == {32 * number}) prefetch({pointers[buffer]}, {ceiling(buffer.bytes, 16) * 16});\n"
        for number, buffer in enumerate(constants)
    )
    definition = f"({Code(pointers).parameters}) {{\n{early}await_previous();\n{body}\n}}"
    threads = _ONE_BLOCK if several else _MANY_BLOCKS
    return Kernel("loops", definition, [*pointers], written[0][1], threads, 4 * threads, 512 // threads or 1)
