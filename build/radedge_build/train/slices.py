"""Decoding the slices that the marks choose, once, before training starts."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from radedge.core.contrast import is_blank, span_of, stretch
from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError
from radedge.pipelines.dbt.search import needs_turning
from radedge.readers import read_volume
from radedge_build.train.loop import batches
from radedge_build.train.marks import Mark

T = TypeVar("T")

Chooser = Callable[[Sequence[Mark]], set[int]]
"""Takes all the marks of a volume, and gives slices."""
Maker = Callable[[Pixels, int, Sequence[Mark]], T]
"""Takes a stretched slice, its index, and all the marks of its volume."""


def from_slices(marks: Sequence[Mark], choose: Chooser, make: Maker[T]) -> list[T]:
    by_file = defaultdict(list)
    for mark in marks:
        by_file[os.path.realpath(mark.path)].append(mark)
    made = batches(
        list(by_file.values()), lambda own: list(_from_file(own, choose(own), make)), 4, "decoding"
    )
    return [item for batch in made for items in batch for item in items]


def _from_file(marks: Sequence[Mark], chosen: set[int], make: Maker[T]) -> Iterator[T]:
    first = marks[0]
    try:
        volume, turned = read_volume(first.path), False
        if first.view_side:  # As the runtime decides it.
            sound = (
                values for values in map(volume.decode, range(len(volume))) if not is_blank(span_of(values))
            )
            turned = (values := next(sound, None)) is not None and needs_turning(values, first.view_side)
        for index in sorted(chosen):
            values = volume.decode(index)
            blank = is_blank(span_of(values))
            for mark in (mark for mark in marks if mark.slice == index):
                _check(mark, Box.whole(values.shape), blank=blank)
            if not blank:
                yield make(stretch(values[::-1, ::-1] if turned else values), index, marks)
    except InputError as error:
        raise UsageError(f"{first.where}: {error}") from None


def _check(mark: Mark, whole: Box, *, blank: bool) -> None:
    if blank:
        raise UsageError(f"{mark.where}: its slice of {mark.path} is blank. Check the export, or the row.")
    # Real boxes may overhang an edge a little.
    if mark.box and not (
        0 <= mark.box.x0 + mark.box.x1 < 2 * whole.x1 and 0 <= mark.box.y0 + mark.box.y1 < 2 * whole.y1
    ):
        raise UsageError(
            f"{mark.where}: the box lies outside the {whole.x1}×{whole.y1} slice. Give it in pixels."
        )
