"""RadFormer's widths and depths, as read from the shapes of its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

Shapes = Mapping[str, Sequence[int]]

RELEASE_HEADS = 16  # The one size that leaves no trace in the weights.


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


@dataclass(frozen=True)
class Architecture:
    resnet: Backbone
    bagnet: Backbone
    layers: int
    hidden: int
    classes: int
    heads: int = RELEASE_HEADS

    def __post_init__(self) -> None:
        width = self.resnet.width
        if len(self.resnet.stages) != 4 or len(self.bagnet.stages) != 4:
            raise ValueError("the ResNet and BagNet must each have four stages")
        if self.bagnet.width != width:
            raise ValueError(f"BagNet's output width is {self.bagnet.width}, but the ResNet's is {width}")
        if self.heads < 1 or width % self.heads:
            raise ValueError(f"a width of {width} cannot be split into {self.heads} attention heads")
        if self.classes < 2:
            raise ValueError(f"it has {self.classes} class, and needs two or more")

    @classmethod
    def from_shapes(cls, shapes: Shapes, heads: int = RELEASE_HEADS) -> Architecture:
        """Raises ``KeyError`` with the name of a tensor that RadFormer has and ``shapes`` lacks."""
        encoder = "fusion_branch.encoder.enc_layers"
        return cls(
            resnet=_backbone(shapes, "global_branch.net"),
            bagnet=_backbone(shapes, "local_branch"),
            layers=_count(shapes, encoder + ".{}.mha.W_q.weight"),
            hidden=shapes[f"{encoder}.0.cnn.k1convL1.weight"][0],
            classes=shapes["fusion_branch.dense.weight"][0],
            heads=heads,
        )


def _count(shapes: Shapes, pattern: str) -> int:
    return len(list(takewhile(lambda index: pattern.format(index) in shapes, count())))


def _backbone(shapes: Shapes, prefix: str) -> Backbone:
    stem = shapes[f"{prefix}.conv1.weight"][0]
    bottleneck = f"{prefix}.layer1.0.conv3.weight" in shapes
    stages = tuple(
        Stage(
            blocks=_count(shapes, layer + ".{}.conv1.weight"),
            inner=shapes[f"{layer}.0.conv1.weight"][0],
            outer=shapes[f"{layer}.0.conv{3 if bottleneck else 2}.weight"][0],
        )
        for layer in (f"{prefix}.layer{number}" for number in (1, 2, 3, 4))
    )
    return Backbone(stem, stages, bottleneck)
