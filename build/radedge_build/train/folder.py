"""Where a training runs: its device and its folder.

A folder belongs to one set of options and data, so that the same command resumes.
"""

from __future__ import annotations

import csv
import ctypes
import fcntl
import hashlib
import io
import json
import os
import platform
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from radedge._version import __version__
from radedge.engines.selection import ordinal_of
from radedge.errors import DeviceError, UsageError
from radedge.readers.tables import as_text
from radedge.system.files import create

FORMAT = 2  # Format 1 is laid out alike, but RadFormer had other presets.
FOLD = "fold-{}"
RECORD, STATE, HISTORY, SPLIT = "training.json", "state.pt", "history.csv", "split.csv"

_STARTS = ("imagenet", "bagnet_weights", "weights")  # The options that may name a file.


_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class TrainingFolder:
    """``outputs`` names the checkpoint, then whatever else this kind of training writes."""

    def __init__(self, path: Path, options: Mapping[str, Any], outputs: Sequence[str], force: bool) -> None:
        self.path, self._outputs = path, outputs
        self._options: dict[str, Any] = json.loads(json.dumps(options))
        earlier = _earlier(path, options["model"])
        self.resuming = not force and any((path / name).exists() for name in (STATE, FOLD.format(1)))
        finished = not force and (path / outputs[0]).exists()
        self.result: dict[str, Any] | None = earlier["result"] if earlier and finished else None
        """Set once training has finished."""
        for file in (Path(options[name]) for name in _STARTS if name in options):
            if file.is_file() and path.resolve() in file.resolve().parents:
                raise UsageError(f"{file}: training would replace it. Give another folder with -o.")
        self._format = FORMAT
        if earlier and (self.resuming or self.result):
            self._format = earlier["format"]
            for name, value in self._options.items():
                if (before := earlier["options"].get(name, value)) != value:
                    raise UsageError(
                        f"{path}: its training has {name} {before}, not {value}. "
                        "Repeat that command to resume, start again with --force, or change -o."
                    )

    def begin(self, split: Sequence[Mapping[str, Any]]) -> None:
        """Call it once data and weights are known to be sound. Until then, nothing is discarded."""
        for file in () if self.resuming else (self.path / name for name in (STATE, HISTORY, *self._outputs)):
            shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
        self.record(None)
        write_table(self.path / SPLIT, split)

    def record(self, result: dict[str, Any] | None) -> None:
        self.result = result
        content = {"format": self._format, "radedge": __version__, "options": self._options, "result": result}
        with create(self.path / RECORD, durable=True) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")

    def write_weights(self, name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        plain = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        with create(self.path / name, durable=True) as file:
            file.write(safetensors.torch.save(plain, dict(metadata)))


@dataclass(frozen=True)
class Setup:
    output: Path
    device: torch.device
    seed: int
    force: bool

    @classmethod
    def of(cls, output: Path, device: str, seed: int, force: bool) -> Setup:
        """Also readies this process for training."""
        keep_freed_memory()
        return cls(output, _device(device), seed, force)


@contextmanager
def training_folder(
    path: Path, options: Mapping[str, Any], outputs: Sequence[str], *, force: bool
) -> Iterator[TrainingFolder]:
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path}: it is a file. Give a folder with -o.")
    new = not path.exists()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"{path}: another training is using it. Wait for that, or change -o.") from None
        yield TrainingFolder(path, options, outputs, force)
    finally:
        os.close(handle)
        if new and not any(path.iterdir()):
            path.rmdir()


def begun_in_format_1(path: Path, model: str) -> dict[str, Any] | None:
    """The options of such a training, if the folder holds one."""
    earlier = _earlier(path, model) if (path / RECORD).is_file() else None
    return earlier["options"] if earlier and earlier["format"] == 1 else None


def fingerprint(items: Iterable[tuple[Path, object]]) -> str:
    """Of files and what is known about them. It survives a move of the data to another folder."""
    facts = [(path.name, path.stat().st_size, known) for path, known in items]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def write_pickle(path: Path, content: Mapping[str, Any]) -> None:
    data = io.BytesIO()  # Writing to a file itself, PyTorch hides a full disk behind an error of its own.
    torch.save(content, data)
    with create(path, durable=True) as file:
        file.write(data.getbuffer())


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({k: as_text(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows)
    with create(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))


def keep_freed_memory() -> None:
    """For the rest of the process. glibc unmaps each large tensor, and BagNet then spends a third of
    its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _earlier(path: Path, model: str) -> dict[str, Any] | None:
    if not any(file.suffix != ".partial" for file in path.iterdir()):
        return None
    try:
        earlier: dict[str, Any] = json.loads((path / RECORD).read_bytes())
        kind, version, _ = earlier["options"]["model"], int(earlier["format"]), earlier["result"]
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{path}: it holds other files. Give an empty or new folder with -o.") from None
    if version > FORMAT:
        raise UsageError(f"{path}: a later radedge wrote it, in format {version}. Upgrade, or change -o.")
    if kind != model:
        raise UsageError(f"{path}: it holds a {kind} training. Give each model its own folder with -o.")
    return earlier


def _device(name: str) -> torch.device:
    ordinal = ordinal_of(name)
    if name != "cpu" and ordinal < torch.cuda.device_count():
        # With TF32, a prototype would not be the patch that the runtime computes.
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        return torch.device("cuda", ordinal)
    if name.startswith("cuda"):
        raise DeviceError(f"PyTorch has no GPU {ordinal}. Install its CUDA build, or use --device cpu.")
    return torch.device("cpu")
