"""Which labelled cases count, and what becomes of those with no result."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from radedge.classes import class_index
from radedge.errors import UsageError
from radedge.evaluation.dbtex import Floats, Volume
from radedge.evaluation.measures import Measures, measure
from radedge.labels import Case, with_classes

ALL = "all"


def in_classes(cases: Sequence[Case], classes: Sequence[str]) -> list[Case]:
    """As ``with_classes``, and a label of malignant fits a class named cancer, or the reverse."""
    indices = [class_index(classes, case.label) for case in cases]
    renamed = [c if i is None else replace(c, label=classes[i]) for c, i in zip(cases, indices, strict=True)]
    return with_classes(renamed, classes)[0]


def in_split(
    cases: Sequence[Case], met: Sequence[Case], split: str | None, labels: Path
) -> tuple[list[Case], str, list[str]]:
    """The cases of a split, its name, and warnings. By default it is the one that ``met`` lies in."""
    choices = ", ".join([*sorted({case.split for case in cases} - {""}), ALL])
    if split is None:
        if len(spanned := {case.split for case in met}) > 1:
            raise UsageError(
                f"{labels}: these images are of several splits, and training images would flatter the "
                f"figures. Give --split with one of {choices}."
            )
        split = spanned.pop()
    split = split.casefold()
    chosen = [case for case in cases if split in (ALL, case.split)]
    if not chosen:
        remedy = "Leave out --split" if choices == ALL else f"Give --split with one of {choices}"
        raise UsageError(f"{labels}: it has no split {split!r}. {remedy}.")
    trained = {case.path for case in chosen if case.split == "train"}
    return chosen, split, about(trained, "Training images", "They flatter a model that learnt from them.")


def measure_cases(
    answers: Sequence[tuple[Case, Floats | None]], classes: Sequence[str], positive: str | None
) -> Measures:
    return measure(
        [classes.index(case.label) for case, logits in answers if logits is not None],
        np.array([logits for _, logits in answers if logits is not None]),
        classes,
        positive,
        unanswered=[classes.index(case.label) for case, logits in answers if logits is None],
    )


def about_missing(missing: Collection[Path], unit: str, *, left_out: bool) -> list[str]:
    what = f"Labelled {unit} that failed or have no result"
    if left_out:
        return about(missing, f"{what}, and are left out")
    return about(missing, what, "They count as wrong. Get their results, or pass --screened-only.")


def about(items: Collection[Path | str | Volume], what: str, effect: str = "") -> list[str]:
    """A warning if there are any such files or volumes."""
    return [f"{what}: {len(items):,} ({some(items)}). {effect}".rstrip()] if items else []


def some(items: Collection[Path | str | Volume]) -> str:
    names = ("/".join(p or "?" for p in each) if isinstance(each, tuple) else str(each) for each in items)
    return ", ".join(sorted(names)[:2] + ["..."] * (len(items) > 2))
