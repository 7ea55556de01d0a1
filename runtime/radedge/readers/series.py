"""Join single-slice files into a volume, unless anything suggests that it is not whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, NamedTuple

from radedge.errors import InputError, WrongKindError
from radedge.readers.discovery import Found
from radedge.readers.faults import check_volume
from radedge.volumes import Volume

if TYPE_CHECKING:
    from radedge.readers.dicom.tomosynthesis import Stack

_AGAIN = "Copy or export the whole series again."


class Member(NamedTuple):
    found: Found
    series: str
    number: int | None
    depth: float | None
    expected: int | None
    """How many files the header says there are."""
    stack: Stack | InputError
    refusal: WrongKindError | None
    """Set if the header does not mention tomosynthesis, so that only its neighbours can show it."""


def ordered(members: list[Member]) -> list[Member]:
    if _depths(members):
        return sorted(members, key=lambda each: each.depth or 0)
    return sorted(members, key=lambda each: (each.number is None, each.number or 0))


def join(members: list[Member], taken: set[int], unread: Path | None) -> Volume:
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
        if not members[0].found.named:  # Whoever names one slice means just that.
            _check_count(members, unread)
        return first.volume()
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
    note = _check_count(members, unread)
    return stack_up(stacks, note)


def stack_up(stacks: Sequence[Stack], *notes: str) -> Volume:
    layers = tuple(layer for stack in stacks for layer in stack.layers)
    return replace(stacks[0], layers=layers, depths=tuple(range(len(layers))), notes=notes).volume()


def _depths(members: list[Member]) -> list[float]:
    """Empty unless they can order the slices. Some scanners give every slice one position."""
    depths = [each.depth for each in members if each.depth is not None]
    return depths if len(depths) == len(members) and len(set(depths)) > 1 else []


def _check_distinct(members: list[Member]) -> None:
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


def _check_spacing(members: list[Member]) -> None:
    steps = [after - before for before, after in pairwise(_depths(members))]
    usual = median_low(steps or [0])
    for index, step in enumerate(steps, 1):
        if step > 1.5 * usual:
            raise InputError(
                f"frame {index} of the series is missing: the slices around it are {step:g} mm apart, "
                f"and others {usual:g} mm. {_AGAIN}"
            )


def _check_numbers(members: list[Member], taken: set[int]) -> None:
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


def _check_count(members: list[Member], unread: Path | None) -> str:
    """Returns a note on how far the count can be trusted."""
    count, expected = len(members), max(each.expected or 0 for each in members)
    if count < expected:
        raise InputError(
            f"the series has {count} of its {expected} slices, so frame {count} is missing. {_AGAIN}"
        )
    note = f"The volume was joined from {count} files, one for each slice."
    if count == expected:
        return note
    if unread:
        raise InputError(
            f"{unread} cannot be read, and may be a slice of this series. Copy it again, or move it away."
        )
    return f"{note} Their headers give no total, so slices missing from either end may go unnoticed."
