"""Which labelled cases count, and what becomes of those with no result."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from radedge.core.classes import class_index
from radedge.errors import UsageError
from radedge.evaluation.dbtex import Volume
from radedge.readers.labels import Case, with_classes

ALL = "all"


def in_classes(cases: Sequence[Case], classes: Sequence[str]) -> list[Case]:
    """As ``with_classes``, and a label of malignant fits a class named cancer, or the reverse."""
    indices = {label: class_index(classes, label) for label in {case.label for case in cases}}
    names = {label: classes[i] for label, i in indices.items() if i is not None and label != classes[i]}
    renamed = [replace(case, label=names[case.label]) if case.label in names else case for case in cases]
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


def about_missing(missing: Collection[Path | str], unit: str, *, left_out: bool) -> list[str]:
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


def match_sources(
    places: Mapping[str, str | None], cases: Sequence[Case], root: Path
) -> tuple[dict[Path, str], list[str]]:
    """The source of each labelled file that has one, and warnings.

    ``places`` has each source's real path, if that is known. ``root`` is where the labels' paths start.
    """
    sources, files = {place: source for source, place in places.items()}, {case.path for case in cases}
    if same := {file: sources[real] for file in files if (real := os.path.realpath(file)) in sources}:
        return same, []
    # A source that is still where it was is another file, whatever its name.
    moved = [source for source, place in places.items() if not os.path.exists(place or "")]  # noqa: PTH110
    doubt = (
        "The images are not where the run read them, so they are matched by the ends of their paths. "
        "Check that they are the same images."
    )
    return _by_ends(moved, files, root), [doubt]


def _by_ends(sources: Collection[str], files: Collection[Path], root: Path) -> dict[Path, str]:
    """The file's path ends in the whole source, or the source in the file's path from ``root``'s name on.

    A shorter end, such as ``benign/1.png``, is shared by the splits of many data sets.
    """
    above = Path(os.path.normpath(root.absolute())).parent
    by_name = defaultdict(list)
    for file in files:
        whole = Path(os.path.normpath(file.absolute()))
        own = whole.relative_to(above) if whole.is_relative_to(above) else whole
        by_name[file.name].append((file, whole.parts, own.parts))

    claims: dict[Path, str] = {}
    remedy = "Make the run again, on the images where they are now."
    for source in sources:
        path = PurePosixPath(os.path.normpath(source.replace("\\", "/")).replace("\\", "/"))
        typed = tuple(part for part in path.parts if part != "..")
        fits = [
            file
            for file, whole, own in by_name[path.name]
            if whole[-len(typed) :] == typed or typed[-len(own) :] == own
        ]
        if len(fits) > 1:
            raise UsageError(f"{source}: this result could be for any of {some(fits)}. {remedy}")
        if fits and (rival := claims.setdefault(fits[0], source)) != source:
            raise UsageError(f"{fits[0]}: its result could be that of {rival} or of {source}. {remedy}")
    return claims
