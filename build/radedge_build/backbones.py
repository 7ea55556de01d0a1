"""ResNet, VGG and DenseNet, sized by their weights. Attributes are named as in torchvision's checkpoints."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Stage:
    blocks: int
    inner: int
    outer: int


@dataclass(frozen=True)
class Backbone:
    stem: int
    stages: tuple[Stage, ...]
    bottleneck: bool = True

    @property
    def width(self) -> int:
        return self.stages[-1].outer

    def __str__(self) -> str:
        blocks = "+".join(str(stage.blocks) for stage in self.stages)
        return f"{blocks} {'bottleneck' if self.bottleneck else 'basic'} blocks, {self.width} wide"


def count_numbered(shapes: Shapes, pattern: str) -> int:
    return len(list(takewhile(lambda index: pattern.format(index) in shapes, count())))


def backbone_of(shapes: Shapes, prefix: str) -> Backbone:
    stem = shapes[f"{prefix}.conv1.weight"][0]
    bottleneck = f"{prefix}.layer1.0.conv3.weight" in shapes
    stages = tuple(
        Stage(
            blocks=count_numbered(shapes, layer + ".{}.conv1.weight"),
            inner=shapes[f"{layer}.0.conv1.weight"][0],
            outer=shapes[f"{layer}.0.conv{3 if bottleneck else 2}.weight"][0],
        )
        for layer in (f"{prefix}.layer{number}" for number in (1, 2, 3, 4))
    )
    return Backbone(stem, stages, bottleneck)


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
        shortcut = self._shortcut(x)
        for conv, norm in self.units[:-1]:
            x = norm(conv(x)).relu_()
        conv, norm = self.units[-1]
        x = norm(conv(x))
        # Without padding the main path is smaller; the shortcut loses its last rows and columns.
        return torch.relu_(x.add_(shortcut[:, :, : x.shape[2], : x.shape[3]]))

    def _shortcut(self, x: Tensor) -> Tensor:
        if self.downsample is None:
            return x
        projection, norm = self.downsample
        assert isinstance(projection, nn.Conv2d)
        if self.training:
            # The same sums. Given the stride itself and under 16 channels, oneDNN's gradient writes
            # past its workspace.
            step = projection.stride[0]
            x = functional.conv2d(x[:, :, ::step, ::step], projection.weight)
        else:
            x = projection(x)
        shortcut: Tensor = norm(x)
        return shortcut


class Branch(nn.Module, ABC):
    """Four stages of blocks and, given ``classes``, a linear head. ``forward`` gives the feature map."""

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
        if classes:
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
        self.width, self.name = shape.width, f"ResNet of {shape}"

    def block(self, shape: Backbone, stage: Stage, channels: int, stride: int, *, first: bool) -> Block:
        basic = [(stage.inner, 3, stride), (stage.outer, 3, 1)]
        bottleneck = [(stage.inner, 1, 1), (stage.inner, 3, stride), (stage.outer, 1, 1)]
        return Block(channels, bottleneck if shape.bottleneck else basic, padded=True)

    def stem(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)


class Vgg(nn.Module):
    """With or without batch norm. A layer with no weights shows only as a gap in the numbers."""

    def __init__(self, shapes: Shapes, prefix: str) -> None:
        super().__init__()
        numbered = (re.fullmatch(rf"{prefix}\.(\d+)\.weight", k) for k in shapes if len(shapes[k]) == 4)
        self.features, self.width = nn.Sequential(), 3
        for number in sorted(int(match[1]) for match in numbered if match):
            if (gap := number - len(self.features)) not in ((0, 1) if self.features else (0,)):
                raise ValueError(f"the layers before {prefix}.{number} are not VGG's ReLU and max pooling")
            self.features.extend([nn.MaxPool2d(2, 2)] * gap)
            channels, self.width = self.width, shapes[f"{prefix}.{number}.weight"][0]
            self.features.append(nn.Conv2d(channels, self.width, 3, padding=1))
            if f"{prefix}.{number + 1}.running_mean" in shapes:
                self.features.append(nn.BatchNorm2d(self.width))
            self.features.append(nn.ReLU())
        self.features.append(nn.MaxPool2d(2, 2))
        kinds = Counter(map(type, self.features))
        if kinds[nn.MaxPool2d] != 5:
            raise ValueError(f"its VGG has {kinds[nn.MaxPool2d]} stages, not 5")
        # Its name counts three linear layers too.
        self.name = f"VGG-{kinds[nn.Conv2d] + 3}{' with batch norm' * (nn.BatchNorm2d in kinds)}"

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.features(x)
        return features


class DenseLayer(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([input, super().forward(input)], 1)  # type: ignore[no-untyped-call]


class DenseNet(nn.Module):
    """DenseNet-BC, ending in a ReLU as in Chen's code."""

    def __init__(self, shapes: Shapes, prefix: str) -> None:
        super().__init__()

        def unit(name: str, suffix: str, channels: int, side: int) -> dict[str, nn.Module]:
            width = shapes[f"{prefix}.{name}.conv{suffix}.weight"][0]
            conv = nn.Conv2d(channels, width, side, padding=side // 2, bias=False)
            return {
                f"norm{suffix}": nn.BatchNorm2d(channels),
                f"relu{suffix}": nn.ReLU(),
                f"conv{suffix}": conv,
            }

        width, depth = shapes[f"{prefix}.conv0.weight"][0], 5
        stem = (
            nn.Conv2d(3, width, 7, 2, 3, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            zip(("conv0", "norm0", "relu0", "pool0"), stem, strict=True)
        )
        for stage in (1, 2, 3, 4):
            block = layers[f"denseblock{stage}"] = nn.Sequential()
            while (
                f"{prefix}.{(name := f'denseblock{stage}.denselayer{len(block) + 1}')}.conv1.weight" in shapes
            ):
                inner, growth = (shapes[f"{prefix}.{name}.conv{n}.weight"][0] for n in (1, 2))
                units = OrderedDict(unit(name, "1", width, 1) | unit(name, "2", inner, 3))
                block.add_module(name.partition(".")[2], DenseLayer(units))
                width, depth = width + growth, depth + 2
            if stage < 4:
                name = f"transition{stage}"
                layers[name] = nn.Sequential(OrderedDict(unit(name, "", width, 1), pool=nn.AvgPool2d(2, 2)))
                width = shapes[f"{prefix}.{name}.conv.weight"][0]
        layers.update(norm5=nn.BatchNorm2d(width), final_relu=nn.ReLU())
        self.features, self.width, self.name = nn.Sequential(layers), width, f"DenseNet-{depth}"

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.features(x)
        return features
