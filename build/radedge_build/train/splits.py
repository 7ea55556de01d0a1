"""Splitting by patient, so that no one is both learnt from and judged on."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from radedge.errors import UsageError
from radedge.labels import SPLITS

log = logging.getLogger(__name__)


class Member(Protocol):
    @property
    def group(self) -> str:
        """The patient, or else the file."""

    @property
    def label(self) -> str: ...

    @property
    def split(self) -> str: ...

    @property
    def where(self) -> str: ...


def split(members: Sequence[Member], shares: Mapping[str, float], seed: int) -> list[str]:
    """Each member's split. Data that names its own ``val`` keeps it, and all it leaves open is ``train``."""
    given = _given(members)
    if "val" not in given.values():
        if "test" in given.values():
            shares = {name: share for name, share in shares.items() if name != "test"}
        given |= _deal([m for m in members if given.get(m.group) != "test"], shares, seed)
    return _checked(members, [given.get(member.group, "train") for member in members])


def folds(members: Sequence[Member], count: int, seed: int) -> list[list[str]]:
    """Each member's split in each fold. What the data marks ``test`` stays out of all of them."""
    given = _given(members)
    shares = dict.fromkeys(map(str, range(count)), 1.0)
    dealt = _deal([member for member in members if given.get(member.group) != "test"], shares, seed)
    return [
        _checked(
            members,
            [
                "test" if m.group not in dealt else "val" if dealt[m.group] == fold else "train"
                for m in members
            ],
        )
        for fold in shares
    ]


def announce(members: Sequence[Member], splits: Sequence[str], unit: str) -> None:
    for name in filter(splits.__contains__, SPLITS):
        counts = Counter(member.label for member, own in zip(members, splits, strict=True) if own == name)
        parts = ", ".join(f"{count} {label}" for label, count in sorted(counts.items()))
        log.info("%s: %d %s (%s)", name, counts.total(), unit, parts)


def _given(members: Sequence[Member]) -> dict[str, str]:
    first: dict[str, Member] = {}
    for member in members:
        if member.split and (other := first.setdefault(member.group, member)).split != member.split:
            raise UsageError(
                f"{member.where}: it is in {member.split}, but the same patient is in {other.split} at "
                f"{other.where}. Put each patient in one split."
            )
    return {group: member.split for group, member in first.items()}


def _deal(members: Sequence[Member], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """Within each class, a patient goes to the part that is furthest behind its share."""
    totals = Counter(member.label for member in members)
    labels = defaultdict(list)
    for member in members:
        labels[member.group].append(member.label)
    groups = list(labels)
    held: Counter[tuple[str, str | None]] = Counter()
    dealt = {}
    for group in (groups[index] for index in np.random.default_rng(seed).permutation(len(groups))):
        rarest = min(labels[group], key=lambda label: (totals[label], label))
        behind = {part: (held[part, rarest] / s, held[part, None] / s) for part, s in shares.items()}
        dealt[group] = part = min(
            behind, key=lambda part: (behind[part][0], part != "train", behind[part][1])
        )
        held.update((part, key) for label in labels[group] for key in (label, None))
    return dealt


def _checked(members: Sequence[Member], splits: list[str]) -> list[str]:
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
