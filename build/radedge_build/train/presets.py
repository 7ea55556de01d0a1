"""The sizes, first weights and recipes of each model.

RadFormer's ``paper`` preset is that of section 4.2 of its paper. Berti's text gives no hyperparameters or
model sizes. Its own are the slices, the split, the augmentation, the size of 1280, the ResNet-18, the pruning
and the thresholds. ProtoPNet's layers are those of the authors' code. All other values are ours.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.radformer.settings import SIDE
from radedge_build.backbones import Backbone, Branch, Stage
from radedge_build.checkpoint import read_checkpoint
from radedge_build.radformer.model import BagNet

P = TypeVar("P", "RadFormerRecipe", "DetectorRecipe", "ProtoPNetRecipe")


def _basic(*stages: tuple[int, int]) -> Backbone:
    return Backbone(64, tuple(Stage(blocks, width, width) for blocks, width in stages), bottleneck=False)


_FIFTY = Backbone(64, (Stage(3, 64, 256), Stage(4, 128, 512), Stage(6, 256, 1024), Stage(3, 512, 2048)))
_EIGHTEEN = _basic((2, 64), (2, 128), (2, 256), (2, 512))
_RESNET18 = "resnet18.a1_in1k"
_RESNET50 = "resnet50.tv_in1k"  # The a1 weights have huge activations, and drift below FP32.


@dataclass(frozen=True)
class RadFormerRecipe:
    resnet: Backbone = _FIFTY
    bagnet: Backbone = _FIFTY
    layers: int = 4
    heads: int = 16
    hidden: int = 128
    imagenet: str = _RESNET50
    bagnet_weights: str = _RESNET50
    epochs: tuple[int, ...] = (60, 60, 60)
    """Of the global, local and joint stages."""
    batch: int = 16
    rate: float = 0.005
    thrifty: bool = False
    """For few images and cores: AdamW, augmentation, and the ResNet's first stage left as it starts."""
    boxes: bool = False
    """Whether lesions' boxes teach the heat map where to look, and BagNet what to look at."""
    first_side: int = SIDE
    """Of the images in the global stage. A smaller one makes its epochs cheaper."""


@dataclass(frozen=True)
class DetectorRecipe:
    scale: str = "s"
    weights: str = "none"
    width: float | None = None
    """In place of the scale's share of Ultralytics' full width."""
    size: int = 1280
    negatives: int = 0
    """Slices of each volume that no lesion reaches."""
    epochs: tuple[int, ...] = (100,)
    batch: int = 8
    rate: float = 0.001


@dataclass(frozen=True)
class ProtoPNetRecipe:
    resnet: Backbone = _EIGHTEEN
    add_ons: tuple[int, ...] = (256, 256, 128, 128)
    prototypes: int = 5
    """Of each class."""
    imagenet: str = _RESNET18
    epochs: tuple[int, ...] = (5, 45, 20)
    """Of the warm-up, the joint stage, and each tuning of the last layer."""
    push_every: int = 15
    batch: int = 32
    rate: float = 0.003
    backbone_share: float = 0.03
    """Of the rate."""
    dropout: float = 0.1


RADFORMER = {
    "paper": RadFormerRecipe(),
    "compact": RadFormerRecipe(
        resnet=_basic((2, 64), (2, 128), (2, 256), (1, 128)),
        bagnet=Backbone(8, (Stage(1, 8, 16), Stage(1, 16, 48), Stage(2, 32, 96), Stage(1, 48, 128))),
        layers=2,
        heads=4,
        imagenet="resnet18.tv_in1k",
        epochs=(36, 14, 12),
        rate=0.0006,
        thrifty=True,
        boxes=True,
        first_side=160,
    ),
}
DETECTOR = {
    "paper": DetectorRecipe(),
    "compact": DetectorRecipe(scale="n", width=0.125, size=384, negatives=3, epochs=(14,), rate=0.004),
}
PROTOPNET = {
    "paper": ProtoPNetRecipe(),
    "compact": ProtoPNetRecipe(
        resnet=_basic((1, 64), (1, 128), (1, 64), (1, 64)),
        add_ons=(64, 32),
        epochs=(1, 4, 20),
        batch=16,
        backbone_share=0.2,
        dropout=0.0,
    ),
}


def recipe(presets: Mapping[str, P], name: str, epochs: str | None, **changes: Any) -> P:
    """A preset with the changes that are not None. ``epochs`` is one number, or one for each stage."""
    if name not in presets:
        raise UsageError(f"There is no preset {name!r}. Choose from {', '.join(presets)}.")
    stages = len(presets[name].epochs)
    if epochs is not None:
        parts = [part.strip() for part in epochs.split(",")]
        if len(parts) not in (1, stages) or not all(part.isdecimal() and int(part) for part in parts):
            each = f", or {stages} with commas" if stages > 1 else ""
            raise UsageError(f"--epochs {epochs} cannot be used. Give one number from 1{each}.")
        changes["epochs"] = tuple(map(int, parts)) * (stages // len(parts))
    chosen = replace(presets[name], **{key: value for key, value in changes.items() if value is not None})
    if not 0 < chosen.rate < 10:
        raise UsageError(f"A rate of {chosen.rate} cannot be used. Give one such as {presets[name].rate}.")
    return chosen


log = logging.getLogger(__name__)

NONE = "none"


def as_begun(options: Mapping[str, Any]) -> dict[str, RadFormerRecipe]:
    """RadFormer's presets as they were in a training folder of format 1, given that folder's options."""
    begun = {name: options[name] for name in ("imagenet", "bagnet_weights", "rate")}
    return {
        name: replace(preset, **begun, epochs=tuple(options["epochs"]), boxes=False, first_side=SIDE)
        for name, preset in RADFORMER.items()
    }


def start_from(net: Branch, source: str) -> None:
    """``source`` is a file, a timm name or ``none``. The head and a ResNet's narrower stages stay random."""
    if source == NONE:
        return
    named = not (Path(source).exists() or Path(source).suffix in (".pt", ".pth", ".safetensors", ".tar"))
    option = "--bagnet" if isinstance(net, BagNet) else "--imagenet"
    given = (
        _from_timm(source, option)
        if named
        else read_checkpoint(Path(source), "layer1.0.conv1.weight").tensors
    )
    if isinstance(net, BagNet) and "conv2.weight" not in given and "layer1.0.conv3.weight" in given:
        given = _as_bagnet(net, given)
    own = {k: v for k, v in net.state_dict().items() if v.is_floating_point() and not k.startswith("fc.")}
    fitting = {
        key: given[key] for key, value in own.items() if key in given and given[key].shape == value.shape
    }
    for key in own.keys() - fitting.keys():
        if key.startswith(("conv", "bn", "layer1.")):
            raise CheckpointError(
                f"{source}: its stem and first stage are not those of this {type(net).__name__}. "
                "Give weights of the preset's architecture, or none."
            )
    net.load_state_dict(fitting, strict=False)
    share = sum(map(Tensor.numel, fitting.values())) / sum(map(Tensor.numel, own.values()))
    log.info("%.0f%% of the %s's weights start from %s", 100 * share, type(net).__name__, source)


def _as_bagnet(net: BagNet, resnet: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A bottleneck ResNet has BagNet's layers, with larger kernels. Those are summed down.

    A narrower BagNet takes each convolution's first channels, and keeps its own batch norms.
    """
    weights = net.state_dict()
    stem = len(net.conv1.weight)
    given = {**resnet, "conv2.weight": functional.pad(resnet["conv1.weight"], (0, 0, 0, 0, 0, stem - 3))}
    given["conv1.weight"] = torch.eye(stem, 3)[:, :, None, None]  # It passes the image on to conv2.
    narrow = stem < len(resnet["conv1.weight"])
    for key, own in weights.items():
        if key in given and own.ndim == 4:
            kernel = given[key][: own.shape[0], : own.shape[1]]
            taps = (kernel.shape[2] / own.shape[2]) ** 2
            kernel = functional.adaptive_avg_pool2d(kernel, own.shape[2]) * taps
            weights[key] = kernel * (own.norm() / kernel.norm()) if narrow else kernel
        elif key in given and not narrow:
            weights[key] = given[key]
    return weights


def _from_timm(name: str, option: str) -> Mapping[str, Tensor]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import timm

    log.info("Fetching %s through timm, from its cache or the Hugging Face Hub", name)
    try:
        return timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # timm, the Hub's client and its HTTP library each have their own.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name}: no such file, and timm cannot give it: {cause} "
            f"Check the name and the network, or give {option} FILE or {option} none."
        ) from None
