"""Tomosynthesis volumes through the detectors and the classifier: their lines, pictures and verdicts."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from radedge.bundle.folder import Metric
from radedge.core.contrast import stretch
from radedge.core.findings import REASONS, Screening, reduction, suspicion_of
from radedge.core.frames import Pixels
from radedge.core.results import Line, Summary, Unanswered, gravities, suspicion
from radedge.core.volumes import DECODERS, Identity, Slice, Volume
from radedge.errors import InputError, MachineError
from radedge.outputs.writer import Writer, url_of
from radedge.pipelines.base import SWITCHES, Finished, Input, Job, Pipeline, Progress, Recall, Role
from radedge.pipelines.dbt.pictures import draw_finding
from radedge.pipelines.dbt.settings import CONFIDENCE, REGION
from radedge.pipelines.dbt.tables import TABLES
from radedge.readers import FilePaths, InputFile
from radedge.readers.series import Candidate, SeriesGrouper
from radedge.readers.volumes import group_series, reopen

if TYPE_CHECKING:
    from radedge.execution.model import Setup
    from radedge.pipelines.dbt.model import DbtModel
    from radedge.pipelines.tensors import TensorModel
    from radedge.readers.dicom.header import Header

CAPTURES = 10  # So many of the best findings get a DICOM picture. Each is 3.7 MB.
_FINDINGS_LISTED = 10


class DbtPipeline(Pipeline["DbtModel"]):
    name, command, images, modality = "dbt", "screen", "tomosynthesis", "MG"
    input_noun, step_noun, result_noun = "volume", "slice", "finding"
    suspicion = "a finding's probability of {} × its detection score."
    options = {"region": None, "stride": 1, **SWITCHES}  # noqa: RUF012 (never changed)
    left_to_model = ("region",)
    tables, by_breast = TABLES, True

    def load(self, setup: Setup, **options: Any) -> DbtModel:
        from radedge.pipelines.dbt.model import DbtModel

        return DbtModel(setup, **options)

    def mode(self, options: Mapping[str, Any]) -> str | None:
        return REGION if options["region"] else None

    def metric(self, output: str) -> Metric:
        """Confidences span many decades, and matter down to a hundredth of the threshold."""
        return Metric(faintest=1e-3 if output.endswith(CONFIDENCE) else None)

    def describe(self, model: DbtModel) -> dict[str, Any]:
        return model.settings.to_dict()

    def in_flight(self, model: DbtModel) -> int:
        """On a GPU, as many volumes again are being hashed or drawn as are in the model."""
        return 2 * model.concurrency if model.target.gpu else 1

    def tensor_model(self) -> type[TensorModel]:
        from radedge.pipelines.dbt.tensors import DbtTensors

        return DbtTensors

    def takes(self, header: Header) -> Role | None:
        """Hologic's private format cannot be read, but it is taken so that a report can say so."""
        from radedge.readers.dicom.placement import Groups, is_single
        from radedge.readers.dicom.tomosynthesis import Kind, kind_of

        kind, dataset = kind_of(header), header.dataset
        if kind is Kind.SLICES:
            return "slice" if is_single(dataset) else "whole"
        if kind is Kind.UNMARKED and Groups(dataset).depth(0) is not None:
            return "slice"
        return "whole" if kind is Kind.HOLOGIC else None

    def sop_classes(self) -> Collection[str]:
        from radedge.readers.dicom.tomosynthesis import SOP_CLASSES

        return SOP_CLASSES

    def discover(
        self, inputs: Sequence[Path], files: Iterable[InputFile], recall: Recall, table: FilePaths | None
    ) -> Iterator[Input | None]:
        for outcome in group_series(inputs, files, lambda: _ResumingGrouper(recall)):
            yield outcome and _input_of(outcome, table)

    def run(
        self, model: DbtModel, jobs: Sequence[Job], writer: Writer, progress: Progress
    ) -> Iterator[list[Line]]:
        for job in jobs:
            try:
                volume = replace(reopen(job.files), laterality=job.laterality, notes=tuple(job.notes))
                result = model(volume, progress, previews=writer.pictures or writer.dicom)
                line = result.to_dict() | _write(writer, job, volume, result, progress)
            except InputError as error:
                line = Unanswered.of(job.source, error).to_dict()
            yield [line]

    def name_lines(self) -> Callable[[Identity, Sequence[Line]], list[Line]]:
        """No two screened volumes share a study and a view, or their boxes would be pooled."""
        seen: Counter[tuple[str, str]] = Counter()

        def named(identity: Identity, lines: Sequence[Line]) -> list[Line]:
            (line,) = lines
            if line["status"] != "ok":
                return [line | identity.names]
            study, view = identity.study or line["source"], identity.view or "unknown"
            seen[study, view] += 1
            repeat = seen[study, view]
            return [line | {"study": study, "view": f"{view}-{repeat}" if repeat > 1 else view}]

        return named

    def summarise(self, lines: Iterable[Line], classes: Sequence[str]) -> Summary:
        (line,) = lines
        findings, pictures = line["findings"], dict(enumerate(line.get("pictures", ())))
        odds = [suspicion(finding["logits"], classes) for finding in findings]
        ranks = [(suspicion_of(each, classes), own) for each, own in zip(findings, odds, strict=True)]
        order = sorted(range(len(findings)), key=ranks.__getitem__, reverse=True)
        labels = Counter(findings[index]["label"] for index in order)
        found = ", ".join(f"{count} {label}" for label, count in sorted(labels.items())) or "no findings"
        best = f" (best score {findings[0]['score']:.2f})" if findings else ""
        rank: tuple[float, float] = max(ranks, default=(0, -math.inf))
        strided = line.get("stride", 1) > 1
        gravity = dict(zip(classes, gravities(classes), strict=True))
        return Summary(
            max(labels, key=lambda label: gravity.get(label, 2), default=found),
            *rank,
            headline=f"{found}{best}  {line['source']}",
            labels=list(labels.items()),
            notes=line.get("notes", ()),
            details={
                "findings": [
                    _card(findings[n], ranks[n][0], pictures.get(n)) for n in order[:_FINDINGS_LISTED]
                ],
                "slices": line["slices"],
                "stride": line["stride"] if strided else None,
                "searched": line.get("searched") if strided else None,
                "region": line.get("region"),
                "truncated": line.get("truncated") or None,
            },
        )


PIPELINE = DbtPipeline()


def _input_of(outcome: Candidate, table: FilePaths | None) -> Input:
    found, files = outcome.found, outcome.members or [outcome.found.path]
    try:
        volume = outcome.volume(table)
    except (InputError, MachineError) as error:
        return replace(Input.unusable(found, files, error, table), disputed=bool(outcome.members))
    return Input(
        files, found.named, None, volume.identity, volume.laterality, volume.notes, sources=volume.files
    )


def _write(writer: Writer, job: Job, volume: Volume, result: Screening, progress: Progress) -> Line:
    """Draws each finding once. A slice with no preview is decoded again, so no volume is held in memory."""
    from radedge.execution.stream import feed

    count = len(result.findings)
    captured = min(count, CAPTURES) if writer.dicom else 0
    by_slice = defaultdict(list)
    for number in range(count if writer.pictures else captured):
        by_slice[result.findings[number].slice].append(number)
    names: dict[int, str] = {}
    captures: dict[int, Image.Image] = {}

    def draw(item: Slice, position: int) -> None:
        pixels = result.previews.get(item.index)
        if pixels is None:
            pixels = np.asarray(Image.fromarray(_shown(item, result)).reduce(reduction(result.shape)))
        for number in by_slice[item.index]:
            picture = draw_finding(pixels, result, number)
            if number < captured:
                captures[number] = picture
            if writer.pictures:
                names[number] = writer.add_picture(job.source, picture, number)
            progress(0)

    keys: Line = {}
    try:
        for _ in feed([volume[index] for index in sorted(by_slice)], draw, DECODERS):
            pass
        if writer.dicom:
            from radedge.pipelines.dbt.dicom import objects

            pictures = [captures[number] for number in range(captured)]
            keys = writer.add_dicom(
                job.source, volume.headers, partial(objects, writer, result, volume, pictures)
            )
    except InputError:
        writer.remove([{"pictures": list(names.values())}])
        raise
    return keys | ({"pictures": [names[number] for number in range(count)]} if writer.pictures else {})


def _shown(item: Slice, result: Screening) -> Pixels:
    """What was set aside stays in the picture, as a clip matters to a reader, but does not darken it."""
    from radedge.pipelines.dbt.tissue import cleaned

    if item.index not in result.cleaned:
        return item.volume.display(item.index)
    values = np.asarray(item)
    return stretch(values, cleaned(values, item.volume.padding).survey.span)


def _card(finding: Line, suspicious: float, picture: str | None) -> list[Any]:
    """A list, since keys would double the page. ``findingCard`` in page.js names the items."""
    reasons = sorted(finding["prototypes"], key=lambda each: -each["similarity"] * each["weight"])[:REASONS]
    logit = dict(zip(finding["probabilities"], finding["logits"], strict=True)).get(finding["label"], 0)
    rest = logit - sum(each["similarity"] * each["weight"] for each in reasons)
    prototypes = [
        [each["id"], each["class"], round(each["similarity"], 3), round(each["weight"], 3)]
        for each in reasons
    ]
    label, place = finding["label"], (finding["slice"], finding["slice_range"], finding["box"])
    numbers = (
        round(value, 4) for value in (finding["probabilities"].get(label, 0), finding["score"], suspicious)
    )
    return [label, *numbers, *place, prototypes, url_of(picture), round(rest, 3)]


class _ResumingGrouper(SeriesGrouper):
    """Leaves finished files unread, unless something near them could change which slices go together."""

    def __init__(self, recall: Recall) -> None:
        super().__init__()
        self._recall, self._any_new = recall, False
        self._passed: list[InputFile] = []
        self._members: Counter[Finished] = Counter()

    def add(self, found: InputFile) -> list[Candidate]:
        if (row := self._recall(found)) is None:
            self._any_new = True
            return self._read(found)
        self._passed.append(found)
        if row.files > 1:
            self._members[row] += 1
        return []

    def close(self) -> Iterator[Candidate]:
        whole = all(count == row.files for row, count in self._members.items())
        if self._groups or not whole or (self._members and self._any_new):
            for found in self._passed:
                self._read(found)
            yield from super().close()

    def _read(self, found: InputFile) -> list[Candidate]:
        try:
            return super().add(found)
        except MachineError as error:
            return [Candidate(found, error)]
