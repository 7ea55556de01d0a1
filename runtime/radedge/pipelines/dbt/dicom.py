"""The DICOM objects of a screening. Slices count from 1 here, as viewers count them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from PIL import Image
from pydicom.dataset import Dataset

from radedge.core.classes import about_probabilities
from radedge.core.findings import Finding, Screening
from radedge.core.volumes import Volume
from radedge.outputs.dicom.context import ResultContext, build_capture
from radedge.outputs.dicom.presentation import build_presentation, other_slices
from radedge.outputs.dicom.report import Entry, build_report
from radedge.outputs.dicom.source import Objects, Source
from radedge.outputs.writer import Writer
from radedge.readers.dicom import placement
from radedge.readers.series import UNCOUNTED


def objects(
    writer: Writer, result: Screening, volume: Volume, pictures: Sequence[Image.Image], source: Source
) -> Objects:
    """``pictures`` are of the best findings."""
    found = [(each.slice, each.slice_range, tuple(each.box), each.label) for each in result.findings]
    side = volume.laterality
    content = writer.digest(str(result.source)), side, found
    # A --paths table may have corrected the side, but not the header's view.
    view = placement.identity(source.dataset).view if placement.laterality(source.dataset) == side else ""
    context = ResultContext(source, result.provenance, writer.settings, content, content, side, view)
    for rank, (finding, picture) in enumerate(zip(result.findings, pictures, strict=False), 1):
        yield f"sc{rank:02d}", build_capture(context, picture, finding.slice, rank)
    if result.findings:
        yield "pr", build_presentation(context, result, volume)
    yield "sr", _report(context, result, volume, len(pictures))


def _report(context: ResultContext, result: Screening, volume: Volume, pictures: int) -> Dataset:
    count = len(result.findings)
    labels = Counter(finding.label for finding in result.findings)
    found = ", ".join(f"{each} {label}" for label, each in sorted(labels.items()))
    summary = f"{count} finding{'s' * (count > 1)}: {found}." if count else "No findings."
    if partial := len(volume) == 1 or any(note.endswith(UNCOUNTED) for note in volume.notes):
        summary = (
            "MAY BE INCOMPLETE: the headers do not confirm that the series is whole. "
            f"The slices at hand have {summary[0].lower()}{summary[1:]}"
        )
    summary += f" {result.searched} of {result.slices} slices were searched."
    notes = list(result.notes)
    if count > pictures:
        notes.append(f"Only the best {pictures} findings have a picture.")
    if count and not result.findings[0].classified:
        notes.append("The bundle has no classifier, so no finding was judged benign or malignant.")
    elif count:
        decision = result.provenance.decision
        scale = ", calibrated" * bool(decision and decision.calibrated)
        notes.append(
            f"Suspicion is a finding's detection score times the classifier's probability of cancer{scale}. "
            + about_probabilities(result.findings[0].classes)
        )
    elif result.provenance.decision and (rule := result.provenance.decision.describe("cancer")):
        notes.append(rule)
    entries = [
        Entry(f"Finding {rank}", each, each.box, each.slice, _about(each, volume))
        for rank, each in enumerate(result.findings, 1)
    ]
    return build_report(
        context, summary, notes, entries, breast=True, complete=not (result.truncated or partial), number=1
    )


def _about(finding: Finding, volume: Volume) -> list[str]:
    first, end = finding.slice_range
    extent = f", seen from {first + 1} to {end}" if other_slices(finding, volume.depths) else ""
    reasons = "; ".join(
        f"{each.id} ({each.label}), similarity {each.similarity:.2f} x weight {each.weight:+.2f} = "
        f"{each.contribution:+.2f}"
        for each in finding.reasons
    )
    if not finding.classified:
        return [f"{finding.headline}, on slice {finding.slice + 1}{extent}."]
    return [
        f"{finding.headline}, on slice {finding.slice + 1}{extent}. Detection score {finding.score:.2f}.",
        f"Prototypes that add most to {finding.label}: {reasons}. The rest add {finding.remainder:+.2f}.",
    ]
