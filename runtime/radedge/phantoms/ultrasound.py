"""A B-mode phantom of the breast: layers of tissue, seen through speckle."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.random import Generator

from radedge.core.classes import Floats
from radedge.core.frames import Pixels
from radedge.core.geometry import Box
from radedge.phantoms.shapes import blurred, mass, texture

SHAPE = (400, 480)
LABELS = ("normal", "benign", "malignant")

_SWAY = 12  # Pixels that the probe slides to each side.
_SCENE = (SHAPE[0], SHAPE[1] + 2 * _SWAY)


def sweep(random: Generator, label: str, count: int = 1) -> list[tuple[Pixels, Box | None]]:
    """Frames from a probe that slides over one scene, each with its lesion's box."""
    echo = _tissue(random)
    box = None if label == "normal" else _add_lesion(random, echo, malignant=label == "malignant")
    gain, gamma, grain = random.uniform(0.8, 1.2), random.uniform(0.45, 0.62), random.uniform(0.8, 1.3)
    scatterers = random.standard_normal((2, *_SCENE), dtype=np.float32)
    frames = []
    for left in np.round(_SWAY + _SWAY * np.sin(np.arange(count) / 4)).astype(int).tolist():
        scatterers = 0.9 * scatterers + 0.436 * random.standard_normal(scatterers.shape, dtype=np.float32)
        # The beam is wider than its pulse is long, and the envelope of its echoes is what speckles.
        envelope = np.hypot(*(blurred(part, 2.4 * grain, 0.7 * grain) for part in scatterers))
        amplitude = blurred(echo * envelope / envelope.mean(), 1.5, 0.9)[:, left : left + SHAPE[1]]
        pixels = np.clip(155 * gain * amplitude**gamma - 18, 0, 255).astype(np.uint8)
        frames.append((pixels, box and box.shifted(-left, 0)))
    return frames


def _tissue(random: Generator) -> Floats:
    """How strongly each point echoes: skin, fat, gland, muscle, and the dark beyond."""
    rows = np.arange(_SCENE[0], dtype=np.float32)[:, None]
    depth = (rows + np.minimum(rows / 8, 13) * texture(random, _SCENE, (150, 110))) / _SCENE[0]
    skin, gland, muscle, ribs = random.uniform((0.03, 0.15, 0.6, 0.8), (0.06, 0.3, 0.72, 0.92))
    edges = [0, skin, skin + 0.02, gland, gland + 0.04, muscle, muscle + 0.04, ribs, ribs + 0.02, 1]
    layers = np.interp(depth, edges, [1.5, 1.3, 0.45, 0.4, 1.2, 1, 0.45, 0.4, 0.7, 0.1])
    lobules = 0.25 * texture(random, _SCENE, (16, 60)) + 0.25 * texture(random, _SCENE, (5, 28))
    ligaments = np.exp(-((texture(random, _SCENE, (36, 170)) / 0.1) ** 2))
    strength = np.clip(0.5 + 0.5 * texture(random, _SCENE, (40, 70)), 0, 1.5)
    echo = (layers * np.exp(lobules) + 0.9 * ligaments * strength) * np.exp(-random.uniform(0.3, 1) * depth)
    return np.asarray(echo, np.float32)


def _add_lesion(random: Generator, echo: Floats, *, malignant: bool) -> Box:
    """A smooth one is wider than tall and brightens what lies below; a spiculated one casts a shadow."""
    width = random.uniform(30, 58) if malignant else random.uniform(35, 85)
    height = width * (random.uniform(0.85, 1.2) if malignant else random.uniform(0.5, 0.75))
    centre = _SCENE[1] * random.uniform(0.36, 0.64), _SCENE[0] * random.uniform(0.3, 0.5)
    lesion = mass(random, _SCENE, centre, (width, height), spiculated=malignant)
    inside = blurred(np.maximum(lesion.body, lesion.spicules), 2.5 if malignant else 1.2)
    echo *= 1 + 1.2 * blurred(lesion.body, 14 if malignant else 2.5)  # The halo, or the capsule.
    crossed = np.asarray(cv2.blur(np.cumsum(lesion.body, axis=0) / (2 * height), (15, 1)))
    echo *= np.exp(crossed * (random.uniform(-1.6, -0.4) if malignant else random.uniform(0.1, 0.7)))
    within = random.uniform(0.03, 0.16) * np.exp(0.4 * malignant * texture(random, _SCENE, (9, 16)))
    echo += inside * (within - echo)
    return lesion.box
