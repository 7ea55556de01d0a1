"""Find the tomosynthesis volumes among files and folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from radedge.errors import InputError, WrongKindError
from radedge.readers.discovery import Found, discover, empty_folders
from radedge.readers.faults import reading
from radedge.readers.kinds import VOLUME_REMEDY
from radedge.readers.pool import Outcome, Pool
from radedge.readers.series import stack_up
from radedge.results import Unanswered
from radedge.volumes import Volume

if TYPE_CHECKING:
    from radedge.readers.file_paths import FilePaths

Location = str | os.PathLike[str]


def read_volume(path_or_paths: Location | Iterable[Location]) -> Volume:
    """A tomosynthesis DICOM file, an image, or the folder or files of one series stored slice by slice.

    Only headers are read until a slice is decoded. Raises ``WrongKindError`` for input of another
    kind, and ``InputError`` for input that is missing, damaged, incomplete or over the limits.
    """
    given = [path_or_paths] if isinstance(path_or_paths, str | os.PathLike) else list(path_or_paths)
    if not given:
        raise InputError(f"the list of files is empty. {VOLUME_REMEDY}")
    source = os.fspath(given[0])
    if len(given) == 1 and os.path.isdir(source):  # noqa: PTH112
        if volume := series_in_folder(source):
            return volume
        raise WrongKindError(
            f"{source}: this folder holds no tomosynthesis series stored one DICOM file per slice. "
            "Give one of the files in it."
        )
    pool = Pool()
    outcomes = [each for path in given for each in pool.add(Found(Path(path), True))]
    volumes = [outcome.volume() for outcome in (*outcomes, *pool.close())]
    if len(volumes) > 1:
        raise WrongKindError(f"{source}: these files hold {len(volumes)} volumes. Give the files of one.")
    return volumes[0]


def series_in_folder(source: str) -> Volume | None:
    """The volume whose slices lie directly in a folder, or None if no slice does."""
    with reading(source):
        paths = sorted(Path(source).iterdir())
    pool = Pool()
    for path in paths:
        pool.add(Found(path, False))
    series = [each for each in pool.close() if not isinstance(each.result, WrongKindError)]
    if len(series) > 1:
        raise WrongKindError(
            f"{source}: this is a folder of {len(series)} tomosynthesis series. Give the files of one to "
            "radedge.readers.read_volume(), or the folder to `radedge screen`."
        )
    return series[0].volume() if series else None


def reopen(files: Sequence[str]) -> Volume:
    """A volume that ``pooled`` gave, from its files in order. What it checked is not checked again."""
    if len(files) == 1:
        return read_volume(files[0])
    from radedge.readers.dicom.header import read_header
    from radedge.readers.dicom.tomosynthesis import read_stack

    stacks = []
    for source in files:
        with reading(source):
            stacks.append(read_stack(source, read_header(Path(source).absolute())))
    return stack_up(stacks)


def discover_volumes(
    inputs: Iterable[Location], *, table: FilePaths | None = None
) -> Iterator[Volume | Unanswered]:
    """Each volume under ``inputs``, and each file or series that is none. Only headers are read.

    A series stored slice by slice comes after the rest of its folder, with its first slice as
    ``source``.
    """
    paths = [Path(each) for each in inputs]
    for outcome in filter(None, pooled(paths, discover(paths), Pool)):
        try:
            volume = outcome.volume(table)
        except InputError as error:
            yield outcome.found.unanswered(error)
        else:
            yield volume
    yield from empty_folders(paths)


def pooled(
    inputs: Sequence[Path], files: Iterable[Found], new_pool: Callable[[], Pool]
) -> Iterator[Outcome | None]:
    """What the files under ``inputs`` are. None follows each file, as a pool may hold many back."""
    folders = {path for path in inputs if os.path.isdir(path)}  # noqa: PTH112
    named = new_pool()
    walking: dict[Path, Pool] = {}
    for found in files:
        # The walk is depth first, so a folder that it has left is complete.
        for folder in [folder for folder in reversed(walking) if folder not in found.path.parents]:
            yield from walking.pop(folder).close()
        walked = not found.named or found.path.parent in folders
        yield from (walking.setdefault(found.path.parent, new_pool()) if walked else named).add(found)
        yield None
    for pool in (*reversed(walking.values()), named):
        yield from pool.close()
