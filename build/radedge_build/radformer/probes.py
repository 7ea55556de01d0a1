"""Synthetic inputs for the export check and the known answers. No patient's image enters a bundle."""

from __future__ import annotations

from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from radedge.pipelines.radformer.settings import SIDE, Settings
from radedge_build.radformer.model import RadFormer

PROBES = 2
_CANDIDATES = 64


def probe_pictures(settings: Settings) -> Tensor:
    """Speckle over smooth blobs, like a B-mode image, tinted so that swapped channels show."""
    random = np.random.default_rng(0)
    pictures = []
    for _ in range(PROBES):
        blobs = cv2.resize(random.uniform(10, 170, (6, 6)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
        tint = random.uniform(0.8, 1.2, (3, 1, 1))
        pixels = np.clip(blobs * random.rayleigh(0.8, (SIDE, SIDE)) * tint, 0, 255).astype(np.uint8)
        pictures.append(np.take_along_axis(settings.levels, pixels.reshape(3, -1), axis=1))
    return torch.from_numpy(np.stack(pictures).reshape(PROBES, 3, SIDE, SIDE))


def probe_tokens(model: RadFormer, global_pooled: Tensor, local_pooled: Tensor) -> dict[str, Tensor]:
    """Variations of the branches' outputs, chosen far from every kink of the fusion.

    At a kink (a ReLU at zero, a tied maximum) the gradient jumps, and a right engine would fail.
    """
    generator = torch.Generator().manual_seed(0)
    tokens = torch.stack([global_pooled, local_pooled]).repeat(1, _CANDIDATES // PROBES, 1)
    tokens = tokens * (0.5 + torch.rand(tokens.shape, generator=generator))
    fusion = model.fusion_branch
    margins: list[Tensor] = []

    def note(module: nn.Module, inputs: object, output: Tensor, *, across_tokens: bool) -> None:
        distance = (output[:, 0] - output[:, 1] if across_tokens else output).abs().flatten(1)
        # An exact tie, as from a dead unit, is the same on every engine.
        margins.append(distance.masked_fill(distance == 0, torch.inf).amin(dim=1) / output.std())

    watched = [(layer.cnn.k1convL1, False) for layer in fusion.layers]
    hooks = [
        module.register_forward_hook(partial(note, across_tokens=across))
        for module, across in [*watched, (fusion.layers[-1].layernorm2, True)]
    ]
    logits, _ = fusion(*tokens)
    for hook in hooks:
        hook.remove()
    # The predicted class decides whose gradient is taken, so it must hold in FP16 too.
    top = logits.topk(2).values
    margins.append((top[:, 0] - top[:, 1]) / logits.abs().max() * 1e-3)
    best = torch.stack(margins).nan_to_num().amin(dim=0).topk(PROBES).indices
    return {"global_pooled": tokens[0, best], "local_pooled": tokens[1, best]}
