"""What models return and writers take. The caller owns every array: no later frame changes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from radedge.core.classes import (
    Floats,
    calibrated_odds,
    decision_logits,
    margin_of,
)
from radedge.core.decision import SETTING, Decision
from radedge.core.geometry import Box, Orientation
from radedge.errors import InputError, Status

Line = dict[str, Any]  # Of results.jsonl.

# The two best classes were close, the frame was near the reference's limit, or an output was not finite.
Doubt = Literal["margin", "window", "clip", "distance", "overflow"]

STATUSES: tuple[Status, ...] = get_args(Status)

RANKINGS = ("contribution", "gradient", "local_contribution")


@dataclass(frozen=True)
class Provenance:
    """What gave a result."""

    bundle_name: str
    bundle_hash: str
    device: str
    engine: str
    precision: str
    gate: str
    notice: str = ""
    """What the bundle says about its weights, such as that they are for demonstration."""
    as_published: bool = False
    any_image: bool = False
    fp32_stages: tuple[str, ...] = ()
    """The stages that stay in FP32 although the precision is lower."""
    decision: Decision | None = None
    """The calibration and the operating point that were fitted for the bundle, if any."""

    def overflow(self, cause: object) -> str:
        """What to tell a user when an output is not finite."""
        remedy = "Check the weights" if self.precision == "fp32" else "Use --precision fp32"
        return f"the model overflowed in {self.precision} ({cause}). {remedy}."

    @classmethod
    def from_dict(cls, line: Mapping[str, Any]) -> Provenance:
        own = {each.name: line[each.name] for each in fields(cls) if each.name in line}
        own[SETTING] = Decision.of(line)
        return cls(line["bundle"]["name"], line["bundle"]["hash"], **own)

    def to_dict(self) -> dict[str, Any]:
        return {
            "bundle": {"name": self.bundle_name, "hash": self.bundle_hash},
            "device": self.device,
            "engine": self.engine,
            "precision": self.precision,
            **({"fp32_stages": list(self.fp32_stages)} if self.fp32_stages else {}),
            "gate": self.gate,
            **({SETTING: self.decision.to_dict()} if self.decision else {}),
            **({"notice": self.notice} if self.notice else {}),
            **({"as_published": True} if self.as_published else {}),
            **({"any_image": True} if self.any_image else {}),
        }


@dataclass(frozen=True)
class Roi:
    box: Box
    """In the stored pixels of the frame."""
    input_box: Box
    """In the 224×224 input."""
    threshold: int
    """The level at which the heat map was cut."""


class Look(NamedTuple):
    """One window of a frame."""

    box: Box
    label: str | None
    """None if it is blank, or the global branch saw nothing there graver than in its pane's centre."""


@dataclass(frozen=True)
class Word:
    id: int
    weight: float
    lexicon: str | None = None
    """Its radiological term, if the bundle has one for it. Several are joined by " / "."""


@dataclass(frozen=True, eq=False)
class Ranking:
    """The top visual words by one measure, best first."""

    ids: NDArray[np.int32]
    weights: Floats
    maps: Floats
    """Words×24×24: where each word fires, over ``Classification.word_area``."""
    terms: Mapping[int, str] = field(default_factory=dict)
    """By id, for those of these words that the bundle's lexicon names."""

    @property
    def words(self) -> tuple[Word, ...]:
        ids = self.ids.tolist()
        return tuple(map(Word, ids, self.weights.tolist(), map(self.terms.get, ids)))


@dataclass(frozen=True, eq=False)
class Classification:
    """RadFormer's answer for one frame, and its explanation."""

    status: ClassVar[Literal["ok"]] = "ok"

    source: str | None
    frame: int
    provenance: Provenance
    classes: tuple[str, ...]
    probabilities: Floats
    """In the order of ``classes``. They are calibrated only if ``provenance.decision`` says so."""
    logits: Mapping[str, Floats]
    """Of the ``global``, ``local`` and ``fusion`` heads, as the model gave them. Only the last decides."""
    region: Box
    """The scan area that decided. In a dual view it is one of the two ``panes``."""
    analysed_area: Box
    """The square window that decided. The heat map, the ROI and the words are all of this window."""
    heat_map: Floats
    """7×7, from 0 to at most 255, over ``analysed_area``."""
    roi: Roi
    rank: str
    rankings: Mapping[str, Ranking]
    word_area: tuple[float, float, float, float]
    """x0, y0, x1, y1 in the frame. Cut into 24×24 tiles, each is centred on the patch that its cell sees."""
    attention: Floats
    """Layers×heads×query×key. Token 0 is the global branch and token 1 the local."""
    notes: tuple[str, ...] = ()
    second_look: Doubt | None = None
    """Why FP32 gave this result, if it did. ``window`` may also mean that it only ruled out another."""
    panes: tuple[Box, ...] = ()
    """Every scan area that was analysed."""
    windows: tuple[Look, ...] = ()
    """Every square that was looked at, pane by pane, with each pane's centre first."""
    distance: float | None = None
    """How unlike the bundle's own images it is, if the bundle has a reference. Above 1 it is declined."""
    peak: float | None = None
    """The model's highest log odds of malignancy in any window, if more than one was classified."""
    time: float | None = None
    """Seconds from the start of its clip."""
    aspect: float = 1.0
    """A displayed pixel's height over its width."""
    stage_means: Floats | None = field(default=None, repr=False)
    """Panes×channels: what a reference is made of, if the bundle's graph gives it."""
    displayed: Classification | None = field(default=None, repr=False)
    """For a file with an orientation tag, this result with boxes and maps as a viewer shows them."""

    @property
    def label(self) -> str:
        """At a fitted operating point, it need not be the most probable class."""
        return self.classes[int(decision_logits(self.logits["fusion"], self.classes).argmax())]

    @property
    def covered(self) -> tuple[Box, ...]:
        """For each pane, the box that its windows fill. Nothing outside these was looked at."""
        within = (
            [box for box, _ in self.windows if pane.shared_area(box) == box.area] for pane in self.panes
        )
        return tuple(reduce(Box.joined, boxes) for boxes in within)

    @property
    def margin(self) -> float:
        """How far the logits are from giving another label."""
        return margin_of(self.logits["fusion"], self.classes)

    @property
    def suspicion(self) -> float:
        """What frames are ranked by: the log odds of malignancy."""
        return calibrated_odds(self.logits["fusion"], self.classes)

    @property
    def words(self) -> tuple[Word, ...]:
        return self.rankings[self.rank].words

    @property
    def word_maps(self) -> Floats:
        return self.rankings[self.rank].maps

    def to_dict(self) -> dict[str, Any]:
        """One line of ``results.jsonl``."""
        return {
            "source": self.source,
            "status": self.status,
            "frame": self.frame,
            "label": self.label,
            "probabilities": dict(zip(self.classes, self.probabilities.tolist(), strict=True)),
            "logits": {head: values.tolist() for head, values in self.logits.items()},
            "region": list(self.region),
            "analysed_area": list(self.analysed_area),
            "panes": list(map(list, self.panes)),
            "covered": list(map(list, self.covered)),
            "windows": [{"box": list(box), "label": label} for box, label in self.windows],
            **({} if self.distance is None else {"distance": round(self.distance, 4)}),
            **({} if self.peak is None else {"peak": self.peak}),
            **({} if self.time is None else {"time": round(self.time, 6)}),
            "roi": {
                "box": list(self.roi.box),
                "input_box": list(self.roi.input_box),
                "threshold": self.roi.threshold,
            },
            "rank": self.rank,
            "words": [{"id": word.id, "weight": word.weight, "lexicon": word.lexicon} for word in self.words],
            "notes": list(self.notes),
            **({"second_look": self.second_look} if self.second_look else {}),
            **self.provenance.to_dict(),
        }

    def as_stored(self, orientation: Orientation, shape: Sequence[int]) -> Classification:
        """From displayed pixels to stored ones. ``shape`` is the displayed frame's."""

        def box(displayed: Box) -> Box:
            return Box(*orientation.to_stored(displayed, shape))

        rankings = {
            name: replace(each, maps=np.stack([orientation.stored(one) for one in each.maps]))
            for name, each in self.rankings.items()
        }
        return replace(
            self,
            region=box(self.region),
            analysed_area=box(self.analysed_area),
            heat_map=orientation.stored(self.heat_map).copy(),
            roi=replace(self.roi, box=box(self.roi.box)),
            rankings=rankings,
            word_area=orientation.to_stored(self.word_area, shape),
            panes=tuple(map(box, self.panes)),
            windows=tuple(Look(box(area), label) for area, label in self.windows),
            displayed=self,
        )

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """The content of an ``.npz`` file."""
        arrays = {
            "classes": np.array(self.classes),
            "probabilities": self.probabilities,
            **{f"{head}_logits": values for head, values in self.logits.items()},
            "heat_map": self.heat_map,
            "threshold": np.array(self.roi.threshold),
            "box": np.array(self.roi.box),
            "input_box": np.array(self.roi.input_box),
            "analysed_area": np.array(self.analysed_area),
            "word_area": np.array(self.word_area),
            "attention": self.attention,
        }
        if notice := self.provenance.notice:
            arrays["notice"] = np.array(notice)
        for rank, ranking in self.rankings.items():
            arrays |= {
                f"{rank}_ids": ranking.ids,
                f"{rank}_weights": ranking.weights,
                f"{rank}_maps": ranking.maps,
            }
        return arrays


@dataclass(frozen=True)
class Unanswered:
    """A frame or a file that got no verdict."""

    label: ClassVar[None] = None

    source: str | None
    frame: int | None
    status: Status
    reason: str

    @classmethod
    def failure(cls, source: str | None, reason: object) -> Unanswered:
        """Of a whole file."""
        return cls(source, None, "failed", str(reason))

    @classmethod
    def of(cls, source: str | None, error: InputError, frame: int | None = None) -> Unanswered:
        return cls(source, frame, error.status, str(error))

    def to_dict(self) -> dict[str, Any]:
        frame = {} if self.frame is None else {"frame": self.frame}
        return {"source": self.source, "status": self.status, **frame, "reason": self.reason}


@dataclass(frozen=True)
class Summary:
    """One input's verdict, as the terminal, the tables and the worklist give it."""

    label: str
    suspicion: float
    """From 0 to 1."""
    odds: float
    """The log odds behind it, which part two inputs whose probabilities have saturated."""
    headline: str
    """A line for the terminal."""
    labels: Sequence[tuple[str, int]] = ()
    """How many of its frames or findings have each label."""
    notes: Sequence[str] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """What else the worklist shows. Its size is bounded."""


def status_of(lines: Iterable[Line]) -> Status:
    """Of the input that has these lines."""
    found = {line["status"] for line in lines}
    return next(status for status in STATUSES if status in found)


def short(value: float, digits: int) -> float:
    """To so many significant digits."""
    return float(f"{value:.{digits}g}")
