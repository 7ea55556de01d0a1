"""Screening one volume into its line and its pictures."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import Any

from radedge.dbt.model import DbtModel
from radedge.errors import InputError
from radedge.findings import Screening
from radedge.outputs.explanations import Explanations
from radedge.outputs.finding_picture import draw_finding
from radedge.results import Unanswered
from radedge.running.feed import feed
from radedge.volumes import DECODERS, Slice, Volume


def screen_volume(
    model: DbtModel,
    source: str,
    read: Callable[[], Volume],
    folder: Explanations,
    progress: Callable[[int], None],
) -> dict[str, Any]:
    """``progress`` is told of further slices, and given 0 for any other sign of life."""
    try:
        volume = read()
        result = model(volume, progress)
        pictures = {"pictures": _paint(folder, volume, result, progress)} if folder.pictures else {}
    except InputError as error:
        return Unanswered(source, None, "failed", str(error)).to_dict()
    return result.to_dict() | pictures


def _paint(
    folder: Explanations, volume: Volume, result: Screening, progress: Callable[[int], None]
) -> list[str]:
    names = [folder.picture_name(result.source, number) for number in range(len(result.findings))]
    order = sorted(range(len(names)), key=lambda number: result.findings[number].slice)
    by_slice = {index: list(own) for index, own in groupby(order, lambda n: result.findings[n].slice)}

    def paint(item: Slice, position: int) -> None:
        pixels = volume.display(item.index)  # Decoded again, so that no volume is held in memory.
        for number in by_slice[item.index]:
            folder.add_picture(names[number], draw_finding(pixels, result, number))
            progress(0)

    for _ in feed([volume[index] for index in by_slice], paint, DECODERS):
        pass
    return names
