"""Two runs side by side: which inputs they share, and what changed."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radedge.core.findings import suspicion_of
from radedge.core.geometry import Box
from radedge.core.results import Line
from radedge.errors import UsageError
from radedge.evaluation.cases import about
from radedge.evaluation.paired import Paired, paired_tests
from radedge.evaluation.run import Run
from radedge.evaluation.truth import Truth, read_truth
from radedge.outputs.studies import Outcome, Study, studies_of

FORMAT = 1

_SAME_LESION = 0.1  # The IoU above which two findings, on slices that meet, are one.
_ORIGIN = ("radedge", "bundle", "device", "engine", "precision")


class Change(NamedTuple):
    """Of a study, an input or a finding. A finding that one run does not list has no label there."""

    name: str
    first: str | None
    second: str | None
    first_suspicion: float | None
    second_suspicion: float | None
    slice: int | None = None
    box: Sequence[int] | None = None


@dataclass(frozen=True)
class Comparison:
    folders: tuple[Path, Path]
    complete: bool
    setup: Mapping[str, tuple[Any, Any]]
    """How the runs were made, where that differs."""
    shared: int
    """How many inputs both have. All that follows, but for ``only``, is of these."""
    only: tuple[Sequence[Outcome], Sequence[Outcome]]
    verdicts: Mapping[str, tuple[int, Sequence[Change]]]
    """By unit, how many there are and those that changed."""
    findings: Sequence[Change] | None
    """None if the runs are of a kind that has none."""
    largest_shift: Change | None
    """The input whose suspicion moved most."""
    tests: Mapping[str, Mapping[str, Paired]]
    """By unit and figure, if there are labels."""
    warnings: tuple[str, ...]
    notice: str

    def to_dict(self) -> dict[str, Any]:
        def listed(changes: Sequence[Change]) -> list[dict[str, Any]]:
            return [each._asdict() for each in changes]

        return {
            "format": FORMAT,
            "command": "compare",
            "runs": list(map(str, self.folders)),
            "notice": self.notice or None,
            "complete": self.complete,
            "warnings": list(self.warnings),
            "setup": self.setup,
            "shared": self.shared,
            "only": [[{"source": each.source, "verdict": each.verdict} for each in own] for own in self.only],
            "verdicts": {u: {"compared": n, "changed": listed(own)} for u, (n, own) in self.verdicts.items()},
            "findings": None if self.findings is None else listed(self.findings),
            "largest_shift": self.largest_shift and self.largest_shift._asdict(),
            "tests": {
                u: {name: each.to_dict() for name, each in own.items()} for u, own in self.tests.items()
            },
        }


def compare_runs(
    first: str | PathLike[str],
    second: str | PathLike[str],
    labels: str | PathLike[str] | None = None,
    *,
    images: str | PathLike[str] | None = None,
    split: str | None = None,
) -> Comparison:
    """``labels``, ``images`` and ``split`` are as for ``evaluate_run``. They may name either run's files."""
    runs = a, b = Run.open(Path(first)), Run.open(Path(second))
    if a.pipeline is not b.pipeline:
        raise UsageError(
            f"{a.folder} is of {a.pipeline.images} and {b.folder} of {b.pipeline.images}. Give like runs."
        )
    pairs, warnings = _pair_inputs(a, b)
    if not pairs:
        raise UsageError(
            f"{a.folder} and {b.folder} share no input, by path or by study and view. "
            "Give runs of the same files."
        )
    warnings += [
        f"{run.folder}: the run was cut short, or is still going." for run in runs if not run.complete
    ]
    before = [_outcome(a, place) for place in pairs]
    after = [_like(own, _outcome(b, place)) for own, place in zip(before, pairs.values(), strict=True)]
    inputs = [
        Change(old.source, old.verdict, new.verdict, old.suspicion, new.suspicion)
        for old, new in zip(before, after, strict=True)
    ]
    verdicts = {Truth.of(a).unit: inputs}
    for unit, key in (("breasts", "side"), ("studies", "study")):
        if any(each.study and getattr(each, key) for each in before):
            verdicts[unit] = _studies(runs, before, after, by_breast=unit == "breasts")
    tests: dict[str, dict[str, Paired]] = {}
    if labels is not None:
        tests, cautions = _tests(runs, pairs, Path(labels), None if images is None else Path(images), split)
        warnings += cautions
    scored = [each for each in inputs if None not in (each.first_suspicion, each.second_suspicion)]
    return Comparison(
        folders=(a.folder, b.folder),
        complete=a.complete and b.complete,
        setup=_setup(a, b),
        shared=len(pairs),
        only=(_others(a, set(pairs)), _others(b, set(pairs.values()))),
        verdicts={unit: (len(own), _changed(own)) for unit, own in verdicts.items()},
        findings=_findings(a, b, pairs),
        largest_shift=max(scored, key=_shift, default=None),
        tests=tests,
        warnings=tuple(warnings),
        notice="\n".join(dict.fromkeys(filter(None, (a.notice, b.notice)))),
    )


def _pair_inputs(a: Run, b: Run) -> tuple[dict[int, int], list[str]]:
    """By real path; else by the path below two folders; and what is left by study and view."""
    paths = [
        {
            place: run.place_of(each.outcome.source) or each.outcome.source
            for place, each in enumerate(run.inputs)
            if each.outcome.status != "skipped" or place in run.originals
        }
        for run in (a, b)
    ]
    outcomes = [[each.outcome for each in run.inputs] for run in (a, b)]
    pairs, warnings = _unique(paths, lambda run, place: paths[run][place]), []
    if not pairs and (roots := _roots(paths)):
        below = [
            {p: path for p, path in own.items() if path.startswith(r)}
            for own, r in zip(paths, roots, strict=True)
        ]
        pairs = _unique(below, lambda run, place: below[run][place].removeprefix(roots[run]))
        # Scanners give every study's files the same names.
        pairs = {
            p: q for p, q in pairs.items() if len({outcomes[0][p].study, outcomes[1][q].study} - {""}) < 2
        }
        warnings.append(
            f"The runs read other folders, so files are matched by their paths below {roots[0] or './'} and "
            f"{roots[1] or './'}. Check that they are the same images."
        )
        sizes = {paths[0][p]: {_size(paths[0][p]), _size(paths[1][q])} - {None} for p, q in pairs.items()}
        warnings += about(
            [path for path in sizes if len(sizes[path]) > 1], "Matched files whose sizes differ"
        )
    named = [[place for place in own if run[place].study] for own, run in zip(paths, outcomes, strict=True)]
    # With no view, a study's one file in each run could be two different images.
    seen = _unique(named, lambda run, place: (outcomes[run][place].study, outcomes[run][place].view))
    taken = set(pairs.values())
    pairs |= {p: q for p, q in seen.items() if p not in pairs and q not in taken and outcomes[0][p].view}
    return dict(sorted(pairs.items())), warnings


def _unique(places: Sequence[Any], key: Callable[[int, int], Hashable]) -> dict[int, int]:
    """Pairs the places whose key occurs once in each run. ``key`` takes 0 or 1 for the run, and a place."""
    found: list[dict[Hashable, int]] = []
    for run, own in enumerate(places):
        keys = {place: key(run, place) for place in own}
        counts = Counter(keys.values())
        found.append({value: place for place, value in keys.items() if counts[value] == 1})
    return {place: found[1][value] for value, place in found[0].items() if value in found[1]}


def _roots(paths: Sequence[Mapping[int, str]]) -> tuple[str, str] | None:
    """The two folders below which most files have the same paths. Longer common ends are trusted first."""
    parts = [{place: tuple(path.split("/")) for place, path in own.items()} for own in paths]
    for depth in range(max((len(each) for own in parts for each in own.values()), default=0), 0, -1):
        if pairs := _unique(parts, lambda run, place, depth=depth: parts[run][place][-depth:]):  # type: ignore[misc]
            votes = Counter((parts[0][p][:-depth], parts[1][q][:-depth]) for p, q in pairs.items())
            first, second = ("".join(f"{part}/" for part in root) for root in votes.most_common(1)[0][0])
            return first, second
    return None


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except (OSError, ValueError):
        return None


def _outcome(run: Run, place: int) -> Outcome:
    """Which of two equal files is the duplicate depends on their order, so it has its original's result."""
    return _like(run.inputs[place].outcome, run.inputs[run.originals.get(place, place)].outcome)


def _like(model: Outcome, outcome: Outcome) -> Outcome:
    """Under the other's names, so that both runs' inputs fall into the same studies."""
    return outcome._replace(source=model.source, study=model.study, view=model.view, side=model.side)


def _others(run: Run, paired: set[int]) -> list[Outcome]:
    own = (each.outcome for place, each in enumerate(run.inputs) if place not in paired)
    return [each for each in own if each.status != "skipped"]


def _shift(change: Change) -> float:
    return abs((change.second_suspicion or 0) - (change.first_suspicion or 0))


def _changed(all_of: Sequence[Change]) -> list[Change]:
    return sorted((each for each in all_of if each.first != each.second), key=_shift, reverse=True)


def _studies(
    runs: Sequence[Run], before: Sequence[Outcome], after: Sequence[Outcome], *, by_breast: bool
) -> list[Change]:
    def named(outcomes: Sequence[Outcome], run: Run) -> dict[str, Study]:
        studies = studies_of(outcomes, by_breast=by_breast, listed=run.listed)
        return {f"{each.name} {each.side}".strip(): each for each in studies if each.name}

    old, new = map(named, (before, after), runs)
    return [
        Change(n, old[n].verdict, new[n].verdict, old[n].suspicion, new[n].suspicion) for n in sorted(old)
    ]


def _findings(a: Run, b: Run, pairs: Mapping[int, int]) -> list[Change] | None:
    """In the volumes that both runs screened."""
    if not any("findings" in each.line for run in (a, b) for each in run.inputs):
        return None
    changes = []
    for first, second in pairs.items():
        old, new = (
            run.inputs[run.originals.get(p, p)].line.get("findings") for run, p in ((a, first), (b, second))
        )
        for one, other in _pair_findings(old, new) if old is not None and new is not None else ():
            if (shown := other or one) and not (one and other and one["label"] == other["label"]):
                before, after = _stated(one, a), _stated(other, b)
                name, place = a.inputs[first].outcome.source, (shown["slice"], shown["box"])
                changes.append(Change(name, before[0], after[0], before[1], after[1], *place))
    return changes


def _stated(finding: Line | None, run: Run) -> tuple[str | None, float | None]:
    return (finding["label"], suspicion_of(finding, run.classes)) if finding else (None, None)


def _pair_findings(old: Sequence[Line], new: Sequence[Line]) -> Iterator[tuple[Line | None, Line | None]]:
    """Those that overlap most are paired first, and of equal ones the nearest in depth."""
    boxes = [[Box(*each["box"]) for each in own] for own in (old, new)]
    offers = [
        (-overlap, abs(one["slice"] - other["slice"]), i, j)
        for i, one in enumerate(old)
        for j, other in enumerate(new)
        if max(one["slice_range"][0], other["slice_range"][0])
        <= min(one["slice_range"][1], other["slice_range"][1])
        and (overlap := boxes[0][i].iou(boxes[1][j])) > _SAME_LESION
    ]
    lost, gained = dict(enumerate(old)), dict(enumerate(new))
    for _, _, i, j in sorted(offers):
        if i in lost and j in gained:
            yield lost.pop(i), gained.pop(j)
    yield from ((each, None) for each in lost.values())
    yield from ((None, each) for each in gained.values())


def _setup(a: Run, b: Run) -> dict[str, tuple[Any, Any]]:
    """Early releases record fewer settings, so one that is missing is taken to have been off."""
    first, second = (
        {key: run.description.get(key) for key in _ORIGIN} | run.description["settings"] for run in (a, b)
    )
    values = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: (old, new) for key, (old, new) in values.items() if old != new and (old or new)}


def _tests(
    runs: tuple[Run, Run], pairs: Mapping[int, int], labels: Path, images: Path | None, split: str | None
) -> tuple[dict[str, dict[str, Paired]], list[str]]:
    """On the labelled cases that both runs have whole."""
    a, b = runs
    try:
        truth, other = read_truth(a, labels, images, split), b
    except UsageError as error:
        try:
            truth, other, pairs = read_truth(b, labels, images, split), a, {q: p for p, q in pairs.items()}
        except UsageError:
            raise error from None
    if truth.positive != (positive := Truth(other, []).positive) and {truth.positive, positive} != {
        "cancer",
        "malignant",
    }:
        raise UsageError(f"One run calls {truth.positive} and the other {positive}. Leave out --labels.")
    outcomes = [
        _like(own, _outcome(other, pairs[place])) if place in pairs and own.status != "skipped" else own
        for place, own in enumerate(truth.outcomes)
    ]
    own_levels, warnings = truth.levels()
    other_levels, _ = replace(truth, outcomes=outcomes, listed=other.listed).levels()
    tests, warnings = {}, [*truth.warnings, *warnings]
    for unit, cases in own_levels.items():
        counted = ([p for p in own if truth.outcomes[p].status != "skipped"] for own in cases.inputs)
        shared = np.array([bool(own) and all(place in pairs for place in own) for own in counted], bool)
        if left := int((~shared).sum()):
            warnings.append(
                f"Labelled {unit} that a run lacks, wholly or in part, and are left out: {left:,}."
            )
        if shared.any():
            both = cases.only(shared), other_levels[unit].only(shared)
            tests[unit] = paired_tests(*(both if other is b else both[::-1]))
    if not tests:
        raise UsageError(f"{labels}: it labels no case that both runs have. Give other labels, or none.")
    fitted = [str(run.folder) for run in runs if (own := run.classes.decision) and own.data == truth.digest]
    return tests, warnings + about(fitted, "Runs whose bundle was fitted on these cases, which flatters them")
