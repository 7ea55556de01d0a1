"""From a bundle back to a PyTorch RadFormer. BagNet's first convolution just passes its input on."""

from __future__ import annotations

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from radedge.bundle import Bundle
from radedge_build.radformer.load import from_tensors
from radedge_build.radformer.model import RadFormer
from radedge_build.unfold import unfolded


def restore_radformer(bundle: Bundle) -> RadFormer:
    state: dict[str, Tensor] = {}
    for graph in bundle.graphs("fp32").values():
        state |= unfolded(onnx.load(graph.path, load_external_data=False))
    for key in [key for key in state if key.endswith("W_q.weight")]:
        for name, part in zip(("W_q", "W_k", "W_v"), state[key].chunk(3), strict=True):
            state[key.replace("W_q", name)] = part
    stem = state["local_branch.conv2.weight"]
    state["local_branch.conv1.weight"] = torch.eye(len(stem), 3)[:, :, None, None]
    state["local_branch.conv2.weight"] = functional.pad(stem, (0, 0, 0, 0, 0, len(stem) - 3))
    return from_tensors(state, heads=bundle.manifest.graphs["fusion"].outputs["attention"][1])
