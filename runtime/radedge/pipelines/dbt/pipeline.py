"""Tomosynthesis volumes through the detectors and the classifier: their lines, pictures and verdicts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from radedge.bundle.folder import Metric
from radedge.core.classes import gravities, suspicion, weighed
from radedge.core.findings import suspicion_of
from radedge.core.results import Line, Summary, Unanswered
from radedge.core.volumes import Identity
from radedge.errors import InputError, MachineError
from radedge.outputs.writer import Writer
from radedge.pipelines.base import SWITCHES, Finished, Input, Job, Pipeline, Progress, Recall, Role
from radedge.pipelines.dbt.review import details_of, write_files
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
                line = result.to_dict() | write_files(writer, job, volume, result, progress)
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

    def tipping_point(self, lines: Sequence[Line], classes: Sequence[str], least_score: float) -> float:
        listed = (each for line in lines for each in line["findings"] if each["score"] >= least_score)
        odds = (weighed(suspicion(each["logits"], classes), each["score"]) for each in listed)
        return float(max(odds, default=-math.inf))

    def summarise(self, lines: Iterable[Line], classes: Sequence[str]) -> Summary:
        (line,) = lines
        findings = line["findings"]
        odds = [suspicion(finding["logits"], classes) for finding in findings]
        ranks = [(suspicion_of(each, classes), own) for each, own in zip(findings, odds, strict=True)]
        order = sorted(range(len(findings)), key=ranks.__getitem__, reverse=True)
        labels = Counter(findings[index]["label"] for index in order)
        found = ", ".join(f"{count} {label}" for label, count in sorted(labels.items())) or "no findings"
        best = f" (best score {findings[0]['score']:.2f})" if findings else ""
        rank: tuple[float, float] = max(ranks, default=(0, -math.inf))
        gravity = dict(zip(classes, gravities(classes), strict=True))
        return Summary(
            max(labels, key=lambda label: gravity.get(label, 2), default=found),
            *rank,
            headline=f"{found}{best}  {line['source']}",
            labels=list(labels.items()),
            notes=line.get("notes", ()),
            details=details_of(line, order, [each for each, _ in ranks]),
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
