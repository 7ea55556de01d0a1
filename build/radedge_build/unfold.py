"""From an exported graph back to a state dict, so that a benchmark needs no checkpoint.

Folding cannot be undone, but it can be mimicked: every batch norm just adds its convolution's
bias. A model with these weights has each layer of the original, and so costs the same.
"""

from __future__ import annotations

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor


def unfolded(model: onnx.ModelProto, eps: float = 1e-5) -> dict[str, Tensor]:
    """``eps`` is the batch norms'."""
    state: dict[str, Tensor] = {}
    for stored in model.graph.initializer:
        key, value = _key(stored.name), torch.tensor(numpy_helper.to_array(stored))
        if key.endswith((".weight", ".bias")):
            value = value.float()
            state[key] = torch.cat([state[key], value]) if key in state else value
    for node in model.graph.node:
        if node.op_type == "Conv" and (bias := state.get(_key(node.input[2]))) is not None:
            conv, norm = (name.rpartition(".")[0] for name in node.input[1:])
            if norm != conv:
                state[f"{norm}.weight"] = torch.ones_like(bias)
                state[f"{norm}.running_mean"] = torch.zeros_like(bias)
                state[f"{norm}.running_var"] = torch.full_like(bias, 1 - eps)
    return state


def _key(name: str) -> str:
    return name.partition("#")[0]  # A convolution may have been written in parts, or in half precision.
