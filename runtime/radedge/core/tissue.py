"""Tells tissue from what a scanner draws, and takes a tint map off it.

Echoes vary from each point to the next. What is drawn is flat, apart from thin strokes. All of this runs
before every frame's networks, so it works on a few thousand pixels picked at even steps.
"""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from radedge.core.frames import Pixels

Plane = NDArray[Any]  # Rows and columns of uint8, as OpenCV gives them.

MIN_SIDE = 32  # In pixels, of a scan.

_LUMA = np.array([0.299, 0.587, 0.114])
_OFF_TINT = 40  # Levels by which Doppler departs from a tint. JPEG's errors are smaller.


def why_not_a_scan(pixels: Pixels) -> str | None:
    """Why no model should judge this pane, or None if it shows tissue."""
    height, width = pixels.shape[:2]
    if min(height, width) < MIN_SIDE:
        return f"the scan area is only {width}×{height} pixels; give the scan at its full size"
    picked = sample(pixels, min(height, 64), min(width, 64))
    levels = grey(picked)
    smooth = cv2.medianBlur(levels, 5)
    departure = cv2.absdiff(levels, smooth)
    if share(speckled(departure)) < 0.03:
        return (
            "the picture shows no tissue, only text, graphics or a blank area; "
            "check that the probe is on the skin and that the scanner is showing a scan"
        )
    # Anatomy outlasts smoothing, and noise does not.
    structure = cv2.meanStdDev(smooth[2:-2, 2:-2])[1].item()
    if structure < max(2, 0.55 * cv2.mean(departure)[0]):
        return "the picture shows only noise; check the probe's contact, the gain and the video cable"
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


def block(rows: int, columns: int) -> Plane:
    return np.ones((rows, columns), np.uint8)


def speckled(departure: Plane, noise: int = 0) -> Plane:
    """Where most of a sample departs from its local median, as 0 or 1.

    Round text, most pixels are background. They ring after compression, but by little beside the strokes'
    contrast, so a departure counts only if it is a fair part of the largest nearby.
    """
    least = cv2.convertScaleAbs(cv2.dilate(departure, block(5, 5)), alpha=1 / 14, beta=noise)
    varied = cv2.blur(cv2.compare(departure, least, cv2.CMP_GT), (5, 5))
    return cv2.morphologyEx((varied > 140).view(np.uint8), cv2.MORPH_OPEN, block(5, 5))


def _grey_share(picked: Plane, levels: Plane) -> float:
    """Among the mid-tones, since tint maps leave black and white as they are."""
    middle = cv2.inRange(levels, 24, 230)  # type: ignore[call-overload]
    red, green, blue = cv2.split(picked)
    plain = cv2.max(cv2.absdiff(red, green), cv2.absdiff(blue, green)) <= 2
    total = np.count_nonzero(middle)
    return np.count_nonzero(middle & plain) / total if total else 1.0


class _Tint:
    """The usual colour at each brightness. Under a tint map, brightness alone decides a pixel's colour."""

    def __init__(self, picked: Plane, levels: Plane) -> None:
        order = np.argsort(levels, axis=None, kind="stable")
        luma, colours = levels.ravel()[order], picked.reshape(-1, 3)[order]
        chroma = colours - luma[:, None].astype(np.float32)
        # Medians of equal shares of the pixels, which Doppler and text hardly move.
        lit = np.searchsorted(luma, 8)
        groups = np.linspace(min(lit, len(luma) - 1), len(luma) - 1, 16 * 31).astype(int).reshape(16, 31)
        usual = np.sort(chroma[groups], axis=1)[:, 15]
        knots = luma[groups[:, 15]]
        ends = usual[-1] * 255 / max(int(knots[-1]), 1)
        curve = [np.interp(range(256), [0, *knots, 255], [0, *usual[:, c], ends[c] / 2]) for c in range(3)]
        self._table = np.clip(np.stack(curve, 1) + np.arange(256)[:, None], 0, 255).round().astype(np.uint8)
        error = cv2.absdiff(colours, self._table[luma])
        off = np.maximum(np.maximum(error[:, 0], error[:, 1]), error[:, 2])
        self.explains = share(off[groups] <= 6) > 0.6
        coloured = np.maximum(np.abs(chroma[:, 0]), np.abs(chroma[:, 2])) > 12
        self._doppler = share((off > 1.5 * _OFF_TINT) & coloured) > 0.001
        self._usual = usual + knots[:, None]
        self._colours = colours[(off <= _OFF_TINT) & (coloured | (off <= 6))]

    def removed(self, pixels: Pixels) -> Plane:
        plain: Plane = cv2.transform(pixels, self._weights()[None])
        if not self._doppler:
            return plain
        expected = cv2.applyColorMap(grey(pixels), self._table[:, None])
        near = cv2.inRange(cv2.absdiff(pixels, expected), (0,) * 3, (_OFF_TINT,) * 3)  # type: ignore[call-overload]
        return cv2.copyTo(cv2.cvtColor(plain, cv2.COLOR_GRAY2RGB), near, pixels.copy())

    def _weights(self) -> NDArray[np.float64]:
        """Of red, green and blue in the grey."""
        sound = self._usual[self._usual.max(axis=1) < 250]
        if len(sound) < 4:
            return _LUMA
        dim, bright = sound[: len(sound) // 2].sum(axis=0), sound[-2:].sum(axis=0)
        if np.ptp(bright) / bright.max() < 0.88 * np.ptp(dim) / dim.max():
            return _LUMA  # The map pales towards white, and keeps the brightness.
        # The map scales each channel. The strongest is the grey itself, unless it runs past white.
        scales = sound.sum(axis=0) / sound.sum(axis=0).max()
        weights = np.where(self._colours.max(axis=0) < 255, _LUMA, 0)
        if share(self._colours == 255) < 0.001 or not weights @ scales:
            return np.asarray(_LUMA / (_LUMA @ scales))
        weights /= weights @ scales
        return np.asarray(weights * min(1, 255 / (self._colours @ weights).max()))
