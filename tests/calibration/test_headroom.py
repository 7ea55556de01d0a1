"""Layers run in FP16 only well clear of its largest number."""

from radedge.bundle import Bundle
from radedge_build.radformer.build import build_radformer
from support.models import save, small_radformer
from support.variants import failures_in, manifest_of, measures_of


def swollen(folder, factor):
    """The same function, through larger values in one layer."""
    model = small_radformer()
    (_, norm), (conv, _) = model.resnet.blocks[0].units
    norm.weight.mul_(factor), norm.bias.mul_(factor), conv.weight.div_(factor)
    return build_radformer(
        save(model, folder / "big.safetensors"), folder / "big", classes=["a", "b", "c"], positive="a"
    ).path


def test_a_variant_that_nearly_overflows_fails_and_int8_keeps_that_stage_in_fp32(cli, scans, tmp_path):
    bundle, few = swollen(tmp_path, 3e3), sorted(scans.glob("*.png"))[:4]
    cli("calibrate", bundle, *few, "--no-fallback", "--method", "minmax", "--device", "cpu")
    assert [name for name, graph in Bundle.open(bundle).graphs("int8").items() if graph.narrowed] == [
        "local",
        "fusion",
    ]
    assert measures_of(bundle)["headroom"] >= 4

    cli("calibrate", bundle, *few, "--precision", "fp16", "--no-fallback", "--device", "cpu")
    assert measures_of(bundle, "fp16")["unanswered"] == 0
    assert "headroom" in failures_in(bundle, "fp16")


def test_layers_that_would_overflow_stay_in_fp32(cli, scans, tmp_path):
    bundle = swollen(tmp_path, 3e4)
    assert Bundle.open(bundle).manifest.fp32_stages("fp16") == ("global",)
    status, table, _ = cli("calibrate", bundle, scans, "--precision", "fp16", "--device", "cpu")
    assert status == 0, table
    raised = manifest_of(bundle)["variants"]["fp16"]["calibration"]["stages"]["global"]["raised"]
    assert raised == ["global_branch.net.layer1.0.conv1", "global_branch.net.layer1.0.conv2"]
