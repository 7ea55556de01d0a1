"""Runs one bundle's jobs on its worker. Each input ends in a result, or in a report of why there is none."""

from __future__ import annotations

import logging
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydicom import dcmread

from radedge.archive.jobs import RunConfig, Worker
from radedge.archive.scheduler import run_with_retry
from radedge.core.results import Line, Provenance, status_of
from radedge.errors import InputError, MachineError
from radedge.node.jobs import Outcome, Report, images_of, is_series, is_upgraded
from radedge.node.spool import Spool
from radedge.outputs.dicom.report import supersede
from radedge.outputs.writer import Writer
from radedge.pipelines.base import SWITCHES, Input, Job
from radedge.readers import InputFile
from radedge.readers.faults import quiet, reading
from radedge.system.files import create

log = logging.getLogger(__name__)

_FAULTS = "failed", "delayed"
_TURNS = 3  # After so many faults of the machine on one job, the destination is told of the delay.
_DELAYED = (
    "the node's machine could not do the work, as when memory runs out. Nothing is known to be wrong with "
    "the image. The node keeps trying."
)
_REPORTED_BEFORE = (
    "An earlier release of radedge has also reported on this series. Its report may cover only some of the "
    "slices, even if it is marked complete."
)


class Analyser:
    """``open_worker`` gives a new worker that has loaded nothing yet."""

    def __init__(self, config: RunConfig, open_worker: Callable[[], Worker], spool: Spool) -> None:
        output = str(spool.scratch / config.command)
        self._usual = self._config = replace(config, output=output, working_folder=str(spool.path))
        self._open_worker, self._worker, self._spool = open_worker, open_worker(), spool
        self._job: Path | None = None
        self._machine_faults: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._totals_logged = 0

    def load(self) -> dict[str, Any]:
        """Call it before ``step``. Gives the model's description."""
        loaded = self._worker.load(self._usual)
        self._usual = self._config = replace(self._usual, options=loaded.options)
        self._origin = Provenance.from_dict(loaded.description)
        return loaded.description

    def step(self) -> bool:
        """Whether there was a job. After an error that is not the job's fault, it waits for another turn."""
        if self._job:
            self._spool.give_back(self._job)
            self._job = None
        self._job = job = self._spool.take(self._config.command)
        if job is None:
            self._log_totals()
            return False
        self._spool.post(job, self._analyse(job))
        self._job = None
        return True

    def close(self) -> None:
        self._worker.close()
        self._log_totals()

    def _analyse(self, job: Path) -> Outcome:
        self._configure(job)
        shutil.rmtree(self._config.output, ignore_errors=True)
        Path(self._config.output).mkdir(mode=0o700)
        outcome = Outcome(self._spool.reports(job.name))
        files = [InputFile(image, False) for image in images_of(job)]
        inputs = self._config.pipeline.discover([job], files, lambda found: None, None)
        for number, item in enumerate(filter(None, inputs)):  # A series may hold several views.
            images = self._spool.digests(item.files)
            if any(_covers(each, images) for each in outcome.reports):
                log.info("%s: these %d images have their report already", job.name, len(images))
            elif item.fault and item.fault.status == "skipped" and is_series(job.name):
                # It is a plain mammogram, unless further slices come.
                log.info("%s: ignored %s", job.name, item.fault.reason.replace(f"{job}/", ""))
            else:
                self._answer(job, number, item, images, outcome)
        if not outcome.postponed:
            del self._machine_faults[job.name]
        return outcome

    def _configure(self, job: Path) -> None:
        """A job that an earlier release accepted is analysed as that release would have done."""
        config = self._usual
        if is_upgraded(job):
            switches = dict.fromkeys(SWITCHES.keys() & config.options.keys(), True)
            config = replace(config, options={**config.options, **switches})
        if config != self._config:
            self._worker.close()
            self._worker, self._config = self._open_worker(), config

    def _answer(self, job: Path, number: int, item: Input, images: dict[str, str], outcome: Outcome) -> None:
        """Adds one input's objects to the outcome."""
        output, lines = Path(self._config.output), self._lines(job, number, item)
        objects = [output / name for name in next(filter(None, (line.get("dicom") for line in lines)), ())]
        status, reason = _status_and_reason(lines)
        if status == "ok":
            log.info("%s: analysed, with %d objects to deliver", job.name, len(objects))
        else:
            log.warning("%s: %s: %s", job.name, status, reason.replace(f"{job}/", ""))
        if status == "failed":
            outcome.failures.append(([file.name for file in item.files], reason))
        outcome.postponed |= status == "delayed"
        if not objects:
            try:
                objects = [output / self._no_result(job, number, item.files, status, reason)]
            except InputError as error:  # Its header was sound when it came, so the spool has been damaged.
                log.error("%s: the destination cannot be told: %s", job.name, error)
                return
        if _make_current(objects[-1], images, status, outcome.reports):
            outcome.objects += objects
            self._totals[status] += 1

    def _lines(self, job: Path, number: int, item: Input) -> list[Line]:
        if item.fault and not item.machine_fault:
            return [item.fault.to_dict()]
        notes = [*item.notes, *[_REPORTED_BEFORE] * self._spool.reported_before_upgrade(job.name)]
        work = Job(number, list(map(str, item.files)), item.laterality, notes)
        try:
            if item.machine_fault:
                raise MachineError(item.machine_fault)
            return run_with_retry(self._worker, self._config, work)
        except MachineError as error:
            self._machine_faults[job.name] += 1
            if self._machine_faults[job.name] < _TURNS:
                raise
            log.warning("%s", error)
            return [{"status": "delayed", "reason": _DELAYED}]

    def _no_result(self, job: Path, number: int, images: Sequence[Path], status: str, reason: str) -> str:
        """Writes the report, and gives its name in the output folder."""
        files = list(map(str, images))
        in_job = rf"{re.escape(str(job))}/\w+\.dcm"
        reason = re.sub(in_job, lambda path: path[0] if path[0] in files else "another instance", reason)
        writer = Writer(Path(self._config.output), {files[0]: number}, settings=self._config.options)
        with reading(files[0]):  # No header, however odd, may stop the node.
            keys = writer.add_no_result(files, self._origin, status, reason)
        if not keys["dicom"]:
            raise InputError(keys["no_dicom"])
        return str(keys["dicom"][0])

    def _log_totals(self) -> None:
        if self._totals_logged < self._totals.total():
            self._totals_logged = self._totals.total()
            counts = ", ".join(f"{count} {status}" for status, count in sorted(self._totals.items()))
            log.info("Reports on %s since the start: %s", self._config.pipeline.images, counts)


def _status_and_reason(lines: Sequence[Line]) -> tuple[str, str]:
    """A clip with some frames that failed is ``ok``, as its report says so."""
    if answered := [line for line in lines if line["status"] == "ok"]:
        if any(line.get("dicom") for line in answered):
            return "ok", ""
        return "failed", answered[0].get("no_dicom", "its pipeline writes no DICOM objects.")
    status = status_of(lines) if lines[1:] else lines[0]["status"]
    return status, next(line["reason"] for line in lines if line["status"] == status)


def _covers(report: Report, images: dict[str, str]) -> bool:
    """Whether analysing these images could add nothing. All that was declined gets another try."""
    if report.status == "declined":
        return images.items() < report.images.items()
    return report.status == "ok" and images.items() <= report.images.items()


def _make_current(path: Path, images: dict[str, str], status: str, reports: list[Report]) -> bool:
    """Puts a report among ``reports``, in place of those that it covers. False if it is there already.

    A failure replaces no result: what was found in some slices stands until the whole has been analysed.
    """
    with quiet:
        report = dcmread(path)
        content = report.SOPInstanceUID
        if any(each.content == content for each in reports):
            return False
        replaced = [
            each
            for each in reports
            if each.images.keys() <= images.keys() and (status not in _FAULTS or each.status in _FAULTS)
        ]
        if replaced:
            supersede(report, [(each.series_uid, each.uid) for each in replaced])
            with create(path) as file:
                report.save_as(file, enforce_file_format=True)
        current = Report(report.SeriesInstanceUID, report.SOPInstanceUID, content, images, status)
    reports[:] = [*(each for each in reports if each not in replaced), current]
    return True
