"""The structured report (PS3.16, TID 1500): a group for the whole input, then one for each finding."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from numpy.typing import NDArray
from pydicom.dataset import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from radedge._version import __version__
from radedge.core.classes import MALIGNANT
from radedge.core.findings import Finding
from radedge.core.geometry import Box
from radedge.core.results import Classification, Provenance
from radedge.outputs.dicom.context import MAKER, ResultContext, derived_uid
from radedge.outputs.dicom.source import Source, one_line
from radedge.readers.dicom import placement
from radedge.readers.dicom.header import word

SCHEME = "99RADEDGE"

_CLASSES = {
    "normal": codes.SCT.Normal,
    "benign": codes.SCT.Benign,
    **dict.fromkeys(MALIGNANT, codes.SCT.Malignant),
}
_SIDES = {"L": codes.SCT.Left, "R": codes.SCT.Right}
_LONGEST_TEXT = 4096


class Entry(NamedTuple):
    name: str
    answer: Classification | Finding
    box: Box
    frame: int
    """Stored, from 0. In a series, the slice."""
    comments: Sequence[str]


def build_report(
    context: ResultContext,
    summary: str,
    notes: Sequence[str],
    entries: Sequence[Entry],
    *,
    breast: bool,
    complete: bool,
    number: int,
    kind: str = "report",
) -> Dataset:
    sites = [sr.FindingSite(codes.SCT.Breast, _SIDES.get(context.side or ""))] if breast else None
    overview = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(context.uid("Summary"), "Summary"),
        algorithm_id=_algorithm(context),
        finding_sites=sites,
        source_images=[
            sr.SourceImageForMeasurementGroup(image.SOPClassUID, image.SOPInstanceUID)
            for image in context.source.images
        ],
    )
    _add_text(overview, codes.DCM.Comment, [context.caution])
    _add_text(overview, codes.DCM.Summary, [summary])
    _add_text(overview, codes.DCM.Comment, notes)
    device = sr.DeviceObserverIdentifyingAttributes(derived_uid(MAKER), name=MAKER)
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        codes.SCT.ImagingProcedure if breast else codes.SCT.DiagnosticUltrasonography,
        [overview, *(_group(context, entry, sites) for entry in entries)],
    )
    scheme = CodingSchemeIdentificationItem(
        SCHEME, "Classes of radedge bundles", responsible_organization=MAKER
    )
    report = sr.ComprehensiveSR(
        context.source.images,
        content[0],
        is_complete=complete,
        coding_schemes=[scheme],
        **context.arguments(kind, number),
    )
    return context.finish(report)


def build_no_result(
    source: Source,
    files: Sequence[str],
    origin: Provenance,
    settings: Mapping[str, Any],
    status: str,
    reason: str,
) -> Dataset:
    """Says why an input has no verdict. In ``reason``, its ``files`` give way to their instances' UIDs."""
    dataset, uids = source.dataset, [image.SOPInstanceUID for image in source.images]
    reason = reason.removeprefix(f"{files[0]}: ").removeprefix(f"{files[0]} ")
    for file, instance in zip(files, uids, strict=True):
        if "/" in file:  # A bare name, such as "1", would match any text.
            reason = reason.replace(file, f"instance {instance}")
    reason = re.sub(r"(?<=\bframe )\d+", lambda index: str(int(index[0]) + 1), reason)  # As viewers count.
    identity, side = placement.identity(dataset), placement.laterality(dataset)
    content, series = (tuple(identity), uids, status, reason), (placement.series(dataset), identity.view)
    return build_report(
        ResultContext(source, origin, settings, content, series, side, identity.view),
        f"NOT ANALYSED ({status}): {reason}",
        ["This is not a negative result. It says nothing about what the images show."],
        [],
        breast=word(dataset, "Modality") == "MG",
        complete=False,
        number=source.instance_number,
        kind="NO RESULT",
    )


def supersede(report: Dataset, predecessors: Sequence[tuple[str, str]]) -> None:
    """Names the reports of its study that it replaces, each by its series and instance UIDs.

    It becomes another document, with a new UID. Few viewers show the sequence, so a comment says it too.
    """
    by_series: dict[str, list[Dataset]] = {}
    for series, instance in predecessors:
        item = Dataset()
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = report.SOPClassUID, instance
        by_series.setdefault(series, []).append(item)
    study = Dataset()
    study.StudyInstanceUID, study.ReferencedSeriesSequence = report.StudyInstanceUID, []
    for series, instances in by_series.items():
        item = Dataset()
        item.SeriesInstanceUID, item.ReferencedSOPSequence = series, instances
        study.ReferencedSeriesSequence.append(item)
    report.PredecessorDocumentsSequence = [study]
    comments = [f"This report replaces the earlier report {instance}." for _, instance in predecessors]
    _add_text(report.ContentSequence[-1].ContentSequence, codes.DCM.Comment, comments)
    report.SOPInstanceUID = derived_uid(report.SOPInstanceUID, predecessors)


def verdict(answer: Classification | Finding) -> str:
    return f"{answer.label} {answer.probabilities[answer.classes.index(answer.label)]:.1%}"


def outline(box: Box) -> NDArray[np.float64]:
    """Closed. DICOM's origin is the first pixel's outer corner, so exclusive ends need no change."""
    x0, y0, x1, y1 = box
    return np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], np.float64)


def _group(
    context: ResultContext, entry: Entry, sites: Sequence[sr.FindingSite] | None
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    answer, (image, frames) = entry.answer, context.source.reference(entry.frame)
    measurements = list(map(_probability, answer.classes, answer.probabilities.tolist()))
    if isinstance(answer, Finding):
        measurements.append(_percentage(codes.DCM.CertaintyOfFinding, answer.score))
    source = sr.SourceImageForRegion(image.SOPClassUID, image.SOPInstanceUID, frames)
    group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(context.uid(entry.name), entry.name),
        referenced_region=sr.ImageRegion("POLYLINE", outline(entry.box), source),
        finding_type=_class_code(answer.label),
        algorithm_id=_algorithm(context),
        finding_sites=sites,
        measurements=measurements,
        geometric_purpose=codes.SCT.BoundedBy,
    )
    _add_text(group, codes.DCM.Comment, entry.comments)
    return group


def _algorithm(context: ResultContext) -> sr.AlgorithmIdentification:
    origin = context.origin
    facts = {"bundle": origin.bundle_hash, "device": origin.device, "engine": origin.engine}
    facts |= {"gate": origin.gate, **context.settings}
    parameters = one_line(", ".join(f"{name} {value}" for name, value in facts.items()), _LONGEST_TEXT)
    return sr.AlgorithmIdentification(one_line(f"{MAKER} {origin.bundle_name}"), __version__, [parameters])


def _class_code(label: str) -> Code:
    private = hashlib.sha256(ascii(label).encode()).hexdigest()[:16]
    return _CLASSES.get(label.casefold()) or Code(private, SCHEME, one_line(label) or private)


def _probability(label: str, value: float) -> sr.Measurement:
    measurement = _percentage(codes.DCM.Probability, value)
    modifier = sr.CodeContentItem(codes.DCM.Finding, _class_code(label), "HAS CONCEPT MOD")
    measurement[0].ContentSequence = sr.ContentSequence([modifier])
    return measurement


def _percentage(name: Code, value: float) -> sr.Measurement:
    return sr.Measurement(name, round(100 * float(value), 2), codes.UCUM.Percent)


def _add_text(group: Sequence[Dataset], name: Code, texts: Sequence[str]) -> None:
    """The templates allow text among a group's evaluations, where highdicom takes only codes."""
    for text in texts:
        group[0].ContentSequence.append(sr.TextContentItem(name, one_line(text, _LONGEST_TEXT), "CONTAINS"))
