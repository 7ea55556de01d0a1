"""Starting a backbone from ImageNet weights."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from radedge.errors import CheckpointError
from radedge_build.backbones import Branch
from radedge_build.checkpoint import read_checkpoint
from radedge_build.radformer.bagnet import BagNet

log = logging.getLogger(__name__)

NONE = "none"


def start_from(net: Branch, source: str) -> None:
    """``source`` is a file, a timm name or ``none``. Narrower stages, and the head, stay as they are."""
    if source == NONE:
        return
    named = not (Path(source).exists() or Path(source).suffix in (".pt", ".pth", ".safetensors", ".tar"))
    given = _from_timm(source) if named else read_checkpoint(Path(source)).tensors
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


def _from_timm(name: str) -> Mapping[str, Tensor]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import timm

    log.info("Fetching %s through timm, from its cache or the Hugging Face Hub", name)
    try:
        return timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # timm, the Hub's client and its HTTP library each have their own.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name}: no such file, and timm cannot give it: {cause} "
            "Check the name and the network, or give --imagenet FILE or --imagenet none."
        ) from None
