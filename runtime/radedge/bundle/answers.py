"""Known answers: what PyTorch gave on synthetic inputs, which every engine must reproduce.

Engines can be silently wrong, in ways that leave the logits right and the explanation wrong, so
every output is compared. A calibrated variant has its own, from ONNX Runtime.
"""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radedge.bundle.folder import GraphFile, Metric, damaged
from radedge.bundle.manifest import Shape

Tensors = Mapping[str, NDArray[Any]]

SAMPLES = 8191  # Values kept of each output. A prime, so that they drift across rows and channels.

# Limits on the relative L2 error. FP32's is below TF32's error, so it catches a lowered precision.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
# An export is checked with sums in FP32. TensorRT may sum in FP16, which about triples the error.
ENGINE_TOLERANCE = {"fp32": 1e-4, "fp16": 3e-2, "bf16": 3e-2, "int8": 1e-3}
_NOISE = ".noise"


@dataclass(frozen=True)
class KnownAnswers:
    """Row ``i`` of each array belongs to probe ``i``. Outputs are sampled."""

    inputs: Tensors
    outputs: Tensors
    noise: Mapping[str, float] = field(default_factory=dict)
    """By output, how far a right engine may be from a calibrated graph's answers just by rounding."""

    @classmethod
    def record(cls, inputs: Tensors, outputs: Tensors) -> KnownAnswers:
        return cls(inputs, {name: _sample(value) for name, value in outputs.items()})

    def save(self, path: Path) -> None:
        np.savez_compressed(path, allow_pickle=False, **self.inputs, **self.outputs)

    def save_own(self, path: Path) -> None:
        """Without the inputs, which the original model's file has."""
        noise: Tensors = {name + _NOISE: np.array(value) for name, value in self.noise.items()}
        np.savez_compressed(path, allow_pickle=False, **self.outputs, **noise)

    @classmethod
    def load(cls, graph: GraphFile) -> KnownAnswers:
        inputs, names = probes_of(graph.answers, graph.signature.inputs), graph.signature.outputs
        if graph.own_answers is None:
            return cls(inputs, _read(graph.answers, names))
        noise = _read(graph.own_answers, [name + _NOISE for name in names])
        return cls(inputs, _read(graph.own_answers, names), {n: float(noise[n + _NOISE]) for n in names})

    def disagreement(self, run: Callable[[Tensors], Tensors], graph: GraphFile, batch: int = 1) -> str | None:
        """Run every probe, filling every row of the batch. Says what differs, if anything does."""
        probes = len(next(iter(self.inputs.values())))
        for first in range(0, probes, batch):
            rows = np.arange(first, first + batch) % probes
            found = run({name: value[rows] for name, value in self.inputs.items()})
            sampled = {name: _sample(found[name]) for name in self.outputs}
            expected = {name: value[rows] for name, value in self.outputs.items()}
            if cause := compare(
                sampled, expected, graph.arithmetic, graph.metric, ENGINE_TOLERANCE, self.noise
            ):
                return cause
        return None


def compare(
    found: Tensors,
    expected: Tensors,
    precision: str,
    metric_of: Callable[[str], Metric],
    limits: Mapping[str, float] = TOLERANCE,
    noise: Mapping[str, float] | None = None,
) -> str | None:
    """Names the first output that is further from the expected one than this precision allows."""
    for name, value in expected.items():
        if not np.isfinite(found[name]).all():
            return f"{name} is not finite"
        metric = metric_of(name)
        error = error_of(found[name], value, metric)
        limit = max((metric.limits or limits)[precision], (noise or {}).get(name, 0))
        if not error <= limit:
            return f"{name} is off by {error:.2g} of its size, and {precision} allows {limit:.2g}"
    return None


def error_of(found: NDArray[Any], expected: NDArray[Any], metric: Metric) -> float:
    """The relative L2 error of the worst row."""
    wanted = expected.reshape(len(expected), -1).astype(np.float64)
    given = found.reshape(wanted.shape)
    if faintest := metric.faintest:
        wanted, given = np.log(np.abs(wanted) + faintest), np.log(np.abs(given) + faintest)
    # Summed by hand: a BLAS call would leave its threads spinning against the engine's.
    distance = np.square(given - wanted).sum(axis=1)
    return float(np.sqrt(distance / np.maximum(np.square(wanted).sum(axis=1), 1e-60)).max())


def probes_of(path: Path, shapes: Mapping[str, Shape]) -> Tensors:
    """A file's inputs, or their first corner if a shape is smaller. So a small shape needs no file."""
    return {
        name: np.ascontiguousarray(value[(slice(None), *map(slice, shapes[name]))])
        for name, value in _read(path, shapes).items()
    }


def _read(path: Path, names: Iterable[str]) -> Tensors:
    try:
        with np.load(path) as stored:
            return {name: stored[name] for name in names}
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        raise damaged(path, str(error)) from None


def _sample(value: NDArray[Any]) -> NDArray[Any]:
    rows = value.reshape(len(value), -1)
    size = rows.shape[1]
    return rows if size <= SAMPLES else rows[:, np.arange(SAMPLES) * size // SAMPLES]
