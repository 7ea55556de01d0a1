import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

from radedge.errors import CheckpointError, UsageError
from radedge_build.radformer.build import load_radformer
from support.models import save, small_radformer


@pytest.fixture(scope="module")
def model():
    return small_radformer()


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("form", ["plain", "wrapped", "old", "safetensors"])
def test_every_way_of_saving_loads_the_same_weights(model, tmp_path, prefix, form):
    from safetensors.torch import save_file

    state, path = {prefix + key: value for key, value in model.state_dict().items()}, tmp_path / "model.pkl"
    if form == "safetensors":
        save_file(state, path)
    else:
        content = (
            {"best": np.float64(0.9), "losses": np.ones(3), "options": Namespace(rate=1), "state_dict": state}
            if form == "wrapped"
            else state
        )
        torch.save(content, path, _use_new_zipfile_serialization=form != "old")
    loaded, settings = load_radformer(path)
    assert (loaded.architecture, settings.crop) == (model.architecture, "release")
    for key, value in model.named_parameters():
        assert torch.equal(loaded.state_dict()[key], value)


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Trap()}, tmp_path / "trap.pkl")
    with pytest.raises(CheckpointError, match="never runs code"):
        load_radformer(tmp_path / "trap.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"fc.weight": torch.ones(2, 2)}, "no global_branch.net.conv1.weight.*fc.weight"),
        (lambda s: [1, 2], "no state dict"),
        (lambda s: {k: v for k, v in s.items() if k != "local_branch.bn1.bias"}, "no local_branch.bn1.bias"),
        (lambda s: s | {"fusion_branch.position": torch.ones(2)}, "fusion_branch.position, which"),
        (lambda s: s | {"local_branch.fc.bias": torch.ones(4)}, r"shape \(4,\), not \(3,\)"),
        (lambda s: s | {"local_branch.fc.bias": torch.full((3,), torch.nan)}, "NaN"),
        (lambda s: s | {"local_branch.layer4.0.conv3.weight": torch.ones(64, 4, 1, 1)}, "width is 64"),
    ],
)
def test_another_model_is_refused_with_the_tensor_at_fault(model, tmp_path, change, message):
    torch.save(change(model.state_dict()), tmp_path / "other.pkl")
    with pytest.raises(CheckpointError, match=f"other.pkl: .*{message}"):
        load_radformer(tmp_path / "other.pkl")


@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_a_truncated_checkpoint_is_refused(model, tmp_path, form):
    path = tmp_path / "cut"
    save(model, path) if form == "safetensors" else torch.save(model.state_dict(), path)
    for size in [*sorted(np.random.default_rng(0).integers(path.stat().st_size, size=8), reverse=True), 5, 0]:
        os.truncate(path, size)
        with pytest.raises(CheckpointError, match="cut: "):
            load_radformer(path)


@pytest.mark.parametrize("form", ["torch", "old", "safetensors"])
def test_a_corrupt_checkpoint_is_refused_or_has_lost_nothing(model, tmp_path, form):
    path, state, random = tmp_path / "changed", model.state_dict(), np.random.default_rng(0)
    torch.save(state, path, _use_new_zipfile_serialization=form == "torch")
    data = np.fromfile(save(model, path, heads="16") if form == "safetensors" else path, np.uint8)
    # Only the zip format has checksums, so the others' weights can change unnoticed.
    reaches, refused = [200, 8000, len(data) if form == "torch" else 20000] * 10, 0
    for reach in reaches:
        changed = data.copy()
        changed[random.integers(reach)] ^= random.integers(1, 256, dtype=np.uint8)
        changed.tofile(path)
        try:
            loaded, _ = load_radformer(path)
        except CheckpointError as error:
            refused += str(error).startswith(f"{path}: ")
        else:
            assert form != "torch" or all(torch.equal(state[k], v) for k, v in loaded.named_parameters())
    assert refused > len(reaches) / 2


def test_a_checkpoint_saved_without_checksums_loads(model, tmp_path):
    with config.patch({"save.compute_crc32": False}):
        torch.save(model.state_dict(), tmp_path / "quick.pkl")
    assert load_radformer(tmp_path / "quick.pkl")[0].architecture == model.architecture


def test_what_a_checkpoint_records_is_used_and_never_overridden(tmp_path):
    recorded = {"crop": "paper", "binarisation": "hysteresis", "classes": '["clear", "stone"]', "heads": "4"}
    path = save(small_radformer(classes=2, heads=4), tmp_path / "own.safetensors", **recorded)
    loaded, settings = load_radformer(path, crop="paper")
    assert (settings.crop, settings.binarisation, settings.classes) == (
        "paper",
        "hysteresis",
        ("clear", "stone"),
    )
    assert loaded.architecture.heads == 4
    with pytest.raises(UsageError, match="trained with crop paper, not release"):
        load_radformer(path, crop="release")


def test_classes_are_never_guessed(tmp_path):
    path = save(small_radformer(classes=2), tmp_path / "two.safetensors")
    with pytest.raises(UsageError, match="--classes"):
        load_radformer(path)
    assert load_radformer(path, classes=["benign", "malignant"])[1].classes == ("benign", "malignant")
