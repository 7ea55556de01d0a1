"""The FP16 variant of a graph.

Only what gains from FP16 is converted: convolutions, products with weights, and the steps between
convolutions. All else stays in FP32 without having to be listed, so layer-norm statistics,
attention scores, pooled sums and classifier heads (``Gemm``) can never overflow.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

KEEP_FP32 = "keep in FP32"  # As a node's doc string.

_WEIGHTED = {"Conv", "MatMul"}
# These follow their data's precision; the number says how many of their inputs are data.
_FOLLOWERS = {"Add": 2, "Concat": None, "Mul": 2} | dict.fromkeys(
    ("MaxPool", "Relu", "Resize", "Sigmoid", "Slice", "Split"), 1
)


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """A new model with the same float32 inputs and outputs. Weights too large for FP16 stay in FP32."""
    source = model.graph
    stored = {tensor.name: tensor for tensor in source.initializer}
    result = helper.make_model(
        helper.make_graph([], source.name, source.input, source.output),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
    )
    graph = result.graph
    computed_in_half: set[str] = set()
    available = {value.name for value in source.input}

    def value(name: str, *, half: bool) -> str:
        """The name of a value in the wanted precision, casting it on first need."""
        wanted, other = (_half(name), name) if half else (name, _half(name))
        if wanted not in available:
            available.add(wanted)
            if name not in stored:
                to = TensorProto.FLOAT16 if half else TensorProto.FLOAT
                graph.node.append(helper.make_node("Cast", [other], [wanted], f"Cast_{wanted}", to=to))
            elif half:
                array = numpy_helper.to_array(stored[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(array, wanted))
            else:
                graph.initializer.append(stored[name])
        return wanted

    for node in source.node:
        if node.op_type in _WEIGHTED:
            data = len(node.input)
            half = all(name in stored and _fits(stored[name]) for name in node.input[1:])
        else:
            data = len(node.input[: _FOLLOWERS.get(node.op_type, 0)])
            half = data > 0 and computed_in_half.issuperset(node.input[:data])
        half = half and node.doc_string != KEEP_FP32
        inputs = [name and value(name, half=half and index < data) for index, name in enumerate(node.input)]
        outputs = [_half(name) if half else name for name in node.output]
        graph.node.append(node)
        graph.node[-1].input[:], graph.node[-1].output[:] = inputs, outputs
        available.update(outputs)
        if half:
            computed_in_half.update(node.output)
    for output in source.output:
        value(output.name, half=False)
    return result


def stored_in_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that still computes in FP32, with the weights that ``to_fp16`` would round kept rounded."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    nodes = model.graph.node
    weights = {n.input[1] for n in nodes if n.op_type in _WEIGHTED and n.doc_string != KEEP_FP32}
    for tensor in result.graph.initializer:
        if (name := tensor.name) in weights and _fits(tensor):
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), f"{name}#half")
            )
            result.graph.node.insert(
                0, helper.make_node("Cast", [tensor.name], [name], f"Cast_{name}", to=TensorProto.FLOAT)
            )
    return result


def with_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of an FP16 variant that ONNX Runtime really rounds, and so can be seen to overflow.

    On the CPU it computes FP16 operators in FP32 and drops the casts between them. An ``Identity``
    does run in FP16, so one after each operator keeps them.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    for node in model.graph.node:
        result.graph.node.append(node)
        if (name := node.output[0]).endswith(_half("")):
            result.graph.node[-1].output[0] = unrounded = f"{name}.unrounded"
            result.graph.node.append(helper.make_node("Identity", [unrounded], [name]))
    return result


def _half(name: str) -> str:
    return f"{name}.fp16"


def _fits(tensor: TensorProto) -> bool:
    return bool(np.abs(numpy_helper.to_array(tensor)).max() <= np.finfo(np.float16).max)
