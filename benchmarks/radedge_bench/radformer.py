"""The RadFormer benchmark: from a decoded frame to a result on the host."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from radedge.bundle import Bundle
from radedge.core.frames import Frame
from radedge.core.geometry import Box
from radedge.core.results import Floats
from radedge.errors import BlankFrameError, InputError
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.readers import discover
from radedge_bench.contender import (
    EAGER,
    Contender,
    Job,
    Json,
    Program,
    Workload,
)

log = logging.getLogger(__name__)

WORDS = 10
MAX_FRAMES = 64  # Held in memory, decoded.


class Answer(NamedTuple):
    """What two contenders are compared on."""

    logits: Floats
    input_box: Box
    word_ids: list[int]


class RadFormerProgram(Program):
    def __init__(self, job: Job, contender: Contender) -> None:
        super().__init__(job, contender)
        self.inputs, bundle = job.inputs, Bundle.open(job.bundle)
        self._stream: Callable[[Iterator[list[Frame]], int], Iterator[object]]
        if contender.kind == EAGER:
            from radedge_bench.eager import EagerRadFormer

            eager = EagerRadFormer(bundle, job.device, WORDS)
            self.answer = lambda frame: Answer(*eager.batch([frame])[0])
            self._stream = lambda batches, _: chain.from_iterable(map(eager.batch, batches))
        else:
            model = self.load(bundle)
            self.answer = lambda frame: _answer(model, frame)
            self._stream = lambda batches, size: model.stream(chain.from_iterable(batches), size)

    def first_result(self) -> None:
        self.answer(self.inputs[0])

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
    charted = "Same as FP32:\nclass · box · words", 3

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

    def agreement(self, found: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, float]:
        pairs = list(zip(found, expected, strict=False))
        shared = [len(set(a.word_ids) & set(b.word_ids)) / len(b.word_ids) for a, b in pairs]
        return {
            "same_class": float(np.mean([a.logits.argmax() == b.logits.argmax() for a, b in pairs])),
            "same_box": float(np.mean([a.input_box == b.input_box for a, b in pairs])),
            "shared_words": float(np.mean(shared)),
            "largest_logit_difference": float(np.max([np.abs(a.logits - b.logits) for a, b in pairs])),
        }

    def agreement_cells(self, agreed: Json) -> dict[str, str]:
        keys = {"same class": "same_class", "box": "same_box", "words": "shared_words"}
        return {heading: f"{agreed[key]:.0%}" for heading, key in keys.items()}


def _answer(model: RadFormerModel, frame: Frame) -> Answer:
    result = model(frame)
    return Answer(result.logits["fusion"], result.roi.input_box, result.rankings["contribution"].ids.tolist())
