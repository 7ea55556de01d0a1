"""RadFormer as three ONNX graphs: its two branches, and the fusion with the heads and the word gradient.

The gradient is made of forward operations. Each piece of the fusion is written with its pullback: a
function that writes the nodes which turn the gradient at its output into the gradient at its input.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn

from radedge.pipelines.radformer.settings import MAP_SIDE
from radedge_build.backbones import ResNet
from radedge_build.graph import Graph, write_block, write_conv, write_resnet
from radedge_build.radformer.model import Attention, BagNet, EncoderLayer, FeedForward, RadFormer

# BagNet's last cell sees pixels 184 to 216. Cutting the rest first is exact and saves 4% of the work.
_BAGNET_FIELD = 8 * (MAP_SIDE - 1) + 33


Pullback = Callable[[str], str]

# Keeps small gradients clear of FP16's subnormal range. A power of two, so FP32 is unchanged.
_GRADIENT_SCALE = 256.0


def write_global(graph: Graph, net: ResNet) -> dict[str, str]:
    x = write_resnet(graph, "image", net)
    return {
        "global_pooled": graph.reduce("Mean", x, 2, 3, keep=False),
        "channel_sum": graph.reduce("Sum", x, 1, keep=False),
    }


def write_local(graph: Graph, net: BagNet) -> dict[str, str]:
    # The stem's two convolutions have nothing between them, so they are one.
    stem = torch.einsum("omyx,mi->oiyx", net.conv2.weight.double(), net.conv1.weight.double()[:, :, 0, 0])
    x = graph.slice("crop", (2, 3), 0, _BAGNET_FIELD)
    x = graph.op("Relu", write_conv(graph, x, net.conv2, net.bn1, weight=stem))
    side = _BAGNET_FIELD - 2
    for block in net.blocks:
        middle = block.units[1][0]
        stride = middle.stride[0]
        new_side = (side - middle.kernel_size[0]) // stride + 1
        # Cutting the shortcut before its projection lets engines fuse the convolution and the sum.
        shortcut = x if new_side == side else graph.slice(x, (2, 3), 0, stride * (new_side - 1) + 1, stride)
        if block.downsample is not None:
            projection, norm = block.downsample
            shortcut = write_conv(graph, shortcut, projection, norm, stride=1)
        x, side = write_block(graph, x, shortcut, block), new_side
    return {"local_pooled": graph.reduce("Mean", x, 2, 3, keep=False), "features": x}


def write_fusion(graph: Graph, model: RadFormer) -> dict[str, str]:
    fusion, width = model.fusion_branch, model.architecture.resnet.width
    tokens = _stack(graph, "global_pooled", "local_pooled")  # N, 2, width
    pullbacks, attention = [], []
    for layer in fusion.layers:
        tokens, weights, pullback = _encoder_layer(graph, tokens, layer)
        pullbacks.append(pullback)
        attention.append(weights)
    first, second = (graph.reshape(graph.slice(tokens, [1], index, index + 1), width) for index in (0, 1))
    fused = _head(graph, graph.op("Max", first, second), fusion.dense)
    predicted = _one_hot_argmax(graph, fused, model.architecture.classes)

    seed = _row_of(graph, predicted, fusion.dense, _GRADIENT_SCALE)
    # As in PyTorch, a tied maximum sends its gradient to the first token.
    to_second = graph.op("Mul", seed, graph.op("Sign", graph.op("Relu", graph.op("Sub", second, first))))
    gradient = _stack(graph, graph.op("Sub", seed, to_second), to_second)
    for pullback in reversed(pullbacks):
        gradient = pullback(gradient)
    gradient = graph.reshape(graph.slice(gradient, [1], 1, 2), width)
    gradient = graph.op("Mul", gradient, graph.floats(1 / _GRADIENT_SCALE))

    local_head = model.local_branch.fc
    return {
        "logits": _stack(
            graph,
            _head(graph, "global_pooled", model.resnet.fc),
            _head(graph, "local_pooled", local_head),
            fused,
        ),
        "word_scores": _stack(
            graph,
            graph.op("Mul", gradient, "local_pooled"),
            gradient,
            graph.op("Mul", _row_of(graph, predicted, local_head), "local_pooled"),
        ),
        "attention": _stack(graph, *attention),
    }


def _encoder_layer(graph: Graph, x: str, layer: EncoderLayer) -> tuple[str, str, Pullback]:
    mixed, weights, through_attention = _attention(graph, x, layer.mha)
    x, through_norm1 = _layer_norm(graph, graph.op("Add", x, mixed), layer.layernorm1)
    fed, through_feed = _feed_forward(graph, x, layer.cnn)
    x, through_norm2 = _layer_norm(graph, graph.op("Add", x, fed), layer.layernorm2)

    def pullback(d: str) -> str:
        d = through_norm2(d)
        d = through_norm1(graph.op("Add", d, through_feed(d)))
        return graph.op("Add", d, through_attention(d))

    return x, weights, pullback


def _attention(graph: Graph, x: str, mha: Attention) -> tuple[str, str, Pullback]:
    heads, size = mha.heads, mha.W_q.out_features // mha.heads
    scale = graph.floats(1 / math.sqrt(size))

    def split(tokens: str, count: int) -> str:  # N, 2, count·size → N, count, 2, size
        return graph.transpose(graph.reshape(tokens, 2, count, size), 0, 2, 1, 3)

    def merge(parts: str, count: int) -> str:
        return graph.reshape(graph.transpose(parts, 0, 2, 1, 3), 2, count * size)

    def flip(matrix: str) -> str:
        return graph.transpose(matrix, 0, 1, 3, 2)

    projected, through_projections = _linear(graph, x, mha.W_q, mha.W_k, mha.W_v)
    projected = split(projected, 3 * heads)
    q, k, v = (graph.slice(projected, [1], part * heads, (part + 1) * heads) for part in range(3))
    weights = graph.op("Softmax", graph.op("Mul", graph.op("MatMul", q, flip(k)), scale), axis=3)
    mixed, through_output = _linear(graph, merge(graph.op("MatMul", weights, v), heads), mha.W_h)

    def pullback(d: str) -> str:
        d = split(through_output(d), heads)
        d_weights = graph.op("MatMul", d, flip(v))
        centred = graph.op("Sub", d_weights, graph.reduce("Sum", graph.op("Mul", d_weights, weights), 3))
        d_scores = graph.op("Mul", graph.op("Mul", weights, centred), scale)
        d_q, d_k = graph.op("MatMul", d_scores, k), graph.op("MatMul", flip(d_scores), q)
        d_v = graph.op("MatMul", flip(weights), d)
        return through_projections(merge(graph.op("Concat", d_q, d_k, d_v, axis=1), 3 * heads))

    return mixed, weights, pullback


def _feed_forward(graph: Graph, x: str, feed: FeedForward) -> tuple[str, Pullback]:
    hidden, through_first = _linear(graph, x, feed.k1convL1)
    hidden = graph.op("Relu", hidden)
    y, through_second = _linear(graph, hidden, feed.k1convL2)
    return y, lambda d: through_first(graph.op("Mul", through_second(d), graph.op("Sign", hidden)))


def _layer_norm(graph: Graph, x: str, norm: nn.LayerNorm) -> tuple[str, Pullback]:
    centred = graph.op("Sub", x, graph.reduce("Mean", x, 2))
    variance = graph.reduce("Mean", graph.op("Mul", centred, centred), 2)
    deviation = graph.op("Sqrt", graph.op("Add", variance, graph.floats(norm.eps)))
    normal = graph.op("Div", centred, deviation)
    gain = graph.weight(norm.weight)

    def pullback(d: str) -> str:
        d = graph.op("Mul", d, gain)
        along = graph.op("Mul", normal, graph.reduce("Mean", graph.op("Mul", d, normal), 2))
        d = graph.op("Sub", graph.op("Sub", d, graph.reduce("Mean", d, 2)), along)
        return graph.op("Div", d, deviation)

    return graph.op("Add", graph.op("Mul", normal, gain), graph.weight(norm.bias)), pullback


def _linear(graph: Graph, x: str, first: nn.Linear, *others: nn.Linear) -> tuple[str, Pullback]:
    """Several layers without bias, on one input, are computed side by side in one product."""
    weight = torch.cat([layer.weight for layer in (first, *others)])
    # Each direction has its own copy: OpenVINO 2026.5 can mistake the orientation of a shared square weight.
    y = graph.op("MatMul", x, graph.weight(first.weight, weight.T, suffix=".transposed"))
    if first.bias is not None:
        y = graph.op("Add", y, graph.weight(first.bias))
    return y, lambda d: graph.op("MatMul", d, graph.weight(first.weight, weight))


def _head(graph: Graph, x: str, head: nn.Linear) -> str:
    return graph.op("Gemm", x, graph.weight(head.weight), graph.weight(head.bias), transB=1)


def _row_of(graph: Graph, one_hot: str, head: nn.Linear, scale: float = 1.0) -> str:
    return graph.op(
        "Gemm", one_hot, graph.weight(head.weight, head.weight.T * scale, suffix=".rows"), transB=1
    )


def _one_hot_argmax(graph: Graph, logits: str, classes: int) -> str:
    """In float operations, which every engine has. The first class wins a tie."""
    one = graph.floats(1.0)
    best = graph.op("Sub", one, graph.op("Sign", graph.op("Sub", graph.reduce("Max", logits, 1), logits)))
    earlier = graph.op("Gemm", best, graph.floats(torch.ones(classes, classes).tril(-1).tolist()), transB=1)
    return graph.op("Mul", best, graph.op("Sub", one, graph.op("Sign", earlier)))


def _stack(graph: Graph, *values: str) -> str:
    return graph.op("Concat", *(graph.op("Unsqueeze", value, graph.ints(1)) for value in values), axis=1)
