"""Find the tomosynthesis volumes among files and folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import Frame
from radedge.core.results import Unanswered
from radedge.core.volumes import Slice, Volume
from radedge.errors import FileChangedError, InputError, WrongKindError
from radedge.readers.faults import VOLUME_REMEDY, check_volume, reading
from radedge.readers.files import InputFile, discover, empty_folders, frames_of, open_file
from radedge.readers.images import Frames, ImageFile, ImageFrame, plain_volume
from radedge.readers.series import Candidate, FilePaths, SeriesGrouper, stack_up

Location = str | os.PathLike[str]

_MAX_CHANNELS = 4


def read(path: str | os.PathLike[str]) -> Frames | Volume:
    """The frames of an image, a clip or ultrasound DICOM, or the volume in tomosynthesis DICOM.

    A folder that holds one tomosynthesis series, stored one file per slice, is a volume too.
    Frames are decoded when they are asked for. Raises ``WrongKindError`` for a file of another kind,
    and ``InputError`` for one that is missing, damaged or over the limits.
    """
    source = os.fspath(path)
    # Path.is_dir() raises on a path that may not be searched.
    if os.path.isdir(source) and (volume := series_in_folder(source)):  # noqa: PTH112
        return volume
    with reading(source):
        file = open_file(source)
        if not isinstance(file, ImageFile):
            from radedge.readers.dicom import tomosynthesis

            if tomosynthesis.kind_of(file) is tomosynthesis.Kind.SLICES:
                return tomosynthesis.read_stack(source, file).volume()
        return frames_of(source, file)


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
    grouper = SeriesGrouper(for_pixels=True)
    candidates = [each for path in given for each in grouper.add(InputFile(Path(path), True))]
    volumes = [candidate.volume() for candidate in (*candidates, *grouper.close())]
    if len(volumes) > 1:
        raise WrongKindError(f"{source}: these files hold {len(volumes)} volumes. Give the files of one.")
    return volumes[0]


def series_in_folder(source: str) -> Volume | None:
    """The volume whose slices lie directly in a folder, or None if no slice does."""
    with reading(source):
        paths = sorted(Path(source).iterdir())
    grouper = SeriesGrouper(for_pixels=True)
    for path in paths:
        grouper.add(InputFile(path, False))
    series = [each for each in grouper.close() if not isinstance(each.result, WrongKindError)]
    if len(series) > 1:
        raise WrongKindError(
            f"{source}: this is a folder of {len(series)} tomosynthesis series. Give the files of one to "
            "radedge.readers.read_volume(), or the folder to `radedge screen`."
        )
    return series[0].volume() if series else None


def reopen(files: Sequence[str]) -> Volume:
    """A volume that ``group_series`` gave, from its files in order. Their order is not checked again."""
    if len(files) == 1:
        return read_volume(files[0])
    from radedge.readers.dicom.header import read_header
    from radedge.readers.dicom.tomosynthesis import read_stack

    stacks = []
    for source in files:
        with reading(source):
            stacks.append(read_stack(source, read_header(Path(source))))
    if len({(stack.identity, stack.size) for stack in stacks}) > 1:
        raise FileChangedError(
            f"{files[0]}: a slice was replaced by one of another volume. Read the series again."
        )
    return stack_up(stacks)


def discover_volumes(
    inputs: Iterable[Location], *, table: FilePaths | None = None
) -> Iterator[Volume | Unanswered]:
    """Each volume under ``inputs``, and each file or series that is none. Only headers are read.

    A series stored slice by slice comes after the rest of its folder, with its first slice as
    ``source``.
    """
    paths = [Path(each) for each in inputs]
    for candidate in filter(
        None, group_series(paths, discover(paths), partial(SeriesGrouper, for_pixels=True))
    ):
        try:
            volume = candidate.volume(table)
        except InputError as error:
            yield candidate.found.unanswered(error)
        else:
            yield volume
    yield from empty_folders(paths)


def group_series(
    inputs: Sequence[Path], files: Iterable[InputFile], new_grouper: Callable[[], SeriesGrouper]
) -> Iterator[Candidate | None]:
    """What the files under ``inputs`` are. None follows each file, as a grouper may hold many back."""
    folders = {path for path in inputs if os.path.isdir(path)}  # noqa: PTH112
    named = new_grouper()
    walking: dict[Path, SeriesGrouper] = {}
    for found in files:
        # The walk is depth first, so a folder that it has left is complete.
        for folder in [folder for folder in reversed(walking) if folder not in found.path.parents]:
            yield from walking.pop(folder).close()
        walked = not found.named or found.path.parent in folders
        yield from (walking.setdefault(found.path.parent, new_grouper()) if walked else named).add(found)
        yield None
    for grouper in (*reversed(walking.values()), named):
        yield from grouper.close()


def as_volume(item: object) -> Volume:
    """A volume or one of its slices, an image from ``radedge.read``, or an array.

    An array is uint8 or uint16, H×W or slices×H×W. It is not copied until a slice is decoded.
    """
    if isinstance(item, Volume):
        return item
    if isinstance(item, Slice):
        return item.volume.part([item.index])
    if isinstance(item, Frames | ImageFrame) and item.image:
        with reading(item.source):
            return item.image.volume(item.source, item.index if isinstance(item, ImageFrame) else None)
    if isinstance(item, Frames | Frame):
        raise WrongKindError(
            f"{item.source}: this is ultrasound, not tomosynthesis. Give it to `radedge classify`, or to "
            "an ultrasound model."
        )
    if isinstance(item, list) and item and isinstance(item[0], Slice):
        raise InputError(f"{item[0].volume.source}: these are some slices. Give the volume, or one slice.")
    if isinstance(item, np.ndarray):
        return _from_array(item)
    if isinstance(item, str | os.PathLike):
        raise InputError(f"{item} is a path, not a volume. Open it with radedge.read().")
    raise InputError(
        f"the input is of type {type(item).__name__}, not a volume. Give what radedge.read() returns, or a "
        "NumPy array."
    )


def _from_array(array: NDArray[Any]) -> Volume:
    found = f"the array is {array.dtype} of shape {array.shape}"
    if array.dtype.kind != "u" or array.itemsize > 2 or array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{found}, not uint8 or uint16 of H×W or slices×H×W. Convert it.")
    if array.ndim == 3 and array.shape[2] <= _MAX_CHANNELS:
        raise InputError(
            f"{found}, which could be a colour picture. Give one channel as H×W, or put the slices first."
        )
    if array.ndim == 3 and 3 * array.shape[2] <= 2 * min(array.shape[:2]):
        raise InputError(
            f"{found}, which looks like H×W×slices. Put the slices first: numpy.moveaxis(array, 2, 0)."
        )
    slices = array if array.ndim == 3 else array[None]
    with reading(f"the array of shape {array.shape}"):
        check_volume(len(slices), slices.shape[2], slices.shape[1])
    return plain_volume(None, len(slices), lambda index: np.array(slices[index], np.uint16, order="C"))
