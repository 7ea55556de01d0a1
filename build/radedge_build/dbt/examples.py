"""The prototypes' pictures, as the authors' projection step saves them in ``img/epoch-<E>``."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from radedge.core.findings import Example
from radedge.core.geometry import Box
from radedge.errors import CheckpointError
from radedge.pipelines.dbt.settings import LEVELS, SIDE
from radedge_build.dbt.protopnet import ProtoPNet

_SAMPLE = 16
_REMEDY = "Give the img/epoch-<E> folder that was saved with this checkpoint; a pruned model has its own."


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
        raise CheckpointError(f"{folder}: not this model's prototypes: {error}. {_REMEDY}") from None
    return examples, classes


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
