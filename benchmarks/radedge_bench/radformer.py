"""The RadFormer benchmark: from a decoded frame to a result on the host."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from radedge.engines.torch.engine import true_precision
from radedge.errors import InputError
from radedge.frames import Frame
from radedge.radformer.model import RadFormerModel
from radedge.readers import discover
from radedge_bench.eager import Answer, EagerRadFormer
from radedge_bench.machine import machine
from radedge_bench.summary import OURS, summary
from radedge_calibration.timing import interleave

log = logging.getLogger(__name__)

BASELINE = "eager PyTorch"
MAX_FRAMES = 64  # Held in memory, decoded.


def decoded_frames(model: RadFormerModel, inputs: Sequence[Path], count: int) -> tuple[list[Frame], int]:
    """The first frames that get a verdict, and how many inputs failed on the way."""
    failures = 0

    def usable() -> Iterator[Frame]:
        nonlocal failures
        for found in discover(inputs):
            try:
                for lazy in found.read():
                    frame = replace(lazy, decode=np.asarray(lazy).view)
                    model(frame)
                    yield frame
            except InputError as error:
                if not found.excuses(error):
                    failures += 1
                    log.warning("failed: %s", error)

    frames = list(islice(usable(), min(count, MAX_FRAMES)))
    return frames, failures


def benchmark(model: RadFormerModel, frames: Sequence[Frame], *, runs: int, batch: int) -> dict[str, Any]:
    origin, on_gpu = model.provenance, model.place.gpu is not None

    def ours(frame: Frame) -> Answer:
        result = model(frame)
        return Answer(
            result.logits["fusion"], result.roi.input_box, result.rankings["contribution"].ids.tolist()
        )

    contenders: dict[str, Callable[[Frame], Answer]] = {
        BASELINE: EagerRadFormer(model.bundle, origin.device),
        OURS: ours,
    }
    list(model.stream(frames[:1], batch))  # Builds this batch size's engines, or refuses it, at once.
    log.info("Timing %d runs on %d frames", runs, len(frames))
    laps = interleave(contenders, frames, runs=runs, warm_up=10 if on_gpu else 3, pause=0 if on_gpu else 0.02)
    expected = laps[BASELINE].answers[: len(frames)]
    if on_gpu:  # The baseline is timed with PyTorch's default of TF32, which is no reference.
        with true_precision():
            expected = [contenders[BASELINE](frame) for frame in frames]
    return {
        **origin.to_dict(),
        "machine": machine(model),
        "frames": len(frames),
        **summary(laps, BASELINE),
        "agreement": agreement(laps[OURS].answers[: len(frames)], expected),
        "stream": {"batch": batch, "frames_per_second": _throughput(model, frames, runs, batch)},
    }


def agreement(found: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, float]:
    pairs = list(zip(found, expected, strict=True))
    shared = [len(set(a.word_ids) & set(b.word_ids)) / len(b.word_ids) for a, b in pairs]
    return {
        "same_class": float(np.mean([a.logits.argmax() == b.logits.argmax() for a, b in pairs])),
        "same_box": float(np.mean([a.input_box == b.input_box for a, b in pairs])),
        "shared_words": float(np.mean(shared)),
        "largest_logit_difference": max(float(np.abs(a.logits - b.logits).max()) for a, b in pairs),
    }


def lines(report: dict[str, Any]) -> list[str]:
    agreed, stream = report["agreement"], report["stream"]
    return [
        f"Agreement: class {agreed['same_class']:.0%}, box {agreed['same_box']:.0%}, "
        f"top words {agreed['shared_words']:.0%}, logits within {agreed['largest_logit_difference']:.1e}",
        f"stream(), batch {stream['batch']}: {stream['frames_per_second']:.1f} frames a second",
    ]


def _throughput(model: RadFormerModel, frames: Sequence[Frame], runs: int, batch: int) -> float:
    count = -(-runs // batch) * batch
    start = time.perf_counter()
    for _ in model.stream(islice(cycle(frames), count), batch):
        pass
    return count / (time.perf_counter() - start)
