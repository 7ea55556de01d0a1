"""The reference: what a bundle's own images are like, so that it can decline those that are not.

An image's features are the channel means of four backbone stages. Each set of images that was added has a
Gaussian for each stage, and the nearest set decides. `radedge reference` fits them.
"""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.bundle.folder import damaged
from radedge.bundle.manifest import FILE_NAME, STAGE_MEANS, field
from radedge.errors import UsageError

SETTING = "reference"  # In the manifest's settings: a list with a record of each set.
# A lower precision may take a distance across 1 only from this near, or it fails its gate.
NEAR_THE_LIMIT = 0.1
DISTANCE = "distance"  # Names a variant's margin for a second look near the limit, in place of that.

Floats = NDArray[np.float32]


def profiles(features: NDArray[Any], channels: NDArray[Any], floor: Floats) -> Floats:
    """The square root of each channel's share of its stage, which is far nearer to Gaussian than its mean."""
    above = np.maximum(features - floor, np.float32(1e-12))
    totals = np.add.reduceat(above, channels.cumsum() - channels, axis=-1)
    result: Floats = np.sqrt(above / totals.repeat(channels, axis=-1))
    return result


class Gaussians(NamedTuple):
    """Of one set's profiles. Each stage spreads widely in a few directions, and equally in all the others."""

    channels: NDArray[np.int64]
    """By stage. The other arrays have a column for each channel, stage after stage."""
    floor: Floats
    """Below any mean: zero after ReLU, and less after SiLU."""
    mean: Floats
    scale: Floats
    """It includes the threshold, so that a distance of 1 is the limit."""
    directions: Floats
    """Orthogonal within a stage. A row's squared length is the share of a step along it that is forgiven."""

    def save(self, file: Path | IO[bytes], **more: Any) -> None:
        np.savez(file, **self._replace(directions=self.directions.astype(np.float16))._asdict(), **more)

    @classmethod
    def load(cls, path: Path, width: int) -> Gaussians:
        try:
            with np.load(path) as stored:
                found = cls(
                    stored["channels"], *(stored[name].astype(np.float32) for name in cls._fields[1:])
                )
        except (KeyError, ValueError, zipfile.BadZipFile) as error:
            raise damaged(path, str(error)) from None
        if {(found.channels.sum(),), *(each.shape[-1:] for each in found[1:])} != {(width,)}:
            raise damaged(path, f"it is not a reference for {width} channels")
        return found


class Reference:
    def __init__(self, sets: Sequence[Gaussians]) -> None:
        """The sets are stacked, so that one more costs no further NumPy call."""
        self.sets, self._channels = sets, sets[0].channels
        self._starts = self._channels.cumsum() - self._channels
        _, self._floor, self._mean, self._scale, directions = map(np.stack, zip(*sets, strict=True))
        stages = map(slice, self._starts, self._starts + self._channels)
        self._directions = [(stage, directions[:, :, None, stage].copy()) for stage in stages]

    @classmethod
    def of(cls, bundle: Bundle) -> Reference | None:
        """None if the bundle has none."""
        manifest = bundle.manifest
        if SETTING not in manifest.settings:
            return None
        try:
            files = [field(record, "file", str) for record in field(manifest.settings, SETTING, list)]
            shapes = [
                each.outputs[STAGE_MEANS] for each in manifest.graphs.values() if STAGE_MEANS in each.outputs
            ]
            if not (files and shapes):
                raise ValueError(f"its reference is empty, or no graph gives {STAGE_MEANS}")
        except ValueError as error:
            raise damaged(bundle.path / FILE_NAME, str(error)) from None
        return cls([Gaussians.load(bundle.file(name), shapes[0][-1]) for name in files])

    def distance(self, features: NDArray[Any]) -> float:
        """Above 1 means declined. Several rows, such as a volume's slices, get their median.

        It is NaN if a feature is not finite.
        """
        if not np.isfinite(features).all():
            return np.nan
        nearest = self.distances(np.atleast_2d(features))
        return float(nearest[0] if len(nearest) == 1 else np.median(nearest))

    def distances(self, rows: NDArray[Any]) -> Floats:
        """For each row, the geometric mean of its stages' Mahalanobis distances to the nearest set."""
        scaled = (profiles(rows[:, None], self._channels, self._floor) - self._mean) * self._scale
        # As many dot products: BLAS would give one matrix product threads, which spin against the engine's.
        columns = scaled[:, :, None, :, None]
        along = np.concatenate([each @ columns[:, :, :, stage] for stage, each in self._directions], axis=3)
        squares = np.add.reduceat(np.square(scaled), self._starts, axis=2) - np.square(along[..., 0]).sum(
            axis=2
        )
        result: Floats = np.abs(squares.prod(axis=2)).min(axis=1) ** (0.5 / len(self._starts))
        return result


def require_reference(bundle: Bundle) -> None:
    """For a command that is given whatever comes, unless the user has chosen --any-image."""
    if Reference.of(bundle) is None:
        raise UsageError(
            f"{bundle.path}: the bundle has no reference, so it would give a verdict on any image, even of "
            "another organ. Add one with `radedge reference`, or accept that with --any-image."
        )
