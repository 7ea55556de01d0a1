"""The graphs of each precision, and the engines that run them."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import radedge
from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers, error_of
from radedge.bundle.folder import sha256_of
from radedge.engines.graphs import Index, gpu_model, layer_of, signed
from radedge.engines.openvino.compiling import compile_model, import_openvino
from radedge.engines.openvino.int8 import narrow_raised
from radedge.engines.selection import ENGINES
from radedge.engines.tensorrt import build_plan
from radedge.errors import UsageError
from radedge.pipelines.dbt.pipeline import PIPELINE as DBT
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import NARROW_SLICE, USUAL_SLICE, Settings
from radedge.system import cache
from radedge_calibration.activations import Activations
from radedge_calibration.graphs import OrtRunner
from radedge_calibration.int8 import Quantiser, quantisable
from radedge_calibration.lint import lint
from radedge_calibration.rounding import largest_pair, nearest, round_filters
from support.models import scan
from support.places import PLACES, options_for
from support.shared import ROOT
from support.sketches import Sketch
from support.variants import lowered, stage_of

Q, DQ = "QuantizeLinear", "DequantizeLinear"


def graphs_of(path, precision):
    bundle = Bundle.open(path)
    graphs = bundle.graphs(precision)
    if bundle.manifest.pipeline == "dbt":
        graphs |= DetectionSequence(bundle, Settings.of(bundle), graphs, USUAL_SLICE).graphs
    return graphs


def check_builds(graph):
    rtx = pytest.importorskip("tensorrt_rtx")
    assert lint(onnx.load(graph.path)) == []
    return len(build_plan(rtx, graph, 1, cache.Entry("rtx", "timings"), target="SM86"))


def executed(graph):
    """How many weighted layers OpenVINO runs in each type."""
    buffers = {name: np.zeros((1, *shape), "f4") for name, shape in graph.signature.tensors.items()}
    nodes = [
        op.get_rt_info()
        for op in ENGINES["openvino"].load_on_cpu(graph, buffers).compiled.get_runtime_model().get_ops()
    ]
    weighted = [n for n in nodes if n["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    return Counter(node["runtimePrecision"].astype(str).lower().replace("u8", "i8") for node in weighted)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("bundle", ["small_bundle", "authors_bundle"])
def test_every_graph_passes_lint_and_builds_in_tensorrt_rtx(request, variant_of, bundle, precision):
    for graph in graphs_of(variant_of(request.getfixturevalue(bundle), precision), precision).values():
        assert graph.precision == precision
        assert check_builds(graph)


@pytest.mark.parametrize("name", ["demo-ultrasound", "demo-dbt"])
def test_the_demos_int8_graphs_pass_lint_and_build(name):
    for graph in graphs_of(ROOT / "engines" / name, "int8").values():
        assert check_builds(graph)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_the_full_size_model_builds_and_runs_in_its_precision(full_bundle, precision, tmp_path):
    for graph in Bundle.open(full_bundle).graphs("fp32").values():
        stage, path = stage_of(graph, precision), tmp_path / "graph.onnx"
        onnx.save(stage.lowered(stage.layers), path)
        variant = replace(graph, path=path, sha256=sha256_of(path), precision=precision)
        plan = check_builds(variant)
        layers = len(stage.layers) * (2 if graph.name == "fusion" else 1)  # With their gradients.
        if precision == "int8":
            assert executed(variant)["i8"] == layers
            if graph.name == "fusion":  # One byte a weight, for both passes.
                assert max(plan, path.stat().st_size) < graph.path.stat().st_size / 7
        elif ENGINES["openvino"].accelerates(None, "bf16"):
            assert executed(variant)["bf16"] > layers / 2
        path.unlink()


def test_openvino_runs_every_quantised_layer_of_a_detector_in_int8(dbt_bundle, variant_of):
    for graph in Bundle.open(variant_of(dbt_bundle, "int8")).graphs("int8").values():
        index = Index(onnx.load(graph.path))
        quantised = [n for n in index.nodes if n.op_type == "Conv" and index.made_by(n.input[1], DQ)]
        assert executed(graph)["i8"] == len(quantised) > 3


def test_a_cpu_with_bf16_runs_raised_layers_in_it_and_gives_the_known_answers(
    small_bundle, tmp_path, monkeypatch
):
    counts = []
    monkeypatch.setenv("RADEDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("radedge.engines.openvino._has_bf16", lambda: True)
    monkeypatch.setattr(
        "radedge.engines.openvino.narrow_raised", lambda *given: counts.append(narrow_raised(*given))
    )
    bundle = Bundle.open(
        lowered(small_bundle, "int8", tmp_path / "mixed", lambda layers: layers[::2], bf16=True)
    )
    radedge.load(bundle, "cpu", "int8", engine="openvino").close()
    graphs = bundle.graphs("int8")
    assert sorted(counts) == sorted([0, len(graphs["global"].raised), len(graphs["local"].raised)])
    assert max(counts) > 3


def test_raised_layers_stay_in_fp32_if_they_were_judged_so(small_bundle, tmp_path):
    bundle = Bundle.open(lowered(small_bundle, "int8", tmp_path, lambda layers: layers[::2]))
    assert bundle.manifest.variants["int8"].record_of("local")["raised"]
    assert bundle.graphs("int8")["local"].raised == ()


def test_boxes_scores_distances_and_sums_stay_in_float(small_bundle, dbt_bundle, variant_of):
    for bundle in (small_bundle, dbt_bundle):
        for graph in Bundle.open(variant_of(bundle, "int8")).graphs("int8").values():
            index = Index(onnx.load(graph.path))
            floats = [layer_of(n) for n in index.nodes if n.op_type == "Conv" and n.input[1] in index.stored]
            # The stem; a detector's six heads; ProtoPNet's last layer and its distances.
            assert len(floats) == {"fusion": 0, "classifier": 3, "global": 1, "local": 1}.get(graph.name, 7)
            readers = {r.op_type for n in index.nodes if n.op_type == DQ for r in index.readers[n.output[0]]}
            assert not readers & {"ReduceSum", "ReduceMean", "Softmax", "Sigmoid", "Sub", "Gemm", "Reshape"}


@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16"])
@pytest.mark.parametrize(("bundle", "name"), [("small_bundle", "local"), ("dbt_bundle", "detector1")])
def test_any_choice_of_layers_is_sound_and_none_is_fp32(request, bundle, name, precision):
    graph = Bundle.open(request.getfixturevalue(bundle)).graphs("fp32")[name]
    stage, random = stage_of(graph, precision), np.random.default_rng(0)
    inputs = KnownAnswers.load(graph).inputs
    expected = OrtRunner(graph.path)(inputs)
    for share in (0, 0.2, 0.5, 0.8):
        model = stage.lowered([layer for layer in stage.layers if random.random() < share])
        assert lint(model) == []
        # Opset 19 does not list BF16 for convolutions, though both engines take it.
        onnx.checker.check_model(model, full_check=precision != "bf16")
        first, found = next(iter(expected)), OrtRunner.of(model)(inputs)
        error = error_of(found[first], expected[first], DBT.metric(first))
        assert 0 < error < 0.1 if share else error == 0


@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16"])
@pytest.mark.parametrize("place", PLACES)
def test_engines_reproduce_a_variants_known_answers(small_bundle, variant_of, place, precision):
    bundle = variant_of(small_bundle, precision)
    with options_for(place) as options:
        if precision == "int8" and options["engine"] in ("native", "torch"):
            with pytest.raises(UsageError, match="engine does not run INT8"):
                radedge.load(bundle, precision=precision, **options)
            return
        with radedge.load(bundle, precision=precision, **options) as model:
            found = model(scan())
    with radedge.load(bundle, "cpu", "fp32", engine="torch") as model:
        expected = model(scan())
    assert found.provenance.precision == precision
    np.testing.assert_allclose(found.logits["global"], expected.logits["global"], atol=0.2)
    assert not np.array_equal(found.logits["global"], expected.logits["global"])


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_lowered_detector_has_its_own_answers_for_both_widths(dbt_bundle, variant_of, precision):
    bundle = Bundle.open(variant_of(dbt_bundle, precision))
    with radedge.load(bundle.path, "cpu", precision) as model:
        for shape in (USUAL_SLICE, NARROW_SLICE):
            pipeline, _ = model._detectors(shape)
            assert all(graph.own_answers.name == graph.answers.name for graph in pipeline.graphs.values())


@pytest.mark.parametrize("bundle", ["small_bundle", "dbt_bundle"])
def test_a_gpus_signed_graph_gives_the_same_as_the_stored_one(request, variant_of, bundle):
    for graph in Bundle.open(variant_of(request.getfixturevalue(bundle), "int8")).graphs("int8").values():
        model, known = gpu_model(replace(graph, narrowed=False)), KnownAnswers.load(graph)
        assert lint(model) == []
        assert onnx.TensorProto.UINT8 not in {each.data_type for each in model.graph.initializer}
        found = KnownAnswers.record(known.inputs, OrtRunner.of(model)(known.inputs)).outputs
        for name, expected in known.outputs.items():  # Far less than another right engine may differ.
            assert error_of(found[name], expected, graph.metric(name)) <= known.noise[name] / 3 + 1e-6


def correlated(random, count, depth):
    return (
        random.standard_normal((count, 8)) @ random.random((8, depth)) + random.random((count, depth))
    ).astype("f4")


@pytest.mark.parametrize(("channels", "side"), [(64, 1), (24, 3), (7, 3)])
def test_rounded_weights_give_exact_sums_on_this_cpu_for_the_largest_inputs(channels, side):
    random, openvino = np.random.default_rng(channels), import_openvino()
    weight = random.uniform(-1, 1, (32, channels, side, side)).astype("f4")  # Many large neighbours.
    whole, _ = round_filters(weight, correlated(random, 500, weight[0].size), bounded=True)
    assert largest_pair(whole).max() == 128
    x, op = 255 * (random.random((1, channels, 9, 9)) < 0.8).astype("f4"), openvino.opset13
    levels = op.fake_quantize(given := op.parameter(x.shape, np.float32), *np.float32([0, 255, 0, 255]), 256)
    filters = op.multiply(op.convert(op.constant(whole), np.float32), np.full((32, 1, 1, 1), 2, "f4"))
    model = openvino.Model([op.convolution(levels, filters, [1, 1], [0, 0], [0, 0], [1, 1])], [given])
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(int), (side, side), (1, 2))
    exact = np.einsum("cyxij,fcij->fyx", windows, whole.astype(int))
    np.testing.assert_array_equal(compile_model(model)(x)[0][0], 2 * exact)


def test_rounding_by_the_inputs_halves_the_error_on_others_like_them():
    random = np.random.default_rng(0)
    weight, (seen, unseen) = (
        random.laplace(size=(16, 32, 3, 3)).astype("f4"),
        np.split(correlated(random, 4000, 288), 2),
    )

    def error(whole, scale):
        return (unseen @ (weight - whole * scale).reshape(16, -1).T).std(axis=0).mean()

    assert error(*round_filters(weight, seen, bounded=True)) < error(*nearest(weight, 0)) / 2


def test_equalising_saves_a_faint_channel_that_matters(small_bundle, monkeypatch):
    graph = Bundle.open(small_bundle).graphs("fp32")["local"]
    index, inputs = Index(model := onnx.load(graph.path)), KnownAnswers.load(graph).inputs
    first, second = (
        next(n for n in index.nodes if n.op_type == "Conv" and layer_of(n).endswith(name))
        for name in ("layer2.0.conv1", "layer2.0.conv2")
    )
    factors = np.resize(np.float32([1, 1 / 30]), index.stored[first.input[1]].dims[0])
    replace_tensor(model, first.input[1], lambda weight: weight * factors[:, None, None, None])
    replace_tensor(model, first.input[2], lambda bias: bias * factors)
    replace_tensor(model, second.input[1], lambda weight: weight / factors[:, None, None])
    expected = OrtRunner.of(model)(inputs)["features"]

    def error():
        lowered = Quantiser(model, [{"crop": inputs["crop"][:1]}], "minmax")([layer_of(second)])
        return np.linalg.norm(OrtRunner.of(lowered)(inputs)["features"][0] - expected[0])

    equalised = error()
    monkeypatch.setattr("radedge_calibration.equalising._POWER", 0)
    assert equalised < error() / 2


@pytest.mark.parametrize("between", ["Concat", "Slice", "MaxPool", "Add"])
def test_gains_and_offsets_are_undone_whatever_lies_between_two_layers(between):
    s = Sketch(1, 8, 6, 6)
    faint = (
        np.random.default_rng(0).normal(size=(16, 8, 1, 1)) * np.geomspace(0.05, 1, 16)[:, None, None, None]
    )
    x = s.op("Relu", s.op("Conv", "x", faint.astype("f4"), np.zeros(16, "f4")))
    y, channels = {
        "Concat": lambda: (s.op("Concat", x, x, axis=1), 32),
        "Slice": lambda: (s.op("Slice", x, [8], [16], [1]), 8),
        "MaxPool": lambda: (s.op("MaxPool", x, kernel_shape=[2, 2]), 16),
        "Add": lambda: (s.op("Relu", s.op("Add", s.op("Relu", s.conv(x, 16, 16)), x)), 16),
    }[between]()
    model = s.model(s.op("Relu", s.conv(y, 8, channels)))
    stored = Quantiser(model, [{"x": s.x}], "minmax")(list(map(layer_of, quantisable(Index(model)))))
    (expected,), (found,) = (OrtRunner.of(each)({"x": s.x}).values() for each in (model, stored))
    (on_a_gpu,) = OrtRunner.of(signed(stored))({"x": s.x}).values()
    assert 0 < np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    assert np.linalg.norm(on_a_gpu - found) < 0.002 * np.linalg.norm(expected)


def test_the_shared_weights_give_the_gradient_of_the_rounded_model(small_bundle):
    graph = Bundle.open(small_bundle).graphs("fp32")["fusion"]
    stage = stage_of(graph, "int8")
    run, inputs = OrtRunner.of(stage.lowered(stage.layers)), KnownAnswers.load(graph).inputs
    found, step = run(inputs), np.float32(1e-3) * np.eye(1, 32, 5, dtype="f4")
    above, below = (
        run({**inputs, "local_pooled": inputs["local_pooled"] + d})["logits"][0, 2] for d in (step, -step)
    )
    slope = (above - below)[found["logits"][0, 2].argmax()] / 2e-3
    assert found["word_scores"][0, 1, 5] == pytest.approx(slope, abs=1e-3)


def test_clipping_methods_leave_out_an_outlier_that_minmax_keeps(small_bundle):
    model = onnx.load(small_bundle / "fp32/global.onnx")
    random = np.random.default_rng(0)
    samples = [{"image": random.standard_normal((1, 3, 224, 224), "f4")} for _ in range(4)]
    samples[2]["image"][0, 0, 0, 0] = -40
    ranges = [
        Activations(model, ["image"], [], samples, method).range_of("image", np.ones(3, "f4"), 127)
        for method in ("minmax", "percentile", "entropy")
    ]
    assert ranges[0] == 40
    assert 4 < ranges[1] < 5  # A normal distribution's 99.999th percentile is 4.4.
    assert 4 < ranges[2] < 20


def replace_tensor(model, name, change):
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor))), name))


def test_lint_names_each_broken_rule(small_bundle, dbt_bundle):
    def faults(change, bundle=small_bundle, name="global"):
        stage = stage_of(Bundle.open(bundle).graphs("fp32")[name], "int8")
        index = Index(model := stage.lowered(stage.layers))
        conv = next(n for n in index.nodes if n.op_type == "Conv" and index.made_by(n.input[1], DQ))
        add = next(n for n in index.nodes if n.op_type == "Add")
        change(model, conv, index.maker[conv.input[0]], index.maker[conv.input[1]], add)
        return " ".join(lint(model))

    def tensor(pick, change):
        return lambda model, conv, data, weight, add: replace_tensor(model, pick(conv, data, weight), change)

    def rewire(node, place, name):
        node.input[place] = name

    def other_axis(model, conv, data, weight, add):
        weight.attribute[0].CopyFrom(helper.make_attribute("axis", 1))

    for message, change in {
        "is not symmetric": tensor(lambda c, d, w: d.input[2], lambda zero: zero + np.int8(3)),
        "pads an unsigned": tensor(lambda c, d, w: d.input[2], lambda zero: zero.astype("u1")),
        "positive float32": tensor(lambda c, d, w: d.input[1], lambda scale: scale.astype("f2")),
        "activation by channel": tensor(lambda c, d, w: d.input[1], lambda scale: np.repeat(scale, 8)),
        "bias that is not float32": tensor(lambda c, d, w: c.input[2], lambda bias: bias.astype("i4")),
        "by output channel": other_axis,
        "only one of": lambda m, conv, *_: rewire(conv, 0, "image"),
        "both inputs": lambda m, c, data, w, add: rewire(add, 0, data.output[0]),
        "no Q/DQ on its skip": lambda m, c, d, w, add: rewire(
            add, 1, add.input[1].replace("rounded", "equalised")
        ),
        "must stay in float": lambda m, c, data, *_: rewire(m.graph.node[-1], 0, data.output[0]),
    }.items():
        assert message in faults(change)
    wide = tensor(lambda c, d, w: w.input[0], lambda weights: np.full_like(weights, 100))
    assert "without VNNI" in faults(wide, dbt_bundle, "detector0")
