"""Private folders that go when the server does, or else when the next one starts."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from radedge.errors import UsageError

_PREFIX, _LOCKED = "radedge-api-", "locked"
_MEMORY, _ENOUGH = Path("/dev/shm"), 2 << 30


def place_for_uploads() -> Path:
    """In memory, so that no scan reaches a disk. A container's default of 64 MB would hold no volume."""
    if os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free >= _ENOUGH:
        return _MEMORY
    return Path(tempfile.gettempdir())


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """It first deletes what a killed server has left there. A server that is running holds a lock."""
    for mark in parent.glob(f"{_PREFIX}*/{_LOCKED}"):
        with suppress(OSError), _locked(mark.parent):
            if mark.parent.lstat().st_uid == os.getuid():
                shutil.rmtree(mark.parent)
    try:
        folder = tempfile.TemporaryDirectory(
            prefix=_PREFIX, dir=parent.absolute(), ignore_cleanup_errors=True
        )
    except OSError as error:
        raise UsageError(f"{parent}: {error.strerror}. Give a folder that you may write.") from None
    with folder, _locked(path := Path(folder.name)):
        (path / _LOCKED).touch()  # Until now another server must not try the lock.
        yield path


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
