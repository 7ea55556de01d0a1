"""A tomosynthesis phantom: a small breast whose texture drifts from slice to slice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from radedge.core.classes import Floats
from radedge.core.geometry import Box
from radedge.core.volumes import Stored
from radedge.phantoms.shapes import blurred, mass, texture

SLICES, SHAPE = 22, (640, 512)
LABELS = ("benign", "cancer")

# A lesion's contrast, by slices from its own. Like a real one, it shows in about a quarter each way.
_FOCUS = (1, 0.93, 0.8, 0.67, 0.55)
# Of each scale of texture: its grain in pixels, its strength, and the slices over which it lasts.
_TEXTURES = ((110, 30, 14), (42, 24, 8), (16, 16, 4), (6, 9, 2))


class Planted(NamedTuple):
    label: str
    box: Box
    slice: int


def volume(random: Generator, labels: Sequence[str], laterality: str) -> tuple[Stored, list[Planted]]:
    """Ten-bit slices with up to three lesions: smooth if ``benign``, and spiculated if ``cancer``."""
    rows, columns = np.indices(SHAPE, np.float32)
    reach, half = SHAPE[1] * random.uniform(0.75, 0.93), SHAPE[0] * random.uniform(0.42, 0.48)
    radius = np.hypot(columns / reach, (rows - SHAPE[0] / 2) / half) + 0.012 * texture(
        random, SHAPE, (160, 160)
    )
    thickness = np.clip((1 - radius) / 0.2, 0, 1) ** 0.35
    density = random.uniform(0.7, 1.2) * np.clip(1.5 - radius, 0.5, 1.1)

    tissue = np.zeros((SLICES, *SHAPE), np.float32)
    for grain, strength, lasting in _TEXTURES:
        tissue += strength * _drifting(random, (grain, grain * 1.3), lasting)
    strands = np.exp(-((_drifting(random, (20, 90), 14) / 0.16) ** 2))  # Ligaments and vessels.
    tissue += 45 * strands * np.clip(texture(random, SHAPE, (40, 40)) + 0.3, 0, 1.3)
    tissue *= density

    planted = []
    for label, angle in zip(labels, random.permutation([-0.95, 0, 0.95])[: len(labels)], strict=True):
        angle, out = angle + random.uniform(-0.15, 0.15), random.uniform(0.45, 0.66)
        centre = reach * out * np.cos(angle), SHAPE[0] / 2 + half * out * np.sin(angle)
        planted.append(_add_lesion(random, tissue, centre, label))

    tissue += 300 + 7 * random.standard_normal(tissue.shape, dtype=np.float32)
    values = np.clip(tissue * thickness, 0, 1023).astype(np.uint16)
    if laterality == "R":
        return values[:, ::-1, ::-1].copy(), [each._replace(box=each.box.turned(SHAPE)) for each in planted]
    return values, planted


def _drifting(random: Generator, grain: tuple[float, float], lasting: int) -> Floats:
    """Slices×H×W of texture that turns into another every ``lasting`` slices."""
    keys = [texture(random, SHAPE, grain) for _ in range(SLICES // lasting + 2)]
    slices = []
    for depth in range(SLICES):
        key, turn = depth // lasting, depth % lasting / lasting * np.pi / 2
        slices.append(cv2.addWeighted(keys[key], np.cos(turn), keys[key + 1], np.sin(turn), 0))
    return np.asarray(slices, np.float32)


def _add_lesion(random: Generator, tissue: Floats, centre: tuple[float, float], label: str) -> Planted:
    size, squash = random.uniform(16, 32), random.uniform(0.85, 1.18)
    lesion = mass(random, SHAPE, centre, (size * squash, size / squash), spiculated=label == "cancer")
    dome = 0.6 * np.maximum(lesion.body, 0.8 * lesion.spicules) + 0.4 * blurred(lesion.body, size / 3)
    dome *= random.uniform(180, 280)
    middle = int(random.integers(len(_FOCUS) - 1, SLICES - len(_FOCUS) + 1))
    for away, contrast in enumerate(_FOCUS):
        tissue[sorted({middle - away, middle + away})] += contrast * blurred(dome, 1.2 + 0.35 * away)
    return Planted(label, lesion.box, middle)
