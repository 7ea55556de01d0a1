"""What the gate needs to know about a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from radedge.bundle import Bundle
from radedge.core.results import Unanswered
from radedge.errors import UsageError
from radedge_calibration.cases import Case
from radedge_calibration.measures import Comparison


@dataclass(frozen=True)
class Data:
    inputs: Sequence[Path]
    labels: Path | None = None
    images: Path | None = None
    """Where the labels' paths start."""
    paths: Path | None = None
    """BCS-DBT's file-paths table."""


class Subject(Protocol):
    """An outcome is the little that the gate keeps of a result."""

    unit: str
    """What is timed."""
    most: int
    """Cases worth calibrating on."""
    threshold: float
    second_look: bool
    """Whether its variants run doubtful inputs again in FP32."""
    options: Mapping[str, Any]
    """For ``load``."""

    def cases(self, data: Data) -> Iterator[Case | Unanswered]: ...

    def run(self, model: Any, case: Case, expected: Any = None) -> Any:
        """The case's outcome, given FP32's unless this is FP32. Raises ``InputError``."""

    def compare(self, cases: Sequence[Case], expected: Sequence[Any], found: Sequence[Any]) -> Comparison:
        """A case that the variant could not answer has None in ``found``."""

    def specimen(self, case: Case, expected: Any) -> tuple[Callable[[Any], object], int]:
        """A run of a model on decoded pixels, and how many units it is."""


def subject_of(bundle: Bundle, *, region: bool = False) -> Subject:
    """With ``region``, its models search only around the breast."""
    if bundle.manifest.pipeline == "dbt":
        from radedge_calibration.tomosynthesis import Tomosynthesis

        return Tomosynthesis(bundle, region=region)
    if region:
        raise UsageError(f"{bundle.path}: --region is for a DBT bundle. Leave it out.")
    from radedge_calibration.ultrasound import Ultrasound

    return Ultrasound(bundle)
