"""The picture of a classification: verdict, frame, heat map and top words.

Only the tissue region is drawn, and no file name, because either may identify a patient.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from radedge.frames import Pixels
from radedge.geometry import Box
from radedge.results import Classification, Floats

Area = tuple[float, float, float, float]

_BACKGROUND, _PANEL = (16, 18, 22), (38, 42, 50)
_TEXT, _MUTED = (236, 238, 241), (150, 157, 168)
_ROI, _ANALYSED = (255, 214, 64), (86, 190, 255)
_VERDICTS = {"normal": (104, 211, 145), "benign": (125, 190, 255), "malignant": (255, 112, 102)}
_HEAT = np.array([(150, 20, 130), (240, 70, 40), (255, 170, 20), (255, 245, 150)])

_MARGIN, _GAP, _TILE, _CAPTION = 24, 12, 208, 30
_TOP = 128
_FRAME = (660, 2 * _TILE + _CAPTION + _GAP)
_COLUMNS, _ROWS = 3, 2
_TILES_LEFT = _FRAME[0] + 2 * _MARGIN
_SIZE = (_TILES_LEFT + _COLUMNS * (_TILE + _GAP) - _GAP + _MARGIN, _TOP + _FRAME[1] + _CAPTION + 48)


def draw(pixels: Pixels, result: Classification, frames: int = 1) -> Image.Image:
    """``pixels`` is the whole frame, and ``frames`` the length of the cine that it was chosen from."""
    frame = Image.fromarray(pixels).convert("RGB")
    canvas = Image.new("RGB", _SIZE, _BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    _verdict(pen, result, frames)

    panel = _Panel(frame, result.region, _FRAME)
    panel.outline(result.analysed_area, _ANALYSED, 1)
    panel.outline(result.roi.box, _ROI, 2)
    panel.paste(canvas, _MARGIN, _TOP)
    for x, colour, text in (
        (_MARGIN, _ANALYSED, "Analysed area"),
        (_MARGIN + 150, _ROI, "Region of interest (ROI)"),
    ):
        y = _TOP + _FRAME[1] + _CAPTION // 2
        pen.rectangle((x, y - 6, x + 12, y + 6), outline=colour, width=2)
        pen.text((x + 20, y), text, _MUTED, _font(15), "lm")

    heat = _Panel(frame, result.analysed_area, (_TILE, _TILE))
    heat.overlay(result.heat_map, result.analysed_area)
    heat.outline(result.roi.box, _ROI, 1)
    tiles = [(heat, "Heat map", f"threshold {result.roi.threshold}")]
    for word, activation in list(zip(result.words, result.word_maps, strict=True))[: _COLUMNS * _ROWS - 1]:
        tile = _Panel(frame, result.roi.box, (_TILE, _TILE))
        tile.overlay(activation, result.word_area)
        tiles.append((tile, word.lexicon or f"Word {word.id}", f"{word.weight:+.3g}"))
    for index, (tile, name, value) in enumerate(tiles):
        x = _TILES_LEFT + index % _COLUMNS * (_TILE + _GAP)
        y = _TOP + index // _COLUMNS * (_TILE + _CAPTION + _GAP)
        tile.paste(canvas, x, y)
        pen.text((x, y + _TILE + _CAPTION // 2), name, _TEXT, _font(15), "lm")
        after = x + pen.textlength(name, _font(15)) + 10
        pen.text((after, y + _TILE + _CAPTION // 2), value, _MUTED, _font(15), "lm")

    bottom, origin = _SIZE[1] - 22, result.provenance
    made_by = f"Bundle {origin.bundle_hash[:8]}, {origin.precision}, gate: {origin.gate}"
    pen.text((_MARGIN, bottom), f"Research use only, not a diagnosis.  {made_by}", _MUTED, _font(13), "lm")
    ranked = (
        f"Top words over the ROI, by {result.rank.replace('_', ' ')}. Each map is scaled to its own peak."
    )
    pen.text((_TILES_LEFT, bottom), ranked, _MUTED, _font(13), "lm")
    return canvas


def _verdict(pen: ImageDraw.ImageDraw, result: Classification, frames: int) -> None:
    pen.text((_MARGIN, 50), result.label[:28], _VERDICTS.get(result.label.casefold(), _TEXT), _font(44), "lm")
    if frames > 1:
        text = f"The most suspicious of {frames} frames: frame {result.frame}, counting from 0"
        pen.text((_MARGIN, 96), text, _MUTED, _font(16), "lm")
    left, right = _TILES_LEFT + 130, _SIZE[0] - _MARGIN - 70
    for row, index in enumerate(sorted(np.argsort(-result.probabilities)[:3])):
        name, probability, y = result.classes[index], float(result.probabilities[index]), 36 + 28 * row
        pen.text((_TILES_LEFT, y), name[:14], _TEXT, _font(16), "lm")
        pen.rectangle((left, y - 6, right, y + 6), _PANEL)
        colour = _VERDICTS.get(name.casefold(), _TEXT) if name == result.label else _MUTED
        pen.rectangle((left, y - 6, left + (right - left) * probability, y + 6), colour)
        pen.text((_SIZE[0] - _MARGIN, y), f"{probability:.1%}", _TEXT, _font(16), "rm")


class _Panel:
    """A box of the frame, scaled to fit ``room``. Its methods take frame coordinates."""

    def __init__(self, frame: Image.Image, box: Box, room: tuple[int, int]) -> None:
        scale = min(room[0] / box.width, room[1] / box.height)
        size = max(round(box.width * scale), 1), max(round(box.height * scale), 1)
        self._box, self._room = box, room
        self._image = frame.crop(box).resize(size, Image.Resampling.BILINEAR)

    def outline(self, area: Area, colour: tuple[int, int, int], width: int) -> None:
        x0, y0, x1, y1 = self._place(area)
        pen = ImageDraw.Draw(self._image)
        pen.rectangle((x0 - 1, y0 - 1, x1, y1), outline=(0, 0, 0), width=width + 2)  # Shows on any colour.
        pen.rectangle((x0, y0, x1 - 1, y1 - 1), outline=colour, width=width)

    def overlay(self, values: Floats, area: Area) -> None:
        x0, y0, x1, y1 = self._place(area)
        levels = Image.fromarray((255 * np.clip(values / max(values.max(), 1e-30), 0, 1)).astype(np.uint8))
        levels = levels.resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR)
        levels.putpalette(_palette(), "RGBA")
        colours = levels.convert("RGBA")
        # Over dimmed grey, so that Doppler colour is not mistaken for the map.
        self._image = self._image.convert("L").point(lambda level: level * 3 // 4).convert("RGB")
        self._image.paste(colours, (x0, y0), colours)

    def paste(self, canvas: Image.Image, x: int, y: int) -> None:
        (width, height), (used_width, used_height) = self._room, self._image.size
        canvas.paste((0, 0, 0), (x, y, x + width, y + height))
        canvas.paste(self._image, (x + (width - used_width) // 2, y + (height - used_height) // 2))

    def _place(self, area: Area) -> Box:
        box, (width, height) = self._box, self._image.size
        x0, x1 = (round((x - box.x0) * width / box.width) for x in area[0::2])
        y0, y1 = (round((y - box.y0) * height / box.height) for y in area[1::2])
        return Box(x0, y0, max(x1, x0 + 1), max(y1, y0 + 1))


@cache
def _palette() -> bytes:
    """Weak values are clear, so that the tissue shows through."""
    level = np.linspace(0, 1, 256)
    colours = [np.interp(level, np.linspace(0, 1, len(_HEAT)), channel) for channel in _HEAT.T]
    return (
        np.stack([*colours, np.interp(level, [0.1, 0.5, 1], [0, 160, 200])], axis=1)
        .astype(np.uint8)
        .tobytes()
    )


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
