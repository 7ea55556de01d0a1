"""Splitting by patient, so that no one is both learnt from and judged on."""

from __future__ import annotations

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from radedge.errors import UsageError
from radedge.readers.labels import SPLITS, Case

log = logging.getLogger(__name__)


def split(members: Sequence[Case], shares: Mapping[str, float], seed: int) -> list[str]:
    """Each member's split. Data that names its own ``val`` keeps it, and all it leaves open is ``train``."""
    groups = patients_of(members)
    given = _given(members, groups)
    if "val" not in given.values():
        if given:
            log.info("The data names no val split, so one is taken from train.")
            shares = {name: shares[name] for name in ("train", "val")}
        given |= _deal(members, groups, given, shares, seed)
    return _checked(members, [given.get(group, "train") for group in groups])


def folds(members: Sequence[Case], count: int, seed: int) -> list[list[str]]:
    """Each member's split in each fold. What the data marks ``test`` stays out of all of them."""
    groups, shares = patients_of(members), dict.fromkeys(map(str, range(count)), 1.0)
    dealt = _deal(members, groups, _given(members, groups), shares, seed)
    parts = [dealt.get(group) for group in groups]
    return [
        _checked(members, [{None: "test", n: "val"}.get(part, "train") for part in parts]) for n in shares
    ]


def announce(members: Sequence[Case], splits: Sequence[str], unit: str) -> None:
    for name in filter(splits.__contains__, SPLITS):
        counts = Counter(member.label for member, own in zip(members, splits, strict=True) if own == name)
        parts = ", ".join(f"{count} {label}" for label, count in sorted(counts.items()))
        log.info("%s: %d %s (%s)", name, counts.total(), unit, parts)


def patients_of(members: Sequence[Case]) -> list[str]:
    """Each member's patient, which any row of its file may give; or else its study, or the file."""
    files = [os.path.realpath(member.path) for member in members]
    named: dict[str, Case] = {}
    for member, file in zip(members, files, strict=True):
        if (
            member.patient
            and (first := named.setdefault(file, member)).patient.casefold() != member.patient.casefold()
        ):
            raise UsageError(f"{member.where}: its file has another patient at {first.where}. Mend one.")
    studies = {file: member.study for member, file in zip(members, files, strict=True) if member.study}
    return [named[file].patient.casefold() if file in named else studies.get(file, file) for file in files]


def _given(members: Sequence[Case], groups: Sequence[str]) -> dict[str, str]:
    first: dict[str, Case] = {}
    for member, group in zip(members, groups, strict=True):
        if member.split and (other := first.setdefault(group, member)).split != member.split:
            raise UsageError(
                f"{member.where}: it is in {member.split}, but the same patient is in {other.split} at "
                f"{other.where}. Put each patient in one split."
            )
    return {group: member.split for group, member in first.items()}


def _deal(
    members: Sequence[Case],
    groups: Sequence[str],
    given: Mapping[str, str],
    shares: Mapping[str, float],
    seed: int,
) -> dict[str, str]:
    """All but ``test``. Within each class, a patient goes to the part that is furthest behind its share."""
    if nameless := [
        m for m, group in zip(members, groups, strict=True) if group in (m.study, os.path.realpath(m.path))
    ]:
        log.warning(
            "Some files have no patient ID (see %s), so one patient may land in two splits and flatter the "
            "figures. Add a column named patient.",
            nameless[0].where,
        )
    labels = defaultdict(list)
    for member, group in zip(members, groups, strict=True):
        if given.get(group) != "test":
            labels[group].append(member.label)
    totals, order = Counter(label for own in labels.values() for label in own), list(labels)
    held: Counter[tuple[str, str | None]] = Counter()
    dealt = {}
    for group in (order[index] for index in np.random.default_rng(seed).permutation(len(order))):
        rarest = min(labels[group], key=lambda label: (totals[label], label))
        behind = {part: (held[part, rarest] / s, held[part, None] / s) for part, s in shares.items()}
        dealt[group] = part = min(
            behind, key=lambda part: (behind[part][0], part != "train", behind[part][1])
        )
        held.update((part, key) for label in labels[group] for key in (label, None))
    return dealt


def _checked(members: Sequence[Case], splits: list[str]) -> list[str]:
    learnt = {member.label for member, own in zip(members, splits, strict=True) if own == "train"}
    for member in members:
        if member.label not in learnt:
            raise UsageError(
                f"{member.where}: the label {member.label!r} is unknown to the training split. "
                "Mend it, or add more patients who have it."
            )
    if "val" not in splits:
        raise UsageError(f"{members[0].where}: too few patients to hold any out. Add more.")
    return splits
