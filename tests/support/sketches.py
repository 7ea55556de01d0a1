"""Small ONNX graphs, and the native engine running them."""

import hashlib
from contextlib import closing, contextmanager

import numpy as np
import onnx
from onnx import helper, numpy_helper

from radedge.bundle import GraphFile
from radedge.bundle.answers import error_of
from radedge.bundle.folder import Metric
from radedge.bundle.manifest import Signature
from radedge.cuda.gpu import Gpu
from radedge.engines.graphs import gpu_model
from radedge.engines.native.compiler import kernels_of
from radedge.engines.native.plan import GpuSpec
from radedge.engines.selection import ENGINES
from radedge.engines.static import StaticGraph
from radedge_calibration.graphs import OrtRunner
from support.places import real_gpu, simulated

ORIN, H100 = GpuSpec((8, 7), 8, 164 << 10), GpuSpec((9, 0), 132, 228 << 10)


@contextmanager
def native_device(name):
    """A real GPU, or the simulator as an Orin or an H100."""
    if name == "gpu":
        yield real_gpu("native")
        return
    with simulated(backwards=True) as device:
        device.capability, device.processors, device.shared_bytes = {"orin": ORIN, "h100": H100}[name]
        yield device


def target_of(device):
    return GpuSpec(device.capability, device.processors, device.shared_bytes)


class Sketch:
    """A graph of one input, ``x``."""

    def __init__(self, *shape):
        self.random = np.random.default_rng(0)
        self.x = self.random.standard_normal(shape, "f4")
        self.nodes, self.stored = [], []

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        results = [f"{kind}{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, results[0], **attributes))
        return results[0] if outputs == 1 else results

    def weights(self, *shape):
        return self.random.standard_normal(shape, "f4") / np.float32(np.prod(shape[1:]) ** 0.5)

    def conv(self, x, filters, channels, side=1, **attributes):
        weights = self.weights(filters, channels, side, side), self.weights(filters)
        return self.op("Conv", x, *weights, **{"pads": [side // 2] * 4, **attributes})

    def silu(self, x):
        return self.op("Mul", x, self.op("Sigmoid", x))

    def rounded(self, x, step):
        grid = np.float32(step), np.int8(0)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def whole(self, weights, steps, axis):
        return self.op("DequantizeLinear", weights, steps, np.zeros(len(steps), "i1"), axis=axis)

    def model(self, *outputs):
        ends = [[helper.make_tensor_value_info(n, 1, None) for n in names] for names in (["x"], outputs)]
        graph = helper.make_graph(self.nodes, "sketch", *ends, self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def _constant(self, value):
        self.stored.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self.stored)}"))
        return self.stored[-1].name


@contextmanager
def engine_of(device, model, x, tmp_path):
    """Gives a function from an input to the outputs, and ONNX Runtime's outputs for ``x``."""
    expected, path = OrtRunner.of(model)({"x": x}), tmp_path / "graph.onnx"
    onnx.save(model, path)
    signature = Signature({"x": x.shape[1:]}, {name: y.shape[1:] for name, y in expected.items()}, "")
    graph = GraphFile("sketch", "any", path, hashlib.sha256(path.read_bytes()).hexdigest(), signature, path)
    with closing(Gpu(device)) as gpu, gpu.in_use():
        buffers = {name: gpu.array(value.shape, "f4") for name, value in {"x": x, **expected}.items()}
        engine = ENGINES["native"].load_on_gpu(graph, buffers, gpu)

        def run(value):
            gpu.write(buffers["x"], value)
            engine()
            return {name: gpu.read(buffers[name]) for name in expected}

        yield run, expected


def check(device, model, x, tmp_path, limit=2e-6):
    with engine_of(device, model, x, tmp_path) as (run, expected):
        for name, found in run(x).items():
            assert error_of(found, expected[name], Metric()) < limit, name


def labels_of(graph, batch=1):
    shapes = {name: (batch, *shape) for name, shape in graph.signature.inputs.items()}
    return [kernel.label for kernel in kernels_of(StaticGraph(gpu_model(graph), shapes), H100)]
