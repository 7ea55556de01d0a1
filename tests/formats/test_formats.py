"""What earlier releases wrote, from record.py. These archives are never recorded again."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.errors import BundleError, RadedgeError
from radedge.evaluation import evaluate_classifications, evaluate_detections
from support.manifests import mangled


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    for path in Path(__file__).parent.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def lines(folder):
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


def holds(found, stored, tolerance):
    """A later release may add keys, but every stored value is still there."""
    if isinstance(stored, dict):
        return all(holds(found[key], value, tolerance) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair, tolerance) for pair in zip(found, stored, strict=True))
    return found == (pytest.approx(stored, abs=tolerance) if isinstance(stored, float) else stored)


@pytest.mark.parametrize(
    ("command", "bundle", "inputs", "run"),
    [("classify", "radformer", "scans", "classified"), ("screen", "dbt", "slices", "screened")],
)
def test_an_old_bundle_gives_the_lines_that_it_gave(cli, command, bundle, inputs, run):
    assert json.loads(Path(bundle, "manifest.json").read_text())["format"] == 1
    options = "--device", "cpu", "--no-pictures", "--workers", 0, "--as-published", "--any-image"
    assert cli(command, bundle, inputs, "-o", "today", *options)[0] == 1
    for found, stored in zip(lines("today"), lines(run), strict=True):
        stored.pop("reason", None)
        assert holds(found, stored, 1e-3), stored["source"]


def test_every_old_variant_is_whole_and_gives_its_known_answers():
    assert Bundle.open("calibrated").hash == lines("lowered")[0]["bundle"]["hash"]
    for name, precision in [("radformer", "fp16"), ("dbt", "fp16"), ("calibrated", "int8")]:
        bundle = Bundle.open(name)
        assert all(map(bundle.file, bundle.manifest.files))
        with radedge.load(name, "cpu", precision) as model:
            assert model.provenance.precision == precision


@pytest.mark.parametrize("run", ["classified", "resumable", "lowered"])
def test_an_old_ultrasound_run_is_evaluated(run):
    rows = [f"{line['source']},{line.get('label', 'normal')}" for line in lines(run)]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    assert evaluate_classifications(Path(run), Path("labels.csv")).measures.accuracy == 3 / 4


def test_an_old_tomosynthesis_run_is_evaluated():
    best = next(csv.DictReader(Path("screened/predictions.csv").read_text().splitlines()))
    box = ",".join(best[name] for name in ("StudyUID", "View", "X", "Y", "Width", "Height"))
    Path("boxes.csv").write_text(f"StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices\n{box},0,1")
    assert evaluate_detections(Path("screened"), Path("boxes.csv")).positive.at(1) == 1


def test_an_old_ledger_is_resumed(cli):
    before = lines("resumable")
    shutil.copy("slices/0.png", "scans/new.png")
    options = "--device", "cpu", "--no-pictures", "--workers", 0
    status, printed, _ = cli("classify", "radformer", "scans", "-o", "resumable", *options)
    after = [(Path(line["source"]).name, line.get("label")) for line in lines("resumable")]
    assert (status, [name for name, _ in after[4:]], "new.png" in printed) == (1, ["new.png"], True)
    assert after[:4] == [(Path(line["source"]).name, line.get("label")) for line in before]


@pytest.mark.parametrize("state", ["halted", "whole"])
@pytest.mark.parametrize(
    ("command", "bundle", "inputs"), [("classify", "radformer", "cines"), ("screen", "dbt", "series")]
)
def test_an_old_run_goes_on_as_it_began_with_no_switch_given(cli, command, bundle, inputs, state):
    def by_name(folder):
        return {(Path(line["source"]).name, line.get("frame")): line for line in lines(folder)}

    run, expected = f"{inputs}-{state}", by_name(f"{inputs}-whole")
    done = {key for key, line in by_name(run).items() if line["status"] == "ok"}
    assert cli(command, bundle, inputs, "-o", run, "--device", "cpu", "--no-pictures", "--workers", 0)[0] == 0
    assert len(lines(run)) == len(expected)
    for key, line in by_name(run).items():
        stored = {k: v for k, v in expected[key].items() if k not in ("source", "reason", "duplicate_of")}
        assert holds(line, stored, 1e-3), key
        if line["status"] == "ok":  # The old release wrote neither key.
            assert line.get("as_published", False) == (key not in done)
            assert line.get("any_image", False) == (key not in done)
    assert json.loads(Path(run, "run.json").read_text())["complete"]


def test_a_newer_run_folder_is_refused_by_name_and_left_alone(cli):
    described = Path("resumable/run.json")
    described.write_text(text := json.dumps(json.loads(described.read_text()) | {"format": 2}))
    Path("labels.csv").write_text("path,label\nscans/0.png,normal")
    classify = "classify", "radformer", "scans", "-o", "resumable", "--no-pictures"
    for command in (classify, (*classify, "--force"), ("evaluate", "resumable", "--labels", "labels.csv")):
        status, _, message = cli(*command)
        assert (status, "format 2" in message, "Upgrade radedge" in message) == (2, True, True)
    assert described.read_text() == text


@pytest.mark.parametrize("name", ["dbt", "calibrated"])
def test_a_mangled_manifest_gives_a_named_error_or_a_whole_result(name):
    """One that is still sound, say with another threshold, is another bundle with another hash."""
    image, refused = radedge.read("slices/0.png")[0], 0
    for _ in mangled(Path(name, "manifest.json"), np.random.default_rng(0), 40):
        try:
            with radedge.load(name, "cpu") as model:
                assert json.dumps(model(image).to_dict(), allow_nan=False)
        except RadedgeError:
            refused += 1
    assert refused > 10


@pytest.mark.parametrize(
    ("key", "value"), [("last_layer", [[np.nan] * 6] * 2), ("prototype_classes", [np.inf])]
)
def test_a_manifests_numbers_must_be_finite(key, value):
    manifest = json.loads((path := Path("dbt/manifest.json")).read_text())
    manifest["settings"]["classifier"][key] = value
    path.write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match="infinity"):
        radedge.load("dbt", "cpu")
