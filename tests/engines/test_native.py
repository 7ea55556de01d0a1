"""The native engine's compiler and kernels, on the simulator and on a GPU."""

import hashlib
from contextlib import closing, contextmanager

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import radedge
from radedge.bundle import Bundle, GraphFile
from radedge.bundle.answers import error_of
from radedge.bundle.manifest import Signature
from radedge.cuda.gpu import Gpu
from radedge.engines import cuda_engine
from radedge.engines.graphs import gpu_model, to_half
from radedge.engines.native import compiler, convolution
from radedge.engines.static import StaticGraph
from radedge.errors import DeviceError
from radedge_calibration.reference import ReferenceRunner
from support.models import assert_same, scan
from support.places import on_gpu, real_gpu, simulated


@pytest.fixture(params=["simulator", *on_gpu("gpu")])
def device(request):
    if request.param == "gpu":
        yield real_gpu("native")
    else:
        with simulated(backwards=True) as device:
            yield device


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
    expected, path = ReferenceRunner.of(model)({"x": x}), tmp_path / "graph.onnx"
    onnx.save(model, path)
    signature = Signature({"x": x.shape[1:]}, {name: y.shape[1:] for name, y in expected.items()}, "")
    graph = GraphFile("sketch", "any", path, hashlib.sha256(path.read_bytes()).hexdigest(), signature, path)
    with closing(Gpu(device)) as gpu, gpu.in_use():
        buffers = {name: gpu.array(value.shape, "f4") for name, value in {"x": x, **expected}.items()}
        engine = cuda_engine("native", graph, buffers, gpu)

        def run(value):
            gpu.write(buffers["x"], value)
            engine()
            return {name: gpu.read(buffers[name]) for name in expected}

        yield run, expected


def check(device, model, x, tmp_path, limit=2e-6):
    with engine_of(device, model, x, tmp_path) as (run, expected):
        for name, found in run(x).items():
            assert error_of(name, found, expected[name]) < limit, name


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("fp16", 2e-3)])
def test_every_tile_convolves_past_its_edges(device, precision, limit, monkeypatch, tmp_path):
    tiles = iter(convolution.TILES)
    monkeypatch.setattr(convolution, "choose_tile", lambda *problem: next(tiles))
    sketch = Sketch(2, 72, 15, 17)
    layers = [sketch.conv("x", tile.filters + 8, 72, 3, strides=[2, 2]) for tile in convolution.TILES]
    model = sketch.model(*layers)
    check(device, to_half(model, precision) if precision != "fp32" else model, sketch.x, tmp_path, limit)


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("bf16", 2e-2)])
def test_fused_layers_and_joined_channels_equal_onnxruntimes(device, precision, limit, tmp_path):
    s = Sketch(2, 3, 19, 22)
    stem = s.op("Relu", s.conv(s.op("Slice", "x", [1, 0], [18, 21], [2, 3]), 16, 3, 5, strides=[2, 2]))
    block = s.op("Relu", s.op("Add", s.conv(stem, 16, 16, 3, dilations=[2, 2], pads=[2] * 4), stem))
    neck = s.op("Add", s.silu(s.conv(block, 16, 16)), block)
    pooled = s.op("MaxPool", neck, kernel_shape=[3, 3], pads=[1] * 4)
    first, second = s.op(
        "Split", s.op("Concat", neck, pooled, block, neck, axis=1), outputs=2, axis=1, num_outputs=2
    )
    odd = s.conv(s.conv(s.op("Slice", second, [0, 1], [9, 11], [2, 3], [2, 3]), 5, 32), 3, 5)
    grouped = s.op("Conv", first, s.weights(8, 8, 3, 3), s.weights(8), group=4, pads=[1] * 4, strides=[2, 1])
    model = s.model(odd, grouped, s.op("Concat", stem, block, axis=1))
    check(device, to_half(model, precision) if precision != "fp32" else model, s.x, tmp_path, limit)


@pytest.mark.parametrize("rows", [3, 150])  # In one block, and in many.
def test_the_other_operators_equal_onnxruntimes(device, rows, tmp_path):
    s = Sketch(2, 16, rows, 5)
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    flat = s.op("Reshape", s.op("Transpose", "x", perm=[0, 3, 2, 1]), [0, -1, 16])
    shares = s.op("Softmax", s.op("MatMul", flat, s.weights(16, 24)), axis=1)
    steep = s.op("Log", s.op("Sqrt", s.op("Add", s.op("Pow", "x", np.float32(2)), np.float32(1))))
    outputs = [
        s.op("MatMul", s.weights(1, 3, 5 * rows), shares),
        s.op("Concat", s.op("Neg", steep), s.op("Slice", s.op("Sign", "x"), [3], [0], [3], [-2]), axis=-1),
        s.op(
            "Gemm", s.op("Flatten", s.op("ReduceMean", steep, [2])), s.weights(3, 80), s.weights(3), transB=1
        ),
        s.op(
            "Unsqueeze",
            s.op("Squeeze", s.op("ReduceMax", s.op("Div", "x", np.float32(-3)), [1, 3]), [3]),
            [1],
        ),
        s.op("Resize", s.op("Max", "x", s.weights(16, 1, 1)), "", np.array([1, 1, 2, 3], "f4"), **nearest),
        s.op("Identity", s.op("ReduceSum", s.op("Sub", steep, "x"), [-1], keepdims=0)),
    ]
    check(device, s.model(*outputs), s.x, tmp_path)


def test_no_layer_hides_an_overflow(device, tmp_path):
    s = Sketch(1, 8, 4, 4)
    pooled = s.op("MaxPool", s.op("Relu", s.conv("x", 8, 8)), kernel_shape=[2, 2], strides=[2, 2])
    model = to_half(s.model(s.op("Sign", s.op("ReduceMax", pooled, [2, 3]))), "fp16")
    with engine_of(device, model, s.x, tmp_path) as (run, _):
        s.x[0, :, 1, 2] = 1e5
        assert np.isnan(*run(s.x).values()).all()


def test_an_unknown_operator_is_named(device, tmp_path):
    s = Sketch(1, 4)
    with pytest.raises(DeviceError, match=r"operator Erf is not supported\. Use another --engine"):
        check(device, s.model(s.op("Erf", "x")), s.x, tmp_path)


def test_a_graph_is_compiled_once(device, monkeypatch, tmp_path):
    s = Sketch(1, 8, 2, 2)
    model = s.model(s.conv("x", 8, 8))
    for _ in range(2):
        check(device, model, s.x, tmp_path)
        monkeypatch.setattr(compiler, "build_plan", None)


def test_a_bundle_gives_the_cpus_answers(device, small_bundle):
    with radedge.load(small_bundle, "cpu") as cpu, radedge.load(small_bundle, "cuda", engine="native") as gpu:
        assert_same(gpu(scan()), cpu(scan()), 1e-4)


def test_only_pooling_and_the_ends_of_a_backbone_need_kernels_of_their_own(small_bundle):
    graph = Bundle.open(small_bundle).graphs("fp16")["global"]
    kernels = compiler.kernels_of(StaticGraph(gpu_model(graph), {"image": (1, 3, 224, 224)}), 132)
    assert [kernel.label for kernel in kernels].count("loops") == 3


@pytest.mark.parametrize("capability", [(8, 7), (9, 0), (11, 0), (12, 0)])
def test_nvrtc_compiles_it_for_every_generation(capability, tmp_path):
    pytest.importorskip("cuda.bindings")
    s = Sketch(1, 3, 9, 9)
    model = s.model(s.op("ReduceMean", s.conv(s.silu(s.conv("x", 512, 3)), 8, 512, 3), [2, 3]))
    onnx.save(to_half(model, "fp16", ["constant0"]), path := tmp_path / "graph.onnx")
    graph = GraphFile("sketch", "fp16", path, "", Signature({}, {}, ""), path)
    plan, _ = compiler.build_plan(graph, {"x": s.x.shape}, capability, 16)
    assert all(cubin.startswith(b"\x7fELF") for cubin in plan.cubins)
