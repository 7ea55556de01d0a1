"""The transformer that fuses the two branches. Attribute names are the authors' checkpoint keys."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from radedge_build.radformer.architecture import Architecture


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
