import csv
import json
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file

import radedge
from radedge.core.frames import Frame
from radedge.core.geometry import Box
from radedge.errors import CheckpointError
from radedge.readers.labels import read_cases
from radedge_build.backbones import Backbone, ResNet, Stage
from radedge_build.radformer.build import load_radformer
from radedge_build.radformer.model import Architecture, BagNet
from radedge_build.train import presets, ultrasound
from radedge_build.train.folder import training_folder
from radedge_build.train.loop import stepped
from radedge_build.train.presets import start_from
from radedge_build.train.radformer import _Training
from radedge_build.train.ultrasound import Sample, samples_of
from support.dicom import picture, region, write_ultrasound
from support.shared import shared


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def train(cli, scans):
    return lambda *options, data=scans: cli("train", "radformer", data, "--preset", "tiny", "-o", *options)


def test_the_loss_falls_and_the_runtime_gives_what_training_saw(train, cli, scans, tmp_path):
    status, figures, messages = train(tmp_path / "run", "--epochs", "8,4,4", "--binarisation", "hysteresis")
    assert status == 0, messages
    assert "joint 4/4" in messages
    for stage in ("global", "local", "joint"):
        losses = [float(row["loss"]) for row in rows(tmp_path / "run/history.csv") if row["stage"] == stage]
        assert losses[-1] < losses[0]

    checkpoint = tmp_path / "run/radformer.safetensors"
    assert cli("build", "radformer", checkpoint, "-o", tmp_path / "bundle")[0] == 0
    model, settings = load_radformer(checkpoint)
    assert (settings.crop, settings.binarisation) == ("paper", "hysteresis")
    training = _Training(presets.RADFORMER["tiny"], settings, torch.device("cpu"))
    training.model, samples = model, samples_of(read_cases(scans))
    expected = torch.stack(training._forward("joint", list(map(training._prepare, samples)))[0], dim=1)
    with radedge.load(tmp_path / "bundle", "cpu") as runtime:
        found = [list(runtime(sample.frame).logits.values()) for sample in samples]
    np.testing.assert_allclose(found, expected, atol=1e-4)

    assert cli("classify", tmp_path / "bundle", scans.parent, "-o", tmp_path / "out", "--no-pictures")[0] == 0
    assert cli("evaluate", tmp_path / "out", "--labels", tmp_path / "run/split.csv", "--split", "val")[0] == 0
    accuracy = json.loads((tmp_path / "run/training.json").read_text())["result"]["accuracy"]
    assert f"accuracy {accuracy:.3f}" in figures
    assert f'"accuracy": {accuracy}' in (tmp_path / "out/evaluation.json").read_text()


@pytest.mark.parametrize("thrifty", [False, True])
def test_stages_freeze_the_rest_and_resuming_changes_nothing(
    thrifty, train, stop_after, monkeypatch, tmp_path
):
    monkeypatch.setitem(presets.RADFORMER, "tiny", replace(presets.RADFORMER["tiny"], thrifty=thrifty))
    assert train(tmp_path / "whole", "--epochs", "2,1,1")[0] == 0
    stop_after("global 1/2", "global 2/2", "local 1/1")
    states = []
    for _ in range(3):
        assert train(tmp_path / "broken", "--epochs", "2,1,1")[0] != 0
        states.append(torch.load(tmp_path / "broken/state.pt")["model"])
    assert "Resuming after local epoch 1" in train(tmp_path / "broken", "--epochs", "2,1,1")[2]
    whole, broken = (load_file(tmp_path / name / "radformer.safetensors") for name in ("whole", "broken"))

    def changed(a, b):
        return {key.partition("_")[0] for key in a if not torch.equal(a[key], b[key])}

    assert not changed(whole, broken)
    assert list(map(changed, states, [*states[1:], broken])) == [
        {"global"},
        {"local"},
        {"global", "local", "fusion"},
    ]


def test_a_folder_is_kept_from_other_options_and_other_files(train, tmp_path):
    run = tmp_path / "run"
    assert train(run, "--epochs", 1)[0] == 0
    weights = (run / "radformer.safetensors").read_bytes()
    status, figures, messages = train(run, "--epochs", 1)
    assert status == 0
    assert "accuracy" in figures
    assert "global 1/1" not in messages
    assert "seed 0, not 1" in train(run, "--epochs", 1, "--seed", 1)[2]
    assert "holds other files" in train(tmp_path, "--force")[2]
    with training_folder(tmp_path / "busy", {"model": "radformer"}, ["weights"], force=False):
        assert "another training" in train(tmp_path / "busy", "--force")[2]
    assert train(run, "--imagenet", tmp_path / "absent.pth", "--force")[0] == 2
    assert "would replace it" in train(run, "--imagenet", run / "radformer.safetensors", "--force")[2]
    assert (run / "radformer.safetensors").read_bytes() == weights

    (run / "notes.txt").write_text("mine")
    assert train(run, "--epochs", 1, "--seed", 1, "--force")[0] == 0
    assert (run / "radformer.safetensors").read_bytes() != weights
    assert (run / "notes.txt").exists()


def test_folds_of_class_folders(train, scans, stop_after, tmp_path):
    for case in read_cases(scans)[:6]:
        (
            folder := tmp_path
            / "data"
            / {"normal": "Liver", "benign": "Cyst", "malignant": "Mass"}[case.label]
        ).mkdir(parents=True, exist_ok=True)
        shutil.copy(case.path, folder)
    assert train(tmp_path / "run", "--epochs", 1, "--folds", 3, "--seed", 1)[0] == 0
    stop_after("local 1/1")
    options = "--epochs", 1, "--folds", 2, "--positive", "mass", "--anatomy", "abdomen"
    assert train(tmp_path / "run", *options, "--force", data=tmp_path / "data")[0] != 0
    status, figures, messages = train(tmp_path / "run", *options, data=tmp_path / "data")
    assert "Resuming" in messages
    assert not (tmp_path / "run/fold-3").exists()
    assert status == 0
    assert "±" in figures
    assert "patient ID" in messages
    held = [
        row["path"]
        for n in (1, 2)
        for row in rows(tmp_path / f"run/fold-{n}/split.csv")
        if row["split"] == "val"
    ]
    assert len(held) == len(set(held)) == 6
    settings = load_radformer(tmp_path / "run/fold-2/radformer.safetensors")[1]
    assert settings.classes == ("Cyst", "Liver", "Mass")
    assert (settings.positive, settings.anatomy) == ("Mass", "abdomen")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("path,label", "path,kind", "line 1 lacks label"),
        ("0-4.png,benign", "0-4.png,bening", "line 6: the label 'bening'"),
        ("0-4.png,benign", "0-4.png,", "line 6: label is ''"),
        ("0-4.png", "0-99.png", "line 6: path is 'phantom-0-99.png'; there is no such file"),
        ("0-4.png,benign", "0-2.png,benign", "line 6: its image has another label at .*line 4"),
        ("phantom-0-4.png", "blank.png", "line 6: .*blank.png is blank"),
        ("phantom-0-4.png", "cut.png", "line 6: .*cut.png"),
    ],
)
def test_a_bad_row_is_refused_before_training(old, new, message, train, scans, tmp_path):

    data = shutil.copytree(scans.parent, tmp_path / "data")
    Image.new("L", (64, 64), 7).save(data / "blank.png")
    (data / "cut.png").write_bytes((data / "phantom-0-4.png").read_bytes()[:9000])
    (data / "labels.csv").write_text(scans.read_text().replace(old, new))
    status, _, messages = train(tmp_path / "run", data=data / "labels.csv")
    assert status == 2
    assert re.search(message, messages), messages
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "options",
    [
        ("--epochs", "1,2"),
        ("--epochs", 0),
        ("--rate", "nan"),
        ("--binarisation", "x"),
        ("--device", "cuda:99"),
    ],
)
def test_a_bad_option_is_one_line(options, train, tmp_path):
    status, _, messages = train(tmp_path / "run", *options)
    assert (status, messages.count("\n"), messages[:6]) == (2, 1, "error:")


def test_a_cine_gives_a_few_frames_of_its_tissue_region(tmp_path):
    (tmp_path / "benign").mkdir()
    frames = [picture(seed=n) * (n > 10) for n in range(40)]
    write_ultrasound(tmp_path / "benign/cine.dcm", frames, regions=[region(8, 4, 47, 43)])
    samples = samples_of(read_cases(tmp_path))
    assert [sample.frame.index for sample in samples] == [12, 17, 22, 27, 32, 37]
    assert {sample.load()[1].region for sample in samples} == {(8, 4, 48, 44)}


def test_only_the_scan_is_learnt_and_boxes_turn_with_a_turned_picture(scans, tmp_path):
    screen = np.pad(np.asarray(Image.open(scans.with_name("phantom-0-1.png"))), ((100, 60), (200, 120)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(screen[::-1, ::-1]).save(tmp_path / "a.png", exif=exif)
    boxes = "a.png,benign,300,200,40,30", "a.png,benign,400,250,20,20"
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,x,y,width,height", *boxes]))
    (sample,) = samples_of(read_cases(tmp_path / "labels.csv"))
    assert sample.pane == pytest.approx((200, 100, 680, 500), abs=4)
    assert sample.lesion == (380, 290, 500, 360)


def test_the_paper_preset_is_the_authors_model():
    lines = shared("vectors/radformer_state_dict.tsv").read_text().splitlines()
    cells = [line.split("\t") for line in lines[1:]]
    shapes = {key: json.loads(f"[{shape}]") for key, shape, _ in cells if "weight" in key}
    paper = presets.RADFORMER["paper"]
    assert Architecture.from_shapes(shapes) == Architecture(
        paper.resnet, paper.bagnet, paper.layers, paper.hidden, 3
    )
    assert [stepped(done, 60) for done in (0, 4.9, 5, 10)] == pytest.approx([1, 1, 0.8, 0.64])


def test_imagenet_weights_come_from_timm_or_a_file(monkeypatch, tmp_path):
    import timm

    theirs = timm.create_model("resnet18").eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: {"resnet18.a1_in1k": theirs}[name])
    torch.save(theirs.state_dict(), tmp_path / "resnet.pth")
    image = torch.rand(1, 3, 64, 64)
    for source in (presets.PROTOPNET["paper"].imagenet, str(tmp_path / "resnet.pth")):
        start_from(ours := ResNet(presets.PROTOPNET["paper"].resnet, 3).eval(), source)
        torch.testing.assert_close(ours(image), theirs.forward_features(image))
    start_from(short := ResNet(presets.RADFORMER["compact"].resnet, 3), source)
    assert torch.equal(short.layer3[1].conv2.weight, theirs.layer3[1].conv2.weight)
    with pytest.raises(CheckpointError, match="stem and first stage"):
        start_from(ResNet(presets.RADFORMER["tiny"].resnet, 3), source)
    with pytest.raises(CheckpointError, match=r"resnet19: .*--imagenet FILE"):
        start_from(short, "resnet19")


def test_bagnet_starts_from_a_resnet_with_its_kernels_summed(tmp_path):
    paper = presets.RADFORMER["paper"]
    assert paper.imagenet == paper.bagnet_weights == "resnet50.tv_in1k"
    shape = Backbone(16, tuple(Stage(2, 8, 32) for _ in range(4)))
    torch.save((resnet := ResNet(shape, 0)).state_dict(), source := tmp_path / "resnet.pth")
    start_from(bagnet := BagNet(shape, 3), str(source))
    assert torch.equal(bagnet.layer2[0].conv2.weight, resnet.layer2[0].conv2.weight)
    summed = resnet.layer2[1].conv2.weight.sum((2, 3), keepdim=True)
    torch.testing.assert_close(bagnet.layer2[1].conv2.weight, summed)
    image = torch.rand(1, 3, 4, 4)
    assert torch.equal(bagnet.conv1(image)[:, :3], image)

    start_from(narrow := BagNet(presets.RADFORMER["tiny"].bagnet, 3), str(source))
    ours, theirs = narrow.layer3[0].conv2.weight.flatten(), resnet.layer3[0].conv2.weight[:4, :4].flatten()
    assert torch.cosine_similarity(ours, theirs, dim=0).item() == pytest.approx(1)


@pytest.mark.parametrize("shape", [(120, 300), (160, 160), (260, 130, 3)])
def test_a_views_label_and_lesion_are_true_wherever_the_lesion_lies(shape, monkeypatch):
    monkeypatch.setattr(ultrasound, "_as_another_scanner", lambda square, random: square)
    random, labels = np.random.default_rng(0), set()
    for _ in range(60):
        x, y = random.integers(0, (shape[1] - 30, shape[0] - 30)).tolist()
        pixels, box = np.full(shape, 60, np.uint8), Box(x, y, x + 30, y + 30)
        pixels[box.slices] = 250
        sample = Sample(
            Path("a.png"),
            "malignant",
            "",
            frame=Frame("a.png", 0, pixels.copy),
            pane=Box.whole(shape),
            lesion=box,
        )
        view = ultrasound.augmented(sample, "normal", random)
        bright = np.atleast_3d(view.shown[0])[:, :, 0] > 155
        labels.add(view.label)
        assert bright.sum() > 400 if view.label == "malignant" else not bright.any()
        assert (bright != (view.lesion > 127)).sum() < 60
    assert labels == {"normal", "malignant"}


def test_a_half_finished_folder_of_format_1_resumes_with_the_recipe_that_it_began_with(
    train, stop_after, monkeypatch, tmp_path
):
    with tarfile.open(Path(__file__).parents[1] / "formats/0.5.0-training.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setitem(presets.RADFORMER, "tiny", replace(presets.RADFORMER["tiny"], hidden=4, thrifty=True))
    run, data = tmp_path / "training", tmp_path / "labelled/labels.csv"
    header, *lines = (
        data.read_text().splitlines()
    )  # Columns that were ignored then must not change the split.
    data.write_text("\n".join([f"{header},study,frame", *(f"{line},S1,x" for line in lines)]))
    history, before = rows(run / "history.csv"), torch.load(run / "state.pt")["model"]
    assert "seed 0, not 1" in train(run, "--seed", 1, data=data)[2]
    stop_after("local 2/2")
    assert "Resuming after local epoch 1" in train(run, data=data)[2]
    after = torch.load(run / "state.pt")["model"]
    assert all(torch.equal(after[key], before[key]) for key in before if key.startswith("global"))
    assert train(run, data=data)[0] == 0
    assert [row["stage"] for row in rows(run / "history.csv")] == ["global", "local", "local", "joint"]
    assert [row["loss"] for row in rows(run / "history.csv")[:2]] == [row["loss"] for row in history]
    assert load_radformer(run / "radformer.safetensors")[1].crop == "paper"


def test_gbcus_test_list_is_never_trained_on(cli, scans, tmp_path):
    shutil.copytree(scans.parent, tmp_path / "imgs")
    lines = [f"phantom-0-{number}.png,{number % 3}\r\n" for number in range(15)]
    (tmp_path / "train.txt").write_text("".join(lines[3:]))
    (tmp_path / "test.txt").write_text("".join(lines[:3]))
    lists = tmp_path / "train.txt", tmp_path / "test.txt"
    assert (
        cli("train", "radformer", *lists, "--preset", "tiny", "--epochs", 1, "-o", tmp_path / "run")[0] == 0
    )
    held = [row["label"] for row in rows(tmp_path / "run/split.csv")[12:] if row["split"] == "test"]
    assert held == ["normal", "benign", "malignant"]
    assert "train.txt" in cli("train", "radformer", tmp_path, "-o", tmp_path / "other")[2]
