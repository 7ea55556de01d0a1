import csv
import json
import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.serialization import config

import radedge
from radedge.errors import CheckpointError, UsageError
from radedge_build.checkpoint import read_checkpoint
from radedge_build.radformer.build import load_radformer
from support.models import save, scan, small_radformer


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


def test_metadata_may_be_written_as_python_prints_it(tmp_path):
    from safetensors.torch import save_file

    save_file({"w": torch.ones(9)}, path := tmp_path / "model", {"crop_clahe": "False", "classes": "None"})
    checkpoint = read_checkpoint(path, "w")
    assert checkpoint.recorded("crop_clahe", bool) is False
    assert checkpoint.recorded("classes") is None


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
    recorded["positive"] = "stone"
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


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_same_weights(loaded, model):
    torch.testing.assert_close(
        dict(loaded.named_parameters()), dict(model.named_parameters()), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: {"state_dict": prefixed("model.", s) | {"criterion.weight": torch.ones(3)}, "epoch": 3},
        lambda s: prefixed("module._orig_mod.", s),
        lambda s: {key.replace("local_branch.", "local_branch._orig_mod."): v for key, v in s.items()},
        lambda s: {"ema": s, "best": torch.tensor(0.9), "scores": {"mean": 0.9, "std": 0.01}},
        lambda s: {
            "run": {"net": s},
            "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
            "at": Path("a"),
        },
        lambda s: prefixed("module.", s) | {"n_averaged": torch.tensor(4)},
        lambda s: {"state_dict": s, "copy": dict(s)},
    ],
)
def test_the_model_is_found_however_a_trainer_wrapped_it(model, tmp_path, wrap):
    torch.save(wrap(model.state_dict()), tmp_path / "a.ckpt")
    loaded, settings = load_radformer(tmp_path / "a.ckpt")
    assert_same_weights(loaded, model)
    assert settings.mean == (0.485, 0.456, 0.406)


def test_a_layer_beside_a_wrapped_model_is_not_dropped(model, tmp_path):
    torch.save(
        prefixed("model.", model.state_dict()) | {"head.weight": torch.ones(3, 3)}, tmp_path / "a.ckpt"
    )
    with pytest.raises(CheckpointError, match=r"it has head\.weight"):
        load_radformer(tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda a, b: {"state_dict": a, "state_dict_ema": b}, ("state_dict", "state_dict_ema")),
        (lambda a, b: prefixed("model.", a) | prefixed("ema.module.", b), ("model", "ema")),
        (lambda a, b: prefixed("ema.", b) | a, ("top", "ema")),
    ],
)
def test_the_user_chooses_between_two_sets_of_weights(model, tmp_path, wrap, names):
    models = model, small_radformer(seed=1)
    torch.save(wrap(*(each.state_dict() for each in models)), path := tmp_path / "a.pth")
    for weights in (None, "absent"):
        with pytest.raises(CheckpointError, match=f"--weights {names[1]}"):
            load_radformer(path, weights=weights)
    for name, each in zip(names, models, strict=True):
        assert_same_weights(load_radformer(path, weights=name)[0], each)


@pytest.mark.parametrize(
    "recorded",
    [
        {
            "args": Namespace(
                nhead=4, mean=[0.2] * 3, std=0.25, classes=3, crop=True, class_names=("a", "b", "cancer")
            )
        },
        {"hyper_parameters": {"num_heads": np.int64(4), "norm_mean": np.full(3, 51.0), "norm_std": [63.75]}}
        | {"class_to_idx": {"cancer": 2, "a": 0, "b": 1}},
        {"heads": 4, "mean": torch.full((1, 3, 1, 1), 0.2), "config": {"data": {"std": (0.25,) * 3}}}
        | {"id2label": {"1": "b", "0": "a", "2": "cancer"}, "input_size": (3, 224, 224)},
    ],
)
def test_options_saved_beside_the_weights_are_used(model, tmp_path, recorded):
    torch.save({"state_dict": model.state_dict(), **recorded}, tmp_path / "a.pth")
    loaded, settings = load_radformer(tmp_path / "a.pth")
    assert loaded.architecture.heads == 4
    assert settings.mean == (0.2,) * 3
    assert settings.std == (0.25,) * 3
    assert settings.classes == ("a", "b", "cancer")


@pytest.mark.parametrize(
    ("recorded", "message"),
    [
        ({"img_size": 256}, "size 256, .* only with 224"),
        ({"config": {"input_size": [224, 320]}}, "size 224, 320"),
        ({"config": {"activation": "GELU"}}, "activation gelu"),
        ({"config": {"last_stride": 1}}, "last_stride 1"),
        ({"heads": 4, "config": {"nhead": 8}}, "is [48], but its .* is [48]"),
        ({"mean": [0.1, 0.2]}, "its mean, .* cannot be read"),
    ],
)
@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_recorded_options_that_cannot_be_honoured_are_refused(model, tmp_path, recorded, message, form):
    if form == "torch":
        torch.save({"model": model.state_dict(), **recorded}, tmp_path / "a")
    else:
        save(model, tmp_path / "a", **{key: json.dumps(value) for key, value in recorded.items()})
    with pytest.raises(CheckpointError, match=message):
        load_radformer(tmp_path / "a")


def test_build_asks_for_the_positive_class_and_ends_with_what_it_read_and_assumed(cli, tmp_path):
    path = save(small_radformer(classes=2), tmp_path / "two.safetensors", crop="paper")
    command = "build", "radformer", path, "-o", tmp_path / "bundle", "--classes", "carcinoma,cyst"
    for options, message in [
        ((), "Name it with --positive"),
        (("--positive", "stone"), "Give one of carcinoma, cyst"),
        (("--positive", "cyst", "--anatomy", "gall"), "not one of abdomen"),
    ]:
        status, _, messages = cli(*command, *options)
        assert status == 2
        assert message in messages
    status, _, messages = cli(*command, "--positive", "Carcinoma", "--anatomy", "abdomen")
    assert status == 0
    known, assumed = messages.split("Read from the files:")[1].split("Assumed")
    assert "crop paper" in known
    assert "heads 16" in assumed
    assert "size 224" in assumed

    Image.fromarray(scan()).save(tmp_path / "scan.png")
    with radedge.load(tmp_path / "bundle", "cpu") as loaded:
        assert loaded.bundle.manifest.settings["anatomy"] == "abdomen"
        result = loaded(scan())
    assert result.suspicion == pytest.approx(
        result.logits["fusion"][0] - result.logits["fusion"][1], abs=1e-5
    )
    options = "-o", tmp_path / "run", "--no-pictures", "--workers", 0
    assert cli("classify", tmp_path / "bundle", tmp_path / "scan.png", *options)[0] == 0
    (row,) = csv.DictReader((tmp_path / "run/inputs.csv").read_text().splitlines())
    assert float(row["suspicion"]) == pytest.approx(result.probabilities[0], abs=1e-3)
