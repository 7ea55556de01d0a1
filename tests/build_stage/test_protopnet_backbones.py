"""ProtoPNet on VGG and DenseNet, against torchvision's own layers."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import radedge
from radedge.errors import CheckpointError
from radedge_build.checkpoint import Notes
from radedge_build.dbt.build import build_dbt, restore_protopnet
from radedge_build.dbt.classifier import load_protopnet
from radedge_build.dbt.protopnet import BERTI, CHEN
from support.chen import CROPS, IMAGENET, Chen
from support.detectors import ClassicYolo, assert_rtx_builds, export_onnx
from support.places import PLACES, options_for

NAMES = {"vgg": "VGG-9;", "vgg_bn": "VGG-9 with batch norm", "densenet": "DenseNet-19"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The VGG with batch norm was trained on ImageNet's normalisation, which only its pictures show."""
    folder = tmp_path_factory.mktemp("chen")
    detector, pictures = export_onnx(ClassicYolo(), folder / "a.onnx"), Chen.save_pictures(folder / "img")

    @cache
    def build(backbone):
        chen, notes = Chen(backbone, *[IMAGENET] * (backbone == "vgg_bn")), Notes()
        path = chen.save(folder / f"{backbone}.pth")
        bundle = build_dbt([detector], path, folder / backbone, prototypes=pictures, size=64, notes=notes)
        assert NAMES[backbone] in " ".join(notes.read)
        return chen, bundle

    return build


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("backbone", NAMES)
def test_logits_are_pytorchs(built, backbone, place):
    chen, bundle = built(backbone)
    with options_for(place) as options, radedge.load(bundle.path, batch=1, **options) as model:
        np.testing.assert_allclose(model.classify_crop(CROPS[4]).logits, chen.logits(CROPS[4]), atol=1e-3)


def test_the_native_engine_runs_a_densenet(built):
    test_logits_are_pytorchs(built, "densenet", "simulator-native")


@pytest.mark.parametrize("backbone", NAMES)
def test_a_bundle_gives_its_model_back(built, backbone):
    chen, bundle = built(backbone)
    crop = torch.from_numpy(CROPS[4] / np.float32(127.5) - 1).expand(1, 3, -1, -1)
    logits = restore_protopnet(bundle.graphs("fp32")["classifier"])(crop)["logits"][0]
    np.testing.assert_allclose(logits, chen.logits(CROPS[4]), atol=1e-3)


def test_tensorrt_builds_a_densenet(built):
    assert_rtx_builds(built("densenet")[1], "classifier")


@pytest.mark.parametrize("normalisation", [BERTI, CHEN])
@pytest.mark.parametrize("backbone", ["vgg_bn", "densenet"])
def test_a_first_batch_norm_shows_the_normalisation(tmp_path, backbone, normalisation):
    loaded = load_protopnet(Chen(backbone, normalisation).save(tmp_path / "a.pth"))
    assert loaded.model.normalisation == normalisation
    assert "first batch norm shows" in " ".join(loaded.checkpoint.notes.read)


def test_a_state_dicts_normalisation_is_recorded_or_given(tmp_path):
    (chen := Chen("vgg")).save(tmp_path / "whole.pth")
    torch.save({"state_dict": chen.state, "mean": IMAGENET[0], "std": IMAGENET[1]}, tmp_path / "recorded.pth")
    torch.save(chen.state, bare := tmp_path / "bare.pth")
    assert load_protopnet(tmp_path / "recorded.pth").model.normalisation == CHEN
    assert load_protopnet(bare, mean=IMAGENET[0], std=IMAGENET[1]).model.normalisation == CHEN
    assert load_protopnet(bare, mean=[127.5], std=[127.5]).model.normalisation == BERTI
    assert "--mean 0.485" in load_protopnet(bare).checkpoint.notes.assumed[0]
    with pytest.raises(CheckpointError, match="Give --mean and --std"):
        load_protopnet(bare, mean=[0.3], std=[0])


@pytest.mark.parametrize(
    ("backbone", "change", "message"),
    [
        ("vgg", lambda layers: layers.pop(-1), "nothing where a VGG-9 has features.features.16"),
        ("vgg", lambda layers: layers.__setitem__(2, nn.AvgPool2d(2)), "features.2 is a AvgPool2d"),
        ("vgg_bn", lambda layers: setattr(layers[0], "stride", (2, 2)), "has the stride"),
        ("densenet", lambda layers: delattr(layers, "final_relu"), "has features.features.final_relu"),
        ("densenet", lambda layers: setattr(layers.transition3.pool, "stride", 1), "pool has the stride"),
    ],
)
def test_a_changed_backbone_is_refused(tmp_path, backbone, change, message):
    path = Chen(backbone).save(tmp_path / "a.pth", lambda net: change(net.features.features))
    with pytest.raises(CheckpointError, match=message):
        load_protopnet(path)
