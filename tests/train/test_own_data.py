"""Training from a user's checkpoint, and from the marks that a worklist exports."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import radedge
from radedge.bundle import Bundle
from radedge.bundle.folder import sha256_of
from radedge.core.geometry import Box
from radedge.errors import UsageError
from radedge.readers.labels import read_cases
from radedge_build.dbt.classifier import load_protopnet
from radedge_build.dbt.protopnet import CHEN
from radedge_build.radformer.build import load_radformer
from radedge_build.train.marks import from_slices, read_marks
from radedge_build.train.presets import RADFORMER
from radedge_build.train.radformer import _Training
from radedge_build.train.splits import patients_of
from radedge_build.train.ultrasound import samples_of
from support.chen import IMAGENET, Chen
from support.dicom import picture, write_ultrasound
from support.models import save, small_radformer
from support.volumes import breast, write_series, write_volume

HEADER = (
    "path,label,patient,study,view,frame,slice,x,y,width,height,"
    "mark,predicted,finding,source,time,run,result,findings"
)
STILL = "--preset", "tiny", "--epochs", 1, "--rate", 1e-12


def marks_table(path, *rows):
    lines = [",".join(str(row.get(name, "")) for name in HEADER.split(",")) for row in rows]
    path.write_text("\n".join([HEADER, *lines]), encoding="utf-8-sig")
    return path


def test_radformer_starts_from_a_checkpoint_with_other_classes(cli, scans, stop_after, tmp_path):
    given = small_radformer(classes=2, heads=4)
    path = save(given, tmp_path / "lab.safetensors", classes='["cancer", "cyst"]', heads="4", mean="0.3")
    command = "train", "radformer", scans, *STILL, "--weights", path, "-o", tmp_path / "run"
    stop_after("global 1/1")
    assert "lacks: normal, benign" in cli(*command)[2]
    status, _, messages = cli(*command)
    assert status == 0, messages
    assert "Resuming after global epoch 1" in messages

    model, settings = load_radformer(trained := tmp_path / "run/radformer.safetensors")
    assert (settings.crop, settings.mean, model.architecture.heads) == ("release", (0.3,) * 3, 4)
    torch.testing.assert_close(model.local_branch.conv2.weight, given.local_branch.conv2.weight)
    torch.testing.assert_close(model.fusion_branch.dense.weight[2], given.fusion_branch.dense.weight[0])
    assert cli("build", "radformer", trained, "-o", tmp_path / "bundle")[0] == 0
    origin = Bundle.open(tmp_path / "bundle").manifest.weights.origin
    assert origin == f"radformer.safetensors, fine-tuned from lab.safetensors (sha256 {sha256_of(path)})"

    training, sample = (
        _Training(RADFORMER["tiny"], settings, torch.device("cpu")),
        samples_of(read_cases(scans)[:1])[0],
    )
    training.model = model
    with radedge.load(tmp_path / "bundle", "cpu") as runtime:
        seen = training._forward("joint", [training._prepare(sample)])[0][1][0]
        np.testing.assert_allclose(runtime(sample.frame).logits["local"], seen, atol=1e-4)

    save(small_radformer(1, classes=2, heads=4), path, classes='["cancer", "cyst"]', heads="4", mean="0.3")
    assert "weights_sha256" in cli(*command)[2]
    assert "both give first weights" in cli(*command, "--imagenet", "none")[2]


def test_protopnet_keeps_a_checkpoints_backbone_and_its_prototypes_of_shared_classes(
    cli, slices, stop_after, tmp_path
):
    chen = Chen("vgg", IMAGENET)
    recorded = {"mean": IMAGENET[0], "std": IMAGENET[1], "classes": ["malignant", "cyst"]}
    path = chen.save(tmp_path / "lab.pth", lambda net: vars(net).update(recorded))
    command = (
        "train",
        "protopnet",
        slices,
        *STILL,
        "--prototypes",
        1,
        "--weights",
        path,
        "-o",
        tmp_path / "run",
    )
    stop_after("warm-up 1/1")
    assert "lacks: benign" in cli(*command)[2]
    state = torch.load(tmp_path / "run/state.pt")["model"]
    assert state["identity"].argmax(dim=1).tolist() == [0, 1, 1]
    torch.testing.assert_close(state["net.prototype_vectors"][1:], chen.prototypes[:2])
    status, _, messages = cli(*command)
    assert status == 0, messages

    trained = tmp_path / "run/protopnet.safetensors"
    assert load_protopnet(trained, pictures=tmp_path / "run/prototypes").model.normalisation == CHEN
    torch.testing.assert_close(load_file(trained)["features.features.0.weight"], chen.layers[0].weight)
    assert json.loads((tmp_path / "run/training.json").read_text())["options"]["weights_sha256"] == sha256_of(
        path
    )


def test_marks_give_the_frames_that_they_name_and_keep_a_patient_together(tmp_path):
    frames = [picture(seed=n) for n in range(20)]
    clip, still = (write_ultrasound(tmp_path / f"{n}.dcm", frames[:n], PatientID="P1") for n in (20, 1))
    rows = [
        {"path": clip, "label": "malignant", "frame": 7, "mark": "right", "study": "S1"},
        {"path": clip, "label": "normal", "frame": 0, "mark": "wrong", "study": "S1"},
        {"path": clip, "frame": 9, "mark": "unsure", "study": "S1"},
        {"path": still, "label": "benign", "mark": "right", "study": "S2"},
    ]
    samples = samples_of(read_cases(marks_table(tmp_path / "marks.csv", *rows)))
    assert [(s.frame.index, s.label) for s in samples] == [(7, "malignant"), (0, "normal"), (0, "benign")]
    assert set(patients_of(samples)) == {"p1"}
    with pytest.raises(UsageError, match=r"line 2.*frames 0 to 19"):
        samples_of(read_cases(marks_table(tmp_path / "marks.csv", rows[0] | {"frame": 20})))


def test_marks_give_boxes_on_their_own_slices_and_no_doubtful_negatives(tmp_path):
    values, box = breast(6), {"x": 4, "y": 6, "width": 10, "height": 12}
    first = write_series(tmp_path / "series", values)[0]
    missed, unfinished = (write_volume(tmp_path / f"{name}.dcm", values) for name in ("missed", "unfinished"))
    table = marks_table(
        tmp_path / "marks.csv",
        {"path": first, "label": "cancer", "slice": 4, "mark": "right", "finding": 1, **box},
        {"path": first, "label": "normal", "slice": 1, "mark": "wrong", "finding": 2, "findings": 2, **box},
        {"path": unfinished, "label": "normal", "slice": 1, "mark": "wrong", "finding": 2, "findings": 2},
        {"path": missed, "slice": 2, "mark": "right", "finding": 1, **box},
        {"path": missed, "label": "normal", "slice": 5, "mark": "wrong", "finding": 2},
        {"path": missed, "label": "cancer", "slice": 3, "mark": "wrong"},
        {"path": missed, "slice": 0, "mark": "unsure", "finding": 3, **box},
    )
    marks, _ = read_marks(table, None, None, ["benign", "cancer"])
    lesion = Box(4, 6, 14, 18)
    assert [(m.label, m.slice, m.box) for m in marks] == [
        ("cancer", 4, lesion),
        ("normal", 1, None),
        ("lesion", 2, lesion),
    ]
    (shown,) = from_slices(marks[:1], lambda own: {own[0].slice}, lambda pixels, *_: pixels)
    assert np.corrcoef(shown[:, :20].ravel(), values[4, :, :20].ravel())[0, 1] > 0.99
