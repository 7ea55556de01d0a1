"""The picture of a finding: the lesion in its slice, and the parts of it that look like prototypes."""

from __future__ import annotations

from PIL import Image, ImageDraw

from radedge.findings import Finding, Prototype, Screening
from radedge.frames import Pixels
from radedge.geometry import Box
from radedge.outputs.drawing import (
    ANALYSED,
    BACKGROUND,
    MARGIN,
    MUTED,
    ROI,
    TEXT,
    Panel,
    colour_of,
    footer,
    verdict,
    with_notice,
)
from radedge.outputs.lettering import font

_ROWS, _TILE, _GAP, _TOP = 3, 180, 12, 150
_SLICE = (460, _ROWS * (_TILE + _GAP) - _GAP)
_HEADINGS = ("In this lesion,", "this part", "looks like that prototype,", "from this training crop")
_LEFTS = [_SLICE[0] + 2 * MARGIN + column * (_TILE + _GAP) for column in range(len(_HEADINGS) + 1)]
_SIZE = (_LEFTS[-1] + 190 + MARGIN, _TOP + _SLICE[1] + 72)


def draw_finding(pixels: Pixels, result: Screening, number: int, *, first: int = 0) -> Image.Image:
    """``pixels`` is the finding's slice, as stored. It is drawn as the models saw it, like the crop.

    ``first`` is the number that the caption gives to the first slice.
    """
    finding = result.findings[number]
    canvas = Image.new("RGB", _SIZE, BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    verdict(pen, finding, _LEFTS[2], _SIZE[0] - MARGIN)
    rank = f"Finding {number + 1} of {len(result.findings)}, detection score {finding.score:.2f}"
    pen.text((MARGIN, 96), rank, MUTED, font(16), "lm")

    box = result.as_seen(finding.box)
    panel = Panel(
        Image.fromarray(pixels[::-1, ::-1] if result.turned else pixels), Box.whole(result.shape), _SLICE
    )
    room = max(result.shape) // 140  # So that the line does not hide a small lesion.
    panel.outline((box.x0 - room, box.y0 - room, box.x1 + room, box.y1 + room), ANALYSED, 2)
    panel.paste(canvas, MARGIN, _TOP)
    counted = f"Slice {finding.slice + first} of {result.slices}, counting from {first}"
    place = counted if result.slices > 1 else "The slice"
    for x, heading in zip(
        (MARGIN, *_LEFTS), (place + ", turned by 180°" * result.turned, *_HEADINGS), strict=False
    ):
        pen.text((x, _TOP - 16), heading, TEXT, font(15), "lm")

    for row, prototype in enumerate(finding.prototypes[:_ROWS]):
        _comparison(canvas, pen, finding, prototype, _TOP + row * (_TILE + _GAP))
    shown = sum(prototype.similarity * prototype.weight for prototype in finding.prototypes[:_ROWS])
    total = (
        f"These give {shown:+.2f} to {finding.label[:28]}, and all prototypes {finding.logits.max():+.2f}."
    )
    pen.text(
        (_LEFTS[0], _TOP + _SLICE[1] + 20),
        f"{total} Each map is scaled to its own range.",
        MUTED,
        font(15),
        "lm",
    )
    footer(pen, _SIZE[1] - 22, result.provenance)
    return with_notice(canvas, result.provenance)


def _comparison(
    canvas: Image.Image, pen: ImageDraw.ImageDraw, finding: Finding, prototype: Prototype, y: int
) -> None:
    crop, tile = Image.fromarray(finding.crop), (_TILE, _TILE)
    whole, similarity = Box(0, 0, *crop.size), finding.similarity_maps[prototype.id]
    panels = [Panel(crop, whole, tile), Panel(crop, prototype.crop_box, tile)]
    panels[0].overlay(similarity - similarity.min(), whole)
    panels[0].outline(prototype.crop_box, ROI, 2)
    if example := prototype.example:
        source = Image.fromarray(example.pixels)
        panels += [Panel(source, example.box, tile), Panel(source, whole, tile)]
        panels[-1].outline(example.box, ROI, 2)
    else:
        pen.text(
            (_LEFTS[2], y + _TILE // 2), "The bundle was built without --prototypes.", MUTED, font(15), "lm"
        )
    for panel, x in zip(panels, _LEFTS, strict=False):
        panel.paste(canvas, x, y)

    left, right = _LEFTS[-1] + 8, _SIZE[0] - MARGIN
    pen.text((left, y + 24), f"Prototype {prototype.id}", TEXT, font(18), "lm")
    pen.text((left, y + 48), prototype.label[:20], colour_of(prototype.label), font(18), "lm")
    terms = {
        "similarity": f"{prototype.similarity:.2f}",
        "x weight": f"{prototype.weight:+.2f}",
        f"= for {finding.label[:10]}": f"{prototype.similarity * prototype.weight:+.2f}",
    }
    for line, (name, value) in enumerate(terms.items()):
        pen.text((left, y + 92 + 26 * line), name, MUTED, font(16), "lm")
        pen.text((right, y + 92 + 26 * line), value, TEXT, font(16), "rm")
