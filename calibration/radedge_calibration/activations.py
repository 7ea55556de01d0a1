"""What a graph's activations are like on calibration's inputs, and the range to keep of each."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from radedge.bundle.answers import Tensors
from radedge.cli.terminal import counter
from radedge.engines.graphs import Index
from radedge_calibration.graphs import OrtRunner, attribute, with_outputs

METHODS = ("mse", "minmax", "percentile", "entropy")

_VALUES = 1 << 19  # Kept of each tensor, for the methods that need a histogram.
_PERCENTILE = 99.999
_BINS = {"percentile": 2048, "entropy": 1024}
# A clipped peak costs more than its square says: errors of rounding cancel as cells are pooled, and those of
# clipping do not. Measured, the factor is this share of the cells in a network's smallest map.
_CLIPPING = 1 / 3

_PATCHES, _LEAST_PATCHES = 3, 4096  # Kept of a convolution's input: for each weight of a filter, and in all.
_COMPACT = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


class Activations:
    """One pass over the samples. It keeps a bounded summary of ``tensors``, and of what ``convs`` read."""

    def __init__(
        self,
        model: onnx.ModelProto,
        tensors: Sequence[str],
        convs: Sequence[NodeProto],
        samples: Sequence[Tensors],
        method: str,
    ) -> None:
        self._method, self._share, self._random = method, 1 / len(samples), np.random.default_rng(0)
        self._peaks: dict[str, list[NDArray[Any]]] = defaultdict(list)  # By sample and channel.
        self._pixels: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self._patches: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self._counts: dict[str, float] = defaultdict(float)  # Of values that are not zero, which is exact.
        self._cells = math.inf
        self.means: dict[str, Any] = defaultdict(float)
        """By tensor and channel."""
        stored, run = Index(model).stored, OrtRunner(with_outputs(model, tensors))
        with counter(f"of {len(samples)} for their activations") as advance:
            for inputs in samples:
                found = run(inputs)
                for name in tensors:
                    self._note(name, found[name][0])
                for conv in convs:
                    patches = self._cut(conv, tuple(stored[conv.input[1]].dims), found[conv.input[0]][0])
                    self._patches[conv.output[0]].append(patches.astype(_COMPACT))
                del found
                advance(1)

    def peaks(self, name: str) -> NDArray[np.float32]:
        """Each channel's largest magnitude."""
        return np.asarray(np.max(self._peaks[name], axis=0))

    def take_patches(self, conv: NodeProto) -> NDArray[np.float32]:
        """A row for each place of the window, ordered as a filter is. They are given only once."""
        return np.concatenate(self._patches.pop(conv.output[0])).astype(np.float32)

    def range_of(self, name: str, gains: NDArray[np.float32], top: int) -> float:
        """The largest magnitude to keep, once channels have their ``gains``, in ``top`` steps."""
        peaks = np.ravel(self._peaks[name] * gains).astype(np.float64)
        largest = float(peaks.max())
        if self._method == "minmax" or not largest:
            return largest
        if self._method == "mse":
            options = largest * np.linspace(1, 0.2, 41)
            peaks = peaks[peaks > options[-1]]
            clipping = np.array([np.square(np.maximum(peaks - each, 0)).sum() for each in options])
            rounding = self._counts[name] * np.square(options / top) / 12
            return float(options[np.argmin(max(_CLIPPING * self._cells, 1) * clipping + rounding)])
        values = np.ravel(np.concatenate(self._pixels[name]) * gains)
        values = values[values != 0]  # Its spike would decide the entropy.
        calibrate = import_module("onnxruntime.quantization.calibrate")  # Its telemetry is off by now.
        collector = calibrate.HistogramCollector(
            self._method, True, _BINS[self._method], 254, _PERCENTILE, "same"
        )
        with redirect_stdout(io.StringIO()):
            collector.collect({name: np.append(values, np.array([-largest, largest], np.float32))})
            low, high, *_ = collector.compute_collection_result()[name]
        return max(-float(low), float(high)) or largest

    def _note(self, name: str, value: NDArray[np.float32]) -> None:
        planes = value.reshape(len(value), -1)
        self._cells = min(self._cells, planes.shape[1])
        self._peaks[name].append(np.maximum(planes.max(axis=1), -planes.min(axis=1)))
        self.means[name] += self._share * planes.mean(axis=1).astype(np.float64)
        self._counts[name] += np.count_nonzero(planes != 0)
        if self._method in _BINS:
            self._pixels[name].append(planes.T[self._places(planes.shape[1], _VALUES / len(planes))])

    def _cut(self, conv: NodeProto, shape: tuple[int, ...], value: NDArray[np.float32]) -> NDArray[Any]:
        top, left, bottom, right = pads = attribute(conv, "pads", [0] * 4)
        padded = np.pad(value, ((0, 0), (top, bottom), (left, right))) if any(pads) else value
        (down, across), gaps = (attribute(conv, name, [1, 1]) for name in ("strides", "dilations"))
        reach = tuple((side - 1) * gap + 1 for side, gap in zip(shape[2:], gaps, strict=True))
        windows = sliding_window_view(padded, (len(padded), *reach))[0, ::down, ::across]
        rows, columns = windows.shape[:2]
        places = self._places(rows * columns, max(_PATCHES * math.prod(shape[1:]), _LEAST_PATCHES))
        return windows[np.divmod(places, columns)][..., :: gaps[0], :: gaps[1]].reshape(len(places), -1)

    def _places(self, size: int, wanted: float) -> NDArray[np.int64]:
        """One sample's share of those ``wanted`` in all."""
        return np.sort(self._random.choice(size, min(math.ceil(wanted * self._share), size), replace=False))
