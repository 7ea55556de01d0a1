"""The two convolutional branches as ONNX graphs, with batch norms folded into their convolutions."""

from __future__ import annotations

import torch

from radedge.pipelines.radformer.settings import MAP_SIDE
from radedge_build.backbones import ResNet
from radedge_build.export_layers import write_block, write_conv, write_resnet
from radedge_build.graph import Graph
from radedge_build.radformer.bagnet import BagNet

# BagNet's last cell sees pixels 184 to 216. Cutting the rest first is exact and saves 4% of the work.
_BAGNET_FIELD = 8 * (MAP_SIDE - 1) + 33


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
