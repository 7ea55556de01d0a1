"""The ONNX operators, each as a formula for one element of its result.

Each is given its node's attributes and result's shape, and then its inputs. Integer constants, such
as axes, arrive as lists.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from radedge.bundle.manifest import Shape
from radedge.engines.native.loops import Reduction
from radedge.engines.native.values import FLOAT, Code, Index, Value
from radedge.engines.static import Attributes, Sliding


class Use(NamedTuple):
    attributes: Attributes
    shape: Shape
    reduced: Callable[[Reduction], Value]
    """Has a reduction computed."""
    shared: Callable[[Value], Value]
    """Has a value stored, if it is too costly to compute for each of many readers."""


def elementwise(template: str, shape: Shape, *inputs: Value) -> Value:
    return Value(
        shape,
        FLOAT,
        lambda code, index: template.format(*(code.read(each, index) for each in inputs)),
        1 + sum(each.cost for each in inputs),
        any(each.channels_last for each in inputs),
    )


def joined(parts: Sequence[Value], axis: int) -> Value:
    first, *others = parts
    if not others:
        return first
    rest, size = joined(others, axis), first.shape[axis]

    def formula(code: Code, index: Index) -> str:
        later = [
            code.count(f"{each} - {size}") if place == axis else each for place, each in enumerate(index)
        ]
        choices = code.only_if_needed(first, index), code.only_if_needed(rest, later)
        return f"{index[axis]} < {size} ? {choices[0]} : {choices[1]}"

    shape = (*first.shape[:axis], size + rest.shape[axis], *first.shape[axis + 1 :])
    return Value(shape, first.type, formula, max(first.cost, rest.cost), first.channels_last)


def constant(number: float, shape: Shape) -> Value:
    """A finite number, written into the code."""
    return Value(shape, FLOAT, lambda code, index: f"{number.hex()}f", 0)


def _formula(template: str) -> Callable[..., Value]:
    return lambda use, *inputs: elementwise(template, use.shape, *inputs)


def _over(use: Use, x: Value, axes: Sequence[int], combine: str, finish: str = "{}") -> Value:
    """A reduction that keeps its axes."""
    axes = sorted(axis % len(x.shape) for axis in axes)
    sizes = tuple(x.shape[axis] for axis in axes)

    def term(code: Code, index: Index, step: str) -> str:
        moving = dict(zip(axes, code.unravel(step, sizes), strict=True))
        return code.read(x, [moving.get(axis, each) for axis, each in enumerate(index)])

    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    along = (1 if x.channels_last else len(x.shape) - 1) in axes
    return use.reduced(Reduction(shape, math.prod(sizes), term, x.cost, along, combine, finish))


def _reduce(combine: str, *, mean: bool = False) -> Callable[..., Value]:
    def run(use: Use, x: Value, axes: list[int]) -> Value:
        finish = f"{{}} / {math.prod(x.shape[axis] for axis in axes)}" if mean else "{}"
        return _over(use, x, axes, combine, finish).reshaped(use.shape)

    return run


def _softmax(use: Use, x: Value) -> Value:
    axes, x = [use.attributes.get("axis", -1)], use.shared(x)
    powers = elementwise("expf({} - {})", x.shape, x, _over(use, x, axes, "Most"))
    return elementwise("{} / {}", x.shape, powers, _over(use, powers, axes, "Sum"))


def _product(use: Use, a: Value, b: Value) -> Value:
    if min(len(a.shape), len(b.shape)) < 2:
        raise ValueError("MatMul with a vector is not supported")
    a, b = use.shared(a), use.shared(b)

    def term(code: Code, index: Index, step: str) -> str:
        *outer, row, column = index
        return f"{code.read(a, [*outer, row, step])} * {code.read(b, [*outer, step, column])}"

    along = use.shape[-1] < a.shape[-1]
    return use.reduced(Reduction(use.shape, a.shape[-1], term, a.cost + b.cost + 1, along))


def _gemm(use: Use, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = _product(use, x, weight.transposed([1, 0]))
    return elementwise("{} + {}", use.shape, y, bias) if bias else y


def _under(sliding: Sliding, axis: int, position: str, tap: str) -> str:
    """The input's row or column under one tap of a window. It is negative in the first padding."""
    stride, dilation, pad = sliding.strides[axis], sliding.dilations[axis], sliding.pads[axis]
    return f"int({position} * {stride} + {tap} * {dilation} - {pad})"


def _conv(use: Use, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """For those that convolution.py does not take, such as grouped ones."""
    sliding, x = Sliding.of(use.attributes), use.shared(x)
    filters, channels, *_ = weight.shape

    def term(code: Code, index: Index, step: str) -> str:
        channel, *taps = code.unravel(step, weight.shape[1:])
        y, z = (code.count(_under(sliding, axis, index[2 + axis], taps[axis])) for axis in (0, 1))
        source = code.count(f"{index[1]} / {filters // sliding.groups} * {channels} + {channel}")
        pixel = code.only_if_needed(x, [index[0], source, y, z])
        inside = f"{y} < {x.shape[2]} && {z} < {x.shape[3]}"
        return f"({inside} ? {pixel} : 0.0f) * {code.read(weight, [index[1], channel, *taps])}"

    y = use.reduced(Reduction(use.shape, math.prod(weight.shape[1:]), term, x.cost + 2, along=False))
    return elementwise("{} + {}", use.shape, y, bias.reshaped((filters, 1, 1))) if bias else y


def _max_pool(use: Use, x: Value) -> Value:
    sliding, (rows, columns), x = Sliding.of(use.attributes), use.attributes["kernel_shape"], use.shared(x)
    if max(sliding.dilations) > 1:
        raise ValueError("dilated MaxPool is not supported")

    def formula(code: Code, index: Index) -> str:
        # Repeating the edge cannot change a maximum, and needs no branch.
        def clamped(axis: int, tap: int) -> str:
            place = _under(sliding, axis, index[2 + axis], str(tap))
            return code.count(f"min(max({place}, 0), {x.shape[2 + axis] - 1})")

        taps = [[*index[:2], clamped(0, y), clamped(1, z)] for y in range(rows) for z in range(columns)]
        return reduce("Most::of({}, {})".format, (code.read(x, tap) for tap in taps))

    return Value(use.shape, x.type, formula, rows * columns * (x.cost + 3), x.channels_last)


def _resize(use: Use, x: Value, *sizes: object) -> Value:
    if any(new % old for new, old in zip(use.shape, x.shape, strict=True)):
        raise ValueError("only Resize by a whole factor is supported")
    factors = [new // old for new, old in zip(use.shape, x.shape, strict=True)]
    return x.viewed(
        use.shape,
        lambda c, i: [c.count(f"{a} / {b}") if b > 1 else a for a, b in zip(i, factors, strict=True)],
    )


def _slice(
    use: Use,
    x: Value,
    starts: list[int],
    stops: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Value:
    kept = [range(size) for size in x.shape]
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        kept[axis] = kept[axis][start:stop:step]
    return x.sliced([each.start for each in kept], [each.step for each in kept], use.shape)


def _reshape(use: Use, x: Value, *shape: object) -> Value:
    return x.reshaped(use.shape)


def _concat(use: Use, *parts: Value) -> Value:
    return joined(parts, use.attributes["axis"] % len(use.shape))


def _transpose(use: Use, x: Value) -> Value:
    return x.transposed(use.attributes["perm"])


OPERATORS: dict[str, Callable[..., Value]] = {
    "Add": _formula("{} + {}"),
    "Concat": _concat,
    "Conv": _conv,
    "Div": _formula("{} / {}"),
    "Flatten": _reshape,
    "Gemm": _gemm,
    "Identity": lambda use, x: x,
    "Log": _formula("logf({})"),
    "MatMul": _product,
    "Max": _formula("Most::of({}, {})"),
    "MaxPool": _max_pool,
    "Mul": _formula("{} * {}"),
    "Neg": _formula("-({})"),
    "Pow": _formula("powf({}, {})"),
    "ReduceMax": _reduce("Most"),
    "ReduceMean": _reduce("Sum", mean=True),
    "ReduceSum": _reduce("Sum"),
    "Relu": _formula("relu({})"),
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": _formula("1.0f / (1.0f + expf(-({})))"),
    "Sign": _formula("sign({})"),
    "Slice": _slice,
    "Softmax": _softmax,
    "Sqrt": _formula("sqrtf({})"),
    "Squeeze": _reshape,
    "Sub": _formula("{} - {}"),
    "Transpose": _transpose,
    "Unsqueeze": _reshape,
}
