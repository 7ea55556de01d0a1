"""Labels, matched to a run's inputs, and from there to the breasts and studies that its worklist has."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from radedge.core.classes import MALIGNANT, class_index, gravities
from radedge.core.results import Line
from radedge.errors import UsageError
from radedge.evaluation.cases import about, about_missing, in_classes, in_split, match_sources, some
from radedge.evaluation.intervals import Estimate, Patients
from radedge.evaluation.levels import Cases
from radedge.evaluation.run import CUT_SHORT, Run
from radedge.outputs.studies import GRAVE, Outcome, Study, studies_of
from radedge.readers.labels import (
    LABEL,
    MARK,
    MARKS,
    PATH,
    PATIENT,
    STUDY,
    VIEW,
    Case,
    mark_of,
    read_cases,
    split_of,
)
from radedge.readers.tables import Row, has_columns, read_table

BREASTS, STUDIES = "breasts", "studies"
NAMED = ("patient ", "header ")  # How the name of a patient with an ID begins.

_DBTEX_CLASSES = ("Cancer", "Benign", "Actionable", "Normal")  # Columns of 0 and 1, gravest first.
_SIDES = "side|laterality"
_SIDE = re.compile(r"l|r|left|right", re.IGNORECASE)
_VIEW = re.compile(r"[lr](cc|ml|lm|xcc).*", re.IGNORECASE)
_LEFT_OUT = ", and are left out"
_ABSENT = "declined"  # The status of a labelled input that the run lacks. It spoils only its own study.


@dataclass
class Truth:
    """What labels say of one run. Inputs are known by their places, and those that it lacks come last."""

    run: Run
    outcomes: list[Outcome]
    inputs: dict[int, bool] = field(default_factory=dict)
    """Whether each labelled input is positive."""
    groups: dict[tuple[str, str], bool] = field(default_factory=dict)
    """The same for labels of a whole study or breast, by study and side."""
    rows: dict[int, Case] = field(default_factory=dict)
    """An input's label, or one of them."""
    split: str = ""
    listed: bool = True
    """Whether the run had found all of its inputs."""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, run: Run) -> Truth:
        """With no labels yet. A series is scored unless its headers show that it is short."""
        given = [each.outcome for each in run.inputs]
        outcomes = [each._replace(partial=False) if each.unconfirmed else each for each in given]
        unconfirmed = [each.source for each in given if each.unconfirmed]
        warnings = about(unconfirmed, "Series whose headers give no length", "They are taken to be whole.")
        return cls(run, outcomes, listed=run.listed, warnings=warnings)

    @property
    def unit(self) -> str:
        return f"{self.run.pipeline.input_noun}s" if self.run.pipeline.by_breast else "images"

    @property
    def positive(self) -> str:
        classes = self.run.classes
        return (
            " or ".join(c for c, g in zip(classes, gravities(classes), strict=True) if g == GRAVE) or "cancer"
        )

    def label(self, place: int | None, row: Case, positive: bool | None) -> None:
        """``place`` is None for an input that the run lacks. Of several labels, the gravest counts."""
        if place is None:
            place = len(self.outcomes)
            self.outcomes.append(Outcome(str(row.path), _ABSENT, reason="The run does not have it."))
        outcome, side = self.outcomes[place], side_of(row.view)
        if row.study or side:
            self.outcomes[place] = outcome._replace(
                study=outcome.study or row.study, side=outcome.side or side
            )
        self.rows.setdefault(place, row)
        if positive is not None:
            self.inputs[place] = positive or self.inputs.get(place, False)

    def patient_of(self, places: Sequence[int]) -> str:
        """The labels' patient, or else the header's, or else the study, or else the input itself."""
        own = [self.outcomes[place] for place in sorted(places)]
        named = next((row.patient for p in sorted(places) if (row := self.rows.get(p)) and row.patient), "")
        if named:
            return f"patient {named}"
        if numbered := next(filter(None, (self.run.patients.get(each.source) for each in own)), ""):
            return f"header {numbered}"
        return f"study {own[0].study}" if own[0].study else f"input {own[0].source}"

    @property
    def digest(self) -> str:
        """Of the labelled cases. It stays the same when their folder moves."""
        own = ((self.outcomes[place], positive) for place, positive in self.inputs.items())
        names = sorted((each.study or each.source.rpartition("/")[2], each.view, p) for each, p in own)
        return hashlib.sha256(ascii((names, sorted(self.groups.items()))).encode()).hexdigest()[:12]

    def levels(self) -> tuple[dict[str, Cases], list[str]]:
        """Those at which anything is labelled, with the worklist's verdicts. Also gives warnings."""
        inputs = [(Study("", "", [self.outcomes[p]], [p]), self.inputs[p]) for p in sorted(self.inputs)]
        levels, warnings = {self.unit: self._cases(self.unit, inputs)}, []
        for unit, key in ((BREASTS, "side"), (STUDIES, "study")):
            if any(each.study and getattr(each, key) for each in self.outcomes):
                studies = studies_of(self.outcomes, by_breast=unit == BREASTS, listed=self.listed)
                truths = [(each, self._of_study(each, unit)) for each in sorted(studies, key=_first_place)]
                levels[unit] = self._cases(unit, [(each, own) for each, own in truths if own is not None])
                in_part = [
                    f"{each.name} {each.side}".strip()
                    for each, own in truths
                    if own is None and not self.inputs.keys().isdisjoint(each.places)
                ]
                warnings += about(in_part, f"{unit.capitalize()} that are labelled only in part{_LEFT_OUT}")
        return {unit: cases for unit, cases in levels.items() if len(cases.truth)}, warnings

    def _of_study(self, study: Study, unit: str) -> bool | None:
        """Positive if any part is, and negative only if every part is known to be."""
        sides = [study.side] * bool(study.side) if unit == BREASTS else ["", "L", "R"]
        whole = {side: self.groups[study.name, side] for side in sides if (study.name, side) in self.groups}
        parts = [
            self.inputs.get(place, whole.get(each.side or min(whole, default="")))
            for place, each in zip(study.places, study.inputs, strict=True)
            if each.status != "skipped" or place in self.inputs
        ]
        if any(parts) or any(whole.values()):
            return True
        return False if "" in whole or (parts and None not in parts) else None

    def _cases(self, unit: str, labelled: Sequence[tuple[Study, bool]]) -> Cases:
        studies = [study for study, _ in labelled]
        whole = np.array([each.status == "ok" for each in studies], bool)
        called = np.array([each.gravity == GRAVE for each in studies], bool)
        return Cases(
            unit,
            self.positive,
            truth=np.array([positive for _, positive in labelled], bool),
            called=called,
            suspicion=np.array([s.suspicion if s.verdict == s.label else None for s in studies], float),
            odds=np.array([each.odds for each in studies], float),
            patients=np.array([self.patient_of(each.places) for each in studies], object),
            inputs=[sorted(each.places) for each in studies],
            whole=whole,
        )

    def lacking(self) -> tuple[list[str], list[str], list[str]]:
        """The labelled inputs that failed or are absent, that were declined, and that failed in part."""
        missing, declined, partial = [], [], []
        for place, row in self.rows.items():
            status = self.outcomes[place].status
            if place >= len(self.run.inputs) or status not in ("ok", "declined"):
                missing.append(str(row.path))
            elif status == "declined":
                declined.append(str(row.path))
            elif self.run.inputs[place].failed:
                partial.append(str(row.path))
        return missing, declined, partial

    def about_gaps(self, *, screened_only: bool) -> list[str]:
        missing, declined, partial = self.lacking()
        effect = "They are left out." if screened_only else "They count as wrong."
        return [
            *([] if self.run.complete else [CUT_SHORT]),
            *about_missing(missing, self.unit, left_out=screened_only),
            *about(declined, f"{self.unit.capitalize()} that were declined", effect),
            *about(partial, "Clips with frames that failed", "Only the gravest verdict stands for them."),
        ]


def read_truth(run: Run, labels: Path, images: Path | None, split: str | None) -> Truth:
    """``labels`` names files, as for ``read_cases``, or else studies, breasts or views."""
    truth = Truth.of(run)
    if labels.is_file() and not has_columns(labels, (PATH, LABEL)) and has_columns(labels, (STUDY,)):
        _by_study(truth, labels, split)
    else:
        _by_path(truth, labels, images, split)
    return truth


def side_of(view: str) -> str:
    return view[0].upper() if _SIDE.fullmatch(view) or _VIEW.fullmatch(view) else ""


def is_positive(label: str, classes: Sequence[str]) -> bool | None:
    """None for a label that is not known. A bundle need not have a class for what is no lesion."""
    if (index := class_index(classes, label)) is None and label in map(str, range(len(classes))):
        index = int(label)
    if index is not None:
        return gravities(classes)[index] == GRAVE
    known = label.casefold() in MALIGNANT or label.capitalize() in _DBTEX_CLASSES
    return label.casefold() in MALIGNANT if known else None


def read_study_rows(table: Path, *, dbtex: bool = False) -> list[Case]:
    """A row's label is empty if it has none. Its path only names it.

    ``dbtex`` reads it as the challenge does: each view as it is written, and no splits.
    """
    cases = []
    for row in read_table(table, (STUDY,), (VIEW, _SIDES, LABEL, PATIENT, "split", *_DBTEX_CLASSES)):
        if not row[STUDY]:
            raise row.error(STUDY, "every row needs one. Fill it in, or remove the row.")
        flagged = (name for name in _DBTEX_CLASSES if row[name] and row.number(name))
        label = row[LABEL] or next(flagged, "Normal" if row["Cancer"] else "")
        study, view, split = row[STUDY], row[VIEW], ""
        if not dbtex:  # A side and a view may each have a column, as in L and CC.
            view, split = (view if side_of(view) else side_of(row[_SIDES]) + view).lower(), split_of(row)
        name = Path(f"{study}/{view}")
        cases.append(Case(name, label, row.where, row[PATIENT], split, study=study, view=view))
    return cases


def label_studies(truth: Truth, rows: Iterable[Case], meanings: Mapping[str, bool | None]) -> None:
    """A row is of one view, or of a breast if it has only a side, or else of a whole study."""
    views, studies = defaultdict(list), defaultdict(list)
    for place, each in enumerate(truth.run.inputs):
        if each.outcome.status != "skipped":
            views[each.volume].append(place)
            studies[each.volume[0]].append(place)
    for row in rows:
        positive, side = meanings[row.label], side_of(row.view)
        if row.view and not _SIDE.fullmatch(row.view):
            own = views[row.study, row.view]
        else:
            # Inputs whose side is not known may be of this one.
            own = [p for p in studies[row.study] if not side or truth.outcomes[p].side in (side, "")]
            truth.groups[row.study, side] = bool(positive or truth.groups.get((row.study, side)))
            positive, row = None, row if not own else replace(row, view="")
        for place in own:
            truth.label(place, row, positive)
        if not own:
            own.append(len(truth.outcomes))
            truth.label(None, row, positive)


def read_marks(truth: Truth, table: Path) -> tuple[dict[str, int], Estimate | None] | None:
    """If the table is a reader's: how many of each mark, and the share of the decided ones that are right."""
    if not (rows := _marked_rows(table)):
        return None
    marks = np.array([mark_of(row) for row in rows], object)
    names = [r[PATIENT] or truth.run.patients.get(r["source"]) or r[STUDY] or r[PATH] for r in rows]
    patients, counts = Patients(np.array(names, object)), Counter(marks.tolist())
    share = patients.estimate({"right": patients.share(marks == "right", marks != "unsure")})["right"]
    return {mark: counts[mark] for mark in MARKS}, share


def _marked_rows(table: Path) -> list[Row]:
    if not (table.is_file() and has_columns(table, (PATH, MARK))):
        return []
    return [row for row in read_table(table, (PATH, MARK), (LABEL, PATIENT, STUDY, "source")) if row[MARK]]


def _first_place(study: Study) -> int:
    return min(study.places)


def _meanings(rows: Sequence[Case], classes: Sequence[str]) -> dict[str, bool | None]:
    meanings = {}
    for label, row in {row.label: row for row in reversed(rows)}.items():
        meanings[label] = is_positive(label, classes)
        if meanings[label] is None:
            names = ", ".join(dict.fromkeys(["normal", *(classes or ("benign", "cancer"))]))
            cause = f"the label {label[:60]!r} is unknown" if label else "it has no label"
            raise UsageError(f"{row.where}: {cause}. Give a column named label, with one of {names}.")
    return meanings


def _by_study(truth: Truth, table: Path, split: str | None) -> None:
    run, rows = truth.run, read_study_rows(table)
    studies = {each.volume[0] for each in run.inputs if each.outcome.status == "ok"}
    if not (met := [row for row in rows if row.study in studies]):
        raise UsageError(
            f"{run.folder}: none of its studies ({some(studies)}) is in {table} "
            f"({some({row.study for row in rows})}). Name them as inputs.csv does, or label files by path."
        )
    chosen, truth.split, cautions = in_split(rows, met, split, table)
    label_studies(truth, chosen, _meanings(chosen, run.classes))
    unlabelled = studies - {row.study for row in rows}
    truth.warnings += cautions + about(unlabelled, "Studies that have no label, and are left out")


def _by_path(truth: Truth, table: Path, images: Path | None, split: str | None) -> None:
    if bare := [row for row in _marked_rows(table) if mark_of(row) == "wrong" and not row[LABEL]]:
        raise UsageError(
            f"{bare[0].where}: a result is marked wrong, but has no true class ({len(bare):,} in all). "
            "To leave out the model's errors would flatter every figure. Give each its class in the "
            "worklist and save the marks again, or fill in the column label."
        )
    run = truth.run
    sources = {each.outcome.source: run.originals.get(n, n) for n, each in enumerate(run.inputs)}
    # A run may outlive its files, and always outlives those that it fetched from a PACS.
    typed = {source: os.path.join(run.working_folder, source) for source in sources}  # noqa: PTH118
    rows = read_cases(table, images, typed | {path: path for path in typed.values()})
    # A volume may have lesions of several classes. An image has one.
    rows = rows if run.pipeline.by_breast else _one_per_image(in_classes(rows, run.classes))
    root = table if table.is_dir() else images or table.parent
    files, warnings = match_sources({each: run.place_of(each) for each in sources}, rows, root)
    truth.warnings += warnings
    places = {file: sources[source] for file, source in files.items()}
    answered = {place for place, each in enumerate(truth.outcomes) if each.status == "ok"}
    if answered.isdisjoint(places.values()):
        results = some([truth.outcomes[place].source for place in answered])
        raise UsageError(
            f"{run.folder}: none of its results ({results}) is for a file in {table} "
            f"({some({row.path for row in rows})}). Run it on those files, or give the labels of these."
        )
    rows, truth.split, cautions = in_split(rows, [row for row in rows if row.path in places], split, table)
    if answered.isdisjoint(places.get(row.path) for row in rows):
        raise UsageError(
            f"{run.folder}: it has no result in split {truth.split!r}. Run it, or change --split."
        )
    unlabelled = [truth.outcomes[place].source for place in answered - set(places.values())]
    meanings, by_place = _meanings(rows, run.classes), defaultdict(list)
    for row in rows:
        by_place[places.get(row.path, row.path)].append(row)
    doubts: dict[str, list[Path]] = defaultdict(list)
    for place, own in by_place.items():
        number, positive = place if isinstance(place, int) else None, any(meanings[row.label] for row in own)
        findings = run.inputs[number].line.get("findings", ()) if number is not None else ()
        if doubt := _doubt(own, positive, findings, run.classes):
            doubts[doubt].append(own[0].path)
        if not doubt.endswith(_LEFT_OUT):
            truth.label(number, own[0], positive)
    truth.warnings += cautions + about(unlabelled, "Results that have no label, and are left out")
    truth.warnings += [warning for doubt, paths in doubts.items() for warning in about(paths, doubt)]


def _doubt(rows: Collection[Case], positive: bool, findings: Sequence[Line], classes: Sequence[str]) -> str:
    """About all the rows that name one input, or its duplicates."""
    if (files := len({row.path for row in rows})) > 1:
        alike = len({(row.path, row.label) for row in rows}) == files * len({row.label for row in rows})
        return "Duplicates that count once" if alike else f"Duplicates whose labels differ{_LEFT_OUT}"
    if positive or not all(row.finding for row in rows):
        return ""
    # To dismiss one finding says nothing of the others. But a reader often marks only those that raised the
    # alarm, and to leave those volumes out would hide the false alarms.
    alarms = {n for n, each in enumerate(findings, 1) if is_positive(each["label"], classes) is not False}
    marked = {row.finding.partition(".")[0] for row in rows}  # pandas writes 2.0 in a column with gaps.
    needed = set(map(str, alarms or range(1, len(findings) + 1)))
    return "" if needed <= marked else f"Volumes that have findings with no mark{_LEFT_OUT}"


def _one_per_image(cases: Sequence[Case]) -> list[Case]:
    """An image has one verdict and one ROI, so several rows become one, whose box encloses theirs."""
    kept: dict[Path, Case] = {}
    for case in cases:
        first = kept.setdefault(case.path, case)
        if (first.label, first.split) != (case.label, case.split):
            raise UsageError(
                f"{case.where}: {case.path.name} has another label or split at {first.where}. "
                "Remove one of the two."
            )
        if case.box and first.box != case.box:
            kept[case.path] = replace(first, box=case.box.joined(first.box or case.box))
    return list(kept.values())
