"""The reference: what a bundle's own images are like, so that it can decline those that are not.

An image's features are the channel means of four backbone stages. Each set of images that was added is one
Gaussian over those, and the nearest set decides. `radedge reference` fits them.
"""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.bundle.folder import damaged
from radedge.bundle.manifest import FILE_NAME, STAGE_MEANS, field
from radedge.errors import UsageError

SETTING = "reference"  # In the manifest's settings: a list with a record of each set.


class Gaussian(NamedTuple):
    """One set of images. It spreads widely in a few directions, and equally in all the others."""

    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    """By channel. It includes the threshold, so that a distance of 1 is the limit."""
    directions: NDArray[np.float32]
    """Orthogonal rows. A row's squared length is the share of a difference along it that is forgiven."""

    def distances(self, features: NDArray[Any]) -> NDArray[np.float32]:
        """The Mahalanobis distance of each row."""
        scaled = (features - self.mean) * self.scale
        # A BLAS call would leave its threads spinning against the engine's.
        along = np.einsum("nc,dc->nd", scaled, self.directions)
        squares: NDArray[np.float32] = np.square(scaled).sum(axis=1) - np.square(along).sum(axis=1)
        return np.sqrt(np.maximum(squares, 0))

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, mean=self.mean, scale=self.scale, directions=self.directions.astype(np.float16))

    @classmethod
    def load(cls, path: Path, channels: int) -> Gaussian:
        try:
            with np.load(path) as stored:
                found = cls(*(stored[name].astype(np.float32) for name in cls._fields))
        except (KeyError, ValueError, zipfile.BadZipFile) as error:
            raise damaged(path, str(error)) from None
        if {found.mean.shape, found.scale.shape, found.directions.shape[1:]} != {(channels,)}:
            raise damaged(path, f"it is not a reference for {channels} channels")
        return found


@dataclass(frozen=True)
class Reference:
    sets: Sequence[Gaussian]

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
        return cls([Gaussian.load(bundle.file(name), shapes[0][-1]) for name in files])

    def distance(self, features: NDArray[Any]) -> float:
        """Above 1 means declined. Several rows, such as a volume's slices, get their median.

        It is NaN if a feature is not finite.
        """
        rows = np.atleast_2d(features)
        nearest = np.minimum.reduce([each.distances(rows) for each in self.sets])
        return float(nearest[0] if len(rows) == 1 else np.median(nearest))


def require_reference(bundle: Bundle) -> None:
    """For a command that is given whatever comes, unless the user has chosen --any-image."""
    if Reference.of(bundle) is None:
        raise UsageError(
            f"{bundle.path}: the bundle has no reference, so it would give a verdict on any image, even of "
            "another organ. Add one with `radedge reference`, or accept that with --any-image."
        )
