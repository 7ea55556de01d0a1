"""Which layers can be INT8, and where their Q/DQ pairs go."""

from __future__ import annotations

from collections.abc import Collection

from onnx import NodeProto

from radedge.engines.graphs import KEEP_FP32, Index, layer_of
from radedge_calibration.graphs import attribute

# A CPU without VNNI sums two products in 16 bits, which a signed activation leaves room for only so far.
SIGNED_TOP = 64

# These only pick values, so they commute with rounding. The number says how many inputs are data.
_PICKERS = {"Concat": None, "MaxPool": 1, "Resize": 1, "Slice": 1, "Split": 1}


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


def _depth(index: Index, name: str) -> int:
    """When the value was made. A Q/DQ pair is as old as its input, so that lint sees the same sides."""
    while pair := index.made_by(name, "QuantizeLinear", "DequantizeLinear"):
        name = pair.input[0]
    return index.order.get(name, -1)
