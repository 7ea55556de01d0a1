"""Which slices are searched, when not all are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence


def waves(
    depths: Sequence[int], stride: int, done: Collection[int], leads_on: Callable[[int], bool]
) -> Iterator[list[int]]:
    """Lists of stored indices: every ``stride``-th by depth, then the neighbours of those that lead on.

    The caller puts each list into ``done``, with any other slice that it saw, before it asks for the next.
    """
    at_depth = {depth: index for index, depth in enumerate(depths)}
    wave = {index for index, depth in enumerate(depths) if depth % stride == 0}
    while wave:
        yield sorted(wave)
        beside = {depths[index] + way for index in done if leads_on(index) for way in (-1, 1)}
        wave = {at_depth[depth] for depth in beside if depth in at_depth and at_depth[depth] not in done}
