"""The model that a GPU is given for a bundle's graph."""

from dataclasses import replace

import onnx
import pytest
from onnx import TensorProto

from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers
from radedge.engines.graphs import Index, gpu_model, layer_of
from radedge.pipelines.base import graphs_of
from radedge_calibration.graphs import OrtRunner, stored_in_half
from support.shared import ROOT
from support.variants import lowered

STAGES = ["global", "local", "fusion"]


@pytest.fixture(scope="module")
def mixed(small_bundle, tmp_path_factory):
    """Every other layer is INT8."""
    return Bundle.open(lowered(small_bundle, "int8", tmp_path_factory.mktemp("mixed"), lambda x: x[::2]))


def with_fp16(bundle, **changes):
    return bundle.manifest.with_variant("fp16", replace(bundle.manifest.variants["fp16"], **changes))


def test_weights_stored_in_half_reach_the_gpu_with_no_cast(small_bundle, tmp_path):
    graph = Bundle.open(small_bundle).graphs("fp32")["local"]
    onnx.save(stored_in_half(onnx.load(graph.path)), tmp_path / "half.onnx")
    model = gpu_model(replace(graph, path=tmp_path / "half.onnx"))
    assert "Cast" not in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("stage", STAGES)
def test_layers_outside_int8_are_fp16_and_the_scales_stay_fp32(mixed, stage):
    graph = graphs_of(mixed, "int8")[stage]
    model = onnx.shape_inference.infer_shapes(gpu_model(graph), check_type=True, strict_mode=True)
    index, written = Index(model), Index(onnx.load(graph.path))
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    floats = [node for node in written.nodes if written.is_weighted(node) or written.int8_weights(node)]
    assert floats
    for node in floats:
        assert types[f"{node.output[0]}.fp16"] == TensorProto.FLOAT16, layer_of(node)
    scales = {index.stored[n.input[1]].data_type for n in index.nodes if n.op_type.endswith("uantizeLinear")}
    assert scales == {TensorProto.FLOAT}


@pytest.mark.parametrize("stage", STAGES)
def test_a_narrowed_int8_graph_keeps_its_known_answers(mixed, stage):
    graph = graphs_of(mixed, "int8")[stage]
    run = OrtRunner.of(gpu_model(graph))
    assert KnownAnswers.load(graph).disagreement(run, graph) is None


def test_products_can_be_dequantised_beforehand(mixed):
    graph = replace(graphs_of(mixed, "int8")["fusion"], narrowed=False)
    model = gpu_model(graph, int8_products=False)
    assert "DequantizeLinear" not in {node.op_type for node in model.graph.node}
    assert KnownAnswers.load(graph).disagreement(OrtRunner.of(model), graph) is None


@pytest.mark.parametrize("name", ["demo-ultrasound", "demo-dbt"])
def test_the_demos_have_a_gated_fp16_variant_with_no_weights_of_its_own(name):
    bundle = Bundle.open(ROOT / "engines" / name)
    variants = bundle.manifest.variants
    assert variants["fp16"].gate == "passed"
    assert variants["fp16"].graphs == variants["fp32"].graphs
    for graph in graphs_of(bundle, "fp16").values():
        model = gpu_model(graph)
        assert TensorProto.FLOAT16 in {tensor.data_type for tensor in model.graph.initializer}
        assert KnownAnswers.load(graph).disagreement(OrtRunner.of(model), graph) is None


def test_int8_is_not_narrowed_against_the_evidence(mixed):
    manifest, variants = mixed.manifest, mixed.manifest.variants
    assert manifest.narrows("int8", "local")
    assert not with_fp16(mixed, gate="failed").narrows("int8", "local")
    raised = with_fp16(mixed, gate="passed", calibration={"stages": {"local": {"raised": ["conv"]}}})
    assert not raised.narrows("int8", "local")
    assert raised.narrows("int8", "global")
    unsuited = replace(manifest, variants={name: variants[name] for name in ("fp32", "int8")})
    assert not unsuited.narrows("int8", "local")


def test_a_stage_with_no_int8_is_narrowed_only_once_fp16_has_passed(mixed):
    variants = mixed.manifest.variants
    in_float = replace(variants["int8"], graphs=variants["fp32"].graphs)
    assert not mixed.manifest.with_variant("int8", in_float).narrows("int8", "local")
    assert with_fp16(mixed, gate="passed").with_variant("int8", in_float).narrows("int8", "local")
