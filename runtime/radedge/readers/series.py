"""Join single-slice files into volumes that are whole, and name volumes by BCS-DBT's file-paths table."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, NamedTuple

from radedge.core.volumes import Identity, Volume
from radedge.errors import InputError, MachineError, UsageError, WrongKindError
from radedge.readers.faults import VOLUME_REMEDY, check_volume, damaged, reading
from radedge.readers.files import DICOM_SUFFIXES, InputFile, discover, identified, identify, open_file
from radedge.readers.images import ImageFile
from radedge.readers.tables import read_table

if TYPE_CHECKING:
    from radedge.readers.dicom.header import Header
    from radedge.readers.dicom.tomosynthesis import Stack

# How a note ends if nothing shows that a series is whole. Such a volume is never called clear.
UNCOUNTED = "so slices missing from either end may go unnoticed."
UNCONFIRMED = f"no total, {UNCOUNTED}"  # Nor does anything show that it is short.

_AGAIN = "Copy or export the whole series again."
# Two positions could be a mammogram and its retake.
_FEWEST_UNMARKED = 3

Tail = tuple[str, ...]

_PATH_COLUMNS = ("descriptive_path", "classic_path")
_COLLECTION = "Breast-Cancer-Screening-DBT"
_FROM_PATIENT = 4  # patient, study, series, file
_FROM_SERIES = 2


class SliceFile(NamedTuple):
    found: InputFile
    series: str
    number: int | None
    depth: float | None
    expected: int | None
    """How many files the header says there are."""
    thickness: float | None
    """Of the compressed breast, in millimetres."""
    slab: tuple[float, float]
    identity: Identity
    stack: Stack | InputError
    refusal: WrongKindError | None
    """Set if the header does not mention tomosynthesis, so that only its neighbours can show it."""


class Candidate(NamedTuple):
    found: InputFile
    result: Volume | InputError | MachineError
    members: tuple[Path, ...] = ()
    """The files of a series, in order."""

    def volume(self, table: FilePaths | None = None) -> Volume:
        """Raises the error if it is none."""
        if not isinstance(self.result, Volume):
            raise self.result
        return table.apply(self.result) if table else self.result


class SeriesGrouper:
    """Sorts the files of one folder, or those that were named together, into volumes.

    Without ``for_pixels``, its volumes keep no headers, and cut pixel data is not yet noticed.
    """

    def __init__(self, *, for_pixels: bool = False) -> None:
        self._for_pixels = for_pixels
        self._groups: defaultdict[object, list[SliceFile]] = defaultdict(list)
        self._numbers: defaultdict[str, set[int]] = defaultdict(set)
        """The Instance Numbers seen in each series, whatever the kind of file."""
        self._unread: list[Path] = []
        self._cut: dict[str, Path] = {}
        """By series, a file that ends before its pixels, and so perhaps before its view."""

    def add(self, found: InputFile) -> list[Candidate]:
        """What the file is, or nothing if that depends on the others."""
        if found.error:
            return [Candidate(found, found.error)]
        source, file = str(found.path), None
        try:
            with reading(source):
                file = open_file(source, VOLUME_REMEDY)
                if isinstance(file, ImageFile):
                    return [Candidate(found, file.volume(source))]
                return self._add_dicom(found, file)
        except InputError as error:
            if file is None or not (isinstance(file, ImageFile) or _names_series(file)):
                self._unread.append(found.path)
            return [Candidate(found, identified(error, file))]
        except MachineError:
            self._unread.append(found.path)
            raise

    def close(self) -> Iterator[Candidate]:
        suspects = _suspects(self._unread) if self._groups else {}
        for members in self._groups.values():
            refusals = [Candidate(each.found, each.refusal) for each in members if each.refusal]
            if len(refusals) == len(members) and len({each.depth for each in members}) < _FEWEST_UNMARKED:
                yield from refusals
                continue
            members = _ordered(members)
            first, paths = members[0].found, tuple(each.found.path for each in members)
            try:
                with reading(str(first.path)):
                    volume = _join(
                        members, self._numbers[members[0].series], self._suspect(members, suspects)
                    )
            except InputError as error:
                error.identity = members[0].identity
                yield Candidate(first, error, paths)
            else:
                yield Candidate(first, volume, paths)

    def _add_dicom(self, found: InputFile, header: Header) -> list[Candidate]:
        from radedge.readers.dicom import placement, tomosynthesis

        source, dataset = str(found.path), header.dataset
        series, number = placement.series(dataset), placement.instance(dataset)
        if number is not None:
            self._numbers[series].add(number)
        if header.pixel_data is None and not _names_series(header):
            raise damaged("the DICOM header is truncated")
        if header.pixel_data is None and tomosynthesis.may_hold_slices(header):
            self._cut[series] = found.path
        kind = tomosynthesis.kind_of(header)
        single = placement.is_single(dataset)
        depth = placement.Groups(dataset).depth(0) if single else None
        refusal = None
        if kind is not tomosynthesis.Kind.SLICES:
            if kind is not tomosynthesis.Kind.UNMARKED or depth is None:
                raise tomosynthesis.refusal(header)
            refusal = WrongKindError(f"{source}: {tomosynthesis.refusal(header)}")
        if not single:
            return [
                Candidate(
                    found, tomosynthesis.read_stack(source, header, for_pixels=self._for_pixels).volume()
                )
            ]
        stack: tomosynthesis.Stack | InputError
        try:
            with reading(source):
                stack = tomosynthesis.read_stack(source, header, for_pixels=self._for_pixels)
        except InputError as error:
            stack = error
        expected, identity = placement.expected(dataset), placement.identity(dataset)
        sizes = placement.thickness(dataset), placement.slab(dataset)
        member = SliceFile(found, series, number, depth, expected, *sizes, identity, stack, refusal)
        self._groups[placement.group(dataset)].append(member)
        return []

    def _suspect(self, members: list[SliceFile], suspects: dict[tuple[Path, str], Path]) -> Path | None:
        """A file that could not be read, and may have been one of these slices."""
        keys = (
            (each.found.path.parent, name) for each in members for name in ("", _pattern(each.found.path))
        )
        return self._cut.get(members[0].series) or next(filter(None, map(suspects.get, keys)), None)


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


def stack_up(stacks: Sequence[Stack], *notes: str) -> Volume:
    slices = tuple(each for stack in stacks for each in stack.slices)
    paddings = {stack.padding for stack in stacks} - {None}
    return replace(
        stacks[0],
        slices=slices,
        depths=tuple(range(len(slices))),
        notes=notes,
        padding=paddings.pop() if len(paddings) == 1 else None,
        files=tuple(file for stack in stacks for file in stack.files),
        headers=tuple(header for stack in stacks for header in stack.headers),
    ).volume()


def _ordered(members: list[SliceFile]) -> list[SliceFile]:
    if _depths(members):
        return sorted(members, key=lambda each: each.depth or 0)
    return sorted(members, key=lambda each: (each.number is None, each.number or 0))


def _join(members: list[SliceFile], taken: set[int], unread: Path | None) -> Volume:
    """``members`` are in order. ``taken`` has every Instance Number that the series was seen to use."""
    stacks = []
    for index, member in enumerate(members):
        if isinstance(member.stack, InputError):
            if len(members) == 1:
                raise InputError(str(member.stack).removeprefix(f"{member.found.path}: "))
            raise InputError(f"frame {index} of the series cannot be read: {member.stack}")
        stacks.append(member.stack)
    first = stacks[0]
    if len(members) == 1:
        if members[0].found.named:  # Whoever names one slice means just that.
            return first.volume()
        doubt = _check_count(members, unread)
        return replace(first, notes=(*first.notes, doubt) if doubt else first.notes).volume()
    check_volume(len(members), *first.size)
    for index, stack in enumerate(stacks):
        if stack.size != first.size:
            sizes = ["{}×{}".format(*each.size) for each in (stack, first)]
            raise InputError(
                f"frame {index} ({stack.source}) is {sizes[0]}, but frame 0 is {sizes[1]}. {_AGAIN}"
            )
    _check_distinct(members)
    _check_spacing(members)
    _check_numbers(members, taken)
    note = f"The volume was joined from {len(members)} files, one for each slice."
    return stack_up(stacks, f"{note} {_check_count(members, unread)}".rstrip())


def _depths(members: list[SliceFile]) -> list[float]:
    """Empty unless they can order the slices. Some scanners give every slice one position."""
    depths = [each.depth for each in members if each.depth is not None]
    return depths if len(depths) == len(members) and len(set(depths)) > 1 else []


def _check_distinct(members: list[SliceFile]) -> None:
    places = _depths(members) or [each.number for each in members if each.number is not None]
    if len(places) < len(members):
        raise InputError(
            "the slices have neither distinct positions nor Instance Numbers, so their order is unknown. "
            "Export the series with them, or as one file."
        )
    for index in range(1, len(places)):
        if places[index] == places[index - 1]:
            raise InputError(
                f"frame {index - 1} is duplicated: {members[index - 1].found.path} and "
                f"{members[index].found.path} have the same place in the series. Remove one."
            )


def _check_spacing(members: list[SliceFile]) -> None:
    steps = [after - before for before, after in pairwise(_depths(members))]
    usual = median_low(steps or [0])
    for index, step in enumerate(steps, 1):
        if step > 1.5 * usual:
            raise InputError(
                f"frame {index} of the series is missing: the slices around it are {step:g} mm apart, "
                f"and others {usual:g} mm. {_AGAIN}"
            )


def _check_numbers(members: list[SliceFile], taken: set[int]) -> None:
    numbers = sorted({each.number for each in members if each.number is not None})
    if len(numbers) < len(members):
        return
    low, high = numbers[0], numbers[-1]
    # Sparse numbers (10, 20, 30) are no gaps if positions vouch for the slices.
    if len(numbers) > 2 and _depths(members) and high - low >= 2 * len(numbers):
        return
    # Numbers that start far from 1 run on from another series. Those that start near it have lost some.
    start = 1 if 0 < low - 1 <= len(numbers) / 2 else low
    # Views may take turns at a series' numbers, but a lone gap is a slice whose header went astray.
    if len({after - before for before, after in pairwise(numbers)}) > 1:
        taken = {*numbers, *(number for number in taken if number < low)}
    missing = next((number for number in range(start, high) if number not in taken), None)
    if missing is not None:
        frame = sum(number < missing for number in numbers)
        if (members[0].number or 0) > (members[-1].number or 0):
            frame = len(numbers) - frame
        raise InputError(
            f"frame {frame} of the series is missing: no file has Instance Number {missing}. {_AGAIN}"
        )


def _check_count(members: list[SliceFile], unread: Path | None) -> str:
    """Returns a note if the slices cannot be shown to be all."""
    count, expected = len(members), max(each.expected or 0 for each in members)
    if count < expected:
        raise InputError(
            f"the series has {count} of its {expected} slices, so frame {count} is missing. {_AGAIN}"
        )
    if count == expected:
        return ""
    if unread:
        raise InputError(
            f"{unread} cannot be read, and may be a slice of this series. Copy it again, or move it away."
        )
    depths, thickness = _depths(members), max(each.thickness or 0 for each in members)
    thick, step = members[0].slab
    step = (depths[-1] - depths[0]) / (count - 1) if depths else step
    if not (step and thickness):
        return f"{'Their headers give' if count > 1 else 'Its header gives'} {UNCONFIRMED}"
    # Scanners reconstruct the whole thickness or a little more, and round it to a millimetre.
    span = step * (count - 1) + max(step, thick)
    if span > thickness - 1:
        return ""
    return f"Only {span:.3g} mm of a breast of {thickness:.3g} mm is at hand, {UNCOUNTED}"


def _suspects(unread: list[Path]) -> dict[tuple[Path, str], Path]:
    """By folder and pattern of name. The pattern is empty for DICOM, which may be a slice of any series."""
    suspects: dict[tuple[Path, str], Path] = {}
    for path in unread:
        if not path.name.startswith(".") and not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir may raise.)
            dicom = path.suffix.lower() in DICOM_SUFFIXES
            with suppress(InputError), reading(str(path)):
                dicom = dicom or identify(path) == "DICOM"
            suspects.setdefault((path.parent, "" if dicom else _pattern(path)), path)
    return suspects


def _names_series(header: Header) -> bool:
    """Whether the header got far enough to show that the file is not a slice of some other series."""
    from radedge.readers.dicom import placement, tomosynthesis

    return bool(placement.series(header.dataset)) or not tomosynthesis.may_hold_slices(header)


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _parts(path: str) -> Tail:
    # The downloader writes "-NA" into a folder's name where a description is empty.
    parts = re.split(r"[/\\]", re.sub(r"-NA(?=[-/\\])", "", path))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _telling_tails(parts: Tail) -> set[Tail]:
    """The folders above the patient's may be renamed. Only in BCS-DBT does a series' folder name it alone."""
    return {parts, parts[-_FROM_PATIENT:], parts[-_FROM_SERIES:] if _COLLECTION in parts else parts}
