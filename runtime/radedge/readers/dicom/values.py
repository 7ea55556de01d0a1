"""Optional numbers from a header. A malformed one counts as absent, so the pixels can still be read."""

from __future__ import annotations

import numpy as np
from pydicom.dataset import Dataset


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    try:
        values = np.array(dataset.get(keyword), float, ndmin=1)
    except Exception:  # pydicom parses on access, and has no one error for a bad value
        return []
    return list(values.tolist()) if np.isfinite(values).all() else []


def number(dataset: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(dataset, keyword)), None)
