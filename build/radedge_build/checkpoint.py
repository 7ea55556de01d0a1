"""Reading tensors from a checkpoint file, and putting them into a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import safetensors
import torch
from torch import Tensor, nn

from radedge.errors import CheckpointError
from radedge_build.backbones import Shapes
from radedge_build.pickles import Record, RefusedClassError, read_pickle, unreadable

M = TypeVar("M", bound=nn.Module)

_WRAPPERS = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    """What a safetensors file records about its weights."""
    module: Record | None = None
    """What was pickled, if it was a whole module."""


def read_checkpoint(path: Path, classes: Iterable[str] = (), remedy: str | None = None) -> Checkpoint:
    """Takes safetensors or ``torch.save`` files, by content, and drops wrappers and ``module.`` prefixes.

    A whole module is taken if it is made of ``classes``. ``remedy`` is for one that is not.
    """
    content: object = None
    metadata: Mapping[str, str] = {}
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as stored:
                content = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
                metadata = stored.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from None
    try:
        content = content if is_safetensors else read_pickle(path, classes)
    except RefusedClassError as error:
        cause = (
            f"it needs {error.args[0]}" if remedy and error.args[0] else "not a checkpoint of plain tensors"
        )
        remedy = remedy or "Save the weights with torch.save(model.state_dict(), path) or as safetensors."
        raise CheckpointError(
            f"{path}: {cause}, and radedge never runs code from a pickle. {remedy}"
        ) from None
    if isinstance(content, Mapping):
        content = next(
            (content[k] for k in _WRAPPERS if isinstance(content.get(k), Mapping | Record)), content
        )
    module = content.children.get("module", content) if isinstance(content, Record) else None
    content = module.tensors() if module else content
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {_bare(str(key)): value for key, value in items if isinstance(value, Tensor)}
    if not tensors:
        raise CheckpointError(f"{path}: the file holds no state dict. Save model.state_dict() instead.")
    return Checkpoint(tensors, metadata, module)


def filled(make: Callable[[Shapes], M], tensors: Mapping[str, Tensor], name: str) -> M:
    """A frozen model of whatever size the tensors have. Raises ``ValueError`` if they do not fit it.

    ``make`` raises ``KeyError`` with a tensor that the model has and the shapes lack.
    """
    try:
        with torch.device("meta"):  # Spares initialising weights that are then replaced.
            model = make({key: tuple(value.shape) for key, value in tensors.items()})
    except KeyError as error:
        raise ValueError(f"it has no {error.args[0]} (its first tensor is {next(iter(tensors))})") from None
    except IndexError:
        raise ValueError("one of its weights is a scalar") from None
    state = model.state_dict()
    for key in sorted(filter(_matters, tensors.keys() - state.keys())):
        raise ValueError(f"it has {key}, which {name} has not")
    for key, wanted in state.items():
        if not _matters(key):
            state[key] = torch.zeros((), dtype=torch.long)
        elif key not in tensors:
            raise ValueError(f"it has no {key}")
        elif tensors[key].shape != wanted.shape:
            raise ValueError(f"{key} has the shape {tuple(tensors[key].shape)}, not {tuple(wanted.shape)}")
        else:
            state[key] = tensors[key].float()
            if not state[key].isfinite().all():
                raise ValueError(f"{key} holds NaN or infinity")
    model.load_state_dict(state, assign=True)
    return model.eval().requires_grad_(False)


def _matters(key: str) -> bool:
    return not key.endswith("num_batches_tracked")


def _bare(key: str) -> str:
    return key.removeprefix("state_dict.").removeprefix("module.")
