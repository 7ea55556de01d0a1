"""Finds the tissue in a slice, and removes whatever else would set the range of the authors' stretch.

A slice is measured once, as the least and largest value in each cell of a coarse grid. Each rule reads only
those, and proposes a repair if it sees cause. So a clean slice is never copied, and a GPU need not send it
to the host.

The limits leave 154 real BCS-DBT slices unchanged, with their calcifications, clips and beads. Their
brightest pixels reach 2.0 times the level of the top 0.5% of cells, and 3.9 times that of the densest square
centimetre. Metal below the limits looks like a calcification, so it stays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from radedge.core.contrast import Span, is_blank, span_of
from radedge.core.geometry import Box, Size, Window
from radedge.core.volumes import Stored, Volume
from radedge.cuda.arrays import GpuImage
from radedge.execution.sequence import Picture

Mask = NDArray[np.bool_]
Repair = Callable[[Stored], Stored | None]  # A repaired copy, or None if the pixels show that all is well.

MAX_CELLS = 160  # Along a side. A cell is then about 1.5 mm wide.
_MOST_REPAIRS = 8
_TEXT, _BRIGHT = "padding, text or markers", "hot pixels or metal"
_OFFSET, _GLARE = "an offset of the tissue's values", "the excess brightness of spots"


class Survey(NamedTuple):
    span: Span
    tissue: Box
    """Around all that the stretch leaves brighter than black. It is empty if the slice is flat."""
    edges: tuple[int, int]
    """The sums of the first and the last column."""

    def needs_turning(self, laterality: str | None) -> bool:
        """Whether the breast lies on the other side of the slice from the one that the view names."""
        return laterality is not None and laterality != ("R" if self.edges[0] < self.edges[1] else "L")


@dataclass(frozen=True)
class SliceWindow(Window):
    """A window that carries its slice's survey, so that the host's steps need not measure again."""

    span: Span
    tissue: Box


@dataclass(frozen=True, eq=False)
class Surveyed:
    """A slice that is ready for the detectors, in its stored orientation."""

    pixels: Stored | GpuImage
    survey: Survey
    set_aside: tuple[str, ...] = ()
    """What was removed from it."""
    excess: Stored | None = None
    """How much brighter each pixel was, where metal or hot pixels were dimmed."""

    @property
    def shape(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def blank(self) -> bool:
        return is_blank(self.survey.span)

    @property
    def values(self) -> Stored:
        """Of a slice on the host."""
        assert not isinstance(self.pixels, GpuImage)
        return self.pixels

    def tissue(self, turned: bool) -> Box:
        box = self.survey.tissue
        return box.turned(self.shape) if turned and box.width else box

    def picture(self, window: Window | None = None, turned: bool = False) -> Picture:
        """What the detectors' runner takes. ``window`` is in the turned slice."""
        pixels, w = self.pixels, window or Window.whole(self.shape, 1)
        if turned:
            pixels = pixels.turned() if isinstance(pixels, GpuImage) else pixels[::-1, ::-1]
        place = w.region, w.width, w.height, w.left, w.top, w.side
        return Picture(pixels, SliceWindow(*place, self.survey.span, self.tissue(turned)))


def read_slice(volume: Volume, index: int, as_published: bool = False) -> Surveyed:
    values = volume.decode(index)
    return surveyed(values) if as_published else cleaned(values, volume.padding)


def surveyed_half(values: Stored | None, padding: Span | None, as_published: bool) -> Surveyed | None:
    """A slice at half its size. None unless it is plain at that size that it is neither blank nor unclean."""
    if values is None:
        return None
    cells = Cells.of(values)
    faint = cells.span[1] - cells.span[0] < 8  # The wavelet can widen a blank slice's span.
    if faint or (not as_published and may_need_cleaning(cells, padding)):
        return None
    return Surveyed(values, _survey(values, cells))


def is_turned(volume: Volume, laterality: str | None, as_published: bool = False) -> bool:
    """As a search decides it: by the first slice that is not blank."""
    slices = (read_slice(volume, index, as_published) for index in range(len(volume) if laterality else 0))
    return next((each.survey.needs_turning(laterality) for each in slices if not each.blank), False)


def surveyed(values: Stored) -> Surveyed:
    """As it is."""
    return Surveyed(values, _survey(values, Cells.of(values)))


def cleaned(values: Stored, padding: Span | None = None) -> Surveyed:
    """With all but its tissue removed. ``values`` is never changed, and a clean slice keeps it."""
    cells = Cells.of(values)
    removed: list[str] = []
    excess: Stored | None = None  # What the rule for bright spots took from each pixel.
    for _ in range(_MOST_REPAIRS):  # One fault can hide another.
        for name, repair in _repairs(cells, None if removed else padding):
            if (repaired := repair(values)) is not None:
                if name == _BRIGHT:
                    taken = values - np.minimum(values, repaired)
                    excess = taken if excess is None else np.maximum(excess, taken)
                values, cells = repaired, Cells.of(repaired)
                removed.append(name)
                break
        else:
            break
    if excess is not None and (kept := _possible_lesions(cells, values, excess)).any():
        restored = np.minimum(excess[kept], cells.span[1] - values[kept])
        values[kept] += restored
        excess[kept] -= restored
        cells = Cells.of(values)
        removed = [name for name in (*removed, _GLARE) if name != _BRIGHT or excess[~kept].any()]
    return Surveyed(values, _survey(values, cells), tuple(dict.fromkeys(removed)), excess)


def may_need_cleaning(cells: Cells, padding: Span | None) -> bool:
    """If not, ``cleaned`` would leave the slice as it is."""
    return any(_repairs(cells, padding))


def cell_side(shape: Size) -> int:
    return max(-(-max(shape) // MAX_CELLS), 4)


@dataclass(frozen=True, eq=False)
class Cells:
    """The least and largest value in each square of ``side`` pixels. ``measure_cells`` is its kernel."""

    lows: Stored
    highs: Stored
    side: int

    @classmethod
    def of(cls, values: Stored) -> Cells:
        side = cell_side((values.shape[0], values.shape[1]))

        def by_bands(extreme: np.ufunc, rows: Stored) -> Stored:
            """Transposed, since NumPy is quick only at reducing whole rows."""
            whole = len(rows) // side * side
            bands = [extreme.reduce(rows[:whole].reshape(-1, side, rows.shape[1]), axis=1)]
            bands += [extreme.reduce(rows[whole:], keepdims=True)] if whole < len(rows) else []
            return np.asarray(cv2.transpose(np.concatenate(bands)))

        lows, highs = (by_bands(each, by_bands(each, values)) for each in (np.minimum, np.maximum))
        return cls(lows, highs, side)

    @cached_property
    def span(self) -> Span:
        return int(self.lows.min()), int(self.highs.max())

    @cached_property
    def ranked_highs(self) -> Stored:
        return np.sort(self.highs, axis=None, kind="stable")  # For 16 bits, that is a radix sort.

    @cached_property
    def noise(self) -> int:
        """Twice how far the air rises above the least value, if a twentieth of the slice is air."""
        return 2 * (int(self.ranked_highs[self.highs.size // 20]) - self.span[0])

    @cached_property
    def air(self) -> int:
        """The largest value that counts as air."""
        low, high = self.span
        return low + min(self.noise, (high - low) // 8)

    @cached_property
    def body(self) -> Stored:
        """The lows of the cells that hold no air, in order. Nothing thinner than a cell shows in them."""
        return np.sort(self.lows[self.lows > self.air], kind="stable")

    @cached_property
    def dense(self) -> int:
        """A level that a square centimetre or so of the densest tissue exceeds throughout."""
        count = max(self.lows.size // 500, 4)
        return int(self.body[-count]) if len(self.body) >= count else self.air

    @cached_property
    def solid(self) -> bool:
        """Whether the tissue is brighter than the air throughout. A narrow window turns fat black."""
        return bool(3 * len(self.body) >= 2 * np.count_nonzero(self.highs > self.air))

    def enlarged(self, cells: Mask, shape: tuple[int, ...]) -> Mask:
        return cells.repeat(self.side, 0).repeat(self.side, 1)[: shape[0], : shape[1]]


def _survey(values: Stored, cells: Cells) -> Survey:
    low, high = cells.span
    first, last = values[:, [0, -1]].sum(axis=0, dtype=np.int64).tolist()
    if low == high:
        return Survey(cells.span, Box(0, 0, 0, 0), (first, last))
    faintest = low - (low - high) // 255

    def ends(highs: Stored, rows: Stored) -> tuple[int, int]:
        """Only the first and the last band of cells that hold tissue need their pixels read."""
        bands = np.flatnonzero(highs.max(axis=1) >= faintest)[[0, -1]] * cells.side
        top, bottom = (at + np.flatnonzero(rows[at : at + cells.side].max(1) >= faintest) for at in bands)
        return int(top[0]), int(bottom[-1]) + 1

    (y0, y1), (x0, x1) = ends(cells.highs, values), ends(cells.highs.T, values.T)
    return Survey(cells.span, Box(x0, y0, x1, y1), (first, last))


def _repairs(cells: Cells, padding: Span | None) -> Iterator[tuple[str, Repair]]:
    low, high = cells.span
    # Padding that is the darkest value is no different from air, and real files declare their air so.
    if padding and low < padding[0] <= high:
        yield (
            "declared padding",
            lambda values: _filled(values, (values >= padding[0]) & (values <= padding[1])),
        )
    if is_blank(cells.span) or min(cells.lows.shape) < 8:  # Too small to tell what is usual in it.
        return
    rules = ((_TEXT, _background), (_TEXT, _islands), (_TEXT, _flat), (_BRIGHT, _bright), (_OFFSET, _offset))
    for name, rule in rules:
        for repair in rule(cells):
            yield name, repair


def _background(cells: Cells) -> Iterator[Repair]:
    """Bright padding, flat or not: a wide area, twice as bright as the rest and more even than it."""
    low, high = cells.span
    middle = (low + high) // 2
    bright = cells.ranked_highs[np.count_nonzero(cells.highs <= middle) :]
    if len(bright) > cells.highs.size // 20 and high - int(bright[0]) < min(cells.noise, high - low) // 8:
        yield lambda values: _filled(values, values > middle)


def _islands(cells: Cells) -> Iterator[Repair]:
    """Markers lie apart in the air, and have sharp edges. Skin folds come in from the chest wall."""
    low, high = cells.span
    air = max(cells.air, low + (high - low) // 255)
    lit = cells.highs > air
    count, found = cv2.connectedComponents(lit.view(np.uint8))
    labels = np.asarray(found, np.int32)
    if count < 3 or not cells.solid:
        return
    textured = np.bincount(labels[cells.highs > cells.lows], minlength=count)
    body = 1 + int(textured[1:].argmax())
    breast = labels == body
    # Unless this is a breast, and the air is far darker, the "air" may be fat and the islands masses.
    faint = 8 * max(cells.noise, air - low) > np.median(cells.highs[breast]) - low
    if faint or 2 * textured[body] < np.count_nonzero(breast):
        return
    apart, areas = lit & ~breast, np.bincount(labels[lit], minlength=count)
    peaks = np.zeros(count, cells.highs.dtype)
    np.maximum.at(peaks, labels[apart], cells.highs[apart])
    marker = (peaks > air + (high - low) // 64) & (areas < min(areas[body] // 2, lit.size // 25))
    wall = max(labels[:, 0], labels[:, -1], labels[0], labels[-1], key=lambda side: (side == body).sum())
    marker[wall] &= body not in wall
    if not marker.any():
        return
    # A narrow window can leave a mass alone in black fat. It lies within the breast, or fades at its rim.
    hull = np.zeros(labels.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(breast.view(np.uint8))), (1,))
    marker &= np.bincount(labels[hull > 0], minlength=count) < areas
    rim = apart & (cells.lows <= air)
    sharp = 2 * (cells.highs[rim] - low).astype(int) >= peaks[labels[rim]] - low
    marker &= 2 * np.bincount(labels[rim], sharp, count) >= np.bincount(labels[rim], minlength=count)
    # A bead on the nipple is common in the images that models learn from, so it stays.
    near = labels[_grown(breast, 10)]
    marker[near] &= areas[near] > 9
    if marker.any():
        level = np.uint16(np.median(cells.lows[~lit] + cells.highs[~lit].astype(int)) // 2)
        covered = _grown(marker[labels], 1) & (marker[labels] | ~lit)  # With the letters' faint edges.
        yield lambda values: np.where(cells.enlarged(covered, values.shape), level, values)


def _flat(cells: Cells) -> Iterator[Repair]:
    """Padding and drawn text have one exact value, so far more cells peak at it than at its neighbours."""
    low, high = cells.span
    ranked = cells.ranked_highs[np.count_nonzero(cells.highs <= cells.air) :]
    starts = np.flatnonzero(np.append(True, ranked[1:] != ranked[:-1]))
    counts = np.concatenate([[0], np.diff(starts, append=len(ranked)), [0]])
    peaks = np.flatnonzero(counts[1:-1] > 10 + 3 * np.maximum(counts[:-2], counts[2:]))
    for start in starts[peaks[np.argsort(-counts[peaks + 1], kind="stable")[:3]]].tolist():
        level = int(ranked[start])
        # Many real slices are cut off at their largest value. Tissue then comes near it, elsewhere too.
        near = level == high and start and high - int(ranked[start - 1]) < (high - low) / 16
        saturated = near and _brightest_beside(cells, cells.highs == high) - low > 0.85 * (high - low)
        wide = np.count_nonzero(cells.lows == level) > cells.lows.size // 100
        if level - low > (high - low) / 32 and (wide or not saturated):
            # Tissue has the odd pixel of any value that it reaches, and calcifications may reach the top.
            least = 1 if wide and level == high and not saturated else 4 * cells.side
            yield partial(_without_level, cells, level, least)


def _without_level(cells: Cells, level: int, least: int, values: Stored) -> Stored | None:
    """Patches of ``least`` pixels go if they meet their surroundings in a step. Saturated tissue fades."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats((values == level).view(np.uint8))
    patches = np.append(False, stats[1:, cv2.CC_STAT_AREA] >= least)[labels]
    if np.count_nonzero(patches) < 6 * cells.side**2:  # Less than a letter.
        return None
    rim = _grown(patches, 1) & ~patches
    steep = np.abs(values[rim].astype(int) - level) >= (cells.span[1] - cells.span[0]) / 8
    if 2 * np.count_nonzero(steep) < len(steep):
        return None
    # Each is also judged alone, as a mass may be saturated at the value of the text or the skin.
    owners = cv2.dilate((labels * patches).astype(np.float32), np.ones((3, 3), np.uint8))[rim].astype(int)
    sharp = 2 * np.bincount(owners, steep, len(stats)) >= np.bincount(owners, minlength=len(stats))
    return _filled(values, patches & sharp[labels])


def _bright(cells: Cells) -> Iterator[Repair]:
    """What is far brighter than any calcification, or has an empty stretch of values below it."""
    (low, high), ranked = cells.span, cells.ranked_highs
    usual = int(ranked[-max(len(ranked) // 200, 16)])
    limit = low + max(5 * (usual - low) // 2, 2)
    # Long wires or text raise ``usual``, but not ``dense``. They may also be all that a slice holds.
    if cells.solid or np.count_nonzero(ranked > cells.air) < len(ranked) // 50:
        limit = min(limit, low + max(5 * (cells.dense - low), 2))
    if high > limit and np.count_nonzero(ranked > limit) < len(ranked) // 4:
        yield partial(_without_brighter, cells, limit)

    def without_gap(values: Stored) -> Stored | None:
        top = _below_gap(cells, np.unique(values[values > cells.dense]), 0.4)
        return None if top is None else _filled(values, values > top)

    if _below_gap(cells, ranked, 0.4) is not None:  # A gap between the pixels is one between the cells too.
        yield without_gap


def _below_gap(cells: Cells, ranked: Stored, share: float) -> int | None:
    """The least value, from dense tissue upwards, whose next is brighter by more than ``share`` of it."""
    low = cells.span[0]
    above = np.append(cells.dense, ranked[ranked > cells.dense]) - low
    gaps = np.flatnonzero(np.diff(above) > np.maximum(share * above[:-1], 2))
    return low + int(above[gaps[0]]) if len(gaps) else None


def _without_brighter(cells: Cells, limit: int, values: Stored) -> Stored | None:
    """Metal is blurred, so its halo goes too: all that outshines the tissue elsewhere, and a margin."""
    top = max(_brightest_beside(cells, cells.highs > limit), min(cells.dense, limit))
    above = values > top
    return _filled(values, above | _grown(above & (values <= limit), cells.side // 2))


def _possible_lesions(cells: Cells, values: Stored, excess: Stored) -> Mask:
    """The bright spots that may be masses or calcifications. They are put back, no brighter than the rest."""
    (low, high), mask = cells.span, excess > 0
    count, numbered, stats, _ = cv2.connectedComponentsWithStats(_grown(mask, 1).view(np.uint8))
    labels = np.asarray(numbered, np.int32)
    spots = labels[mask]

    def most(image: Stored | Mask) -> NDArray[np.int64]:
        found = np.zeros(count, np.int64)
        np.maximum.at(found, spots, image[mask].astype(np.int64))
        return found

    beside = np.asarray(cv2.erode(excess, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))), np.uint16)
    peaks, steps = most(excess), excess - beside
    # A hot pixel rises in one step, and metal far outshines calcium.
    calcium = (5 * most(steps) < 4 * peaks) & (peaks < 4 * (high - low)) & (most(values) > cells.air)
    thick = most(~_grown(excess <= high - values, cells.side)) > 0
    mass = thick & (stats[:, cv2.CC_STAT_AREA] < mask.size // 50) & (low < high)
    return np.asarray((calcium | mass)[labels] & mask)


def _offset(cells: Cells) -> Iterator[Repair]:
    """The tissue lies much further above the air than its own values reach."""
    (low, high), body = cells.span, cells.body
    if len(body) < 16:
        return
    fat = int(body[len(body) // 20])
    high = _below_gap(cells, cells.ranked_highs, 0.25) or high  # The offset may hide a clip from its rule.
    least = 2 * fat - high
    below = cells.ranked_highs[: np.count_nonzero(cells.highs < least)]
    # What lies below must be more even than what lies above, or it is the tissue and not the air.
    if fat - low > 1.5 * (high - fat) > 0 and (not len(below) or below[len(below) // 2] - low < high - fat):
        yield lambda values: np.maximum(values, values[values >= least].min())


def _filled(values: Stored, mask: Mask) -> Stored | None:
    """A wide mask becomes air. In a small one, each pixel takes the value of the nearest outside it."""
    count, wide, values = np.count_nonzero(mask), mask.size // 50, values.copy()
    if count > wide:
        rest = values[~mask]
        low, high = span_of(rest) if rest.size else (0, 0)
        # If padding took the place of all the air, the least value that is left is the tissue's.
        values[mask] = low if np.count_nonzero(rest <= low + (high - low) // 32) > wide else 0
    elif count:
        mask = _grown(mask, 1)  # For the smoothed edges of letters.
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        area = Box(x - 1, y - 1, x + width + 1, y + height + 1).within((len(mask), mask.shape[1])).slices
        part, mask = values[area], mask[area]
        _, nearest = cv2.distanceTransformWithLabels(
            mask.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
        )
        part[mask] = np.append(0, part[~mask])[nearest[mask].astype(int)]  # The labels count from 1.
    return values if count else None


def _brightest_beside(cells: Cells, excluded: Mask) -> int:
    """Of the cells that touch none that is excluded."""
    return int(cells.highs[~_grown(excluded, 1)].max(initial=0))


def _grown(mask: Mask, reach: int) -> Mask:
    return np.asarray(cv2.dilate(mask.view(np.uint8), np.ones((2 * reach + 1,) * 2, np.uint8))).view(bool)
