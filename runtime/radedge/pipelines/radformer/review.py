"""What a reader gets for an image or a clip: its picture, its DICOM objects, and plain frames to scroll."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.results import Classification, Line, Unanswered
from radedge.errors import InputError
from radedge.outputs.drawing import view_name
from radedge.outputs.writer import Writer
from radedge.pipelines.radformer.clips import shown_panes
from radedge.pipelines.radformer.pictures import draw, scan_only
from radedge.readers import Frames

if TYPE_CHECKING:
    from radedge.pipelines.radformer.model import RadFormerModel

_REACH = (2, 8)  # The fewest and the most frames on each side of the one that decides.
_SHARE = 16  # Between those, one for so many of the clip's, which keeps their cost a small part of the whole.
_LONGEST_SIDE = 1280


class Place(NamedTuple):
    """What is kept of each frame's result, in displayed pixels."""

    panes: tuple[Box, ...]
    roi: Box | None

    @classmethod
    def of(cls, result: Classification | Unanswered) -> Place:
        roi = None if isinstance(result, Unanswered) else (result.displayed or result).roi.box
        return cls(shown_panes(result), roi)


def write_files(
    model: RadFormerModel,
    writer: Writer,
    frames: Frames,
    lines: list[Line],
    places: Sequence[Place],
    decision: int,
    result: Classification | None,
) -> list[Line]:
    """Gives the lines with the names of what was written. With no ``result``, the decision runs again."""
    keys = _side_of(frames)
    frame, shown = frames[decision], _around(decision, lines) if writer.review else [decision]
    if writer.pictures or writer.dicom:
        try:
            decoded = {index: frames[index].decode() for index in shown}  # In order, as video needs.
            pixels = decoded[decision]
            result = result or model(replace(frame, panes=places[decision].panes, decode=lambda: pixels))
            if result.provenance.as_published:
                decoded = {index: frame.orientation.stored(each) for index, each in decoded.items()}
            picture = draw(decoded[decision], result, len(lines), side=view_name("", keys.get("laterality")))
            if writer.dicom:  # It may fail, and no picture must be left then.
                from radedge.pipelines.radformer.dicom import objects

                made = partial(objects, writer, result, picture, lines)
                keys |= writer.add_dicom(frame.source, frames.headers, made)
        except InputError as error:  # The file has changed meanwhile.
            writer.remove(lines)
            return [Unanswered.of(frame.source, error).to_dict()]
        if writer.pictures:
            keys["picture"] = writer.add_picture(frame.source, picture)
        if writer.review:
            aspect = (result.displayed or result).aspect
            lines[decision]["review"] = _write_frames(writer, decoded, lines, places) | {"aspect": aspect}
    return [line | keys if line["status"] == "ok" else line for line in lines]


def _side_of(frames: Frames) -> Line:
    if not frames.headers:
        return {}
    from radedge.readers.dicom.placement import laterality

    return {"laterality": side} if (side := laterality(frames.headers[0].dataset)) else {}


def _around(decision: int, lines: Sequence[Line]) -> list[int]:
    """Only frames with a verdict are shown. Any other may be a menu with a patient's name."""
    reach = min(max(len(lines) // _SHARE, _REACH[0]), _REACH[1])
    near = range(max(decision - reach, 0), min(decision + reach + 1, len(lines)))
    return [index for index in near if lines[index]["status"] == "ok"]


def _write_frames(
    writer: Writer, frames: Mapping[int, Pixels], lines: Sequence[Line], places: Sequence[Place]
) -> Line:
    source = lines[0]["source"]
    area = reduce(Box.joined, (pane for index in frames for pane in places[index].panes))
    factor = -(-max(area.width, area.height) // _LONGEST_SIDE)
    for index, pixels in frames.items():
        picture = scan_only(pixels, places[index].panes).crop(area)
        writer.add_for_review(source, index, picture.reduce(factor) if factor > 1 else picture)
    return {
        "stem": writer.review_stem(source),
        "runs": [list(frames)],
        "area": list(area),
        "labels": [lines[index]["label"] for index in frames],
        "boxes": [list(places[index].roi or ()) for index in frames],
    }
