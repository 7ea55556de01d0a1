"""Tells tissue from what a scanner draws, and takes a tint map off it.

Echoes vary from each point to the next. What is drawn is flat, apart from thin strokes. All of this runs
before every frame's networks, so it works on a few thousand pixels picked at even steps.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import Pixels

Plane = NDArray[Any]  # Rows and columns of uint8, as OpenCV gives them.

MIN_SIDE = 32  # In pixels, of a scan.

_NO_TISSUE = (
    "the picture shows no tissue, only text, graphics or a blank area; "
    "check that the probe is on the skin and that the scanner is showing a scan"
)
_NOISE = "the picture shows only noise; check the probe's contact, the gain and the video cable"

_LUMA = np.array([0.299, 0.587, 0.114])
_FROM_THE_TOP = np.linspace(1, 0, 16 * 31).reshape(16, 31) ** 1.3
_OFF_TINT = 40  # Levels by which Doppler departs from a tint. JPEG's errors are smaller.


def why_not_a_scan(pixels: Pixels) -> str | None:
    """Why no model should judge this pane, or None if it shows tissue."""
    height, width = pixels.shape[:2]
    if min(height, width) < MIN_SIDE:
        return f"the scan area is only {width}×{height} pixels; give the scan at its full size"
    picked = sample(pixels[:, :-1], min(height, 64), min(width - 1, 70))
    levels = grey(picked)
    smooth = cv2.medianBlur(levels, 5)
    departure = cv2.absdiff(levels, smooth)
    tissue = speckled(departure)
    if share(tissue) < 0.03:
        return _NO_TISSUE
    grain = cv2.mean(departure, tissue)[0]
    # Anatomy outlasts smoothing, in both directions. Noise does not, and shading has no grain.
    anatomy = cv2.mean(cv2.min(spread(smooth, 1, 9), spread(smooth, 9, 1)), tissue)[0]
    if anatomy > 7 * grain or _is_drawn(levels, tissue, grain):
        return _NO_TISSUE
    if anatomy < 0.62 * grain or cv2.meanStdDev(smooth[2:-2, 2:-2])[1].item() < max(2, 0.55 * grain):
        return _NOISE
    # Speckle is wider than a pixel, so even in a faint scan neighbours are alike.
    if grain < 6 and width > 200:
        beside = grey(sample(pixels[:, 1:], *levels.shape))
        if cv2.mean(cv2.absdiff(levels, beside), tissue)[0] > grain:
            return _NOISE
    if picked.ndim == 3 and _grey_share(picked, levels) < 0.1 and not _Tint(picked, levels).explains:
        return "the picture is in full colour, like a photograph; give a B-mode scan"
    return None


def untinted(pixels: Pixels) -> Pixels:
    """The grey picture behind a tint map, H×W. With Doppler over the tint it is H×W×3, in Doppler's colour.

    A picture with no tint is returned itself.
    """
    if pixels.ndim == 2:
        return pixels
    picked = sample(pixels, 48, 48)
    levels = grey(picked)
    if _grey_share(picked, levels) > 0.3 or not (tint := _Tint(picked, levels)).explains:
        return pixels
    return tint.removed(pixels)


def sample(pixels: Pixels, rows: int, columns: int) -> Plane:
    """Pixels at even steps, from the first. Averaging would smooth speckle away, and read every pixel."""
    return cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_NEAREST)


def grey(pixels: Plane) -> Plane:
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def share(mask: Plane) -> float:
    return np.count_nonzero(mask) / mask.size


@cache
def block(rows: int, columns: int) -> Plane:
    return np.ones((rows, columns), np.uint8)


def spread(levels: Plane, rows: int, columns: int) -> Plane:
    """The brightest less the darkest, round each pixel."""
    return cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, block(rows, columns))


def speckled(departure: Plane, noise: int = 0) -> Plane:
    """Where most of a sample departs from its local median, as 0 or 1.

    Round text, most pixels are background. They ring after compression, but by little beside the strokes'
    contrast, so a departure counts only if it is a fair part of the largest nearby.
    """
    least = cv2.convertScaleAbs(cv2.dilate(departure, block(5, 5)), alpha=1 / 9, beta=noise)
    varied = cv2.blur(cv2.compare(departure, least, cv2.CMP_GT), (5, 5))
    return cv2.morphologyEx((varied > 140).view(np.uint8), cv2.MORPH_OPEN, block(5, 5))


def _is_drawn(levels: Plane, tissue: Plane, grain: float) -> bool:
    """Small or blurred text can pass for speckle. But it has one background, and gaps between its lines."""
    counts = cv2.calcHist([levels], [0], tissue, [256], [0, 256]).ravel()
    if grain * np.convolve(counts, np.ones(7)).max() > 6.5 * counts.sum():
        return True
    contrast = cv2.reduce(
        cv2.absdiff(levels[:, 1:], levels[:, :-1]), 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S
    ).ravel()
    usual = np.sort(contrast)[len(contrast) * 4 // 5]
    written = contrast[(contrast < 0.25 * usual) | (contrast > 0.7 * usual)] > usual / 2
    return bool(np.count_nonzero(written[1:] != written[:-1]) >= 8)


def _grey_share(picked: Plane, levels: Plane) -> float:
    """Among the mid-tones, since tint maps leave black and white as they are."""
    middle = cv2.inRange(levels, 24, 230)
    red, green, blue = cv2.split(picked)
    plain = cv2.max(cv2.absdiff(red, green), cv2.absdiff(blue, green)) <= 2
    total = np.count_nonzero(middle)
    return np.count_nonzero(middle[plain]) / total if total else 1.0


class _Tint:
    """The usual colour at each brightness. Under a tint map, brightness alone decides a pixel's colour."""

    def __init__(self, picked: Plane, levels: Plane) -> None:
        luma, colours = levels.ravel(), picked.reshape(-1, 3)
        chroma = colours - luma[:, None].astype(np.float32)
        # Doppler is far from the commonest hue, and would outnumber the tissue at its own brightness.
        order = np.argsort(luma, kind="stable")
        order = order[min(np.count_nonzero(luma < 12), len(luma) - 1) :]
        hues = chroma[order] / np.clip(luma[order, None], 1, 128)
        apart = np.abs(hues - np.sort(hues[::8], axis=0)[len(hues) // 16]).sum(axis=1)
        like = order[apart <= max(1, apart.min())]
        # Medians of 16 runs of pixels, which text hardly moves. The bright runs are the shortest.
        groups = like[((len(like) - 1) * (1 - _FROM_THE_TOP)).astype(int)]
        usual = np.sort(chroma[groups], axis=1)[:, 15]
        knots = luma[groups[:, 15]]
        ends = usual[-1] * 255 / max(int(knots[-1]), 1)
        curve = [np.interp(range(256), [0, *knots, 255], [0, *usual[:, c], ends[c] / 2]) for c in range(3)]
        self._table = np.clip(np.stack(curve, 1) + np.arange(256)[:, None], 0, 255).round().astype(np.uint8)
        error = cv2.absdiff(colours, self._table[luma])
        off = np.maximum(np.maximum(error[:, 0], error[:, 1]), error[:, 2])
        self.explains = share(off[order] <= 6) > 0.55
        coloured = np.maximum(np.abs(chroma[:, 0]), np.abs(chroma[:, 2])) > 12
        self._doppler = share((off > 1.5 * _OFF_TINT) & coloured) > 0.001
        self._usual = usual + knots[:, None]
        self._colours = colours[(off <= _OFF_TINT) & (coloured | (off <= 6))]

    def removed(self, pixels: Pixels) -> Plane:
        plain: Plane = cv2.transform(pixels, self._weights()[None])
        if not self._doppler:
            return plain
        expected = cv2.applyColorMap(grey(pixels), self._table[:, None])
        near = cv2.inRange(cv2.absdiff(pixels, expected), (0,) * 3, (_OFF_TINT,) * 3)
        return cv2.copyTo(cv2.cvtColor(plain, cv2.COLOR_GRAY2RGB), near, pixels.copy())

    def _weights(self) -> NDArray[np.float64]:
        """Of red, green and blue in the grey."""
        sound = self._usual[self._usual.max(axis=1) < 250]
        if len(sound) < 4:
            return _LUMA
        dim, bright = sound[:-2].sum(axis=0), sound[-2:].sum(axis=0)
        if np.ptp(bright) / bright.max() < 0.8 * np.ptp(dim) / dim.max():
            return _LUMA  # The map pales towards white, and keeps the brightness.
        # The map scales each channel. The strongest is the grey itself, unless it runs past white.
        scales = sound.sum(axis=0) / sound.sum(axis=0).max()
        weights = np.where(self._colours.max(axis=0) < 255, _LUMA, 0)
        if share(self._colours == 255) < 0.001 or not weights @ scales:
            return np.asarray(_LUMA / (_LUMA @ scales))
        weights /= weights @ scales
        return np.asarray(weights * min(1, 255 / (self._colours @ weights).max()))
