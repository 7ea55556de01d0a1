"""RadFormer's local branch."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from radedge_build.backbones import Backbone, Block, Branch, Stage


class BagNet(Branch):
    """BagNet-33: no padding and one 3×3 convolution a stage, so a cell sees a 33×33 patch."""

    strides = (2, 2, 2, 1)

    def __init__(self, shape: Backbone, classes: int) -> None:
        super().__init__(shape, classes)
        self.conv1 = nn.Conv2d(3, shape.stem, 1, bias=False)
        self.conv2 = nn.Conv2d(shape.stem, shape.stem, 3, bias=False)

    def block(self, shape: Backbone, stage: Stage, channels: int, stride: int, *, first: bool) -> Block:
        convs = [(stage.inner, 1, 1), (stage.inner, 3 if first else 1, stride), (stage.outer, 1, 1)]
        return Block(channels, convs, padded=False)

    def stem(self, x: Tensor) -> Tensor:
        return torch.relu_(self.bn1(self.conv2(self.conv1(x))))
