"""The picture of a classification: verdict, frame, heat map and top words.

Only the scan's panes are drawn, and no file name, because either may identify a patient.
"""

from __future__ import annotations

from functools import partial, reduce

from PIL import Image, ImageDraw

from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.results import Classification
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
    legible,
    verdict,
    with_notice,
    wrap,
)

_GAP, _TILE, _CAPTION = 12, 208, 30
_TERM_LINES, _TERM_LINE = 3, 19
_TOP, _FRAME_WIDTH = 128, 660
_COLUMNS, _ROWS = 3, 2
_TILES_LEFT = _FRAME_WIDTH + 2 * MARGIN
_WIDTH = _TILES_LEFT + _COLUMNS * (_TILE + _GAP) - _GAP + MARGIN


def draw(pixels: Pixels, result: Classification, frames: int = 1) -> Image.Image:
    """``pixels`` is the whole frame as displayed, and ``frames`` the length of its clip."""
    result = result.displayed or result
    frame = Image.new("L" if pixels.ndim == 2 else "RGB", pixels.shape[1::-1])
    for pane in result.panes:
        frame.paste(Image.fromarray(pixels[pane.slices]), pane[:2])
    panel_of = partial(Panel, frame, aspect=result.aspect)
    words = result.words[: _COLUMNS * _ROWS - 1]
    terms = [legible(word.lexicon or "", 15, "(its term is in the results)") for word in words]
    captions = [(wrap(text, face, _TILE, _TERM_LINES), face) for text, face in terms]
    caption = _CAPTION + _TERM_LINE * max(len(lines) for lines, _ in captions)
    height = 2 * _TILE + caption + _GAP
    canvas = Image.new("RGB", (_WIDTH, _TOP + height + caption + 48), BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    verdict(pen, result, _TILES_LEFT, _WIDTH - MARGIN)
    if frames > 1:
        text = f"Frame {result.frame + 1} of {frames}, which decides the clip"
        pen.text((MARGIN, 96), text, MUTED, font(16), "lm")

    panel = panel_of(reduce(Box.joined, result.panes), (_FRAME_WIDTH, height))
    for box in result.covered:
        panel.outline(box, MUTED, 1)
    panel.outline(result.analysed_area, ANALYSED, 2)
    panel.outline(result.roi.box, ROI, 2)
    panel.paste(canvas, MARGIN, _TOP)
    windows = len(result.windows)
    for x, colour, text in (
        (MARGIN, ANALYSED, "Window that decided"),
        (MARGIN + 190, ROI, "Region of interest (ROI)"),
        *[(MARGIN + 410, MUTED, f"Covered by {windows} windows")] * (windows > 1),
    ):
        y = _TOP + height + _CAPTION // 2
        pen.rectangle((x, y - 6, x + 12, y + 6), outline=colour, width=2)
        pen.text((x + 20, y), text, MUTED, font(15), "lm")

    heat = panel_of(result.analysed_area, (_TILE, _TILE))
    heat.overlay(result.heat_map, result.analysed_area)
    heat.outline(result.roi.box, ROI, 1)
    tiles = [(heat, "Heat map", f"threshold {result.roi.threshold}")]
    for word, activation in zip(words, result.word_maps, strict=False):
        tile = panel_of(result.roi.box, (_TILE, _TILE))
        tile.overlay(activation, result.word_area)
        tiles.append((tile, f"Word {word.id}", f"{word.weight:+.3g}"))
    for index, (tile, name, value) in enumerate(tiles):
        x, y = _corner(index, caption)
        tile.paste(canvas, x, y)
        pen.text((x, y + _TILE + _CAPTION // 2), name, TEXT, font(15), "lm")
        after = x + pen.textlength(name, font(15)) + 10
        pen.text((after, y + _TILE + _CAPTION // 2), value, MUTED, font(15), "lm")
    for index, (lines, face) in enumerate(captions, 1):
        x, y = _corner(index, caption)
        for row, line in enumerate(lines):
            pen.text((x, y + _TILE + _CAPTION + row * _TERM_LINE + 6), line, TEXT, face, "lm")

    bottom = canvas.height - 22
    footer(pen, bottom, result.provenance)
    ranked = (
        f"Top words over the ROI, by {result.rank.replace('_', ' ')}. Each map is scaled to its own peak."
    )
    pen.text((_TILES_LEFT, bottom), ranked, MUTED, font(13), "lm")
    return with_notice(canvas, result.provenance)


def _corner(tile: int, caption: int) -> tuple[int, int]:
    row, column = divmod(tile, _COLUMNS)
    return _TILES_LEFT + column * (_TILE + _GAP), _TOP + row * (_TILE + caption + _GAP)
