import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, compare
from radedge.engines.graphs import gpu_model
from radedge.engines.openvino.compiling import compile_model, import_openvino
from radedge.engines.openvino.int8 import by_digits
from radedge.engines.openvino.rewrites import apply_winograd, rewrite_yolo, tile_products
from radedge.engines.selection import ENGINES
from radedge.engines.torch.program import Program
from radedge.pipelines.base import graphs_of
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import Settings
from radedge_calibration.graphs import OrtRunner
from support.detectors import as_detected, phantom


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("engine", ["openvino", "torch"])
@pytest.mark.parametrize("bundle", ["small_bundle", "dbt_bundle"])
def test_an_engine_agrees_with_onnxruntime_on_every_value(request, bundle, engine, precision):
    for graph in graphs_of(Bundle.open(request.getfixturevalue(bundle)), precision).values():
        inputs = KnownAnswers.load(graph).inputs
        expected = OrtRunner(graph.path)(inputs)
        buffers = {**inputs, **{name: np.zeros_like(value) for name, value in expected.items()}}
        ENGINES[engine].load_on_cpu(graph, buffers)()
        assert compare(buffers, expected, precision, graph.metric) is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_torch_engine_fuses_every_relu_and_residual(small_bundle, precision):
    for name in ("global", "local"):
        graph = Bundle.open(small_bundle).graphs(precision)[name]
        shapes = {key: (1, *shape) for key, shape in graph.signature.inputs.items()}
        program = Program(gpu_model(graph), shapes, torch.device("cpu"))
        assert not {torch.relu, torch.add} & {call.operation for call in program.calls}


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_the_torch_engine_turns_tf32_off_and_puts_it_back(setting):
    # In a process of its own, since PyTorch's switches cannot all be reset.
    code = f"""
import torch
from radedge.engines.torch.program import true_precision
{setting}
def state():
    return tuple(x.fp32_precision == "tf32" for x in (torch.backends.cuda.matmul, torch.backends.cudnn.conv))
before = state()
with true_precision():
    assert state() == (False, False)
assert state() == before != (False, False)
assert "medium" not in {setting!r} or torch.get_float32_matmul_precision() == "medium"
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("batch", "side", "stride", "pad", "rewritten"),
    [
        (1, 26, 1, 0, 1),
        (3, 14, 1, 1, 1),
        (1, 25, 1, 0, 1),
        (1, 28, 1, 1, 1),
        (1, 26, 2, 0, 0),
        (1, 7, 1, 1, 0),
    ],
)
def test_winograd_equals_the_direct_convolution(batch, side, stride, pad, rewritten):
    openvino, random = import_openvino(), np.random.default_rng(0)
    x, weight = random.random((batch, 384, side, side), "f4"), random.standard_normal((5, 384, 3, 3), "f4")
    opset = openvino.opset13
    parameter = opset.parameter(x.shape, np.float32)
    conv = opset.convolution(parameter, opset.constant(weight), [stride] * 2, [pad] * 2, [pad] * 2, [1, 1])
    model = openvino.Model([opset.negative(conv)], [parameter])
    assert apply_winograd(model, opset) == rewritten
    found = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    expected = -torch.conv2d(
        torch.tensor(x).double(), torch.tensor(weight).double(), None, stride, pad
    ).numpy()
    assert np.linalg.norm(found - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("batch", "rows", "columns", "rewritten"), [(1, 8, 5, 3), (2, 4, 3, 3), (1, 5, 4, 1)]
)
def test_yolos_rewritten_layers_equal_the_plain_ones(tmp_path, batch, rows, columns, rewritten):
    from radedge_build.graph import Graph, write_conv

    torch.manual_seed(0)
    layers = torch.nn.ModuleList(
        torch.nn.Conv2d(*sizes, padding=sizes[2] // 2) for sizes in [(64, 7, 3), (64, 5, 3), (12, 6, 1)]
    )
    graph = Graph("test", layers, {"small": (64, rows, columns), "large": (64, 2 * rows, 2 * columns)})

    def unit(x, conv):
        y = write_conv(graph, x, conv, None)
        return graph.op("Mul", y, graph.op("Sigmoid", y))

    rule = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    upsampled = graph.op("Resize", unit("small", layers[0]), "", graph.floats([1, 1, 2, 2]), **rule)
    y = unit(graph.op("Concat", upsampled, unit("large", layers[1]), axis=1), layers[2])
    content = graph.finish({"y": y}, {"y": (6, 2 * rows, 2 * columns)}).SerializeToString()
    random, openvino = np.random.default_rng(0), import_openvino()
    inputs = {
        name: random.standard_normal((batch, 64, n * rows, n * columns), "f4")
        for name, n in [("small", 1), ("large", 2)]
    }
    (tmp_path / "graph.onnx").write_bytes(content)
    model = openvino.Core().read_model(tmp_path / "graph.onnx")
    model.reshape({name: value.shape for name, value in inputs.items()})
    assert rewrite_yolo(model, openvino.opset13) == rewritten
    found = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)["y"]
    np.testing.assert_allclose(found, OrtRunner(content)(inputs)["y"], atol=1e-5)


@pytest.mark.parametrize("shape", [(2457, 1996), (90, 700)])
def test_boxes_from_windows_equal_the_whole_maps_wherever_they_are_read(dbt_bundle, shape):
    bundle = Bundle.open(dbt_bundle)
    sequence = DetectionSequence(bundle, Settings.of(bundle), bundle.graphs("fp32"), shape)
    buffers = {name: np.zeros((1, *spec.shape), spec.dtype) for name, spec in sequence.buffers.items()}
    image, boxes = buffers["detector1_image"], buffers["detector1_boxes"]
    image[...] = as_detected(phantom(0, image.shape[2:]))[:, :, 0] / 255
    graph = sequence.graphs["detector1"]
    expected = OrtRunner(graph.path)({"detector1_image": image})
    floor = np.sort(expected["detector1_confidence"][0])[-4]
    engine = ENGINES["openvino"].load_on_cpu(
        replace(graph, sparse=graph.sparse._replace(threshold=floor)), buffers
    )
    engine()
    right = np.isclose(boxes, expected["detector1_boxes"], atol=1e-2).all(axis=1)
    assert right[buffers["detector1_confidence"] > floor].all()
    assert 3 <= right.sum() < right.size
    engine.complete()
    np.testing.assert_allclose(boxes, expected["detector1_boxes"], atol=1e-2)


@pytest.mark.parametrize(("batch", "width", "rewritten"), [(1, 1024, 1), (3, 1152, 1), (1, 1056, 0)])
def test_a_product_in_tiles_equals_the_plain_one(batch, width, rewritten):
    openvino, random = import_openvino(), np.random.default_rng(0)
    x, weight = random.standard_normal((batch, 2, 1030), "f4"), random.standard_normal((1030, width), "f4")
    opset = openvino.opset13
    parameter = opset.parameter(x.shape, np.float32)
    model = openvino.Model([opset.negative(opset.matmul(parameter, weight, False, False))], [parameter])
    assert tile_products(model, opset) == rewritten * (platform.machine() == "x86_64")
    found = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    np.testing.assert_allclose(found, -x.astype("f8") @ weight, atol=1e-3)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_product_by_digits_equals_that_in_floats(batch):
    openvino, random = import_openvino(), np.random.default_rng(0)
    x = random.standard_normal((batch, 2, 300), "f4") * np.float32([[1e-6], [1e4]])
    x[1:, 0] = 0
    whole, scale = random.integers(-127, 128, (300, 70), "i1"), random.random((1, 70), "f4")
    x[0, 1], whole[:, 0] = np.abs(x).max(), 127  # The largest sums that there can be.
    parameter = openvino.opset13.parameter(x.shape, np.float32)
    model = openvino.Model([by_digits(openvino.opset13, parameter.output(0), whole, scale)], [parameter])
    found, expected = compile_model(model)(x)[0], x.astype("f8") @ whole * scale
    assert (np.abs(found - expected).max(2) <= 1e-5 * np.abs(expected).max(2) + 1e-25).all()


def test_threads_may_be_the_first_to_use_openvino():
    """A model's graphs load side by side, so a first load could fail in the import, or hang."""
    code = """
import sys, threading, numpy
from radedge.engines.openvino.compiling import import_openvino
sys.setswitchinterval(1e-6)
together = threading.Barrier(4, timeout=60)
def use():
    together.wait()
    openvino = import_openvino()
    constant = openvino.op.Constant(openvino.Type.f32, openvino.Shape([1]), [1.0])
    together.wait()
    constant.get_data()
for _ in range(4):
    threading.Thread(target=use).start()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
