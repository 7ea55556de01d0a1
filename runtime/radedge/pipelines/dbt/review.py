"""What a reader gets for a volume: its files, and what the worklist is told about it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from radedge.core.findings import REASONS, Screening
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size
from radedge.core.results import Line
from radedge.core.volumes import DECODERS, Slice, Volume
from radedge.errors import InputError
from radedge.outputs.drawing import view_name
from radedge.outputs.writer import Writer, url_of
from radedge.pipelines.base import Job, Progress
from radedge.pipelines.dbt.pictures import draw_finding

CAPTURES = 10  # So many of the best findings get a DICOM picture. Each is 3.7 MB.
_PLAUSIBLE_MM = (0.01, 1)  # Exports write a spacing of 1 where they know none.
_GRID = 8  # Pixels of a preview. The breast's outline is no sharper than this.


def locate(job: Job, volume: Volume, result: Screening) -> Line:
    """The keys of a line that help a reader to find a lesion in the patient, and in the archive."""
    keys: Line = {"laterality": volume.laterality} if volume.laterality else {}
    if not volume.headers:
        return keys
    from radedge.readers.dicom import placement

    spacing = placement.Groups(volume.headers[0].dataset).numbers(0, "PixelMeasuresSequence", "PixelSpacing")
    if len(spacing) == 2 and all(_PLAUSIBLE_MM[0] <= each < _PLAUSIBLE_MM[1] for each in spacing):
        keys["spacing"] = spacing
    if len(job.files) > 1:
        keys["slice_files"] = {
            str(index): {
                "name": os.path.relpath(job.files[index], Path(job.source).parent),
                "instance": placement.instance(volume.headers[index].dataset),
            }
            for index in sorted({finding.slice for finding in result.findings})
        }
    return keys


def write_files(writer: Writer, job: Job, volume: Volume, result: Screening, progress: Progress) -> Line:
    """Gives the keys that the line gains. Each finding is drawn once, and few slices are decoded again."""
    from radedge.execution.stream import feed
    from radedge.pipelines.dbt.previews import around, decode_preview

    keys, count = locate(job, volume, result), len(result.findings)
    view = view_name(job.view or volume.identity.view, volume.laterality)
    captured = min(count, CAPTURES) if writer.dicom else 0
    by_slice = defaultdict(list)
    for number in range(count if writer.pictures else captured):
        by_slice[result.findings[number].slice].append(number)
    shown = around(by_slice, volume.depths) if writer.review else []
    names: dict[int, str] = {}
    captures: dict[int, Image.Image] = {}

    def draw(item: Slice, position: int) -> Box:
        if (pixels := result.previews.get(item.index)) is None:
            pixels = decode_preview(volume, item.index)
        if writer.review:
            writer.add_for_review(job.source, item.index, Image.fromarray(pixels))
        for number in by_slice.get(item.index, ()):
            picture = draw_finding(pixels, result, number, view, keys.get("spacing"))
            if number < captured:
                captures[number] = picture
            if writer.pictures:
                names[number] = writer.add_picture(job.source, picture, number)
        progress(0)
        return _breast(pixels, result.shape)

    if shown:
        runs = groupby(enumerate(shown), lambda pair: volume.depths[pair[1]] - pair[0])
        keys["review"] = {
            "stem": writer.review_stem(job.source),
            "runs": [[index for _, index in run] for _, run in runs],
            "area": list(Box.whole(result.shape)),
        }
    try:
        breasts = list(feed([volume[index] for index in shown or sorted(by_slice)], draw, DECODERS))
        if writer.dicom:
            from radedge.pipelines.dbt.dicom import objects

            pictures = [captures[number] for number in range(captured)]
            keys |= writer.add_dicom(
                job.source, volume.headers, partial(objects, writer, result, volume, pictures)
            )
    except InputError:
        writer.remove([keys | {"pictures": list(names.values())}])
        raise
    if shown:
        keys["review"]["tissue"] = list(reduce(Box.joined, breasts))
    return keys | ({"pictures": [names[number] for number in range(count)]} if writer.pictures else {})


def details_of(line: Line, order: Sequence[int], suspicions: Sequence[float]) -> dict[str, Any]:
    """``order`` has the findings' places, most suspicious first."""
    pictures, strided = dict(enumerate(line.get("pictures", ()))), line.get("stride", 1) > 1
    return {
        "findings": [_card(n, line["findings"][n], suspicions[n], pictures.get(n)) for n in order],
        "files": line.get("slice_files") or None,
        "stride": line["stride"] if strided else None,
        "searched": line.get("searched") if strided else None,
        **{
            key: line.get(key) or None
            for key in ("slices", "region", "truncated", "turned", "spacing", "review")
        },
    }


def _card(place: int, finding: Line, suspicion: float, picture: str | None) -> list[Any]:
    """A list, since keys would double the page. ``findingOf`` in results.js names the items."""
    reasons = sorted(finding["prototypes"], key=lambda each: -each["similarity"] * each["weight"])[:REASONS]
    label = finding["label"]
    logit = dict(zip(finding["probabilities"], finding["logits"], strict=True)).get(label, 0)
    rest = logit - sum(each["similarity"] * each["weight"] for each in reasons)
    prototypes = [
        [each["id"], each["class"], round(each["similarity"], 3), round(each["weight"], 3)]
        for each in reasons
    ]
    numbers = (
        round(value, 4) for value in (finding["probabilities"].get(label, 0), finding["score"], suspicion)
    )
    where = finding["slice"], finding["slice_range"], finding["box"]
    seen_as = [finding["detector_class"]] if "detector_class" in finding else []
    return [place + 1, label, *numbers, *where, prototypes, round(rest, 3), url_of(picture), *seen_as]


def _breast(pixels: Pixels, shape: Size) -> Box:
    """In stored pixels, around all that is not black, so that the worklist can fill its room with it."""
    lit = pixels[::_GRID, ::_GRID] > 0
    if not lit.any():
        return Box.whole(shape)
    step = _GRID * shape[0] / len(pixels)
    (x0, x1), (y0, y1) = (np.flatnonzero(lit.any(axis=axis))[[0, -1]] for axis in (0, 1))
    return Box(*(round(step * end) for end in (x0 - 2, y0 - 2, x1 + 3, y1 + 3))).within(shape)
