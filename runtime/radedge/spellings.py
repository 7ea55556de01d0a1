"""The file that a path in a table means, when the table was made on Windows or macOS."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from functools import lru_cache
from pathlib import Path, PureWindowsPath


def files_named(text: str, root: Path) -> list[Path]:
    """The file as it is spelt, or else all that differ from it only in letter case or in how accents join.

    A path from a drive or a share is taken from its folder that is named as ``root`` is.
    """
    # Path.is_file() raises on a name that is too long.
    if os.path.isfile(exact := root / text.replace("\\", "/")):  # noqa: PTH113
        return [exact]
    written = PureWindowsPath(text)
    parts = list(map(_plain, written.parts))
    if written.anchor:
        own = _plain(root.resolve().name)
        tails = [parts[place + 1 :] for place, part in enumerate(parts) if written.drive and part == own]
    else:
        tails = [parts]
    return [file for tail in tails for file in _walk(root, tail) if file.is_file()]


def _walk(root: Path, parts: list[str]) -> list[Path]:
    found = [root]
    for part in parts:
        found = [folder / name for folder in found for name in _names(folder).get(part, ())]
    return found


def _names(folder: Path) -> dict[str, list[str]]:
    try:
        return _listing(folder.absolute(), folder.stat().st_mtime_ns)
    except OSError:
        return {}


@lru_cache(64)  # Every row of a table asks again.
def _listing(folder: Path, changed: int) -> dict[str, list[str]]:
    names = defaultdict(list, {"..": [".."]})
    for path in sorted(folder.iterdir()):
        names[_plain(path.name)].append(path.name)
    return names


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
