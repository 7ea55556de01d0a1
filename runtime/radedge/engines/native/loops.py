"""The kernels that store formulas and reductions. loops.cuh has their outlines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from radedge.bundle.manifest import Shape
from radedge.engines.native.values import LANES, Buffer, Code, Index, Place, Value, ceiling

# A loop whose results fit one block, with up to so many terms, shares a launch with others like it.
_SMALL_TERMS = 8192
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


class Reduction(NamedTuple):
    shape: Shape
    type: str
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

        return Value(self.shape, self.type, formula, self.length * self.cost)


@dataclass(frozen=True)
class Loop:
    source: Value | Reduction
    target: Place

    @property
    def small(self) -> bool:
        count = math.prod(self.source.shape)
        length = 1 if isinstance(self.source, Value) else self.source.length
        return count <= _ONE_BLOCK and count * length <= _SMALL_TERMS

    def write(self, code: Code) -> tuple[str, int]:
        """Its statement, and how many blocks that needs."""
        source, threads = self.source, _ONE_BLOCK if self.small else _MANY_BLOCKS
        count, lanes = math.prod(source.shape), self._lanes()
        store = "[&](unsigned i, const float* values, unsigned lane = 0) " + code.block(self._store)
        if isinstance(source, Value):
            load = code.block(lambda inner: f"return {inner.read(source, self._index(inner))}")
            outline = f"each<{threads}, {count // lanes}, {lanes}>"
            statement = f"{outline}([&](unsigned i, unsigned lane) {load}, {store});"
            return statement, ceiling(count // lanes, threads)
        most = threads // count if self.small else min(_BUSY // count, threads if source.along else 32)
        team = 1 << max(min(most, source.length // 4), 1).bit_length() - 1
        term = code.block(lambda inner: f"return {source.term(inner, self._index(inner), 'step')}")
        outline = (
            f"reduce<{threads}, {count}, {source.length}, {team}, {int(source.along)}, {source.combine}>"
        )
        return f"{outline}([&](unsigned i, unsigned step) {term}, {store});", ceiling(count * team, threads)

    def _lanes(self) -> int:
        """A thread takes several channels of a pixel, where either side has them next to each other."""
        source = self.source
        if self.small or not isinstance(source, Value) or len(source.shape) != 4 or source.shape[1] % LANES:
            return 1
        return LANES if source.channels_last or self.target.strides[1] == 1 else 1

    def _index(self, code: Code) -> Index:
        """Neighbouring threads write neighbouring memory."""
        sizes, lanes = list(self.source.shape), self._lanes()
        if lanes > 1:
            sizes[1] //= lanes
        order = sorted(range(len(sizes)), key=lambda axis: -self.target.strides[axis])
        found = code.unravel("i", tuple(sizes[axis] for axis in order))
        index = [found[order.index(axis)] for axis in range(len(sizes))]
        if lanes > 1:
            index[1] = code.lane_from(code.count(f"{index[1]} * {lanes}"))
        return index

    def _store(self, code: Code) -> str:
        source, target, lanes = self.source, self.target, self._lanes()
        address = target.address(code, self._index(code))
        if isinstance(source, Reduction):
            return f"*({address}) = narrow<{target.buffer.type}>({source.finish.format('*values')})"
        apart, whole = (target.strides[1], target.whole_lanes) if lanes > 1 else (0, False)
        return f"put<{lanes}, {apart}, {int(whole)}>({address}, values)"


def kernel_of(loops: Sequence[Loop]) -> Kernel:
    """Of one loop, or of several small ones."""
    pointers: dict[Buffer, str] = {}
    statements, blocks = zip(*(loop.write(Code(pointers)) for loop in loops), strict=True)
    parameters = ", ".join(f"{buffer.type}* {name}" for buffer, name in pointers.items())
    body = "\n__syncthreads();\n".join(statements)
    # One block cannot hide a trip to memory, so its constants are sent for while it waits its turn.
    constants = [buffer for buffer in pointers if buffer.content is not None and loops[0].small]
    early = "".join(
        f"if (threadIdx.x == {32 * number}) prefetch({pointers[buffer]}, {ceiling(buffer.bytes, 16) * 16});\n"
        for number, buffer in enumerate(constants)
    )
    definition = f"({parameters}) {{\n{early}await_previous();\n{body}\n}}"
    threads = _ONE_BLOCK if loops[0].small else _MANY_BLOCKS
    return Kernel("loops", definition, [*pointers], max(blocks), threads, shared=4 * threads)
