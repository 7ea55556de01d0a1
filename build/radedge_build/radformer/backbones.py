"""The two convolutional branches. Attribute names are the keys of the authors' checkpoint."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from radedge_build.radformer.architecture import Backbone, Stage


class Block(nn.Module):
    """A residual block. ``convs`` gives each convolution's width, kernel size and stride."""

    def __init__(self, channels: int, convs: list[tuple[int, int, int]], *, padded: bool) -> None:
        super().__init__()
        self.units: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
        width = channels
        for number, (out, kernel, stride) in enumerate(convs, 1):
            conv = nn.Conv2d(width, out, kernel, stride, kernel // 2 if padded else 0, bias=False)
            norm = nn.BatchNorm2d(out)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
            self.units.append((conv, norm))
            width = out
        stride = max(stride for _, _, stride in convs)
        self.downsample: nn.Sequential | None = None
        if stride != 1 or width != channels:
            projection = nn.Conv2d(channels, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        shortcut: Tensor = x if self.downsample is None else self.downsample(x)
        for conv, norm in self.units[:-1]:
            x = norm(conv(x)).relu_()
        conv, norm = self.units[-1]
        x = norm(conv(x))
        # Without padding the main path is smaller; the shortcut loses its last rows and columns.
        return torch.relu_(x.add_(shortcut[:, :, : x.shape[2], : x.shape[3]]))


class Branch(nn.Module, ABC):
    """Four stages of blocks and a linear head. ``forward`` gives the feature map."""

    strides: tuple[int, int, int, int]

    def __init__(self, shape: Backbone, classes: int) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        channels = shape.stem
        for number, (stage, stride) in enumerate(zip(shape.stages, self.strides, strict=True), 1):
            blocks = [self.block(shape, stage, channels, stride, first=True)]
            blocks += [self.block(shape, stage, stage.outer, 1, first=False) for _ in range(stage.blocks - 1)]
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
            self.blocks += blocks
            channels = stage.outer
        self.bn1 = nn.BatchNorm2d(shape.stem)
        self.fc = nn.Linear(channels, classes)

    @abstractmethod
    def block(self, shape: Backbone, stage: Stage, channels: int, stride: int, *, first: bool) -> Block: ...

    @abstractmethod
    def stem(self, x: Tensor) -> Tensor: ...

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x


class ResNet(Branch):
    """ResNet as in torchvision, with the stride on the 3×3 convolution."""

    strides = (1, 2, 2, 2)

    def __init__(self, shape: Backbone, classes: int) -> None:
        super().__init__(shape, classes)
        self.conv1 = nn.Conv2d(3, shape.stem, 7, 2, 3, bias=False)

    def block(self, shape: Backbone, stage: Stage, channels: int, stride: int, *, first: bool) -> Block:
        basic = [(stage.inner, 3, stride), (stage.outer, 3, 1)]
        bottleneck = [(stage.inner, 1, 1), (stage.inner, 3, stride), (stage.outer, 1, 1)]
        return Block(channels, bottleneck if shape.bottleneck else basic, padded=True)

    def stem(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)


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
