"""The RadFormer benchmark: from a decoded frame to a result on the host."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from radedge.bundle import Bundle
from radedge.core.frames import Frame
from radedge.core.geometry import Box
from radedge.core.results import Floats
from radedge.errors import BlankFrameError, InputError
from radedge.pipelines.loading import load
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.readers import discover
from radedge_bench.lineup import EAGER, Entry
from radedge_bench.seat import Job, Seat

log = logging.getLogger(__name__)

WORDS = 10
MAX_FRAMES = 64  # Held in memory, decoded.


class Answer(NamedTuple):
    """What two contenders are compared on."""

    logits: Floats
    input_box: Box
    word_ids: list[int]


def decoded_frames(model: RadFormerModel, inputs: Sequence[Path], count: int) -> tuple[list[Frame], int]:
    """The first frames that get a verdict, and how many inputs failed on the way."""
    failures = 0

    def usable() -> Iterator[Frame]:
        nonlocal failures
        for found in discover(inputs):
            try:
                for lazy in found.read():
                    frame = replace(lazy, decode=np.asarray(lazy).view)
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


class RadFormerSeat(Seat):
    def __init__(self, job: Job, entry: Entry) -> None:
        super().__init__(job, entry)
        self.inputs, bundle = job.inputs, Bundle.open(job.bundle)
        self._stream: Callable[[Iterator[list[Frame]], int], Iterator[object]]
        if entry.kind == EAGER:
            from radedge_bench.eager import EagerRadFormer

            self.answer = eager = EagerRadFormer(bundle, job.device)
            self._stream = lambda batches, _: chain.from_iterable(map(eager.batch, batches))
        else:
            model = self.resources.enter_context(load(bundle, **self.placement(bundle), words=WORDS))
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


def _answer(model: RadFormerModel, frame: Frame) -> Answer:
    result = model(frame)
    return Answer(result.logits["fusion"], result.roi.input_box, result.rankings["contribution"].ids.tolist())


def agreement(found: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, float]:
    pairs = list(zip(found, expected, strict=False))
    shared = [len(set(a.word_ids) & set(b.word_ids)) / len(b.word_ids) for a, b in pairs]
    return {
        "same_class": float(np.mean([a.logits.argmax() == b.logits.argmax() for a, b in pairs])),
        "same_box": float(np.mean([a.input_box == b.input_box for a, b in pairs])),
        "shared_words": float(np.mean(shared)),
        "largest_logit_difference": float(np.max([np.abs(a.logits - b.logits) for a, b in pairs])),
    }
