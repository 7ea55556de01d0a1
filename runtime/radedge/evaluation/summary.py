"""An evaluation as lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from radedge.evaluation.matching import MIN_IOU
from radedge.evaluation.measures import Measures
from radedge.evaluation.results import RATE_ALL, RATES, DetectionEvaluation, Evaluation
from radedge.evaluation.roi import RoiMeasures

NO_RESULT = "no result"

_OF_A_CLASS = ("sensitivity", "specificity", "precision", "AUC")


def summary(result: Evaluation) -> Iterator[str]:
    if not result.complete:
        unit = "volumes" if isinstance(result, DetectionEvaluation) else result.unit
        yield f"INCOMPLETE: the run was cut short, or lacks some of these {unit}."
    yield from result.notice.splitlines()
    if isinstance(result, DetectionEvaluation):
        yield from _detections(result)
    if classifier := classifier_of(result):
        yield from _classifier(*classifier)
    if not isinstance(result, DetectionEvaluation) and result.roi:
        yield from _roi(result.roi)


def classifier_of(result: Evaluation) -> tuple[Measures, str] | None:
    """The classifier's measures, and the cases that they cover, in words."""
    if not isinstance(result, DetectionEvaluation):
        split = f", split {result.split}" if result.split else ""
        return result.measures, f"{result.measures.cases:,} labelled {result.unit}{split}"
    if result.classifier:
        return result.classifier, f"{result.classifier.cases:,} found of {result.boxes:,} true boxes"
    return None


def _detections(result: DetectionEvaluation) -> Iterator[str]:
    def at(rate: int) -> str:
        return f"sensitivity at {rate} FP per volume"

    figures, found, overall = result.figures, result.true_positives, result.overall
    yield f"DBTex FROC, volumes with boxes ({result.positive.volumes:,})"
    yield from (_line(at(rate), result.positive.at(rate)) for rate in RATES)
    yield _line("mean sensitivity", figures["mean_sensitivity_positive"])
    yield f"DBTex FROC, all volumes{f' ({overall.volumes:,})' if overall else ''}"
    yield (
        _line(at(RATE_ALL), overall.at(RATE_ALL)) if overall else _line(at(RATE_ALL), None, "needs --labels")
    )
    yield f"IoU above {MIN_IOU} and score at least {result.min_score:g}, volumes with boxes"
    yield _line("recall", figures["recall"], f"{found:,} of {result.boxes:,} boxes")
    kept = found + result.false_positives
    yield _line("precision", figures["precision"], f"{found:,} of {kept:,} predictions")


def _classifier(measures: Measures, scope: str) -> Iterator[str]:
    low, high = measures.accuracy_interval
    yield f"Classifier, {scope}"
    yield _line("accuracy", measures.accuracy, f"95% interval {low:.3f} to {high:.3f}")
    absent = [name for name, each in zip(measures.classes, measures.per_class, strict=True) if not each.cases]
    yield _line(
        "balanced accuracy", measures.balanced_accuracy, f"no cases of {', '.join(absent)}" * bool(absent)
    )
    remark = f"{measures.positive} against the rest" if measures.positive else "needs --positive"
    yield from (_line(name, getattr(measures, name.lower()), remark) for name in _OF_A_CLASS)

    yield "Each class against the rest"
    rows = [
        [f"{each.cases:,}", *(_figure(getattr(each, name.lower())) for name in _OF_A_CLASS)]
        for each in measures.per_class
    ]
    yield from _table(measures.classes, ["cases", *_OF_A_CLASS], rows)

    yield "Confusion matrix: true classes down, predicted across"
    columns = [*measures.classes, *[NO_RESULT] * any(measures.unanswered)]
    counts = zip(measures.confusion, measures.unanswered, strict=True)
    rows = [[f"{count:,}" for count in (*row, lost)[: len(columns)]] for row, lost in counts]
    yield from _table(measures.classes, columns, rows)


def _roi(roi: RoiMeasures) -> Iterator[str]:
    yield f"ROI, images with boxes ({roi.images:,})"
    yield _line("mIoU", roi.mean_iou)
    yield _line("mean intersection", roi.mean_intersection, "the share of the true box that is covered")
    yield _line("ROI area / image area", roi.area_of_image, "the tissue region, or else the whole frame")
    yield _line("ROI area / input area", roi.area_of_input, "the centre square that the model sees")


def _table(names: Sequence[str], columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first = max(map(len, names))
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    for name, cells in zip(["", *names], [columns, *rows], strict=True):
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)])


def _line(name: str, value: float | None, remark: str = "") -> str:
    return f"  {name:<32}{_figure(value):<7}{remark}".rstrip()


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
