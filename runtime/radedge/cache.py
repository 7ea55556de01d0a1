"""What is compiled for this machine. All of it can be deleted at any time."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)

_DIGEST_SIZE = 32


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("RADEDGE_CACHE") or Path(base, "radedge"))


class Entry:
    """One cached file. It ends with its own SHA-256, since a driver may crash on a damaged one."""

    def __init__(self, kind: str, name: str) -> None:
        self.path = folder() / kind / name

    def read(self) -> bytes | None:
        try:
            with self.path.open("rb") as file:
                content = file.read(max(os.fstat(file.fileno()).st_size - _DIGEST_SIZE, 0))
                digest = file.read()
        except OSError:
            return None
        if hashlib.sha256(content).digest() != digest:
            log.warning("%s is truncated or damaged, so it is being rebuilt.", self.path)
            return None
        return content

    def write(self, content: bytes) -> None:
        """Atomically. A read-only or full disk costs only time."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                partial = Path(scratch, "partial")
                with partial.open("wb") as file:
                    file.write(content)
                    file.write(hashlib.sha256(content).digest())
                partial.replace(self.path)
        except OSError as error:
            log.warning(
                "%s cannot be written (%s), so it will be compiled again. "
                "Set RADEDGE_CACHE to a writable folder.",
                self.path,
                error.strerror,
            )
