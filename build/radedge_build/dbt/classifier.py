"""Reading a ProtoPNet checkpoint, and its prototypes' pictures."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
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
from radedge_build.checkpoint import Checkpoint, Notes, as_channels, as_size, read_checkpoint
from radedge_build.dbt.protopnet import ProtoPNet
from radedge_build.pickles import Record, torch_layers

_CLASSES = (
    "model.PPNet",
    *(f"resnet_features.{name}" for name in ("ResNet_features", "BasicBlock", "Bottleneck")),
    *torch_layers(
        activation="ReLU Sigmoid",
        batchnorm="BatchNorm2d",
        container="Sequential",
        conv="Conv2d",
        dropout="Dropout Dropout2d",
        linear="Linear",
        pooling="MaxPool2d",
    ),
    *("torch.nn.parallel.data_parallel.DataParallel", "torch.device"),
)
_REMEDY = "Give a ProtoPNet on a ResNet, as the authors' code saves it or as safetensors."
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


def load_protopnet(
    path: Path, *, weights: str | None = None, crop_clahe: bool = False, notes: Notes | None = None
) -> Loaded:
    checkpoint = read_checkpoint(
        path, "prototype_vectors", weights=weights, classes=_CLASSES, remedy=_REMEDY, notes=notes
    )
    module, notes = checkpoint.module, checkpoint.notes
    recorded_clahe = checkpoint.recorded("crop_clahe", bool)
    if recorded_clahe not in (None, crop_clahe):
        how, remedy = ("with", "Give") if recorded_clahe else ("without", "Leave out")
        raise UsageError(f"{path}: the weights were trained on crops {how} CLAHE. {remedy} --crop-clahe.")
    facts = notes.read if recorded_clahe is not None else notes.given if crop_clahe else notes.assumed
    facts.append(f"{path.name}: crops are cut {'after' if crop_clahe else 'without'} CLAHE")
    checkpoint.require("size", SIDE, as_size)
    for name in ("mean", "std"):
        checkpoint.require(name, (0.5,) * 3, as_channels)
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
    notes.read.append(
        f"{path.name}: a ResNet of {model.backbone}; {len(model.units)} add-on layers; "
        f"{model.last_layer.in_features} prototypes"
    )
    (notes.read if module else notes.assumed).append(
        f"{path.name}: torchvision's strides, for a {MAP_SIDE}×{MAP_SIDE} grid; ReLUs, and a last sigmoid"
    )
    return Loaded(model, owners, checkpoint)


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


def read_examples(
    folder: Path, model: ProtoPNet, known: tuple[int, ...] | None
) -> tuple[list[Example], tuple[int, ...]]:
    """Each prototype's picture and class. ``known`` is the classes, if the checkpoint has them."""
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
        _check_origin(model, examples)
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
    ours = dict(model.named_modules()) | {"features.maxpool": nn.MaxPool2d(3, 2, 1)}
    for name, layer in _layers(module):
        if layer.kind == "Sequential" and list(layer.children) != list(map(str, range(len(layer.children)))):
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


def _check_origin(model: ProtoPNet, examples: list[Example]) -> None:
    """A prototype is a patch of its picture. Pictures from another epoch would explain nothing."""
    sample = range(0, len(examples), -(-len(examples) // _SAMPLE))
    crops = torch.from_numpy(LEVELS[0, np.stack([examples[number].pixels for number in sample])])
    distances = model.distances(crops[:, None].expand(-1, 3, -1, -1))[range(len(sample)), sample].flatten(1)
    # Far from strict, since saving a picture rounds it.
    if (distances.amin(1) > distances.mean(1) / 10).float().mean() > 0.5:
        raise ValueError(
            "the model does not find its prototypes in these pictures, as happens with a nopush file"
        )
