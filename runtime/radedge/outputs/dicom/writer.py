"""Which objects each result gets, and what they say. Frames count from 1 here, as viewers count them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from pydicom.dataset import Dataset

from radedge.core.findings import Finding, Screening
from radedge.core.frames import Pixels
from radedge.core.results import Classification
from radedge.core.volumes import Volume
from radedge.outputs.dicom.envelope import Envelope, build_capture
from radedge.outputs.dicom.presentation import build_presentation, other_slices
from radedge.outputs.dicom.report import Entry, build_report
from radedge.outputs.dicom.source import Source, UnfiledError
from radedge.outputs.writers import Keys, Writer
from radedge.pipelines.dbt.pictures import draw_finding
from radedge.pipelines.radformer.pictures import draw
from radedge.readers.dicom import placement
from radedge.readers.faults import quiet
from radedge.system.files import create

Objects = Iterator[tuple[str, Dataset]]

_UNCALIBRATED = "Probabilities rank the classes, and are not calibrated."
_PROTOTYPES = 3
_SLICE_LIST = re.compile(r"(searched:|slices) \d")  # In a result's notes.


@dataclass
class DicomWriter(Writer):
    inputs: Mapping[str, tuple[Sequence[str], str | None]]
    """By source, its files in order, and their digest."""
    settings: Mapping[str, Any]
    captures: int = 10
    """Of a volume's best findings. Each is 3.7 MB, and a volume may have a thousand."""
    _drawn: dict[int, Image.Image] = field(default_factory=dict, init=False)

    def add_file(self, result: Classification, pixels: Callable[[], Pixels], lines: Sequence[Keys]) -> Keys:
        def objects(source: Source, digest: str | None) -> Objects:
            content = digest, result.frame, result.label, tuple(result.roi.box)
            series, side = placement.series(source.dataset), placement.laterality(source.dataset)
            envelope = Envelope(source, result.provenance, self.settings, content, series, side)
            number = min(max(placement.instance(source.dataset) or 1, 1), 2**31 - 1)
            picture = draw(pixels(), result, len(lines), first=1)
            yield "sc01", build_capture(envelope, picture, result.frame, number)
            yield "sr", _classification_report(envelope, result, lines, number)

        return self._add(str(result.source), objects)

    def findings_wanted(self, result: Screening) -> int:
        return min(len(result.findings), self.captures)

    def add_finding(self, result: Screening, number: int, pixels: Pixels) -> None:
        self._drawn[number] = draw_finding(pixels, result, number, first=1)

    def add_volume(self, result: Screening, volume: Volume) -> Keys:
        pictures = [self._drawn.pop(number) for number in range(self.findings_wanted(result))]

        def objects(source: Source, digest: str | None) -> Objects:
            found = [(each.slice, each.slice_range, tuple(each.box), each.label) for each in result.findings]
            content, side = (digest, volume.laterality, found), volume.laterality
            # A --paths table may have corrected the side, but not the header's view.
            view = (
                placement.identity(source.dataset).view
                if placement.laterality(source.dataset) == side
                else ""
            )
            envelope = Envelope(source, result.provenance, self.settings, content, content, side, view)
            for rank, (finding, picture) in enumerate(zip(result.findings, pictures, strict=False), 1):
                yield f"sc{rank:02d}", build_capture(envelope, picture, finding.slice, rank)
            if result.findings:
                yield "pr", build_presentation(envelope, result, volume)
            yield "sr", _screening_report(envelope, result, volume, len(pictures))

        return self._add(str(result.source), objects)

    def _add(self, source: str, objects: Callable[[Source, str | None], Objects]) -> Keys:
        files, digest = self.inputs[source]
        names = []
        try:
            with quiet:
                for kind, dataset in objects(Source.read(files), digest):
                    names.append(self.folder.dicom_name(source, kind))
                    with create(self.folder.path / names[-1]) as file:
                        dataset.save_as(file, enforce_file_format=True)
        except UnfiledError as error:
            return {"dicom": [], "no_dicom": str(error).removeprefix(f"{source}: ")}
        except BaseException:
            self.folder.remove([{"dicom": names}])
            raise
        return {"dicom": names}


def _classification_report(
    envelope: Envelope, result: Classification, lines: Sequence[Keys], number: int
) -> Dataset:
    summary = f"{_verdict(result)}."
    counts = Counter(line["status"] for line in lines)
    if len(lines) > 1:
        labels = Counter(line["label"] for line in lines if line["status"] == "ok")
        tally = [f"{count} {label}" for label, count in labels.most_common()]
        tally += [f"{counts['skipped']} blank"] * bool(counts["skipped"])
        summary = (
            f"{_verdict(result)} on frame {result.frame + 1}, the most suspicious of {len(lines)}. "
            f"Frames: {', '.join(tally)}."
        )
    if counts["failed"]:
        summary = f"INCOMPLETE: {counts['failed']} of {len(lines)} frames could not be analysed. {summary}"
    words = "; ".join(
        f"{word.id}{f' ({word.lexicon})' if word.lexicon else ''} {word.weight:+.3g}" for word in result.words
    )
    comments = [
        "The box is where the model looked most closely. It is not a lesion's outline.",
        f"Top visual words, by {result.rank.replace('_', ' ')}: {words}.",
    ]
    entry = Entry("Region of interest", result, result.roi.box, result.frame, comments)
    x0, y0, x1, y1 = result.analysed_area
    area = f"Only the square from ({x0}, {y0}) to ({x1}, {y1}) was analysed."
    notes = [area, *result.notes, _UNCALIBRATED]
    return build_report(
        envelope, summary, notes, [entry], breast=False, complete=not counts["failed"], number=number
    )


def _screening_report(envelope: Envelope, result: Screening, volume: Volume, pictures: int) -> Dataset:
    count = len(result.findings)
    labels = Counter(finding.label for finding in result.findings)
    found = ", ".join(f"{each} {label}" for label, each in sorted(labels.items()))
    summary = f"{count} finding{'s' * (count > 1)}: {found}." if count else "No findings."
    summary += f" {result.searched} of {result.slices} slices were searched."
    notes = [note + " These numbers count from 0." * bool(_SLICE_LIST.search(note)) for note in result.notes]
    if count > pictures:
        notes.append(f"Only the best {pictures} findings have a picture.")
    if count:
        notes.append(f"Every finding is given a class, so weigh that by its certainty. {_UNCALIBRATED}")
    entries = [
        Entry(f"Finding {rank}", each, each.box, each.slice, _about(each, volume))
        for rank, each in enumerate(result.findings, 1)
    ]
    return build_report(
        envelope, summary, notes, entries, breast=True, complete=not result.truncated, number=1
    )


def _verdict(answer: Classification | Finding) -> str:
    return f"{answer.label} {answer.probabilities.max():.1%}"


def _about(finding: Finding, volume: Volume) -> list[str]:
    first, end = finding.slice_range
    extent = f", seen from {first + 1} to {end}" if other_slices(finding, volume.depths) else ""
    prototypes = "; ".join(
        f"{each.id} ({each.label}), similarity {each.similarity:.2f}, weight {each.weight:+.2f}"
        for each in finding.prototypes[:_PROTOTYPES]
    )
    return [
        f"{_verdict(finding)} on slice {finding.slice + 1}{extent}.",
        f"Nearest prototypes: {prototypes}.",
    ]
