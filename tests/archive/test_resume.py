"""What a second run does, and does not do."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pydicom
import pytest
from PIL import Image

from radedge.archive.ledger import Ledger
from radedge.archive.records import cause_of
from radedge.archive.worker import InlineWorker
from radedge.outputs import writer
from radedge.outputs.tables import Tables
from support.detectors import phantom
from support.dicom import write_ultrasound
from support.models import scan
from support.shared import shared
from support.variants import contents
from support.volumes import write_series, write_volume


def test_only_what_is_new_or_changed_is_done(classify, scans, monkeypatch):
    assert classify(scans) == 0
    first, before = classify.lines, contents(classify.out)
    with monkeypatch.context() as patch:  # A finished run needs no model, and opens no input.
        patch.setattr(InlineWorker, "load", None)
        patch.setattr("radedge.readers.files.open_file", None)
        assert classify(scans) == 0
    assert contents(classify.out) == before
    assert "had done 4" in classify.messages

    Image.fromarray(scan(8)).save(scans / "1.png")
    Image.fromarray(scan(9)).save(scans / "new.png")
    os.utime(scans / "2.png", (1, 1))
    (scans / "3.png").unlink()  # Its result stays.
    assert classify(scans) == 0
    assert classify.analysed == ["1.png", "new.png"]
    assert [line == old for line, old in zip(classify.lines, [*first, None], strict=True)] == [1, 0, 1, 1, 0]
    assert classify.complete
    assert classify.pictures_are_whole()


def test_a_file_replaced_by_one_of_the_same_name_size_and_time_is_done_again(classify, tmp_path):
    def unpack(folder, seed):
        (tmp_path / folder).mkdir(exist_ok=True)
        Image.fromarray(scan(seed)).save(tmp_path / folder / "1.bmp")
        os.utime(tmp_path / folder / "1.bmp", (0, 0))
        classify(tmp_path / folder)
        return classify.analysed

    assert unpack("a", 0) == unpack("a", 1) == ["1.bmp"]
    shutil.rmtree(tmp_path / "a")
    assert unpack("b", 2) == ["1.bmp"]
    assert len(classify.lines) == 2


def test_an_archive_that_moved_or_is_named_otherwise_is_not_listed_twice(
    classify, scans, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    classify("in")
    monkeypatch.chdir(scans)
    (tmp_path / "link").symlink_to(scans)
    Image.fromarray(scan(9)).save(scans / "new.png")
    assert classify(".", tmp_path / "link") == 0
    assert classify.analysed == ["new.png"]
    assert all((tmp_path / line["source"]).exists() for line in classify.lines)
    monkeypatch.chdir(tmp_path)
    scans.rename("moved")
    assert classify("in/0.png") == 0  # As on a disk not mounted.
    assert classify.statuses[0] == ("0.png", "ok")
    assert classify("moved") == 0
    assert classify.analysed == []
    assert [line["source"] for line in classify.lines] == [f"moved/{n}.png" for n in (0, 1, 2, 3, "new")]
    assert classify.pictures_are_whole()


def test_failures_are_counted_by_reason_and_tried_again_on_request(classify, scans):
    for name in ("blank-1.png", "blank-2.png"):
        Image.new("L", (99, 99)).save(scans / name)
    (scans / "notes.txt").write_text("Notes")
    assert classify(scans, scans / "typo.png") == 1
    assert "2 failed: the analysed area is blank, so it gets no verdict\n" in classify.messages
    assert "1 skipped: this is a text file\n" in classify.messages
    assert classify(scans) == 1
    assert classify.analysed == []
    assert "--retry-failed" in classify.messages
    assert "typo.png" not in dict(classify.statuses)
    assert classify(scans, "--retry-failed") == 1
    assert classify.analysed == ["blank-1.png", "blank-2.png"]
    assert len(classify.lines) == 7
    assert (
        cause_of({"source": "a", "reason": "a: frame 3: 1,024 bytes of b/c are lost. Do."})
        == "N bytes of FILE are lost"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--words", 3], "with --words 10"),
        (["--precision", "fp16"], "with --precision fp32"),
        (["--npz"], "without --npz"),
    ],
)
def test_other_settings_are_never_mixed_in(classify, scans, change, message):
    classify(scans / "0.png")
    before = contents(classify.out)
    assert classify(scans, *change) == 2
    assert message in classify.messages
    assert contents(classify.out) == before


def test_another_bundle_an_old_run_or_a_strangers_files_are_left_alone(cli, classify, scans, paper_bundle):
    classify(scans / "0.png")
    assert "another bundle" in cli("classify", paper_bundle, scans, "-o", classify.out)[2]
    with closing(sqlite3.connect(classify.out / "ledger.sqlite")) as ledger:
        ledger.execute("PRAGMA user_version = 2")
    assert classify(scans, "--force") == 2
    assert "Upgrade radedge" in classify.messages
    (classify.out / "ledger.sqlite").write_bytes(b"garbage" * 999)
    assert classify(scans) == 2
    assert "damaged" in classify.messages

    # As an earlier release wrote it.
    run = json.loads((classify.out / "run.json").read_text())
    (classify.out / "run.json").write_text(json.dumps({k: v for k, v in run.items() if k != "ledger"}))
    (classify.out / "ledger.sqlite").unlink()
    (classify.out / "report.html").write_text("mine")
    assert classify(scans, "--force") == 2
    assert (classify.out / "report.html").read_text() == "mine"
    (classify.out / "report.html").unlink()
    assert classify(scans) == 2
    assert "cannot be resumed" in classify.messages
    assert len(classify.lines) == 1
    assert classify(scans, "--force") == 0
    assert len(classify.lines) == 4


@pytest.mark.parametrize("place", ["picture", "table", "ledger"])
def test_after_a_full_disk_nothing_is_lost_or_listed_twice(classify, scans, monkeypatch, place):
    owner, name = {"picture": (writer, "_png"), "table": (Tables, "add"), "ledger": (Ledger, "finish")}[place]
    real, calls = getattr(owner, name), []

    def filling(self, *arguments, **options):
        calls.append(1)
        if len(calls) > 2 and place == "ledger":
            self._run("PRAGMA max_page_count = 1")
            self._run("INSERT INTO run VALUES ('ballast', zeroblob(1e6))")
        elif len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(self, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, filling)
        assert classify(scans) == 2
        assert not classify.complete
    assert "No space left" in classify.messages or "disk is full" in classify.messages
    assert classify(scans) == 0
    assert classify.analysed[-1] == "3.png"
    assert "0.png" not in classify.analysed
    assert classify.statuses == [(f"{n}.png", "ok") for n in range(4)]
    assert classify.complete
    assert classify.pictures_are_whole()


def test_deleted_tables_are_made_again_from_the_ledger(classify, scans):
    classify(scans)
    before = contents(classify.out)
    (classify.out / "results.jsonl").unlink()
    (classify.out / "report.html").unlink()
    assert classify(scans) == 0
    assert classify.analysed == []
    assert all(contents(classify.out)[name] == before[name] for name in before if name.suffix != ".sqlite")


def test_a_duplicate_has_the_same_uid_and_the_same_content(cli, classify, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, seed, uid in [("a", 0, "1.2.3"), ("b", 1, "1.2.3"), ("c", 0, "1.2.4")]:
        write_ultrasound(folder / name, scan(seed), SOPInstanceUID=uid, StudyInstanceUID="1.2.9")
    resent = pydicom.dcmread(folder / "a")
    resent.file_meta.SourceApplicationEntityTitle = "ANOTHER_PACS"
    resent.save_as(folder / "d")
    (folder / "loop").symlink_to(folder)
    assert classify(folder) == 0
    assert classify.analysed == ["a", "b", "c"]
    assert [line.get("duplicate_of") for line in classify.lines] == [None, None, None, str(folder / "a")]
    assert {line["study"] for line in classify.lines} == {"1.2.9"}
    (tmp_path / "labels.csv").write_text("path,label\nin/b,benign\nin/d,malignant\n")
    assert cli("evaluate", classify.out, "--labels", tmp_path / "labels.csv")[0] == 0  # d has a's result.

    write_ultrasound(folder / "a", scan(5), SOPInstanceUID="1.2.3", StudyInstanceUID="1.2.9")
    assert classify(folder) == 0
    assert classify.analysed == ["a", "d"]
    assert classify.statuses == [(name, "ok") for name in "abcd"]


def test_real_files_that_reuse_uids_are_no_duplicates_and_their_copies_are(classify, tmp_path):
    files = [shutil.copy(path, tmp_path) for path in sorted(shared("data/dicom").glob("us_rgb*"))]
    files += [shutil.copy(path, tmp_path) for path in sorted(shared("data/dicom").glob("us_ybr*"))]
    assert len({pydicom.dcmread(path).SOPInstanceUID for path in files}) < len(files)
    classify(*files, shutil.copy(files[0], tmp_path / "IM0001"), "--no-pictures")
    assert [status for _, status in classify.statuses] == ["ok"] * len(files) + ["skipped"]


@pytest.mark.usefixtures("empty_pictures")
def test_a_series_is_done_again_when_it_gains_a_slice_and_not_otherwise(screen, tmp_path, monkeypatch):
    slices = np.stack([phantom(seed) for seed in range(4)])
    write_series(folder := tmp_path / "in", slices)
    write_volume(folder / "whole.dcm", slices[:2])
    files = sorted(path for path in folder.iterdir() if path.name != "whole.dcm")
    away = files[1].rename(tmp_path / "away")
    assert screen(folder) == 1
    assert sorted(status for _, status in screen.statuses) == ["failed", "ok"]
    away.rename(files[1])
    assert screen(folder) == 0
    assert len(screen.analysed) == 1
    assert sorted(line["slices"] for line in screen.lines) == [2, 4]
    rows = (screen.out / "predictions.csv").read_text().splitlines()
    assert len(rows) - 1 == sum(len(line["findings"]) for line in screen.lines)
    monkeypatch.setattr("radedge.readers.series.open_file", None)
    assert screen(folder) == 0
    assert screen.analysed == []
    assert screen.pictures_are_whole()


def test_any_history_of_changes_ends_as_a_single_run_would(classify, tmp_path):
    random = np.random.default_rng(0)
    (folder := tmp_path / "in").mkdir()
    for _ in range(6):
        for name in random.choice(list("abcdef"), 3):
            seed, uid = random.integers(3), f"1.2.{random.integers(2)}"
            write_ultrasound(
                folder / name, scan(seed) * (seed > 0), SOPInstanceUID=uid, StudyInstanceUID="1.2"
            )
        classify(folder, *["--retry-failed"] * random.integers(2))
        found = {line["source"]: line for line in classify.lines}
        assert len(found) == len(classify.lines)
        assert classify.pictures_are_whole()
        assert sorted(found) == sorted(map(str, folder.iterdir()))
        by_pixels = {}
        for source, line in found.items():
            answer = found[line.get("duplicate_of", source)]
            pixels = pydicom.dcmread(source).PixelData
            assert answer["status"] == ("ok" if any(pixels) else "failed")
            assert by_pixels.setdefault(pixels, answer.get("logits")) == answer.get("logits")


def test_a_path_that_now_leads_to_another_file_takes_nothing_from_the_old_result(classify, scans, tmp_path):
    (link := tmp_path / "current").symlink_to(scans)
    classify(link)
    before = contents(classify.out / "pictures")
    (other := tmp_path / "other").mkdir()
    Image.fromarray(scan(9)).save(other / "0.png")
    link.unlink()
    link.symlink_to(other)
    assert classify(link) == 0
    assert [line["source"] for line in classify.lines] == [
        *map(str, sorted(scans.iterdir())),
        str(link / "0.png"),
    ]
    assert before.items() < contents(classify.out / "pictures").items()


def test_moving_or_touching_an_archive_keeps_duplicates_failures_and_skips_single(classify, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_ultrasound(folder / "m", scan())
    (folder / "bad.png").write_text("No picture")
    (folder / "notes.txt").write_text("Notes")
    classify(folder)
    shutil.copy(folder / "m", folder / "a")  # Earlier in the walk than its original.
    classify(folder)
    expected = classify.statuses
    assert dict(expected) == {"bad.png": "failed", "m": "ok", "notes.txt": "skipped", "a": "skipped"}
    (folder / "m").touch()
    assert classify(folder) == 1
    assert classify.analysed == []
    assert classify.statuses == expected
    folder = folder.rename(tmp_path / "moved")
    (folder / "a").rename(folder / "z")
    assert classify(folder) == 1
    assert classify.analysed == []
    assert classify.statuses[:3] == expected[:3]
    assert all(line["source"].startswith(str(folder)) for line in classify.lines[:3])
    assert {line["duplicate_of"] for line in classify.lines[3:]} == {str(folder / "m")}
    (folder / "m").rename(folder / "n")
    assert classify(folder) == 1
    assert classify.analysed == []
    assert dict(classify.statuses)["n"] == "ok"


def test_a_copy_stands_in_for_an_original_that_vanished_before_its_turn(classify, tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    shutil.copy(write_ultrasound(folder / "x", scan()), folder / "y")
    with monkeypatch.context() as patch:
        patch.setattr("radedge.archive.run._WALK_SECONDS", 600)
        patch.setattr(
            "radedge.archive.worker.digest", lambda files, beat: (folder / "x").unlink(missing_ok=True)
        )
        assert classify(folder) == 1
        assert classify.statuses == [("y", "ok")]
    assert classify(folder) == 0
    assert classify.statuses == [("y", "ok")]


def test_a_folder_is_not_complete_until_an_interrupted_command_is(classify, scans, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Tables, "add", interrupt)
        classify(scans)
    for other in (tmp_path / "typo", scans / "0.png"):
        classify(other)
        assert not classify.complete
        assert "did not finish" in classify.messages
    assert classify(scans) == 0
    assert classify.complete
    assert len(classify.lines) == 4


def test_the_runs_own_files_are_never_opened_even_when_named(classify, scans):
    classify.out = scans
    classify(scans)
    assert classify(*scans.iterdir()) == 0
    assert len(classify.lines) == 4


@pytest.mark.usefixtures("empty_pictures")
def test_one_slice_does_not_replace_its_series_and_a_remedy_takes_effect(screen, tmp_path):
    write_series(folder := tmp_path / "in", np.stack([phantom(seed) for seed in range(3)]))
    first = min(folder.iterdir())
    (folder / "junk.dcm").write_bytes(first.read_bytes()[:140])
    assert screen(folder) == 1
    assert "move it away" in screen.messages
    assert screen(folder) == 1  # Nothing is new.
    assert "failed: " + str(folder) not in screen.messages
    (folder / "junk.dcm").unlink()
    assert screen(folder) == 0
    lines = screen.lines
    assert screen(first) == 0
    assert screen.lines == lines


def test_a_scan_area_is_kept_to_but_never_left_to_the_model(classify, scans):
    assert classify(scans / "0.png", "--region", "0,0,100,100") == 0
    assert classify(scans / "0.png", "--region", "0,0,100,100") == 0
    assert classify(scans) == 2
    assert "made with --region 0,0,100,100" in classify.messages


def test_a_declined_picture_has_duplicates_and_a_study_like_any_other(classify, tmp_path):
    (folder := tmp_path / "in").mkdir()
    card = np.zeros((200, 300), np.uint8)
    card[90:100, 50:250] = 255
    shutil.copy(write_ultrasound(folder / "a", card, StudyInstanceUID="1.2"), folder / "b")
    classify(folder)
    assert "0 ok, 1 declined, 1 skipped, 0 failed" in classify.messages
    classify(folder.rename(tmp_path / "moved"), "--retry-failed")
    assert classify.analysed == []
    assert [(row["status"], row["study"]) for row in classify.table("inputs.csv")] == [
        ("declined", "1.2"),
        ("skipped", "1.2"),
    ]
    assert classify(tmp_path / "moved", "--any-image") == 2
    assert "made without --any-image" in classify.messages
