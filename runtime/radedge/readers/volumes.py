"""Find the tomosynthesis volumes among files and folders."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import Frame
from radedge.core.results import Unanswered
from radedge.core.volumes import Identity, Slice, Volume
from radedge.errors import InputError, UsageError, WrongKindError
from radedge.readers.faults import VOLUME_REMEDY, check_volume, reading
from radedge.readers.files import InputFile, discover, empty_folders, frames_of, open_file
from radedge.readers.images import Frames, ImageFile, ImageFrame, image_volume, plain_volume
from radedge.readers.series import Candidate, SeriesGrouper, stack_up
from radedge.readers.tables import read_table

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
    pool = SeriesGrouper()
    outcomes = [each for path in given for each in pool.add(InputFile(Path(path), True))]
    volumes = [outcome.volume() for outcome in (*outcomes, *pool.close())]
    if len(volumes) > 1:
        raise WrongKindError(f"{source}: these files hold {len(volumes)} volumes. Give the files of one.")
    return volumes[0]


def series_in_folder(source: str) -> Volume | None:
    """The volume whose slices lie directly in a folder, or None if no slice does."""
    with reading(source):
        paths = sorted(Path(source).iterdir())
    pool = SeriesGrouper()
    for path in paths:
        pool.add(InputFile(path, False))
    series = [each for each in pool.close() if not isinstance(each.result, WrongKindError)]
    if len(series) > 1:
        raise WrongKindError(
            f"{source}: this is a folder of {len(series)} tomosynthesis series. Give the files of one to "
            "radedge.readers.read_volume(), or the folder to `radedge screen`."
        )
    return series[0].volume() if series else None


def reopen(files: Sequence[str]) -> Volume:
    """A volume that ``group_series`` gave, from its files in order. What it checked is not checked again."""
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
    for outcome in filter(None, group_series(paths, discover(paths), SeriesGrouper)):
        try:
            volume = outcome.volume(table)
        except InputError as error:
            yield outcome.found.unanswered(error)
        else:
            yield volume
    yield from empty_folders(paths)


def group_series(
    inputs: Sequence[Path], files: Iterable[InputFile], new_pool: Callable[[], SeriesGrouper]
) -> Iterator[Candidate | None]:
    """What the files under ``inputs`` are. None follows each file, as a pool may hold many back."""
    folders = {path for path in inputs if os.path.isdir(path)}  # noqa: PTH112
    named = new_pool()
    walking: dict[Path, SeriesGrouper] = {}
    for found in files:
        # The walk is depth first, so a folder that it has left is complete.
        for folder in [folder for folder in reversed(walking) if folder not in found.path.parents]:
            yield from walking.pop(folder).close()
        walked = not found.named or found.path.parent in folders
        yield from (walking.setdefault(found.path.parent, new_pool()) if walked else named).add(found)
        yield None
    for pool in (*reversed(walking.values()), named):
        yield from pool.close()


_MAX_CHANNELS = 4


def as_volume(item: object) -> Volume:
    """A volume or one of its slices, an image from ``radedge.read``, or an array.

    An array is uint8 or uint16, H×W or slices×H×W. It is not copied until a slice is decoded.
    """
    if isinstance(item, Volume):
        return item
    if isinstance(item, Slice):
        return _alone(item.volume, item.index)
    if isinstance(item, Frames | ImageFrame) and item.image:
        with reading(item.source):
            pages = [item.index] if isinstance(item, ImageFrame) else range(len(item))
            return image_volume(item.source, item.image, pages)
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


def _alone(volume: Volume, index: int) -> Volume:
    return replace(
        volume,
        depths=(0,),
        decode=lambda _: volume.decode(index),
        display=lambda _: volume.display(index),
        codestreams=None,
    )


def _from_array(array: NDArray[Any]) -> Volume:
    found = f"the array is {array.dtype} of shape {array.shape}"
    if array.dtype.kind != "u" or array.itemsize > 2 or array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{found}, not uint8 or uint16 of H×W or slices×H×W. Convert it.")
    if array.ndim == 3 and array.shape[2] <= _MAX_CHANNELS:
        raise InputError(
            f"{found}, which could be a colour picture. Give one channel as H×W, or put the slices first."
        )
    slices = array if array.ndim == 3 else array[None]
    with reading(f"the array of shape {array.shape}"):
        check_volume(len(slices), slices.shape[2], slices.shape[1])
    return plain_volume(None, len(slices), lambda index: np.array(slices[index], np.uint16, order="C"))


def read(path: str | os.PathLike[str]) -> Frames | Volume:
    """The frames of an image or an ultrasound DICOM file, or the volume in tomosynthesis DICOM.

    A folder that holds one tomosynthesis series, stored one file per slice, is a volume too. Only
    headers are read until a frame is decoded. Raises ``WrongKindError`` for a file of another kind,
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


Tail = tuple[str, ...]

_PATH_COLUMNS = ("descriptive_path", "classic_path")
_COLLECTION = "Breast-Cancer-Screening-DBT"
_FROM_PATIENT = 4  # patient, study, series, file
_FROM_SERIES = 2


@dataclass(frozen=True)
class FilePaths:
    source: str
    tails: dict[Tail, set[Identity]] = field(repr=False)

    @classmethod
    def read(cls, csv_path: str | os.PathLike[str]) -> FilePaths:
        """Needs PatientID, StudyUID, View, and descriptive_path or classic_path. Raises ``UsageError``."""
        tails: defaultdict[Tail, set[Identity]] = defaultdict(set)
        for row in read_table(csv_path, ("PatientID", "StudyUID", "View"), optional=_PATH_COLUMNS):
            identity = Identity(row["PatientID"], row["StudyUID"], row["View"].lower())
            if not identity.view.startswith(("l", "r")):
                raise row.error("View", "it names no side. Write views like lcc or rmlo.")
            for column in _PATH_COLUMNS:
                if parts := _parts(row[column]):
                    for tail in _telling_tails(parts):
                        tails[tail].add(identity)
        if not tails:
            raise UsageError(
                f"{csv_path}: the table has no paths. Fill in a column named {' or '.join(_PATH_COLUMNS)}."
            )
        return cls(os.fspath(csv_path), dict(tails))

    def apply(self, volume: Volume) -> Volume:
        """The volume with the table's IDs, view and side; or with a note, if its file is not listed.

        A relative ``source`` is taken from the working folder. Raises ``InputError`` if rows that
        disagree match it equally well.
        """
        matches = self._matches(volume.source) if volume.source else set()
        if len(matches) > 1:
            rows = " and ".join("/".join(each) for each in sorted(matches)[:2])
            raise InputError(
                f"{volume.source}: it matches {len(matches)} rows of {self.source}, such as {rows}. "
                "Give longer paths in the table, or remove the wrong rows."
            )
        if not matches:
            note = "The file is not in the file-paths table; IDs and view come from its header, if any."
            return replace(volume, notes=(*volume.notes, note))
        (identity,) = matches
        return replace(volume, identity=identity, laterality=identity.view[0].upper())

    def identity_of(self, source: str) -> Identity | None:
        """If one row matches. The file is not opened."""
        return matches.pop() if len(matches := self._matches(source)) == 1 else None

    def locate(self, root: Path) -> dict[Identity, list[Path]]:
        """The files under ``root`` that each match one row. None is opened."""
        files = defaultdict(list)
        for found in discover([root]):
            if identity := self.identity_of(str(found.path)):
                files[identity].append(found.path)
        return dict(files)

    def _matches(self, source: str) -> set[Identity]:
        """The rows with the longest tail of the path, as it was given or with its links followed."""
        paths = [_parts(os.path.abspath(source)), _parts(os.path.realpath(source))]  # noqa: PTH100
        for length in range(max(map(len, paths)), 0, -1):
            tails = [parts[-length:] for parts in paths if len(parts) >= length]
            if matches := {each for tail in tails for each in self.tails.get(tail, ())}:
                return matches
        return set()


def _parts(path: str) -> Tail:
    # The downloader writes "-NA" into a folder's name where a description is empty.
    parts = re.split(r"[/\\]", re.sub(r"-NA(?=[-/\\])", "", path))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _telling_tails(parts: Tail) -> set[Tail]:
    """The folders above the patient's may be renamed. Only in BCS-DBT does a series' folder name it alone."""
    return {parts, parts[-_FROM_PATIENT:], parts[-_FROM_SERIES:] if _COLLECTION in parts else parts}
