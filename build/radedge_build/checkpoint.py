"""Reading tensors from a checkpoint file without running any code in it."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from torch.serialization import safe_globals

from radedge.errors import CheckpointError

_WRAPPERS = ("state_dict", "model_state_dict", "model")
# What training scripts save beside the weights, such as a best score or their options.
_BOOKKEEPING = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace"),
)


class _Ignored:
    """Is built in place of such an object, so that not even its own code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    """What a safetensors file records about its weights."""


def read_checkpoint(path: Path) -> Checkpoint:
    """Takes safetensors or ``torch.save`` files, by content, and drops wrappers and ``module.`` prefixes."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}. Give a checkpoint file.") from None
    content: object
    metadata: Mapping[str, str] = {}
    try:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as stored:
                content = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
                metadata = stored.metadata() or {}
        else:
            with (
                path.open("rb") as file,
                safe_globals([(_Ignored, name) for name in _BOOKKEEPING]),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")  # About the pickle protocol, in files that then fail or load.
                content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path}: not a checkpoint of plain tensors, and radedge never runs code from a pickle. "
            "Save the weights with torch.save(model.state_dict(), path) or as safetensors."
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise CheckpointError(
            f"{path}: the file is truncated, damaged or not a checkpoint ({type(error).__name__}). "
            "Copy it again."
        ) from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {_bare(str(key)): value for key, value in items if isinstance(value, Tensor)}
    if not tensors:
        raise CheckpointError(f"{path}: the file holds no state dict. Save model.state_dict() instead.")
    return Checkpoint(tensors, metadata)


def _bare(key: str) -> str:
    return key.removeprefix("state_dict.").removeprefix("module.")
