import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.bundle import folder as installed
from radedge.evaluation import evaluate_classifications, evaluate_detections
from radedge.phantoms import breast, ultrasound
from radedge_build.train.phantoms import write_dbt, write_ultrasound
from support.bare import radedge as bare_radedge
from support.detectors import assert_same_findings
from support.places import PLACES, options_for
from support.shared import ROOT, shared

NAMES = ("demo-ultrasound", "demo-dbt")
NOTICE = "for demonstration, not diagnosis"


def lines(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_the_demo_finds_what_it_planted_with_no_pytorch_and_no_network(tmp_path):
    done = bare_radedge("torch onnx onnxruntime safetensors matplotlib cuda", "demo", "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    frames, (volume,) = lines(tmp_path / "ultrasound"), lines(tmp_path / "dbt")
    assert [frame["label"] for frame in frames] == np.repeat(ultrasound.LABELS, 12).tolist()
    assert {finding["label"] for finding in volume["findings"][:2]} == set(breast.LABELS)
    assert "missed" not in done.stdout
    assert all(NOTICE in line["notice"] for line in (*frames, volume))
    assert (tmp_path / "dbt/predictions.csv").read_text().count(NOTICE) == len(volume["findings"])
    assert done.stdout.count(NOTICE) == 2
    pictures = list(tmp_path.rglob("*.png"))
    assert len(pictures) == 1 + len(volume["findings"])
    assert all(str(picture) in done.stdout for picture in pictures)


def test_without_its_bundle_the_demo_says_how_to_get_the_other_half(cli, monkeypatch, tmp_path):
    real = installed.entry_points
    monkeypatch.setattr(
        installed, "entry_points", lambda **key: [] if "demo-dbt" in key.values() else real(**key)
    )
    for _ in range(2):  # It replaces its own results.
        status, results, messages = cli("demo", "-o", tmp_path)
        assert status == 0
        assert "malignant" in results
        assert "pip install ./engines/demo-dbt" in messages
    assert "pip install ./engines/demo-dbt" in cli("screen", "demo-dbt", tmp_path, "-o", tmp_path / "out")[2]

    (tmp_path / "ultrasound/results.jsonl").write_text(mine := '{"source": "mine.dcm"}\n')
    assert cli("demo", "-o", tmp_path)[0] == 2
    assert (tmp_path / "ultrasound/results.jsonl").read_text() == mine


def test_a_lexicon_of_the_demo_bundle_goes_to_a_copy_and_its_report_has_the_notice(cli, tmp_path):
    write_ultrasound(tmp_path / "scans", 3, seed=0)
    (table := tmp_path / "scans/terms.csv").write_text("path,terms\nphantom-0-1.png,smooth\n")
    assert "installed package" in cli("lexicon", "demo-ultrasound", table)[2]
    status, report, _ = cli("lexicon", "demo-ultrasound", table, "-o", tmp_path / "named")
    assert status == 0
    assert NOTICE in report


def test_each_wheel_holds_its_own_bundle_whole_and_not_the_other(tmp_path):
    size = 0
    for name, project in zip(NAMES, (ROOT, ROOT / "engines/demo-dbt"), strict=True):
        command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path / name]
        subprocess.run(command, cwd=project, check=True, capture_output=True)
        with zipfile.ZipFile(next((tmp_path / name).glob("*.whl"))) as wheel:
            held = {entry.filename: entry.file_size for entry in wheel.infolist()}
        manifest, package = Bundle.open(ROOT / "engines" / name).manifest, f"radedge_{name.replace('-', '_')}"
        files = {file for file in held if file.startswith("radedge_demo") and ".dist-info" not in file}
        assert files == {f"{package}/{file}" for file in ("manifest.json", *manifest.files)}
        assert Bundle.open(name).manifest == manifest
        has_text = any(file.endswith("licenses/LICENSE.AGPL-3.0") for file in held)
        assert ("AGPL" in manifest.weights.licence) == has_text == (name == "demo-dbt")
        size += sum(map(held.get, files))
    assert size <= 24e6


@pytest.mark.parametrize(
    ("data", "accuracy", "declined", "cancers_cleared"),
    [("ultrasound", 0.85, 0.05, 1), ("breast", 0.7, 0.1, 0)],
)
def test_the_ultrasound_bundle_is_accurate_on_images_that_it_never_saw(
    cli, tmp_path, data, accuracy, declined, cancers_cleared
):
    table = shared(f"data/{data}/labels.csv")
    images = [table.parent / row.split(",")[0] for row in table.read_text().splitlines() if ",val," in row]
    assert (
        cli("classify", ROOT / "engines/demo-ultrasound", *images, "-o", tmp_path, "--no-pictures", "--npz")[
            0
        ]
        == 0
    )
    assert NOTICE in str(np.load(next(tmp_path.glob("arrays/*")))["notice"])
    result = evaluate_classifications(tmp_path, table, split="val")
    assert result.measures.accuracy >= accuracy
    assert sum(line["status"] != "ok" for line in lines(tmp_path)) <= declined * len(images)
    assert result.measures.confusion[2][0] <= cancers_cleared
    assert result.roi.mean_intersection > 0.8
    assert any(word["lexicon"] for line in lines(tmp_path) for word in line.get("words", ()))


def test_the_dbt_bundle_finds_and_classifies_unseen_phantoms(cli, tmp_path):
    write_dbt(data := tmp_path / "data", 6, seed=2)
    options = "--paths", data / "paths.csv", "--no-pictures", "-o", tmp_path / "out"
    assert cli("screen", "demo-dbt", data / "volumes", *options)[0] == 0
    result = evaluate_detections(tmp_path / "out", data / "boxes.csv", data / "labels.csv")
    shutil.rmtree(data)
    assert result.overall.at(2) >= 0.9
    assert result.classifier.balanced_accuracy >= 0.85


@pytest.mark.parametrize("place", [place for place in PLACES if place != "openvino"])
def test_every_engine_gives_the_same_answers_from_weights_stored_in_half(place):
    random = np.random.default_rng(3)
    ((frame, _),), (slices, (lesion,)) = (
        ultrasound.sweep(random, "benign"),
        breast.volume(random, ["cancer"], "R"),
    )
    answers = []
    for where in (place, "torch" if place.startswith("gpu") else "openvino"):
        with options_for(where) as options:
            paths = [ROOT / "engines" / name for name in NAMES]
            options = {**options, "precision": "fp32"}
            with radedge.load(paths[0], **options) as first, radedge.load(paths[1], **options) as second:
                answers.append((first(frame), second(slices[lesion.slice])))
                assert NOTICE in second.classify_crop(frame).to_dict()["notice"]
    (found, screened), (expected, reference) = answers
    assert (found.roi, found.words[0].id) == (expected.roi, expected.words[0].id)
    np.testing.assert_allclose(found.logits["fusion"], expected.logits["fusion"], atol=1e-3)
    assert_same_findings(screened, reference)
