"""What both phantoms are made of: random texture, and smooth or spiculated masses."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from radedge.core.classes import Floats
from radedge.core.geometry import Box, Size


def texture(random: Generator, shape: Size, grain: tuple[float, float]) -> Floats:
    """Smooth noise of about unit spread. ``grain`` is its blobs' height and width."""
    coarse = random.standard_normal(
        (int(shape[0] / grain[0]) + 3, int(shape[1] / grain[1]) + 3), dtype=np.float32
    )
    return np.asarray(cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC), np.float32)


def blurred(values: Floats, across: float, down: float = 0) -> Floats:
    return np.asarray(cv2.GaussianBlur(values, (0, 0), across, sigmaY=down or across), np.float32)


@dataclass(frozen=True, eq=False)
class Mass:
    body: Floats
    """1 inside and 0 outside, over the whole image."""
    spicules: Floats
    box: Box
    """Around the body and the roots of its spicules."""


def mass(
    random: Generator,
    shape: Size,
    centre: tuple[float, float],
    radii: tuple[float, float],
    *,
    spiculated: bool,
) -> Mass:
    """``centre`` and ``radii`` are x, then y."""

    def points(angles: Floats, reach: Floats) -> Floats:
        return np.asarray(centre + reach[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1) * radii)

    def fill(canvas: np.ndarray[tuple[int, int], np.dtype[np.uint8]], corners: Floats) -> None:
        cv2.fillPoly(canvas, [np.round(corners * 16).astype(np.int32)], (255,), cv2.LINE_AA, shift=4)

    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False, dtype=np.float32)
    waves = np.arange(2, 12 if spiculated else 5)[:, None]
    heights = random.normal(0, 0.05 if spiculated else 0.15 / waves**2, waves.shape)
    reach = 1 + (heights * np.cos(waves * angles + random.uniform(0, 7, waves.shape))).sum(axis=0)
    body, spicules = np.zeros((2, *shape), np.uint8)
    fill(body, outline := points(angles, reach))
    count = random.integers(11, 20) if spiculated else 0
    for angle in (np.arange(count) + random.uniform(0, 1, count)) * 2 * np.pi / max(count, 1):
        root, lean = random.uniform(0.1, 0.2), random.normal(0, 0.06)
        tip = np.array([0.6, random.uniform(1.5, 2.2), 0.6])
        fill(spicules, points(angle + np.array([-root, lean, root]), tip))
    margin = np.array(radii) * (0.35 if spiculated else 0.15)
    corners = np.concatenate([outline.min(axis=0) - margin, outline.max(axis=0) + margin])
    box = Box(*np.clip(np.round(corners), 0, [*shape[::-1]] * 2).astype(int).tolist())
    return Mass(np.divide(body, 255, dtype=np.float32), np.divide(spicules, 255, dtype=np.float32), box)
