"""Sort files that lie together into volumes, holding back single slices until all have been seen."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from radedge.errors import InputError, WrongKindError
from radedge.readers.discovery import Found
from radedge.readers.faults import damaged, reading
from radedge.readers.files import open_file
from radedge.readers.grey import image_volume
from radedge.readers.images import ImageFile
from radedge.readers.kinds import DICOM_SUFFIXES, VOLUME_REMEDY, identify
from radedge.readers.series import Member, join, ordered
from radedge.volumes import Volume

if TYPE_CHECKING:
    from radedge.readers.dicom.header import Header
    from radedge.readers.file_paths import FilePaths

# Two positions could be a mammogram and its retake.
_FEWEST_UNMARKED = 3


class Outcome(NamedTuple):
    found: Found
    result: Volume | InputError
    members: tuple[Path, ...] = ()
    """The files of a series, in order."""

    def volume(self, table: FilePaths | None = None) -> Volume:
        """Raises the ``InputError`` if it is none."""
        if isinstance(self.result, InputError):
            raise self.result
        return table.apply(self.result) if table else self.result


class Pool:
    """The files of one folder, or those that were named together."""

    def __init__(self) -> None:
        self._groups: defaultdict[object, list[Member]] = defaultdict(list)
        self._numbers: defaultdict[str, set[int]] = defaultdict(set)
        """The Instance Numbers seen in each series, whatever the kind of file."""
        self._unread: list[Path] = []
        self._cut: dict[str, Path] = {}
        """By series, a file that ends before its pixels, and so perhaps before its view."""

    def add(self, found: Found) -> list[Outcome]:
        """What the file is, or nothing if that depends on the others."""
        if found.error:
            return [Outcome(found, found.error)]
        source, file = str(found.path), None
        try:
            with reading(source):
                file = open_file(source, VOLUME_REMEDY)
                if isinstance(file, ImageFile):
                    return [Outcome(found, image_volume(source, file, range(file.pages)))]
                return self._add_dicom(found, file)
        except InputError as error:
            if file is None or not (isinstance(file, ImageFile) or _names_series(file)):
                self._unread.append(found.path)
            return [Outcome(found, error)]

    def close(self) -> Iterator[Outcome]:
        for members in self._groups.values():
            refusals = [Outcome(each.found, each.refusal) for each in members if each.refusal]
            if len(refusals) == len(members) and len({each.depth for each in members}) < _FEWEST_UNMARKED:
                yield from refusals
                continue
            members = ordered(members)
            first, paths = members[0].found, tuple(each.found.path for each in members)
            try:
                with reading(str(first.path)):
                    volume = join(members, self._numbers[members[0].series], self._suspect(members))
            except InputError as error:
                yield Outcome(first, error, paths)
            else:
                yield Outcome(first, volume, paths)

    def _add_dicom(self, found: Found, header: Header) -> list[Outcome]:
        from radedge.readers.dicom import breast, placement, tomosynthesis

        source, dataset = str(found.path), header.dataset
        series, number = placement.series(dataset), placement.instance(dataset)
        if number is not None:
            self._numbers[series].add(number)
        if header.pixel_data is None and not _names_series(header):
            raise damaged("the DICOM header is truncated")
        if header.pixel_data is None and breast.may_hold_slices(header):
            self._cut[series] = found.path
        kind = breast.kind_of(header)
        single = placement.is_single(dataset)
        depth = placement.Groups(dataset).depth(0) if single else None
        refusal = None
        if kind is not breast.Kind.SLICES:
            if kind is not breast.Kind.UNMARKED or depth is None:
                raise breast.refusal(header)
            refusal = WrongKindError(f"{source}: {breast.refusal(header)}")
        if not single:
            return [Outcome(found, tomosynthesis.read_stack(source, header).volume())]
        stack: tomosynthesis.Stack | InputError
        try:
            with reading(source):
                stack = tomosynthesis.read_stack(source, header)
        except InputError as error:
            stack = error
        member = Member(found, series, number, depth, placement.expected(dataset), stack, refusal)
        self._groups[placement.group(dataset)].append(member)
        return []

    def _suspect(self, members: list[Member]) -> Path | None:
        """A file that could not be read, and may have been one of these slices."""
        if members[0].series in self._cut:
            return self._cut[members[0].series]
        folders = {each.found.path.parent for each in members}
        patterns = {_pattern(each.found.path) for each in members}
        for path in self._unread:
            if path.parent in folders and not path.name.startswith(".") and not _is_folder(path):
                if _pattern(path) in patterns or path.suffix.lower() in DICOM_SUFFIXES:
                    return path
                with suppress(InputError, OSError):
                    if identify(path) == "DICOM":
                        return path
        return None


def _names_series(header: Header) -> bool:
    """Whether the header got far enough to show that the file is not a slice of some other series."""
    from radedge.readers.dicom import breast, placement

    return bool(placement.series(header.dataset)) or not breast.may_hold_slices(header)


def _is_folder(path: Path) -> bool:
    with suppress(OSError):
        return path.is_dir()
    return False


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)
