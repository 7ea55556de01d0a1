"""One run of ``radedge bench``: its inputs, its contenders, and the measurements in order of worth."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from radedge.engines.selection import ENGINES
from radedge.errors import DeviceError, UsageError
from radedge.execution.model import MAX_BATCH
from radedge.pipelines.dbt.model import DbtModel
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.system.cores import usable_cores
from radedge_bench import dbt, radformer
from radedge_bench.contest import Contest
from radedge_bench.floor import peak_rates
from radedge_bench.lineup import OURS, check_terms, headline, lineup
from radedge_bench.machine import machine
from radedge_bench.report import Json, figures
from radedge_bench.seat import Job, Seat

log = logging.getLogger(__name__)

_GPU_TURN = 25  # Frames. Changing process costs a GPU about as much as one.
_GPU_STREAM = 0.5  # Seconds a turn: long beside the time to fill and drain the stream.


@dataclass(frozen=True)
class Options:
    engine: str
    precision: str
    only: str
    skip: str
    start_up: str | None
    runs: int | None
    budget: float | None
    patience: float | None
    batches: Sequence[int]
    nvtx: bool


class Benchmark:
    """It needs the model only while it is made: each contender loads its own."""

    def __init__(self, model: RadFormerModel | DbtModel, inputs: Sequence[Path], options: Options) -> None:
        gpu, self._options, self._bundle, self._chosen = (
            model.target.gpu,
            options,
            model.bundle,
            headline(model),
        )
        entries = lineup(model, options.engine, options.precision)
        _check(model, options)
        for option in ("only", "skip", "start_up"):
            check_terms(entries, f"--{option.replace('_', '-')}", getattr(options, option) or "")
        entries = [
            entry for entry in entries if entry.matches(options.only) and not entry.matches(options.skip)
        ]
        if all(entry.missing for entry in entries):
            raise UsageError("No contender is left that can run here. Change --only or --skip.")
        items: Sequence[Any]
        seat: type[Seat]
        if isinstance(model, DbtModel):
            self._runs, self._turn, seat, unit = options.runs or 3, 1, dbt.DbtSeat, "volume"
            items, self._failures = dbt.usable_volumes(inputs, self._runs)
            search: Json = {"region": model.region, "stride": model.stride}
            facts = search | {"slices": sum(item.slices for item in items)}
        else:
            self._runs, self._turn = options.runs or (500 if gpu else 50), _GPU_TURN if gpu else 1
            items, self._failures = radformer.decoded_frames(model, inputs, self._runs)
            seat, unit, search, facts = radformer.RadFormerSeat, "frame", {}, {}
        if not items:
            wanted = "tomosynthesis DICOM files" if search else "ultrasound images or DICOM files"
            raise UsageError(f"{inputs[0]}: no {unit} to time. Give {wanted}.")
        threads = min(torch.get_num_threads(), usable_cores())  # Physical cores, as OpenVINO takes.
        self._job = Job(model.bundle.path, model.target.device, threads, items, nvtx=options.nvtx, **search)
        self.contest = Contest(seat, self._job, entries, gpu)
        for each in self.contest.contenders:
            if each.entry.kind == OURS:
                variant = model.bundle.manifest.variants[each.entry.precision]
                mode = "region" if self._job.region else None
                each.figures["gate"] = variant.gate_on(each.entry.engine, model.target.hardware, mode)
        self._peaks: dict[str, float] = {}
        self._facts = model.provenance.to_dict() | facts | {"machine": machine(model, threads)}
        self._facts |= {"unit": unit, f"{unit}s": len(items), "runs": self._runs, "complete": False}

    @property
    def failed(self) -> bool:
        """An input, or radedge itself. A peer's failure is only a finding."""
        return self._failures > 0 or any(c.failure and c.entry.kind == OURS for c in self.contest.contenders)

    def run(self, progress: Callable[[Callable[[], Json]], None]) -> Json:
        """``progress`` is offered the report after each step."""
        contest, options, job = self.contest, self._options, self._job

        def done() -> None:
            progress(self.report)

        with closing(contest):
            done()  # A file that cannot be written is found now.
            contest.get_ready(options.patience)
            log.info("Timing %d runs", self._runs)
            contest.race(self._runs, self._turn, options.budget, done)
            contest.settle_reference(len(job.inputs))
            done()
            log.info("Measuring throughput, peak rates and start-up")
            if self._facts["unit"] == "frame":
                batches = sorted({1, *(options.batches or ([8, 32] if job.on_gpu else [8]))})
                frames, seconds = -(-min(self._runs, 16) // 2), _GPU_STREAM if job.on_gpu else 0
                contest.stream(batches, frames, seconds, options.patience)
            for each in contest.present:
                if each.entry == self._chosen and self._facts["unit"] == "volume":
                    each.figures["seconds_alone"] = each.ask("seconds_alone")
            contest.dismiss()
            done()
            terms = f"{OURS}-{self._chosen.engine}" if options.start_up is None else options.start_up
            for each in contest.contenders:
                if each.laps and each.entry.matches(terms):
                    contest.start_afresh(each, options.patience)
                    done()
        ours = {each.entry.precision for each in contest.contenders if each.entry.kind == OURS and each.laps}
        self._peaks, self._facts["complete"] = peak_rates(job.device, sorted(ours)), True
        done()
        return self.report()

    def report(self) -> Json:
        report: Json = self._facts | figures(self.contest, self._bundle, self._chosen, self._peaks)
        batch = self._options.batches[-1] if self._options.batches else 1
        rates = report["contenders"].get(self._chosen.name, {}).get("frames_per_second", {})
        if str(batch) in rates:
            report["stream"] = {"batch": batch, "frames_per_second": rates[str(batch)]}
        return report


def _check(model: RadFormerModel | DbtModel, options: Options) -> None:
    try:
        ENGINES["torch"].describe(model.target.gpu)
    except DeviceError as error:
        raise DeviceError(f"The baseline cannot run on {model.target.device}: {error}") from None
    for batch in options.batches:
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"A batch of {batch} cannot be run. Choose from 1 to {MAX_BATCH}.")
    if options.nvtx and not torch.version.cuda:
        raise UsageError("--nvtx needs a CUDA build of PyTorch. Install one, or use --trace.")
