"""Output files: readable by their owner alone, and whole or absent."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def create(path: Path, *, durable: bool = False, shared: bool = False) -> Iterator[BinaryIO]:
    """The file appears when the block ends well. Until then it is ``.NAME.partial``.

    A ``durable`` file outlasts a power cut. A ``shared`` one may have several writers at once, so each
    gets a partial file of its own, ``.NAME.RANDOM.partial``, and the last to finish wins.
    """
    partial = path.with_name(f".{path.name}{f'.{uuid.uuid4().hex}' if shared else ''}.partial")
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(partial, "w+b", opener=private) as file:
            yield file
        if durable:
            sync(partial)
        partial.replace(path)
        if durable:
            sync(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def private(path: str, flags: int) -> int:
    """An ``opener`` for ``open``."""
    return os.open(path, flags, 0o600)


def sync(path: Path) -> None:
    """Of a file, or of the names in a folder, so that they outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
