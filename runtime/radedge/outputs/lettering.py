"""Users' text in pictures: a font that has its letters, and lines that fit."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain

from PIL import Image, ImageDraw, ImageFont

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


def write(
    pen: ImageDraw.ImageDraw,
    place: tuple[int, int],
    text: str,
    colour: tuple[int, int, int],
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
