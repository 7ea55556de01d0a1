"""Known answers: what PyTorch gave on synthetic inputs, which every engine must reproduce.

Engines can be silently wrong, in ways that leave the logits right and the explanation wrong, so
every output is compared.
"""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.folder import GraphFile, damaged

Tensors = Mapping[str, NDArray[Any]]

SAMPLES = 8191  # Values kept of each output. A prime, so that they drift across rows and channels.

# Limits on the relative L2 error. FP32's is below TF32's error, so it catches a lowered precision.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
# An export is checked with sums in FP32. TensorRT may sum in FP16, which about triples the error.
ENGINE_TOLERANCE = {"fp32": 1e-4, "fp16": 3e-2}
# A gradient jumps where rounding tips a ReLU or a maximum. A wrong one is off by 1 or more.
GRADIENT_TOLERANCE = {"fp32": 1e-4, "fp16": 0.15}
GRADIENTS = {"word_scores"}
# Confidences span many decades, so their logarithms are compared, down to a hundredth of the threshold.
CONFIDENCE, _FAINT = "_confidence", 1e-3


@dataclass(frozen=True)
class KnownAnswers:
    """Row ``i`` of each array belongs to probe ``i``. Outputs are sampled."""

    inputs: Tensors
    outputs: Tensors

    @classmethod
    def record(cls, inputs: Tensors, outputs: Tensors) -> KnownAnswers:
        return cls(inputs, {name: _sample(value) for name, value in outputs.items()})

    def save(self, path: Path) -> None:
        np.savez_compressed(path, allow_pickle=False, **self.inputs, **self.outputs)

    @classmethod
    def load(cls, graph: GraphFile) -> KnownAnswers:
        try:
            with np.load(graph.answers) as stored:
                inputs = {name: stored[name] for name in graph.signature.inputs}
                outputs = {name: stored[name] for name in graph.signature.outputs}
        except (KeyError, ValueError, zipfile.BadZipFile) as error:
            raise damaged(graph.answers, str(error)) from None
        return cls(inputs, outputs)

    def disagreement(self, run: Callable[[Tensors], Tensors], precision: str, batch: int = 1) -> str | None:
        """Run every probe, filling every row of the batch. Says what differs, if anything does."""
        probes = len(next(iter(self.inputs.values())))
        for first in range(0, probes, batch):
            rows = np.arange(first, first + batch) % probes
            found = run({name: value[rows] for name, value in self.inputs.items()})
            sampled = {name: _sample(found[name]) for name in self.outputs}
            expected = {name: value[rows] for name, value in self.outputs.items()}
            if cause := compare(sampled, expected, precision, ENGINE_TOLERANCE):
                return cause
        return None


def compare(
    found: Tensors, expected: Tensors, precision: str, limits: Mapping[str, float] = TOLERANCE
) -> str | None:
    """Names the first output that is further from the expected one than this precision allows."""
    for name, value in expected.items():
        if not np.isfinite(found[name]).all():
            return f"{name} is not finite"
        wanted = value.reshape(len(value), -1).astype(np.float64)
        given = found[name].reshape(wanted.shape)
        if name.endswith(CONFIDENCE):
            wanted, given = np.log(np.abs(wanted) + _FAINT), np.log(np.abs(given) + _FAINT)
        # Summed by hand: a BLAS call would leave its threads spinning against the engine's.
        distance = np.square(given - wanted).sum(axis=1)
        error = np.sqrt(distance / np.maximum(np.square(wanted).sum(axis=1), 1e-60)).max()
        limit = (GRADIENT_TOLERANCE if name in GRADIENTS else limits)[precision]
        if not error <= limit:
            return f"{name} is off by {error:.2g} of its size, and {precision} allows {limit:g}"
    return None


def _sample(value: NDArray[Any]) -> NDArray[Any]:
    rows = value.reshape(len(value), -1)
    size = rows.shape[1]
    return rows if size <= SAMPLES else rows[:, np.arange(SAMPLES) * size // SAMPLES]
