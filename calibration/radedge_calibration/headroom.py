"""How near a graph's activations come to FP16's largest number.

An overflow need not show in the outputs: TensorRT's Clip and Min drop NaN, and so may its ReLU. So a
variant must stay well clear of one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from radedge.bundle import Bundle, GraphFile
from radedge.bundle.manifest import FP16_MAX
from radedge.engines.base import Engine, Executable, HostBuffers
from radedge.engines.graphs import EQUALISED, Index, gpu_model, layer_of, to_half
from radedge_calibration.graphs import OrtRunner, with_outputs

Peaks = Mapping[str, float]  # By tensor, the largest magnitude.

HEADROOM = 4  # For inputs that the gate did not see, and for partial sums, which TensorRT may keep in FP16.


class PeakMeter(Engine):
    """An engine that runs FP32 graphs, and notes the peak of each tensor that could be in FP16."""

    name, on_cpu, verified = "onnxruntime", True, False

    def __init__(self) -> None:
        self.peaks: dict[str, dict[str, float]] = defaultdict(dict)
        """By stage."""

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        model, peaks = gpu_model(graph), self.peaks[graph.name]
        ends = {name: (f"{name}.most", f"{name}.least") for name in fp16_tensors(to_half(model, "fp16"))}
        for name, (most, least) in ends.items():
            model.graph.node.append(helper.make_node("ReduceMax", [name], [most], keepdims=0))
            model.graph.node.append(helper.make_node("ReduceMin", [name], [least], keepdims=0))
        runner = OrtRunner(with_outputs(model, [end for pair in ends.values() for end in pair]))

        def run() -> None:
            found = runner({name: buffers[name] for name in graph.signature.inputs})
            for name in graph.signature.outputs:
                buffers[name][...] = found[name]
            for name, (most, least) in ends.items():
                peaks[name] = max(peaks.get(name, 0.0), float(found[most]), -float(found[least]))

        return Executable(run)


def fp16_tensors(model: onnx.ModelProto) -> list[str]:
    """The activations that ``to_half`` has put in FP16, by their names in the FP32 graph."""
    outputs = (name for node in model.graph.node for name in node.output)
    return [name.removesuffix(".fp16").removesuffix(EQUALISED) for name in outputs if name.endswith(".fp16")]


def in_fp16(bundle: Bundle, precision: str) -> dict[str, list[str]]:
    """By stage, the activations that a GPU holds in FP16. Stages that have none are left out."""
    graphs = bundle.graphs(precision).values()
    return {graph.name: fp16_tensors(gpu_model(graph)) for graph in graphs if graph.arithmetic == "fp16"}


def headroom_of(tensors: Mapping[str, list[str]], peaks: Mapping[str, Peaks]) -> int:
    """How many times the largest of these activations fits into FP16's range."""
    seen = [peaks[stage].get(name, 0.0) for stage, names in tensors.items() for name in names]
    return int(FP16_MAX / np.max(seen, initial=1.0))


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
