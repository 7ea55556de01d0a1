"""Decides what is stored, and where. All else is folded into the kernels that read it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.manifest import Shape
from radedge.engines.native.convolution import Convolution
from radedge.engines.native.loops import Loop, Reduction
from radedge.engines.native.operators import OPERATORS, Use, constant, joined
from radedge.engines.native.values import LANES, Buffer, Place, Value, ceiling, dense
from radedge.engines.static import Node, Sliding, StaticGraph, check_supported

_TYPES = {"float32": "float", "float16": "Half", "bfloat16": "Bfloat"}
# The costliest formula that is computed again for each reader, and that is left to a single reader.
_SHARED_COST, _OWN_COST = 8, 24
_UNROLLED_TERMS = 4


class Planner:
    def __init__(self, graph: StaticGraph) -> None:
        self.steps: list[Loop | Convolution] = []
        self._graph = graph
        self._values = {name: self._tensor(name) for name in graph.inputs}
        self._fused: set[str] = set()
        self._joins: dict[str, Value] = {}
        for node in graph.nodes:
            if node.outputs[0] not in self._fused:
                self._add(node)
        for name in graph.outputs:
            self._store(self._value(name), self._tensor(name))

    def _add(self, node: Node) -> None:
        graph, name = self._graph, node.outputs[0]
        weight = graph.constants.get(node.inputs[1]) if node.kind in ("Conv", "MatMul") else None
        if node.kind == "Split":
            self._split(node)
        elif node.kind == "Conv" and weight is not None and node.attributes.get("group", 1) == 1:
            self._convolve(node, weight)
        elif (
            node.kind == "MatMul" and weight is not None and weight.ndim == 2 and weight.shape[1] % LANES == 0
        ):
            self._values[name] = self._multiply(self._value(node.inputs[0]), weight)
        elif self._joins_channels(node):
            self._join(node)
        else:
            check_supported(node, OPERATORS)
            use = Use(node.attributes, graph.shapes[name], self._reduced, self._shared)
            value = OPERATORS[node.kind](use, *map(self._argument, node.inputs))
            if value.cost > (_SHARED_COST if len(graph.readers[name]) > 1 else _OWN_COST):
                value = self._store(value, self._home(name, value.type) or _room_for(value))
            self._values[name] = value

    def _argument(self, name: str) -> Value | list[int] | None:
        array = self._graph.constants.get(name)
        if array is not None and array.dtype.kind == "i":
            return [int(number) for number in array.ravel()]
        return self._value(name) if name else None

    def _value(self, name: str) -> Value:
        if name not in self._values:
            array = self._graph.constants[name]
            kind = _TYPES[array.dtype.name]
            if array.size == 1 and math.isfinite(number := float(array.ravel()[0])):
                self._values[name] = constant(number, array.shape, kind)
            else:
                buffer = Buffer(kind, array.size, content=array)
                self._values[name] = Value.at(Place(buffer, dense(array.shape)), array.shape)
        return self._values[name]

    def _tensor(self, name: str) -> Value:
        shape = self._graph.shapes[name]
        return Value.at(Place(Buffer("float", math.prod(shape), name), dense(shape)), shape)

    def _store(self, source: Value | Reduction, target: Value) -> Value:
        assert target.place is not None
        self.steps.append(Loop(source, target.place))
        return target

    def _shared(self, value: Value) -> Value:
        return self._store(value, _room_for(value)) if value.cost > _SHARED_COST else value

    def _reduced(self, reduction: Reduction) -> Value:
        if reduction.length <= _UNROLLED_TERMS:
            return reduction.unrolled()
        return self._store(reduction, _room(reduction.shape, reduction.type))

    def _split(self, node: Node) -> None:
        whole, axis = self._value(node.inputs[0]), node.attributes.get("axis", 0)
        starts = [0] * len(whole.shape)
        for name in node.outputs:
            shape = self._graph.shapes[name]
            self._values[name] = whole.sliced(tuple(starts), [1] * len(shape), shape)
            starts[axis] += shape[axis]

    # Channels are joined by making each part in its place in the whole.

    def _joins_channels(self, node: Node) -> bool:
        shapes = [self._graph.shapes[name] for name in node.inputs if name]
        pictures = node.kind == "Concat" and all(len(each) == 4 and each[1] % LANES == 0 for each in shapes)
        return pictures and node.attributes["axis"] % 4 == 1

    def _part(self, join: Node, number: int, kind: str) -> Value:
        shapes, (name,) = self._graph.shapes, join.outputs
        whole = self._joins.setdefault(name, _pixel_room(shapes[name], kind))
        first = sum(shapes[each][1] for each in join.inputs[:number])
        return whole.sliced([0, first, 0, 0], [1] * 4, shapes[join.inputs[number]])

    def _home(self, name: str, kind: str) -> Value | None:
        join = next(filter(self._joins_channels, self._graph.readers[name]), None)
        return join and self._part(join, join.inputs.index(name), kind)

    def _join(self, node: Node) -> None:
        for number, value in enumerate(map(self._value, node.inputs)):
            if value.place != (part := self._part(node, number, value.type)).place:
                self._store(value, part)
        self._values[node.outputs[0]] = self._joins[node.outputs[0]]

    # Convolutions.

    def _convolve(self, node: Node, weight: NDArray[Any]) -> None:
        """With what follows it: a sum and a ReLU in that order, or a SiLU and a sum."""
        graph, (name,) = self._graph, node.outputs
        source, shape = self._pixels(self._value(node.inputs[0])), graph.shapes[name]
        name, silu = self._silu_of(name)
        name, residual = self._sum_with(name)
        if relu := None if silu else graph.only_reader(name, "Relu"):
            self._fused.add(name := relu.outputs[0])
        padded = (shape[0], ceiling(shape[1], LANES) * LANES, *shape[2:])
        target = self._home(name, source.type) or _pixel_room(padded, source.type)
        bias = graph.constants[node.inputs[2]] if any(node.inputs[2:]) else np.zeros(len(weight))
        activation = "SILU" if silu else "RELU" if relu else "NONE"
        sliding = Sliding.of(node.attributes)
        self.steps.append(Convolution(source, weight, bias, sliding, target, activation, residual, silu))
        self._values[name] = target.sliced([0] * 4, [1] * 4, shape)

    def _silu_of(self, name: str) -> tuple[str, bool]:
        graph = self._graph
        match graph.readers[name]:
            case [Node("Sigmoid", _, [gate], _), Node("Mul", _, [product], _) as mul] if (
                graph.only_reader(gate, "Mul") is mul and name not in graph.outputs
            ):
                self._fused |= {gate, product}
                return product, True
        return name, False

    def _sum_with(self, name: str) -> tuple[str, Value | None]:
        add, shape = self._graph.only_reader(name, "Add"), self._graph.shapes[name]
        other = add and self._values.get(add.inputs[add.inputs[0] == name])
        if not (add and other and other.shape == shape and other.place and _has_whole_chunks(other)):
            return name, None
        pitch = other.place.strides[3]
        if not other.lies_as((shape[2] * shape[3] * pitch, 1, shape[3] * pitch, pitch)):
            return name, None
        self._fused.add(add.outputs[0])
        return add.outputs[0], other

    def _multiply(self, x: Value, weight: NDArray[Any]) -> Value:
        """Each row is a picture of one pixel."""
        (depth, filters), rows = weight.shape, math.prod(x.shape[:-1])
        source, target = (
            self._pixels(x.reshaped((rows, depth, 1, 1))),
            _pixel_room((rows, filters, 1, 1), x.type),
        )
        self.steps.append(
            Convolution(source, weight.T[:, :, None, None], np.zeros(filters), Sliding.of({}), target)
        )
        return target.reshaped((*x.shape[:-1], filters))

    def _pixels(self, value: Value) -> Value:
        """As a convolution reads it."""
        if _has_whole_chunks(value):
            return value
        images, channels, *size = value.shape
        if extra := -channels % LANES:
            value = joined([value, constant(0.0, (images, extra, *size), value.type)], 1)
        return self._store(value, _pixel_room(value.shape, value.type))


def _has_whole_chunks(value: Value) -> bool:
    if value.place is None or value.place.strides[1] != 1:
        return False
    steps = [value.place.strides[axis] for axis in (0, 2, 3) if value.shape[axis] > 1]
    return all(number % LANES == 0 for number in (value.shape[1], value.place.offset, *steps))


def _room(shape: Shape, kind: str) -> Value:
    return Value.at(Place(Buffer(kind, math.prod(shape)), dense(shape)), shape)


def _pixel_room(shape: Shape, kind: str) -> Value:
    _, channels, rows, columns = shape
    strides = rows * columns * channels, 1, columns * channels, channels
    return Value.at(Place(Buffer(kind, math.prod(shape)), strides), shape)


def _room_for(value: Value) -> Value:
    return (_pixel_room if value.channels_last and len(value.shape) == 4 else _room)(value.shape, value.type)
