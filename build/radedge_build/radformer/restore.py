"""From a bundle back to a PyTorch RadFormer, so that a benchmark needs no checkpoint.

Folding cannot be undone, but it can be mimicked. The model has every layer of the original, at its
original size, and so costs the same; its batch norms and BagNet's first convolution just pass
their input on.
"""

from __future__ import annotations

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional

from radedge.bundle import Bundle
from radedge_build.radformer.load import from_tensors
from radedge_build.radformer.model import RadFormer

_BATCH_NORM_EPS = 1e-5


def restore_radformer(bundle: Bundle) -> RadFormer:
    state: dict[str, Tensor] = {}
    for graph in bundle.graphs("fp32").values():
        model = onnx.load(graph.path, load_external_data=False)
        for stored in model.graph.initializer:
            if stored.name.endswith((".weight", ".bias")):
                state[stored.name] = torch.tensor(numpy_helper.to_array(stored))
        for node in model.graph.node:
            if node.op_type == "Conv":
                norm, bias = node.input[2].removesuffix(".bias"), state[node.input[2]]
                state[f"{norm}.weight"] = torch.ones_like(bias)
                state[f"{norm}.running_mean"] = torch.zeros_like(bias)
                state[f"{norm}.running_var"] = torch.full_like(bias, 1 - _BATCH_NORM_EPS)
    for key in [key for key in state if key.endswith("W_q.weight")]:
        for name, part in zip(("W_q", "W_k", "W_v"), state[key].chunk(3), strict=True):
            state[key.replace("W_q", name)] = part
    stem = state["local_branch.conv2.weight"]
    state["local_branch.conv1.weight"] = torch.eye(len(stem), 3)[:, :, None, None]
    state["local_branch.conv2.weight"] = functional.pad(stem, (0, 0, 0, 0, 0, len(stem) - 3))
    return from_tensors(state, heads=bundle.manifest.graphs["fusion"].outputs["attention"][1])
