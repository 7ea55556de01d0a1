"""What each stage is given in the real pipeline, sampled in bounded memory."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping

import numpy as np

from radedge.bundle.answers import CONFIDENCE, Tensors
from radedge.bundle.manifest import Signature

MAX_SAMPLES, MAX_BYTES = 128, 256 << 20  # For each stage.

# Nearly all slices are empty, and ranges taken from those alone would clip a lesion's activations.
_HIT_WEIGHT = 20


class Sampler:
    """An observer for a model with a batch of one. Keeps a weighted random sample of each graph's inputs."""

    def __init__(self, graphs: Mapping[str, Signature], threshold: float) -> None:
        self._graphs, self._threshold = graphs, threshold
        self._random = np.random.default_rng(0)
        self._kept: dict[str, list[tuple[float, int, Tensors]]] = {name: [] for name in graphs}
        self.runs: Counter[str] = Counter()

    def __call__(self, buffers: Tensors) -> None:
        for name, graph in self._graphs.items():
            if buffers.keys() >= graph.tensors.keys():
                self.runs[name] += 1
                hit = name + CONFIDENCE in buffers and buffers[name + CONFIDENCE].max() > self._threshold
                priority = self._random.random() ** (1 / _HIT_WEIGHT if hit else 1)
                inputs, kept = {key: buffers[key].copy() for key in graph.inputs}, self._kept[name]
                heapq.heappush(kept, (priority, self.runs[name], inputs))
                while len(kept) > MAX_SAMPLES or (len(kept) > 1 and _size(kept) > MAX_BYTES):
                    heapq.heappop(kept)

    def of(self, name: str) -> list[Tensors]:
        """In an order whose every beginning is a fair sample too."""
        return [inputs for *_, inputs in sorted(self._kept[name], reverse=True)]


def _size(kept: list[tuple[float, int, Tensors]]) -> int:
    return sum(value.nbytes for *_, inputs in kept for value in inputs.values())
