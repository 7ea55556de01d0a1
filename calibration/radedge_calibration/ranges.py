"""Activations' ranges, by ONNX Runtime's calibration methods.

Its calibrators hold every activation of every input until the end, or else grow their histograms
without limit. So their collector is given one bounded sample of each tensor, with its true extremes.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from radedge.bundle.answers import Tensors
from radedge_calibration.graphs import with_outputs
from radedge_calibration.int8 import Activations
from radedge_calibration.reference import ReferenceRunner

METHODS = ("minmax", "percentile", "entropy")

_VALUES = 1 << 19  # Kept of each tensor.
_PERCENTILE = 99.999
_BINS = {"percentile": 2048, "entropy": 1024}


class Statistics:
    def __init__(self, model: onnx.ModelProto, tensors: Sequence[str], samples: Sequence[Tensors]) -> None:
        self._largest = dict.fromkeys(tensors, 0.0)
        self._means: dict[str, Any] = dict.fromkeys(tensors, 0.0)
        self._values: dict[str, list[NDArray[Any]]] = {name: [] for name in tensors}
        if not tensors:
            return
        run, random = ReferenceRunner(with_outputs(model, tensors)), np.random.default_rng(0)
        for inputs in samples:
            found = run(inputs)
            for name in tensors:
                value = found[name]
                self._largest[name] = max(self._largest[name], float(value.max()), -float(value.min()))
                self._means[name] += value.mean(axis=(0, 2, 3)).astype(np.float64) / len(samples)
                count = _VALUES // len(samples)
                places = random.integers(value.size, size=count) if value.size > count else slice(None)
                self._values[name].append(value.ravel()[places].copy())
            del found

    def activations(self, method: str) -> Activations:
        ranges = (
            self._largest
            if method == "minmax"
            else {name: self._range(name, method) for name in self._largest}
        )
        return Activations(ranges, self._means)

    def _range(self, name: str, method: str) -> float:
        values, largest = np.concatenate(self._values[name]), self._largest[name]
        values = values[values != 0]  # Zero is exact at any scale, and its spike would decide the entropy.
        if not len(values):
            return largest
        calibrate = import_module("onnxruntime.quantization.calibrate")  # The runner has silenced it.
        collector = calibrate.HistogramCollector(method, True, _BINS[method], 254, _PERCENTILE, "same")
        with redirect_stdout(io.StringIO()):
            collector.collect({name: np.append(values, np.array([-largest, largest], np.float32))})
            low, high, *_ = collector.compute_collection_result()[name]
        return max(-float(low), float(high)) or largest
