"""From a DBT bundle back to PyTorch models, which take three equal channels again."""

from __future__ import annotations

import json
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from radedge.bundle import GraphFile
from radedge_build.dbt.load_yolo import Tree, revive
from radedge_build.dbt.protopnet import ProtoPNet
from radedge_build.unfold import unfolded


def restore_yolo(graph: GraphFile) -> Any | None:
    """Ultralytics' model, or None if the detector came as ONNX."""
    model, recorded = _load(graph)
    if "modules" not in recorded:
        return None
    tree: Tree = json.loads(recorded["modules"])
    stem = tree["children"]["model"]["children"]["0"]["children"]
    state = unfolded(model, stem["bn"]["attributes"]["eps"] if "bn" in stem else 0)
    channels = stem["conv"]["attributes"]["in_channels"]
    state["model.0.conv.weight"] = _spread(state["model.0.conv.weight"], channels)
    index, head = list(tree["children"]["model"]["children"].items())[-1]
    state[f"model.{index}.dfl.conv.weight"] = torch.arange(head["attributes"]["reg_max"]).view(1, -1, 1, 1)
    yolo = revive(tree, state)
    yolo.names, yolo.yaml, yolo.task = {0: "lesion"}, {"channels": channels}, "detect"
    return yolo


def restore_protopnet(graph: GraphFile) -> ProtoPNet:
    model, recorded = _load(graph)
    state = unfolded(model)
    state["features.conv1.weight"] = _spread(state["features.conv1.weight"], 3)
    for key, value in list(state.items()):
        if key.startswith("add_on_layers.") and value.ndim == 4:  # Its bias may have gone to a batch norm.
            state.setdefault(key.replace("weight", "bias"), torch.zeros(len(value)))
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    centre, offsets = (
        numpy_helper.to_array(stored[f"prototype_vectors.{part}"]) for part in ("centre", "offsets")
    )
    state["prototype_vectors"] = torch.tensor(centre - offsets / 2)
    return ProtoPNet.from_tensors(state, recorded["activation"], float(recorded["epsilon"]))


def _load(graph: GraphFile) -> tuple[onnx.ModelProto, dict[str, str]]:
    model = onnx.load(graph.path, load_external_data=False)
    return model, {entry.key: entry.value for entry in model.metadata_props}


def _spread(weight: Tensor, channels: int) -> Tensor:
    return (weight / channels).repeat(1, channels, 1, 1)
