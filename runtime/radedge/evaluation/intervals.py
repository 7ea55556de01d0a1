"""95% intervals, from a bootstrap that resamples whole patients.

A bootstrap can only repeat what it has seen: of ten right answers it says 1.0 to 1.0. So each figure also has
a least interval, which the percentiles may widen and never narrow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Interval = tuple[float, float]

RESAMPLES, SEED = 2000, 0
Z = 1.959963984540054  # 95% of a normal distribution lies within this many deviations.

_WEIGHTS_AT_ONCE = 1 << 17  # They stay in the CPU's cache.


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    part: int | None = None
    """For a ratio of counts, the two counts."""
    whole: int | None = None

    def to_dict(self) -> dict[str, Any]:
        counts = {} if self.whole is None else {"count": self.part, "of": self.whole}
        return {"value": self.value, "interval": [self.low, self.high], **counts}


class Figure(NamedTuple):
    """How a figure is estimated."""

    statistic: Callable[[Floats], Floats]
    """From resamples×patients, which says how often each is drawn. NaN where it is not defined."""
    least: Callable[[float, float], Interval]
    """From its value, and its variance over the resamples."""
    counts: tuple[int, int] | tuple[()] = ()


class Patients:
    """Whose each case is. They are numbered in the order of their names, so the cases' order is no matter."""

    def __init__(self, names: ArrayLike) -> None:
        distinct, self.of = np.unique(np.asarray(names), return_inverse=True)
        self.count = len(distinct)

    def among(self, cases: Flags) -> int:
        return int(np.count_nonzero(self.sums(cases)))

    def sums(self, values: ArrayLike) -> Floats:
        return np.asarray(np.bincount(self.of, np.asarray(values, float), self.count), np.float64)

    def estimate(self, figures: Mapping[str, Figure]) -> dict[str, Estimate | None]:
        """None for a figure that is not defined."""
        random, count = np.random.default_rng(SEED), self.count
        rows = min(max(_WEIGHTS_AT_ONCE // max(count, 1), 1), RESAMPLES)

        def all_of(weights: Floats) -> Floats:
            with np.errstate(invalid="ignore", divide="ignore"):
                return np.array([figure.statistic(weights) for figure in figures.values()])

        def draw() -> Floats:
            drawn = random.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
            return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(rows, count).astype(np.float64)

        if not count:
            return dict.fromkeys(figures)
        values = all_of(np.ones((1, count)))[:, 0].tolist()
        resamples = np.hstack([all_of(draw()) for _ in range(0, RESAMPLES, rows)])[:, :RESAMPLES]
        return dict(zip(figures, map(_estimate, figures.values(), values, resamples), strict=True))

    def ratio(self, values: ArrayLike, weights: ArrayLike) -> Callable[[Floats], Floats]:
        above, below = self.sums(values), self.sums(weights)
        return lambda drawn: (drawn @ above) / (drawn @ below)

    def share(self, right: ArrayLike, cases: ArrayLike) -> Figure:
        """Each is a flag or a count for each case. Flags in ``right`` count only among ``cases``."""
        cases = np.asarray(cases)
        right = np.minimum(right, cases)
        whole, patients = int(cases.sum()), self.among(cases > 0)
        return Figure(
            self.ratio(right, cases),
            partial(_least_of_share, whole, patients),
            (int(right.sum()), whole),
        )

    def mean_share(self, right: Flags, groups: Sequence[Flags]) -> Figure:
        """The mean of the groups' shares, which varies no more than one share of so many cases."""
        shares = [self.share(right, group).statistic for group in groups]
        cases, patients = (
            len(groups) ** 2 / sum(1 / size for size in sizes)
            for sizes in ([int(group.sum()) for group in groups], map(self.among, groups))
        )
        return Figure(
            lambda drawn: np.mean([share(drawn) for share in shares], axis=0),
            partial(_least_of_share, cases, patients),
        )

    def mean(self, values: Floats, cases: Flags) -> Figure:
        """Of values from 0 to 1."""
        patients = self.among(cases)
        return Figure(
            self.ratio(np.where(cases, values, 0), cases), lambda value, _: (value, unseen(patients))
        )

    def rate(self, events: ArrayLike, cases: Flags) -> Figure:
        """Events for each case. It varies no less than a Poisson count."""
        events = np.where(cases, events, 0)
        count, whole = int(events.sum()), int(cases.sum())
        middle, spread = count + Z**2 / 2, Z * math.sqrt(count + Z**2 / 4)
        return Figure(
            self.ratio(events, cases),
            lambda *_: (max(middle - spread, 0) / whole, (middle + spread) / whole),
            (count, whole),
        )

    def difference(self, gained: ArrayLike, cases: Flags) -> Figure:
        """Of two paired shares. ``gained`` is 1, 0 or -1. With no change, this is Tango's interval."""
        room = unseen(self.among(cases))
        return Figure(
            self.ratio(np.where(cases, gained, 0), cases),
            lambda value, _: (max(value - room, -1), min(value + room, 1)),
        )

    def auc(self, positive: Flags, scores: Floats) -> Figure:
        """The share of pairs that are in order. A tied pair counts a half."""
        order = np.argsort(scores[~positive])
        others, own, below = self.of[~positive][order], self.of[positive], scores[~positive][order]
        first, last = (np.searchsorted(below, scores[positive], side) for side in ("left", "right"))

        def statistic(drawn: Floats) -> Floats:
            passed, weights = np.zeros((len(drawn), len(others) + 1)), drawn.take(own, axis=1)
            np.cumsum(drawn.take(others, axis=1), axis=1, out=passed[:, 1:])
            pairs = np.einsum("ij,ij->i", weights, passed.take(first, axis=1) + passed.take(last, axis=1))
            return np.asarray(pairs / (2 * weights.sum(axis=1) * passed[:, -1]))

        def least(value: float, variance: float) -> Interval:
            low, high = newcombe(value, len(own), len(others), variance)
            perfect, _ = newcombe(1, self.among(positive), self.among(~positive))
            return min(low, perfect), max(high, 1 - perfect)

        return Figure(statistic, least)


def unseen(patients: float) -> float:
    """The share of patients who may be unlike every one in a sample of so many."""
    return Z**2 / (patients + Z**2)


def _least_of_share(cases: float, patients: float, value: float, variance: float) -> Interval:
    """Wilson's interval. But however many cases, no patients prove more than if all had been right."""
    if 0 < value < 1 and variance:  # Cases that are alike count as fewer, after Korn and Graubard (1998).
        cases = min(cases, max(value * (1 - value) / variance, patients))
    low, high = wilson(value, cases)
    return min(low, 1 - unseen(patients)), max(high, unseen(patients))


def wilson(share: float, cases: float) -> Interval:
    def low(count: float) -> float:
        spread = Z * math.sqrt(count * (cases - count) / cases + Z**2 / 4)
        return (count + Z**2 / 2 - spread) / (cases + Z**2) if count else 0.0

    return low(share * cases), 1 - low((1 - share) * cases)


def newcombe(auc: float, positives: int, negatives: int, variance: float = 0) -> Interval:
    """Wilson's idea for an AUC, with Hanley and McNeil's variance: method 5 of Newcombe (2006).

    That variance is scaled up to ``variance``, if it is less.
    """

    def expected(true: float) -> float:
        shape = 1 + ((positives + negatives) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return true * (1 - true) * shape / (positives * negatives)

    scale = max(variance / expected(auc), 1) if 0 < auc < 1 else 1

    def low(seen: float) -> float:
        under, over = 0.0, seen
        for _ in range(50):
            true = (under + over) / 2
            if (seen - true) ** 2 > Z**2 * scale * expected(true):
                under = true
            else:
                over = true
        return under

    return low(auc), 1 - low(1 - auc)


def _estimate(figure: Figure, value: float, resamples: Floats) -> Estimate | None:
    if not math.isfinite(value):
        return None
    defined = resamples[np.isfinite(resamples)]
    percentiles = np.percentile(defined, (2.5, 97.5)).tolist()
    low, high = figure.least(value, float(defined.var()))
    return Estimate(value, min(low, percentiles[0], value), max(high, percentiles[1], value), *figure.counts)
