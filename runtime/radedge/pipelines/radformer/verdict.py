"""From the networks' raw outputs for each window to one result for the frame."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.manifest import STAGE_MEANS
from radedge.core.classes import Floats, decision_logits, gravities, margin_of, probabilities_of, suspicion
from radedge.core.decision import OVERRULES
from radedge.core.frames import Frame
from radedge.core.geometry import Box, Window
from radedge.core.results import RANKINGS, Classification, Look, Provenance, Ranking, Roi
from radedge.errors import BlankFrameError, DeclinedError
from radedge.pipelines.domain import Reference
from radedge.pipelines.radformer.clips import UNLIKE, lead_in_a_glimpse, odds_of
from radedge.pipelines.radformer.layout import BLANK, Layout, Pane
from radedge.pipelines.radformer.settings import (
    FUSION,
    GLOBAL,
    HEADS,
    MAP_SIDE,
    Settings,
    paper_cut,
    release_cut,
)
from radedge.pipelines.radformer.windows import Answer, Windows

# A side window goes on if the global head gives this probability to a class graver than the centre's.
_WORTH_A_LOOK = 0.25
_ODDS_OF_A_LOOK = math.log(_WORTH_A_LOOK / (1 - _WORTH_A_LOOK))
# Cell j sees local pixels 8j to 8j + 32. A tile of 8 about that patch's centre starts at 8j + 12.5.
_TILES = (12.5, 12.5 + 8 * MAP_SIDE)


class _PaneVerdict(NamedTuple):
    deciding: Answer
    centre: Answer
    looks: list[Look]
    answers: list[Answer]
    distance: float = math.nan


@dataclass(frozen=True)
class Judge:
    """The gravest window decides a pane, and the gravest pane a frame.

    Where a variant has margins, each of these decisions goes to FP32 if it is within them.
    """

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
        judged, notes = verdicts, layout.notes
        if self.reference and not self.provenance.any_image:
            judged = [verdict for verdict in verdicts if verdict.distance <= 1]
            if len(judged) < len(verdicts):
                # A pane that cannot be judged could hide a lesion, so only the gravest class stands.
                if all(self._gravity_of(verdict.deciding) < max(self._gravity) for verdict in judged):
                    raise DeclinedError(UNLIKE)
                notes += ("A pane was unlike the model's own images, and had no verdict.",)
        best = self._gravest([verdict.deciding for verdict in judged], windows)
        if windows.margins and frame.time is not None:
            lead = lead_in_a_glimpse(best.outputs["logits"][FUSION], self.settings.classes)
            best = windows.again(best, "clip") if lead <= windows.margins.logits else best
        distance = next(verdict.distance for verdict in judged if verdict.centre.pane is best.pane)
        answers = [
            best,
            *(each for verdict in judged for each in verdict.answers if each.window != best.window),
        ]
        means = [each.centre.outputs[STAGE_MEANS] for each in verdicts if STAGE_MEANS in each.centre.outputs]
        _, window, outputs, second_look = best
        if windows.doubts and not second_look:
            second_look = "overflow" if "overflow" in windows.doubts else "window"
        # Rows are taken by number, since iterating over an array costs a microsecond.
        logits = {head: outputs["logits"][row] for row, head in enumerate(HEADS)}
        if self.provenance.decision and self._class_of(best) != (own := int(logits["fusion"].argmax())):
            # The graph takes its gradient for the largest logit.
            name = self.settings.classes[own]
            notes += (f"{OVERRULES} {name}, which the visual words explain.",)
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
        if centre := windows.answer(pane, middle):
            centre = self._settled(centre, -1, windows)
            # The model's own class, which a fitted threshold may overrule, bears on the sides too.
            if (
                sides
                and windows.margins
                and margin_of(centre.outputs["logits"][FUSION], ()) <= windows.margins.logits
            ):
                centre = windows.again(centre, "window")
        # A low threshold spares no window: a side may be far more suspicious than a centre that passes it.
        own = self._gravity[int(centre.outputs["logits"][FUSION].argmax())] if centre else -1
        floor = min(self._gravity_of(centre), own) if centre else -1
        graver = np.greater(self._gravity, floor)
        answers = [centre, *(self._of_side(pane, side, graver, floor, windows) for side in sides)]
        if not (found := [answer for answer in answers if answer]):
            return None
        rivals = [answer for answer in found if self._gravity_of(answer) > floor]
        looks = [
            Look(window.area, self.settings.classes[self._class_of(answer)] if answer else None)
            for window, answer in zip(pane.windows, answers, strict=True)
        ]
        deciding = self._gravest(rivals, windows) if rivals else found[0]
        return self._with_distance(_PaneVerdict(deciding, found[0], looks, found), windows)

    def _of_side(
        self, pane: Pane, side: Window, graver: NDArray[np.bool_], floor: int, windows: Windows
    ) -> Answer | None:
        """None unless the global head finds it worth a look. ``floor`` is the centre's gravity."""

        def lead(logits: Floats) -> float:
            with np.errstate(invalid="ignore"):
                return float(odds_of(logits[None].astype(float), graver)[0]) - _ODDS_OF_A_LOOK

        margin = windows.margins.scout if windows.margins else 0.0
        # An overflow gives NaN, which goes on too.
        answer = (
            windows.answer(pane, side, lambda logits: not lead(logits) < -margin) if graver.any() else None
        )
        if answer is None:
            return None
        answer = self._settled(answer, floor, windows)
        # Whether it should have gone on matters only if it would outweigh the centre.
        if lead(answer.outputs["logits"][GLOBAL]) < margin and self._gravity_of(answer) > floor:
            answer = windows.again(answer, "window")
        return None if lead(answer.outputs["logits"][GLOBAL]) < 0 else answer

    def _settled(self, answer: Answer, floor: int, windows: Windows) -> Answer:
        """With a class that is beyond doubt, unless all that it might be are no graver than ``floor``."""
        if windows.margins is None:
            return answer
        logits = decision_logits(answer.outputs["logits"][FUSION], self.settings.classes).tolist()
        least = max(logits) - windows.margins.logits
        near = [gravity for gravity, logit in zip(self._gravity, logits, strict=True) if logit >= least]
        return windows.again(answer, "margin") if len(near) > 1 and max(near) > floor else answer

    def _gravest(self, answers: Sequence[Answer], windows: Windows) -> Answer:
        if len(answers) == 1:
            return answers[0]
        best = max(answers, key=self._order)
        if windows.margins:
            gravity, odds = self._order(best)
            least = gravity, odds - 2 * windows.margins.logits  # Both may have moved.
            if len(near := [answer for answer in answers if self._order(answer) >= least]) > 1:
                return max((windows.again(answer, "window") for answer in near), key=self._order)
        return best

    def _with_distance(self, verdict: _PaneVerdict, windows: Windows) -> _PaneVerdict:
        """Of the centre, which references are made from, or of the deciding window if that is nearer."""
        if (reference := self.reference) is None:
            return verdict
        answers: Sequence[Answer] = verdict[:1] if verdict.deciding is verdict.centre else verdict[:2]
        distance = min(reference.distance(answer.outputs[STAGE_MEANS]) for answer in answers)
        if (
            windows.margins
            and not self.provenance.any_image
            and abs(distance - 1) <= windows.margins.distance
        ):
            answers = [windows.again(answer, "distance") for answer in answers]
            distance = min(reference.distance(answer.outputs[STAGE_MEANS]) for answer in answers)
        return verdict._replace(deciding=answers[0], centre=answers[-1], distance=distance)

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
