"""Giving a bundle another manifest, in place or in a copy. Either appears whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

from radedge.bundle.folder import Bundle, installed
from radedge.bundle.manifest import FILE_NAME, Manifest
from radedge.errors import UsageError
from radedge.system.files import create, sync

_COPY = "Add -o DIR to change a copy."


def check_rewritable(bundle: Bundle, copy: Path | None) -> None:
    """So that a command can refuse before its long work."""
    if copy is None:
        if _is_installed(bundle.path.resolve()):
            raise UsageError(f"{bundle.path}: the bundle is part of an installed package. {_COPY}")
        if not (_is_writable(bundle.path) and _is_writable(bundle.path / FILE_NAME)):
            raise UsageError(f"{bundle.path}: the bundle is read-only. {_COPY}")
        return
    if copy.exists() and (not copy.is_dir() or any(copy.iterdir())):
        raise UsageError(f"{copy}: it exists. Give -o a new folder, or give this one as BUNDLE.")
    parent = next(folder for folder in copy.resolve().parents if folder.exists())
    if not (parent.is_dir() and _is_writable(parent)):
        raise UsageError(f"{copy}: {parent} is not a writable folder. Choose another place with -o.")


def rewrite(
    bundle: Bundle, manifest: Manifest, copy: Path | None, added: Mapping[str, Path] | None = None
) -> Path:
    """Gives the folder that has the new manifest. ``added`` says where its new files lie now."""
    check_rewritable(bundle, copy)
    try:
        if copy is None:
            _in_place(bundle, manifest, added or {})
        else:
            _as_copy(bundle, manifest, copy.resolve(), added or {})
    except OSError as error:
        raise UsageError(
            f"{copy or bundle.path}: the bundle cannot be written: {error.strerror}. "
            "Nothing was changed. Choose another place with -o."
        ) from None
    return copy or bundle.path


def _in_place(bundle: Bundle, manifest: Manifest, added: Mapping[str, Path]) -> None:
    """New files never take an old one's name, so replacing the manifest is the one step that counts."""
    _check_unchanged(bundle)
    written = []
    try:
        for name, source in added.items():
            if not (bundle.path / name).exists():
                written.append(name)
            _copy(source, bundle.path / name)
        _check_unchanged(bundle)
        _write(manifest, bundle.path, like=bundle.path / FILE_NAME)
    finally:
        # Whichever manifest is there now, however this ended, says what is kept.
        for name in {*written, *bundle.manifest.files} - Bundle.open(bundle.path).manifest.files.keys():
            with suppress(OSError):
                (bundle.path / name).unlink(missing_ok=True)
                (bundle.path / name).parent.rmdir()


def _check_unchanged(bundle: Bundle) -> None:
    if Bundle.open(bundle.path).hash != bundle.hash:
        raise UsageError(f"{bundle.path}: another program changed the bundle meanwhile. Run this again.")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as old, target.open("xb") as new:
        shutil.copyfileobj(old, new)
    sync(target)  # Or a power cut could leave a manifest that names an empty file.


def _as_copy(bundle: Bundle, manifest: Manifest, target: Path, added: Mapping[str, Path]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        new = Path(scratch, "new")
        for name in manifest.files:
            _copy(added.get(name) or bundle.file(name), new / name)
        _write(manifest, new, like=new / name)
        new.replace(target)


def _write(manifest: Manifest, folder: Path, like: Path) -> None:
    """It gets the permissions of ``like``, since other users may run the bundle."""
    with create(folder / FILE_NAME, durable=True, shared=True) as file:
        shutil.copymode(like, file.name)
        file.write(manifest.to_json().encode())


def _is_installed(folder: Path) -> bool:
    # An editable install leaves the package outside site-packages.
    packages = (installed(entry.name) for entry in entry_points(group="radedge.bundles"))
    return folder in [package.resolve() for package in packages if package] or bool(
        {"site-packages", "dist-packages"} & set(folder.parts)
    )


def _is_writable(path: Path) -> bool:
    # Root may write anything, but a mode with no write bit still says what the owner wants.
    return os.access(path, os.W_OK) and bool(path.stat().st_mode & 0o222)
