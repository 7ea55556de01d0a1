"""One graph of a bundle: what it is given, what its layers cost, and what lowering them does."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from radedge.bundle import GraphFile
from radedge.bundle.answers import CONFIDENCE, KnownAnswers, Tensors, compare
from radedge.engines.graphs import Index, halvable, layer_of, to_half, widened
from radedge_calibration.graphs import stored_in_half, with_outputs
from radedge_calibration.headroom import Peaks, near_overflow
from radedge_calibration.int8 import Activations, to_int8
from radedge_calibration.placement import Placement, quantisable
from radedge_calibration.ranges import METHODS, Statistics
from radedge_calibration.reference import ReferenceRunner

log = logging.getLogger(__name__)

# Measured on a CPU: reading a weight from memory takes as long as this many multiplications.
_READ = 15
# A comparison runs as many samples as this many multiplications allow, from 2 to 16.
_BUDGET = 5e10
_BEST_CELLS = 20


class Stage:
    def __init__(
        self, graph: GraphFile, precision: str, samples: Sequence[Tensors], peaks: Peaks | None = None
    ) -> None:
        self.name, self._precision, self._samples = graph.name, precision, samples
        self._answers = KnownAnswers.load(graph)
        model = onnx.load(graph.path, load_external_data=False)
        self._was_half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer)
        self._model = widened(model)
        self._index = index = Index(self._model)
        lowerable = quantisable(index) if precision == "int8" else halvable(index, precision)
        self.layers = list(dict.fromkeys(map(layer_of, lowerable))) if samples else []
        """Those that may have the lower precision, in order."""
        self.near_overflow = near_overflow(index, peaks or {})
        """Those whose activations come too near FP16's limit."""
        self.method: str | None = None
        self._seen = Activations({}, {})

    @cached_property
    def work(self) -> dict[str, float]:
        """Multiplications by layer, for every layer that has weights."""
        stored = self._index.stored
        nodes = [n for n in self._index.nodes if n.op_type in ("Conv", "MatMul") and n.input[1] in stored]
        if not self._samples:
            return dict.fromkeys(map(layer_of, nodes), 0.0)
        found = ReferenceRunner(with_outputs(self._model, [node.output[0] for node in nodes]))(
            self._samples[0]
        )
        work: Counter[str] = Counter()
        for node in nodes:
            shape = stored[node.input[1]].dims
            uses = found[node.output[0]].size // shape[0] if node.op_type == "Conv" else _READ
            work[layer_of(node)] += uses * math.prod(shape)
        return dict(work)

    def calibrate(self, method: str) -> None:
        """Finds the ranges for INT8. ``auto`` takes the method that moves this stage's outputs least."""
        if self._precision != "int8" or not (tensors := Placement(self._index, self.layers).tensors):
            return
        log.info("Calibrating %s on %d inputs", self.name, len(self._samples))
        statistics = Statistics(self._model, tensors, self._samples)
        options = {name: statistics.activations(name) for name in METHODS if method in (name, "auto")}

        def error(name: str) -> float:
            return self._error(to_int8(self._model, self.layers, options[name]))

        self.method = min(options, key=error) if method == "auto" else method
        self._seen = options[self.method]

    def lowered(self, layers: Collection[str]) -> onnx.ModelProto:
        if self._precision == "int8":
            model = to_int8(self._model, layers, self._seen)
        else:
            model = to_half(self._model, self._precision, layers)
        return stored_in_half(model) if self._was_half else model

    def shares_file(self, layers: Collection[str]) -> bool:
        """Whether FP32's file, narrowed on loading, can serve for these layers, with FP32's known answers."""
        if not (self._precision == "fp16" and self._was_half and set(layers) == set(self.layers)):
            return False
        inputs, run = self._answers.inputs, ReferenceRunner.of(to_half(self._model, "fp16"))
        return not compare(KnownAnswers.record(inputs, run(inputs)).outputs, self._answers.outputs, "fp16")

    def describe(self, lowered: Collection[str]) -> dict[str, Any]:
        """For the manifest."""
        return {
            "method": self.method,
            "layers": len(self.work),
            "share": sum(self.work[layer] for layer in lowered) / (sum(self.work.values()) or 1.0),
            "raised": [layer for layer in self.layers if layer not in lowered],
            "always_float": [layer for layer in self.work if layer not in self.layers],
            "near_overflow": bool(self.near_overflow),
        }

    @cached_property
    def sensitivity(self) -> dict[str, float]:
        """Each layer's share of the squared error that the layers cause when lowered one at a time."""
        log.info("Measuring how sensitive each of the %d layers of %s is", len(self.layers), self.name)
        errors = {layer: min(self._error(self.lowered([layer])), 1e6) for layer in self.layers}
        total = sum(errors.values()) or 1.0
        return {layer: error / total for layer, error in errors.items()}

    @cached_property
    def _expected(self) -> list[Tensors]:
        count = int(np.clip(_BUDGET / sum(self.work.values()), 2, 16))
        return list(map(ReferenceRunner.of(self._model), self._samples[:count]))

    def _error(self, model: onnx.ModelProto) -> float:
        run = ReferenceRunner.of(model)
        if self._precision == "fp16" and not all(
            np.isfinite(x).all() for x in run(self._answers.inputs).values()
        ):
            return math.inf
        with np.errstate(all="ignore"):
            errors = [
                self._distance(run(inputs), expected)
                for inputs, expected in zip(self._samples, self._expected, strict=False)
            ]
        return float(np.nan_to_num(np.mean(errors), nan=math.inf))

    def _distance(self, found: Tensors, expected: Tensors) -> float:
        """Squared, and relative to each output's own spread."""
        if (scores := self.name + CONFIDENCE) not in expected:
            return sum(
                float(np.square(found[name] - value).mean() / (value.var() + 1e-20))
                for name, value in expected.items()
            )
        # Of a detector's cells, only the best are ever read.
        cells, boxes = np.argsort(expected[scores][0])[-_BEST_CELLS:], f"{self.name}_boxes"
        box = expected[boxes][0][:, cells]
        moved = (found[boxes][0][:, cells] - box) / (np.abs(box[2:]).mean(axis=0) + 1)
        return float(np.square(moved).mean() + np.square(found[scores] - expected[scores])[0, cells].mean())
