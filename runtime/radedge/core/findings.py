"""What the DBT model returns and writers take. The caller owns every array."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from radedge.core.classes import Floats, calibrated_odds, decision_logits, margin_of
from radedge.core.decision import probability
from radedge.core.frames import Pixels
from radedge.core.geometry import Box, Size
from radedge.core.results import Provenance

REASONS = 3  # Prototypes that an explanation shows.
UNCLASSIFIED = "unclassified"  # The label of every finding of a bundle that has no classifier.


def suspicion_of(finding: Mapping[str, Any], classes: Sequence[str]) -> float:
    """``Finding.suspicion``, from a finding in a line of results."""
    return probability(calibrated_odds(finding["logits"], classes, finding["score"]))


@dataclass(frozen=True, eq=False)
class Example:
    """The training crop that a prototype was taken from. Results share it, so it is read-only."""

    pixels: Pixels = field(repr=False)
    box: Box


@dataclass(frozen=True)
class Prototype:
    """How much a crop looks like one prototype, and where."""

    id: int
    label: str
    """The prototype's own class."""
    similarity: float
    weight: float
    """Towards the predicted class, whose logit is the sum of every similarity × weight."""
    crop_box: Box
    example: Example | None = field(default=None, repr=False, compare=False)

    @property
    def contribution(self) -> float:
        return self.similarity * self.weight

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "class": self.label,
            "similarity": self.similarity,
            "weight": self.weight,
            "crop_box": list(self.crop_box),
        }


@dataclass(frozen=True, eq=False)
class Lesion:
    """ProtoPNet's answer for one crop, and its explanation. With no classifier, only the crop is filled."""

    classes: tuple[str, ...]
    logits: Floats
    probabilities: Floats
    """In the order of ``classes``. Only a finding's can be calibrated, by a fitted bundle."""
    prototypes: tuple[Prototype, ...]
    """Most similar first."""
    similarity_maps: Floats = field(repr=False)
    """Prototypes×7×7 over the crop, by id."""
    crop: Pixels = field(repr=False)
    """224×224, as the classifier saw it."""
    notice: str = field(default="", kw_only=True)
    """The bundle's, for a lone crop. A finding's is in its screening's provenance."""

    @classmethod
    def unclassified(cls, crop: Pixels) -> Lesion:
        nothing = np.zeros(0, np.float32)
        return cls((), nothing, nothing, (), nothing.reshape(0, 7, 7), crop)

    @property
    def classified(self) -> bool:
        return bool(self.classes)

    @property
    def label(self) -> str:
        return self.classes[int(self.logits.argmax())] if self.classified else UNCLASSIFIED

    @property
    def logit(self) -> float:
        """The label's."""
        return float(self.logits[self.classes.index(self.label)]) if self.classified else 0.0

    @property
    def reasons(self) -> list[Prototype]:
        """The few prototypes that add most to the label's logit. The most similar may argue against it."""
        return sorted(self.prototypes, key=lambda each: -each.contribution)[:REASONS]

    @property
    def remainder(self) -> float:
        """What all the other prototypes add to it."""
        return self.logit - sum(each.contribution for each in self.reasons)

    def to_dict(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "logits": self.logits.tolist(),
            "probabilities": dict(zip(self.classes, self.probabilities.tolist(), strict=True)),
            "prototypes": [prototype.to_dict() for prototype in self.prototypes],
            **({"notice": self.notice} if self.notice else {}),
        }


@dataclass(frozen=True, eq=False)
class Finding(Lesion):
    """A lesion in a volume. Its boxes and slices are the stored ones, whether or not it was turned."""

    box: Box
    slice: int
    """Where the detectors were surest, and the crop was cut."""
    slice_range: tuple[int, int]
    """The first slice on which it was seen, and one past the last."""
    score: float
    """The detectors' confidence that there is a lesion, of any class."""
    crop_area: Box
    detector_class: str | None = None
    """Which of its classes a detector saw, if it has several."""

    @property
    def label(self) -> str:
        """At a fitted operating point it goes by suspicion, and need not be the most probable class."""
        if not self.classified:
            return UNCLASSIFIED
        return self.classes[int(decision_logits(self.logits, self.classes, self.score).argmax())]

    @property
    def margin(self) -> float:
        """How far the logits are from giving another label."""
        return margin_of(self.logits, self.classes, self.score) if self.classified else math.inf

    @property
    def suspicion(self) -> float:
        """The detection score × the classifier's probability of cancer, calibrated if the bundle is.

        With no classifier, it is the score alone.
        """
        return probability(calibrated_odds(self.logits, self.classes, self.score))

    @property
    def headline(self) -> str:
        """Every box is given a class, however doubtful it is, so the class's probability would mislead."""
        seen = f" (detected as {self.detector_class})" if self.detector_class else ""
        measure = "suspicion" if self.classified else "detection score"
        return f"{self.label}{seen}, {measure} {self.suspicion:.0%}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "box": list(self.box),
            "slice": self.slice,
            "slice_range": list(self.slice_range),
            "score": self.score,
            "crop_area": list(self.crop_area),
            **({"detector_class": self.detector_class} if self.detector_class else {}),
            **super().to_dict(),
        }


class SecondLook(NamedTuple):
    """How a variant shared a volume's slices between its lower precision and FP32."""

    screened: int
    fp32: int
    """How many ran in FP32, screened or not. Every finding is from one of those."""
    reason: Literal["candidates", "busy", "few slices", "distance"]
    """Why they did: for what the screener found, as screening would not pay, or to decide a decline."""


@dataclass(frozen=True, eq=False)
class Screening:
    """Everything that was found in one volume."""

    status: ClassVar[Literal["ok"]] = "ok"

    source: str | None
    provenance: Provenance
    slices: int
    shape: Size
    """Rows and columns."""
    turned: bool
    """Whether the slices were turned by 180° for the models."""
    findings: tuple[Finding, ...]
    """Best first."""
    truncated: bool = False
    """Whether there were more boxes than there is room for, so that the weakest were dropped."""
    notes: tuple[str, ...] = ()
    region: Box | None = None
    """In stored pixels, around all that the detectors searched. None if that is the whole slice."""
    stride: int = 1
    searched: int = 0
    """How many slices the detectors searched. Blank ones do not count."""
    previews: Mapping[int, Pixels] = field(default_factory=dict, repr=False)
    """If asked for, the slices near findings that could be kept: as a viewer shows them, and reduced."""
    distance: float | None = None
    """How unlike the bundle's own images the volume is, if it has a reference. The limit is 1."""
    stage_means: Floats | None = field(default=None, repr=False)
    """The features behind ``distance``: a row for each slice that was searched."""
    second_look: SecondLook | None = None
    """None unless the variant has one."""
    boxes: Sequence[Any] = field(default=(), repr=False)
    """What the findings were linked from. For each slice, rows of a box as the models saw it, and a score."""

    def to_dict(self) -> dict[str, Any]:
        """One line of ``results.jsonl``."""
        return {
            "source": self.source,
            "status": self.status,
            "slices": self.slices,
            "shape": list(self.shape),
            "turned": self.turned,
            "region": list(self.region) if self.region else None,
            "stride": self.stride,
            "searched": self.searched,
            "findings": [finding.to_dict() for finding in self.findings],
            "truncated": self.truncated,
            "notes": list(self.notes),
            **({} if self.distance is None else {"distance": self.distance}),
            **({"second_look": self.second_look._asdict()} if self.second_look else {}),
            **self.provenance.to_dict(),
        }
