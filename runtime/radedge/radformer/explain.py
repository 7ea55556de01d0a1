"""From the pipeline's raw outputs to a result in the frame's own coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from radedge.errors import BlankFrameError, NonFiniteError
from radedge.geometry import Box, Window
from radedge.radformer.settings import HEADS, MAP_SIDE, Settings, paper_cut, release_cut
from radedge.results import RANKINGS, Classification, Doubt, Provenance, Ranking, Roi, softmax
from radedge.running.contract import Outputs

# Cell j sees local pixels 8j to 8j + 32. A tile of 8 about that patch's centre starts at 8j + 12.5.
_TILES = (12.5, 12.5 + 8 * MAP_SIDE)


@dataclass(frozen=True)
class Explainer:
    settings: Settings
    provenance: Provenance
    rank: str
    terms: Mapping[int, str]

    def __call__(
        self,
        outputs: Outputs,
        window: Window,
        source: str | None,
        frame: int,
        notes: tuple[str, ...],
        second_look: Doubt | None = None,
    ) -> Classification:
        if outputs["blank"][0]:
            raise BlankFrameError(
                "the analysed area is blank, so it gets no verdict. Check the export or the probe."
            )
        for name in ("heat_map", "logits", "attention", "word_weights", "word_maps"):
            if 0 in np.isfinite(outputs[name]).tobytes():  # Several times quicker than all().
                origin = replace(self.provenance, precision="fp32") if second_look else self.provenance
                raise NonFiniteError(origin.overflow(f"{name} is not finite"))
        # Rows are taken by number, since iterating over an array costs a microsecond.
        logits = {head: outputs["logits"][row] for row, head in enumerate(HEADS)}
        x0, y0, x1, y1, threshold = outputs["roi"].tolist()
        box = Box(x0, y0, x1, y1)
        ids, weights, maps = outputs["word_ids"], outputs["word_weights"], outputs["word_maps"]
        rankings = {
            rank: Ranking(ids[row], weights[row], maps[row], self._terms_of(ids[row]) if self.terms else {})
            for row, rank in enumerate(RANKINGS)
        }
        return Classification(
            source=source,
            frame=frame,
            provenance=self.provenance,
            classes=self.settings.classes,
            probabilities=softmax(logits["fusion"]),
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
        )

    def _terms_of(self, ids: NDArray[np.int32]) -> dict[int, str]:
        return {word: self.terms[word] for word in ids.tolist() if word in self.terms}

    def _word_area(self, window: Window, box: Box) -> tuple[float, float, float, float]:
        start, end = _TILES
        if self.settings.crop == "paper":
            cut = paper_cut(window, box)
            return (*cut.to_frame(start, start), *cut.to_frame(end, end))
        cut = release_cut(box)
        return (*window.to_frame(*cut.to_frame(start, start)), *window.to_frame(*cut.to_frame(end, end)))
