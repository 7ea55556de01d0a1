"""The frames that RadFormer learns from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.random import Generator

from radedge.core.frames import Frame, Pixels
from radedge.core.geometry import Box, Window
from radedge.errors import InputError, UsageError
from radedge.execution.inputs import picture_of
from radedge.pipelines.radformer.host_steps import HostSteps
from radedge.pipelines.radformer.settings import SIDE, Settings
from radedge.readers.labels import Case
from radedge_build.train.loop import batches

FRAMES_PER_CINE = 8  # Neighbours hardly differ, and one long loop must not outweigh the rest.

Shown = tuple[Pixels, Window]


@dataclass(frozen=True)
class Sample(Case):
    frame: Frame = field(kw_only=True)

    def load(self) -> Shown:
        pixels, window = picture_of(self.frame, SIDE)
        assert isinstance(pixels, np.ndarray)
        return pixels, window


def samples_of(cases: Sequence[Case]) -> list[Sample]:
    """Decodes every frame once, so that a bad one is found now and not hours into training."""
    files: dict[str, Case] = {}
    for case in cases:
        first = files.setdefault(os.path.realpath(case.path), case)
        for name in ("label", "patient", "split"):
            if getattr(case, name) not in ("", getattr(first, name)):
                raise UsageError(f"{case.where}: its image has another {name} at {first.where}. Mend one.")
    checked = batches(list(files.values()), _usable, 16, "checking")
    return [sample for batch in checked for own in batch for sample in own]


def augmented(shown: Shown, random: Generator) -> Shown:
    """Another view, zoom and gain. It is never upside down, as shadows fall away from the probe."""
    pixels, window = shown
    tissue = pixels[window.region.slices]
    height, width = tissue.shape[:2]
    move = cv2.getRotationMatrix2D(
        (width / 2, height / 2), random.uniform(-10, 10), random.uniform(0.85, 1.3)
    )
    move[0] *= random.uniform(0.85, 1.15) * random.choice([-1, 1])
    move[:, 2] = (width, height) * random.uniform(0.42, 0.58, 2) - move[:, :2] @ (width / 2, height / 2)
    moved = cv2.warpAffine(tissue, move, (width, height), borderMode=cv2.BORDER_REFLECT)
    levels = 255 * random.uniform(0.8, 1.2) * np.linspace(0, 1, 256) ** np.exp(random.uniform(-0.35, 0.35))
    toned = np.asarray(cv2.LUT(moved, np.clip(levels, 0, 255).astype(np.uint8)), np.uint8)
    return toned, Window.centre_crop(Box(0, 0, width, height), SIDE)


def _usable(case: Case) -> list[Sample]:
    try:
        frames = case.read()
        chosen = np.unique(((np.arange(FRAMES_PER_CINE) + 0.5) * len(frames) / FRAMES_PER_CINE).astype(int))
        samples = [Sample(**vars(case), frame=frames[index]) for index in chosen.tolist()]
        blank = np.empty(len(samples), np.int32)
        HostSteps(Settings()).flag_blank([sample.load() for sample in samples], blank)
    except InputError as error:
        raise UsageError(f"{case.where}: {error}") from None
    if blank.all():
        raise UsageError(f"{case.where}: {case.path} is blank. Check the export, or leave it out.")
    return [sample for sample, flag in zip(samples, blank, strict=True) if not flag]
