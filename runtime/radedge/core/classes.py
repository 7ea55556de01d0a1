"""A model's classes, and how its logits become probabilities, suspicion and a label."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from radedge.core.decision import Decision, Odds

Floats = NDArray[np.float32]

_CERTAIN = 1e3  # Log odds whose probability is 1, and which JSON can hold.


class Classes(tuple[str, ...]):
    """A model's class names in order, the one that suspicion is of, and how it is called."""

    positive: str | None
    """None if the bundle does not say."""
    decision: Decision | None
    """None if none has been fitted."""

    def __new__(
        cls, names: Iterable[str], positive: str | None = None, decision: Decision | None = None
    ) -> Classes:
        classes = super().__new__(cls, names)
        classes.positive, classes.decision = positive, decision
        return classes

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Classes:
        """From the settings of a manifest or a run."""
        return cls(settings["classes"], settings.get("positive"), Decision.of(settings))


def check_classes(classes: Sequence[object], positive: object = None) -> None:
    names = {name.casefold() for name in classes if isinstance(name, str) and name}
    if len(names) != len(classes) or len(names) < 2:
        raise ValueError(f"the classes {list(classes)} are not two or more different names")
    if positive is not None and positive not in classes:
        raise ValueError(f"the positive class {positive!r} is not one of {list(classes)}")


def softmax(logits: NDArray[np.floating[Any]]) -> Floats:
    odds = np.exp(logits - max(logits.tolist()))
    return np.asarray(odds / np.add.reduce(odds), np.float32)


MALIGNANT = ("malignant", "cancer")  # Two names for one class.


def class_index(classes: Sequence[str], name: str) -> int | None:
    """Letter case does not matter, and malignant and cancer stand in for each other."""
    return _class_index(tuple(classes), name)


@lru_cache(256)  # Every result asks again.
def _class_index(classes: tuple[str, ...], name: str) -> int | None:
    names, name = [each.casefold() for each in classes], name.casefold()
    spellings = (name, *MALIGNANT) if name in MALIGNANT else (name,)
    return next((names.index(spelling) for spelling in spellings if spelling in names), None)


def positive_class(classes: Sequence[str]) -> int | None:
    """The one that the bundle names, or else the one called malignant or cancer."""
    if isinstance(classes, Classes) and classes.positive:
        return classes.index(classes.positive)
    return class_index(classes, MALIGNANT[0])


def log_odds(logits: NDArray[np.float64], index: int) -> NDArray[np.float64]:
    """Of one class against the rest, by row. Probabilities would round to 1, and tie, on clear cases."""
    # Shifted and sorted first, so that rounding cannot part rows whose odds are equal.
    others = np.sort(np.delete(logits, index, axis=1) - logits[:, [index]], axis=1)
    return np.asarray(-np.logaddexp.reduce(others, axis=1))


def suspicion(logits: ArrayLike, classes: Sequence[str]) -> float:
    """The model's log odds of the positive class; with none, of not being normal, or else of the last.

    With no logits, nothing has classified the finding and so nothing has cleared it.
    """
    if not (row := np.asarray(logits, np.float64).tolist()):
        return _CERTAIN
    index, sign = _suspected(classes)
    # As ``log_odds``, but several times quicker on one row.
    own = row.pop(index)
    *others, highest = sorted(each - own for each in row)
    return float(-sign * (highest + math.log1p(sum(math.exp(min(each - highest, 0)) for each in others))))


def gravities(classes: Sequence[str]) -> list[int]:
    """By class: 2 if suspicion counts it, 0 if it is normal, and else 1."""
    (own, sign), normal = _suspected(classes), class_index(classes, "normal")
    return [2 if (index == own) == (sign > 0) else int(index != normal) for index in range(len(classes))]


def _suspected(classes: Sequence[str]) -> tuple[int, int]:
    """The class that suspicion is of, and 1; or the class that it is against, and -1."""
    if (positive := positive_class(classes)) is not None:
        return positive, 1
    normal = class_index(classes, "normal")
    return (len(classes) - 1, 1) if normal is None else (normal, -1)


def decision_of(classes: Sequence[str]) -> Decision | None:
    return classes.decision if isinstance(classes, Classes) else None


def weighed(odds: Odds, score: float) -> Odds:
    """The log odds of a detection score × the probability that has these log odds."""
    if score >= 1:
        return odds
    return math.log(max(score, 1e-30)) - np.logaddexp(-odds, math.log1p(-score))  # type: ignore[no-any-return]


def calibrated_odds(logits: ArrayLike, classes: Sequence[str], score: float = 1.0) -> float:
    """The log odds of the suspicion that results give. ``score`` is a finding's."""
    odds, decision = float(weighed(suspicion(logits, classes), score)), decision_of(classes)
    return decision.calibrate(odds) if decision else odds


def probabilities_of(logits: Floats, classes: Sequence[str], score: float = 1.0) -> Floats:
    """If calibrated, the positive class has its fitted probability, and the others share the rest."""
    decision = decision_of(classes)
    if decision is None or decision.slope is None or (index := positive_class(classes)) is None:
        return softmax(logits)
    scaled = decision.slope * np.asarray(logits, np.float64)
    scaled[index] = -np.inf
    scaled[index] = np.logaddexp.reduce(scaled) + calibrated_odds(logits, classes, score)
    return softmax(scaled)


def decision_logits(logits: ArrayLike, classes: Sequence[str], score: float = 1.0) -> NDArray[Any]:
    """Logits whose largest is the label, and whose best two are as far apart as another label is.

    Classes are the last axis. With no fitted threshold, these are the model's own.
    """
    decision = decision_of(classes)
    if decision is None or decision.threshold is None or (index := positive_class(classes)) is None:
        return np.asarray(logits)
    rows = np.array(logits, np.float64).reshape(-1, len(classes))
    above = weighed(log_odds(rows, index), score) - decision.threshold
    normal = class_index(classes, "normal")
    if lesions := [other for other in range(len(classes)) if other not in (index, normal)]:
        # What the model takes for cancer, but too weakly for the threshold, is not thereby normal.
        rows[:, lesions] += (rows[:, index] - rows[:, lesions].max(axis=1)).clip(0)[:, None]
    rows[:, index] = -np.inf
    rows[:, index] = rows.max(axis=1) + above
    return rows.reshape(np.shape(logits))


def margin_of(logits: ArrayLike, classes: Sequence[str], score: float = 1.0) -> float:
    *_, second, best = sorted(decision_logits(logits, classes, score).tolist())
    return float(best - second)


def about_probabilities(classes: Sequence[str]) -> str:
    """What a reader must know to interpret a probability and a label, in a sentence or two."""
    decision, index = decision_of(classes) or Decision(), positive_class(classes)
    name = "the positive class" if index is None else classes[index]
    meaning = (
        f"The probability of {name} is calibrated, for patients like those that it was fitted on."
        if decision.calibrated
        else "Probabilities rank the classes, and are not calibrated."
    )
    return f"{meaning} {decision.describe(name)}".rstrip()
