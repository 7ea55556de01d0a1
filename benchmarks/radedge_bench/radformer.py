"""The RadFormer benchmark: from a decoded frame to a result on the host."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np

from radedge.bundle import Bundle
from radedge.core.frames import Frame
from radedge.core.results import Classification
from radedge.errors import BlankFrameError, InputError
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.readers import discover
from radedge_bench.contender import EAGER, Contender, Job, Json, Program, Run, Workload

log = logging.getLogger(__name__)

WORDS = 10
MAX_FRAMES = 64  # Held in memory, decoded.


class RadFormerProgram(Program):
    def __init__(self, job: Job, contender: Contender) -> None:
        super().__init__(job, contender)
        self.inputs, bundle = job.inputs, Bundle.open(job.bundle)
        self._stream: Callable[[Iterator[list[Frame]], int], Iterator[object]]
        if contender.kind == EAGER:
            from radedge_bench.eager import EagerRadFormer

            eager = EagerRadFormer(bundle, job.device, WORDS)
            self.answer = lambda frame: eager.batch([frame])[0]
            self._stream = lambda batches, _: chain.from_iterable(map(eager.batch, batches))
        else:
            self.answer = model = self.load(bundle)
            self._stream = lambda batches, size: model.stream(chain.from_iterable(batches), size)

    def first_result(self) -> None:
        self.attempt(self.inputs[0])

    def warm_up(self) -> None:
        self.turn(range(10 if self.job.on_gpu else 3), 0, traced=False)

    def stream(self, batch: int, least: int, seconds: float) -> tuple[int, float]:
        """Whole batches, for at least so many frames and so long. Gives the frames and their seconds."""
        frames, start = cycle(self.inputs), time.perf_counter()

        def batches() -> Iterator[list[Frame]]:
            sent = 0
            while sent < least or time.perf_counter() - start < seconds:
                sent += batch
                yield list(islice(frames, batch))

        return sum(1 for _ in self._stream(batches(), batch)), time.perf_counter() - start


class Ultrasound(Workload):
    program, unit, wanted = RadFormerProgram, "frame", "ultrasound images or DICOM files"
    runs, streams = (50, 500), True
    gpu_turn = 25  # Changing process costs a GPU about as much as one frame.
    title, time_unit = "Ultrasound, frame to explanation", ("ms", 1.0)
    agreement_columns: Mapping[str, str] = {
        "same_class": "the share of frames with the same class",
        "probability_shift": "the 95th percentile of the largest change in a frame's probabilities",
        "roi_iou": "the mean overlap (IoU) of the regions of interest",
        "word_overlap": "the mean share of the top ten words that both have",
    }

    def inputs(self, model: RadFormerModel, paths: Sequence[Path], count: int) -> tuple[list[Frame], int]:
        """The first frames that get a verdict, and how many inputs failed on the way."""
        failures = 0

        def usable() -> Iterator[Frame]:
            nonlocal failures
            for found in discover(paths):
                try:
                    for lazy in found.read():
                        # A plain frame, since a reader's own cannot be sent to another process.
                        frame = Frame(lazy.source, lazy.index, np.asarray(lazy).view, lazy.region)
                        try:
                            model(frame)
                        except BlankFrameError as error:
                            log.info("skipped: %s", error)
                        else:
                            yield frame
                except InputError as error:
                    if not found.is_skipped(error):
                        failures += 1
                        log.warning("failed: %s", error)

        frames = list(islice(usable(), min(count, MAX_FRAMES)))
        return frames, failures

    def options(self, model: RadFormerModel) -> Json:
        return {"words": WORDS}

    def figures(self, runs: Sequence[Run]) -> Json:
        results: list[Classification] = [run.answer for run in runs if run.answer]
        if not results:
            return {}
        return {
            "second_looks": float(np.mean([bool(result.second_look) for result in results])),
            "windows_a_frame": float(np.mean([max(len(result.windows), 1) for result in results])),
        }

    def agreement(
        self, bundle: Bundle, found: Sequence[Classification], expected: Sequence[Classification]
    ) -> Mapping[str, float | None]:
        from radedge_calibration.cases import Case
        from radedge_calibration.ultrasound import Outcome, UltrasoundComparator

        old, new = ([Outcome.of(result, 0) for result in side] for side in (expected, found))
        return UltrasoundComparator(bundle).compare([Case(None, "")] * len(old), old, new).values
