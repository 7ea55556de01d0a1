"""RadFormer in PyTorch: the reference that every export is held to.

Attribute names are the keys of the authors' checkpoints. The three ``*_stage`` methods are the
bundle's three graphs, with the same tensor names.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from radedge_build.backbones import (
    Backbone,
    Block,
    Branch,
    ResNet,
    Shapes,
    Stage,
    backbone_of,
    count_numbered,
)

RELEASE_HEADS = 16  # The one size that leaves no trace in the weights.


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
            resnet=backbone_of(shapes, "global_branch.net"),
            bagnet=backbone_of(shapes, "local_branch"),
            layers=count_numbered(shapes, encoder + ".{}.mha.W_q.weight"),
            hidden=shapes[f"{encoder}.0.cnn.k1convL1.weight"][0],
            classes=shapes["fusion_branch.dense.weight"][0],
            heads=heads,
        )


class RadFormer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.global_branch = nn.ModuleDict({"net": ResNet(architecture.resnet, architecture.classes)})
        self.local_branch = BagNet(architecture.bagnet, architecture.classes)
        self.fusion_branch = Fusion(architecture)

    @property
    def resnet(self) -> ResNet:
        net = self.global_branch["net"]
        assert isinstance(net, ResNet)
        return net

    def global_stage(self, image: Tensor) -> dict[str, Tensor]:
        features = self.resnet(image)
        return {"global_pooled": features.mean(dim=(2, 3)), "channel_sum": features.sum(dim=1)}

    def local_stage(self, crop: Tensor) -> dict[str, Tensor]:
        features = self.local_branch(crop)
        return {"local_pooled": features.mean(dim=(2, 3)), "features": features}

    def fusion_stage(self, global_pooled: Tensor, local_pooled: Tensor) -> dict[str, Tensor]:
        """All three heads' logits, and the word scores by autograd."""
        with torch.enable_grad():
            words = local_pooled.detach().requires_grad_()
            fused, attention = self.fusion_branch(global_pooled, words)
            predicted = fused.argmax(dim=1)
            (gradient,) = torch.autograd.grad(fused.gather(1, predicted[:, None]).sum(), words)
        head = self.local_branch.fc
        scores = [gradient * local_pooled, gradient, head.weight[predicted] * local_pooled]
        return {
            "logits": torch.stack([self.resnet.fc(global_pooled), head(local_pooled), fused.detach()], dim=1),
            "word_scores": torch.stack(scores, dim=1),
            "attention": attention.detach(),
        }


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


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.W_q = nn.Linear(width, width, bias=False)
        self.W_k = nn.Linear(width, width, bias=False)
        self.W_v = nn.Linear(width, width, bias=False)
        self.W_h = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (
            project(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2)  # N, heads, 2, size
            for project in (self.W_q, self.W_k, self.W_v)
        )
        weights = torch.softmax(q @ k.transpose(2, 3) / math.sqrt(q.shape[3]), dim=3)
        return self.W_h((weights @ v).transpose(1, 2).flatten(2)), weights


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.k1convL1 = nn.Linear(width, hidden)
        self.k1convL2 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        fed: Tensor = self.k1convL2(self.k1convL1(tokens).relu())
        return fed


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.mha = Attention(width, heads)
        self.cnn = FeedForward(width, hidden)
        self.layernorm1 = nn.LayerNorm(width, eps=1e-6)
        self.layernorm2 = nn.LayerNorm(width, eps=1e-6)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        mixed, weights = self.mha(tokens)
        tokens = self.layernorm1(tokens + mixed)
        return self.layernorm2(tokens + self.cnn(tokens)), weights


class Fusion(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        width = shape.resnet.width
        self.layers = [EncoderLayer(width, shape.heads, shape.hidden) for _ in range(shape.layers)]
        self.encoder = nn.ModuleDict({"enc_layers": nn.ModuleList(self.layers)})
        self.dense = nn.Linear(width, shape.classes)

    def forward(self, global_pooled: Tensor, local_pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (N, classes) and attention (N, layers, heads, query, key)."""
        tokens = torch.stack([global_pooled, local_pooled], dim=1)
        attention = []
        for layer in self.layers:
            tokens, weights = layer(tokens)
            attention.append(weights)
        return self.dense(tokens.max(dim=1).values), torch.stack(attention, dim=1)
