"""The gate for DBT: the same findings, with the same classes and prototypes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, Tensors, probes_of
from radedge.bundle.folder import sha256_of
from radedge.core.findings import Finding
from radedge.core.geometry import Box, overlaps
from radedge.core.results import Unanswered
from radedge.core.volumes import Volume
from radedge.errors import InputError, UsageError
from radedge.pipelines.base import graphs_of
from radedge.pipelines.dbt.host_steps import PADDING
from radedge.pipelines.dbt.model import DbtModel
from radedge.pipelines.dbt.region import regions_of
from radedge.pipelines.dbt.settings import CONFIDENCE, USUAL_SLICE, Settings, answers_file
from radedge.readers import FilePaths, discover_volumes, labels
from radedge.readers.tables import Row, read_table
from radedge_calibration.cases import Case, Data, digest_of
from radedge_calibration.drafts import answers_of, link_files
from radedge_calibration.gate import Backbone, Comparator
from radedge_calibration.graphs import OrtRunner
from radedge_calibration.measures import (
    Comparison,
    Values,
    against_truth,
    compare_decisions,
    high,
    malignant_classes,
    mean,
    mean_square,
)

_TIMED_SLICES = 4
# Nearly all slices are empty, and ranges taken from those alone would clip a lesion's activations.
_HIT_WEIGHT = 20
_BEST_CELLS = 20
_REFERENCE_STRIDE = 4  # Slices side by side are much alike.

_TRUTH = f"{labels.LABEL}|Cancer"
_HARMLESS = ("normal", "benign", "actionable")


class Found(NamedTuple):
    box: Box
    slice: int
    score: float
    probabilities: NDArray[Any]
    prototypes: dict[int, Box]
    top: tuple[int, ...] = ()
    """The most similar prototype, and the one that adds most to the label."""
    slice_range: tuple[int, int] = (0, 0)
    in_region: bool = False

    @classmethod
    def of(cls, finding: Finding, in_region: bool = False) -> Found:
        boxes = {prototype.id: prototype.crop_box for prototype in finding.prototypes}
        top = finding.prototypes[0].id, finding.reasons[0].id
        return cls(
            finding.box,
            finding.slice,
            finding.score,
            finding.probabilities,
            boxes,
            top,
            finding.slice_range,
            in_region,
        )


class Outcome(NamedTuple):
    findings: Sequence[Found]
    features: Sequence[NDArray[np.float32]]


class TomosynthesisComparator(Comparator):
    unit, timed_runs, most_cases = "slice", 5, 24
    # The few slices through lesions lie furthest from the rest, and they above all must be kept.
    backbone = Backbone("detector0", kept=0.995, padding=PADDING / 255)

    def __init__(self, bundle: Bundle, *, region: bool = False) -> None:
        if region:
            regions_of(bundle)  # To refuse before the long work.
        self._settings, self._region = Settings.of(bundle), region
        self._serious = malignant_classes(self._settings.classes)
        self.options: Mapping[str, Any] = {"region": region}
        self.quick_options = {"region": None, "stride": _REFERENCE_STRIDE}

    def cases(self, data: Data) -> Iterator[Case | Unanswered]:
        table = FilePaths.read(data.paths) if data.paths else None
        labels = VolumeLabels(data.labels, data.images, self._settings.classes)
        for volume in discover_volumes(data.inputs, table=table):
            if isinstance(volume, Unanswered):
                yield volume
                continue
            try:
                places = sorted({0, len(volume) // 2, len(volume) - 1})
                digest = digest_of(volume[place] for place in places)
            except InputError as error:
                yield Unanswered.failure(volume.source, error)
            else:
                yield Case(volume, digest, *labels.of(volume))

    def run(self, model: DbtModel, case: Case, expected: Outcome | None = None) -> Outcome:
        result = model(case.item)
        findings = [Found.of(finding, result.region is not None) for finding in result.findings]
        return Outcome(findings, [] if result.stage_means is None else [result.stage_means])

    def compare(
        self, cases: Sequence[Case], expected: Sequence[Outcome], found: Sequence[Outcome | None]
    ) -> Comparison:
        pairs: list[tuple[Found, Found]] = []
        before, after = ([each.findings if each else () for each in side] for side in (expected, found))
        for case, old, new in zip(cases, before, after, strict=True):
            pairs += match(old, new, self._settings.merge_iou, self._settings.merge_reach * len(case.item))
        total, kept = sum(map(len, before)), len(pairs)
        added = sum(map(len, after)) - kept
        cancers = sum(self._is_cancer(each) for findings in before for each in findings)
        decisions = compare_decisions(
            [old.probabilities for old, _ in pairs],
            [new.probabilities for _, new in pairs],
            self._settings.classes,
        )
        scores = np.array([abs(new.score - old.score) for old, new in pairs])
        same = np.array([old.top == new.top for old, new in pairs], bool)
        boxes = np.array([_prototype_iou(old, new) for old, new in pairs])
        unanswered = sum(outcome is None for outcome in found)
        values: Values = {
            "findings": total,
            "malignant": cancers,
            "unanswered": unanswered,
            "findings_kept": kept / total if total else None,
            "cancers_missed": cancers - sum(self._is_cancer(old) for old, _ in pairs),
            "findings_added": added / total if total else None,
            "score_shift": high(scores),
            **decisions.values,
            "same_prototype": mean(same),
            "prototype_iou": mean(boxes),
            **against_truth(cases, expected, found, self._call, [1]),
        }
        if self._region:  # Breasts that fill their slices would pass it without trying it.
            values["in_region"] = sum(each.in_region for findings in after for each in findings)
        drift = {
            "scores": mean_square([*scores, *[self._settings.confidence / 2] * (total - kept + added)]),
            "prototypes": mean_square(~same) + mean_square(1 - boxes),
            "overflow": unanswered,
        }
        return Comparison(values, decisions.drift | drift)

    def workload(self, case: Case, expected: Outcome) -> tuple[Callable[[DbtModel], object], int]:
        middle = expected.findings[0].slice if expected.findings else len(case.item) // 2
        slices = np.stack(case.item[max(middle - _TIMED_SLICES // 2, 0) :][:_TIMED_SLICES])
        # Still a volume, so that its side and its padding are the case's.
        part = replace(
            case.item, depths=tuple(range(len(slices))), decode=slices.__getitem__, codestreams=None
        )
        return lambda model: model(part), len(slices)

    def sample_weight(self, stage: str, buffers: Tensors) -> float:
        hit = stage + CONFIDENCE in buffers and buffers[stage + CONFIDENCE].max() > self._settings.confidence
        return _HIT_WEIGHT if hit else 1

    def output_error(self, stage: str, found: Tensors, expected: Tensors) -> float:
        """Of a detector's cells, only the best are ever read."""
        if (scores := stage + CONFIDENCE) not in expected:
            return super().output_error(stage, found, expected)
        cells, boxes = np.argsort(expected[scores][0])[-_BEST_CELLS:], f"{stage}_boxes"
        box = expected[boxes][0][:, cells]
        moved = (found[boxes][0][:, cells] - box) / (np.abs(box[2:]).mean(axis=0) + 1)
        return float(np.square(moved).mean() + np.square(found[scores] - expected[scores])[0, cells].mean())

    def with_answers(self, bundle: Bundle, precision: str, folder: Path) -> Bundle:
        """For each window of the breast region. Their inputs are corners of those that the bundle has."""
        if not self._region:
            return bundle
        manifest, variant = bundle.manifest, bundle.manifest.variants[precision]
        files, answers, graphs = dict(manifest.files), dict(variant.answers), graphs_of(bundle, precision)
        reference = manifest.variants["fp32"].answers
        link_files(bundle, folder)
        for name, detector in self._settings.named_detectors.items():
            graph, (rows, columns) = graphs[name], detector.canvas(USUAL_SLICE)
            run = OrtRunner.of(onnx.load(graph.path, load_external_data=False))
            for size in regions_of(bundle).shapes:
                if (
                    (key := answers_file(name, size)) in {*answers, *files}
                    or size[0] > rows
                    or size[1] > columns
                ):
                    continue
                if graph.precision == "fp32" and key in reference:  # The same file has the same answers.
                    answers[key] = reference[key]
                    continue
                inputs = probes_of(graph.answers, dict.fromkeys(graph.signature.inputs, (1, *size)))
                if graph.precision == "fp32":
                    known = KnownAnswers.record(inputs, run(inputs))
                    known = replace(known, noise=dict.fromkeys(known.outputs, 0.0))
                else:
                    known = answers_of(run, inputs, graph.metric)
                answers[key] = file = f"windows/{Path(key).name}"
                (folder / "windows").mkdir(exist_ok=True)
                known.save_own(folder / file)
                files[file] = sha256_of(folder / file)
        return Bundle(folder, manifest.with_variant(precision, replace(variant, answers=answers), files))

    def _is_cancer(self, finding: Found) -> bool:
        return int(finding.probabilities.argmax()) in self._serious

    def _call(self, outcome: Outcome | None) -> int:
        """A volume is called cancer if any of its findings is."""
        return -1 if outcome is None else int(any(map(self._is_cancer, outcome.findings)))


class Label(NamedTuple):
    cancer: int | None
    patient: str
    trained_on: bool


class VolumeLabels:
    """Which volumes hold a cancer: by DBTex's labels or boxes, a table of paths, or a folder per class."""

    def __init__(self, source: Path | None, images: Path | None, classes: Sequence[str]) -> None:
        serious = {classes[index].casefold() for index in malignant_classes(classes)}
        self._names = dict.fromkeys((*_HARMLESS, *map(str.casefold, classes), "0"), 0)
        self._names |= dict.fromkeys((*serious, "malignant", "cancer", "1"), 1)
        self._known: dict[object, Label] = {}
        rows = read_table(source, (_TRUTH,), ("StudyUID", "View")) if source and not source.is_dir() else []
        if any(row["StudyUID"] and row["View"] for row in rows):
            for row in rows:
                self._add(_volume(row), row[_TRUTH] or "0", row.where)
        elif source:
            for case in labels.read_cases(source, images):
                self._add(os.path.realpath(case.path), case.label, case.where, case.patient, case.split)

    def of(self, volume: Volume) -> Label:
        patient, study, view = volume.identity
        label = self._known.get((study, view)) or self._known.get(os.path.realpath(volume.source or ""))
        return label._replace(patient=label.patient or patient) if label else Label(None, patient, False)

    def _add(self, key: object, name: str, where: str, patient: str = "", split: str = "") -> None:
        if (cancer := self._names.get(name.casefold())) is None:
            raise UsageError(
                f"{where}: the label {name[:60]!r} is unknown. Use one of {', '.join(self._names)}."
            )
        # A volume has a row for each of its lesions, and goes by the worst.
        worst = max(cancer, self._known[key].cancer or 0) if key in self._known else cancer
        self._known[key] = Label(worst, patient, split == "train")


def match(
    expected: Sequence[Found], found: Sequence[Found], iou: float, reach: float
) -> list[tuple[Found, Found]]:
    """One to one, nearest first. Two findings can be a pair if merging would have joined their boxes."""
    options, boxes = [], np.reshape([new.box for new in found], (-1, 4))
    for row, old in enumerate(expected):
        shared = overlaps(np.array(old.box), boxes)
        for column in np.flatnonzero(shared >= iou).tolist():
            starts, ends = zip(old.slice_range, found[column].slice_range, strict=True)
            if (apart := abs(found[column].slice - old.slice)) <= reach or max(starts) < min(ends):
                options.append((apart, -shared[column], row, column))
    pairs: dict[int, int] = {}
    taken = set()
    for *_, row, column in sorted(options):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return [(expected[row], found[column]) for row, column in pairs.items()]


def _prototype_iou(old: Found, new: Found) -> float:
    """The worse of FP32's top prototypes, wherever the variant ranks them."""
    return min(
        old.prototypes[top].iou(new.prototypes[top]) if top in new.prototypes else 0.0 for top in old.top
    )


def _volume(row: Row) -> tuple[str, str]:
    return row["StudyUID"], row["View"].casefold()
