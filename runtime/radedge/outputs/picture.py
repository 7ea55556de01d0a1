"""The picture of a classification: verdict, frame, heat map and top words.

Only the tissue region is drawn, and no file name, because either may identify a patient.
"""

from __future__ import annotations

from PIL import Image, ImageDraw

from radedge.frames import Pixels
from radedge.outputs.drawing import (
    ANALYSED,
    BACKGROUND,
    MARGIN,
    MUTED,
    ROI,
    TEXT,
    Panel,
    font,
    footer,
    verdict,
)
from radedge.results import Classification

_GAP, _TILE, _CAPTION = 12, 208, 30
_TOP = 128
_FRAME = (660, 2 * _TILE + _CAPTION + _GAP)
_COLUMNS, _ROWS = 3, 2
_TILES_LEFT = _FRAME[0] + 2 * MARGIN
_SIZE = (_TILES_LEFT + _COLUMNS * (_TILE + _GAP) - _GAP + MARGIN, _TOP + _FRAME[1] + _CAPTION + 48)


def draw(pixels: Pixels, result: Classification, frames: int = 1) -> Image.Image:
    """``pixels`` is the whole frame, and ``frames`` the length of the cine that it was chosen from."""
    frame = Image.fromarray(pixels)
    canvas = Image.new("RGB", _SIZE, BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    verdict(pen, result, _TILES_LEFT, _SIZE[0] - MARGIN)
    if frames > 1:
        text = f"The most suspicious of {frames} frames: frame {result.frame}, counting from 0"
        pen.text((MARGIN, 96), text, MUTED, font(16), "lm")

    panel = Panel(frame, result.region, _FRAME)
    panel.outline(result.analysed_area, ANALYSED, 1)
    panel.outline(result.roi.box, ROI, 2)
    panel.paste(canvas, MARGIN, _TOP)
    for x, colour, text in (
        (MARGIN, ANALYSED, "Analysed area"),
        (MARGIN + 150, ROI, "Region of interest (ROI)"),
    ):
        y = _TOP + _FRAME[1] + _CAPTION // 2
        pen.rectangle((x, y - 6, x + 12, y + 6), outline=colour, width=2)
        pen.text((x + 20, y), text, MUTED, font(15), "lm")

    heat = Panel(frame, result.analysed_area, (_TILE, _TILE))
    heat.overlay(result.heat_map, result.analysed_area)
    heat.outline(result.roi.box, ROI, 1)
    tiles = [(heat, "Heat map", f"threshold {result.roi.threshold}")]
    for word, activation in list(zip(result.words, result.word_maps, strict=True))[: _COLUMNS * _ROWS - 1]:
        tile = Panel(frame, result.roi.box, (_TILE, _TILE))
        tile.overlay(activation, result.word_area)
        tiles.append((tile, word.lexicon or f"Word {word.id}", f"{word.weight:+.3g}"))
    for index, (tile, name, value) in enumerate(tiles):
        x = _TILES_LEFT + index % _COLUMNS * (_TILE + _GAP)
        y = _TOP + index // _COLUMNS * (_TILE + _CAPTION + _GAP)
        tile.paste(canvas, x, y)
        pen.text((x, y + _TILE + _CAPTION // 2), name, TEXT, font(15), "lm")
        after = x + pen.textlength(name, font(15)) + 10
        pen.text((after, y + _TILE + _CAPTION // 2), value, MUTED, font(15), "lm")

    bottom = _SIZE[1] - 22
    footer(pen, bottom, result.provenance)
    ranked = (
        f"Top words over the ROI, by {result.rank.replace('_', ' ')}. Each map is scaled to its own peak."
    )
    pen.text((_TILES_LEFT, bottom), ranked, MUTED, font(13), "lm")
    return canvas
