"""The INT8 variant of a graph: explicit Q/DQ by TensorRT's rules, with FP32 scales."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from radedge.bundle.answers import Tensors
from radedge.engines.graphs import KEEP_FP32, TRANSPOSED, Index, emptied, layer_of
from radedge_calibration.graphs import OrtRunner, attribute, with_outputs

_TOP = 127

# A CPU without VNNI sums two products in 16 bits, which a signed activation leaves room for only so far.
SIGNED_TOP = 64

# These only pick values, so they commute with rounding. The number says how many inputs are data.
_PICKERS = {"Concat": None, "MaxPool": 1, "Resize": 1, "Slice": 1, "Split": 1}

METHODS = ("minmax", "percentile", "entropy")

_VALUES = 1 << 19  # Kept of each tensor.
_PERCENTILE = 99.999
_BINS = {"percentile": 2048, "entropy": 1024}


@dataclass(frozen=True)
class Activations:
    """What calibration saw, by tensor."""

    ranges: Mapping[str, float]
    """The largest magnitude to keep."""
    means: Mapping[str, NDArray[np.float64]]
    """By channel."""


class Statistics:
    """Activations' ranges, by ONNX Runtime's calibration methods.

    Its calibrators hold every activation of every input until the end, or else grow their histograms
    without limit. So their collector is given one bounded sample of each tensor, with its true extremes.
    """

    def __init__(self, model: onnx.ModelProto, tensors: Sequence[str], samples: Sequence[Tensors]) -> None:
        self._largest = dict.fromkeys(tensors, 0.0)
        self._means: dict[str, Any] = dict.fromkeys(tensors, 0.0)
        self._values: dict[str, list[NDArray[Any]]] = {name: [] for name in tensors}
        if not tensors:
            return
        run, random = OrtRunner(with_outputs(model, tensors)), np.random.default_rng(0)
        for inputs in samples:
            found = run(inputs)
            for name in tensors:
                value = found[name]
                self._largest[name] = max(self._largest[name], float(value.max()), -float(value.min()))
                self._means[name] += value.mean(axis=(0, 2, 3)).astype(np.float64) / len(samples)
                count = _VALUES // len(samples)
                places = random.integers(value.size, size=count) if value.size > count else slice(None)
                self._values[name].append(value.ravel()[places].copy())
            del found

    def activations(self, method: str) -> Activations:
        ranges = (
            self._largest
            if method == "minmax"
            else {name: self._range(name, method) for name in self._largest}
        )
        return Activations(ranges, self._means)

    def _range(self, name: str, method: str) -> float:
        values, largest = np.concatenate(self._values[name]), self._largest[name]
        values = values[values != 0]  # Zero is exact at any scale, and its spike would decide the entropy.
        if not len(values):
            return largest
        calibrate = import_module("onnxruntime.quantization.calibrate")  # Its telemetry is off by now.
        collector = calibrate.HistogramCollector(method, True, _BINS[method], 254, _PERCENTILE, "same")
        with redirect_stdout(io.StringIO()):
            collector.collect({name: np.append(values, np.array([-largest, largest], np.float32))})
            low, high, *_ = collector.compute_collection_result()[name]
        return max(-float(low), float(high)) or largest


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


def to_int8(model: onnx.ModelProto, layers: Collection[str], seen: Activations) -> onnx.ModelProto:
    """Convolutions get INT8 inputs and weights. Products, which are bound by memory, get weights alone."""
    return _Writer(model, layers, seen).result


def quantised(
    weight: NDArray[Any], axis: int, top: int = _TOP
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Whole numbers, and a scale for each index of ``axis`` that broadcasts against them."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scale = _scale(np.abs(weight).max(axis=others, keepdims=True), top)
    return np.rint(weight / scale).astype(np.int8), scale


def quantisable(index: Index) -> list[NodeProto]:
    """Every weighted layer but a network's first convolution and its last.

    The first has too few channels to gain, and would lose a bit of every pixel. One that ends in
    neither an activation nor a sum gives boxes or scores, which must not be squashed.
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


def _scale(largest: Any, top: int = _TOP) -> NDArray[np.float32]:
    # TensorRT refuses a scale of zero, which a dead channel would have.
    return np.asarray(np.maximum(largest, 1e-9) / top, np.float32)


class _Writer:
    def __init__(self, model: onnx.ModelProto, layers: Collection[str], seen: Activations) -> None:
        self.result, self._index, self._seen = emptied(model), Index(model), seen
        self._graph, self._placement = self.result.graph, Placement(self._index, layers)
        self._made: set[str] = set()
        for node in self._index.nodes:
            inputs = list(node.input)
            for place in self._placement.inputs.get(node.output[0], ()):
                inputs[place] = self._paired(inputs[place])
            if node.output[0] in self._placement.weighted:
                inputs[1:] = self._filters(node) if node.op_type == "Conv" else [self._matrix(inputs[1])]
            self._graph.node.append(node)
            self._graph.node[-1].input[:] = inputs
        used = {name for node in self._graph.node for name in node.input}
        self._graph.initializer.extend(each for name, each in self._index.stored.items() if name in used)

    def _paired(self, name: str) -> str:
        if (result := f"{name}.rounded") not in self._made:
            largest = max(self._seen.ranges[each] for each in self._placement.sharing_scale(name))
            grid = self._grid(name, _scale(largest))
            self._node(
                "DequantizeLinear",
                [self._node("QuantizeLinear", [name, *grid], f"{name}.int8"), *grid],
                result,
            )
        return result

    def _filters(self, conv: NodeProto) -> list[str]:
        """Rounding the weights shifts each filter's mean output, so its bias takes that back."""
        weight, name = self._index.array(conv.input[1]), conv.output[0]
        whole, scale = quantised(weight, 0, _TOP if is_unsigned(self._index, conv.input[0]) else SIGNED_TOP)
        error = (weight - whole * scale).sum(axis=(2, 3), dtype=np.float64)
        means = self._seen.means[conv.input[0]].reshape(-1, 1, weight.shape[1])  # By group.
        bias = (error.reshape(len(means), -1, weight.shape[1]) * means).sum(axis=2).ravel()
        if len(conv.input) > 2:
            bias += self._index.array(conv.input[2])
        return [
            self._dequantised(conv.input[1], whole, scale, 0),
            self._store(f"{name}.bias", bias.astype(np.float32)),
        ]

    def _matrix(self, name: str) -> str:
        """The gradient reads the forward pass's weights, so it is the rounded model's own gradient."""
        if (forward := name + TRANSPOSED) in self._index.stored:
            return self._node("Transpose", [self._matrix(forward)], f"{name}.rounded", perm=[1, 0])
        if (result := f"{name}.rounded") in self._made:
            return result
        return self._dequantised(name, *quantised(self._index.array(name), 1), 1)

    def _dequantised(self, name: str, whole: NDArray[Any], scale: NDArray[Any], axis: int) -> str:
        inputs = [self._store(f"{name}.int8", whole), *self._grid(name, scale.ravel())]
        return self._node("DequantizeLinear", inputs, f"{name}.rounded", axis=axis)

    def _grid(self, name: str, scale: NDArray[Any]) -> list[str]:
        return [
            self._store(f"{name}.scale", scale),
            self._store(f"{name}.zero", np.zeros(scale.shape, np.int8)),
        ]

    def _store(self, name: str, value: NDArray[Any]) -> str:
        if name not in self._made:
            self._made.add(name)
            self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        if output not in self._made:
            self._made.add(output)
            self._graph.node.append(helper.make_node(kind, inputs, [output], output, **attributes))
        return output


def _depth(index: Index, name: str) -> int:
    """When the value was made. A Q/DQ pair is as old as its input, so that lint sees the same sides."""
    while pair := index.made_by(name, "QuantizeLinear", "DequantizeLinear"):
        name = pair.input[0]
    return index.order.get(name, -1)
