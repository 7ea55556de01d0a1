"""Convolutional layers as ONNX nodes, with batch norms folded into their convolutions."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from radedge_build.backbones import Block, ResNet
from radedge_build.graph import Graph


def write_resnet(graph: Graph, x: str, net: ResNet, *, grey: bool = False) -> str:
    stem = for_grey(net.conv1) if grey else None
    x = graph.op("Relu", write_conv(graph, x, net.conv1, net.bn1, weight=stem))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in net.blocks:
        shortcut = x if block.downsample is None else write_conv(graph, x, *block.downsample)
        x = write_block(graph, x, shortcut, block)
    return x


def for_grey(conv: nn.Conv2d) -> Tensor:
    """The weight that gives from one channel what ``conv`` gives from copies of it, padding included."""
    return conv.weight.double().sum(dim=1, keepdim=True)


def write_block(graph: Graph, x: str, shortcut: str, block: Block) -> str:
    for conv, norm in block.units[:-1]:
        x = graph.op("Relu", write_conv(graph, x, conv, norm))
    return graph.op("Relu", graph.op("Add", write_conv(graph, x, *block.units[-1]), shortcut))


def write_conv(
    graph: Graph,
    x: str,
    conv: nn.Module,
    norm: nn.Module | None,
    *,
    weight: Tensor | None = None,
    stride: int | None = None,
    part: tuple[int, int] | None = None,
) -> str:
    """``part``, such as (0, 2), writes only the first of two equal parts of the output's channels."""
    assert isinstance(conv, nn.Conv2d)
    weight = conv.weight.double() if weight is None else weight
    bias = torch.zeros(len(weight)) if conv.bias is None else conv.bias.double()
    owner = conv.bias
    if norm is not None:
        assert isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
        weight = weight * scale[:, None, None, None]
        owner, bias = norm.bias, norm.bias.double() + (bias - norm.running_mean.double()) * scale
    assert owner is not None
    (index, parts), suffix = part or (0, 1), f"#{part[0]}" if part else ""
    return graph.op(
        "Conv",
        x,
        graph.weight(conv.weight, weight.chunk(parts)[index], suffix=suffix),
        graph.weight(owner, bias.chunk(parts)[index], suffix=suffix),
        kernel_shape=conv.kernel_size,
        strides=[stride] * 2 if stride else conv.stride,
        pads=[*conv.padding] * 2,
        **({"dilations": conv.dilation} if max(conv.dilation) > 1 else {}),
        **({"group": conv.groups} if conv.groups > 1 else {}),
    )
