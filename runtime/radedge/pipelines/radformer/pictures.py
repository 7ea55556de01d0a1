"""The picture of a classification: verdict, frame, heat map and top words.

Only the scan's panes are drawn, and no file name, because either may identify a patient.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from PIL import Image, ImageDraw

from radedge.core.classes import gravities
from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.results import Classification, Word
from radedge.outputs.drawing import (
    ANALYSED,
    BACKGROUND,
    MARGIN,
    MUTED,
    ROI,
    TEXT,
    Panel,
    footer,
    key,
    legible,
    verdict,
    with_notice,
    wrap,
    write,
)

_GAP, _TILE, _CAPTION = 12, 208, 30
_TERM_LINES, _TERM_LINE = 3, 19
_TOP, _FRAME_WIDTH, _FOOT = 128, 660, 76
_COLUMNS, _ROWS = 3, 2
_TILES_LEFT = _FRAME_WIDTH + 2 * MARGIN
_WIDTH = _TILES_LEFT + _COLUMNS * (_TILE + _GAP) - _GAP + MARGIN


def is_clear(result: Classification) -> bool:
    """The model picks a region even in a normal scan. If it were drawn, it would be read as a lesion."""
    return gravities(result.classes)[result.classes.index(result.label)] == 0


def named_first(words: Sequence[Word]) -> list[int]:
    """Their places, with those that have a radiological term in front."""
    return sorted(range(len(words)), key=lambda place: not words[place].lexicon)


def scan_only(pixels: Pixels, panes: Sequence[Box]) -> Image.Image:
    """The frame with all but its panes black."""
    frame = Image.new("L" if pixels.ndim == 2 else "RGB", pixels.shape[1::-1])
    for pane in panes:
        frame.paste(Image.fromarray(pixels[pane.slices]), pane[:2])
    return frame


def draw(
    pixels: Pixels, result: Classification, frames: int = 1, *, side: str = "", warning: str = ""
) -> Image.Image:
    """``pixels`` is the whole frame as displayed, and ``frames`` the length of its clip."""
    result = result.displayed or result
    panel_of = partial(Panel, scan_only(pixels, result.panes), aspect=result.aspect)
    clear = is_clear(result)
    places = [] if clear else named_first(result.words[: _COLUMNS * _ROWS - 1])
    terms = (result.words[place].lexicon or "Unnamed pattern" for place in places)
    texts = [legible(term, 15, "(its term is in the results)") for term in terms]
    captions = [(wrap(text, face, _TILE, _TERM_LINES), face) for text, face in texts]
    caption = _CAPTION + _TERM_LINE * max((len(lines) for lines, _ in captions), default=1)
    height = 2 * _TILE + caption + _GAP
    canvas = Image.new("RGB", (_WIDTH, _TOP + height + caption + _FOOT), BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    verdict(pen, result, _TILES_LEFT, _WIDTH - MARGIN)
    deciding = f"Frame {result.frame + 1} of {frames}, which decides the clip" * (frames > 1)
    write(pen, (MARGIN, 96), " · ".join(filter(None, (side, deciding))), MUTED, 16)
    footer(pen, canvas.height - 22, result.provenance, result.classes)

    panel = panel_of(reduce(Box.joined, result.panes), (_FRAME_WIDTH, height))
    boxes = [(MUTED, "Analysed", result.covered)] * (clear or len(result.windows) > 1)
    if not clear:
        boxes += [(ANALYSED, "Area that decided", (result.analysed_area,))]
        boxes += [(ROI, "Where the model looked closest", (result.roi.box,))]
    for colour, _, areas in boxes:
        for area in areas:
            panel.outline(area, colour, 1 if colour == MUTED else 2)
    panel.paste(canvas, MARGIN, _TOP)
    key(pen, MARGIN, _TOP + height + _CAPTION // 2, [(colour, text) for colour, text, _ in boxes])
    if clear:
        write(pen, (_TILES_LEFT, _TOP + 20), "The model saw no lesion, so nothing is marked.", TEXT, 18)
        return with_notice(canvas, result.provenance, warning)

    heat = panel_of(result.analysed_area, (_TILE, _TILE))
    heat.overlay(result.heat_map, result.analysed_area)
    heat.outline(result.roi.box, ROI, 1)
    heat.paste(canvas, *_corner(0, caption))
    write(pen, (_TILES_LEFT, _TOP + _TILE + _CAPTION // 2), "Where the model looked", TEXT, 15)
    for index, (place, (lines, face)) in enumerate(zip(places, captions, strict=True), 1):
        word, (x, y) = result.words[place], _corner(index, caption)
        tile = panel_of(result.roi.box, (_TILE, _TILE))
        tile.overlay(result.word_maps[place], result.word_area)
        tile.paste(canvas, x, y)
        y += _TILE + _CAPTION // 2
        for row, line in enumerate(lines):
            pen.text((x, y + row * _TERM_LINE), line, TEXT, face, "lm")
        write(pen, (x, y + len(lines) * _TERM_LINE), f"word {word.id}, {word.weight:+.3g}", MUTED, 12)
    ranked = f"Strongest patterns by {result.rank.replace('_', ' ')}. Each map is scaled to its own peak."
    write(pen, (_TILES_LEFT, canvas.height - 22), ranked, MUTED, 13)
    return with_notice(canvas, result.provenance, warning)


def _corner(tile: int, caption: int) -> tuple[int, int]:
    row, column = divmod(tile, _COLUMNS)
    return _TILES_LEFT + column * (_TILE + _GAP), _TOP + row * (_TILE + caption + _GAP)
