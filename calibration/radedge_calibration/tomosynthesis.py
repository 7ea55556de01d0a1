"""The gate for DBT: the same findings, with the same classes and prototypes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.core.findings import Finding
from radedge.core.geometry import Box, overlaps
from radedge.core.results import Unanswered
from radedge.errors import InputError
from radedge.pipelines.dbt.model import DbtModel
from radedge.pipelines.dbt.region import regions_of
from radedge.pipelines.dbt.settings import Settings
from radedge.readers import FilePaths, discover_volumes
from radedge_calibration.cases import Case, digest_of
from radedge_calibration.measures import (
    Comparison,
    Values,
    against_truth,
    compare_decisions,
    high,
    malignant_classes,
    mean,
    power,
)
from radedge_calibration.subject import Data
from radedge_calibration.volume_labels import VolumeLabels

_TIMED_SLICES = 4


class Found(NamedTuple):
    box: Box
    slice: int
    score: float
    probabilities: NDArray[Any]
    prototypes: dict[int, Box]
    """Most similar first."""
    in_region: bool = False

    @classmethod
    def of(cls, finding: Finding, in_region: bool = False) -> Found:
        boxes = {prototype.id: prototype.crop_box for prototype in finding.prototypes}
        return cls(finding.box, finding.slice, finding.score, finding.probabilities, boxes, in_region)


Outcome = tuple[Found, ...]


class Tomosynthesis:
    unit, most, second_look = "slice", 24, False

    def __init__(self, bundle: Bundle, *, region: bool = False) -> None:
        if region:
            regions_of(bundle)  # To refuse before the long work.
        self._settings, self._region = Settings.of(bundle), region
        self._serious = malignant_classes(self._settings.classes)
        self.threshold = self._settings.confidence
        self.options: Mapping[str, Any] = {"region": region}

    def cases(self, data: Data) -> Iterator[Case | Unanswered]:
        table = FilePaths.read(data.paths) if data.paths else None
        labels = VolumeLabels(data.labels, data.images, self._settings.classes)
        for volume in discover_volumes(data.inputs, table=table):
            if isinstance(volume, Unanswered):
                yield volume
                continue
            try:
                places = sorted({0, len(volume) // 2, len(volume) - 1})
                digest = digest_of(volume[place] for place in places)
            except InputError as error:
                yield Unanswered.failure(volume.source, error)
            else:
                yield Case(volume, digest, *labels.of(volume))

    def run(self, model: DbtModel, case: Case, expected: Outcome | None = None) -> Outcome:
        result = model(case.item)
        return tuple(Found.of(finding, result.region is not None) for finding in result.findings)

    def compare(
        self, cases: Sequence[Case], expected: Sequence[Outcome], found: Sequence[Outcome | None]
    ) -> Comparison:
        pairs: list[tuple[Found, Found]] = []
        for case, old, new in zip(cases, expected, found, strict=True):
            pairs += match(
                old, new or (), self._settings.merge_iou, self._settings.merge_reach * len(case.item)
            )
        total, kept = sum(map(len, expected)), len(pairs)
        added = sum(len(outcome or ()) for outcome in found) - kept
        cancers = sum(self._is_cancer(each) for outcome in expected for each in outcome)
        decisions = compare_decisions(
            [old.probabilities for old, _ in pairs],
            [new.probabilities for _, new in pairs],
            self._settings.classes,
        )
        scores = np.array([abs(new.score - old.score) for old, new in pairs])
        same = np.array([_top(old) == _top(new) for old, new in pairs], bool)
        boxes = np.array([_prototype_iou(old, new) for old, new in pairs])
        unanswered = sum(outcome is None for outcome in found)
        values: Values = {
            "findings": total,
            "malignant": cancers,
            "unanswered": unanswered,
            "findings_kept": kept / total if total else None,
            "cancers_missed": cancers - sum(self._is_cancer(old) for old, _ in pairs),
            "findings_added": added / total if total else None,
            "score_shift": high(scores),
            **decisions.values,
            "same_prototype": mean(same),
            "prototype_iou": mean(boxes),
            **against_truth(cases, expected, found, self._call, [1]),
        }
        if self._region:  # Breasts that fill their slices would pass it without trying it.
            values["in_region"] = sum(each.in_region for outcome in found for each in outcome or ())
        drift = {
            "scores": power([*scores, *[self.threshold / 2] * (total - kept + added)]),
            "prototypes": power(~same) + power(1 - boxes),
            "overflow": unanswered,
        }
        return Comparison(values, decisions.drift | drift)

    def specimen(self, case: Case, expected: Outcome) -> tuple[Callable[[DbtModel], object], int]:
        middle = expected[0].slice if expected else len(case.item) // 2
        slices = np.stack(case.item[max(middle - _TIMED_SLICES // 2, 0) :][:_TIMED_SLICES])
        return lambda model: model(slices), len(slices)

    def _is_cancer(self, finding: Found) -> bool:
        return int(finding.probabilities.argmax()) in self._serious

    def _call(self, outcome: Outcome | None) -> int:
        """A volume is called cancer if any of its findings is."""
        return -1 if outcome is None else int(any(map(self._is_cancer, outcome)))


def match(expected: Outcome, found: Outcome, iou: float, reach: float) -> list[tuple[Found, Found]]:
    """One to one, nearest first. Two findings can be a pair if merging would have joined their boxes."""
    options, boxes = [], np.reshape([new.box for new in found], (-1, 4))
    for row, old in enumerate(expected):
        shared = overlaps(np.array(old.box), boxes)
        for column in np.flatnonzero(shared >= iou).tolist():
            if (apart := abs(found[column].slice - old.slice)) <= reach:
                options.append((apart, -shared[column], row, column))
    pairs: dict[int, int] = {}
    taken = set()
    for *_, row, column in sorted(options):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return [(expected[row], found[column]) for row, column in pairs.items()]


def _top(finding: Found) -> int:
    return next(iter(finding.prototypes))


def _prototype_iou(old: Found, new: Found) -> float:
    """Of FP32's top prototype, wherever the variant ranks it."""
    box = new.prototypes.get(_top(old))
    return old.prototypes[_top(old)].iou(box) if box else 0.0
