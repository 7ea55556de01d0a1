"""An ONNX graph with every shape known, as the engines that compile it themselves need it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, shape_inference

from radedge.bundle.manifest import Shape

CONVERSIONS = ("Cast", "QuantizeLinear", "DequantizeLinear")

Attributes = Mapping[str, Any]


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
