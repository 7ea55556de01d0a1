"""The native engine's compiler and kernels, on the simulator and on a GPU."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import pytest

import radedge
from radedge.bundle import Bundle, GraphFile
from radedge.bundle.manifest import Signature
from radedge.engines.graphs import Index, gpu_model, layer_of, signed, to_half
from radedge.engines.native import compiler, convolution
from radedge.engines.native.convolution import Layer
from radedge.engines.static import StaticGraph
from radedge.errors import DeviceError
from radedge_calibration.int8 import Quantiser, quantisable
from support.models import assert_same, scan
from support.places import on_gpu, real_gpu
from support.sketches import H100, ORIN, Sketch, check, engine_of, labels_of, native_device, target_of
from support.variants import lowered


@pytest.fixture(params=["orin", *on_gpu("gpu")])
def device(request):
    with native_device(request.param) as device:
        yield device


def every_tile(device, size, monkeypatch):
    """Convolutions take these in turn."""
    tiles = convolution.tiles_for(Layer(0, 0, 0, size), target_of(device))
    turns = iter(tiles)
    monkeypatch.setattr(convolution, "choose_tile", lambda *problem: next(turns))
    return tiles


@pytest.mark.parametrize("device", ["h100", *on_gpu("gpu")], indirect=True)
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("fp16", 2e-3)])
def test_every_tile_convolves_past_its_edges(device, precision, limit, monkeypatch, tmp_path):
    sketch, tiles = Sketch(2, 72, 15, 17), every_tile(device, 4 if precision == "fp32" else 2, monkeypatch)
    layers = [sketch.conv("x", tile.filters + 8, 72, 3, strides=[2, 2]) for tile in tiles]
    model = sketch.model(*layers)
    check(device, to_half(model, precision) if precision != "fp32" else model, sketch.x, tmp_path, limit)


def integer_convolution(x, weights):
    """3×3, with padding."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
    return np.einsum("nchwyx,fcyx->nfhw", windows.astype("i8"), weights.astype("i8"), optimize=True)


def fused_multiply_add(a, b, c):
    return (np.longdouble(a) * b + c).astype("f4")


def steps_of(values, step):
    return np.clip(np.rint(values * (1 / step)), -128, 127)


@pytest.mark.parametrize("device", ["h100", *on_gpu("gpu")], indirect=True)
def test_int8_equals_an_integer_reference_exactly_in_every_tile(device, monkeypatch, tmp_path):
    s, expected = Sketch(2, 48, 9, 8), {}
    step, skip_step, result_step = np.array([0.021, 0.037, 0.043], "f4")
    x = s.rounded("x", step)
    for tile in every_tile(device, 1, monkeypatch):
        filters = 48 * (tile.filters // 48 + 1)
        weights = s.random.integers(-127, 128, (filters, 48, 3, 3), "i1")
        steps, bias = s.random.uniform(1e-3, 2e-3, filters).astype("f4"), s.weights(filters)
        skip = s.rounded(s.op("Concat", *["x"] * (filters // 48), axis=1), skip_step)
        y = s.op("Add", s.op("Conv", x, s.whole(weights, steps, 0), bias, pads=[1] * 4), skip)

        sums = integer_convolution(steps_of(s.x, step), weights).astype("f4")
        values = fused_multiply_add(sums, (steps * step)[:, None, None], bias[:, None, None])
        values = fused_multiply_add(
            np.tile(steps_of(s.x, skip_step), (filters // 48, 1, 1)), skip_step, values
        )
        expected[s.rounded(s.op("Relu", y), result_step)] = (
            steps_of(values.clip(0), result_step) * result_step
        )
    with engine_of(device, s.model(*expected), s.x, tmp_path) as (run, by_onnxruntime):
        for name, found in run(s.x).items():
            np.testing.assert_array_equal(found, expected[name])
            np.testing.assert_allclose(found, by_onnxruntime[name], atol=1.01 * result_step)


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("fp16", 2e-3), ("bf16", 2e-2)])
def test_a_product_and_its_gradient_share_their_weights(device, rows, precision, limit, tmp_path):
    s = Sketch(rows, 1168)
    weights = s.weights(48, 1168)
    hidden = s.op("Relu", s.op("MatMul", "x", weights.T))
    model = s.model(s.op("MatMul", hidden, weights))
    check(device, to_half(model, precision) if precision != "fp32" else model, s.x, tmp_path, limit)
    kernels = compiler.kernels_of(StaticGraph(model, {"x": s.x.shape}), H100)
    constants = {buffer for kernel in kernels for buffer in kernel.buffers if buffer.content is not None}
    assert sum(buffer.bytes for buffer in constants) == weights.nbytes


@pytest.mark.parametrize(("narrowed", "limit"), [(False, 2e-6), (True, 2e-3)])
def test_a_product_and_its_gradient_read_int8_weights(device, narrowed, limit, tmp_path):
    s = Sketch(3, 2, 304)
    weights = s.whole(s.random.integers(-128, 128, (304, 32), "i1"), s.random.random(32, "f4") / 900, 1)
    hidden = s.op("MatMul", "x", weights)
    model = s.model(hidden, s.op("MatMul", hidden, s.op("Transpose", weights, perm=[1, 0])))
    model = to_half(model, "fp16") if narrowed else model
    check(device, model, s.x, tmp_path, limit)
    kernels = compiler.kernels_of(StaticGraph(model, {"x": s.x.shape}), H100)
    large = {each for kernel in kernels for each in kernel.buffers if each.elements == 304 * 32}
    assert [buffer.type.name for buffer in large] == ["Int8"]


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


@pytest.mark.parametrize("pooled", [False, True])  # Rounded by a convolution, and by a loop.
def test_rounding_to_int8_does_not_hide_a_frames_overflow(device, pooled, tmp_path):
    s = Sketch(2, 8, 4, 4)
    x = s.op("Relu", s.conv("x", 16, 8))
    x = s.rounded(s.op("MaxPool", x, kernel_shape=[2, 2]) if pooled else x, 0.05)
    model = to_half(
        s.model(s.op("Conv", x, s.whole(np.ones((8, 16, 1, 1), "i1"), np.ones(8, "f4"), 0))), "fp16"
    )
    with engine_of(device, model, s.x, tmp_path) as (run, _):
        spoilt = s.x.copy()
        spoilt[1, :, 1, 2] = 1e5
        (found,) = run(spoilt).values()
        assert np.isfinite(found[0]).all()
        assert np.isnan(found[1]).all()
        assert np.isfinite(*run(s.x).values()).all()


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


@pytest.mark.parametrize("raised", [None, 2])
def test_a_calibrated_graph_stays_in_int8_between_its_layers(device, raised, tmp_path):
    s = Sketch(2, 3, 12, 12)
    stem = s.op("MaxPool", s.op("Relu", s.conv("x", 32, 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
    branch = s.conv(s.op("Relu", s.conv(stem, 16, 32)), 32, 16, 3)
    block = s.silu(s.conv(s.op("Relu", s.op("Add", branch, stem)), 32, 32))
    first, second = s.op("Split", block, outputs=2, axis=1, num_outputs=2)
    third = s.op("Add", second, s.silu(s.conv(second, 16, 16, 3)))
    model = s.model(s.silu(s.conv(s.op("Concat", first, second, third, axis=1), 16, 48)))
    layers = [layer_of(node) for number, node in enumerate(quantisable(Index(model))) if number != raised]
    model = to_half(signed(Quantiser(model, [{"x": s.x}], "minmax")(layers)), "fp16")
    check(device, model, s.x, tmp_path, 0.02)  # A value that rounds the other way tips others.
    kernels = compiler.kernels_of(StaticGraph(model, {"x": s.x.shape}), H100)
    assert [kernel.label for kernel in kernels].count("loops") == 4  # Input, pooling, joining, output.


@pytest.mark.gpu
@pytest.mark.parametrize("bundle", ["small_bundle", "dbt_bundle"])
def test_wholly_int8_bundles_reproduce_their_known_answers(bundle, request, tmp_path):
    real_gpu("native")
    path = lowered(request.getfixturevalue(bundle), "int8", tmp_path)
    with radedge.load(path, "cuda", engine="native") as model:
        assert model.provenance.precision == "int8"


def test_only_pooling_and_the_ends_of_a_backbone_need_kernels_of_their_own(small_bundle):
    assert labels_of(Bundle.open(small_bundle).graphs("fp16")["global"]).count("loops") == 3


def test_a_layer_runs_beside_another_only_in_memory_of_its_own(small_bundle):
    graph = Bundle.open(small_bundle).graphs("fp16")["local"]
    kernels = list(compiler.kernels_of(StaticGraph(gpu_model(graph), {"crop": (1, 3, 224, 224)}), H100))
    places, _ = compiler._share_scratch(kernels)
    pairs = [(first, second) for first, second in pairwise(kernels) if second.beside]
    assert len(pairs) >= 3
    for first, second in pairs:
        start = places[result := second.buffers[-1]][1]
        for other in places.keys() & set(first.buffers):
            assert start >= places[other][1] + other.bytes or start + result.bytes <= places[other][1]


@pytest.mark.parametrize("target", [ORIN, H100])
def test_two_blocks_of_every_tile_fit_a_processor(target):
    layer = Layer(1 << 16, 512, 4608, 2)
    for tile in convolution.tiles_for(layer, target):
        assert 2 * (tile.shared_bytes(layer, target) + 1024) <= target.shared_bytes, tile


@pytest.mark.parametrize("capability", [(8, 7), (9, 0), (11, 0), (12, 0)])
def test_nvrtc_compiles_it_for_every_generation(capability, tmp_path):
    pytest.importorskip("cuda.bindings")
    s = Sketch(1, 3, 90, 90)
    whole = s.whole(np.ones((512, 512, 1, 1), "i1"), np.ones(512, "f4"), 0)
    x = s.op("Conv", s.rounded(s.silu(s.conv("x", 512, 3)), 1), whole)
    x = s.op("ReduceMean", s.conv(x, 16, 512, 3), [2, 3], keepdims=0)
    matrix = s.whole(np.ones((16, 16), "i1"), np.ones(16, "f4"), 1)
    model = s.model(s.op("MatMul", s.op("MatMul", x, matrix), s.op("Transpose", matrix, perm=[1, 0])))
    onnx.save(model, path := tmp_path / "graph.onnx")
    graph = GraphFile("sketch", "int8", path, "", Signature({}, {}, ""), path)
    for narrowed in (False, True):
        target = H100._replace(capability=capability, processors=16)
        plan, _ = compiler.build_plan(replace(graph, narrowed=narrowed), {"x": s.x.shape}, target)
        assert all(cubin.startswith(b"\x7fELF") for cubin in plan.cubins)
