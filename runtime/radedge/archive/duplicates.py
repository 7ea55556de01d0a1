"""Which inputs are copies: the same UID and the same content. Archives reuse UIDs for different images."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from radedge.errors import InputError
from radedge.readers.faults import reading
from radedge.readers.files import identify

_SOP_INSTANCE_UID = 0x00080018


def likeness(files: Sequence[Path], *facts: object) -> str | None:
    """Equal for any two copies, from headers alone. None for an input that has no UID."""
    try:
        parts = [_header(path) for path in files]
    except InputError:
        return None
    marks = [(uid, syntax, length) for uid, syntax, _, length in parts]
    return (
        hashlib.sha256(repr((marks, facts)).encode()).hexdigest()[:32] if all(m[0] for m in marks) else None
    )


def digest(files: Sequence[Path], beat: Callable[[int], None] = lambda count: None) -> str | None:
    """Of DICOM, only the data set counts: what comes before it changes with each transfer."""
    content = hashlib.sha256()
    try:
        for path in files:
            start = _header(path)[2]
            with path.open("rb") as file:
                file.seek(start)
                while chunk := file.read(1 << 20):
                    content.update(chunk)
                    beat(0)
    except (InputError, OSError):
        return None
    return content.hexdigest()


def _header(path: Path) -> tuple[str, str, int, int]:
    """The UID and the transfer syntax, and the data set's start and length."""
    with reading(str(path)):
        if identify(path) != "DICOM":
            return "", "", 0, 0
        from radedge.readers.dicom.header import read_header

        header = read_header(path, last=_SOP_INSTANCE_UID)
        file = header.file
        return file.uid, file.syntax, file.start, file.stamp.size - file.start
