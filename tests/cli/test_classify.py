import errno
import json
import os
import stat

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.errors import DeviceError
from support.dicom import BIRTH_DATE, PATIENT_NAME, region, write_ultrasound
from support.models import scan
from support.shared import shared


@pytest.fixture
def scans(tmp_path):
    folder = tmp_path / "scans"
    folder.mkdir()
    for seed in range(2):
        Image.fromarray(scan(seed)).save(folder / f"{seed}.png")
    return folder


@pytest.fixture
def classify(cli, small_bundle, tmp_path):
    def run(*arguments, out=tmp_path / "out", device="cpu"):
        options = (
            "-o",
            out,
            "--device",
            device,
            "--workers",
            0,
        )  # Patches and the simulator are in this process.
        status, _, messages = cli("classify", small_bundle, *arguments, *options)
        results = out / "results.jsonl"
        return (
            status,
            [*map(json.loads, results.read_text().splitlines())] if results.exists() else None,
            messages,
        )

    return run


def test_a_run_folder_holds_what_the_api_returns(classify, scans, small_bundle, tmp_path):
    status, lines, _ = classify(scans, "--npz", "--rank", "gradient")
    assert status == 0
    with radedge.load(small_bundle, "cpu", rank="gradient") as model:
        for seed, line in enumerate(lines):
            result = model(radedge.read(scans / f"{seed}.png"))
            with Image.open(tmp_path / "out" / line.pop("picture")) as picture:
                assert picture.mode == "RGB"
            with np.load(tmp_path / "out" / line.pop("arrays")) as arrays:
                assert np.array_equal(arrays["gradient_maps"], result.word_maps)
                assert np.array_equal(arrays["attention"], result.attention)
                assert {"contribution_ids", "local_contribution_weights", "local_logits", "heat_map"} < set(
                    arrays
                )
            assert line.pop("review")["boxes"] == [line["roi"]["box"]]
            assert line == result.to_dict()
    run = json.loads((tmp_path / "out/run.json").read_text())
    assert (run["format"], run["complete"]) == (1, True)
    for path in (tmp_path / "out", *(tmp_path / "out").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize("options", [("cpu", 1), ("cpu", 3), ("cuda", 1), ("cuda", 3)])
def test_bad_files_cost_only_themselves(simulator, classify, scans, options):
    (scans / "0-cut.png").write_bytes((scans / "0.png").read_bytes()[:3000])
    (scans / "0-notes.txt").write_text("Notes")
    Image.new("L", (99, 99)).save(scans / "blank.png")
    (scans / "z.csv").write_text("a,b")
    status, lines, messages = classify(scans, scans / "gone.png", "--batch", options[1], device=options[0])
    assert status == 1
    assert [(os.path.relpath(line["source"], scans), line["status"]) for line in lines] == [
        ("0-cut.png", "failed"),
        ("0-notes.txt", "skipped"),
        ("0.png", "ok"),
        ("1.png", "ok"),
        ("blank.png", "failed"),
        ("z.csv", "skipped"),
        ("gone.png", "failed"),
    ]
    for line in lines:
        if line["status"] != "ok":
            assert "label" not in line
            assert line["reason"].startswith(line["source"])
            assert line["reason"] in messages


def test_a_wrong_kind_is_skipped_in_a_folder_and_fails_when_named(classify, scans):
    (scans / "notes.txt").write_text("Notes")
    assert classify(scans)[0] == 0
    assert classify(scans / "notes.txt", "--force")[0] == 1


def test_an_empty_folder_is_no_success(classify, scans, tmp_path):
    (tmp_path / "empty").mkdir()
    status, lines, _ = classify(tmp_path / "empty", scans)
    assert (status, [line["status"] for line in lines]) == (1, ["ok", "ok", "failed"])


def test_blank_frames_are_skipped_unless_there_is_nothing_else(classify, tmp_path):
    blank = np.zeros_like(scan())
    status, lines, _ = classify(write_ultrasound(tmp_path / "some", [blank, scan(), blank]))
    assert (status, [line["status"] for line in lines]) == (0, ["skipped", "ok", "skipped"])
    status, lines, _ = classify(write_ultrasound(tmp_path / "all", [blank] * 3), "--force")
    assert (status, [line["status"] for line in lines]) == (1, ["failed"])


def test_a_cine_gets_one_picture_of_its_most_suspicious_frame(classify, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "radedge.pipelines.radformer.review.draw",
        lambda *seen, side: drawn.append(seen) or Image.new("L", (1, 1)),
    )
    _, lines, _ = classify(write_ultrasound(tmp_path / "cine", [scan(seed) for seed in range(6)]))
    worst = max(lines, key=lambda line: line["probabilities"]["malignant"])["frame"]
    ((pixels, result, frames),) = drawn
    assert (result.frame, frames) == (worst, 6)
    assert np.array_equal(pixels, scan(worst))


def test_nothing_of_the_banner_or_the_header_reaches_an_output(classify, tmp_path):
    for seed, out in enumerate(("a", "b")):
        frame = scan(seed + 1, 260, 300)
        frame[60:240, 30:270] = scan()
        source = write_ultrasound(tmp_path / "us.dcm", frame, regions=[region(30, 60, 269, 239)])
        _, (line,), messages = classify(source, "--npz", out=tmp_path / out)
    assert line["region"] == [30, 60, 270, 240]
    assert (tmp_path / "a" / line["picture"]).read_bytes() == (tmp_path / "b" / line["picture"]).read_bytes()
    assert len({path.read_bytes() for path in tmp_path.glob("*/review/*.jpg")}) == 1
    written = messages.encode() + b"".join(path.read_bytes() for path in (tmp_path / "b").rglob("*.*"))
    assert PATIENT_NAME[:8].encode() not in written
    assert BIRTH_DATE.encode() not in written


def test_earlier_results_are_replaced_only_on_request(classify, scans, tmp_path):
    _, first, _ = classify(scans)
    (tmp_path / "out/pictures/mine.png").write_text("mine")
    status, lines, messages = classify(scans / "0.png", "--words", 3)
    assert (status, lines) == (2, first)
    assert "--force" in messages
    assert classify(scans / "typo.png", "--force")[:2] == (2, first)
    _, (line,), _ = classify(scans / "0.png", "--force")
    assert {f"pictures/{path.name}" for path in (tmp_path / "out/pictures").iterdir()} == {
        line["picture"],
        "pictures/mine.png",
    }


def test_our_own_pictures_are_never_taken_for_scans(classify, scans):
    assert [line["status"] for line in classify(scans, out=scans)[1]] == ["ok", "ok"]
    written = len(list(scans.rglob("*.*"))) - 2
    assert [line["status"] for line in classify(scans)[1]] == ["ok", "ok"] + ["skipped"] * written


def test_a_users_own_pictures_folder_is_still_read(classify, scans):
    (scans / "pictures").mkdir()
    (scans / "0.png").rename(scans / "pictures/0.png")
    assert [line["status"] for line in classify(scans, out=scans)[1]] == ["ok", "ok"]


def test_odd_and_equal_names_stay_text_and_apart(classify, tmp_path):
    names = [
        "a/x.png",
        "b/x.png",
        "b/x.PNG",
        "b/超音波 [red].png",
        "b/\x1b[2J\n.png",
        "b/" + "超" * 80,
        "b/\udcff.png",
    ]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scan()).save(tmp_path / "in" / name, "PNG")
    status, lines, _ = classify(tmp_path / "in")
    assert status == 0
    assert {line["source"] for line in lines} == {str(tmp_path / "in" / name) for name in names}
    assert len(list((tmp_path / "out/pictures").iterdir())) == len(names)


def test_a_full_disk_leaves_no_broken_picture_and_marks_the_run(classify, scans, tmp_path, monkeypatch):
    def full(picture, file, *arguments, **options):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("radedge.outputs.writer._png", full)
    status, _, messages = classify(scans)
    assert status == 2
    assert ".png: No space left" in messages
    assert not list((tmp_path / "out/pictures").iterdir())
    assert not json.loads((tmp_path / "out/run.json").read_text())["complete"]


def test_cuda_with_no_gpu_is_an_error_and_auto_is_not(classify, scans, monkeypatch):
    def no_gpu(ordinal):
        raise DeviceError("no NVIDIA driver was found.")

    monkeypatch.setattr("radedge.cuda.driver.open_device", no_gpu)
    status, lines, messages = classify(scans, device="cuda")
    assert (status, lines) == (2, None)
    assert "no NVIDIA driver" in messages
    assert classify(scans, device="auto")[1][0]["device"] == "cpu"


def test_every_reference_dicom_is_classified_or_skipped(classify):
    status, lines, _ = classify(shared("data/dicom"), "--any-image")
    assert status == 0
    for line in lines:
        assert line["status"] == ("ok" if "/us_" in line["source"] else "skipped"), line
    assert any(line["notes"] for line in lines if "sonosite" in line["source"])
