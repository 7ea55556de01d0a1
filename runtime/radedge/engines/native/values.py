"""Tensors as formulas. Nothing is computed until a kernel asks for an element, so operators fuse."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.manifest import Shape

Index = Sequence[str]  # A C++ expression for each axis.

LANES = 8  # Channels are padded to a multiple of this, so that a thread moves them together.
LANE = "_lane"  # Ends the name of a channel whose thread takes all LANES from the one that the rest names.


class Element(NamedTuple):
    """How numbers are stored."""

    name: str
    """In the kernels."""
    size: int
    step: float = 1.0
    """INT8 stores whole multiples of this."""

    @property
    def per_step(self) -> float:
        return float(np.float32(1) / np.float32(self.step))


FLOAT, HALF, BFLOAT, INT8 = Element("float", 4), Element("Half", 2), Element("Bfloat", 2), Element("Int8", 1)
ELEMENTS = {"float32": FLOAT, "float16": HALF, "bfloat16": BFLOAT, "int8": INT8}  # By NumPy's names.


@dataclass(eq=False)
class Buffer:
    """Scratch memory, unless it is one of the graph's tensors or has constant content."""

    type: Element
    elements: int
    tensor: str | None = None
    content: NDArray[Any] | None = None

    @property
    def bytes(self) -> int:
        return self.elements * self.type.size

    @classmethod
    def of(cls, content: NDArray[Any]) -> Buffer:
        return cls(ELEMENTS[content.dtype.name], content.size, content=content)


@dataclass(frozen=True)
class Location:
    """A strided view of a buffer, in elements."""

    buffer: Buffer
    strides: Shape
    offset: int = 0

    @property
    def whole_lanes(self) -> bool:
        """Whether every ``LANES`` channels of a picture lie together, and aligned."""
        others = self.offset, *self.strides[:1], *self.strides[2:]
        return len(self.strides) == 4 and self.strides[1] == 1 and all(each % LANES == 0 for each in others)

    def address(self, code: Code, index: Index) -> str:
        """Of the element, or of the first of its lanes."""
        first = [each.removesuffix(LANE) for each in index]
        return f"{code.pointer(self.buffer)} + ({flat(first, self.strides, self.offset)})"

    def element(self, code: Code, index: Index) -> str:
        if self.whole_lanes and index[1].endswith(LANE):
            stored = f"lanes_at({self.address(code, index)}).at[lane]"
        else:
            stored = f"{code.pointer(self.buffer)}[{flat(index, self.strides, self.offset)}]"
        step = self.buffer.type.step
        return f"widen({stored})" if step == 1 else f"widen({stored}) * {step.hex()}f"


@dataclass(frozen=True)
class Value:
    shape: Shape
    type: Element
    """What it is rounded to, if it comes to be stored."""
    formula: Callable[[Code, Index], str]
    """For one element, as a float."""
    cost: int
    """The loads and operations in that formula."""
    channels_last: bool = False
    """Whether it is quickest to read along axis 1."""
    location: Location | None = None

    @classmethod
    def at(cls, location: Location, shape: Shape) -> Value:
        last = len(shape) == 4 and location.strides[1] == 1
        return cls(shape, location.buffer.type, location.element, 1, last, location)

    @classmethod
    def dense(cls, buffer: Buffer, shape: Shape) -> Value:
        return cls.at(Location(buffer, dense(shape)), shape)

    @property
    def stored_at(self) -> Location:
        assert self.location is not None
        return self.location

    @property
    def stored_as(self) -> Element | None:
        return self.location.buffer.type if self.location else None

    def viewed(self, shape: Shape, source: Callable[[Code, Index], Index]) -> Value:
        """The same elements, where ``source`` maps an index of the new shape to one of the old."""
        return replace(self, shape=shape, formula=lambda c, i: c.read(self, source(c, i)), location=None)

    def sliced(self, starts: Sequence[int], steps: Sequence[int], shape: Shape) -> Value:
        if (location := self.location) and min(steps) > 0:
            offset = location.offset + sum(a * b for a, b in zip(starts, location.strides, strict=True))
            strides = tuple(a * b for a, b in zip(steps, location.strides, strict=True))
            return Value.at(Location(location.buffer, strides, offset), shape)
        return self.viewed(
            shape, lambda c, i: [c.count(flat([a], [b], d)) for a, b, d in zip(i, steps, starts, strict=True)]
        )

    def transposed(self, order: Sequence[int]) -> Value:
        shape = tuple(self.shape[axis] for axis in order)
        moved = self.viewed(shape, lambda c, i: [i[order.index(axis)] for axis in range(len(order))])
        return replace(moved, channels_last=False)

    def reshaped(self, shape: Shape) -> Value:
        if self.location and self.lies_as(dense(self.shape)):
            return Value.at(replace(self.location, strides=dense(shape)), shape)
        moved = self.viewed(shape, lambda c, i: c.unravel(c.count(flat(i, dense(shape))), self.shape))
        return replace(moved, channels_last=False)

    def lies_as(self, strides: Shape) -> bool:
        return self.location is not None and all(
            size == 1 or a == b for size, a, b in zip(self.shape, self.location.strides, strides, strict=True)
        )


class Code:
    """A block of C++ in the making. An expression that it has already met is not written again."""

    def __init__(self, pointers: dict[Buffer, str], names: dict[str, str] | None = None) -> None:
        self._pointers, self._names = pointers, dict(names or {})
        self._lines: list[str] = []

    @property
    def parameters(self) -> str:
        """For the buffers that it has met so far."""
        return ", ".join(f"{buffer.type.name}* {name}" for buffer, name in self._pointers.items())

    def pointer(self, buffer: Buffer) -> str:
        return self._pointers.setdefault(buffer, f"p{len(self._pointers)}")

    def read(self, value: Value, index: Index) -> str:
        """One element. The value is broadcast to the index, as in NumPy."""
        own = index[len(index) - len(value.shape) :]
        own = ["0" if size == 1 else each for size, each in zip(value.shape, own, strict=True)]
        return self._let("float", value.formula(self, own))

    def count(self, expression: str) -> str:
        return self._let("unsigned", expression)

    def lane_from(self, first: str) -> str:
        self._lines.append(f"[[maybe_unused]] const unsigned {first}{LANE} = {first} + lane")
        return first + LANE

    def unravel(self, number: str, shape: Shape) -> list[str]:
        """The index of an element from its number, in row-major order."""
        index = []
        for size, stride in zip(shape, dense(shape), strict=True):
            wrap = f" % {size}" if size * stride < math.prod(shape) else ""
            index.append("0" if size == 1 else self.count(f"{number} / {stride}{wrap}"))
        return index

    def block(self, last: Callable[[Code], str]) -> str:
        """An inner scope, which ends with the statement that ``last`` gives."""
        inner = Code(self._pointers, self._names)
        statement = last(inner)
        return "{\n" + "".join(f"{line};\n" for line in (*inner._lines, statement)) + "}"

    def only_if_needed(self, value: Value, index: Index) -> str:
        """For a branch of ``?:``, where the index may be out of bounds when the other is taken."""
        return "[&] " + self.block(lambda inner: f"return {inner.read(value, index)}") + "()"

    def _let(self, kind: str, expression: str) -> str:
        if expression.isalnum():
            return expression
        if (key := f"{kind} {expression}") not in self._names:
            self._names[key] = name = f"v{len(self._names)}"
            self._lines.append(f"[[maybe_unused]] const {kind} {name} = {expression}")
        return self._names[key]


def flat(index: Index, strides: Sequence[int], offset: int = 0) -> str:
    terms = [f"{each} * {stride}" for each, stride in zip(index, strides, strict=True) if each != "0"]
    return " + ".join([*terms, str(offset)])


def dense(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ceiling(count: int, unit: int) -> int:
    """How many units hold ``count``."""
    return -(-count // unit)
