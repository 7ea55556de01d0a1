"""ProtoPNet as an ONNX graph that takes one grey channel."""

from __future__ import annotations

import onnx
from onnx import helper

from radedge.pipelines.dbt.settings import CLASSIFIER, classifier_tensors
from radedge_build.dbt.protopnet import ProtoPNet
from radedge_build.export_layers import write_conv, write_resnet
from radedge_build.graph import Graph


def export_protopnet(model: ProtoPNet) -> onnx.ModelProto:
    inputs, outputs = classifier_tensors(model.last_layer.in_features, model.last_layer.out_features)
    graph = Graph(CLASSIFIER, model, inputs)
    x = write_resnet(graph, "crop", model.features, grey=True)
    for unit in model.units[:-1]:
        x = graph.op("Relu", write_conv(graph, x, *unit))
    x = graph.op("Sigmoid", graph.keep_fp32(write_conv(graph, x, *model.units[-1])))

    # |x|² − 2x·p + |p|² cancels near a prototype, just where the logarithm is steepest. Measured
    # from the prototypes' mean, the terms are smaller and so is the error.
    prototypes = model.prototype_vectors.double()
    centre = prototypes.mean(0, keepdim=True).float()
    x, offsets = (
        graph.op("Sub", x, graph.weight(model.prototype_vectors, centre, suffix=".centre")),
        prototypes - centre,
    )
    weight = graph.weight(model.prototype_vectors, -2 * offsets, suffix=".offsets")
    rest = graph.op(
        "Conv", x, weight, graph.floats(offsets.square().sum((1, 2, 3)).numpy()), kernel_shape=[1, 1]
    )
    d = graph.op(
        "Relu", graph.op("Add", graph.keep_fp32(rest), graph.reduce("Sum", graph.op("Mul", x, x), 1))
    )
    if model.activation == "linear":
        maps = graph.op("Neg", d)
    else:
        above, below = (graph.op("Add", d, graph.floats([[[[term]]]])) for term in (1, model.epsilon))
        maps = graph.op("Log", graph.op("Div", above, below))
    best = graph.reduce("Max", maps, 2, 3, keep=False)
    logits = graph.op("Gemm", best, graph.weight(model.last_layer.weight), transB=1)
    exported = graph.finish({"similarity_maps": maps, "logits": logits}, outputs)
    helper.set_model_props(exported, {"activation": model.activation, "epsilon": repr(model.epsilon)})
    return exported
