"""The ONNX model that a GPU runs for a bundle's graph, and the conversion to 16 bits that it may need.

Only what gains from 16 bits is converted: convolutions, products with weights, and the steps between
convolutions. All else stays in FP32 without having to be listed, so layer-norm statistics,
attention scores, pooled sums and classifier heads (``Gemm``) can never overflow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper, shape_inference

from radedge.bundle import GraphFile
from radedge.bundle.manifest import FP16_MAX, Shape

KEEP_FP32 = "keep in FP32"  # As a node's doc string.
TRANSPOSED = ".transposed"  # Ends the name of a weight whose transpose serves the gradient.
TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}

# These follow their data's precision; the number says how many of their inputs are data.
FOLLOWERS = {"Add": 2, "Concat": None, "Mul": 2} | dict.fromkeys(
    ("MaxPool", "Relu", "Resize", "Sigmoid", "Slice", "Split"), 1
)
CONVERSIONS = ("Cast", "QuantizeLinear", "DequantizeLinear")

Attributes = Mapping[str, Any]


def gpu_model(graph: GraphFile, *, int8_products: bool = True) -> onnx.ModelProto:
    """The graph with plain weights, and its float layers in FP16 if it is ``narrowed``.

    INT8 convolutions and every Q/DQ pair keep their FP32 scales, so casts surround the FP16 layers.
    A product with INT8 weights becomes ``MatMul(Cast(x), Cast(weights))`` in FP16. An engine
    that has no such product asks for no ``int8_products``, and gets those weights already dequantised.
    """
    model = widened(onnx.load(graph.path, load_external_data=False))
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


class Node(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: Attributes


class Sliding(NamedTuple):
    """How a convolution's or a pooling's window moves. Each is for rows, then columns."""

    strides: list[int]
    pads: list[int]
    dilations: list[int]
    groups: int

    @classmethod
    def of(cls, attributes: Attributes) -> Sliding:
        for name, plain in (("auto_pad", b"NOTSET"), ("ceil_mode", 0)):
            if attributes.get(name, plain) != plain:
                raise ValueError(f"{name} is not supported")
        pads = attributes.get("pads", [0] * 4)
        if pads[:2] != pads[2:]:
            raise ValueError(f"uneven padding {pads} is not supported")
        strides, dilations = (attributes.get(name, [1, 1]) for name in ("strides", "dilations"))
        return cls(strides, pads[:2], dilations, attributes.get("group", 1))


def check_supported(node: Node, operators: Mapping[str, object]) -> None:
    kind, _, _, attributes = node
    if kind not in operators:
        raise ValueError(f"the operator {kind} is not supported")
    if kind == "Gemm" and attributes != {"transB": 1}:
        raise ValueError(f"Gemm with {attributes} is not supported")
    rule = [attributes.get(name) for name in ("mode", "coordinate_transformation_mode", "nearest_mode")]
    if kind == "Resize" and rule != [b"nearest", b"asymmetric", b"floor"]:
        raise ValueError("only nearest-neighbour Resize is supported")


class StaticGraph:
    """``nodes`` holds only those that depend on the inputs' values: a grid of anchors is a constant."""

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Shape]) -> None:
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.constants: dict[str, NDArray[Any]] = {
            stored.name: numpy_helper.to_array(stored) for stored in model.graph.initializer
        }
        self.inputs, self.outputs = list(inputs), [output.name for output in model.graph.output]
        self.shapes = {**inputs, **{name: value.shape for name, value in self.constants.items()}}
        self.nodes: list[Node] = []
        self.folded: dict[str, Node] = {}
        """The node that made each constant which is not stored."""
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in model.graph.node:
            self._add(node)

    def only_reader(self, name: str, kind: str) -> Node | None:
        """The node that reads a value, if it is of this kind and nothing else needs the value."""
        readers = self.readers[name]
        alone = len(readers) == 1 and readers[0].kind == kind and name not in self.outputs
        return readers[0] if alone else None

    def bypass(self, node: Node) -> None:
        """Drops a node. Whatever read its result reads its first input."""
        source, (result,) = node.inputs[0], node.outputs
        self.nodes.remove(node)
        self.readers[source].remove(node)
        for reader in self.readers.pop(result, ()):
            reader.inputs[:] = [source if name == result else name for name in reader.inputs]
            if reader not in self.readers[source]:
                self.readers[source].append(reader)
        self.outputs = [source if name == result else name for name in self.outputs]

    def _add(self, node: onnx.NodeProto) -> None:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        own = Node(node.op_type, list(node.input), list(node.output), attributes)
        names = set(filter(None, node.input))
        known = {name: self.constants[name] for name in names & self.constants.keys()}
        if node.op_type == "Shape":
            known = {node.input[0]: np.broadcast_to(np.float32(0), self.shapes[node.input[0]])}
        if known.keys() == names:
            from onnx.reference import ReferenceEvaluator  # Slow to import, and many graphs never need it.

            results = ReferenceEvaluator(node, self._opsets).run(None, known)
            for name, value in zip(node.output, map(np.asarray, results), strict=True):
                self.constants[name], self.shapes[name], self.folded[name] = value, value.shape, own
            return
        self.nodes.append(own)
        for name in names:
            self.readers[name].append(own)
        if node.op_type in CONVERSIONS:
            self.shapes[node.output[0]] = self.shapes[node.input[0]]
            return
        # Shapes are inferred as if in FP32, since opset 19 does not list BF16 for convolutions.
        small = {
            name: numpy_helper.from_array(value if value.dtype.kind == "i" else value.astype("f4"), name)
            for name, value in known.items()
            if value.size <= 64
        }
        kinds = dict.fromkeys(names, int(onnx.TensorProto.FLOAT)) | {
            name: helper.np_dtype_to_tensor_dtype(value.dtype)
            for name, value in known.items()
            if value.dtype.kind in "ib"
        }
        types = {name: helper.make_tensor_type_proto(kinds[name], self.shapes[name]) for name in names}
        schema = onnx.defs.get_schema(node.op_type, self._opsets[""])
        try:
            inferred = shape_inference.infer_node_outputs(schema, node, types, small)
        except (onnx.checker.ValidationError, shape_inference.InferenceError) as error:
            raise ValueError(f"the operator {node.op_type} is not supported here ({error})") from None
        for name, found in inferred.items():
            self.shapes[name] = tuple(axis.dim_value for axis in found.tensor_type.shape.dim)
