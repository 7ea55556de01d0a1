"""``radedge build dbt``, ``screen``, ``evaluate`` and ``bench``, one after another."""

import csv
import json
import shutil
from functools import partial

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from support import bare
from support.detectors import ClassicYolo, export_onnx, phantom
from support.dicom import BIRTH_DATE, PATIENT_NAME
from support.models import scan
from support.shared import shared
from support.volumes import write_volume

SLICES = np.stack([phantom(seed) for seed in range(3)])


def lines(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def rows(folder):
    return list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))


@pytest.fixture
def screen(cli, dbt_bundle, empty_pictures):
    return partial(cli, "screen", dbt_bundle, "--workers", 0)


def test_a_volume_gives_a_line_rows_and_a_picture_for_each_finding(cli, authors_bundle, tmp_path):
    private = {"PatientName": "Private^Person", "PatientBirthDate": "19510203", "PatientID": "=1+1"}
    volume, out = write_volume(tmp_path / "a.dcm", SLICES, **private), tmp_path / "out"
    status, stdout, stderr = cli("screen", authors_bundle, volume, "-o", out)
    (line,) = lines(out)
    assert (status, line["status"], line["slices"], line["view"], line["gate"]) == (
        0,
        "ok",
        3,
        "lcc",
        "reference",
    )
    assert f"best score {line['findings'][0]['score']:.2f}" in stdout
    assert {"box", "slice", "slice_range", "score", "label", "logits", "probabilities"} < line["findings"][
        0
    ].keys()
    assert list(line["findings"][0]["prototypes"][0]) == ["id", "class", "similarity", "weight", "crop_box"]
    assert len(rows(out)) == len(line["findings"]) == len(line["pictures"]) > 1
    assert rows(out)[0]["PatientID"] == "'=1+1"
    assert sorted(out / name for name in line["pictures"]) == sorted((out / "pictures").iterdir())
    assert len({Image.open(out / name).tobytes() for name in line["pictures"]}) == len(line["pictures"])
    assert json.loads((out / "run.json").read_text())["complete"]
    for path in out.rglob("*.*"):
        assert path.stat().st_mode & 0o077 == 0
        assert not any(secret in path.read_bytes() + stderr.encode() for secret in (b"Private", b"19510203"))


def test_evaluate_finds_a_turned_volumes_boxes_where_the_table_has_them(cli, screen, tmp_path):
    slices = np.stack([phantom(seed, (1228, 998)) for seed in range(2)])
    (tmp_path / "in/P1").mkdir(parents=True)
    write_volume(tmp_path / "upright.dcm", slices)
    # The header is wrong about the side, as some are. The table is right.
    write_volume(tmp_path / "in/P1/1-1.dcm", slices[:, ::-1, ::-1], laterality="R")
    (tmp_path / "paths.csv").write_text("PatientID,StudyUID,View,descriptive_path\nP1,S1,lcc,P1/1-1.dcm\n")
    screen(tmp_path / "upright.dcm", "-o", tmp_path / "a", "--no-pictures")
    screen(tmp_path / "in", "--paths", tmp_path / "paths.csv", "-o", tmp_path / "b")
    best, (line,) = lines(tmp_path / "a")[0]["findings"][0], lines(tmp_path / "b")
    x0, y0, x1, y1 = best["box"]
    assert (line["turned"], line["findings"][0]["box"]) == (True, [998 - x1, 1228 - y1, 998 - x0, 1228 - y0])
    assert list(rows(tmp_path / "b")[0].values())[:8] == [
        "P1",
        "S1",
        "lcc",
        *map(str, (x0, x1 - x0, y0, y1 - y0, best["slice"])),
    ]
    (tmp_path / "boxes.csv").write_text(
        f"PatientID,StudyUID,View,Slice,X,Y,Width,Height,VolumeSlices\n"
        f"P1,S1,lcc,{best['slice']},{x0},{y0},{x1 - x0},{y1 - y0},2\n"
    )
    status, stdout, _ = cli("evaluate", tmp_path / "b", "--boxes", tmp_path / "boxes.csv")
    figures = json.loads((tmp_path / "b/evaluation.json").read_text())["figures"]
    assert (status, figures["mean_sensitivity_positive"], figures["recall"]) == (0, 1, 1)
    assert "1 of 1 boxes" in stdout

    screen(tmp_path / "upright.dcm", "-o", tmp_path / "b", "--force", "--no-pictures")
    assert {path.name for path in (tmp_path / "b").rglob("*.*")} == {
        "findings.csv",
        "inputs.csv",
        "ledger.sqlite",
        "predictions.csv",
        "report.html",
        "results.jsonl",
        "run.json",
        "studies.csv",
    }


def test_a_bad_volume_costs_only_itself_and_is_never_free_of_findings(screen, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    whole = write_volume(folder / "good.dcm", SLICES).read_bytes()
    write_volume(folder / "again.dcm", SLICES[::-1])  # The same study and view.
    (folder / "cut.dcm").write_bytes(whole[: len(whole) * 5 // 6])
    encoded = [imagecodecs.jpeg2k_encode(values, codecformat="j2k", reversible=True) for values in SLICES]
    encoded[1] = encoded[1][:2000] + bytes(4096) + encoded[1][6096:]
    write_volume(folder / "corrupt.dcm", SLICES, encoded=encoded)
    write_volume(folder / "blank.dcm", SLICES * 0)
    Image.fromarray(SLICES[0]).save(folder / "slice.png")
    shutil.copy(shared("data/dicom/mg_ge_sigmoid_voi_lut_stub.dcm"), folder / "mammogram.dcm")
    for extra in ([], ["--force"]):  # The second time, the first run's outputs lie among the inputs.
        assert screen(folder, "-o", folder / "out", *extra)[0] == 1
        found = {line["source"].rpartition("/")[2].split(".")[0]: line for line in lines(folder / "out")}
        assert {name: line["status"] for name, line in found.items()} == {
            **dict.fromkeys(["good", "again", "slice"], "ok"),
            **dict.fromkeys(["cut", "corrupt", "blank"], "failed"),
            "mammogram": "skipped",
        }
    assert "frame 2" in found["cut"]["reason"]
    assert found["cut"]["study"] == found["good"]["study"]
    assert "frame 1" in found["corrupt"]["reason"]
    assert not any("findings" in line for line in found.values() if line["status"] != "ok")
    assert {row["View"] for row in rows(folder / "out")} == {"lcc", "lcc-2", "unknown"}


def test_someone_elses_predictions_are_never_replaced(cli, dbt_bundle, small_bundle, tmp_path):
    (tmp_path / "predictions.csv").write_text("mine")
    Image.fromarray(scan()).save(image := tmp_path / "a.png")
    assert cli("screen", dbt_bundle, image, "-o", tmp_path, "--force")[0] == 2
    assert cli("classify", small_bundle, image, "-o", tmp_path, "--force")[0] == 0
    assert (tmp_path / "predictions.csv").read_text() == "mine"


def test_each_command_names_the_other_for_the_wrong_bundle_or_file(cli, dbt_bundle, small_bundle, tmp_path):
    volume = write_volume(tmp_path / "a.dcm", SLICES)
    for command, bundle, status, other in [
        ("classify", dbt_bundle, 2, "screen"),
        ("screen", small_bundle, 2, "classify"),
        ("classify", small_bundle, 1, "screen"),
    ]:
        found, _, stderr = cli(command, bundle, volume, "-o", tmp_path / "out")
        assert found == status
        assert f"radedge {other}" in stderr


def test_screening_needs_no_part_of_the_build_or_network_and_names_nobody(dbt_bundle, tmp_path):
    volume = write_volume(tmp_path / "a.dcm", SLICES)
    options = "-o", tmp_path / "out", "--workers", 0, "--device", "cpu", "--dicom", "--no-pictures"
    done = bare.radedge(
        "torch ultralytics onnx onnxruntime matplotlib", "screen", dbt_bundle, volume, *options
    )
    assert done.returncode == 0, done.stderr
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.suffix != ".dcm"]
    everything = b"".join([*written, done.stdout.encode(), done.stderr.encode()])
    assert not [text for text in (*PATIENT_NAME.split("^"), BIRTH_DATE) if text.encode() in everything]
    assert lines(tmp_path / "out")[0]["findings"]


@pytest.mark.parametrize("kind", ["checkpoints", "onnx"])
def test_build_then_bench_agrees_with_the_researchers_code(cli, dbt_parts, tmp_path, kind, quick_bench):
    def alone(*arguments):
        """Ultralytics must reach for no network, and this process has told it not to already."""
        done = bare.radedge("", *arguments)
        return done.returncode, done.stdout, done.stderr

    cli = alone if kind == "checkpoints" else cli
    first = dbt_parts[0][0] if kind == "checkpoints" else export_onnx(ClassicYolo(), tmp_path / "v5.onnx")
    # At the usual confidence, the classic detector would find a thousand things in the air.
    own = ("--crop-clahe", "--confidence", 0.168) if kind == "onnx" else ()
    options = "--classifier", dbt_parts[1], "--size", 320, *own
    status, _, stderr = cli(
        "build", "dbt", "--detector", first, "--detector", dbt_parts[0][1], *options, "-o", tmp_path / "b"
    )
    assert status == 0
    assert "AGPL-3.0" in stderr
    volume = write_volume(tmp_path / "a.dcm", SLICES, laterality="R")
    options = "--runs", 1, "--only", "eager,radedge-openvino", "--skip", "defaults", "--start-up", "none"
    options += "--device", "cpu"
    status, stdout, _ = cli("bench", tmp_path / "b", volume, "--json", tmp_path / "a.json", *options)
    report = json.loads((tmp_path / "a.json").read_text())
    ours = report["contenders"]["radedge-openvino-fp32"]
    agreed = ours["agreement"]
    assert (status, report["slices"]) == (0, 3)
    assert f"{ours['speed_up']:.2f}x" in stdout
    assert list(ours["seconds_alone"]) == ["reading", "decoding", "inferring"]
    assert f"{ours['volumes_an_hour']:,.1f}" in stdout
    assert agreed["findings"] > 3
    assert (agreed["findings_kept"], agreed["findings_added"], agreed["same_prototype"]) == (1, 0, 1)
    assert ours["agrees"]
    assert max(agreed["score_shift"], agreed["probability_shift"]) < 1e-3
