"""ProtoPNet (Chen et al., 2019) on a ResNet, VGG or DenseNet, in PyTorch and as an ONNX graph.

Attribute names are the keys of the authors' checkpoints.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn
from torch.nn import functional

from radedge.pipelines.dbt.settings import CLASSIFIER, classifier_tensors
from radedge_build.backbones import DenseNet, ResNet, Shapes, Vgg, backbone_of
from radedge_build.checkpoint import filled
from radedge_build.graph import Graph, write_conv, write_layers, write_resnet

ACTIVATIONS = ("log", "linear")


class Normalisation(NamedTuple):
    """Of three channels that run from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def terms(self) -> list[tuple[float, float]]:
        """For each channel, what a crop that runs from −1 to 1 is multiplied by, and what is then added."""
        return [(0.5 / std, (0.5 - mean) / std) for mean, std in zip(*self, strict=True)]


BERTI = Normalisation((0.5,) * 3, (0.5,) * 3)
CHEN = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))  # ImageNet's.


def _backbone(shapes: Shapes) -> ResNet | Vgg | DenseNet:
    if "features.features.conv0.weight" in shapes:
        return DenseNet(shapes, "features.features")
    if "features.features.0.weight" in shapes:
        return Vgg(shapes, "features.features")
    return ResNet(backbone_of(shapes, "features"), classes=0)


class ProtoPNet(nn.Module):
    """Its sizes are those of a state dict. Raises ``KeyError`` with a tensor that ``shapes`` lacks."""

    def __init__(self, shapes: Shapes, activation: str = "log", epsilon: float = 1e-4) -> None:
        super().__init__()
        self.activation, self.epsilon, self.normalisation = activation, epsilon, BERTI
        self.features = _backbone(shapes)
        # Berti's layers have batch norms and dropout, and Chen's neither, so their numbers differ.
        self.add_on_layers = nn.ModuleDict()
        self.units: list[tuple[nn.Conv2d, nn.BatchNorm2d | None]] = []
        channels = self.features.width
        for number in range(len(shapes)):
            if len(shape := shapes.get(f"add_on_layers.{number}.weight", ())) == 4:
                conv = self.add_on_layers[str(number)] = nn.Conv2d(channels, shape[0], 1)
                channels, norm = shape[0], None
                if f"add_on_layers.{number + 1}.running_mean" in shapes:
                    norm = self.add_on_layers[str(number + 1)] = nn.BatchNorm2d(channels)
                self.units.append((conv, norm))
        if not self.units:
            raise KeyError("add_on_layers.0.weight")
        count = shapes["prototype_vectors"][0]
        self.prototype_vectors = nn.Parameter(torch.empty(count, channels, 1, 1))
        self.last_layer = nn.Linear(count, shapes["last_layer.weight"][0], bias=False)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], activation: str, epsilon: float) -> ProtoPNet:
        """A frozen model. Raises ``ValueError`` if the tensors are not a ProtoPNet's."""
        if activation not in ACTIVATIONS:
            raise ValueError(f"its activation is not one of {', '.join(ACTIVATIONS)}")
        if not 0 < epsilon < 1:
            raise ValueError(f"its epsilon, {epsilon}, is not between 0 and 1")
        return filled(lambda shapes: cls(shapes, activation, epsilon), tensors, "a ProtoPNet")

    def patches(self, crops: Tensor, dropout: float = 0) -> Tensor:
        """What prototypes are compared with, at each position. ``crops`` has three channels, from −1 to 1."""
        if self.normalisation != BERTI:
            crops = torch.cat([crops[:, :1] * scale + shift for scale, shift in self.normalisation.terms], 1)
        x: Tensor = self.features(crops)
        for number, (conv, norm) in enumerate(self.units, 1):
            x = conv(x) if norm is None else norm(conv(x))
            x = x.sigmoid() if number == len(self.units) else x.relu()
            x = functional.dropout2d(x, dropout) if dropout and number < len(self.units) else x
        return x

    def distances(self, crops: Tensor, dropout: float = 0) -> Tensor:
        """Squared, from each position to each prototype."""
        x, prototypes = self.patches(crops, dropout), self.prototype_vectors.flatten(1)
        # Not the authors' expanded form, which cancels just where a trained model's patches lie.
        apart = torch.cdist(x.flatten(2).mT, prototypes[None], compute_mode="donot_use_mm_for_euclid_dist")
        return apart.square().mT.reshape(len(x), -1, *x.shape[2:])

    def similarity(self, d: Tensor) -> Tensor:
        return -d if self.activation == "linear" else torch.log((d + 1) / (d + self.epsilon))

    def forward(self, crops: Tensor) -> dict[str, Tensor]:
        maps = self.similarity(self.distances(crops))
        return {"similarity_maps": maps, "logits": self.last_layer(maps.amax(dim=(2, 3)))}


def export_protopnet(model: ProtoPNet) -> onnx.ModelProto:
    inputs, outputs = classifier_tensors(model.last_layer.in_features, model.last_layer.out_features)
    graph = Graph(CLASSIFIER, model, inputs)
    x, grey, net = "crop", model.normalisation == BERTI, model.features
    if not grey:  # The channels differ, and folding them would also change what the padding is.
        scale, shift = map(graph.floats, np.transpose(model.normalisation.terms).reshape(2, 1, 3, 1, 1))
        x = graph.op("Add", graph.op("Mul", x, scale), shift)
    x = (
        write_resnet(graph, x, net, grey=grey)
        if isinstance(net, ResNet)
        else write_layers(graph, x, net.features, grey=grey)
    )
    for unit in model.units[:-1]:
        x = graph.op("Relu", write_conv(graph, x, *unit))
    x = graph.op("Sigmoid", graph.keep_fp32(write_conv(graph, x, *model.units[-1])))

    # |x|² − 2x·p + |p|² cancels near a prototype, just where the logarithm is steepest. Measured
    # from the prototypes' mean, the terms are smaller and so is the error.
    prototypes = model.prototype_vectors.double()
    centre = prototypes.mean(0, keepdim=True).float()
    x, offsets = (
        graph.op("Sub", x, graph.weight(model.prototype_vectors, centre, suffix=".centre")),
        prototypes - centre,
    )
    weight = graph.weight(model.prototype_vectors, -2 * offsets, suffix=".offsets")
    rest = graph.op(
        "Conv", x, weight, graph.floats(offsets.square().sum((1, 2, 3)).numpy()), kernel_shape=[1, 1]
    )
    d = graph.op(
        "Relu", graph.op("Add", graph.keep_fp32(rest), graph.reduce("Sum", graph.op("Mul", x, x), 1))
    )
    if model.activation == "linear":
        maps = graph.op("Neg", d)
    else:
        above, below = (graph.op("Add", d, graph.floats([[[[term]]]])) for term in (1, model.epsilon))
        maps = graph.op("Log", graph.op("Div", above, below))
    best = graph.reduce("Max", maps, 2, 3, keep=False)
    logits = graph.op("Gemm", best, graph.weight(model.last_layer.weight), transB=1)
    exported = graph.finish({"similarity_maps": maps, "logits": logits}, outputs)
    recorded = {"activation": model.activation, "epsilon": repr(model.epsilon)}
    helper.set_model_props(exported, recorded | {"normalisation": json.dumps(model.normalisation)})
    return exported
