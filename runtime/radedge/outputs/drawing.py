"""What the pictures have in common: colours, the verdict, the notice, and panels of an image."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from radedge.core.classes import Floats, about_probabilities
from radedge.core.decision import OVERRULES
from radedge.core.findings import Finding
from radedge.core.geometry import Box
from radedge.core.results import Classification, Provenance

Area = tuple[float, float, float, float]
Colour = tuple[int, int, int]

BACKGROUND, _PANEL = (16, 18, 22), (38, 42, 50)
TEXT, MUTED = (236, 238, 241), (150, 157, 168)
ROI, ANALYSED = (255, 214, 64), (86, 190, 255)
_ALARM, _WARNING = (255, 112, 102), (240, 200, 120)
NOTICE = (58, 45, 16)  # A bright band would dazzle in a reading room.
_VERDICTS = {"normal": (104, 211, 145), "benign": (125, 190, 255), "malignant": _ALARM, "cancer": _ALARM}
HEAT = np.array([(150, 20, 130), (240, 70, 40), (255, 170, 20), (255, 245, 150)])
_DIMMED = bytes(level * 3 // 4 for level in range(256) for _ in "RGB")

_SIDES = {"L": "Left", "R": "Right"}
_CHECKS = {
    "reference": "at full precision",
    "passed": "in {}, shown to agree with full precision",
    "failed": "in {}, WHICH DID NOT AGREE with full precision",
}

MARGIN = 24
_FOOTER_WIDTH = 1280  # Within the narrowest picture.
_NOTICE_LINE, _NOTICE_PAD = 28, 10


def colour_of(label: str) -> Colour:
    return _VERDICTS.get(label.casefold(), TEXT)


def view_name(view: str, side: str | None) -> str:
    """As a radiologist says it: "Right CC" for ``rcc``, and "Right CC (2)" for its repeat, ``rcc-2``."""
    name, repeat = re.fullmatch(r"(.*?)(?:-(\d+))?", view, re.DOTALL).groups()  # type: ignore[union-attr]
    if name[:1].upper() in _SIDES:
        return f"{_SIDES[name[0].upper()]} {name[1:].upper()}".strip() + f" ({repeat})" * bool(repeat)
    return _SIDES.get(side or "", "")


def verdict(pen: ImageDraw.ImageDraw, result: Classification | Finding, left: int, right: int) -> None:
    """The label, and between ``left`` and ``right`` a bar for each of the three likeliest classes."""
    title = result.headline if isinstance(result, Finding) else result.label
    size = 44 if len(title) <= 32 else 28
    text, face = legible(title, size, "See the results for the verdict")
    pen.text((MARGIN, 50), wrap(text, face, left - 2 * MARGIN, 1)[0], colour_of(result.label), face, "lm")
    start, end = left + 130, right - 70
    for row, index in enumerate(sorted(np.argsort(-result.probabilities)[:3])):
        name, probability, y = result.classes[index], float(result.probabilities[index]), 36 + 28 * row
        write(pen, (left, y), name[:14], TEXT, 16)
        pen.rectangle((start, y - 6, end, y + 6), _PANEL)
        colour = colour_of(name) if name == result.label else MUTED
        pen.rectangle((start, y - 6, start + (end - start) * probability, y + 6), colour)
        write(pen, (right, y), f"{probability:.1%}", TEXT, 16, right=True)
    logits = result.logits if isinstance(result, Finding) else result.logits["fusion"]
    if len(logits) and (own := result.classes[int(logits.argmax())]) != result.label:
        # A finding's prototypes are weighed anew for its label. Visual words cannot be.
        explained = ", which the patterns explain" * isinstance(result, Classification)
        write(pen, (left, y + 21), f"{OVERRULES} {own[:14]}{explained}.", _WARNING, 15)


def how_it_ran(precision: str, gate: str) -> str:
    """What a variant's gate means, for a reader who has never heard of one."""
    return _CHECKS.get(gate, "in {}, NOT CHECKED against full precision").format(precision.upper())


def footer(pen: ImageDraw.ImageDraw, y: int, origin: Provenance, classes: Sequence[str]) -> None:
    """Up to three lines, which end at ``y``."""
    meaning = about_probabilities(classes) if classes else ""
    made_by = f"Model {origin.bundle_hash[:8]} ran {how_it_ran(origin.precision, origin.gate)}."
    lines = [*_footer_lines(meaning), made_by]
    for row, line in enumerate(reversed(lines)):
        write(pen, (MARGIN, y - 18 * row), line, MUTED, 13)


@lru_cache(4)
def _footer_lines(meaning: str) -> list[str]:
    return wrap(f"Research use only, not a diagnosis. {meaning}".strip(), font(13), _FOOTER_WIDTH, 2)


def with_notice(picture: Image.Image, origin: Provenance, warning: str = "") -> Image.Image:
    """The bundle's notice, in full, on a band above the picture, so that it hides nothing."""
    if (band := _notice_band(f"{warning} {origin.notice}", picture.width)) is None:
        return picture
    canvas = Image.new("RGB", (picture.width, band.height + picture.height))
    canvas.paste(band)
    canvas.paste(picture, (0, band.height))
    return canvas


@lru_cache(4)
def _notice_band(notice: str, width: int) -> Image.Image | None:
    text, face = legible(notice, 20, "These weights carry a notice. Read it in the results.")
    if not (lines := wrap(text, face, width - 2 * MARGIN)):
        return None
    band = Image.new("RGB", (width, len(lines) * _NOTICE_LINE + 2 * _NOTICE_PAD), NOTICE)
    pen = ImageDraw.Draw(band)
    for row, line in enumerate(lines):
        pen.text((MARGIN, _NOTICE_PAD + (row + 0.5) * _NOTICE_LINE), line, _WARNING, face, "lm")
    return band


class Panel:
    """A box of the frame, scaled to fit ``room``. Its methods take frame coordinates.

    ``aspect`` is a pixel's height over its width.
    """

    def __init__(self, frame: Image.Image, box: Box, room: tuple[int, int], aspect: float = 1) -> None:
        scale = min(room[0] / box.width, room[1] / (box.height * aspect))
        size = max(round(box.width * scale), 1), max(round(box.height * aspect * scale), 1)
        self._box, self._room = box, room
        self._image = frame.crop(box).resize(size, Image.Resampling.BILINEAR).convert("RGB")

    def outline(self, area: Area, colour: Colour, width: int) -> None:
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
        grey = self._image.convert("L")
        grey.putpalette(_DIMMED)
        self._image = grey.convert("RGB")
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
    colours = [np.interp(level, np.linspace(0, 1, len(HEAT)), channel) for channel in HEAT.T]
    return (
        np.stack([*colours, np.interp(level, [0.1, 0.5, 1], [0, 160, 200])], axis=1)
        .astype(np.uint8)
        .tobytes()
    )


Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's own font has little beyond ASCII. It finds these by name among the machine's fonts.
SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "FreeSerif.ttf",
    "Arial Unicode.ttf",
)

_PLAIN = str.maketrans("\u2010\u2011\u2013\u2014\u2212\u2018\u2019\u201c\u201d×", "-----''\"\"x")
_UNASSIGNED = "\U0010ffff"


@cache
def font(size: int) -> Font:
    return ImageFont.load_default(size)


def key(pen: ImageDraw.ImageDraw, x: int, y: int, entries: Sequence[tuple[Colour, str]]) -> None:
    """What each colour of box means, on one line."""
    for colour, text in entries:
        pen.rectangle((x, y - 6, x + 12, y + 6), outline=colour, width=2)
        write(pen, (x + 20, y), text, MUTED, 15)
        x += 44 + round(font(15).getlength(text))


def write(
    pen: ImageDraw.ImageDraw,
    place: tuple[int, int],
    text: str,
    colour: Colour,
    size: int,
    *,
    right: bool = False,
) -> None:
    """A line that starts at ``place``, or ends there. ``place`` is half way up it.

    FreeType holds the interpreter's lock, and would keep a GPU's thread waiting. So words are kept as drawn.
    """
    words = [_word(word + " ", size) for word in text.split(" ")]
    x = place[0] - (sum(advance for *_, advance in words) - _word(" ", size)[-1] if right else 0)
    for mask, left, top, advance in words:
        pen.bitmap((round(x) + left, place[1] + top), mask, colour)
        x += advance


@lru_cache(4096)
def _word(text: str, size: int) -> tuple[Image.Image, int, int, float]:
    """Its mask, the offset of that, and its advance."""
    left, top, right, bottom = map(int, font(size).getbbox(text, anchor="lm"))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), text, 255, font(size), "lm")
    return mask, left, top, font(size).getlength(text)


def legible(text: str, size: int, otherwise: str) -> tuple[str, Font]:
    """The text on one line, and a font for it; or ``otherwise``, in place of a row of empty boxes."""
    text = " ".join(text.split())
    for face in chain([font(size)], _system_fonts(size)):
        if all(_has(face, letter) for letter in set(text)):
            return text, face
    # One dash or accent must not cost a whole sentence.
    letters = [
        c for c in unicodedata.normalize("NFKD", text.translate(_PLAIN)) if not unicodedata.combining(c)
    ]
    plain = "".join(letter if _has(font(size), letter) else "?" for letter in letters)
    return plain if plain.count("?") <= len(plain) / 4 else otherwise, font(size)


def wrap(text: str, face: Font, width: int, limit: int | None = None) -> list[str]:
    """Lines no wider than ``width``. If there are more than ``limit``, the last one kept ends in dots."""
    lines: list[str] = []
    while text:
        end = _fitting(text, face, width)
        if end < len(text):
            if len(lines) + 1 == limit:
                return [*lines, text[: _fitting(text, face, width - face.getlength("..."))].rstrip() + "..."]
            end = max(text.rfind(" ", 0, end + 1), 0) or end
        lines.append(text[:end])
        text = text[end:].lstrip()
    return lines


def _fitting(text: str, face: Font, width: float) -> int:
    """How many letters fit, and at least one."""
    low, high = 1, min(len(text), int(width))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if face.getlength(text[:middle]) <= width else (low, middle - 1)
    return low


def _system_fonts(size: int) -> Iterator[Font]:
    return filter(None, (_system_font(name, size) for name in SYSTEM_FONTS))


@cache
def _system_font(name: str, size: int) -> Font | None:
    with suppress(OSError):
        return ImageFont.truetype(name, size)
    return None


@lru_cache(4096)
def _has(face: Font, letter: str) -> bool:
    """Pillow does not list a font's letters, but draws each missing one as it does an unassigned one."""
    shape, missing = ((face.getbbox(each), bytes(face.getmask(each))) for each in (letter, _UNASSIGNED))
    return letter == " " or shape != missing
