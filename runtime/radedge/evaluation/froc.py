"""The DBTex challenge's FROC: boxes found against false positives, at each detection score."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.evaluation.dbtex import Volume, nearest_hits
from radedge.evaluation.intervals import Estimate, Figure, Floats, Patients


@dataclass(frozen=True)
class Curve:
    """A point for each threshold, from keeping nothing (inf) to keeping everything (-inf)."""

    thresholds: Floats
    false_positives: Floats  # Per volume.
    sensitivity: Floats
    volumes: int

    def at(self, false_positives: float) -> float:
        """Linear between points, the top of a vertical step, and flat past the end."""
        top = max(0, int(np.searchsorted(self.false_positives, false_positives, side="right")) - 1)
        segment = slice(top, top + 2)
        return float(np.interp(false_positives, self.false_positives[segment], self.sensitivity[segment]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "volumes": self.volumes,
            "thresholds": [score if math.isfinite(score) else None for score in self.thresholds.tolist()],
            "false_positives": self.false_positives.tolist(),
            "sensitivity": self.sensitivity.tolist(),
        }


class Scores(NamedTuple):
    """Of some predictions, and the place of each one's volume."""

    values: Floats
    volumes: NDArray[np.intp]

    @classmethod
    def of(cls, by_volume: Sequence[Sequence[float]]) -> Scores:
        values = np.array([score for scores in by_volume for score in scores], float)
        return cls(values, np.repeat(np.arange(len(by_volume)), list(map(len, by_volume))))


@dataclass(frozen=True)
class Matches:
    """Predictions against true boxes, in some volumes."""

    boxes: NDArray[np.intp]
    """How many each volume has."""
    patients: NDArray[Any]
    """Each volume's."""
    false: Scores
    hits: Scores
    best: Scores
    """One for each box that is hit: its other hits count for nothing."""

    @classmethod
    def of(
        cls,
        predictions: Mapping[Volume, Floats],
        boxes: Mapping[Volume, Floats],
        patients: Mapping[Volume, str],
    ) -> Matches:
        """Over the volumes of ``patients``, which must include all those with boxes."""
        volumes, false, hits, best = sorted(patients), [], [], []
        for volume in volumes:
            rows = predictions.get(volume, np.empty((0, 7)))
            hit = nearest_hits(rows, boxes[volume]) if volume in boxes else np.full(len(rows), -1)
            false.append(rows[hit < 0, -1].tolist())
            hits.append(rows[hit >= 0, -1].tolist())
            best.append([rows[hit == box, -1].max() for box in set(hit.tolist()) - {-1}])
        counts = np.array([len(boxes.get(volume, ())) for volume in volumes])
        names = np.array([patients[volume] for volume in volumes], object)
        return cls(counts, names, Scores.of(false), Scores.of(hits), Scores.of(best))

    def curve(self) -> Curve:
        return _Curves(self, Patients(self.patients)).whole()

    def at_rates(self, rates: Mapping[str, Sequence[float]]) -> dict[str, Estimate | None]:
        """By name, the mean sensitivity at some numbers of false positives a volume."""
        patients = Patients(self.patients)
        curves, least = _Curves(self, patients), patients.share(self.boxes, self.boxes).least

        def figure(own: Sequence[float]) -> Figure:
            return Figure(
                lambda drawn: np.array([sum(map(curve.at, own)) / len(own) for curve in curves.of(drawn)]),
                least,
            )

        return patients.estimate({name: figure(own) for name, own in rates.items()})

    def at_score(self, least: Floats | float = -np.inf) -> dict[str, Estimate | None]:
        """Of the predictions with at least this score, which may differ from volume to volume."""
        least, patients = np.broadcast_to(least, self.boxes.shape), Patients(self.patients)
        found, false = (
            np.bincount(volumes[values >= least[volumes]], minlength=len(least))
            for values, volumes in (self.best, self.false)
        )
        every = np.ones(len(least), bool)
        return patients.estimate(
            {"sensitivity": patients.share(found, self.boxes), "false_positives": patients.rate(false, every)}
        )


class _Curves:
    """The curves of resampled patients."""

    def __init__(self, matches: Matches, patients: Patients) -> None:
        self._thresholds = np.array([np.inf, *np.unique(matches.hits.values)[::-1], -np.inf])
        self._events = [
            (np.searchsorted(-self._thresholds, -values), patients.of[volumes])
            for values, volumes in (matches.false, matches.best, matches.hits)
        ]
        self._volumes, self._boxes = patients.sums(np.ones(len(matches.boxes))), patients.sums(matches.boxes)
        self._last: tuple[Floats | None, list[Curve]] = None, []

    def whole(self) -> Curve:
        return self._curve(np.ones(len(self._volumes)))

    def of(self, drawn: Floats) -> list[Curve]:
        """Several figures ask for the same resamples in turn."""
        if self._last[0] is not drawn:
            self._last = drawn, list(map(self._curve, drawn))
        return self._last[1]

    def _curve(self, weights: Floats) -> Curve:
        size = len(self._thresholds)
        false, found, hits = (np.bincount(steps, weights.take(own), size) for steps, own in self._events)
        hits[[0, -1]] = 1
        points, volumes = hits > 0, weights @ self._volumes
        sensitivity = found.cumsum()[points] / (weights @ self._boxes)
        return Curve(self._thresholds[points], false.cumsum()[points] / volumes, sensitivity, int(volumes))
