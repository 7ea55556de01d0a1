"""What is compiled for this machine. All of it can be deleted at any time."""

from __future__ import annotations

import hashlib
import logging
import mmap
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from glob import glob
from pathlib import Path
from typing import BinaryIO

from radedge._version import __version__
from radedge.system.files import create

try:
    from imagecodecs import deflate_crc32 as crc32  # The same sums, four times as fast.
except ImportError:
    from zlib import crc32  # type: ignore[assignment]

log = logging.getLogger(__name__)

_DIGEST_SIZE = 32
_PIECE = 1 << 20  # It stays in a core's cache between being read and being summed.
_READERS = 8


def folder() -> Path:
    try:
        home = Path.home()
    except RuntimeError:  # A user with no home. Nothing can be written here, and the warning has the remedy.
        home = Path(os.devnull)
    base = os.environ.get("XDG_CACHE_HOME") or home / ".cache"
    return Path(os.environ.get("RADEDGE_CACHE") or Path(base, "radedge"))


def key_of(*subject: object) -> str:
    """For an entry's name: 32 hex digits that follow from all that decides its content."""
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:32]


@cache
def key_of_code(package: Path) -> str:
    """Any change to an engine's code or kernels makes new plans."""
    files = sorted([*package.glob("*.py"), *package.glob("kernels/*.cuh")])
    return key_of(__version__, *map(Path.read_bytes, files))


def fingerprint(file: BinaryIO, size: int) -> bytes:
    """Of a file's first bytes. Made of its pieces' CRCs, it finds damage many times faster than SHA-256."""

    def crc(start: int) -> int:
        return crc32(os.pread(file.fileno(), min(_PIECE, size - start), start))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _READERS)) as pool:
        return hashlib.sha256(repr((size, *pool.map(crc, range(0, size, _PIECE)))).encode()).digest()


def trim(kind: str, pattern: str, budget: int) -> None:
    """Deletes the entries that have gone unused for longest, until the rest fit in so many bytes.

    Only those whose names match: the user chooses the folder, and may have other files in it.
    """
    files = []
    for names in (pattern, f".{pattern}.*.partial"):  # With what a killed writer has left.
        for name in glob(names, root_dir=folder() / kind):  # noqa: PTH207 (it never raises)
            with suppress(OSError):  # Another process is trimming too.
                status = (path := folder() / kind / name).stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        if (budget := budget - size) < 0:
            with suppress(OSError):
                path.unlink()


class Entry:
    """One cached file. It ends with its own fingerprint, since a driver may crash on a damaged one."""

    def __init__(self, kind: str, name: str) -> None:
        self.path = folder() / kind / name

    def read(self) -> bytes | None:
        content = self.view()
        return None if content is None else bytes(content)

    def view(self) -> memoryview | None:
        """The content with no copy made, starting on a page. Writing to it changes no file."""
        try:
            with self.path.open("rb") as file:
                size = file.seek(0, os.SEEK_END) - _DIGEST_SIZE
                if size >= 0 and fingerprint(file, size) == os.pread(file.fileno(), _DIGEST_SIZE, size):
                    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[:size]
        except OSError:
            return None
        log.warning("%s is truncated or damaged, so it is being rebuilt.", self.path)
        return None

    def touch(self) -> None:
        """Marks it as used, for ``trim``."""
        with suppress(OSError):
            os.utime(self.path)

    def write(self, *parts: bytes | memoryview) -> bool:
        """Atomically. A read-only or full disk costs only time, and gives False."""
        try:
            self._write(parts)
        except OSError as error:
            log.warning(
                "%s cannot be written (%s), so it will be compiled again. "
                "Set RADEDGE_CACHE to a writable folder.",
                self.path,
                error.strerror,
            )
            return False
        return True

    def note(self, content: bytes) -> None:
        """Records that a check passed. If that cannot be written, the check is only made again."""
        with suppress(OSError):
            self._write([content])

    def _write(self, parts: Iterable[bytes | memoryview]) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with create(self.path, shared=True) as file:
            file.writelines(parts)
            file.flush()
            file.write(fingerprint(file, file.tell()))
