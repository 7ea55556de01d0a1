"""Finds the scan on a scanner's screen, so that banners and menus are never analysed, shown or saved.

Speckle in a coarse sample marks where tissue surely is. Each such patch grows, line by line, until
it meets a straight edge with something drawn beyond it, or fades into the background.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.tissue import MIN_SIDE, Plane, block, grey, sample, share, speckled

_LEFT, _TOP, _RIGHT, _BOTTOM = range(4)  # In the order of a box.
_SAMPLES = 24_000  # In the coarse sample of a screen.
_ALONG = 64  # Pixels picked along each line.


class _Pane(NamedTuple):
    box: Box
    sharp: tuple[bool, ...] = (False,) * 4
    """For each side, whether it is a straight edge. Otherwise the echoes fade out there."""


def find_panes(pixels: Pixels) -> tuple[Box, ...]:
    """The scans in a frame, from the left or the top: none, one, or two for a dual view.

    A picture that is already just the scan is its own pane.
    """
    return tuple(pane.box for pane in _find(pixels))


class PaneTracker:
    """``find_panes`` for video."""

    def update(self, pixels: Pixels) -> tuple[Box, ...]:
        return find_panes(pixels)


def _find(pixels: Pixels) -> list[_Pane]:
    frame = Box.whole(pixels.shape)
    if min(frame.width, frame.height) < MIN_SIDE:
        return []
    if _fills(pixels):
        panes, noise = [_Pane(frame)], 0
    else:
        seeds, noise = _seeds(pixels)
        panes = []
        for seed in seeds:
            if all(pane.box.shared_area(seed) < 0.8 * seed.area for pane in panes):
                panes.append(_grown(pixels, seed, frame, noise))
        panes = _scans_among(pixels, _joined(panes))
        if len(panes) == 1 and _is_cropped(pixels, panes[0]):
            panes = [_Pane(frame)]
    if len(panes) == 1:
        return _halves(pixels, panes[0], noise)
    return sorted(panes, key=lambda pane: pane.box.x0 + pane.box.y0)


def _lines(pixels: Pixels, box: Box, rows: bool, along: int = _ALONG) -> Plane:
    """Every row of a box, or every column, as a row of a few grey pixels."""
    part = pixels[box.slices]
    if rows:
        return grey(sample(part, box.height, min(along, box.width)))
    return cv2.transpose(grey(part[:: max(box.height // along, 1)]))


def _fills(pixels: Pixels) -> bool:
    """Whether echoes reach all four edges, where a screen or a border would be flat."""
    edges = (pixels[:, 0], pixels[0], pixels[:, -1], pixels[-1])
    lines = grey(np.stack([edge[:: len(edge) // 32][:32] for edge in edges])).astype(np.int16)
    bends = np.sort(np.abs(lines[:, 2:] + lines[:, :-2] - 2 * lines[:, 1:-1]))
    contrast = np.ptp(np.sort(lines)[:, 2:-2], axis=1)
    return bool(bends[:, 12].min() > 0 and bends[:_BOTTOM, 15].min() > 3 and contrast[:_BOTTOM].min() > 24)


def _seeds(pixels: Pixels) -> tuple[list[Box], int]:
    """Boxes round the patches of speckle, largest first, and the levels of noise in the background."""
    height, width = pixels.shape[:2]
    step = max(round((height * width / _SAMPLES) ** 0.5), min(height, width, 192) // 64, 1)
    rows, columns = height // step, width // step
    levels = grey(sample(pixels[: rows * step, : columns * step], rows, columns))
    smooth = cv2.medianBlur(levels, 5)
    departure = cv2.absdiff(levels, smooth)
    # An analogue grabber adds noise to the background. So does depth: the lower half is no guide.
    level = cv2.morphologyEx(smooth[: rows // 2], cv2.MORPH_GRADIENT, block(9, 9)) <= 3
    calm = cv2.dilate(departure[: rows // 2], block(3, 3))[level]
    noise = int(np.bincount(calm).cumsum().searchsorted(len(calm) / 2)) if share(level) > 0.1 else 0
    outlines = cv2.findContours(speckled(departure, noise), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    patches = sorted(((cv2.contourArea(each), cv2.boundingRect(each)) for each in outlines), reverse=True)
    least = max(60, patches[0][0] / 30) if patches else 0
    return [
        Box(x * step, y * step, (x + across) * step, (y + down) * step)
        for area, (x, y, across, down) in patches[:8]
        if area >= least and min(across, down) >= 8
    ], noise


def _grown(pixels: Pixels, seed: Box, limit: Box, noise: int) -> _Pane:
    sides, sharp = list(seed), [False] * 4
    for side in (_TOP, _LEFT, _RIGHT, _BOTTOM):
        opposite, outwards = (side + 2) % 4, 1 if side >= _RIGHT else -1
        # It starts well inside, as a seed may have taken in text that touches the scan.
        start = sides[side] + (sides[opposite] - sides[side]) // 4
        band = list(sides)
        band[side], band[opposite] = limit[side], start
        lines = _lines(pixels, Box(*band), rows=side in (_TOP, _BOTTOM))
        reach, sharp[side] = _reach(
            lines if outwards > 0 else cv2.flip(lines, 0), abs(sides[side] - start), noise
        )
        sides[side] = start + outwards * reach
    return _Pane(Box(*sides), tuple(sharp))


def _reach(lines: Plane, known: int, noise: int) -> tuple[int, bool]:
    """How many lines belong to the scan, and whether it ends sharply. The seed has ``known``."""
    count = len(lines)
    if count < 5:
        return count, False
    # Echoes vary along a line. Text does too, but is thin and stands on black.
    varied = cv2.morphologyEx(lines, cv2.MORPH_GRADIENT, block(1, 3))
    ground = cv2.morphologyEx(lines, cv2.MORPH_OPEN, block(7, 3))
    ink = ((cv2.subtract(lines, ground) > 80) & (ground <= 4 + noise)).view(np.uint8)
    echoes = ((varied > 2 * noise) > cv2.dilate(ink, block(15, 3))).view(np.uint8)
    echoes[: max(known * 3 // 4, 1)] = 1
    faded = cv2.floodFill(echoes, None, (0, 0), 2, flags=8)[3][3]  # type: ignore[call-overload]

    # A straight edge: many pixels jump at once, to where it is calm. A thin line over tissue is not one.
    lines = lines[: faded + 12]
    ahead = cv2.morphologyEx(lines, cv2.MORPH_GRADIENT, block(4, 3), anchor=(1, 0))[4:]
    jump = cv2.min(cv2.absdiff(lines[4:], lines[3:-1]), cv2.absdiff(lines[4:], lines[:-4]))
    if jump is None:
        return faded, False
    jumps = _shares(jump > cv2.convertScaleAbs(ahead, alpha=2, beta=3))
    drawn = _shares(ahead <= cv2.convertScaleAbs(jump, alpha=0.3, beta=2 + 2 * noise))
    edges = np.flatnonzero((jumps > 0.25) & (drawn > 0.6)) + 4
    if len(edges) and edges[0] <= faded + 2:
        return int(edges[0]), True
    return faded, False


def _shares(mask: Plane) -> Plane:
    """Of each row."""
    return cv2.reduce(mask.view(np.uint8), 1, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel()


def _joined(panes: list[_Pane]) -> list[_Pane]:
    """Joins the parts of one scan, which a vessel, a chamber or a shadow has parted."""
    for index, first in enumerate(panes):
        for second in panes[:index]:
            if _one_scan(first, second):
                box = first.box.joined(second.box)
                sharp = [(first if first.box[side] == box[side] else second).sharp[side] for side in range(4)]
                rest = [pane for pane in panes if pane is not first and pane is not second]
                return _joined([_Pane(box, tuple(sharp)), *rest])
    return panes


def _one_scan(first: _Pane, second: _Pane) -> bool:
    if first.box.shared_area(second.box) > 0.15 * min(first.box.area, second.box.area):
        return True
    upper, lower = sorted((first, second), key=lambda pane: pane.box.y0)
    above, below = upper.box, lower.box
    return (
        not (upper.sharp[_BOTTOM] or lower.sharp[_TOP])
        and above.joined(below).width < 1.15 * above.width
        and below.y0 - above.y1 < 0.1 * above.joined(below).height
    )


def _scans_among(pixels: Pixels, panes: list[_Pane]) -> list[_Pane]:
    """Leaves out traces and thumbnails."""
    panes = [pane for pane in panes if min(pane.box.width, pane.box.height) >= MIN_SIDE]
    panes = [pane for pane in panes if not any(_is_trace(pane.box, other.box) for other in panes)]
    largest = max((pane.box.area for pane in panes), default=0)
    return [pane for pane in panes if pane.box.area > 0.3 * largest]


def _is_trace(box: Box, scan: Box) -> bool:
    """Spectral Doppler and M-mode sweep a long strip under the scan. A dual view's panes are equally wide."""
    return (
        box.y0 >= scan.y1
        and box.width > 2 * box.height
        and scan.height > 0.4 * box.height
        and box.width / box.height > 1.6 * scan.width / scan.height
    )


def _is_cropped(pixels: Pixels, pane: _Pane) -> bool:
    """Whether the frame is just this scan, with its own shadows round it."""
    frame = Box.whole(pixels.shape)
    return not any(pane.sharp) and pane.box[:_BOTTOM] == frame[:_BOTTOM]


def _halves(pixels: Pixels, pane: _Pane, noise: int) -> list[_Pane]:
    """The two panes of a dual view that has little or no gap, or else the pane itself."""
    for first, second in _cuts(pixels, pane.box):
        return [_grown(pixels, half, half, noise) for half in (first, second)]
    return [pane]


def _cuts(pixels: Pixels, box: Box) -> Iterator[tuple[Box, Box]]:
    x0, y0, x1, y1 = box
    if min(box.width, box.height) < 3 * MIN_SIDE:
        return
    left, top = x0 + box.width * 3 // 10, y0 + box.height * 3 // 10
    if seam := _seam(_lines(pixels, Box(left, y0, x1 - left + x0, y1), rows=False, along=32)):
        yield box._replace(x1=left + seam), box._replace(x0=left + seam)
    if seam := _seam(_lines(pixels, Box(x0, top, x1, y1 - top + y0), rows=True, along=32)):
        yield box._replace(y1=top + seam), box._replace(y0=top + seam)


def _seam(lines: Plane) -> int | None:
    """The line at which one picture gives way to another."""
    steps = cv2.absdiff(lines[1:], lines[:-1])
    usual = cv2.addWeighted(steps[:-6], 1.5, steps[6:], 1.5, 2)
    jumps = _shares(steps[3:-3] > usual)[8:-8]
    at = int(jumps.argmax()) + 12
    if jumps[at - 12] < 0.45:
        return None
    # Tissue carries on across a drawn line, such as the side of a Doppler box.
    before, across, after = cv2.absdiff(lines[at - 9 : at + 4 : 6], lines[at - 3 : at + 10 : 6])
    return at if share(across > np.minimum(before, after)) > 0.7 and across.mean() > 8 else None
