"""Screening one volume into its line, its pictures and its DICOM objects."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING, Any

from PIL import Image

from radedge.dbt.model import DbtModel
from radedge.errors import InputError
from radedge.findings import Screening
from radedge.outputs.explanations import Explanations
from radedge.outputs.finding_picture import draw_finding
from radedge.results import Unanswered
from radedge.running.feed import feed
from radedge.volumes import DECODERS, Slice, Volume

if TYPE_CHECKING:
    from radedge.outputs.dicom.writer import DicomWriter


def screen_volume(
    model: DbtModel,
    source: str,
    read: Callable[[], Volume],
    folder: Explanations,
    progress: Callable[[int], None],
    dicom: DicomWriter | None = None,
) -> dict[str, Any]:
    """``progress`` is told of further slices, and given 0 for any other sign of life."""
    try:
        volume = read()
        result = model(volume, progress)
        names, captures = _paint(folder, volume, result, dicom.captures if dicom else 0, progress)
        objects = dicom.add_screening(result, volume, captures) if dicom else {}
    except InputError as error:
        return Unanswered(source, None, "failed", str(error)).to_dict()
    return result.to_dict() | ({"pictures": names} if folder.pictures else {}) | objects


def _paint(
    folder: Explanations, volume: Volume, result: Screening, most: int, progress: Callable[[int], None]
) -> tuple[list[str], list[Image.Image]]:
    """The pictures' names, and the ``most`` best findings as drawn for a DICOM viewer."""
    names = [folder.picture_name(result.source, number) for number in range(len(result.findings))]
    captures: dict[int, Image.Image] = {}
    order = sorted(
        range(len(names))[: None if folder.pictures else most],
        key=lambda number: result.findings[number].slice,
    )
    by_slice = {index: list(own) for index, own in groupby(order, lambda n: result.findings[n].slice)}

    def paint(item: Slice, position: int) -> None:
        pixels = volume.display(item.index)  # Decoded again, so that no volume is held in memory.
        for number in by_slice[item.index]:
            if folder.pictures:
                folder.add_picture(names[number], draw_finding(pixels, result, number))
            if number < most:
                captures[number] = draw_finding(pixels, result, number, first=1)
            progress(0)

    for _ in feed([volume[index] for index in by_slice], paint, DECODERS):
        pass
    return names, [captures[number] for number in sorted(captures)]
