"""Which class a name means, and how suspicious a row of logits is."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

MALIGNANT = ("malignant", "cancer")  # Two names for one class.


def class_index(classes: Sequence[str], name: str) -> int | None:
    """Letter case does not matter, and malignant and cancer stand in for each other."""
    names, name = [each.casefold() for each in classes], name.casefold()
    spellings = (name, *MALIGNANT) if name in MALIGNANT else (name,)
    return next((names.index(spelling) for spelling in spellings if spelling in names), None)


def log_odds(logits: NDArray[np.float64], index: int) -> NDArray[np.float64]:
    """Of one class against the rest, by row. Probabilities would round to 1, and tie, on clear cases."""
    # Shifted and sorted first, so that rounding cannot part rows whose odds are equal.
    others = np.sort(np.delete(logits, index, axis=1) - logits[:, [index]], axis=1)
    return np.asarray(-np.logaddexp.reduce(others, axis=1))


def suspicion(logits: ArrayLike, classes: Sequence[str]) -> float:
    """The log odds of malignancy; with other classes, of not being normal, or else of the last class."""
    row = np.asarray(logits, np.float64)[None]
    if (index := class_index(classes, MALIGNANT[0])) is not None:
        return float(log_odds(row, index)[0])
    if (index := class_index(classes, "normal")) is not None:
        return -float(log_odds(row, index)[0])
    return float(log_odds(row, len(classes) - 1)[0])
