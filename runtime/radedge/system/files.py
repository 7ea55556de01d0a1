"""Output files: readable by their owner alone, and whole or absent."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def create(path: Path) -> Iterator[IO[bytes]]:
    """The file appears when the block ends well."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(partial, "wb", opener=private) as file:
            yield file
        partial.replace(path)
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
