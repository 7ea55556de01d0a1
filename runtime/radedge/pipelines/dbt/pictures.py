"""The picture of a finding: its slice, a close-up, and the parts of it that look like prototypes.

All of it lies as the slice is stored, so it agrees with the finding's box and with a DICOM viewer.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw

from radedge.core.findings import REASONS, Example, Finding, Prototype, Screening
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size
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
    key,
    verdict,
    with_notice,
    write,
)

_TILE, _GAP, _TOP = 144, 10, 150
_HEIGHT = REASONS * (_TILE + _GAP) - _GAP
_SLICE, _CLOSE_UP = (340, _HEIGHT), (380, _HEIGHT)
_CLOSE_UP_LEFT = MARGIN + _SLICE[0] + _GAP
_HEADINGS = ("In this lesion,", "this part", "looks like this part", "of a training case")
_LEFTS = [_CLOSE_UP_LEFT + _CLOSE_UP[0] + MARGIN + n * (_TILE + _GAP) for n in range(len(_HEADINGS) + 1)]
_SIZE = (_LEFTS[-1] + 180 + MARGIN, _TOP + _HEIGHT + 108)


def draw_finding(
    pixels: Pixels, result: Screening, number: int, view: str = "", spacing: Sequence[float] | None = None
) -> Image.Image:
    """``pixels`` is the finding's slice at any scale. ``spacing`` is in mm between rows, then columns."""
    finding = result.findings[number]
    canvas = Image.new("RGB", _SIZE, BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    verdict(pen, finding, _LEFTS[2], _SIZE[0] - MARGIN)
    box = finding.box
    size = f"{box.width * spacing[1]:.0f} x {box.height * spacing[0]:.0f} mm box" if spacing else ""
    facts = view[:40], size, f"Finding {number + 1} of {len(result.findings)}"
    write(pen, (MARGIN, 96), " · ".join(filter(None, facts)), TEXT, 20)

    image, aspect = Image.fromarray(pixels), spacing[0] / spacing[1] if spacing else 1
    scale = np.tile(np.divide(pixels.shape, result.shape)[::-1], 2)
    panel = Panel(image, Box.whole(pixels.shape), _SLICE, aspect)
    room = max(result.shape) // 140  # So that the line does not hide a small lesion.
    panel.outline(tuple(np.add(box, (-room, -room, room, room)) * scale), ANALYSED, 2)
    panel.paste(canvas, MARGIN, _TOP)
    near = _surroundings(Box(*np.rint(box * scale).astype(int).tolist()), (image.height, image.width))
    Panel(image, near, _CLOSE_UP, aspect).paste(canvas, _CLOSE_UP_LEFT, _TOP)
    place = f"Slice {finding.slice + 1} of {result.slices}" if result.slices > 1 else "The slice"
    write(pen, (MARGIN, _TOP - 16), place, TEXT, 15)
    write(pen, (_CLOSE_UP_LEFT, _TOP - 16), "Close-up", TEXT, 15)
    below = _TOP + _HEIGHT + 20
    keys = [(ANALYSED, f"The finding, with a detection score of {finding.score:.2f}")]
    key(pen, MARGIN, below, keys + [(ROI, "The parts that are compared")] * bool(finding.reasons))

    if finding.reasons:
        for x, heading in zip(_LEFTS, _HEADINGS, strict=False):
            write(pen, (x, _TOP - 16), heading, TEXT, 15)
        for row, prototype in enumerate(finding.reasons):
            _comparison(canvas, pen, finding, prototype, _TOP + row * (_TILE + _GAP), turned=result.turned)
        rest = finding.remainder
        total = f"These give {finding.logit - rest:+.2f} to {finding.label[:28]}, and the rest {rest:+.2f}."
        write(pen, (_LEFTS[0], below), f"{total} Each map is scaled to its own range.", MUTED, 15)
    else:
        write(pen, (_LEFTS[0], _TOP + 20), "This model finds lesions, and does not classify them.", TEXT, 18)
    footer(pen, _SIZE[1] - 22, result.provenance, finding.classes)
    return with_notice(canvas, result.provenance)


def _surroundings(box: Box, shape: Size) -> Box:
    """Twice the lesion, since its margin and the tissue that it distorts are what a reader judges."""
    width = min(max(2 * box.width, 2 * box.height, max(shape) // 10, 1), shape[1])
    height = min(width * _CLOSE_UP[1] // _CLOSE_UP[0], shape[0])
    left = min(max((box.x0 + box.x1 - width) // 2, 0), shape[1] - width)
    top = min(max((box.y0 + box.y1 - height) // 2, 0), shape[0] - height)
    return Box(left, top, left + width, top + height)


def _comparison(
    canvas: Image.Image,
    pen: ImageDraw.ImageDraw,
    finding: Finding,
    prototype: Prototype,
    y: int,
    *,
    turned: bool,
) -> None:
    step, tile = -1 if turned else 1, (_TILE, _TILE)
    crop = Image.fromarray(finding.crop[::step, ::step])
    part = prototype.crop_box.turned((crop.height, crop.width)) if turned else prototype.crop_box
    whole, similarity = Box(0, 0, *crop.size), finding.similarity_maps[prototype.id][::step, ::step]
    panels = [Panel(crop, whole, tile), Panel(crop, part, tile)]
    panels[0].overlay(similarity - similarity.min(), whole)
    panels[0].outline(part, ROI, 2)
    if example := prototype.example:
        panels += _example_panels(example)
    else:
        write(pen, (_LEFTS[2], y + _TILE // 2), "This model came with no training cases.", MUTED, 15)
    for panel, x in zip(panels, _LEFTS, strict=False):
        panel.paste(canvas, x, y)

    left = _LEFTS[-1] + 8
    write(pen, (left, y + 20), f"A {prototype.label[:12]} case", colour_of(prototype.label), 18)
    write(pen, (left, y + 46), f"{prototype.contribution:+.2f} for {finding.label[:12]}", TEXT, 16)
    details = (
        f"prototype {prototype.id}",
        f"similarity {prototype.similarity:.2f}",
        f"x weight {prototype.weight:+.2f}",
    )
    for line, text in enumerate(details):
        write(pen, (left, y + 88 + 18 * line), text, MUTED, 12)


@lru_cache(32)
def _example_panels(example: Example) -> tuple[Panel, Panel]:
    """The prototype, and the training crop that it is part of."""
    source, tile = Image.fromarray(example.pixels), (_TILE, _TILE)
    whole = Panel(source, Box.whole(example.pixels.shape), tile)
    whole.outline(example.box, ROI, 2)
    return Panel(source, example.box, tile), whole
