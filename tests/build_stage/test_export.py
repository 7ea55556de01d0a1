import numpy as np
import onnx
import pytest
import torch

import radedge
from radedge.bundle import Bundle
from radedge.bundle.answers import compare
from radedge.bundle.manifest import Variant
from radedge.engines.graphs import to_half
from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.radformer.pipeline import PIPELINE
from radedge.pipelines.radformer.settings import Settings
from radedge_build.radformer import build
from radedge_build.radformer import export as export_branches
from radedge_build.radformer.build import (
    build_radformer,
    export,
    probe_pictures,
    probe_tokens,
    restore_radformer,
)
from radedge_calibration.graphs import OrtRunner, with_rounding
from radedge_calibration.lint import lint
from support.models import save, scan, small_radformer


def disagreement(graph, model, tokens, precision):
    found = OrtRunner(graph.SerializeToString())({name: value.numpy() for name, value in tokens.items()})
    return compare(
        found,
        {name: value.numpy() for name, value in model.fusion_stage(**tokens).items()},
        precision,
        PIPELINE.metric,
    )


@pytest.mark.parametrize(
    ("depths", "bottleneck"), [((2, 2, 2, 2), False), ((3, 4, 6, 3), False), ((3, 4, 6, 3), True)]
)
def test_each_resnet_builds_and_runs(tmp_path, depths, bottleneck):
    model = small_radformer(depths=depths, bottleneck=bottleneck)
    bundle = build_radformer(save(model, tmp_path / "model"), tmp_path / "bundle")
    assert restore_radformer(bundle).architecture == model.architecture
    with radedge.load(bundle.path, "cpu") as loaded:
        assert loaded(scan()).word_maps.shape == (10, 24, 24)


def test_graphs_are_valid_opset_19_and_folded(small_bundle):
    bundle = Bundle.open(small_bundle)
    for precision in ("fp32", "fp16"):
        graphs = {name: onnx.load(graph.path) for name, graph in bundle.graphs(precision).items()}
        for model in graphs.values():
            onnx.checker.check_model(model, full_check=True)
            assert lint(model) == []
            assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
        stem = next(tensor for tensor in graphs["local"].graph.initializer if len(tensor.dims) == 4)
        assert stem.dims[1:] == [3, 3, 3]


def test_lint_finds_what_tensorrt_rtx_lets_pass():
    model = export(small_radformer(), "global")
    model.opset_import[0].version, model.graph.node[0].op_type = 23, "NonZero"
    assert [fault.split()[-2] for fault in lint(model)] == ["19", "data-dependent"]


def test_fp16_keeps_every_sum_and_statistic_in_fp32(small_bundle):
    for graph in Bundle.open(small_bundle).graphs("fp16").values():
        inferred = onnx.shape_inference.infer_shapes(onnx.load(graph.path)).graph
        half = {
            v.name for v in inferred.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        }
        kinds = {node.op_type for node in inferred.node if node.output[0] in half}
        assert kinds & {"Conv", "MatMul"}
        assert kinds <= {"Cast", "Conv", "MatMul", "Add", "Relu", "MaxPool", "Slice"}


def test_fp16_is_right_with_activations_near_300():
    model, generator = small_radformer(), torch.Generator().manual_seed(0)
    tokens = probe_tokens(model, *(300 * torch.randn(2, 2, 32, generator=generator)))
    assert tokens["local_pooled"].square().mean() > np.finfo(np.float16).max
    assert (
        disagreement(with_rounding(to_half(export(model, "fusion"), "fp16")), model, tokens, "fp16") is None
    )


def test_the_written_gradient_is_autograds_for_every_class_and_on_a_tie():
    model = small_radformer(classes=4, heads=2)
    tokens = dict(zip(("global_pooled", "local_pooled"), torch.randn(2, 64, 32) * 3, strict=True))
    model.fusion_branch.dense.bias -= model.fusion_stage(**tokens)["logits"][:, 2].mean(dim=0)
    assert len(model.fusion_stage(**tokens)["logits"][:, 2].argmax(dim=1).unique()) == 4
    assert disagreement(export(model, "fusion"), model, tokens, "fp32") is None
    model.fusion_branch.dense.weight.zero_()
    model.fusion_branch.dense.bias.copy_(torch.tensor([0, 1, 1, 1]))
    assert disagreement(export(model, "fusion"), model, tokens, "fp32") is None


def test_the_restored_model_computes_what_the_original_did(small_bundle):
    original, restored = small_radformer(), restore_radformer(Bundle.open(small_bundle))
    pictures = probe_pictures(Settings())
    for stage in ("global_stage", "local_stage"):
        expected, found = (getattr(model, stage)(pictures) for model in (original, restored))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_only_the_stage_that_overflows_fp16_stays_in_fp32(cli, tmp_path):
    model = small_radformer()
    (_, norm), (conv, _) = model.resnet.blocks[0].units
    norm.weight.mul_(1e6), norm.bias.mul_(1e6), conv.weight.div_(1e6)  # The same function.
    _, _, messages = cli("build", "radformer", save(model, tmp_path / "m"), "-o", tmp_path / "b")
    assert "fp16 (fp32 for global)" in messages
    assert {path.stem for path in (tmp_path / "b/fp16").iterdir()} == {"local", "fusion"}
    with radedge.load(tmp_path / "b", "cpu", "fp16") as loaded:
        assert loaded.provenance.to_dict()["fp32_stages"] == ["global"]
    # Nor may a GPU narrow the float layers of that stage in INT8.
    manifest = loaded.bundle.manifest
    graphs = dict.fromkeys(manifest.graphs, "fp16/local.onnx")
    int8 = manifest.with_variant("int8", Variant("passed", graphs))
    assert [stage for stage in graphs if int8.narrows("int8", stage)] == ["local", "fusion"]


def test_a_wrong_export_leaves_nothing_and_spares_the_old_bundle(small_checkpoint, tmp_path, monkeypatch):
    before = build_radformer(small_checkpoint, tmp_path / "old").hash

    def wrong(graph, net):
        outputs = export_branches.write_local(graph, net)
        return outputs | {"features": graph.transpose(outputs["features"], 0, 1, 3, 2)}

    monkeypatch.setattr(build, "write_local", wrong)
    for name in ("new", "old"):
        with pytest.raises(CheckpointError, match="does not match the original: features"):
            build_radformer(small_checkpoint, tmp_path / name, force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    with radedge.load(tmp_path / "old", "cpu") as model:
        assert model.bundle.hash == before


def test_force_replaces_a_bundle_and_nothing_else(small_checkpoint, tmp_path):
    target = build_radformer(small_checkpoint, tmp_path / "bundle").path
    with pytest.raises(UsageError, match="--force"):
        build_radformer(small_checkpoint, target)
    assert (
        build_radformer(small_checkpoint, target, crop="paper", force=True).manifest.settings["crop"]
        == "paper"
    )
    (target / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"notes\.txt"):
        build_radformer(small_checkpoint, target, force=True)
    with pytest.raises(UsageError, match="not a readable bundle"):
        build_radformer(small_checkpoint, tmp_path, force=True)
    assert (target / "notes.txt").read_text() == "mine"


def test_half_stores_rounded_weights_that_every_reader_widens(small_checkpoint, small_bundle, tmp_path):
    half = build_radformer(small_checkpoint, tmp_path / "half", half=True)
    assert half.manifest.variants["fp16"].graphs == half.manifest.variants["fp32"].graphs
    assert all(graph.narrowed for graph in half.graphs("fp16").values())
    assert '"format": 3' in half.manifest.to_json()
    whole, rounded = (restore_radformer(bundle).state_dict() for bundle in (Bundle.open(small_bundle), half))
    key = "global_branch.net.layer1.0.conv1.weight"
    assert not torch.equal(rounded[key], whole[key])
    assert torch.equal(rounded[key], whole[key].half().float())
    assert torch.equal(rounded["fusion_branch.dense.weight"], whole["fusion_branch.dense.weight"])
