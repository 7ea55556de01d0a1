"""A product with weights, such as each of the fusion's layers, as a launch of product.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.engines.native.loops import Kernel
from radedge.engines.native.values import Buffer, Code, Element, Value, ceiling

# Weights, and their steps, which broadcast against them.
Whole = tuple[NDArray[np.int8], NDArray[np.float32]]

TILE = 16
_MOST_WARPS, _MOST_GROUPS = 24, 8  # With more, a thread would have too few registers.


class Matrix(NamedTuple):
    tiles: Buffer
    transposed: bool
    """Whether its tiles were laid out for its transpose."""
    column_steps: NDArray[np.float32] | None = None
    row_steps: NDArray[np.float32] | None = None
    """A gradient sums along the axis that has the steps, so they go on the other factor."""


class Matrices:
    """A graph's weights. A matrix that is the transpose of an earlier one shares its tiles."""

    def __init__(self) -> None:
        self._known: list[tuple[NDArray[Any], Buffer]] = []

    def of(self, weight: NDArray[Any], whole: Whole | None) -> Matrix:
        if whole is None:
            return self._stored(weight)
        matrix, steps = self._stored(whole[0]), whole[1]
        if len(steps) == 1:
            return matrix._replace(column_steps=np.resize(steps, weight.shape[1]))
        largest = steps.max()  # Or small gradients would underflow in FP16.
        return matrix._replace(
            column_steps=np.full(weight.shape[1], largest), row_steps=steps.ravel() / largest
        )

    def _stored(self, weight: NDArray[Any]) -> Matrix:
        for other, tiles in self._known:
            alike = (other.dtype, other.shape) == (weight.dtype, weight.T.shape)
            if alike and np.array_equal(other[0], weight.T[0]) and np.array_equal(other, weight.T):
                return Matrix(tiles, transposed=True)
        # Each axis is tiles × 4 × 2 × 2. product.cuh says which weights a thread has.
        parts = weight.reshape(len(weight) // TILE, 4, 2, 2, -1, 4, 2, 2)
        self._known.append((weight, tiles := Buffer.of(parts.transpose(4, 0, 5, 7, 1, 2, 6, 3))))
        return Matrix(tiles, transposed=False)


@dataclass(frozen=True)
class Product:
    """``source`` is dense and stored as ``kind``, or else has no place and is worked out in the kernel."""

    source: Value
    kind: Element
    matrix: Matrix
    target: Value

    def kernel(self, coming: Sequence[Buffer]) -> Kernel:
        """It also sends for the weights that are ``coming``, so that memory is never idle."""
        matrix, pointers = self.matrix, dict[Buffer, str]()
        rows, depth, columns = math.prod(self.source.shape[:-1]), self.source.shape[-1], self.target.shape[-1]
        tiles, cores = depth // TILE, self.kind.size == 2
        # With few rows, a block holds all of its weights before they are needed. With many, it needs the
        # registers for sums.
        few = rows <= 4
        held = (16 if cores else 8) // (1 if few else 2)
        most_warps = (_MOST_WARPS if cores else 16) if few else 8
        warps = min(max(ceiling(tiles, held), 4), most_warps)
        held = min(held, ceiling(tiles, warps))
        groups = min(ceiling(rows, 8), _MOST_GROUPS if cores else 1)
        blocks = columns // TILE * ceiling(rows, 8 * groups)

        code = Code(pointers)
        steps = "nullptr" if matrix.column_steps is None else code.pointer(Buffer.of(matrix.column_steps))
        sending = "".join(f"send_for<{each.bytes}, {blocks}>({code.pointer(each)});" for each in coming)
        numbers = ", ".join(map(str, (rows, depth, columns, int(matrix.transposed), warps, held, groups)))
        addresses = f"{code.pointer(matrix.tiles)}, {steps}, {code.pointer(self.target.stored_at.buffer)}"
        four = f"[&](unsigned row, unsigned place) {code.block(self._four)}"
        body = f"multiply<Product<{numbers}>, {self.kind.name}>({addresses}, {four}, [&] {{{sending}}});"
        return Kernel(
            f"multiply_{rows}x{columns}x{depth}",
            f"({code.parameters}) {{\n{body}\n}}",
            [*pointers],
            blocks,
            32 * warps,
            (1 if cores else 8) * warps * min(rows, 8 * groups) * TILE * 4,
            max(_MOST_WARPS // warps, 1) if few else 2,
        )

    def _four(self, code: Code) -> str:
        source, kind = self.source, self.kind.name
        row = code.unravel("row", source.shape[:-1])
        if source.location:
            return f"return load_pack<4>({source.location.address(code, [*row, 'place'])})"
        four = (f"narrow<{kind}>({code.read(source, [*row, code.count(f'place + {n}')])})" for n in range(4))
        return f"return Pack<{kind}, 4>{{{', '.join(four)}}}"
