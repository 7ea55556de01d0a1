"""From a captured frame to its scan: what of it may be shown, and whether it has changed.

This runs on every frame, before the model has seen it, so that the picture never waits for a verdict.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from radedge.core.classes import Floats
from radedge.core.frames import Frame, Pixels
from radedge.core.geometry import Box, Orientation
from radedge.core.scan_area import PaneTracker
from radedge.core.tissue import MIN_SIDE, grey, sample
from radedge.errors import InputError, UsageError
from radedge.live.sources import Capture, Source
from radedge.pipelines.inputs import check_region
from radedge.pipelines.radformer.layout import Framing, region_of
from radedge.system.files import create

AREAS = "scan-areas.json"  # In the output folder, since a service may write nowhere else.
WHOLE_FRAME = "With --as-published and no --region, the whole frame is shown and saved, with any name on it."
WITHHELD = "No scan was found. The verdict is of the whole screen, which is not shown as it may bear a name."

_CELLS, _SAMPLES = 32, 256  # Along each side of a thumbnail, and of the pixels that it averages.
_SWAY = 2  # Cells by which a picture may slide under an overlay, which still marks the same lesion.
_CONTRAST = 32.0  # Grey levels. A fan's black corners must not make a lesion seem faint beside them.
_FLICKER, _CHANGE = 1.5, 5.0  # Grey levels, in a tenth of a thumbnail's cells.
_FLICKERS_A_SECOND = 6


@dataclass(frozen=True, eq=False)
class Scan:
    frame: Frame
    """What the model is given."""
    pixels: Pixels
    """The whole frame. Only its ``panes`` may leave the process."""
    panes: tuple[Box, ...]
    captured: float
    """By ``time.monotonic``."""
    clock: datetime
    thumbnail: Floats
    unchanged: float
    """Seconds for which the source has repeated this picture."""
    by_hand: bool
    """Whether its area was dragged out on the page."""

    @property
    def shown(self) -> Box:
        return reduce(Box.joined, self.panes)

    def picture(self) -> Pixels:
        return _cut(self.pixels, self.panes)

    def resembles(self, other: Scan) -> bool:
        """Whether a verdict on one can stand beside the other.

        Once a probe's sway is taken out, no part may differ by more than the picture's own contrast. Speckle
        does not. Another scene does, and so does a lesion that comes into view.
        """
        if self.panes != other.panes:
            return False
        own, theirs = self.thumbnail, other.thumbnail
        errors = cv2.matchTemplate(own, theirs[_SWAY:-_SWAY, _SWAY:-_SWAY], cv2.TM_SQDIFF)
        x, y = (at - _SWAY for at in cv2.minMaxLoc(errors)[2])
        shared = Box.whole(own.shape).shifted(x, y).within(own.shape[:2])
        difference = cv2.blur(own[shared.slices] - theirs[shared.shifted(-x, -y).slices], (3, 3))
        return bool(np.abs(difference).max() <= min(own.std(), theirs.std(), _CONTRAST))


class Screen(NamedTuple):
    """What a scan area may be dragged out on."""

    pixels: Pixels
    bounds: tuple[Box, ...]
    """``--region``, a header's tissue regions, or else the whole frame."""
    panes: tuple[Box, ...]
    """The scan area as it is."""
    by_hand: bool
    aspect: float

    @property
    def size(self) -> str:
        return _size(self.pixels)

    def picture(self) -> Pixels:
        return _cut(self.pixels, self.bounds)


class ScanArea:
    """Finds each capture's scan: where it was dragged out, given, stated in a header, or else is found."""

    def __init__(
        self,
        source: Source,
        output: Path,
        *,
        region: Box | None = None,
        size: tuple[int, int] | None = None,
        as_published: bool = False,
        any_image: bool = False,
    ) -> None:
        self.screen: Screen | None = None
        """From the newest frame."""
        self._source, self._size = source, size
        self._fixed = (region,) if region else source.panes
        self._tracker = None if as_published or self._fixed else PaneTracker()
        self._framing = Framing(None, as_published, any_image, None, np.asarray)
        self._stillness = Stillness()
        self._file, self._writing = output / AREAS, threading.Lock()
        self._key = hashlib.sha256(os.fsencode(f"{source.identity} {region}")).hexdigest()[:8]
        self._chosen = _read_areas(self._file).get(self._key, {})

    def __call__(self, capture: Capture) -> Scan:
        """Raises ``InputError`` if nothing in it may be shown."""
        pixels, notes = capture.pixels, self._source.notes
        try:
            self._check_size(*pixels.shape[1::-1])
        except InputError:
            self.screen = None
            raise
        bounds, chosen = self._fixed or (Box.whole(pixels.shape),), self._chosen.get(_size(pixels))
        if chosen:
            panes = _overlaps(chosen, bounds)
        else:
            panes = self._tracker.update(pixels) if self._tracker else self._fixed
        frame = capture.frame or Frame(self._source.name, capture.index, lambda: capture.pixels)
        self.screen = Screen(pixels, bounds, panes, bool(chosen), frame.aspect)
        if not (panes or self._tracker):
            if self._chosen:
                raise InputError("the screen's size has changed. Drag out its scan area again.")
            notes += (WHOLE_FRAME,)
        withheld = bool(self._tracker and not panes)
        frame = replace(
            frame,
            decode=lambda: capture.pixels,
            region=frame.region if frame.region in panes else max(panes, key=_area, default=None),
            notes=notes + (WITHHELD,) * withheld,
            panes=panes,
            orientation=Orientation(),  # Boxes are in the pixels that are shown and saved.
        )
        # The model's own test for tissue, so that a menu that covers the scan is never shown.
        layout = self._framing(frame, pixels, lambda _: ())
        panes = tuple(pane.windows[0].region for pane in layout.panes)
        box = reduce(Box.joined, panes)
        cells = thumbnail(pixels[box.slices])
        return Scan(
            frame=frame,
            pixels=np.zeros_like(pixels) if withheld else pixels,
            panes=panes,
            captured=capture.time,
            clock=(datetime.now() - timedelta(seconds=time.monotonic() - capture.time)).astimezone(),
            thumbnail=cells,
            unchanged=self._stillness.add(capture.time, cells),
            by_hand=bool(chosen),
        )

    def interrupt(self) -> None:
        self._stillness = Stillness()

    def choose(self, screen: Screen, box: Box | None) -> None:
        """Applies an area to frames of this size, and keeps it for later runs. None goes back to the usual.

        Raises ``InputError`` for a box that is no use, and ``OSError`` if it is applied but not kept.
        """
        if box:
            check_region(box, screen.pixels.shape)
            if not _overlaps(box, screen.bounds):
                raise InputError("that is too small to be a scan. Drag across all of it.")
        with self._writing:
            others = {size: area for size, area in self._chosen.items() if size != screen.size}
            self._chosen = others | ({screen.size: box} if box else {})
            areas = _read_areas(self._file) | {self._key: self._chosen}
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with create(self._file, durable=True, shared=True) as file:
                file.write(json.dumps(areas).encode() + b"\n")

    def _check_size(self, width: int, height: int) -> None:
        """A fixed region suits one layout. At another size it could miss the scan, or take in a name."""
        if self._size not in (None, (width, height)):
            raise InputError(
                "the frame is {}×{}, not {}×{}. ".format(width, height, *self._size or ())
                + "Set the scanner's output back, or start again without --size and --region."
            )
        for region in self._fixed:
            if region.x1 > width or region.y1 > height:
                raise InputError(
                    f"the region {','.join(map(str, region))} leaves the {width}×{height} frame. "
                    "Check --region, and for a device --size."
                )
            self._size = width, height


class Stillness:
    """Times a picture that stands still. A grabber that has lost its signal may repeat one for ever.

    Its pixels are not equal: an encoder rounds them anew at each key frame, and a cable adds noise. A probe
    that is held still changes them as little, but many times a second.
    """

    def __init__(self) -> None:
        self._since = 0.0
        self._first: Floats | None = None
        self._latest: Floats  # At the last flicker.
        self._flickers: deque[float] = deque(maxlen=_FLICKERS_A_SECOND)

    def add(self, time: float, cells: Floats) -> float:
        """Seconds since the picture last changed."""
        if self._first is None or _apart(cells, self._first) > _CHANGE:
            self._since, self._first, self._latest = time, cells, cells
        elif _apart(cells, self._latest) > _FLICKER:
            self._latest = cells
            self._flickers.append(time)
            if len(self._flickers) == _FLICKERS_A_SECOND and time - self._flickers[0] < 1:
                self._since, self._first = time, cells
        return time - self._since


def thumbnail(pixels: Pixels) -> Floats:
    picked = grey(sample(pixels, _SAMPLES, _SAMPLES)).astype(np.float32)
    return np.asarray(cv2.resize(picked, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA), np.float32)


def _apart(first: Floats, second: Floats) -> float:
    """What a tenth of the cells differ by, so that a cursor or a clock does not count."""
    return float(np.sort(np.abs(first - second), axis=None)[first.size * 9 // 10])


def _cut(pixels: Pixels, panes: tuple[Box, ...]) -> Pixels:
    """The box round the panes, with black between them."""
    box = reduce(Box.joined, panes)
    if len(panes) == 1:
        return pixels[box.slices]
    picture = np.zeros_like(pixels[box.slices])
    for pane in panes:
        picture[pane.shifted(-box.x0, -box.y0).slices] = pixels[pane.slices]
    return picture


def _overlaps(box: Box, bounds: tuple[Box, ...]) -> tuple[Box, ...]:
    parts = (Box(*map(max, box[:2], each[:2]), *map(min, box[2:], each[2:])) for each in bounds)
    return tuple(part for part in parts if min(part.width, part.height) >= MIN_SIDE)


def _area(box: Box) -> int:
    return box.area


def _size(pixels: Pixels) -> str:
    return "{1}x{0}".format(*pixels.shape)


def _read_areas(path: Path) -> dict[str, dict[str, Box]]:
    """By source, and then by frame size."""
    try:
        stored = json.loads(path.read_bytes())
        return {
            key: {size: box for size, corners in areas.items() if (box := region_of(corners))}
            for key, areas in stored.items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, AttributeError, RecursionError, UsageError):
        raise UsageError(
            f"{path}: it is damaged or cannot be read. Delete it, and drag out the scan area again."
        ) from None
