"""The INT8 variant of a graph: explicit Q/DQ by TensorRT's rules, with FP32 scales.

It is the same integer arithmetic on every device. The one departure from those rules is that a ReLU's output
is unsigned, and ``engines.graphs.signed`` turns that into an equal form for a GPU.

ONNX Runtime's quantiser will not do: it misses the residual sums after a downsample, and cannot share the
gradient's weights.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from radedge.bundle.answers import Tensors
from radedge.cli.terminal import counter
from radedge.engines.graphs import EQUALISED, KEEP_FP32, TRANSPOSED, Index, emptied, layer_of
from radedge_calibration.activations import Activations
from radedge_calibration.equalising import LOSS, gains_for, groups_of, passes_gain, takes_gain
from radedge_calibration.graphs import attribute
from radedge_calibration.rounding import TOP, nearest, round_filters, step_for

UNSIGNED_TOP = 255

# These only pick values, so they commute with rounding. The number says how many inputs are data.
_PICKERS = {"Concat": None, "MaxPool": 1, "Resize": 1, "Slice": 1, "Split": 1}


class Placement:
    """For a graph whose ``layers`` are INT8.

    A pair comes before each convolution and on the skip of each residual sum. It is repeated, with
    the same scale, before the pooling, slicing and joining that lead there, so that the convolution
    before those writes INT8 too.
    """

    def __init__(self, index: Index, layers: Collection[str]) -> None:
        self._index = index
        self.weighted = {node.output[0] for node in quantisable(index) if layer_of(node) in layers}
        """The nodes whose weights are INT8, by their output."""
        self.inputs: dict[str, list[int]] = {}
        """By a node's first output, which of its inputs pass through a pair."""
        self._tied: dict[str, set[str]] = {}
        for node in reversed(index.nodes):
            if places := self._places(node):
                self.inputs[node.output[0]] = places
                names = [node.input[place] for place in places]
                self._tie([*names, *node.output] if node.op_type in _PICKERS else names)

    @property
    def tensors(self) -> list[str]:
        """The activations that need a range."""
        return sorted(self._tied)

    def sharing_scale(self, name: str) -> set[str]:
        return self._tied[name]

    def _places(self, node: NodeProto) -> list[int]:
        if node.op_type == "Conv":
            return [0] if node.output[0] in self.weighted else []
        if node.op_type == "Add" and (sides := residual(self._index, node)):
            conv, skip = sides
            return [skip] if conv.output[0] in self.weighted else []
        if node.op_type in _PICKERS and node.doc_string != KEEP_FP32:
            picks = attribute(node, "mode", b"nearest") == b"nearest"
            if picks and all(map(self._only_read_quantised, node.output)):
                return list(range(len(node.input[: _PICKERS[node.op_type]])))
        return []

    def _only_read_quantised(self, name: str) -> bool:
        readers = self._index.readers[name]
        return (
            bool(readers)
            and name not in self._index.outputs
            and all(list(node.input).index(name) in self.inputs.get(node.output[0], ()) for node in readers)
        )

    def _tie(self, names: list[str]) -> None:
        group = set(names).union(*(self._tied.get(name, ()) for name in names))
        self._tied.update(dict.fromkeys(group, group))


class _Filters(NamedTuple):
    whole: NDArray[np.int8]
    scale: NDArray[np.float32]
    shortfall: NDArray[np.float64]
    """By filter, how far rounding lowers its mean output. The bias takes that back."""


class Quantiser:
    """Finds every layer's gains, ranges and rounding once. They hold whichever others are INT8."""

    def __init__(self, model: onnx.ModelProto, samples: Sequence[Tensors], method: str) -> None:
        self.model, self.index = model, (index := Index(model))
        convs = [node for node in quantisable(index) if node.op_type == "Conv"]
        self.groups: list[set[str]] = []
        self.gains: dict[str, NDArray[np.float32]] = {}
        self.tops: dict[str, int] = {}
        """By tensor, its highest level."""
        self.ranges: dict[str, float] = {}
        self.filters: dict[str, _Filters] = {}
        """By a convolution's output, whose own gains they do not have yet."""
        if not convs:
            return
        placement = Placement(index, set(map(layer_of, convs)))
        seen = Activations(model, placement.tensors, convs, samples, method)
        peaks = {name: seen.peaks(name) for name in placement.tensors}
        self.groups = [group for group in groups_of(index) if group & peaks.keys()]
        for group in self.groups:
            self.gains |= dict.fromkeys(group, gains_for(group, peaks))
        for name in peaks:
            gains = self.gains.get(name, np.ones_like(peaks[name]))
            unsigned = all(_may_be_unsigned(index, each) for each in placement.sharing_scale(name))
            self.tops[name] = UNSIGNED_TOP if unsigned else TOP
            self.ranges[name] = seen.range_of(name, gains, self.tops[name])
        with counter(f"of {len(convs)} layers rounded") as advance:
            for conv in convs:
                self.filters[conv.output[0]] = self._rounded(conv, seen)
                advance(1)

    def __call__(self, layers: Collection[str]) -> onnx.ModelProto:
        """Convolutions get INT8 inputs and weights. Products, being bound by memory, get weights alone."""
        return _Writer(self, layers).result

    def _rounded(self, conv: NodeProto, seen: Activations) -> _Filters:
        weight, source = self.index.array(conv.input[1]), conv.input[0]
        patches, means = seen.take_patches(conv), seen.means[source]
        if (gains := self.gains.get(source)) is not None:
            weight, means = weight / gains[:, None, None], means * gains
            patches *= gains.repeat(weight[0, 0].size)
        # A CPU adds 128 to a signed input, so only a ReLU's 7 bits are safe with any weights.
        bounded = self.tops[source] > TOP or not is_unsigned(self.index, source)
        whole, scale = round_filters(weight, patches, bounded=bounded)
        error = (weight - whole * scale).sum(axis=(2, 3), dtype=np.float64)
        means = means.reshape(-1, 1, weight.shape[1])  # By group.
        return _Filters(whole, scale, (error.reshape(len(means), -1, weight.shape[1]) * means).sum(2).ravel())


def quantisable(index: Index) -> list[NodeProto]:
    """Every weighted layer but a network's first convolution and its last.

    The first has too few channels to gain, and rounding it makes BagNet's error ten times as large. One that
    ends in neither an activation nor a sum gives boxes or scores, which must not be squashed.
    """

    def suits(node: NodeProto) -> bool:
        shape = index.stored[node.input[1]].dims
        if node.op_type == "MatMul":
            return len(shape) == 2
        readers = {reader.op_type for reader in index.readers[node.output[0]]}
        return shape[1] * attribute(node, "group", 1) > 3 and bool(readers & {"Add", "Mul", "Relu"})

    return [node for node in index.nodes if index.is_weighted(node) and suits(node)]


def is_unsigned(index: Index, name: str) -> bool:
    """Whether a value is never negative, by the rule that the CPU engine has too."""
    node = index.made_by(name, "DequantizeLinear", "QuantizeLinear", *_PICKERS)
    if node is None:
        return index.made_by(name, "Relu") is not None
    return all(is_unsigned(index, each) for each in node.input[: _PICKERS.get(node.op_type, 1)])


def residual(index: Index, add: NodeProto) -> tuple[NodeProto, int] | None:
    """The convolution that ends a residual sum's long branch, and which input is the skip."""
    if not all(name in index.maker for name in add.input):
        return None
    long = max((0, 1), key=lambda side: _depth(index, add.input[side]))
    value = add.input[long]
    if activation := index.made_by(value, "Mul", "Relu"):
        value = activation.input[0]
    conv = index.made_by(value, "Conv")
    return (conv, 1 - long) if conv else None


def _may_be_unsigned(index: Index, name: str) -> bool:
    """A GPU holds it less 128, where a convolution's padding of zeros would be wrong."""
    convs = [node for node in index.readers[name] if node.op_type == "Conv"]
    return is_unsigned(index, name) and not any(any(attribute(conv, "pads", ())) for conv in convs)


class _Writer:
    def __init__(self, quantiser: Quantiser, layers: Collection[str]) -> None:
        self._quantiser, self._index = quantiser, (index := quantiser.index)
        self.result, self._placement = emptied(quantiser.model), Placement(index, layers)
        self._graph, self._made = self.result.graph, set[str]()
        rounded = set(self._placement.tensors)
        self._gains = {
            name: quantiser.gains[name] for group in quantiser.groups if group & rounded for name in group
        }
        for node in index.nodes:
            self._write(node)
        used = {name for node in self._graph.node for name in node.input} - self._made
        self._graph.initializer.extend(each for name, each in index.stored.items() if name in used)

    def _write(self, node: NodeProto) -> None:
        index, (output, *others) = self._index, node.output
        if self._averages_rounded(node):  # Then only the means need their gains undone.
            means = self._node(
                "ReduceMean", [self._own(node.input[0]), node.input[1]], f"{output}.raw", keepdims=0
            )
            self._node("Mul", [means, self._store(output + LOSS, 1 / self._gains[node.input[0]])], output)
            return
        keeps_gains = takes_gain(index, node) or passes_gain(index, node)
        inputs = list(map(self._own if keeps_gains else self._restored, node.input))
        for place in self._placement.inputs.get(output, ()):
            inputs[place] = self._paired(node.input[place])
        if node.op_type == "Conv" and index.is_weighted(node):
            inputs[1:] = self._filters(node)
        elif output in self._placement.weighted:
            inputs[1] = self._matrix(inputs[1])
        self._graph.node.append(node)
        self._graph.node[-1].input[:], self._graph.node[-1].output[:] = inputs, [self._own(output), *others]
        if output in self._gains and {each.op_type for each in index.readers[output]} != {"Relu"}:
            self._losses(output)  # For a reference, which may be added later.
        if output in index.outputs:
            self._restored(output)

    def _own(self, name: str) -> str:
        """What a tensor is called with its gains."""
        return name + EQUALISED if name in self._gains else name

    def _restored(self, name: str) -> str:
        if name not in self._gains:
            return name
        return self._node("Mul", [self._own(name), self._losses(name)], name)

    def _losses(self, name: str) -> str:
        return self._store(name + LOSS, 1 / self._gains[name][:, None, None])

    def _averages_rounded(self, node: NodeProto) -> bool:
        return (
            node.op_type == "ReduceMean"
            and node.input[0] in self._gains.keys() & self._placement.tensors
            and not attribute(node, "keepdims", 1)
            and [self._index.array(axes).tolist() for axes in node.input[1:]] == [[2, 3]]
        )

    def _paired(self, name: str) -> str:
        if (result := f"{name}.rounded") not in self._made:
            top = self._quantiser.tops[name]
            largest = max(self._quantiser.ranges[each] for each in self._placement.sharing_scale(name))
            grid = self._grid(name, step_for(largest, top), np.uint8 if top > TOP else np.int8)
            whole = self._node("QuantizeLinear", [self._own(name), *grid], f"{name}.int8")
            self._node("DequantizeLinear", [whole, *grid], result)
        return result

    def _filters(self, conv: NodeProto) -> list[str]:
        (source, weights, *biases), output = conv.input, conv.output[0]
        quantised = output in self._placement.weighted
        if not (quantised or source in self._gains or output in self._gains):
            return [weights, *biases]
        weight = self._index.array(weights)
        after = self._gains.get(output, np.ones(len(weight), np.float32))
        bias = self._index.array(biases[0]) if biases else np.zeros(len(weight))
        if quantised:
            whole, scale, shortfall = self._quantiser.filters[output]
            weights, bias = self._dequantised(weights, whole, scale.ravel() * after, 0), bias + shortfall
        else:
            before = self._gains.get(source, np.ones(1, np.float32))
            self._store(weights, weight / before[:, None, None] * after[:, None, None, None])
        return [weights, self._store(f"{output}.bias", (bias * after).astype(np.float32))]

    def _matrix(self, name: str) -> str:
        """The gradient reads the forward pass's weights, so it is the rounded model's own gradient."""
        if (forward := name + TRANSPOSED) in self._index.stored:
            return self._node("Transpose", [self._matrix(forward)], f"{name}.rounded", perm=[1, 0])
        if (result := f"{name}.rounded") in self._made:
            return result
        return self._dequantised(name, *nearest(self._index.array(name), 1), 1)

    def _dequantised(self, name: str, whole: NDArray[Any], scale: NDArray[Any], axis: int) -> str:
        inputs = [self._store(f"{name}.int8", whole), *self._grid(name, scale.ravel())]
        return self._node("DequantizeLinear", inputs, f"{name}.rounded", axis=axis)

    def _grid(self, name: str, scale: NDArray[Any], kind: type = np.int8) -> list[str]:
        return [
            self._store(f"{name}.scale", scale),
            self._store(f"{name}.zero", np.zeros(scale.shape, kind)),
        ]

    def _store(self, name: str, value: NDArray[Any]) -> str:
        if name not in self._made:
            self._made.add(name)
            self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        if output not in self._made:
            self._made.add(output)
            self._graph.node.append(
                helper.make_node(kind, inputs, [output], f"{kind}/{output}", **attributes)
            )
        return output


def _depth(index: Index, name: str) -> int:
    """When the value was made. A Q/DQ pair is as old as its input, so that lint sees the same sides."""
    while pair := index.made_by(name, "QuantizeLinear", "DequantizeLinear"):
        name = pair.input[0]
    return index.order.get(name, -1)
