"""Finds the scan on a scanner's screen, so that banners and menus are never analysed, shown or saved.

Speckle in a coarse sample marks where tissue surely is. Each such patch grows, line by line, until
it meets a straight edge with something drawn beyond it, or fades into the background.
"""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.core.tissue import MIN_SIDE, Plane, block, grey, sample, share, speckled, spread, why_not_a_scan

_LEFT, _TOP, _RIGHT, _BOTTOM = range(4)  # In the order of a box.
_SAMPLES = 24_000  # In the coarse sample of a screen.
_ALONG = 70  # Pixels picked along each line. OpenCV's median is four times slower on fewer.
_GLANCE = (54, 96)  # Rows and columns that the tracker compares from frame to frame.
_SEARCH_EVERY = 10  # Frames.
_PATIENCE = 30  # Frames for which a box may be much larger than its tissue.


class _Pane(NamedTuple):
    box: Box
    sharp: tuple[bool, ...] = (False,) * 4
    """For each side, whether it is a straight edge. Otherwise the echoes fade out there."""

    @property
    def is_linear(self) -> bool:
        return self.sharp[_LEFT] and self.sharp[_RIGHT]


def find_panes(pixels: Pixels) -> tuple[Box, ...]:
    """The scans in a frame, from the left or the top: none, one, or two for a dual view.

    A picture that is already just the scan is its own pane. Every pane has passed ``why_not_a_scan``.
    """
    return tuple(pane.box for pane in _find(pixels))


class PaneTracker:
    """``find_panes`` for video: its boxes stay still while the tissue moves, and most frames cost little.

    It searches again as soon as the screen changes round the panes, or something is drawn along their edges.
    """

    def __init__(self) -> None:
        self._shape: tuple[int, ...] = ()
        self._panes: list[_Pane] = []
        self._searched: tuple[Plane, Plane]  # The sample and the outline of the frame that was last searched.
        self._settled: Plane  # The frame in which the boxes last moved, in grey.
        self._since_search = self._too_large = 0

    def update(self, pixels: Pixels) -> tuple[Box, ...]:
        levels = grey(sample(pixels, *_GLANCE))
        if pixels.shape != self._shape:
            self._shape, self._panes = pixels.shape, []
        self._since_search += 1
        if not self._panes or self._since_search >= _SEARCH_EVERY or self._has_changed(pixels, levels):
            found = _find(pixels)
            steady = self._steadied(pixels, found)
            if steady != self._panes:
                self._panes, self._settled = steady, grey(pixels[::2, ::2]).copy()
            self._searched, self._since_search = (levels, self._outline(pixels)), 0
        return tuple(pane.box for pane in self._panes)

    def _outline(self, pixels: Pixels) -> Plane:
        """How much of each pane's edges, and of two lines through its middle, is flat."""
        lines = []
        for pane in self._panes:
            part = pixels[pane.box.slices]
            lines += [*part[[0, len(part) // 2, -1]], *part[:, [0, part.shape[1] // 2, -1]].swapaxes(0, 1)]
        picked = grey(np.stack([_along(line) for line in lines])) if lines else block(1, 2)
        return _shares(cv2.absdiff(picked[:, 1:], picked[:, :-1]) <= 2)

    def _has_changed(self, pixels: Pixels, levels: Plane) -> bool:
        before, outline = self._searched
        changed = cv2.absdiff(levels, before) > 16
        down, across = np.divide(_GLANCE, pixels.shape[:2])
        for (x0, y0, x1, y1), _ in self._panes:
            changed[int(y0 * down) : int(y1 * down) + 1, int(x0 * across) : int(x1 * across) + 1] = False
        return share(changed) > 0.002 or bool((self._outline(pixels) > outline + 0.25).any())

    def _steadied(self, pixels: Pixels, found: list[_Pane]) -> list[_Pane]:
        if len(found) != len(self._panes):
            return found
        steady = [self._held(pixels, old, new) for old, new in zip(self._panes, found, strict=True)]
        # A fan has no straight edge to tell a change of depth from a passing shadow, but shadows pass.
        loose = any(
            new.box.width < 0.85 * kept.box.width
            or (new.box.area < 0.8 * kept.box.area and not kept.is_linear)
            for kept, new in zip(steady, found, strict=True)
        )
        self._too_large = self._too_large + self._since_search if loose else 0
        return found if self._too_large > _PATIENCE else steady

    def _held(self, pixels: Pixels, old: _Pane, new: _Pane) -> _Pane:
        """The old pane, grown to take in the new one, unless the layout has changed."""
        sides = list(old.box)
        for side, (was, now) in enumerate(zip(old.box, new.box, strict=True)):
            outwards = now - was if side >= _RIGHT else was - now
            if not new.is_linear or not new.sharp[side]:
                sides[side] = now if outwards > 0.04 * old.box.height else was
            elif abs(outwards) > 3:
                return new
        box = Box(*sides)
        if box.shared_area(new.box) < 0.8 * new.box.area or self._shows_more(pixels, box, new.box):
            return new
        return old if box == old.box else _Pane(box, new.sharp)

    def _shows_more(self, pixels: Pixels, box: Box, tissue: Box) -> bool:
        """Whether anything bright, such as a name, has appeared in the part of ``box`` that is not tissue."""
        x0, y0, x1, y1 = (side // 2 for side in box)
        now = grey(pixels[2 * y0 : 2 * y1 : 2, 2 * x0 : 2 * x1 : 2])
        appeared = (now > 64) & (cv2.absdiff(now, self._settled[y0:y1, x0:x1]) > 32)
        left, top, right, bottom = (side // 2 for side in tissue.shifted(-box.x0, -box.y0))
        appeared[max(top - 2, 0) : max(bottom + 3, 0), max(left - 2, 0) : max(right + 3, 0)] = False
        return bool(np.count_nonzero(appeared) > 12)


def _find(pixels: Pixels) -> list[_Pane]:
    frame = Box.whole(pixels.shape)
    panes = _apart(pixels)
    if len(panes) == 1:
        (pane,) = [_Pane(frame)] if _is_cropped(pixels, panes[0]) else panes
        panes = [
            _Pane(part.box.shifted(half.x0, half.y0), tuple(map(max, part.sharp, pane.sharp)))
            for half in _halves(pixels, pane.box)
            for part in _apart(pixels[half.slices])
        ] or [pane]
    panes = [pane for pane in panes if not why_not_a_scan(pixels[pane.box.slices])]
    return sorted(panes, key=lambda pane: pane.box.x0 + pane.box.y0)


def _apart(pixels: Pixels) -> list[_Pane]:
    """The scans that have some background between them."""
    frame = Box.whole(pixels.shape)
    if min(frame.width, frame.height) < MIN_SIDE:
        return []
    if _fills(pixels):
        return [_Pane(frame)]
    seeds, noise = _seeds(pixels)
    panes: list[_Pane] = []
    for seed in seeds:
        if all(pane.box.shared_area(seed) < 0.5 * seed.area for pane in panes):
            pane = _grown(pixels, seed, noise)
            # A small seed sees too little of each side to judge it.
            panes.append(_grown(pixels, pane.box, noise) if pane.box.area > 2.5 * seed.area else pane)
    return _scans_among(_joined(pixels, panes), frame)


def _lines(pixels: Pixels, box: Box, rows: bool, along: int = _ALONG) -> Plane:
    """Every row of a box, or every column, as a row of a few grey pixels."""
    part = pixels[box.slices]
    if rows:
        return grey(sample(part, box.height, min(along, box.width)))
    return cv2.transpose(grey(part[:: max(box.height // along, 1)]))


def _along(line: Plane) -> Plane:
    return line[:: len(line) // 32][:32]


def _fills(pixels: Pixels) -> bool:
    """Whether echoes reach all four edges, where a screen or a border would be flat."""
    edges = (pixels[:, 0], pixels[0], pixels[:, -1], pixels[-1])
    lines = grey(np.stack([_along(edge) for edge in edges])).astype(np.int16)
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
    noise = _noise(smooth, departure)
    tissue = speckled(departure, (noise + 1) // 2)
    # With nothing drawn on it, this is a very faint scan and not a noisy screen.
    if noise and spread(smooth, 1, 9).max() < 8 * noise:
        tissue, noise = speckled(departure), 0
    outlines = cv2.findContours(tissue, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    patches = sorted(((cv2.contourArea(each), cv2.boundingRect(each)) for each in outlines), reverse=True)
    least = max(60, patches[0][0] / 30) if patches else 0
    return [
        Box(x * step, y * step, (x + across) * step, (y + down) * step)
        for area, (x, y, across, down) in patches[:8]
        if area >= least and min(across, down) >= 6
    ], noise


def _noise(smooth: Plane, departure: Plane) -> int:
    """The levels that an analogue grabber adds to the background, at the top of a screen or all over."""
    nearby, (rows, columns) = cv2.dilate(departure, block(3, 3)), smooth.shape
    if share(nearby[rows // 8 : -rows // 8, columns // 8 : -columns // 8] == 0) > 0.15:
        return 0  # Only a scaler's margins escape noise.
    smooth, nearby = smooth[: rows // 2], nearby[: rows // 2]  # Deep tissue looks like noise.
    noisy = spread(smooth, 3, 25) <= np.minimum(nearby, 4)  # Unlike faint tissue, noise smooths away.
    noisy &= nearby > 0
    if share(noisy) < 0.15 and share(noisy[: len(noisy) // 6]) < 0.4:
        return 0
    return int(np.bincount(nearby[noisy]).cumsum().searchsorted(np.count_nonzero(noisy) / 2))


def _grown(pixels: Pixels, seed: Box, noise: int) -> _Pane:
    limit = Box.whole(pixels.shape)
    sides, sharp = list(seed), [False] * 4
    for turn, side in enumerate((_TOP, _BOTTOM, _LEFT, _RIGHT, _BOTTOM)):
        # A seed above a wide shadow misses the tissue that goes on down beside it.
        if turn == 4 and (sharp[_BOTTOM] or sides[_RIGHT] - sides[_LEFT] < 1.1 * seed.width):
            break
        opposite, outwards = (side + 2) % 4, 1 if side >= _RIGHT else -1
        # It starts well inside, as a seed may have taken in text that touches the scan.
        start = sides[side] + (sides[opposite] - sides[side]) // 4
        band = list(sides)
        band[side], band[opposite] = limit[side], start
        lines = _lines(pixels, Box(*band), rows=side in (_TOP, _BOTTOM))
        lines = lines if outwards > 0 else cv2.flip(lines, 0)
        known = abs(sides[side] - start)
        if side == _TOP:
            lines = lines[: _first_text(pixels[Box(*band).slices][::-1], lines, known // 2)]
        reach, sharp[side] = _reach(lines, known, noise)
        sides[side] = start + outwards * reach
    pane = _Pane(Box(*sides), tuple(sharp))
    return _deepened(pixels, pane, limit, noise) if pane.is_linear else pane


def _deepened(pixels: Pixels, pane: _Pane, limit: Box, noise: int) -> _Pane:
    """Below its last echo, a linear scan goes on for as long as its black differs from the screen's."""
    x0, _, x1, y1 = pane.box
    if x0 <= limit.x0 or x1 >= limit.x1 or y1 >= limit.y1:
        return pane
    beside = grey(pixels[y1 : limit.y1, [max(x0 - 3, 0), min(x1 + 2, limit.x1 - 1)]])
    within = np.sort(_lines(pixels, Box(x0, y1, x1, limit.y1), rows=True, along=9))[:, 4].astype(int)
    dark = (within > 0) & (within <= 8) if pane.sharp[_BOTTOM] else within <= 40
    differs = np.abs(beside - within[:, None]).min(axis=1) > noise
    depth = int((dark & differs).argmin())
    return pane if differs[depth] else pane._replace(box=pane.box._replace(y1=y1 + depth))


def _first_text(band: Pixels, lines: Plane, start: int) -> int | None:
    """The line at which a long row of text begins. Names are written above the scan."""
    steps = cv2.absdiff(lines[start:, 1:], lines[start:, :-1])
    even = _shares(steps <= 10)
    strokes = _shares(steps > 50)
    written = (strokes > 0.15) & (strokes + even > 0.55)
    for row in np.flatnonzero(written[:-4] & written[2:-2] & written[4:]):
        # Unlike bright fascia, it follows a gap and its strokes are narrow.
        whole = grey(band[start + row + 2][None])
        narrow = share(cv2.absdiff(whole[:, 2:], whole[:, :-2]) > 40) > 0.4 * strokes[row + 2]
        if narrow and even[max(row - 8, 0) : row + 1].max() > 0.75:
            return max(start + int(row) - 2, 1)
    return None


def _reach(lines: Plane, known: int, noise: int) -> tuple[int, bool]:
    """How many lines belong to the scan, and whether it ends sharply. The seed has ``known``."""
    count = len(lines)
    lines = cv2.copyMakeBorder(lines, 0, 8, 0, 0, cv2.BORDER_REPLICATE)
    if noise:
        varied = spread(cv2.medianBlur(lines, 5), 3, 3) > noise // 2 + 1
    else:
        # Echoes vary both along a line and across it. Shading varies in one direction, and by little.
        along = spread(lines, 1, 3)
        varied = (cv2.min(along, spread(lines, 5, 1)) > 0) | (cv2.min(along, spread(lines, 17, 1)) > 3)
    varied |= lines == 255  # Too much gain burns the speckle out.
    furthest = _connected(varied[:count], known)
    lines = lines[: furthest + 12]
    edge, after_tissue = _straight_edge(lines, noise)
    if edge and after_tissue:
        return min(edge, count), True

    # Text varies too, but its strokes stand on the background, and ringing joins them to the scan.
    floor = cv2.morphologyEx(lines, cv2.MORPH_OPEN, block(1, 5))
    background = min(int(np.sort(lines[-1])[lines.shape[1] // 4]) + noise, 230)
    ink = (cv2.subtract(lines, floor) > 60) & (floor <= background + 6)
    clear = cv2.dilate(ink.view(np.uint8), block(15, 7)) == 0
    solid = cv2.erode(lines, block(5, 1)) > background + 12
    faded = _connected(varied[:furthest] & (solid | clear)[:furthest], known)
    return (min(edge, count), True) if edge and edge <= faded + 4 else (faded, False)


def _straight_edge(lines: Plane, noise: int) -> tuple[int, bool]:
    """The first line at which many pixels jump to an even level, or 0, and whether tissue comes before it."""
    # The median keeps straight edges, and drops ticks, thin lines, noise and the ringing of compression.
    ground = cv2.medianBlur(lines, 5)
    jump = cv2.absdiff(ground[4:-2], ground[:-6])
    after = cv2.absdiff(ground[4:-2], ground[6:])
    along = cv2.absdiff(ground[:, 3:], ground[:, :-3])
    jumped = _shares(jump > cv2.convertScaleAbs(after, alpha=4, beta=7))
    even = _shares(along[4:-2] <= cv2.convertScaleAbs(jump[:, 3:], alpha=0.03, beta=2 + noise // 4))
    blurred = np.flatnonzero((jumped > 0.25) & (even > 0.66))
    # The wall of a vessel or a cyst is not quite straight: some tissue carries on across the line.
    beyond = ground[blurred + 5, 3:].astype(np.int16)
    brighter = beyond - np.sort(beyond)[:, beyond.shape[1] // 2, None] > 12
    blurred = blurred[(brighter & (along[blurred + 5] > 4) & (jump[blurred, 3:] < 24)).mean(axis=1) < 0.08]
    steps = cv2.absdiff(lines[1:], lines[:-1])
    flat = _shares(cv2.absdiff(lines[:, 1:], lines[:, :-1]) <= 1) > 0.85
    # Without compression, an edge is exact: an uneven line, and then a flat one.
    exact = np.flatnonzero(flat[1:] & ~flat[:-1] & (_shares(steps > (3 if len(blurred) else 1)) > 0.5)) + 1
    if not len(blurred):
        return (int(exact[0]), True) if len(exact) else (0, False)
    first = blurred[0]
    # A layer under the skin can pass for a blurred edge, but it is never quite even.
    if len(exact) and exact[0] < first + 32 and not flat[first + 4 : exact[0]].any():
        return int(exact[0]), True
    later = blurred[(blurred > first + 6) & (blurred < first + 32)]
    if len(later) and _shares(along[first + 4 : later[0] + 1] <= 1).max() < 0.66:
        first = later[0]
    return int(first + 1 + steps[first : first + 7].sum(axis=1).argmax()), share(along[first] <= 2) < 0.6


def _connected(echoes: Plane, known: int) -> int:
    """How many lines have echoes that are joined to the seed."""
    marked = echoes.astype(np.uint8)
    marked[: max(known * 3 // 4, 1)] = 1
    return int(cv2.floodFill(marked, None, (0, 0), 2, flags=8)[3][3])


def _shares(mask: Plane) -> Plane:
    """Of each row."""
    return cv2.reduce(mask.view(np.uint8), 1, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel()


def _joined(pixels: Pixels, panes: list[_Pane]) -> list[_Pane]:
    """Joins the parts of one scan, which a vessel, a chamber or a shadow has parted."""
    for index, first in enumerate(panes):
        for second in panes[:index]:
            if _one_scan(first, second) or _flank_a_shadow(pixels, first, second):
                box = first.box.joined(second.box)
                sharp = [(first if first.box[side] == box[side] else second).sharp[side] for side in range(4)]
                rest = [pane for pane in panes if pane is not first and pane is not second]
                return _joined(pixels, [_Pane(box, tuple(sharp)), *rest])
    return panes


def _one_scan(first: _Pane, second: _Pane) -> bool:
    if first.box.shared_area(second.box) > 0.15 * min(first.box.area, second.box.area):
        return True
    upper, lower = sorted((first, second), key=lambda pane: pane.box.y0)
    above, below = upper.box, lower.box
    both = above.joined(below)
    if min(above.height, below.height) > max(0.42 * both.height, 0.5 * both.width):
        return False  # A stacked dual view. One with a shallower pane is parted again at its seam.
    if both.width < 1.1 * min(above.width, below.width):
        return below.y0 - above.y1 < 0.25 * both.height
    return (
        not (lower.sharp[_TOP] or _is_trace(below, above))
        and both.width < 1.3 * max(above.width, below.width)
        and min(above.area, below.area) > 0.1 * max(above.area, below.area)
        and below.y0 - above.y1 < 0.1 * both.height
    )


def _flank_a_shadow(pixels: Pixels, first: _Pane, second: _Pane) -> bool:
    """Two linear panes face each other with abrupt edges. Echoes fade into a shadow, as behind a cancer."""
    left, right = sorted((first, second))
    level = abs(left.box.y0 - right.box.y0) < 0.05 * max(left.box.height, right.box.height)
    # Two fans fade on every side too, but have no straight one, and nothing in their upper corners.
    corners = grey(pixels[left.box.y0 :, [left.box.x0 + 3, right.box.x1 - 4]][: left.box.height // 4 + 1])
    straight = left.sharp[_RIGHT] or right.sharp[_LEFT] or bool(np.ptp(corners, axis=0).min() > 24)
    return level and straight and _fades(pixels, left, _RIGHT) and _fades(pixels, right, _LEFT)


def _fades(pixels: Pixels, pane: _Pane, side: int) -> bool:
    at = pane.box[side]
    across = pane.box._replace(x0=at - 12, x1=at + 12).within(pixels.shape[:2])
    levels = _lines(pixels, across, rows=False).mean(axis=1)
    return not pane.sharp[side] or bool(np.abs(levels[3:] - levels[:-3]).max() < 0.5 * np.ptp(levels))


def _scans_among(panes: list[_Pane], frame: Box) -> list[_Pane]:
    """Leaves out traces and thumbnails."""
    panes = [pane for pane in panes if not _is_thumbnail(pane.box, frame)]
    panes = [pane for pane in panes if not any(_is_trace(pane.box, other.box) for other in panes)]
    if len(panes) < 2:
        return panes
    main = max((pane.box for pane in panes), key=lambda box: box.area)
    return [pane for pane in panes if _is_second_pane(pane.box, main)]


def _is_second_pane(box: Box, main: Box) -> bool:
    """A dual view's other pane may be narrower, or shallow for its shadows, but is no thumbnail."""
    level = main.y0 - 0.05 * main.height < box.y0 < main.y0 + 0.3 * main.height
    across, down = box.width / main.width, box.height / main.height
    beside = level and (across > 0.5 or (across > 0.25 and down > 0.4))
    return beside or across * down > 0.5 or min(across, down) > 0.5


def _is_thumbnail(box: Box, frame: Box) -> bool:
    """Earlier pictures line the sides or the foot of a screen, even while its scan area is empty."""
    aside = box.x1 < 0.2 * frame.x1 or box.x0 > 0.8 * frame.x1 or box.y0 > 0.75 * frame.y1
    return min(box.width, box.height) < (max(200, frame.height // 5) if aside else MIN_SIDE)


def _is_trace(box: Box, scan: Box) -> bool:
    """Spectral Doppler and M-mode sweep a long strip under the scan. A dual view's panes are equally wide."""
    return (
        box.y0 >= scan.y1
        and box.width > 2 * box.height
        and abs(box.width - scan.width) > 0.1 * scan.width
        and scan.height > 0.4 * box.height
        and box.width / box.height > 1.6 * scan.width / scan.height
    )


def _is_cropped(pixels: Pixels, pane: _Pane) -> bool:
    """Whether the frame is just this scan, with its own shadows round it."""
    height, width = pixels.shape[:2]
    left, top, right, bottom = margins = np.abs(np.subtract(pane.box, (0, 0, width, height))).tolist()
    if min(margins) > 0 or np.count_nonzero(np.multiply(margins, pane.sharp)) > 1:
        return False
    if max(left, top, right) > 0.03 * min(height, width):
        return False
    return bottom < 8 or not (pane.sharp[_BOTTOM] or pixels[-bottom::2, ::2].max() > 64)


def _halves(pixels: Pixels, box: Box) -> tuple[Box, ...]:
    """The two sides of a dual view that has little or no gap, or else nothing."""
    if min(box.width, box.height) < 3 * MIN_SIDE:
        return ()
    left, top = box.x0 + box.width * 3 // 10, box.y0 + box.height * 3 // 10
    if at := _seam(_lines(pixels, box._replace(x0=left, x1=box.x1 - left + box.x0), rows=False, along=32)):
        return box._replace(x1=left + at), box._replace(x0=left + at)
    if at := _seam(_lines(pixels, box._replace(y0=top, y1=box.y1 - top + box.y0), rows=True, along=32)):
        return box._replace(y1=top + at), box._replace(y0=top + at)
    return ()


def _seam(lines: Plane) -> int | None:
    """The line at which one picture gives way to another."""
    steps = cv2.absdiff(lines[1:], lines[:-1])
    jumps = _shares(steps[3:-3] > cv2.convertScaleAbs(cv2.min(steps[:-6], steps[6:]), alpha=2, beta=5))[8:-9]
    sizes = cv2.reduce(steps, 1, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel()
    at = int((jumps * sizes[11:-12]).argmax()) + 12
    if jumps[at - 12] < 0.5 or sizes[at - 1] < 2.8 * np.quantile(sizes[max(at - 25, 0) : at + 25], 0.75):
        return None
    # Tissue carries on across a drawn line, such as the side of a Doppler box.
    before, across, after = np.median(
        cv2.absdiff(lines[at - 12 : at + 5 : 8], lines[at - 4 : at + 13 : 8]), axis=1
    )
    return at if across > max(2 * min(before, after) + 2, 8) else None
