"""The FP16 or BF16 variant of a graph.

Only what gains from 16 bits is converted: convolutions, products with weights, and the steps between
convolutions. All else stays in FP32 without having to be listed, so layer-norm statistics,
attention scores, pooled sums and classifier heads (``Gemm``) can never overflow.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from radedge_calibration.graphs import KEEP_FP32, Index, emptied, layer_of

TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}

# These follow their data's precision; the number says how many of their inputs are data.
_FOLLOWERS = {"Add": 2, "Concat": None, "Mul": 2} | dict.fromkeys(
    ("MaxPool", "Relu", "Resize", "Sigmoid", "Slice", "Split"), 1
)


def halvable(index: Index, precision: str) -> list[onnx.NodeProto]:
    """Weights too large for FP16 stay in FP32."""
    return [
        node
        for node in index.nodes
        if index.is_weighted(node)
        and (precision == "bf16" or all(_fits(index.stored[name]) for name in node.input[1:]))
    ]


def to_half(model: onnx.ModelProto, precision: str, layers: Collection[str] | None = None) -> onnx.ModelProto:
    """A new model with the same float32 inputs and outputs, and ``layers``, or else all, in 16 bits."""
    index, result, narrow = Index(model), emptied(model), TYPES[precision]
    chosen = {n.output[0] for n in halvable(index, precision) if layers is None or layer_of(n) in layers}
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

    for node in index.nodes:
        if half := node.output[0] in chosen:
            data = len(node.input)
        else:
            data = len(node.input[: _FOLLOWERS.get(node.op_type, 0)])
            half = (
                data > 0 and computed_in_half.issuperset(node.input[:data]) and node.doc_string != KEEP_FP32
            )
        inputs = [name and value(name, half=half and place < data) for place, name in enumerate(node.input)]
        outputs = [f"{name}.{precision}" if half else name for name in node.output]
        graph.node.append(node)
        graph.node[-1].input[:], graph.node[-1].output[:] = inputs, outputs
        available.update(outputs)
        if half:
            computed_in_half.update(node.output)
    for output in model.graph.output:
        value(output.name, half=False)
    return result


def stored_in_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that still computes in FP32, with the weights that FP16 would round kept rounded."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    weights = {node.input[1] for node in halvable(Index(model), "fp16")}
    for tensor in result.graph.initializer:
        if (name := tensor.name) in weights and tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), f"{name}#half")
            )
            result.graph.node.insert(
                0, helper.make_node("Cast", [tensor.name], [name], f"Cast_{name}", to=TensorProto.FLOAT)
            )
    return result


def with_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A 16-bit graph as one that computes in FP32 and rounds each result, so it can be seen to overflow.

    On the CPU, ONNX Runtime has no BF16 operators, and drops the rounding between FP16 ones.
    """
    if not any(_narrow(tensor.name) for tensor in model.graph.initializer):
        return model
    result = emptied(model)
    graph = result.graph
    for tensor in model.graph.initializer:
        if _narrow(tensor.name):
            tensor = numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
        graph.initializer.append(tensor)
    for node in model.graph.node:
        graph.node.append(node)
        copy = graph.node[-1]
        if node.op_type == "Cast" and _narrow(node.output[0]):
            copy.attribute[0].i = TensorProto.FLOAT
        for place, name in enumerate(node.output):
            if narrow := _narrow(name):
                copy.output[place] = f"{name}.0"
                graph.node.extend(
                    [
                        helper.make_node("Cast", [f"{name}.0"], [f"{name}.1"], to=narrow),
                        helper.make_node("Identity", [f"{name}.1"], [f"{name}.2"]),  # Or the casts cancel.
                        helper.make_node("Cast", [f"{name}.2"], [name], to=TensorProto.FLOAT),
                    ]
                )
    return result


def _narrow(name: str) -> int | None:
    """The type of a value that ``to_half`` made."""
    return TYPES.get(name.rpartition(".")[2])


def _fits(tensor: TensorProto) -> bool:
    return bool(np.abs(numpy_helper.to_array(tensor)).max() <= np.finfo(np.float16).max)
