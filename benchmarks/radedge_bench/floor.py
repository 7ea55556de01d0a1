"""How fast each engine could be: its operations and bytes, against this machine's measured peak rates."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnx
import torch

from radedge.engines.graphs import StaticGraph
from radedge.engines.torch.program import true_precision
from radedge.execution.tracing import Stage
from radedge_bench.tuned import TYPES

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}


class Cost(NamedTuple):
    operations: int
    """Multiplications and additions in convolutions and matrix products, as the graph is written."""
    weights: int
    ends: int
    """The elements of its inputs and outputs, which are always FP32."""

    def bytes_in(self, precision: str) -> int:
        """The least that must cross memory, if every value in between stayed in a cache."""
        return self.weights * _BYTES[precision] + 4 * self.ends


@cache
def cost_of(path: Path, stage: Stage) -> Cost:
    graph, operations, weights = StaticGraph(onnx.load(path), dict(stage.inputs or ())), 0, set()
    for node in graph.nodes:
        if node.kind in ("Conv", "Gemm", "MatMul"):
            first, second = (graph.shapes[name] for name in node.inputs[:2])
            terms = math.prod(second[1:]) if node.kind == "Conv" else first[-1]
            operations += 2 * terms * math.prod(graph.shapes[node.outputs[0]])
            weights |= graph.constants.keys() & node.inputs
    sizes = (
        sum(math.prod(graph.shapes[n]) for n in names) for names in (weights, graph.inputs + graph.outputs)
    )
    return Cost(operations, *sizes)


def peak_rates(device: str, precisions: Iterable[str]) -> dict[str, float]:
    """Operations a second in large matrix products, and ``bytes`` a second in reading more than any cache."""
    on_gpu = device != "cpu"
    side, large = 4096 if on_gpu else 1024, torch.ones(1 << (28 if on_gpu else 27), device=device)
    rates = {"bytes": large.nbytes / _quickest(large.sum, device)}
    with true_precision():
        for precision in precisions:
            rates[precision] = (
                2 * side**3 / min(_quickest(f, device) for f in _products(side, precision, device))
            )
    return rates


def _products(side: int, precision: str, device: str) -> list[Callable[[], object]]:
    a, b = (4 * torch.randn(2, side, side, device=device)).to(TYPES.get(precision, torch.int8))
    if precision == "int8":
        return [lambda: torch._int_mm(a, b.T)]
    # The same product as a convolution goes to another library, which on AMD's CPUs is far faster.
    image, kernels = a.view(1, 32, -1, side).permute(0, 3, 1, 2), b[:, :, None, None]
    return [lambda: a @ b.T, *[lambda: torch.conv2d(image, kernels)] * (device == "cpu")]


def _quickest(work: Callable[[], object], device: str) -> float:
    repeats, times = 1 if device == "cpu" else 10, list[float]()
    while len(times) < 3 or (len(times) < 50 and sum(times[1:]) < 0.5):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
