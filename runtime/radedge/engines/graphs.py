"""The ONNX model that a GPU runs for a bundle's graph, and the conversion to 16 bits that it may need.

Only what gains from 16 bits is converted: convolutions, products with weights, and the steps between
convolutions. All else stays in FP32 without having to be listed, so layer-norm statistics,
attention scores, pooled sums and classifier heads (``Gemm``) can never overflow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from radedge.bundle import GraphFile
from radedge.bundle.manifest import FP16_MAX

KEEP_FP32 = "keep in FP32"  # As a node's doc string.
TRANSPOSED = ".transposed"  # Ends the name of a weight whose transpose serves the gradient.
EQUALISED = ".equalised"  # Ends the name of a tensor whose channels calibration has rescaled.
TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}

# These follow their data's precision; the number says how many of their inputs are data.
FOLLOWERS = {"Add": 2, "Concat": None, "Mul": 2} | dict.fromkeys(
    ("MaxPool", "Relu", "Resize", "Sigmoid", "Slice", "Split"), 1
)


def gpu_model(graph: GraphFile, *, int8_products: bool = True) -> onnx.ModelProto:
    """The graph with plain weights, signed activations, and float layers in FP16 if it is ``narrowed``.

    INT8 convolutions and every Q/DQ pair keep their FP32 scales, so casts surround the FP16 layers.
    A product with INT8 weights becomes ``MatMul(Cast(x), Cast(weights))`` in FP16. An engine
    that has no such product asks for no ``int8_products``, and gets those weights already dequantised.
    """
    model = signed(widened(onnx.load(graph.path, load_external_data=False)))
    if not int8_products:
        model = _with_float_products(model)
    return to_half(model, "fp16") if graph.narrowed else model


class Index:
    """Who makes and who reads each value."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.nodes = list(graph.node)
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {value.name for value in graph.input}
        self.outputs = {value.name for value in graph.output}
        self.maker = {name: node for node in self.nodes for name in node.output}
        self.order = {name: place for place, node in enumerate(self.nodes) for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)

    def array(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self.stored[name])

    def made_by(self, name: str, *kinds: str) -> NodeProto | None:
        node = self.maker.get(name)
        return node if node is not None and node.op_type in kinds else None

    def is_weighted(self, node: NodeProto) -> bool:
        """Whether it is a convolution or a product with float weights, and may have a lower precision."""
        return (
            node.op_type in ("Conv", "MatMul")
            and node.doc_string != KEEP_FP32
            and all(name in self.stored for name in node.input[1:])
        )

    def int8_weights(self, node: NodeProto) -> NodeProto | None:
        """For a product with INT8 weights, their ``DequantizeLinear``, which a ``Transpose`` may follow."""
        if node.op_type != "MatMul":
            return None
        turn = self.made_by(node.input[1], "Transpose")
        return self.made_by(turn.input[0] if turn else node.input[1], "DequantizeLinear")


def layer_of(node: NodeProto) -> str:
    """A layer goes by its weight's name, which is its checkpoint key. Its gradient is the same layer."""
    return str(node.input[1]).removesuffix(TRANSPOSED).replace(".weight", "")


def emptied(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model with the same inputs and outputs, and nothing between them."""
    source = model.graph
    return helper.make_model(
        helper.make_graph([], source.name, source.input, source.output),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
    )


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """In place, weights that are stored in FP16 behind a cast become plain float32.

    TensorRT's parser takes a convolution's weights as dynamic if a cast comes before them.
    """
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Cast" and node.input[0] in stored]:
        if (tensor := stored[node.input[0]]).data_type == TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, node.output[0]))
            model.graph.node.remove(node)
    return model


def signed(model: onnx.ModelProto) -> onnx.ModelProto:
    """In place, makes unsigned activations signed ones with the same 256 levels, as TensorRT has no others.

    Such a tensor is held less 128 steps. The convolutions on both sides take that into their biases, and
    saturation does the work of the ReLU between them. So it costs nothing, and gives the same whole numbers.
    No convolution that reads one may pad it.
    """
    _Shifter(model)
    return model


class _Shifter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._index = model.graph, (index := Index(model))
        self._before: dict[str, list[NodeProto]] = {}  # New nodes, by the output of the node that they feed.
        self._dropped: set[str] = set()
        self._shifted: set[str] = set()
        zeros = {name for name, tensor in index.stored.items() if tensor.data_type == TensorProto.UINT8}
        pairs = [node for node in index.nodes if zeros.intersection(node.input[2:])]
        for node in pairs:
            offset = 128 * float(index.array(node.input[1]))
            (self._lower if node.op_type == "QuantizeLinear" else self._restore)(node, offset)
        for name in {node.input[2] for node in pairs}:
            self._store(name, np.zeros((), np.int8))
        if pairs:
            kept = (node for node in index.nodes if node.output[0] not in self._dropped)
            nodes = [each for node in kept for each in (*self._before.get(node.output[0], ()), node)]
            ordered = onnx.GraphProto(node=nodes)
            del self._graph.node[:]
            self._graph.node.extend(ordered.node)

    def _lower(self, quantise: NodeProto, offset: float) -> None:
        if (name := quantise.input[0]) in self._shifted:
            return
        if (relu := self._private(name, "Relu")) and self._fold(relu.input[0], -offset):
            self._dropped.add(name)
            quantise.input[0] = relu.input[0]
        else:
            self._insert(quantise, 0, -offset)

    def _restore(self, dequantise: NodeProto, offset: float) -> None:
        index, (name,) = self._index, dequantise.output
        for reader in index.readers[name]:
            if reader.op_type == "Conv":
                whole, scale = map(index.array, index.maker[reader.input[1]].input[:2])
                self._add_to_bias(reader, offset * scale * whole.sum(axis=(1, 2, 3), dtype=np.float64))
            elif reader.op_type != "Add":  # It only picks values, which are then rounded again.
                self._shifted.update(reader.output)
            elif not self._fold(reader.input[reader.input[0] == name], offset):
                self._insert(reader, list(reader.input).index(name), offset)

    def _fold(self, name: str, amount: float) -> bool:
        """Adds to a value by way of a bias, if that changes no other value."""
        if conv := self._private(name, "Conv"):
            if biased := len(conv.input) > 2 and conv.input[2] in self._index.stored:
                self._add_to_bias(conv, amount)
            return biased
        add = self._private(name, "Add")
        return add is not None and any(self._fold(each, amount) for each in add.input)

    def _private(self, name: str, kind: str) -> NodeProto | None:
        """What makes a value that has only one reader."""
        alone = len(self._index.readers[name]) == 1 and name not in self._index.outputs
        return self._index.made_by(name, kind) if alone else None

    def _add_to_bias(self, conv: NodeProto, amount: Any) -> None:
        self._store(conv.input[2], (self._index.array(conv.input[2]) + amount).astype(np.float32))

    def _insert(self, reader: NodeProto, place: int, amount: float) -> None:
        name = f"{reader.output[0]}.shifted{place}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(amount, np.float32), f"{name}.by"))
        node = helper.make_node("Add", [reader.input[place], f"{name}.by"], [name], name)
        self._before.setdefault(reader.output[0], []).append(node)
        reader.input[place] = name

    def _store(self, name: str, value: Any) -> None:
        self._index.stored[name].CopyFrom(numpy_helper.from_array(value, name))


def _with_float_products(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same rounded weights, stored as float32."""
    index, result = Index(model), emptied(model)
    folded = set()
    for node in index.nodes:
        if (source := index.int8_weights(node)) and (name := node.input[1]) not in index.stored:
            weights = index.array(source.input[0]) * index.array(source.input[1])  # A scale a column.
            index.stored[name] = numpy_helper.from_array(
                weights if name in source.output else weights.T, name
            )
            folded |= {name, source.output[0]}
    result.graph.node.extend(node for node in index.nodes if node.output[0] not in folded)
    used = {name for node in result.graph.node for name in node.input}
    result.graph.initializer.extend(tensor for name, tensor in index.stored.items() if name in used)
    return result


def halvable(index: Index, precision: str) -> list[NodeProto]:
    """The layers that can be computed in 16 bits. Weights too large for FP16 stay in FP32."""

    def suits(node: NodeProto) -> bool:
        if weights := index.int8_weights(node):
            return bool(127 * index.array(weights.input[1]).max() <= FP16_MAX)
        return index.is_weighted(node) and (
            precision == "bf16" or all(np.abs(index.array(name)).max() <= FP16_MAX for name in node.input[1:])
        )

    return list(filter(suits, index.nodes))


def to_half(model: onnx.ModelProto, precision: str, layers: Collection[str] | None = None) -> onnx.ModelProto:
    """A new model with the same float32 inputs and outputs, and ``layers``, or else all, in 16 bits."""
    index, result, narrow = Index(model), emptied(model), TYPES[precision]
    chosen = {n.output[0] for n in halvable(index, precision) if layers is None or layer_of(n) in layers}
    quantised = any(node.op_type == "QuantizeLinear" for node in index.nodes)
    graph, available = result.graph, set(index.inputs)
    computed_in_half: set[str] = set()

    def value(name: str, *, half: bool) -> str:
        """The name of a value in the wanted precision, casting it on first need."""
        wanted, other = (f"{name}.{precision}", name) if half else (name, f"{name}.{precision}")
        if wanted not in available:
            available.add(wanted)
            if name not in index.stored:
                to = narrow if half else TensorProto.FLOAT
                graph.node.append(helper.make_node("Cast", [other], [wanted], f"Cast_{wanted}", to=to))
            elif half:
                array = index.array(name).astype(helper.tensor_dtype_to_np_dtype(narrow))
                graph.initializer.append(numpy_helper.from_array(array, wanted))
            else:
                graph.initializer.append(index.stored[name])
        return wanted

    def follows(node: NodeProto, data: list[str]) -> bool:
        if not data or node.doc_string == KEEP_FP32:
            return False
        # A residual sum joins its 16-bit convolution, even if an INT8 layer gave the skip in FP32.
        residual = quantised and node.op_type == "Add" and all(name in index.maker for name in data)
        return computed_in_half.issuperset(data) or (
            residual and any(name in chosen and index.made_by(name, "Conv") for name in data)
        )

    for node in index.nodes:
        weighted = node.output[0] in chosen
        data = node.input[: None if weighted else FOLLOWERS.get(node.op_type, 0)]
        half = weighted or follows(node, data)
        inputs = [name and value(name, half=half and at < len(data)) for at, name in enumerate(node.input)]
        outputs = [f"{name}.{precision}" if half else name for name in node.output]
        graph.node.append(node)
        graph.node[-1].input[:], graph.node[-1].output[:] = inputs, outputs
        available.update(outputs)
        if half:
            computed_in_half.update(node.output)
    for output in model.graph.output:
        value(output.name, half=False)
    return result
