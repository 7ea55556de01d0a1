"""The frames that RadFormer learns from."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from radedge.core.frames import Frame, Pixels
from radedge.core.geometry import Box, Window
from radedge.core.scan_area import find_panes
from radedge.core.tissue import untinted
from radedge.errors import InputError, UsageError
from radedge.pipelines.inputs import check_region, pixels_of
from radedge.pipelines.radformer.host_steps import is_flat
from radedge.pipelines.radformer.settings import SIDE
from radedge.readers import InputFile
from radedge.readers.labels import Case
from radedge_build.train.loop import batches

FRAMES_PER_CINE = 8  # Neighbours hardly differ, and one long loop must not outweigh the rest.
_LESION_FREE = 0.15  # The share of views that cut the lesion out, where enough tissue is left.

Shown = tuple[Pixels, Window]


@dataclass(frozen=True)
class Sample(Case):
    frame: Frame = field(kw_only=True)
    pane: Box = field(kw_only=True)
    """The scan that has the lesion, or else the largest. This and ``lesion`` are in displayed pixels."""
    lesion: Box | None = field(default=None, kw_only=True)
    """Around all of the image's boxes."""

    def load(self) -> Shown:
        """The whole frame, and the centre square of its pane."""
        return untinted(np.asarray(self.frame)), Window.centre_crop(self.pane, SIDE, self.frame.aspect)


@dataclass(frozen=True)
class View:
    """A sample as the model is shown it."""

    shown: Shown
    label: str
    lesion: Pixels | None = None
    """Above 0 inside the lesion's box, over the whole square. None if the lesion's place is not known."""


def samples_of(cases: Sequence[Case]) -> list[Sample]:
    """Decodes every frame once, so that a bad one is found now and not hours into training."""
    files: dict[object, list[Case]] = defaultdict(list)
    for case in cases:
        (rows := files[os.path.realpath(case.path), case.of_frame]).append(case)
        for name in ("label", "patient", "split"):
            if getattr(case, name) not in ("", getattr(rows[0], name)):
                raise UsageError(f"{case.where}: its image has another {name} at {rows[0].where}. Mend one.")
    checked = batches(list(files.values()), _usable, 16, "checking")
    return [sample for batch in checked for own in batch for sample in own]


def augmented(sample: Sample, normal: str | None, random: Generator) -> View:
    """Another window on the sample, as another scanner might show it.

    ``normal`` is the class that has no lesion. The window is never upside down, as shadows fall away
    from the probe.
    """
    pixels, window = sample.load()
    tissue, label = pixels[window.region.slices], sample.label
    box = sample.lesion and sample.lesion.shifted(-window.region.x0, -window.region.y0).within(
        tissue.shape[:2]
    )
    box = None if label == normal else box
    if (aspect := sample.frame.aspect) != 1:
        tissue = np.asarray(cv2.resize(tissue, None, fx=1, fy=aspect), np.uint8)
        box = box and Box(box.x0, math.floor(box.y0 * aspect), box.x1, math.ceil(box.y1 * aspect))
    clear = tissue if label == normal else tissue[:, :0]
    if box:  # The lesion's columns go whole, with its shadow and its halo.
        halo = box.width // 8 + tissue.shape[1] // 30
        clear = np.hstack([tissue[:, : max(box.x0 - halo, 0)], tissue[:, box.x1 + halo :]])
        if normal and clear.shape[1] > min(tissue.shape[:2]) / 2 and random.random() < _LESION_FREE:
            tissue, label, box = clear, normal, None
    height, width = tissue.shape[:2]
    known = box is not None or label == normal
    # A lesion with no box is taken to be near the middle.
    kept = box if known else Box(width // 3, height // 3, width - width // 3, height - height // 3)
    move, side = _window_on(kept, height, width, random, centred=not known)
    mask = np.zeros((height, width), np.uint8)
    if box:
        mask[box.slices] = 255
    lesion = np.asarray(cv2.warpAffine(mask, move, (side, side)), np.uint8) if known else None
    # Beside the scan lies more of its lesion-free tissue, or a black margin.
    flank = np.zeros((height, height // 2, *tissue.shape[2:]), np.uint8)
    if clear.shape[1] > height / 5 and random.random() < 0.75:
        flank[:] = cv2.copyMakeBorder(clear, 0, 0, 0, height, cv2.BORDER_REFLECT)[:, : flank.shape[1]]
    move[:, 2] -= move[:, 0] * flank.shape[1]
    square = cv2.warpAffine(np.hstack([flank[:, ::-1], tissue, flank]), move, (side, side))
    shown = _as_another_scanner(np.asarray(square, np.uint8), random), Window.whole((side, side), SIDE)
    return View(shown, label, lesion)


def _window_on(
    lesion: Box | None, height: int, width: int, random: Generator, *, centred: bool
) -> tuple[NDArray[Any], int]:
    """The affine map to a tilted, stretched and mirrored square that shows the lesion; and its side."""
    span = min(height, width) * random.uniform(0.68, 1.15)
    spans = span * np.exp(random.uniform(-0.12, 0.12) * np.array([1, -1]))
    spare = np.array([width, height]) - spans
    centre = spans / 2 + spare * random.random(2) ** (1, 2)  # More often near the skin than the bottom.
    centre += spans * random.uniform(-1, 1, 2) * (0.3 if random.random() < 0.35 else 0.04, 0.03)
    if lesion:
        middle, size = np.add(lesion[:2], lesion[2:]) / 2, np.array([lesion.width, lesion.height])
        reach = np.maximum(spans / 2 - size * random.uniform(0.2, 0.6), 0) / (3 if centred else 1)
        centre = np.clip(centre, middle - reach, middle + reach)
    side = min(round(span), 2 * SIDE)
    move = np.asarray(cv2.getRotationMatrix2D((0, 0), random.triangular(-10, 0, 10), 1))
    move *= (side / spans * (random.choice([-1, 1]), 1))[:, None]
    move[:, 2] = side / 2 - move[:, :2] @ centre
    return move, side


def _as_another_scanner(square: Pixels, random: Generator) -> Pixels:
    side, image = len(square), square
    if random.random() < 0.2:  # Speckle reduction.
        image = np.asarray(cv2.medianBlur(image, int(random.choice([3, 5]))), np.uint8)
    if random.random() < 0.2:  # A small export.
        small = cv2.resize(image, (int(random.integers(150, 300)),) * 2, interpolation=cv2.INTER_AREA)
        image = np.asarray(cv2.resize(small, (side, side)), np.uint8)
    levels: NDArray[Any] = image.reshape(side, side, -1) / np.float32(255)
    if random.random() < 0.5:  # From blurred to sharpened.
        soft = cv2.GaussianBlur(levels, (0, 0), random.uniform(1, 2.5)).reshape(levels.shape)
        levels += random.uniform(-0.8, 1.2) * (levels - soft)
    if random.random() < 0.35:  # Speckle, wider than it is tall, and electronic noise.
        noise = random.standard_normal((side // 2, side // int(random.integers(2, 7))), np.float32)
        grain = cv2.resize(noise, (side, side))[:, :, None]
        levels += grain * (random.uniform(0, 0.16) * levels + random.uniform(0, 0.02) * (levels > 0))
    levels = np.maximum(levels, 0) ** math.exp(random.uniform(-0.4, 0.4))
    depths = np.interp(np.linspace(0, 3, side), range(4), random.uniform(-0.15, 0.15, 4))
    levels *= np.exp(depths + random.uniform(-0.3, 0.2)).astype(np.float32)[:, None, None]
    haze = random.uniform(0, 0.15) if random.random() < 0.3 else 0
    levels += haze * (1 - levels)
    toned: Pixels = np.clip(255 * levels + 0.5, 0, 255).astype(np.uint8).reshape(square.shape)
    if random.random() < 0.1:  # The black corners of a trapezoid or convex scan.
        across, down = (side * random.uniform((0.05, 0.4), (0.2, 1))).astype(int)
        for half in (toned, toned[:, ::-1]):
            half[np.add.outer(np.arange(side) / down, np.arange(side) / across) < 1] = 0
    return toned


def _usable(rows: Sequence[Case]) -> list[Sample]:
    case, boxes, samples = rows[0], [row.box for row in rows if row.box], []
    try:
        frames = case.read()
        chosen = np.unique(((np.arange(FRAMES_PER_CINE) + 0.5) * len(frames) / FRAMES_PER_CINE).astype(int))
        # A frame that was exported alone may have kept its number.
        named = _frame_named(case, len(frames)) if case.of_frame and len(frames) > 1 else None
        if case.study and not case.patient:  # A worklist's marks hold no ID from a header.
            case = replace(case, patient=InputFile(case.path, named=True).inspect().identity.patient)
        for frame in (frames[index] for index in (chosen.tolist() if named is None else [named])):
            pixels, lesion = pixels_of(frame), None
            assert isinstance(pixels, np.ndarray)
            if boxes and (len(frames) == 1 or named is not None):  # In a clip the lesion moves.
                lesion = Box(*frame.orientation.to_displayed(reduce(Box.joined, boxes), pixels.shape))
            pane = _pane(frame, pixels, lesion)
            if is_flat(pixels[Window.centre_crop(pane, SIDE).area.slices]):
                continue
            if lesion and not lesion.shared_area(pane):
                raise InputError("the box lies outside the scan. Give it in the image's stored pixels.")
            samples.append(Sample(**vars(case), frame=frame, pane=pane, lesion=lesion))
    except InputError as error:
        raise UsageError(f"{case.where}: {error}") from None
    if not samples:
        raise UsageError(f"{case.where}: {case.path} is blank. Check the export, or leave it out.")
    return samples


def _frame_named(case: Case, count: int) -> int:
    whole = re.fullmatch(r"(\d{1,9})([.,]0*)?", case.of_frame)  # pandas writes 7.0 in a column with gaps.
    if not whole or int(whole[1]) >= count:
        raise InputError(
            f"{case.path.name} has frames 0 to {count - 1}, and no {case.of_frame[:20]}. Mend the row."
        )
    return int(whole[1])


def _pane(frame: Frame, pixels: Pixels, lesion: Box | None) -> Box:
    """As the runtime finds it, so that no banner or menu is learnt."""
    whole = Box.whole(pixels.shape)
    given = frame.panes or ([frame.region] if frame.region else [])
    panes = given or [pane for pane in find_panes(pixels) if not lesion or lesion.shared_area(pane)]
    pane = max(panes or [whole], key=lambda each: (each.shared_area(lesion or whole), each.area))
    check_region(pane, pixels.shape, frame.aspect)
    return pane
