"""Whether two runs over the same labelled cases differ by more than chance, patient by patient."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from radedge.evaluation.intervals import Flags, Floats, Interval, Patients, Z
from radedge.evaluation.levels import Cases

_FEWEST = 10  # Patients on each side, below which DeLong's normal approximation is not trusted.


class Paired(NamedTuple):
    """One figure of two runs."""

    first: float
    second: float
    cases: int
    interval: Interval | None
    """At 95%, of the second less the first."""
    p: float | None
    """Two-sided."""
    gained: int | None = None
    """The cases that only the second gets right."""
    lost: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"difference": self.second - self.first}


def paired_tests(first: Cases, second: Cases) -> dict[str, Paired]:
    """The two have the same cases in the same order. One with no verdict counts as wrong."""
    patients, truth = Patients(first.patients), first.truth
    gains = second.right.astype(int) - first.right
    groups = {name: own for name, own in (("sensitivity", truth), ("specificity", ~truth)) if own.any()}
    differences = patients.estimate({name: patients.difference(gains, own) for name, own in groups.items()})
    tests = {}
    for name, own in groups.items():
        difference = differences[name]
        assert difference
        p, (_, low, high, *_) = sign_flip_test(patients.sums(gains * own)), difference
        tests[name] = Paired(
            float(first.right[own].mean()),
            float(second.right[own].mean()),
            int(own.sum()),
            # With few changed cases, percentiles would claim what the exact test does not.
            (low, high) if p < 0.05 else (min(low, 0), max(high, 0)),
            p,
            gained=int((gains[own] > 0).sum()),
            lost=int((gains[own] < 0).sum()),
        )
    return tests | ({"auc": delong(truth, first.ranks, second.ranks, patients)} if len(groups) == 2 else {})


def sign_flip_test(gains: Floats) -> float:
    """Exact, from each patient's net gain. With one case a patient, this is McNemar's exact test.

    If the runs are alike, each gain was as likely to be a loss.
    """
    sizes, chances = np.abs(gains[gains != 0]).astype(int), np.ones(1)
    for size, count in Counter(sizes.tolist()).items():
        steps = np.log(np.arange(count, 0, -1) / np.arange(1, count + 1))
        spread = np.zeros(size * count + 1)
        spread[::size] = np.exp(np.append(0, steps.cumsum()) - count * math.log(2))
        chances = np.convolve(chances, spread)
    totals = 2 * np.arange(len(chances)) - sizes.sum()
    return min(float(chances[np.abs(totals) >= abs(gains.sum())].sum()), 1.0)


def delong(truth: Flags, first: Floats, second: Floats, patients: Patients) -> Paired:
    """DeLong's test of two AUCs, with Obuchowski's (1997) variance for patients who have several cases."""
    placements = [_placements(truth, scores) for scores in (first, second)]
    before, after = (float(each[truth].mean()) for each in placements)
    counts = [patients.among(own) for own in (truth, ~truth)]
    if min(counts) < _FEWEST:
        return Paired(before, after, len(truth), None, None)
    gain = after - before
    weights = [math.sqrt(n / (n - 1)) / own.sum() for n, own in zip(counts, (truth, ~truth), strict=True)]
    influence = (placements[1] - placements[0] - gain) * np.where(truth, *weights)
    error = math.sqrt(np.square(patients.sums(influence)).sum())
    if error < 1e-12:  # Every case moved alike, so the sample says nothing of the spread.
        return Paired(before, after, len(truth), None, 1.0 if abs(gain) < 1e-12 else None)
    interval = max(gain - Z * error, -1), min(gain + Z * error, 1)
    return Paired(before, after, len(truth), interval, math.erfc(abs(gain) / error / math.sqrt(2)))


def _placements(truth: Flags, scores: Floats) -> Floats:
    """For each case, the share of the other kind that it is in order with. A tie counts a half."""
    shares = np.zeros(len(truth))
    for own in (truth, ~truth):
        others = np.sort(scores[~own])
        below = np.searchsorted(others, scores[own]) + np.searchsorted(others, scores[own], "right")
        shares[own] = below / (2 * len(others))
    return np.where(truth, shares, 1 - shares)
