"""Decides what is stored, and where. All else is folded into the kernels that read it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from radedge.bundle.manifest import Shape
from radedge.engines.graphs import FOLLOWERS
from radedge.engines.native.convolution import Convolution
from radedge.engines.native.loops import Loop, Reduction
from radedge.engines.native.operators import OPERATORS, Use, constant, elementwise, joined
from radedge.engines.native.product import TILE, Matrices, Product, Whole
from radedge.engines.native.values import (
    ELEMENTS,
    FLOAT,
    HALF,
    INT8,
    LANES,
    Buffer,
    Code,
    Element,
    Index,
    Location,
    Value,
    ceiling,
    dense,
)
from radedge.engines.static import CONVERSIONS, Node, Sliding, StaticGraph, check_supported

# The costliest formula that is computed again for each reader, and that is left to a single reader.
_SHARED_COST, _OWN_COST = 8, 24
_UNROLLED_TERMS = 4
_SHORT_ROW = 256  # Every block of a product may work out a row this long for itself.


class Planner:
    def __init__(self, graph: StaticGraph) -> None:
        self.steps: list[Loop | Convolution | Product] = []
        self._graph = graph
        outputs = list(graph.outputs)
        self._elements = fold_conversions(graph)
        self._values = {name: self._tensor(name) for name in graph.inputs}
        self._fused: set[str] = set()
        self._joins: dict[str, Value] = {}
        self._matrices = Matrices()
        self._flags: Value | None = None  # INT8 has no NaN, so an overflow in FP16 passes it by this way.
        if {1, 2} <= {element.size for element in self._elements.values()}:
            frames = graph.shapes[graph.inputs[0]][:1]
            self._flags = self._store(constant(0.0, frames), _room(frames, FLOAT))
        for node in graph.nodes:
            if node.outputs[0] not in self._fused:
                self._add(node)
        for name, source in zip(outputs, graph.outputs, strict=True):
            self._deliver(self._value(source), self._tensor(name))

    def _add(self, node: Node) -> None:
        graph, name = self._graph, node.outputs[0]
        weight = graph.constants.get(node.inputs[1]) if node.kind in ("Conv", "MatMul") else None
        tiled = weight is not None and weight.ndim == 2 and not any(side % TILE for side in weight.shape)
        if node.kind == "Split":
            self._split(node)
        elif node.kind == "Conv" and weight is not None and node.attributes.get("group", 1) == 1:
            self._convolve(node, weight)
        elif node.kind == "MatMul" and tiled:
            self._keep(name, self._multiply(node))
        elif self._joins_channels(node):
            self._join(node)
        elif node.kind in CONVERSIONS:
            self._keep(name, self._value(node.inputs[0]))
        else:
            check_supported(node, OPERATORS)
            use = Use(node.attributes, graph.shapes[name], self._reduced, self._shared)
            self._keep(name, OPERATORS[node.kind](use, *map(self._argument, node.inputs)))

    def _keep(self, name: str, value: Value) -> None:
        """Only storing rounds a value. That matters little in 16 bits, but is part of what INT8 computes."""
        value = replace(value, type=(kind := self._elements[name]))
        costly = value.cost > (_SHARED_COST if len(self._graph.readers[name]) > 1 else _OWN_COST)
        if costly or (kind.size == 1 and value.stored_as != kind):
            value = self._store(value, self._home(name) or _room_for(value))
        self._values[name] = value

    def _argument(self, name: str) -> Value | list[int] | None:
        array = self._graph.constants.get(name)
        if array is not None and array.dtype.kind == "i":
            return [int(number) for number in array.ravel()]
        return self._value(name) if name else None

    def _value(self, name: str) -> Value:
        if name not in self._values:
            array = self._graph.constants[name]
            if array.size == 1 and math.isfinite(number := float(array.ravel()[0])):
                self._values[name] = constant(number, array.shape)
            else:
                self._values[name] = Value.dense(Buffer.of(array), array.shape)
        return self._values[name]

    def _tensor(self, name: str) -> Value:
        shape = self._graph.shapes[name]
        return Value.dense(Buffer(FLOAT, math.prod(shape), name), shape)

    def _store(self, source: Value | Reduction, target: Value) -> Value:
        if self._flags and target.type.size == 1 and isinstance(source, Value):
            source = _noted(source, self._flags.stored_at)
        self.steps.append(Loop(source, target.stored_at))
        return target

    def _deliver(self, value: Value, output: Value) -> None:
        """A value that already lies in scratch memory as the output does is made in the output instead."""
        wanted = output.stored_at
        if self._flags:
            flags = self._flags.reshaped((*self._flags.shape, *[1] * (len(value.shape) - 1)))
            value = elementwise("{} + {}", value.shape, value, flags)
        if value.location and value.lies_as(wanted.strides):
            own = value.location.buffer
            scratch = own.tensor is None and own.content is None
            if scratch and own.type == FLOAT and own.elements == wanted.buffer.elements:
                own.tensor = wanted.buffer.tensor
                return
        self._store(value, output)

    def _shared(self, value: Value) -> Value:
        return self._store(value, _room_for(value)) if value.cost > _SHARED_COST else value

    def _reduced(self, reduction: Reduction) -> Value:
        if reduction.length <= _UNROLLED_TERMS:
            return reduction.unrolled()
        return self._store(reduction, _room(reduction.shape, FLOAT))

    def _split(self, node: Node) -> None:
        whole, axis = self._value(node.inputs[0]), node.attributes.get("axis", 0)
        starts = [0] * len(whole.shape)
        for name in node.outputs:
            shape = self._graph.shapes[name]
            self._keep(name, whole.sliced(tuple(starts), [1] * len(shape), shape))
            starts[axis] += shape[axis]

    # Channels are joined by making each part in its place in the whole.

    def _joins_channels(self, node: Node) -> bool:
        shapes = [self._graph.shapes[name] for name in node.inputs if name]
        pictures = node.kind == "Concat" and all(len(each) == 4 and each[1] % LANES == 0 for each in shapes)
        return pictures and node.attributes["axis"] % 4 == 1

    def _part(self, join: Node, number: int) -> Value:
        shapes, (name,) = self._graph.shapes, join.outputs
        whole = self._joins.setdefault(name, _pixel_room(shapes[name], self._elements[name]))
        first = sum(shapes[each][1] for each in join.inputs[:number])
        return whole.sliced([0, first, 0, 0], [1] * 4, shapes[join.inputs[number]])

    def _home(self, name: str) -> Value | None:
        """The part must not be rounded more coarsely there, for its other readers' sake."""
        for join in filter(self._joins_channels, self._graph.readers[name]):
            if self._elements[join.outputs[0]] == self._elements[name]:
                return self._part(join, join.inputs.index(name))
        return None

    def _join(self, node: Node) -> None:
        for number, value in enumerate(map(self._value, node.inputs)):
            if value.location != (part := self._part(node, number)).location:
                self._store(value, part)
        self._values[node.outputs[0]] = self._joins[node.outputs[0]]

    # Convolutions.

    def _convolve(self, node: Node, weight: NDArray[Any]) -> None:
        """With what follows it: a sum and a ReLU in that order, or a SiLU and a sum."""
        graph, (name,) = self._graph, node.outputs
        source, shape, steps = self._value(node.inputs[0]), graph.shapes[name], None
        if source.type.size == 1 and (whole := whole_weights(graph, node.inputs[1])):
            weight, steps = whole
        source = self._pixels(source, source.type if steps is not None else ELEMENTS[weight.dtype.name])
        name, silu = self._silu_of(name)
        name, residual = self._sum_with(name)
        if relu := None if silu else self._next(name, "Relu"):
            self._fused.add(name := relu.outputs[0])
        padded = (shape[0], ceiling(shape[1], LANES) * LANES, *shape[2:])
        target = self._home(name) or _pixel_room(padded, self._elements[name])
        bias = graph.constants[node.inputs[2]] if any(node.inputs[2:]) else np.zeros(len(weight))
        activation = "SILU" if silu else "RELU" if relu else "NONE"
        sliding = Sliding.of(node.attributes)
        step = Convolution(
            source, weight, steps, bias, sliding, target, activation, residual, silu, self._flags
        )
        last = self.steps[-1] if self.steps else None
        self.steps.append(replace(step, beside=isinstance(last, Convolution) and step.may_run_beside(last)))
        self._values[name] = target.sliced([0] * 4, [1] * 4, shape)

    def _next(self, name: str, kind: str) -> Node | None:
        """The reader that can join a convolution, which it cannot once the value is rounded to INT8."""
        return self._graph.only_reader(name, kind) if self._elements[name].size > 1 else None

    def _silu_of(self, name: str) -> tuple[str, bool]:
        graph = self._graph
        match graph.readers[name]:
            case [Node("Sigmoid", _, [gate], _), Node("Mul", _, [product], _) as mul] if (
                self._next(gate, "Mul") is mul and name not in graph.outputs and self._elements[name].size > 1
            ):
                self._fused |= {gate, product}
                return product, True
        return name, False

    def _sum_with(self, name: str) -> tuple[str, Value | None]:
        add, shape = self._next(name, "Add"), self._graph.shapes[name]
        other = add and self._values.get(add.inputs[add.inputs[0] == name])
        if not (
            add and other and other.shape == shape and other.location and _has_whole_chunks(other, LANES)
        ):
            return name, None
        pitch = other.location.strides[3]
        if not other.lies_as((shape[2] * shape[3] * pitch, 1, shape[3] * pitch, pitch)):
            return name, None
        self._fused.add(add.outputs[0])
        return add.outputs[0], other

    def _pixels(self, value: Value, kind: Element) -> Value:
        """As a convolution reads it: 16 bytes of channels at a time."""
        lanes = max(LANES, 16 // kind.size)
        if value.stored_as == kind and _has_whole_chunks(value, lanes):
            return value
        images, channels, *size = value.shape
        if extra := -channels % lanes:
            value = joined([value, constant(0.0, (images, extra, *size))], 1)
        return self._store(value, _pixel_room(value.shape, kind))

    def _multiply(self, node: Node) -> Value:
        graph, x, (name,) = self._graph, self._value(node.inputs[0]), node.outputs
        kind = ELEMENTS[graph.constants[node.inputs[1]].dtype.name]
        matrix = self._matrices.of(graph.constants[node.inputs[1]], whole_weights(graph, node.inputs[1]))
        if matrix.row_steps is not None:
            x = elementwise("{} * {}", x.shape, x, Value.dense(Buffer.of(matrix.row_steps), x.shape[-1:]))
        ready = (
            x.stored_as == kind and x.lies_as(dense(x.shape)) and x.location and x.location.offset % 4 == 0
        )
        if not ready and (x.shape[-1] > _SHORT_ROW or x.cost > _SHARED_COST):
            x, ready = self._store(x, _room(x.shape, kind)), True
        target = _room(graph.shapes[name], kind)
        self.steps.append(Product(x if ready else replace(x, location=None), kind, matrix, target))
        return target


def fold_conversions(graph: StaticGraph) -> dict[str, Element]:
    """Turns casts and Q/DQ pairs from nodes into the way that each value is stored, and gives that.

    Kernels read any type, and round as they write. So a widening needs no work, and a narrowing belongs to
    the node before it, unless others need its source. So an INT8 convolution requantises its own result.
    """
    declared = _declared(graph)
    elements = dict(declared)
    if HALF in declared.values():  # An INT8 convolution's result is FP32 only because its steps are.
        for node in graph.nodes:
            if _follows_int8(graph, node, elements):
                elements.update(dict.fromkeys(node.outputs, HALF))
    for wide in (True, False):  # Widenings go first, so that a narrowing sees all of its source's readers.
        for node in [node for node in graph.nodes if node.kind in CONVERSIONS]:
            source, wanted = node.inputs[0], declared[node.outputs[0]]
            if wide != (wanted == FLOAT):
                continue
            alone = graph.only_reader(source, node.kind) and source not in graph.inputs
            if not wide and alone and elements[source].size > 1:
                elements[source] = wanted
            if wide or elements[source] == wanted:
                graph.bypass(node)
    return elements


def whole_weights(graph: StaticGraph, name: str) -> Whole | None:
    """The INT8 weights that a constant was worked out from, if it was."""
    node = graph.folded.get(name)
    if node is None:
        return None
    if node.kind == "DequantizeLinear":
        whole, steps = graph.constants[node.inputs[0]], _steps(graph, node)
        shape = [1] * whole.ndim
        shape[node.attributes.get("axis", 1)] = -1
        return whole, steps.reshape(shape)
    found = whole_weights(graph, node.inputs[0]) if node.kind in ("Cast", "Transpose") else None
    if found and node.kind == "Transpose":
        return found[0].transpose(node.attributes["perm"]), found[1].transpose(node.attributes["perm"])
    return found


def _noted(value: Value, flags: Location) -> Value:
    def formula(code: Code, index: Index) -> str:
        return f"noted({code.read(value, index)}, {flags.address(code, index[:1])})"

    return replace(value, formula=formula, location=None)


def _has_whole_chunks(value: Value, lanes: int) -> bool:
    if value.location is None or value.location.strides[1] != 1:
        return False
    steps = [value.location.strides[axis] for axis in (0, 2, 3) if value.shape[axis] > 1]
    return all(number % lanes == 0 for number in (value.shape[1], value.location.offset, *steps))


def _room(shape: Shape, kind: Element) -> Value:
    return Value.dense(Buffer(kind, math.prod(shape)), shape)


def _pixel_room(shape: Shape, kind: Element) -> Value:
    _, channels, rows, columns = shape
    strides = rows * columns * channels, 1, columns * channels, channels
    return Value.at(Location(Buffer(kind, math.prod(shape)), strides), shape)


def _room_for(value: Value) -> Value:
    return (_pixel_room if value.channels_last and len(value.shape) == 4 else _room)(value.shape, value.type)


def _declared(graph: StaticGraph) -> dict[str, Element]:
    elements = dict.fromkeys(graph.inputs, FLOAT)
    for node in graph.nodes:
        if node.kind == "Cast":
            element = ELEMENTS[helper.tensor_dtype_to_np_dtype(node.attributes["to"]).name]
        elif node.kind == "QuantizeLinear":
            element = INT8._replace(step=float(_steps(graph, node).item()))
        elif node.kind == "DequantizeLinear":
            element = FLOAT
        else:
            element = next(elements[name] for name in node.inputs if name in elements)
        elements.update(dict.fromkeys(node.outputs, element))
    return elements


def _follows_int8(graph: StaticGraph, node: Node, elements: dict[str, Element]) -> bool:
    """Whether it is an INT8 convolution, or a step between convolutions that carries on from one."""
    if node.kind == "Conv":
        return whole_weights(graph, node.inputs[1]) is not None
    between = node.kind in FOLLOWERS and node.kind != "Sigmoid"  # Near 1, FP16 is too coarse for it.
    picture = len(graph.shapes[node.outputs[0]]) == 4
    return between and picture and any(elements.get(name) == HALF for name in node.inputs)


def _steps(graph: StaticGraph, node: Node) -> NDArray[Any]:
    zero = graph.constants.get(node.inputs[2]) if len(node.inputs) > 2 else None
    if zero is None or zero.dtype != np.int8 or zero.any():
        raise ValueError(f"{node.kind} is supported only when signed and symmetric")
    return graph.constants[node.inputs[1]].astype(np.float32)
