import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import radedge
from radedge.core.geometry import Box
from radedge.errors import UsageError
from radedge.pipelines.dbt.host_steps import HostDetection
from radedge.pipelines.dbt.tissue import read_slice
from radedge.readers import read_volume
from radedge_build.dbt.classifier import load_protopnet
from radedge_build.dbt.yolo import load_yolo
from radedge_build.train import detector as canvases
from radedge_build.train import presets
from radedge_build.train.marks import Mark, read_marks
from radedge_build.train.protopnet import Crop, _Training, as_input, crops_of, worth_keeping
from support.shared import shared

CPU = torch.device("cpu")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def train(cli, slices):
    return lambda model, *options, data=slices: cli("train", model, data, "--preset", "tiny", "-o", *options)


def test_trained_parts_build_and_the_runtime_gives_their_answers(train, cli, slices, tmp_path):
    for name, model, *options in (
        ("v8", "detector", "--epochs", 12, "--batch", 7),
        ("v5u", "detector", "--epochs", 12, "--batch", 7, "--family", "yolov5u"),
        ("proto", "protopnet", "--epochs", "1,15,2", "--batch", 7, "--rate", 0.01),
    ):
        status, figures, messages = train(model, tmp_path / name, *options)
        assert (status, "on test" in figures) == (0, True), messages
        losses = [float(row["loss"]) for row in rows(tmp_path / name / "history.csv") if row["loss"]]
        assert np.mean(losses[-3:]) < 0.9 * np.mean(losses[:3])
    splits = [
        {(row["patient"], row["split"]) for row in rows(tmp_path / n / "split.csv")} for n in ("proto", "v8")
    ]
    assert splits[0] < splits[1]

    checkpoint, pictures = tmp_path / "proto/protopnet.safetensors", tmp_path / "proto/prototypes"
    model, owners, stored, *_ = load_protopnet(checkpoint)
    classes = stored.recorded("classes", tuple)
    crops = {crop.lesion.path: crop.pixels for crop in crops_of(read_marks(slices, None, None)[0])}
    for number, source in enumerate(rows(pictures / "sources.csv")):
        pixels = np.asarray(Image.open(pictures / f"prototype-img-original{number}.png"))
        assert (source["split"], source["label"]) == ("train", classes[owners[number]])
        assert np.array_equal(pixels, crops[Path(source["path"])])
        patches = model.patches(as_input([pixels], CPU))[0]
        assert (patches - model.prototype_vectors[number]).abs().amax(dim=0).min() < 1e-6

    detectors = [tmp_path / name / f"detector-{name}.pt" for name in ("v5u", "v8")]
    build = "build", "dbt", *(f"--detector={path}" for path in detectors), "--classifier", checkpoint
    assert "without CLAHE" in cli(*build, "--crop-clahe", "-o", tmp_path / "bundle")[2]
    assert cli(*build, "--prototypes", pictures, "--confidence", 0.001, "-o", tmp_path / "bundle")[0] == 0
    with radedge.load(tmp_path / "bundle", "cpu") as runtime:
        assert [(d.family, d.limit) for d in runtime.settings.detectors] == [
            ("yolov5u", (64, 64)),
            ("yolov8", (64, 64)),
        ]
        for pixels in list(crops.values())[:4]:
            expected = model(as_input([pixels], CPU))["logits"][0]
            np.testing.assert_allclose(runtime.classify_crop(pixels).logits, expected, atol=5e-3)

    assert cli(*build[:3], *build[4:], "--confidence", 0.001, "-o", tmp_path / "one")[0] == 0
    with (tmp_path / "store").open("w+b") as store, radedge.load(tmp_path / "one", "cpu") as runtime:
        (canvas,) = canvases.canvases_of(read_marks(slices, None, None)[0][:1], 64, 0, store)
        best = (
            load_yolo(detectors[0])
            .model(torch.tensor(canvas.load()).expand(1, 3, -1, -1) / 255)[0][0, 4]
            .max()
        )
        assert runtime(read_volume(slices.with_name("0.png"))).findings[0].score == pytest.approx(
            float(best), rel=1e-3
        )


@pytest.mark.parametrize(
    ("model", "stops"),
    [("detector", ["detector 1/2"]), ("protopnet", ["joint 1/2", "projection 1/1", "pruning 1/1"])],
)
def test_resuming_changes_nothing(model, stops, train, stop_after, tmp_path):
    assert train(model, tmp_path / "whole", "--epochs", 2)[0] == 0
    stop_after(*stops)
    assert [train(model, tmp_path / "broken", "--epochs", 2)[0] == 0 for _ in range(len(stops) + 1)][-2:] == [
        False,
        True,
    ]
    whole, broken = (torch.load(tmp_path / name / "state.pt")["model"] for name in ("whole", "broken"))
    assert all(torch.equal(whole[key], broken[key]) for key in whole)


def test_a_detector_starts_from_weights_of_its_own_shape(train, dbt_parts, tmp_path):
    v5, v8 = dbt_parts[0]
    assert "not of this family" in train("detector", tmp_path, "--weights", v5)[2]
    assert train("detector", tmp_path, "--weights", v8, "--epochs", 1, "--rate", 1e-9)[0] == 0
    stems = (load_yolo(path).model.model[0].conv.weight for path in (v8, tmp_path / "detector-v8.pt"))
    torch.testing.assert_close(*stems)


def test_pruning_drops_prototypes_among_strangers_and_renumbers(train, monkeypatch, tmp_path):
    lesions = [Mark(Path(str(n)), label, "") for n, label in enumerate("aaaaaabbbbbb")]
    crops = [Crop(None, lesion, slice) for lesion in lesions for slice in range(7)]
    nearest = [(0, 1, 2, 3, 4, 6), (0, 1, 2, 3, 6, 7), (6, 7, 0, 1, 2, 3), (6, 7, 8, 0, 1, 2)]
    distances = torch.tensor([[near.index(n) if n in near else 9 for near in nearest] for n in range(12)])
    assert worth_keeping("aabb", crops, distances.repeat_interleave(7, dim=0)) == [True, False, False, True]

    monkeypatch.setattr("radedge_build.train.protopnet.worth_keeping", lambda *_: [False, True, True, True])
    assert train("protopnet", tmp_path, "--epochs", 1)[0] == 0
    assert load_protopnet(tmp_path / "protopnet.safetensors").prototype_classes == (0, 1, 1)
    assert np.load(tmp_path / "prototypes/bb.npy")[:, 5].tolist() == [0, 1, 1]
    before = torch.load(tmp_path / "state.pt")["model"]["net.prototype_vectors"]
    assert torch.equal(load_file(tmp_path / "protopnet.safetensors")["prototype_vectors"], before[1:])


def test_bcs_dbt_boxes_land_on_their_lesions_in_the_runtimes_own_input(collection, tmp_path):
    marks, _ = read_marks(*collection, ("benign", "cancer"))
    assert [mark.slices for mark in marks] == [[2, 4, 6, 8, 10, 12, 14], list(range(14, 23))]
    with (tmp_path / "store").open("w+b") as store:
        made = canvases.canvases_of(marks, 64, 0, store)
        image = made[0].load()
    assert [len(canvas.boxes) for canvas in made] == [1] * 5 + [2] + [1] * 8
    assert canvases.chosen_slices(marks, 2) == {0, 1, 2, 4, 6, 8, 10, *range(14, 23)}
    assert made[0].boxes.tolist() == [[13, 10, 25, 22]]
    assert image[10:22, 13:25].min() > image[30:, 8:48].max()

    steps, seen = HostDetection(None), np.empty((1, 1, 64, 64), np.float32)
    slices = [read_slice(read_volume(marks[0].path), 2).picture(turned=True)]
    steps.equalise(slices)
    steps.letterbox(slices, (64, 64), seen)
    assert np.array_equal(seen[0, 0], image / np.float32(255))
    assert len(crops_of(marks)) == 16

    with pytest.raises(UsageError, match="--paths"):
        read_marks(collection[0], None, None)
    collection[0].write_text(collection[0].read_text().replace("0,8,", "0,24,"))
    with pytest.raises(UsageError, match=r"line 2: slice is '24'.* 0 to 23"):
        read_marks(*collection)
    shutil.rmtree(collection[2])
    with pytest.raises(UsageError, match=r"line 2: StudyUID is 'S1'.*--images"):
        read_marks(*collection)


def test_the_real_tables_give_each_lesion_its_slices():
    for row in rows(shared("data/bcs-dbt/BCS-DBT boxes-train-v2.csv")):
        depths = tuple(range(int(row["VolumeSlices"])))
        mark = Mark(Path(), row["Class"], "", box=Box(0, 0, 1, 1), slice=int(row["Slice"]), depths=depths)
        assert len(mark.slices) == (9 if mark.label == "cancer" else 7)
        assert mark.slice in mark.slices
        assert max(abs(index - mark.slice) for index in mark.slices) <= len(depths) / 4
    marks, _ = read_marks(shared("data/mammography/boxes.csv"), None, None)
    assert (len(marks), {mark.split for mark in marks}) == (94, {"train", "val"})
    assert len({mark.patient for mark in marks}) == 42


def test_boxes_follow_their_pixels_through_augmentation():
    random, checked = np.random.default_rng(0), 0
    for _ in range(100):
        image, (x, y) = np.zeros((96, 64), np.uint8), random.integers(0, 44, 2)
        image[y : y + 30, x : x + 20] = 255
        moved, boxes = canvases.augmented(image, np.float32([[x, y, x + 20, y + 30]]), (96, 96), random)
        for box in boxes:
            ys, xs = np.nonzero(moved > 190)
            np.testing.assert_allclose(box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.2)
            checked += 1
    assert checked > 80


@pytest.mark.parametrize(
    ("model", "old", "new", "message"),
    [
        ("detector", ",width", ",wide", "line 1 lacks width"),
        ("detector", "\n4.png", "\n44.png", "line 6: path is '44.png'"),
        ("detector", "P4,14,82", "P4,140,82", "line 6: the box lies outside"),
        (
            "detector",
            "P4,14,82,28,28",
            "P4,.4,.5,.2,.2",
            "line 6: width is '.2'; the box seems to be in fractions",
        ),
        ("detector", "P4,14,82,28,28", "P4,,,,", "line 6: label is 'benign'; a lesion needs its box"),
        ("detector", "benign,P4,", "bening,P4,", "line 6: the label 'bening'"),
        ("protopnet", "benign,P4,", "bening,P4,", "line 6: the label 'bening'"),
        ("protopnet", "benign,P4,", ",P4,", "line 6: the lesion has no label"),
    ],
)
def test_a_bad_row_is_refused_before_training(model, old, new, message, train, slices, tmp_path):
    (tmp_path / "boxes.csv").write_text(slices.read_text().replace(old, new))
    status, _, messages = train(
        model, tmp_path / "run", "--images", slices.parent, data=tmp_path / "boxes.csv"
    )
    assert status == 2
    assert message in messages
    assert not (tmp_path / "run").exists()


def test_the_paper_preset_is_the_authors_model():
    crops = [Crop(None, Mark(Path(), label, "", split="train"), 0) for label in ("benign", "cancer")]
    ours = _Training(presets.PROTOPNET["paper"], ("benign", "cancer"), crops).net.state_dict()
    theirs = [
        line.split("\t") for line in shared("vectors/protopnet_state_dict.tsv").read_text().splitlines()[1:]
    ]
    assert {key: ",".join(map(str, value.shape)) for key, value in ours.items() if value.ndim} == {
        key: shape for key, shape, *_ in theirs if key != "ones" and "num_batches" not in key
    }
