"""The gate for DBT: the same findings, with the same classes and prototypes."""

from __future__ import annotations

import math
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
from radedge.core.findings import Finding, SecondLook
from radedge.core.geometry import Box, Size, overlaps
from radedge.core.results import Unanswered
from radedge.core.volumes import Volume
from radedge.errors import InputError, UsageError
from radedge.pipelines.base import graphs_of
from radedge.pipelines.dbt.host_steps import PADDING
from radedge.pipelines.dbt.model import DbtModel
from radedge.pipelines.dbt.region import regions_of
from radedge.pipelines.dbt.second_look import Boxes, Margins
from radedge.pipelines.dbt.settings import CLASSIFIER, CONFIDENCE, USUAL_SLICE, Settings, answers_file
from radedge.readers import FilePaths, discover_volumes, labels
from radedge.readers.tables import Row, read_table
from radedge_calibration.cases import Case, Data, digest_of
from radedge_calibration.drafts import link_files
from radedge_calibration.gate import Backbone, Comparator, Loader
from radedge_calibration.graphs import OrtRunner
from radedge_calibration.measures import Comparison, Values, against_truth, high, malignant_classes, mean
from radedge_calibration.screener import PIXELS, SCORE, Seen, above_noise, audit, choose_margins, covered

_PEAK_SLICES = 2
_AUDITED_SLICES = 6  # Of a volume in the gate.
_OWN_PIXELS = 48 * 1280**2  # Calibration's own volumes are thinned to so many of the detectors' pixels.
# Nearly all slices are empty, and ranges taken from those alone would clip a lesion's activations.
_HIT_WEIGHT = 20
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
    label: str = ""
    detector_class: str | None = None
    screened: bool = True
    """False if the screener has no candidate for it, so that it is lost wherever its slice is screened."""

    @classmethod
    def of(cls, finding: Finding, in_region: bool = False) -> Found:
        boxes = {prototype.id: prototype.crop_box for prototype in finding.prototypes}
        top = (finding.prototypes[0].id, finding.reasons[0].id) if finding.classified else ()
        place = finding.box, finding.slice, finding.score
        names = finding.label, finding.detector_class
        return cls(*place, finding.probabilities, boxes, top, finding.slice_range, in_region, *names)

    def is_close_to(self, other: Found) -> bool:
        moved = np.abs(np.subtract(self.box, other.box)).max()
        return bool(moved <= PIXELS and abs(self.score - other.score) <= SCORE)


class Outcome(NamedTuple):
    findings: Sequence[Found]
    features: Sequence[NDArray[np.float32]]
    boxes: Sequence[Boxes] = ()
    """By slice."""
    seconds: float = 0.0
    """From the file."""
    looks: SecondLook | None = None
    audited: Sequence[bool] = ()
    """For some of FP32's boxes, whether the screener allowed for it."""
    spared: bool = True
    """Whether any of FP32's work on whole slices was left out."""


class TomosynthesisComparator(Comparator):
    unit, timed_runs, most_cases = "slice", 0, 24
    # A second look gives FP32's boxes and classes, and a screener that strays only gets a wider margin.
    kept_in_fp32, raises_layers, peak_cases = (CLASSIFIER,), False, 8
    # The few slices through lesions lie furthest from the rest, and they above all must be kept.
    backbone = Backbone("detector0", kept=0.995, padding=PADDING / 255)

    def __init__(self, bundle: Bundle, *, region: bool = False) -> None:
        if region:
            regions_of(bundle)  # To refuse before the long work.
        self._settings, self._region = Settings.of(bundle), region
        classes = self._settings.classes
        self._serious = {classes[index] for index in malignant_classes(classes)} if classes else set()
        self.options: Mapping[str, Any] = {"region": region or None}  # A second look may have its own.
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

    def thinned(self, cases: Sequence[Case]) -> Sequence[Case]:
        """Ranges and margins are of single slices, and those side by side are much alike."""
        pixels = max(math.prod(each.limit) for each in self._settings.detectors)
        most = max(_OWN_PIXELS // (pixels * max(len(cases), 1)), 1)

        def some(volume: Volume) -> Volume:
            return volume.part(((np.arange(most) + 0.5) * len(volume) / most).astype(int).tolist())

        return [replace(case, item=some(case.item)) if len(case.item) > most else case for case in cases]

    def run(self, model: DbtModel, case: Case, expected: Outcome | None = None) -> Outcome:
        start = model.clock()
        result = model(case.item)
        seconds, looks = model.clock() - start, result.second_look
        findings = [Found.of(finding, result.region is not None) for finding in result.findings]
        features = [] if result.stage_means is None else [result.stage_means]
        audited: Sequence[bool] = ()
        if looks and expected:
            indices = list(dict.fromkeys(each.slice for each in expected.findings))[:_AUDITED_SLICES]
            rows = audit(model, case.item, indices)
            audited = [bool(held) for n in rows for held in covered(expected.boxes[n], rows[n])]
            for place, each in enumerate(findings):
                if each.slice in rows:
                    box = each.box.turned(result.shape) if result.turned else each.box
                    (led,) = covered(np.array([[*box, self._settings.least_score]]), rows[each.slice])
                    findings[place] = each._replace(screened=bool(led))
        spared = not looks or bool(looks.screened or result.region)
        return Outcome(findings, features, result.boxes, seconds, looks, audited, spared)

    def margins(
        self, draft: Bundle, precision: str, cases: Sequence[Case], expected: Sequence[Outcome], load: Loader
    ) -> Mapping[str, float]:
        def with_margins(margins: Margins) -> DbtModel:
            variant = replace(draft.manifest.variants[precision], margins=margins.stored())
            model: DbtModel = load(
                replace(draft, manifest=draft.manifest.with_variant(precision, variant)), precision
            )
            return model

        seen = [
            Seen(case.item, each.boxes, each.features[0] if each.features else None)
            for case, each in zip(cases, expected, strict=True)
        ]
        return choose_margins(draft, seen, with_margins).stored()

    def second_look_text(self, margins: Mapping[str, float]) -> str:
        if (chosen := Margins.of(margins)) is None:
            return ""
        size = " at half size" * chosen.halved
        where = f"within {chosen.region} pixels of the breast" if chosen.region else "on whole slices"
        return (
            f"Slices are screened{size} down to a confidence of "
            f"{chosen.for_screening(self._settings).confidence:.2g}. fp32 gives the findings, {where}."
        )

    def milliseconds(
        self, expected: Sequence[Outcome], found: Sequence[Outcome | None]
    ) -> tuple[float, float] | None:
        """From the file, on average. None if both did the same work, as on single slices searched whole."""
        pairs = [(old, new) for old, new in zip(expected, found, strict=True) if new]
        if not any(new.spared for _, new in pairs):
            return None
        scale = 1e3 / sum(len(old.boxes) for old, _ in pairs)
        return scale * sum(old.seconds for old, _ in pairs), scale * sum(new.seconds for _, new in pairs)

    def compare(
        self, cases: Sequence[Case], expected: Sequence[Outcome], found: Sequence[Outcome | None]
    ) -> Comparison:
        settings, pairs = self._settings, list[tuple[Found, Found]]()
        before, after = ([each.findings if each else () for each in side] for side in (expected, found))
        for case, old, new in zip(cases, before, after, strict=True):
            pairs += match(old, new, settings.merge_iou, settings.merge_reach * len(case.item))
        wanted = [each for findings in before for each in findings]
        total, close = len(wanted), [old for old, new in pairs if new.screened and old.is_close_to(new)]
        clear, kept = (sum(above_noise(each.score, settings) for each in some) for some in (wanted, close))
        values: Values = {
            "findings": total,
            "unanswered": sum(outcome is None for outcome in found),
            "findings_kept": len(pairs) / total if total else None,
            "findings_changed": clear - kept,
            "findings_added": (sum(map(len, after)) - len(pairs)) / total if total else None,
            "score_shift": high([abs(new.score - old.score) for old, new in pairs]),
            "same_range": mean([old.slice_range == new.slice_range for old, new in pairs]),
            "same_class": mean(
                [(a.label, a.detector_class) == (b.label, b.detector_class) for a, b in pairs]
            ),
        }
        if settings.classifier:
            values |= self._compare_classes(wanted, pairs) | against_truth(
                cases, expected, found, self._call, [1]
            )
        if self._region:  # Breasts that fill their slices would pass it without trying it.
            values["in_region"] = sum(each.in_region for findings in after for each in findings)
        if screening := [each for each in found if each and each.looks]:
            slices = sum(len(each.boxes) for each in screening)
            values["fp32_slices"] = sum(each.looks.fp32 for each in screening if each.looks) / slices
            if audited := [held for each in screening for held in each.audited]:
                values["boxes_screened"] = mean(audited)
        return Comparison(values, {})

    def _compare_classes(self, wanted: Sequence[Found], pairs: Sequence[tuple[Found, Found]]) -> Values:
        cancers = sum(map(self._is_cancer, wanted))
        return {
            "malignant": cancers,
            "cancers_missed": cancers - sum(self._is_cancer(old) and new.screened for old, new in pairs),
            "malignant_lost": sum(self._is_cancer(old) and new.label != old.label for old, new in pairs),
            "probability_shift": high([np.abs(a.probabilities - b.probabilities).max() for a, b in pairs]),
            "same_prototype": mean([old.top == new.top for old, new in pairs]),
            "prototype_iou": mean([_prototype_iou(old, new) for old, new in pairs]),
        }

    def workload(self, case: Case, expected: Outcome) -> tuple[Callable[[DbtModel], object], int]:
        middle = expected.findings[0].slice if expected.findings else len(case.item) // 2
        part = case.item.part(range(len(case.item))[max(middle - _PEAK_SLICES // 2, 0) :][:_PEAK_SLICES])
        return lambda model: model(part), len(part)

    def sample_weight(self, stage: str, buffers: Tensors) -> float:
        hit = stage + CONFIDENCE in buffers and buffers[stage + CONFIDENCE].max() > self._settings.confidence
        return _HIT_WEIGHT if hit else 1

    def with_answers(self, bundle: Bundle, precision: str, folder: Path) -> Bundle:
        """For each window of the breast region. A second look needs FP32's too."""
        margins = Margins.of(bundle.manifest.variants[precision].margins)
        if not (self._region or (margins and margins.region)):
            return bundle
        link_files(bundle, folder)
        bundle, regions = replace(bundle, path=folder), regions_of(bundle)
        for each in ("fp32", precision) if margins else (precision,):
            bundle = _with_windows(bundle, each, (regions.for_second_look() if margins else regions).shapes)
        return bundle

    def _is_cancer(self, finding: Found) -> bool:
        return finding.label in self._serious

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
        serious = {classes[index].casefold() for index in (malignant_classes(classes) if classes else ())}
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


def _with_windows(bundle: Bundle, precision: str, shapes: Sequence[Size]) -> Bundle:
    """Writes known answers into the bundle's folder. Their inputs are corners of those that it has."""
    manifest, variant, folder = bundle.manifest, bundle.manifest.variants[precision], bundle.path
    files, answers, graphs = dict(manifest.files), dict(variant.answers), graphs_of(bundle, precision)
    reference = manifest.variants["fp32"].answers
    for name, detector in Settings.of(bundle).named_detectors.items():
        graph, (rows, columns) = graphs[name], detector.canvas(USUAL_SLICE)
        run = OrtRunner.of(onnx.load(graph.path, load_external_data=False))
        # A window's answers stray as far as the whole canvas's, which took many runs to measure.
        noise = {**dict.fromkeys(graph.signature.outputs, 0.0), **KnownAnswers.load(graph).noise}
        for size in shapes:
            if (key := answers_file(name, size)) in {*answers, *files} or size[0] > rows or size[1] > columns:
                continue
            if graph.precision == "fp32" and key in reference:  # The same file has the same answers.
                answers[key] = reference[key]
                continue
            inputs = probes_of(graph.answers, dict.fromkeys(graph.signature.inputs, (1, *size)))
            known = replace(KnownAnswers.record(inputs, run(inputs)), noise=noise)
            answers[key] = file = f"windows-{precision}/{Path(key).name}"
            (folder / file).parent.mkdir(exist_ok=True)
            known.save_own(folder / file)
            files[file] = sha256_of(folder / file)
    return Bundle(folder, manifest.with_variant(precision, replace(variant, answers=answers), files))


def _prototype_iou(old: Found, new: Found) -> float:
    """The worse of FP32's top prototypes, wherever the variant ranks them."""
    return min(
        old.prototypes[top].iou(new.prototypes[top]) if top in new.prototypes else 0.0 for top in old.top
    )


def _volume(row: Row) -> tuple[str, str]:
    return row["StudyUID"], row["View"].casefold()
