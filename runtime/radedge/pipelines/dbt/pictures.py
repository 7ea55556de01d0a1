"""The picture of a finding: the lesion in its slice, and the parts of it that look like prototypes."""

from __future__ import annotations

from functools import lru_cache

from PIL import Image, ImageDraw

from radedge.core.findings import REASONS, Example, Finding, Prototype, Screening
from radedge.core.frames import Pixels
from radedge.core.geometry import Box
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
    write,
)

_TILE, _GAP, _TOP = 180, 12, 150
_SLICE = (460, REASONS * (_TILE + _GAP) - _GAP)
_HEADINGS = ("In this lesion,", "this part", "looks like that prototype,", "from this training crop")
_LEFTS = [_SLICE[0] + 2 * MARGIN + column * (_TILE + _GAP) for column in range(len(_HEADINGS) + 1)]
_SIZE = (_LEFTS[-1] + 190 + MARGIN, _TOP + _SLICE[1] + 72)


def draw_finding(pixels: Pixels, result: Screening, number: int) -> Image.Image:
    """``pixels`` is the finding's slice as stored, at any scale. It is turned as the models saw it."""
    finding = result.findings[number]
    canvas = Image.new("RGB", _SIZE, BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    verdict(pen, finding, _LEFTS[2], _SIZE[0] - MARGIN)
    rank = (
        f"Finding {number + 1} of {len(result.findings)}. Suspicion weighs its class, on the right, "
        f"by its detection score of {finding.score:.2f}."
    )
    write(pen, (MARGIN, 96), rank, MUTED, 16)

    seen = Image.fromarray(pixels[::-1, ::-1] if result.turned else pixels)
    panel = Panel(seen, Box.whole(pixels.shape), _SLICE)
    room = max(result.shape) // 140  # So that the line does not hide a small lesion.
    x0, y0, x1, y1 = result.as_seen(finding.box)
    down, across = seen.height / result.shape[0], seen.width / result.shape[1]
    area = (x0 - room) * across, (y0 - room) * down, (x1 + room) * across, (y1 + room) * down
    panel.outline(area, ANALYSED, 2)
    panel.paste(canvas, MARGIN, _TOP)
    counted = f"Slice {finding.slice + 1} of {result.slices}"
    place = counted if result.slices > 1 else "The slice"
    for x, heading in zip(
        (MARGIN, *_LEFTS), (place + ", turned by 180°" * result.turned, *_HEADINGS), strict=False
    ):
        write(pen, (x, _TOP - 16), heading, TEXT, 15)

    for row, prototype in enumerate(finding.reasons):
        _comparison(canvas, pen, finding, prototype, _TOP + row * (_TILE + _GAP))
    logit, rest = finding.logits.max(), finding.remainder
    total = f"These give {logit - rest:+.2f} to {finding.label[:28]}, and the rest {rest:+.2f}."
    write(pen, (_LEFTS[0], _TOP + _SLICE[1] + 20), f"{total} Each map is scaled to its own range.", MUTED, 15)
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
        panels += _example_panels(example)
    else:
        write(pen, (_LEFTS[2], y + _TILE // 2), "The bundle was built without --prototypes.", MUTED, 15)
    for panel, x in zip(panels, _LEFTS, strict=False):
        panel.paste(canvas, x, y)

    left, right = _LEFTS[-1] + 8, _SIZE[0] - MARGIN
    write(pen, (left, y + 24), f"Prototype {prototype.id}", TEXT, 18)
    write(pen, (left, y + 48), prototype.label[:20], colour_of(prototype.label), 18)
    terms = {
        "similarity": f"{prototype.similarity:.2f}",
        "x weight": f"{prototype.weight:+.2f}",
        f"= for {finding.label[:10]}": f"{prototype.contribution:+.2f}",
    }
    for line, (name, value) in enumerate(terms.items()):
        write(pen, (left, y + 92 + 26 * line), name, MUTED, 16)
        write(pen, (right, y + 92 + 26 * line), value, TEXT, 16, right=True)


@lru_cache(32)
def _example_panels(example: Example) -> tuple[Panel, Panel]:
    """The prototype, and the training crop that it is part of."""
    source, tile = Image.fromarray(example.pixels), (_TILE, _TILE)
    whole = Panel(source, Box.whole(example.pixels.shape), tile)
    whole.outline(example.box, ROI, 2)
    return Panel(source, example.box, tile), whole
