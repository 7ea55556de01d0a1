"""Reading a ``torch.save`` file without running any code in it.

No class that a pickle names is ever called, not even an allowed one: Ultralytics' constructor, for
one, evaluates strings. Each object becomes a ``Record`` of its class's name and its attributes.
"""

from __future__ import annotations

import io
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.serialization import safe_globals

from radedge.errors import CheckpointError

# What training scripts save beside the weights, such as a best score or their options.
_BOOKKEEPING = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace"),
    *(f"{home}.{name}" for home in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
)
_BEFORE_ZIP = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # The format of PyTorch 1.5 and earlier.


class RefusedClassError(Exception):
    """Its argument is the name of what the pickle asks for, or None if it is no pickle of PyTorch's."""


class Record:
    kind = ""
    state: Mapping[str, Any] = {}
    arguments: tuple[Any, ...] = ()
    """What it was made from, and then its state, if that is a tuple."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state if isinstance(state, dict) else {}
        self.arguments += state if isinstance(state, tuple) else ()

    @property
    def array(self) -> NDArray[Any] | None:
        """The values of a NumPy array or scalar, such as a recorded mean."""
        match self.kind, self.arguments:
            case "scalar", (Record() as dtype, bytes() as data):
                shape = ()
            case "_reconstruct", (*_, tuple() as shape, Record() as dtype, False, bytes() as data):
                pass
            case _:
                return None
        try:
            return np.frombuffer(data, dtype.arguments[4] + dtype.arguments[0]).reshape(shape)
        except (IndexError, TypeError, ValueError):
            return None

    @property
    def children(self) -> dict[str, Record]:
        return {name: child for name, child in self.state.get("_modules", {}).items() if child is not None}

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """A module's state dict."""
        own = {**self.state.get("_parameters", {}), **self.state.get("_buffers", {})}
        found = {prefix + name: value.detach() for name, value in own.items() if isinstance(value, Tensor)}
        for name, child in self.children.items():
            found |= child.tensors(f"{prefix}{name}.")
        return found


def read_pickle(path: Path, classes: Iterable[str] = ()) -> object:
    """``classes`` are the dotted names that are allowed besides tensors and plain values."""
    allowed: dict[str, Any] = {name: _record_of(name) for name in (*_BOOKKEEPING, *classes)}
    allowed["dill._dill._load_type"] = lambda name: {"set": set}[name]  # Ultralytics once saved through dill.
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # About protocols and source code, in files that then fail or load.
            old = file.read(len(_BEFORE_ZIP)) == _BEFORE_ZIP
            _check_sums(file)
            file.seek(0)
            if old and classes:
                return _read_old_module(file.read(), allowed)
            with safe_globals([(record, name) for name, record in allowed.items()]):
                return torch.load(file, map_location="cpu", weights_only=True)
    except RefusedClassError:
        raise
    except pickle.UnpicklingError as error:
        if "Unsupported operand 149" in str(error):  # FRAME
            raise CheckpointError(
                f"{path}: it uses pickle protocol 4 or later, which PyTorch cannot read safely. "
                "Save it with torch.save's default protocol."
            ) from None
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise RefusedClassError(named and named[1]) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> CheckpointError:
    if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
        return CheckpointError(f"{path}: {error.strerror}. Give a checkpoint file.")
    return CheckpointError(
        f"{path}: the file is truncated, damaged or not a checkpoint ({type(error).__name__}). Copy it again."
    )


def torch_layers(**classes: str) -> list[str]:
    """The dotted names of torch.nn's classes, given as ``conv="Conv2d"``."""
    return [
        f"torch.nn.modules.{module}.{name}" for module, names in classes.items() for name in names.split()
    ]


def _check_sums(file: BinaryIO) -> None:
    """PyTorch writes them, unless told not to, but never reads them: changed weights would load."""
    file.seek(0)
    if file.read(4) == b"PK\3\4":
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile


@cache
def _record_of(name: str) -> type[Record]:
    return type(name, (Record,), {"kind": name.rpartition(".")[2]})


def _read_old_module(content: bytes, allowed: Mapping[str, object]) -> object:
    """``weights_only`` cannot read a module in the old format, so the same list is enforced here."""
    plain = {
        "collections.OrderedDict": OrderedDict,
        "__builtin__.set": set,
        "torch.Size": torch.Size,
        "torch._utils._rebuild_tensor_v2": partial(torch._utils._rebuild_tensor_v2),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch.nn.backends.thnn._get_thnn_function_backend": Record,
    }

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            if (found := {**plain, **allowed}.get(f"{module}.{name}")) is None:
                raise RefusedClassError(f"{module}.{name}")
            return found

        def load(self) -> object:
            # PyTorch would compare a module's source with the file's, and can write the difference to disk.
            if inner := getattr(self, "persistent_load", None):
                self.persistent_load = lambda saved: saved[1] if saved[0] == "module" else inner(saved)  # type: ignore[method-assign]
            return super().load()

    # PyTorch's own subclass resolves the storage types. From memory, it tries no other format.
    restricted = ModuleType("restricted")
    vars(restricted).update(
        Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load()
    )
    return torch.load(io.BytesIO(content), "cpu", restricted, weights_only=False)
