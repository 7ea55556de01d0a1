"""The two convolutional branches as ONNX graphs, with batch norms folded into their convolutions."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from radedge.radformer.settings import MAP_SIDE
from radedge_build.graph import Graph
from radedge_build.radformer.backbones import BagNet, Block, ResNet

# BagNet's last cell sees pixels 184 to 216. Cutting the rest first is exact and saves 4% of the work.
_BAGNET_FIELD = 8 * (MAP_SIDE - 1) + 33


def write_global(graph: Graph, net: ResNet) -> dict[str, str]:
    x = graph.op("Relu", _conv(graph, "image", net.conv1, net.bn1))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in net.blocks:
        shortcut = x if block.downsample is None else _conv(graph, x, *block.downsample)
        x = _block(graph, x, shortcut, block)
    return {
        "global_pooled": graph.reduce("Mean", x, 2, 3, keep=False),
        "channel_sum": graph.reduce("Sum", x, 1, keep=False),
    }


def write_local(graph: Graph, net: BagNet) -> dict[str, str]:
    # The stem's two convolutions have nothing between them, so they are one.
    stem = torch.einsum("omyx,mi->oiyx", net.conv2.weight.double(), net.conv1.weight.double()[:, :, 0, 0])
    x = graph.slice("crop", (2, 3), 0, _BAGNET_FIELD)
    x = graph.op("Relu", _conv(graph, x, net.conv2, net.bn1, weight=stem))
    side = _BAGNET_FIELD - 2
    for block in net.blocks:
        middle = block.units[1][0]
        stride = middle.stride[0]
        new_side = (side - middle.kernel_size[0]) // stride + 1
        # Cutting the shortcut before its projection lets engines fuse the convolution and the sum.
        shortcut = x if new_side == side else graph.slice(x, (2, 3), 0, stride * (new_side - 1) + 1, stride)
        if block.downsample is not None:
            projection, norm = block.downsample
            shortcut = _conv(graph, shortcut, projection, norm, stride=1)
        x, side = _block(graph, x, shortcut, block), new_side
    return {"local_pooled": graph.reduce("Mean", x, 2, 3, keep=False), "features": x}


def _block(graph: Graph, x: str, shortcut: str, block: Block) -> str:
    for conv, norm in block.units[:-1]:
        x = graph.op("Relu", _conv(graph, x, conv, norm))
    return graph.op("Relu", graph.op("Add", _conv(graph, x, *block.units[-1]), shortcut))


def _conv(
    graph: Graph,
    x: str,
    conv: nn.Module,
    norm: nn.Module,
    *,
    weight: Tensor | None = None,
    stride: int | None = None,
) -> str:
    assert isinstance(conv, nn.Conv2d)
    assert isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    weight = conv.weight.double() if weight is None else weight
    return graph.op(
        "Conv",
        x,
        graph.weight(conv.weight, weight * scale[:, None, None, None]),
        graph.weight(norm.bias, norm.bias.double() - norm.running_mean.double() * scale),
        kernel_shape=conv.kernel_size,
        strides=[stride or conv.stride[0]] * 2,
        pads=[conv.padding[0]] * 4,
    )
