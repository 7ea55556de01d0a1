"""Holding a file to the SHA-256 that its manifest gives."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from radedge.cache import Entry, fingerprint

_WORTH_A_RECEIPT = 8 << 20


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def has_sha256(path: Path, expected: str) -> bool:
    """SHA-256 runs on one core, at about 1 GB/s, so a large file that passes gets a receipt in the cache.

    That stands only for the same inode, never written since, whose bytes have the same fingerprint. The
    inode's times show any edit, even one made to keep the CRCs, and the CRCs show what the disk has lost.
    """
    if path.stat().st_size < _WORTH_A_RECEIPT:
        return sha256_of(path) == expected
    receipt = Entry("verified", hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32])
    state = expected.encode() + _state_of(path)
    if receipt.read() == state:
        return True
    if sha256_of(path) != expected:
        return False
    if expected.encode() + _state_of(path) == state:  # Or what was hashed is not what the receipt describes.
        receipt.note(state)
    return True


def _state_of(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        return repr(stamp).encode() + fingerprint(file, status.st_size)
