"""From the networks' raw outputs for each window to one result for the frame."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.manifest import STAGE_MEANS
from radedge.core.frames import Frame
from radedge.core.geometry import Box, Window
from radedge.core.results import (
    RANKINGS,
    Classification,
    Doubt,
    Floats,
    Look,
    Provenance,
    Ranking,
    Roi,
    decision_logits,
    gravities,
    probabilities_of,
    softmax,
    suspicion,
)
from radedge.errors import BlankFrameError, DeclinedError
from radedge.execution.sequence import Outputs
from radedge.pipelines.domain import Reference
from radedge.pipelines.radformer.clips import UNLIKE
from radedge.pipelines.radformer.layout import BLANK, Layout, Pane
from radedge.pipelines.radformer.settings import HEADS, MAP_SIDE, Settings, paper_cut, release_cut

GLOBAL, FUSION = HEADS.index("global"), HEADS.index("fusion")

# A side window goes on if the global head gives this probability to a class graver than the centre's.
_WORTH_A_LOOK = 0.25
# Cell j sees local pixels 8j to 8j + 32. A tile of 8 about that patch's centre starts at 8j + 12.5.
_TILES = (12.5, 12.5 + 8 * MAP_SIDE)


class Answer(NamedTuple):
    """The whole model's outputs for one window, all finite."""

    window: Window
    outputs: Outputs
    second_look: Doubt | None = None


class Windows(NamedTuple):
    """Runs a frame's windows, or gives what a batch has already found for them."""

    answer: Callable[[Pane, Window], Answer | None]
    """None for a blank one."""
    global_logits: Callable[[Pane, Window], Floats]


class _PaneVerdict(NamedTuple):
    deciding: Answer
    centre: Answer
    looks: list[Look]
    answers: list[Answer]


@dataclass(frozen=True)
class Judge:
    """The gravest window decides a pane, and the gravest pane a frame."""

    settings: Settings
    provenance: Provenance
    rank: str
    terms: Mapping[int, str]
    reference: Reference | None

    def __call__(self, frame: Frame, layout: Layout, windows: Windows) -> Classification:
        """Raises ``InputError`` if the frame is blank or declined."""
        verdicts = [verdict for pane in layout.panes if (verdict := self._of_pane(pane, windows))]
        if not verdicts:
            raise BlankFrameError(BLANK)
        judged, notes = [(verdict, self._distance(verdict)) for verdict in verdicts], layout.notes
        if self.reference and not self.provenance.any_image:
            judged = [(verdict, distance) for verdict, distance in judged if distance <= 1]
            if len(judged) < len(verdicts):
                # A pane that cannot be judged could hide a lesion, so only the gravest class stands.
                if all(self._gravity_of(verdict.deciding) < max(self._gravity) for verdict, _ in judged):
                    raise DeclinedError(UNLIKE)
                notes += ("A pane was unlike the model's own images, and had no verdict.",)
        best, distance = (
            judged[0] if len(judged) == 1 else max(judged, key=lambda j: self._order(j[0].deciding))
        )
        answers = [answer for verdict, _ in judged for answer in verdict.answers]
        means = [each.centre.outputs[STAGE_MEANS] for each in verdicts if STAGE_MEANS in each.centre.outputs]
        window, outputs, second_look = best.deciding
        # Rows are taken by number, since iterating over an array costs a microsecond.
        logits = {head: outputs["logits"][row] for row, head in enumerate(HEADS)}
        x0, y0, x1, y1, threshold = outputs["roi"].tolist()
        box = Box(x0, y0, x1, y1)
        ids, weights, maps = outputs["word_ids"], outputs["word_weights"], outputs["word_maps"]
        rankings = {
            rank: Ranking(ids[row], weights[row], maps[row], self._terms_of(ids[row]) if self.terms else {})
            for row, rank in enumerate(RANKINGS)
        }
        result = Classification(
            source=frame.source or None,
            frame=frame.index,
            provenance=self.provenance,
            classes=self.settings.classes,
            probabilities=probabilities_of(logits["fusion"], self.settings.classes),
            logits=logits,
            region=window.region,
            analysed_area=window.area,
            heat_map=outputs["heat_map"],
            roi=Roi(window.box_to_frame(box), box, threshold),
            rank=self.rank,
            rankings=rankings,
            word_area=self._word_area(window, box),
            attention=outputs["attention"],
            notes=notes,
            second_look=second_look,
            panes=tuple(each.centre.window.region for each in verdicts),
            windows=tuple(look for each in verdicts for look in each.looks),
            distance=distance if self.reference else None,
            peak=max(map(self._odds, answers)) if len(answers) > 1 else None,
            time=frame.time,
            aspect=frame.aspect,
            stage_means=np.array(means) if means else None,
        )
        return result.as_stored(frame.orientation, layout.shape) if any(frame.orientation) else result

    @cached_property
    def _gravity(self) -> list[int]:
        return gravities(self.settings.classes)

    def _of_pane(self, pane: Pane, windows: Windows) -> _PaneVerdict | None:
        """Every device asks the same of the same heads, whether it ran all windows at once or in turn."""
        middle, *sides = pane.windows
        answers = [centre := windows.answer(pane, middle)]
        floor = self._gravity_of(centre) if centre else -1
        # A lower threshold spares no window, so a fit that is made from this result has them all.
        own = self._gravity[int(centre.outputs["logits"][FUSION].argmax())] if centre else -1
        graver = [index for index, gravity in enumerate(self._gravity) if gravity > min(floor, own)]
        for side in sides:
            # An overflow gives NaN, which goes on too.
            dull = not graver or softmax(windows.global_logits(pane, side))[graver].sum() < _WORTH_A_LOOK
            answers.append(None if dull else windows.answer(pane, side))
        if not (found := [answer for answer in answers if answer]):
            return None
        rivals = [answer for answer in answers[1:] if answer and self._gravity_of(answer) > floor]
        looks = [
            Look(window.area, self.settings.classes[self._class_of(answer)] if answer else None)
            for window, answer in zip(pane.windows, answers, strict=True)
        ]
        return _PaneVerdict(max(rivals, key=self._order) if rivals else found[0], found[0], looks, found)

    def _distance(self, verdict: _PaneVerdict) -> float:
        """Of the centre, which references are made from, or of the deciding window if that is nearer."""
        if self.reference is None:
            return math.nan
        answers: Sequence[Answer] = verdict[:1] if verdict.deciding is verdict.centre else verdict[:2]
        return min(self.reference.distance(answer.outputs[STAGE_MEANS]) for answer in answers)

    def _gravity_of(self, answer: Answer) -> int:
        return self._gravity[self._class_of(answer)]

    def _class_of(self, answer: Answer) -> int:
        return int(decision_logits(answer.outputs["logits"][FUSION], self.settings.classes).argmax())

    def _odds(self, answer: Answer) -> float:
        return suspicion(answer.outputs["logits"][FUSION], self.settings.classes)

    def _order(self, answer: Answer) -> tuple[int, float]:
        return self._gravity_of(answer), self._odds(answer)

    def _terms_of(self, ids: NDArray[np.int32]) -> dict[int, str]:
        return {word: self.terms[word] for word in ids.tolist() if word in self.terms}

    def _word_area(self, window: Window, box: Box) -> tuple[float, float, float, float]:
        start, end = _TILES
        if self.settings.crop == "paper":
            cut = paper_cut(window, box)
            return (*cut.to_frame(start, start), *cut.to_frame(end, end))
        cut = release_cut(box)
        return (*window.to_frame(*cut.to_frame(start, start)), *window.to_frame(*cut.to_frame(end, end)))
