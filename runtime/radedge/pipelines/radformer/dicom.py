"""The DICOM objects of a classification. Frames count from 1 here, as viewers count them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from PIL import Image
from pydicom.dataset import Dataset

from radedge.core.classes import about_probabilities
from radedge.core.geometry import Box
from radedge.core.results import Classification, Line
from radedge.outputs.dicom.context import ResultContext, build_capture
from radedge.outputs.dicom.report import Entry, build_report, verdict
from radedge.outputs.dicom.source import Objects, Source
from radedge.outputs.writer import Writer
from radedge.readers.dicom import placement


def objects(
    writer: Writer, result: Classification, picture: Image.Image, lines: Sequence[Line], source: Source
) -> Objects:
    """``result`` is of the frame that decides, and ``lines`` are of all."""
    content = writer.digest(str(result.source)), result.frame, result.label, tuple(result.roi.box)
    series, side = placement.series(source.dataset), placement.laterality(source.dataset)
    context = ResultContext(source, result.provenance, writer.settings, content, series, side)
    number = source.instance_number
    yield "sc01", build_capture(context, picture, result.frame, number)
    yield "sr", _report(context, result, lines, number)


def _report(context: ResultContext, result: Classification, lines: Sequence[Line], number: int) -> Dataset:
    summary = f"{verdict(result)}."
    counts = Counter(line["status"] for line in lines)
    if len(lines) > 1:
        labels = Counter(line["label"] for line in lines if line["status"] == "ok")
        tally = [f"{count} {label}" for label, count in labels.most_common()]
        tally += [f"{counts['skipped']} blank"] * bool(counts["skipped"])
        tally += [f"{counts['declined']} declined"] * bool(counts["declined"])
        summary = (
            f"{verdict(result)} on frame {result.frame + 1} of {len(lines)}, which decides the clip. "
            f"Frames: {', '.join(tally)}."
        )
    if unjudged := counts["failed"] + counts["declined"]:
        summary = f"INCOMPLETE: {unjudged} of {len(lines)} frames could not be analysed. {summary}"
    words = "; ".join(
        f"{word.id}{f' ({word.lexicon})' if word.lexicon else ''} {word.weight:+.3g}" for word in result.words
    )
    comments = [
        "The box is where the model looked most closely. It is not a lesion's outline.",
        f"Top visual words, by {result.rank.replace('_', ' ')}: {words}.",
    ]
    entry = Entry("Region of interest", result, result.roi.box, result.frame, comments)
    searched = " and ".join(map(_corners, result.covered))
    area = f"The area {searched} was analysed. The square {_corners(result.analysed_area)} decided."
    notes = [area, *result.notes, about_probabilities(result.classes)]
    return build_report(context, summary, notes, [entry], breast=False, complete=not unjudged, number=number)


def _corners(box: Box) -> str:
    return f"from ({box.x0}, {box.y0}) to ({box.x1}, {box.y1})"
