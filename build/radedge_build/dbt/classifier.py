"""Reading a ProtoPNet checkpoint, and its prototypes' pictures."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn

from radedge.core.findings import Example
from radedge.core.geometry import Box
from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.dbt.settings import LEVELS, MAP_SIDE, SIDE
from radedge_build.backbones import ResNet
from radedge_build.checkpoint import Checkpoint, Notes, as_channels, as_size, read_checkpoint, white_of
from radedge_build.dbt.protopnet import BERTI, CHEN, Normalisation, ProtoPNet
from radedge_build.pickles import Record, torch_layers

_CLASSES = (
    "model.PPNet",
    "vgg_features.VGG_features",
    *(
        f"densenet_features.{name}"
        for name in ("DenseNet_features", "_DenseBlock", "_DenseLayer", "_Transition")
    ),
    *(f"resnet_features.{name}" for name in ("ResNet_features", "BasicBlock", "Bottleneck")),
    *torch_layers(
        activation="ReLU Sigmoid",
        batchnorm="BatchNorm2d",
        container="Sequential",
        conv="Conv2d",
        dropout="Dropout Dropout2d",
        linear="Linear",
        pooling="AvgPool2d MaxPool2d",
    ),
    *("torch.nn.parallel.data_parallel.DataParallel", "torch.device"),
)
_REMEDY = "Give a ProtoPNet on a ResNet, VGG or DenseNet, as the authors' code saves it or as safetensors."
_IDENTITY = "prototype_class_identity"
# All that a pickled PPNet may hold besides its layers. Each is used, checked, or follows from the tensors.
_ATTRIBUTES = {
    *("img_size", "epsilon", "prototype_activation_function", _IDENTITY, "proto_layer_rf_info", "topk_k"),
    *("prototype_shape", "num_prototypes", "num_classes", "current_in_channels", "add_on_layers_type"),
    *("training", "device", "epoch", "class_specific", "mean", "std", "classes", "class_names"),
}
_LAYER_ATTRIBUTES = (
    "kernel_size",
    "stride",
    "padding",
    "padding_mode",
    "dilation",
    "groups",
    "ceil_mode",
    "divisor_override",
    "eps",
)
_ADD_ON_LAYERS = r"(Conv2d (BatchNorm2d )?ReLU )*Conv2d (BatchNorm2d )?Sigmoid"


_SAMPLE = 16
_PICTURES_REMEDY = "Give the img/epoch-<E> folder saved with this checkpoint; a pruned model has its own."


class Loaded(NamedTuple):
    model: ProtoPNet
    prototype_classes: tuple[int, ...] | None
    """None if the file does not record them."""
    checkpoint: Checkpoint
    examples: list[Example]


def load_protopnet(
    path: Path,
    *,
    weights: str | None = None,
    pictures: Path | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    notes: Notes | None = None,
) -> Loaded:
    """``pictures`` is the folder of its prototypes'. They also show how its crops were normalised."""
    checkpoint = read_checkpoint(
        path, "prototype_vectors", weights=weights, classes=_CLASSES, remedy=_REMEDY, notes=notes
    )
    module, notes = checkpoint.module, checkpoint.notes
    checkpoint.require("size", SIDE, as_size)
    normalisation = _normalisation(checkpoint, mean, std)
    checkpoint.require_plain_resnet()
    activation = checkpoint.settle("prototype_activation_function", None, "log")
    # Among a script's options, an epsilon may be the optimiser's.
    own = replace(checkpoint, options={k: v for k, v in checkpoint.options.items() if "." not in k})
    epsilon = own.settle("epsilon", None, 1e-4, float)
    tensors = {key: value for key, value in checkpoint.tensors.items() if key != "ones"}
    identity = tensors.pop(_IDENTITY, (module.state if module else checkpoint.options).get(_IDENTITY))
    try:
        model = ProtoPNet.from_tensors(tensors, activation, epsilon)
        _check_options(checkpoint)
        _check_module(module, model) if module else _check_numbering(model)
        owners = None
        if identity is not None:
            identity = torch.as_tensor(identity)
            if identity.shape != model.last_layer.weight.shape[::-1] or (identity.sum(1) != 1).any():
                raise ValueError(f"{_IDENTITY} does not give each prototype one class")
            owners = tuple(identity.argmax(1).tolist())
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: not a usable ProtoPNet checkpoint: {error}. {_REMEDY}") from None
    model.normalisation = normalisation or BERTI
    examples: list[Example] = []
    if pictures:
        examples, owners = _read_examples(
            pictures, model, owners, [normalisation] if normalisation else [BERTI, CHEN]
        )
    # Berti's fork is known by its batch norms among the add-on layers.
    chens = not any(norm for _, norm in model.units)
    fitted = _by_batch_norm(model) if chens and not (normalisation or pictures) else None
    model.normalisation = fitted or model.normalisation
    how = "by ImageNet's mean and std" if model.normalisation == CHEN else "from −1 to 1"
    if not normalisation and (pictures or fitted):
        evidence = "pictures show" if pictures else "first batch norm shows"
        notes.read.append(f"{path.name}: crops are scaled {how}, as its {evidence}")
    elif not normalisation:
        remedy = (
            ". If Chen's code trained it unchanged, give --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
        )
        notes.assumed.insert(0, f"{path.name}: crops are scaled {how}{remedy * chens}")
    notes.read.append(
        f"{path.name}: a {model.features.name}; {len(model.units)} add-on layers; "
        f"{model.last_layer.in_features} prototypes"
    )
    (notes.read if module else notes.assumed).append(
        f"{path.name}: torchvision's strides, for a {MAP_SIDE}×{MAP_SIDE} grid; ReLUs, and a last sigmoid"
    )
    return Loaded(model, owners, checkpoint, examples)


def check_clahe(checkpoint: Checkpoint, wanted: bool) -> None:
    recorded, path, notes = checkpoint.recorded("crop_clahe", bool), checkpoint.path, checkpoint.notes
    if recorded not in (None, wanted):
        how, remedy = ("with", "Give") if recorded else ("without", "Leave out")
        raise UsageError(f"{path}: the weights were trained on crops {how} CLAHE. {remedy} --crop-clahe.")
    facts = notes.read if recorded is not None else notes.given if wanted else notes.assumed
    facts.append(f"{path.name}: crops are cut {'after' if wanted else 'without'} CLAHE")


def unpruned_classes(model: ProtoPNet, path: Path) -> tuple[int, ...]:
    """Equal runs of prototypes for each class, if the last layer bears that out."""
    classes, count = model.last_layer.weight.shape
    owners = tuple(number * classes // count for number in range(count))
    if count % classes or tuple(model.last_layer.weight.argmax(0).tolist()) != owners:
        raise CheckpointError(
            f"{path}: it does not say which class each prototype has, and may have been pruned. "
            "Give --prototypes, or save the tensor prototype_class_identity with the weights."
        )
    return owners


def _normalisation(
    checkpoint: Checkpoint, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Normalisation | None:
    """As recorded or given."""
    white = checkpoint.recorded("mean", white_of) or (white_of(mean) if mean else None)
    parse = partial(as_channels, white=white)
    means, stds = (
        checkpoint.settle(name, given and parse(given), None, parse)
        for name, given in (("mean", mean), ("std", std))
    )
    if means is None and stds is None:
        return None
    if (means or BERTI.mean, stds or BERTI.std) == BERTI:
        return BERTI
    if not (means and stds and np.isfinite([means, stds]).all() and min(stds) > 0):
        raise CheckpointError(
            f"{checkpoint.path}: mean {np.ravel(means)[0]} and std {np.ravel(stds)[0]} cannot scale a crop. "
            "Give --mean and --std as in its training."
        )
    return Normalisation(means, stds)


def _by_batch_norm(model: ProtoPNet) -> Normalisation | None:
    """The first batch norm's running mean is the first convolution's answer to the average crop.

    That crop is some grey, and ImageNet's normalisation gives grey three unequal channels. None unless
    one normalisation fits it closely, and the other far less so.
    """
    net = model.features
    conv, norm = (net.conv1, net.bn1) if isinstance(net, ResNet) else net.features[:2]
    if not isinstance(norm, nn.BatchNorm2d) or norm.running_mean is None:
        return None
    misfits = {}
    for each in (BERTI, CHEN):
        ends = (torch.tensor([[0.0], [1.0]]) - torch.tensor(each.mean)) / torch.tensor(each.std)
        black, white = conv(ends[:, :, None, None].expand(-1, -1, SIDE, SIDE)).mean(dim=(2, 3))
        way, found = white - black, norm.running_mean - black
        misfits[each] = float((found - way * (found @ way / (way @ way)).clamp(0, 1)).norm())
    best, other = sorted(misfits, key=misfits.__getitem__)
    return best if misfits[best] < min(misfits[other], float(norm.running_mean.norm())) / 5 else None


def _read_examples(
    folder: Path, model: ProtoPNet, known: tuple[int, ...] | None, candidates: Sequence[Normalisation]
) -> tuple[list[Example], tuple[int, ...]]:
    """Each prototype's picture and class. ``known`` is the classes, if the checkpoint has them.

    The model is left with the normalisation that fits the pictures best.
    """
    count = model.last_layer.in_features
    try:
        tables = [path for path in folder.iterdir() if re.fullmatch(r"bb\d*\.npy", path.name)]
        if len(tables) != 1:
            raise ValueError(f"it has {len(tables)} files named bb<E>.npy, not one")
        rows = np.load(tables[0])  # Image, y0, y1, x0, x1, class.
        if rows.shape != (count, 6):
            raise ValueError(
                f"{tables[0].name} has the shape {rows.shape}, but the model has {count} prototypes"
            )
        classes = tuple(map(int, rows[:, 5]))
        if classes != (known or classes) or not set(classes) <= set(range(model.last_layer.out_features)):
            raise ValueError("its prototypes' classes are not the model's")
        examples = [
            _example(folder / f"prototype-img-original{number}.png", Box(x0, y0, x1, y1))
            for number, (_, y0, y1, x0, x1, _) in enumerate(rows.astype(int).tolist())
        ]
        misfits = {each: _misfit(model, each, examples) for each in candidates}
        model.normalisation = min(misfits, key=misfits.__getitem__)
        if not misfits[model.normalisation] <= 0.1:  # Far from strict, since saving a picture rounds it.
            raise ValueError(
                "the model does not find its prototypes in these pictures, as happens with a nopush file"
            )
    except (OSError, EOFError, ValueError) as error:
        raise CheckpointError(f"{folder}: not this model's prototypes: {error}. {_PICTURES_REMEDY}") from None
    return examples, classes


def _check_options(checkpoint: Checkpoint) -> None:
    """Those by which well-known variants of ProtoPNet differ from it."""
    if (grid := checkpoint.recorded("proto_layer_rf_info", lambda info: info[0])) not in (None, MAP_SIDE):
        raise ValueError(f"its grid is {grid}×{grid}, not {MAP_SIDE}×{MAP_SIDE}")
    if (kind := checkpoint.recorded("add_on_layers_type")) not in (None, "regular", "bottleneck"):
        raise ValueError(f"its add-on layers are of the type {kind}")
    if (count := checkpoint.recorded("topk_k")) not in (None, 1):
        raise ValueError(f"it averages each prototype's best {count} patches (topk_k), not just the best")


def _check_numbering(model: ProtoPNet) -> None:
    """A layer with no weights leaves only a gap in a state dict's numbers."""
    numbers = list(map(int, model.add_on_layers))
    if numbers[0]:
        raise ValueError(
            "add_on_layers.0 has no weights, so it is a layer that the file does not describe, such as an "
            f"upsampling to a grid finer than {MAP_SIDE}×{MAP_SIDE}"
        )
    for before, number in pairwise(numbers):
        if isinstance(model.add_on_layers[str(number)], nn.Conv2d) and number - before not in (2, 3):
            raise ValueError(
                f"{number - before - 1} layers with no weights come before add_on_layers.{number}, "
                "where a ReLU, and perhaps dropout, belong"
            )


def _check_module(module: Record, model: ProtoPNet) -> None:
    """Strides, activations and the order of layers leave no trace in the weights, but a pickle has them."""
    if unknown := [key for key in module.state if not key.startswith("_") and key not in _ATTRIBUTES]:
        raise ValueError(
            f"it has the attribute {unknown[0]}, which the authors' model has not. "
            "If no answer depends on that, delete it"
        )
    layers = module.children.get("add_on_layers", Record()).children.values()
    kinds = " ".join(layer.kind for layer in layers if not layer.kind.startswith("Dropout"))
    if not re.fullmatch(_ADD_ON_LAYERS, kinds):
        raise ValueError(f"its add-on layers ({kinds}) are not convolutions with ReLUs, ending in a sigmoid")
    stem = module.children.get("features", Record()).children
    if "relu" in stem and "maxpool" not in stem:
        raise ValueError(f"its ResNet has no max pooling, so its grid is not {MAP_SIDE}×{MAP_SIDE}")
    ours = dict(model.named_modules(remove_duplicate=False)) | {"features.maxpool": nn.MaxPool2d(3, 2, 1)}
    if not isinstance(model.features, ResNet):
        wanted = [
            name for name, own in ours.items() if name.startswith("features.features.") and not own._modules
        ]
        found = [
            name for name, layer in _layers(module) if name.startswith("features.") and not layer.children
        ]
        for theirs, own in zip_longest(found, wanted, fillvalue="nothing"):
            if theirs != own:
                raise ValueError(f"it has {theirs} where a {model.features.name} has {own}")
    for name, layer in _layers(module):
        numbers = list(map(str, range(len(layer.children))))
        if layer.kind == "Sequential" and name != "features.features" and list(layer.children) != numbers:
            raise ValueError(f"the layers of {name} are not in the order of their numbers")
        own = ours.get(name, nn.ReLU() if name.endswith(".relu") else None)
        if layer.children or layer.kind.startswith("Dropout") or (own is None and "add_on" in name):
            continue
        if type(own).__name__ != layer.kind:
            raise ValueError(f"its {name} is a {layer.kind}, which the authors' model has not there")
        for key in filter(layer.state.__contains__, _LAYER_ATTRIBUTES):
            if np.any(np.ravel(found := layer.state[key]) != np.ravel(wanted := getattr(own, key))):
                raise ValueError(f"its {name} has the {key} {found}, not {wanted}")


def _layers(module: Record, prefix: str = "") -> Iterator[tuple[str, Record]]:
    for name, child in module.children.items():
        yield prefix + name, child
        yield from _layers(child, f"{prefix}{name}.")


def _example(path: Path, box: Box) -> Example:
    with Image.open(path) as picture:
        if picture.size != (SIDE, SIDE):
            raise ValueError(f"{path.name} is not {SIDE}×{SIDE}")
        if not (0 <= box.x0 < box.x1 <= SIDE and 0 <= box.y0 < box.y1 <= SIDE):
            raise ValueError(f"the box of {path.name} leaves the picture")
        return Example(np.asarray(picture.convert("L")), box)


def _misfit(model: ProtoPNet, normalisation: Normalisation, examples: list[Example]) -> float:
    """A typical prototype's least distance in its own picture, as a share of its mean distance there.

    A prototype is a patch of its picture. Pictures from another epoch would explain nothing.
    """
    model.normalisation, sample = normalisation, range(0, len(examples), -(-len(examples) // _SAMPLE))
    crops = torch.from_numpy(LEVELS[0, np.stack([examples[number].pixels for number in sample])])
    distances = model.distances(crops[:, None].expand(-1, 3, -1, -1))[range(len(sample)), sample].flatten(1)
    return float((distances.amin(1) / distances.mean(1)).nan_to_num().median())
