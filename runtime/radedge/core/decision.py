"""What `radedge evaluate --fit` stores in a bundle: calibrated probabilities and an operating point."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

SETTING = "decision"  # In the settings of a manifest or a run. It needs bundle format 4.
OVERRULES = "The operating point overrules the model's"  # The class with the largest logit follows.

Odds = TypeVar("Odds", float, NDArray[np.float64])


def probability(log_odds: float) -> float:
    return float(np.exp(-np.logaddexp(0, -log_odds)))


@dataclass(frozen=True)
class Decision:
    """All of it is in terms of the model's own outputs, so a new fit replaces it and cannot compound."""

    slope: float | None = None
    """Platt's scaling: calibrated log odds are slope × the model's + intercept. None if not calibrated."""
    intercept: float = 0.0
    threshold: float | None = None
    """The model's log odds from which the positive class is called. With None, the largest logit decides."""
    least_score: float = 0.0
    """A finding with a lower detection score is not listed."""
    target: str = ""
    """What the operating point was fitted for, such as "95% sensitivity"."""
    data: str = ""
    """A digest of the labelled cases, by which `evaluate` can tell that they are those of the fit."""

    def __post_init__(self) -> None:
        optional = [value for value in (self.slope, self.threshold) if value is not None]
        numbers = self.intercept, self.least_score, *optional
        if not all(isinstance(value, (int, float)) and math.isfinite(value) for value in numbers):
            raise ValueError(f"the decision's numbers {list(numbers)} are not all finite")
        if (self.slope is not None and self.slope <= 0) or not 0 <= self.least_score <= 1:
            raise ValueError("the decision needs a slope above 0, and a least score from 0 to 1")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Decision | None:
        """From a manifest's settings, or a run's, or a line. Raises ``ValueError`` with what is wrong."""
        if (stored := settings.get(SETTING)) is None:
            return None
        if not isinstance(stored, dict):
            raise ValueError(f"{SETTING!r} is {stored!r:.40}, not of type dict")
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    @property
    def calibrated(self) -> bool:
        return self.slope is not None

    @property
    def boundary(self) -> tuple[float | None, float]:
        """The part that changes verdicts, and so what a variant's gate has to guard."""
        return self.threshold, self.least_score

    @property
    def cut_off(self) -> float | None:
        """The threshold as a suspicion, from 0 to 1."""
        return None if self.threshold is None else probability(self.calibrate(self.threshold))

    def calibrate(self, odds: Odds) -> Odds:
        return odds if self.slope is None else self.slope * odds + self.intercept

    def describe(self, positive: str) -> str:
        """The operating point in a sentence, or nothing if there is none."""
        rules = [f"findings are listed from a detection score of {self.least_score:.3g}"] * (
            self.least_score > 0
        )
        if self.cut_off is not None:
            rules.append(f"{positive} is called from a suspicion of {100 * self.cut_off:.3g}%")
        title = f"Operating point for {self.target}" if self.target else "Operating point"
        return f"{title}: {', and '.join(rules)}." if rules else ""

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "cut_off": self.cut_off}
