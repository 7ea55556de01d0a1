"""Reading an ONNX graph's structure, and starting a changed copy of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

KEEP_FP32 = "keep in FP32"  # As a node's doc string.
TRANSPOSED = ".transposed"  # Ends the name of a weight whose transpose serves the gradient.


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
        """Whether it is a convolution or a product with weights, and may have a lower precision."""
        return (
            node.op_type in ("Conv", "MatMul")
            and node.doc_string != KEEP_FP32
            and all(name in self.stored for name in node.input[1:])
        )


def layer_of(node: NodeProto) -> str:
    """A layer goes by its weight's name, which is its checkpoint key. Its gradient is the same layer."""
    return str(node.input[1]).removesuffix(TRANSPOSED).replace(".weight", "")


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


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


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> bytes:
    """The graph, serialised with these values as further outputs."""
    outputs, count = model.graph.output, len(model.graph.output)
    known = {value.name for value in outputs}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in known)
    try:
        return bytes(model.SerializeToString())
    finally:
        del outputs[count:]


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """Undoes ``stored_in_half``, in place: weights behind a cast become plain float32."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Cast" and node.input[0] in stored]:
        if (tensor := stored[node.input[0]]).data_type == onnx.TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, node.output[0]))
            model.graph.node.remove(node)
    return model
