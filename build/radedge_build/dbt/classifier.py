"""Reading a ProtoPNet checkpoint, and its prototypes' pictures."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from radedge.core.findings import Example
from radedge.core.geometry import Box
from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.dbt.settings import LEVELS, SIDE
from radedge_build.checkpoint import read_checkpoint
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
_ADD_ON_LAYERS = r"(Conv2d (BatchNorm2d )?ReLU )*Conv2d (BatchNorm2d )?Sigmoid"


_SAMPLE = 16
_PICTURES_REMEDY = "Give the img/epoch-<E> folder saved with this checkpoint; a pruned model has its own."


class Loaded(NamedTuple):
    model: ProtoPNet
    prototype_classes: tuple[int, ...] | None
    """None if the file does not record them."""
    classes: tuple[str, ...] | None


def load_protopnet(path: Path, *, crop_clahe: bool = False) -> Loaded:
    checkpoint = read_checkpoint(path, _CLASSES, _REMEDY)
    if crop_clahe and checkpoint.metadata.get("crop_clahe") == "false":
        raise UsageError(f"{path}: the weights were trained on crops without CLAHE. Leave out --crop-clahe.")
    tensors = {key: value for key, value in checkpoint.tensors.items() if key != "ones"}
    try:
        recorded: dict[str, Any] = dict(checkpoint.module.state if checkpoint.module else checkpoint.metadata)
        if checkpoint.module:
            _check_layers(checkpoint.module)
        if int(recorded.get("img_size", SIDE)) != SIDE:
            raise ValueError(f"it takes crops of {recorded['img_size']} pixels, not {SIDE}")
        identity = tensors.pop("prototype_class_identity", recorded.get("prototype_class_identity"))
        activation = recorded.get("prototype_activation_function", "log")
        model = ProtoPNet.from_tensors(tensors, activation, float(recorded.get("epsilon", 1e-4)))
        owners = None
        if identity is not None:
            identity = torch.as_tensor(json.loads(identity) if isinstance(identity, str) else identity)
            if identity.shape != model.last_layer.weight.shape[::-1] or (identity.sum(1) != 1).any():
                raise ValueError("prototype_class_identity does not give each prototype one class")
            owners = tuple(identity.argmax(1).tolist())
        classes = json.loads(checkpoint.metadata.get("classes", "null"))
        if not isinstance(classes, list | None):
            raise ValueError("the classes in its metadata are not a JSON list")
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: not a usable ProtoPNet checkpoint: {error}. {_REMEDY}") from None
    return Loaded(model, owners, None if classes is None else tuple(classes))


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


def _check_layers(module: Record) -> None:
    """Activations leave no trace in the weights."""
    layers = module.children.get("add_on_layers", Record()).children.values()
    kinds = " ".join(layer.kind for layer in layers if not layer.kind.startswith("Dropout"))
    if not re.fullmatch(_ADD_ON_LAYERS, kinds):
        raise ValueError(f"its add-on layers ({kinds}) are not convolutions with ReLUs, ending in a sigmoid")
    if any(layer.state.get("eps", 1e-5) != 1e-5 for layer in layers):
        raise ValueError("its batch norms do not have the usual epsilon")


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
