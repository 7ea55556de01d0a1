"""From a checkpoint to a RadFormer and the settings that its weights were trained with."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.radformer.settings import Settings
from radedge_build.checkpoint import filled, read_checkpoint
from radedge_build.radformer.architecture import RELEASE_HEADS, Architecture
from radedge_build.radformer.model import RadFormer


def load_radformer(
    path: Path,
    *,
    crop: str | None = None,
    binarisation: str | None = None,
    classes: Sequence[str] | None = None,
    heads: int | None = None,
) -> tuple[RadFormer, Settings]:
    """Options fill in what the checkpoint does not record. They cannot contradict what it does."""
    checkpoint = read_checkpoint(path)
    given = {"crop": crop, "binarisation": binarisation, "classes": classes and list(classes), "heads": heads}
    chosen: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    try:
        recorded: dict[str, Any] = {
            key: json.loads(value) if key in ("classes", "heads") else value
            for key, value in checkpoint.metadata.items()
            if key in given
        }
        if not isinstance(recorded.get("classes", []), list) or not isinstance(recorded.get("heads", 0), int):
            raise ValueError("classes must be a JSON list and heads a whole number")
    except ValueError as error:
        raise CheckpointError(f"{path}: its metadata cannot be read: {error}. Save it again.") from None
    for key, value in recorded.items():
        if chosen.setdefault(key, value) != value:
            raise UsageError(
                f"{path}: the weights were trained with {key} {value}, not {chosen[key]}. Leave out --{key}."
            )
    try:
        model = from_tensors(checkpoint.tensors, chosen.pop("heads", RELEASE_HEADS))
    except ValueError as error:
        raise CheckpointError(
            f"{path}: not a usable RadFormer checkpoint: {error}. "
            "Give the whole trained model, with its global, local and fusion branches."
        ) from None
    names = tuple(chosen.pop("classes", None) or Settings.classes)
    if len(names) != model.architecture.classes:
        raise UsageError(
            f"{path}: the model has {model.architecture.classes} classes, not the {len(names)} of "
            f"{list(names)}. Name them in order with --classes."
        )
    try:
        return model, Settings(names, **chosen)
    except ValueError as error:
        raise UsageError(f"{path}: {error}. See `radedge build radformer --help`.") from None


def from_tensors(tensors: Mapping[str, Tensor], heads: int) -> RadFormer:
    return filled(lambda shapes: RadFormer(Architecture.from_shapes(shapes, heads)), tensors, "RadFormer")
