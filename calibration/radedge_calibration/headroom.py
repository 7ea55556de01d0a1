"""How near a graph's activations come to FP16's largest number.

An overflow need not show in the outputs: TensorRT's Clip and Min drop NaN, and so may its ReLU. So a
variant must stay well clear of one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from radedge.bundle import Bundle
from radedge.bundle.answers import Tensors
from radedge.bundle.manifest import FP16_MAX
from radedge.engines.graphs import EQUALISED, Index, gpu_model, layer_of, to_half
from radedge_calibration.graphs import OrtRunner, only_for, with_outputs

Peaks = Mapping[str, float]  # By tensor, the largest magnitude.

_LARGEST = float(np.finfo(np.float32).max)
HEADROOM = 4  # For inputs that the gate did not see, and for partial sums, which TensorRT may keep in FP16.


class PeakMeter:
    """An observer. It works out some of FP32's ``tensors``, by stage, and notes the peak of each."""

    def __init__(self, bundle: Bundle, tensors: Mapping[str, Collection[str]]) -> None:
        self._signatures = bundle.manifest.graphs
        self._graphs = {
            name: _PeakGraph(gpu_model(graph), tensors[name])
            for name, graph in bundle.graphs("fp32").items()
            if name in tensors
        }

    def __call__(self, buffers: Tensors) -> None:
        for name, graph in self._graphs.items():
            if buffers.keys() >= (signature := self._signatures[name]).tensors.keys():
                graph({key: buffers[key] for key in signature.inputs})

    @property
    def headroom(self) -> int:
        """How many times the largest of them fits into FP16's range."""
        return int(
            FP16_MAX / max([1.0, *(peak for each in self._graphs.values() for peak in each.peaks.values())])
        )


class _PeakGraph:
    def __init__(self, model: onnx.ModelProto, tensors: Collection[str]) -> None:
        index = Index(model)
        self.peaks = {name: 0.0 for name in tensors if name in index.maker or name in index.inputs}
        ends = [
            helper.make_node(f"Reduce{end}", [name], [f"{name}/{end}"], keepdims=0)
            for name in self.peaks
            for end in ("Max", "Min")
        ]
        model = only_for(model, self.peaks)
        del model.graph.output[:]
        model.graph.node.extend(ends)
        self._run = OrtRunner(with_outputs(model, [node.output[0] for node in ends]))

    def __call__(self, inputs: Tensors) -> None:
        for end, value in self._run(inputs).items():
            name = end.rpartition("/")[0]
            self.peaks[name] = max(self.peaks[name], min(abs(float(value)), _LARGEST))


def peaks_of(model: onnx.ModelProto, samples: Sequence[Tensors]) -> Peaks:
    """Of each tensor of an FP32 graph that could be in FP16."""
    graph = _PeakGraph(model, fp16_tensors(to_half(model, "fp16")))
    for inputs in samples:
        graph(inputs)
    return graph.peaks


def fp16_tensors(model: onnx.ModelProto) -> list[str]:
    """The activations that ``to_half`` has put in FP16, by their names in the FP32 graph."""
    outputs = (name for node in model.graph.node for name in node.output)
    return [name.removesuffix(".fp16").removesuffix(EQUALISED) for name in outputs if name.endswith(".fp16")]


def in_fp16(bundle: Bundle, precision: str) -> dict[str, list[str]]:
    """By stage, the activations that a GPU holds in FP16. Stages that have none are left out."""
    graphs = bundle.graphs(precision).values()
    return {graph.name: fp16_tensors(gpu_model(graph)) for graph in graphs if graph.arithmetic == "fp16"}


def near_overflow(index: Index, peaks: Peaks) -> set[str]:
    """The layers to keep in FP32, so that the gate's own cases, which differ, find headroom too."""
    layers = set()
    for name in (name for name, peak in peaks.items() if 2 * HEADROOM * peak > FP16_MAX):
        layers |= {layer_of(node) for node in index.readers[name] if index.is_weighted(node)}
        # A step between layers is in FP16 only if all its inputs are, so raising the last of them is enough.
        node = index.maker.get(name)
        while node is not None and not index.is_weighted(node):
            node = index.maker.get(max(node.input, key=lambda each: index.order.get(each, -1), default=""))
        if node is not None:
            layers.add(layer_of(node))
    return layers
