"""Optional values from a header. A malformed one counts as absent, so the pixels can still be read."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    try:
        values = np.array(dataset.get(keyword), float, ndmin=1)
    except Exception:  # pydicom parses on access, and has no one error for a bad value
        return []
    return list(values.tolist()) if np.isfinite(values).all() else []


def number(dataset: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(dataset, keyword)), None)


def words(dataset: Dataset, keyword: str) -> list[str]:
    with suppress(Exception):
        value = dataset.get(keyword)
        values = value if isinstance(value, MultiValue) else [value]
        return [each.strip() for each in values if isinstance(each, str)]
    return []


def word(dataset: Dataset, keyword: str) -> str:
    return next(iter(words(dataset, keyword)), "")


def uid_of(dataset: Dataset, keyword: str) -> str:
    """Digits and dots, or else empty. Leading zeros are against the standard, but scanners write them."""
    value = word(dataset, keyword)
    return value if re.fullmatch(r"[0-9][0-9.]{0,63}", value) else ""


def items(dataset: Dataset, keyword: str) -> list[Dataset]:
    with suppress(Exception):
        return [item for item in dataset.get(keyword) or () if isinstance(item, Dataset)]
    return []
