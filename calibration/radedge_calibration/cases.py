"""The inputs, and keeping those that calibrate apart from those that judge."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from radedge.cli.terminal import counter
from radedge.core.results import Unanswered
from radedge.errors import UsageError

log = logging.getLogger(__name__)

_LEAST = 8  # Calibration cases, even if that leaves the gate too few.


@dataclass(frozen=True)
class Data:
    inputs: Sequence[Path]
    labels: Path | None = None
    images: Path | None = None
    """Where the labels' paths start."""
    paths: Path | None = None
    """BCS-DBT's file-paths table."""


@dataclass(frozen=True, eq=False)
class Case:
    """An image, a cine or a volume."""

    item: Any
    """Lazy frames, or a lazy volume."""
    digest: str
    """Of its pixels, so that a copy under another name or in another format is the same case."""
    truth: int | None = None
    patient: str = ""
    trained_on: bool = False


def read_cases(found: Iterable[Case | Unanswered], data: Data) -> tuple[list[Case], int]:
    """The distinct cases among those ``found`` in ``data``, and how many inputs failed."""
    if data.images and not data.labels:
        raise UsageError("--images says where the paths in --labels start. Give both, or neither.")
    cases, skipped, failures = [], 0, 0
    with counter("files") as advance:
        for each in found:
            if not isinstance(each, Unanswered):
                cases.append(each)
            elif each.status == "failed":
                log.warning("failed: %s", each.reason)
                failures += 1
            else:
                skipped += 1
            advance(1)
    if skipped:
        log.info("%d files are of another kind, and are skipped.", skipped)
    if not cases:
        raise UsageError(f"{data.inputs[0]}: it has no input for this bundle. Give images of its kind.")
    if data.labels and all(case.truth is None for case in cases):
        raise UsageError(f"{data.labels}: it labels none of the inputs. Check --images, or for DBT --paths.")
    return distinct(cases), failures


def digest_of(pictures: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for picture in pictures:
        digest.update(np.ascontiguousarray(np.atleast_3d(np.asarray(picture))[:, :, 0]).data)
    return digest.hexdigest()[:12]


def distinct(cases: Sequence[Case]) -> list[Case]:
    """In an order that is random, yet the same wherever the files lie. A copy's label and split are kept."""
    ordered = sorted(cases, key=lambda case: (case.digest, not case.trained_on, case.truth is None))
    kept = [next(copies) for _, copies in groupby(ordered, lambda case: case.digest)]
    if len(kept) < len(cases):
        log.info("%d inputs repeat another's pixels, and count once.", len(cases) - len(kept))
    if len(kept) > 1 and len(set(map(patient_of, kept))) == 1:
        log.warning("All inputs have one patient ID, as after anonymising, so they are split one by one.")
        return [replace(case, patient="") for case in kept]
    return kept


def split(cases: Sequence[Case], most: int, needed: float) -> tuple[list[Case], list[Case]]:
    """Up to ``most`` cases for calibration, and the rest for the gate, which wants ``needed``.

    No patient is on both sides.
    """
    trained = [case for case in cases if case.trained_on]
    if 0 < len(trained) < len(cases):  # A model is surer of what it learnt from, which would flatter it.
        return trained[:most], _of_other_patients(cases, trained)
    spare = min(len(cases) // 4, len(cases) - math.ceil(needed))
    count = min(max(spare, min(_LEAST, len(cases) // 2), 1), most)
    # Patient by patient, so that few cases are lost to the gate for sharing one.
    places: dict[str, int] = {}
    chosen = sorted(cases, key=lambda case: places.setdefault(patient_of(case), len(places)))[:count]
    return chosen, _of_other_patients(cases, chosen)


def unseen(cases: Sequence[Case], digests: Collection[str]) -> list[Case]:
    """Those that may judge a variant which was calibrated on ``digests``."""
    mixed = not all(case.trained_on for case in cases)
    return _of_other_patients(
        cases, [case for case in cases if case.digest in digests or (mixed and case.trained_on)]
    )


def patient_of(case: Case) -> str:
    return case.patient.casefold() or case.digest


def _of_other_patients(cases: Sequence[Case], seen: Sequence[Case]) -> list[Case]:
    people = set(map(patient_of, seen))
    others = [case for case in cases if patient_of(case) not in people]
    if related := len(cases) - len(seen) - len(others):
        log.info(
            "%d inputs share a patient with those that calibrated or trained, and are left out.", related
        )
    return others
