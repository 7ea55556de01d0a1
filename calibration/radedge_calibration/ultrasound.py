"""The gate for RadFormer: the same class, the same region and the same words."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.core.geometry import Box
from radedge.core.results import RANKINGS, Classification, Unanswered
from radedge.errors import BlankFrameError, DeclinedError, InputError, NonFiniteError, UsageError
from radedge.pipelines.domain import NEAR_THE_LIMIT, Reference
from radedge.pipelines.radformer import windows
from radedge.pipelines.radformer.lexicon import word_count
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.pipelines.radformer.settings import Settings
from radedge.readers import discover, empty_folders, labels
from radedge_calibration.cases import Case, Data, digest_of
from radedge_calibration.gate import Backbone, Comparator, Loader, outcomes_of
from radedge_calibration.measures import (
    Comparison,
    Margins,
    Values,
    against_truth,
    compare_decisions,
    malignant_classes,
    mean,
    mean_square,
)

T = TypeVar("T")

_WORDS = 10
_FRAMES = 8  # Of a cine, evenly spaced. It counts once, since its frames are no independent evidence.

# A margin is this many times the largest movement that calibration saw, or its root mean square, which says
# more of a few cases. At the least, it covers another engine's rounding.
_SPARE, _SPREADS, _LEAST_LOGITS, _LEAST_DISTANCE = 1.5, 5.0, 0.05, 0.01
# Fewer cases than this may miss the rare large movements, as when the ROI jumps, so they get more to spare.
_ENOUGH = 100


class Outcome(NamedTuple):
    place: int
    """Among the case's frames."""
    window: Box
    """The one that decided. All that follows is of this window."""
    probabilities: NDArray[Any]
    box: Box
    words: NDArray[Any]
    """Ids, a row for each of ``RANKINGS``."""
    maps: NDArray[Any]
    logits: Mapping[str, NDArray[Any]]
    """By head."""
    call: int
    """The label's index."""
    second_look: bool
    features: Sequence[NDArray[np.float32]]
    """By pane."""

    @classmethod
    def of(cls, result: Classification, place: int) -> Outcome:
        words = np.array([result.rankings[rank].ids for rank in RANKINGS])
        return cls(
            place,
            result.analysed_area,
            result.probabilities,
            result.roi.input_box,
            words,
            result.word_maps.copy(),
            result.logits,
            result.classes.index(result.label),
            bool(result.second_look),
            [] if result.stage_means is None else list(result.stage_means),
        )


class UltrasoundComparator(Comparator):
    unit, timed_runs, most_cases = "frame", 30, 128
    peaks_of_every_run = True
    backbone = Backbone("global", kept=0.95)

    def __init__(self, bundle: Bundle, *, region: bool = False) -> None:
        super().__init__(bundle, region=region)
        self._classes = Settings.of(bundle).classes
        self.options: Mapping[str, Any] = {"words": min(_WORDS, word_count(bundle))}
        self.quick_options = {"words": 1}

    def cases(self, data: Data) -> Iterator[Case | Unanswered]:
        if data.paths:
            raise UsageError("--paths is for a DBT bundle. Leave it out.")
        known = self._labels(data)
        for found in discover(data.inputs):
            if not found.named and labels.is_mask(found.path.name):
                yield Unanswered(str(found.path), None, "skipped", f"{found.path}: it is a mask.")
                continue
            try:
                file = found.read()
                places = np.unique(np.linspace(0, len(file) - 1, _FRAMES).round().astype(int))
                frames = [file[place] for place in places.tolist()]
                case = Case(frames, digest_of(frames), patient=file.identity.patient)
            except InputError as error:
                yield found.unanswered(error)
                continue
            if row := known.get(os.path.realpath(found.path)):
                truth, patient = self._classes.index(row.label), row.patient or case.patient
                case = replace(case, truth=truth, patient=patient, trained_on=row.split == "train")
            yield case
        yield from empty_folders(data.inputs)

    def run(self, model: RadFormerModel, case: Case, expected: Outcome | None = None) -> Outcome:
        """By the frame that FP32 finds the most suspicious, so that a lost cancer shows."""
        if expected:
            result = model(case.item[expected.place])
            if result.second_look == "overflow":  # It was seen this time, but it might not be the next.
                raise NonFiniteError(result.provenance.overflow("FP32 answered instead"))
            return Outcome.of(result, expected.place)
        results = _by_frame(model, case)
        place = max(results, key=lambda place: results[place].suspicion)
        return Outcome.of(results[place], place)

    def features(self, model: RadFormerModel, case: Case) -> Sequence[NDArray[np.float32]]:
        return [pane for panes in _by_frame(model.stage_means, case).values() for pane in panes]

    def compare(
        self, cases: Sequence[Case], expected: Sequence[Outcome], found: Sequence[Outcome | None]
    ) -> Comparison:
        pairs = [(old, new) for old, new in zip(expected, found, strict=True) if new]
        decisions = compare_decisions(
            [old.probabilities for old, _ in pairs],
            [new.probabilities for _, new in pairs],
            self._classes,
            [(old.call, new.call) for old, new in pairs],
        )
        # The frame's verdict counts whichever window gave it. Explanations are compared window for window.
        answered, pairs = pairs, [(old, new) for old, new in pairs if old.window == new.window]
        boxes = np.array([old.box.iou(new.box) for old, new in pairs])
        words = np.reshape(
            [np.isin(a, b).mean() for old, new in pairs for a, b in zip(old.words, new.words, strict=True)],
            (-1, len(RANKINGS)),
        )
        serious = malignant_classes(self._classes)
        values: Values = {
            "cases": len(cases),
            "malignant": sum(_call(outcome) in serious for outcome in expected),
            "unanswered": len(cases) - len(answered),
            **decisions.values,
            "same_window": len(pairs) / len(answered) if answered else None,
            "roi_iou": mean(boxes),
            "word_overlap": mean(words[:, 0]),
            "other_word_overlap": float(words[:, 1:].mean(axis=0).min()) if pairs else None,
            "word_map_correlation": mean([value for pair in pairs for value in _correlations(*pair)]),
            "second_looks": mean([new.second_look for _, new in answered]),
            **against_truth(cases, expected, found, _call, serious),
        }
        drift = {
            "roi": mean_square(1 - boxes),
            "words": mean_square(1 - words[:, 0]),
            "overflow": len(cases) - len(answered),
        }
        return Comparison(values, decisions.drift | drift)

    def margins(
        self, draft: Bundle, precision: str, cases: Sequence[Case], expected: Sequence[Outcome], load: Loader
    ) -> Margins:
        with load(draft, precision) as model:
            found = outcomes_of(self, model, cases, expected, "for their margins")
        answered = [(old, new) for old, new in zip(expected, found, strict=True) if new]
        pairs = [(old.logits, new.logits) for old, new in answered if old.window == new.window]
        fusion, scout = (
            margin_for([_lead_moved(old[head], new[head]) for old, new in pairs], _LEAST_LOGITS)
            for head in ("fusion", "global")
        )
        distance = NEAR_THE_LIMIT  # For a reference that is added later.
        if reference := Reference.of(draft):
            panes = (each for old, new in answered for each in zip(old.features, new.features, strict=True))
            # As a ratio, which says how far it would move at the limit.
            moves = [reference.distance(new) / reference.distance(old) - 1 for old, new in panes]
            distance = margin_for(moves, _LEAST_DISTANCE)
        return windows.Margins(fusion, scout, distance)._asdict()

    def second_look_text(self, margins: Margins) -> str:
        return (
            "FP32 takes a second look where a class leads by under {logits:g} in logits, a side window is "
            "within {scout:g} of counting, or the distance is within {distance:g} of its limit."
        ).format(**margins)

    def workload(self, case: Case, expected: Outcome) -> tuple[Callable[[RadFormerModel], object], int]:
        lazy = case.item[expected.place]
        frame = replace(lazy, decode=np.asarray(lazy).view)
        return lambda model: model(frame), 1

    def _labels(self, data: Data) -> dict[str, labels.Case]:
        if not data.labels:
            return {}
        rows = [replace(row, box=None) for row in labels.read_cases(data.labels, data.images)]
        return {os.path.realpath(row.path): row for row in labels.with_classes(rows, self._classes)[0]}


def margin_for(moves: Sequence[float], least: float) -> float:
    """How far a value may be expected to move, with room to spare, on other inputs like these."""
    largest, spread = max(map(abs, moves), default=0.0), math.sqrt(mean_square(moves))
    spare = _SPARE * max(_ENOUGH / max(len(moves), 1), 1) ** (1 / 3)
    return round(max(spare * largest, _SPREADS * spread, least), 3)


def _lead_moved(old: NDArray[Any], new: NDArray[Any]) -> float:
    """That of FP32's best class, over whichever is the variant's best of the others."""
    best = int(old.argmax())
    rival = max((each for each in range(len(new)) if each != best), key=lambda each: new[each])
    return float(new[best] - new[rival] - old[best] + old[rival])


def _by_frame(run: Callable[[object], T], case: Case) -> dict[int, T]:
    """By their frames' places. If every frame is blank or declined, it raises the last one's error."""
    results = {}
    for place, frame in enumerate(case.item):
        try:
            results[place] = run(frame)
        except (BlankFrameError, DeclinedError):
            if place == len(case.item) - 1 and not results:
                raise
    return results


def _call(outcome: Outcome | None) -> int:
    return outcome.call if outcome else -1


def _correlations(old: Outcome, new: Outcome) -> Iterator[float]:
    """Of the maps of the words that both have. A flat map has none."""
    maps = dict(zip(new.words[0].tolist(), new.maps, strict=True))
    for word, first in zip(old.words[0].tolist(), old.maps, strict=True):
        if word in maps and np.ptp(first) and np.ptp(maps[word]):
            yield float(np.corrcoef(first.ravel(), maps[word].ravel())[0, 1])
