"""A result belongs to the bytes that gave it, and a run looks complete only when it is."""

import errno
import os
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from radedge.archive import worker
from radedge.archive.ledger import Ledger
from radedge.archive.records import Records
from radedge.archive.resume import Resumer
from radedge.archive.scheduler import Scheduler
from radedge.outputs.writer import Writer
from radedge.readers import files
from radedge.readers.dicom import header
from support.detectors import phantom
from support.dicom import write_ultrasound
from support.models import scan
from support.volumes import write_volume


@pytest.fixture(params=["classify", "screen"])
def run(request, monkeypatch, empty_pictures):
    """Either command. ``run.write`` makes an input, and the seed names its study."""

    def write(path, seed):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = scan(seed) if request.param == "classify" else phantom(seed, (150, 122))
        names = {"StudyInstanceUID": f"1.2.{seed}", "PatientID": f"patient{seed}"}
        if path.suffix == ".png":
            Image.fromarray(pixels).save(path)
        elif request.param == "classify":
            write_ultrasound(path, pixels, **names)
        else:
            write_volume(path, np.stack([pixels] * 2), **names)
        return path

    monkeypatch.setattr("radedge.pipelines.dbt.model.MAX_FINDINGS", 2)
    monkeypatch.setattr("radedge.archive.run._WALK_SECONDS", 600)  # Every header is read before work starts.
    runs = request.getfixturevalue(request.param)
    runs.write = write
    return runs


def before(patch, owner, name, action, call=1):
    """Does something just before one call of a function."""
    real, calls = getattr(owner, name), []

    def hooked(*arguments, **options):
        calls.append(1)
        if len(calls) == call:
            action()
        return real(*arguments, **options)

    patch.setattr(owner, name, hooked)


def interrupt():
    raise KeyboardInterrupt


def answers(lines):
    return [(line.get("study"), line.get("logits"), line.get("findings")) for line in lines]


@pytest.mark.parametrize(
    ("moment", "workers"),
    [
        ((Resumer, "admit"), 0),
        ((Scheduler, "_start"), 0),
        ((Scheduler, "_start"), 1),
        ((Resumer, "finish"), 0),
    ],
    ids=["discovered", "dispatched", "dispatched to a process", "analysed"],
)
def test_a_file_that_is_replaced_on_its_way_is_read_anew(run, tmp_path, monkeypatch, moment, workers):
    file, other = run.write(tmp_path / "in" / "a.dcm", 1), run.write(tmp_path / "b.dcm", 2)
    before(monkeypatch, *moment, lambda: shutil.copyfile(other, file))
    assert run(file, "--no-pictures", workers=workers) == 0
    (line,) = run.lines
    assert line["study"] == "1.2.2"
    assert run.complete
    assert run(file, other, "--no-pictures") == 0
    assert run.lines[1]["duplicate_of"] == str(file)  # So the digest is the new file's too.
    if not workers:
        run(other, "--no-pictures", "--force")
        assert answers(run.lines) == answers([line])


def test_a_file_that_keeps_changing_stays_pending(classify, scans, monkeypatch):
    real = worker.digest
    monkeypatch.setattr(worker, "digest", lambda *given: (scans / "1.png").touch() or real(*given))
    assert classify(scans) == 1
    assert "1 pending: it keeps changing" in classify.messages
    assert [name for name, _ in classify.statuses] == ["0.png", "2.png", "3.png"]
    assert not classify.complete
    assert classify.pictures_are_whole()


@pytest.mark.parametrize(
    ("suffix", "relative"), [(".png", False), (".dcm", True)], ids=["absolute", "relative"]
)
def test_a_half_done_run_that_is_copied_with_its_scans_lists_each_once(
    run, tmp_path, monkeypatch, suffix, relative
):
    def go_to(project):
        monkeypatch.chdir(project if relative else tmp_path)
        run.out = project / "out"
        return "in" if relative else project / "in"

    first, second = tmp_path / "first", tmp_path / "second"
    for seed in range(3):
        run.write(first / "in" / f"{seed}{suffix}", seed)
    shutil.copy(first / "in" / f"0{suffix}", first / "in" / f"0-again{suffix}")
    (first / "in" / "bad.png").write_text("No picture")
    (first / "in" / "notes.txt").write_text("Notes")
    with monkeypatch.context() as patch:
        before(patch, Resumer, "finish", interrupt, call=3)
        run(go_to(first))
    assert not run.complete
    done = {name for name, status in run.statuses if status == "ok"}
    shutil.copytree(first, second, copy_function=shutil.copy)
    assert run(go_to(second)) == 1
    assert sorted(line["source"] for line in run.lines) == sorted(map(str, (second / "in").iterdir()))
    assert len(done) == 2
    assert done.isdisjoint(run.analysed)
    assert run.complete
    assert run.pictures_are_whole()


def test_pictures_that_were_copied_or_renamed_and_then_deleted_are_listed_once(run, tmp_path):
    for name, seed in [("a", 0), ("b", 1), ("c", 1)]:
        run.write(tmp_path / "in" / f"{name}.png", seed)
    run(tmp_path / "in")
    copy = shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "in")
    (copy / "a.png").rename(copy / "z.png")
    assert run(copy) == 0
    assert [line["source"] for line in run.lines] == [str(copy / f"{name}.png") for name in "zbc"]
    assert run.analysed == []


@pytest.mark.parametrize("run", ["screen"], indirect=True)
@pytest.mark.parametrize("name", ["1.png", "1.dcm"])
def test_a_file_that_is_moved_to_another_patient_is_that_patients_alone(run, screen, tmp_path, name):
    table = tmp_path / "paths.csv"
    table.write_text(f"PatientID,StudyUID,View,classic_path\nA,S1,lcc,a/{name}\nB,S2,rcc,b/{name}\n")
    folder = run.write(tmp_path / "in" / "a" / name, 0).parent
    screen(folder.parent, "--paths", table, "--no-pictures")
    folder.rename(folder.with_name("b"))
    screen(folder.parent, "--paths", table, "--no-pictures")
    assert [(line["study"], line["view"]) for line in screen.lines] == [("S2", "rcc")]


def test_an_equal_picture_elsewhere_takes_nothing_from_one_that_is_still_there(classify, scans, tmp_path):
    classify(scans / "0.png")
    classify(shutil.copy(scans / "0.png", tmp_path))
    assert [line["source"] for line in classify.lines] == [str(scans / "0.png"), str(tmp_path / "0.png")]


def test_nothing_looks_complete_once_a_new_file_is_met(run, tmp_path, monkeypatch):
    def look():
        seen.extend([run.complete, run.worklist_is_complete, run.table("inputs.csv")[0]["status"]])

    folder, seen = run.write(tmp_path / "in" / "a.png", 0).parent, []
    run(folder)
    run.write(folder / "b.png", 1)
    before(monkeypatch, Ledger, "add", look)  # As `kill -9` would leave it.
    run(folder)
    assert seen == [False, False, "pending"]
    assert run.worklist_is_complete
    assert [row["status"] for row in run.table("inputs.csv")] == ["ok", "ok"]


def test_a_hangup_stops_a_run_in_good_order(classify, scans, monkeypatch):
    before(monkeypatch, Resumer, "finish", lambda: signal.raise_signal(signal.SIGHUP), call=2)
    usual = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        assert classify(scans) == 128 + signal.SIGHUP
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert not classify.worklist_is_complete
    assert (classify.out / "report.html").read_text().count('"status":"pending"') == 3


@pytest.mark.parametrize(
    ("moment", "workers", "mount_point"),
    [
        ((Resumer, "meet"), 0, False),
        ((Records, "begin"), 0, True),
        ((Scheduler, "_start"), 0, True),
        ((Scheduler, "_start"), 1, False),
    ],
    ids=["walking", "reading headers", "analysing", "analysing in a process"],
)
def test_a_folder_that_vanishes_fails_no_input(run, tmp_path, monkeypatch, moment, workers, mount_point):
    def vanish():
        folder.rename(away)
        if mount_point:
            folder.mkdir()

    folder, away = tmp_path / "in", tmp_path / "away"
    for seed, name in enumerate(["a.dcm", "deeper/b.png"]):
        run.write(folder / name, seed)
    with monkeypatch.context() as patch:
        before(patch, *moment, vanish)
        assert run(folder, "--no-pictures", workers=workers) == 1
    assert "pending: it vanished during the run" in run.messages
    assert run.lines == []
    assert not run.complete
    away.rename(folder)
    assert run(folder, "--no-pictures") == 0
    assert sorted(run.statuses) == [("a.dcm", "ok"), ("b.png", "ok")]
    assert run.complete


@pytest.mark.parametrize(
    ("place", "error", "cause"),
    [
        ((files, "identify"), OSError(errno.EIO, "Input/output error"), "the system failed to read it"),
        ((worker, "_pieces"), MemoryError(), "memory ran out"),
        ((Writer, "add_picture"), RuntimeError("std::bad_alloc"), "memory ran out"),
    ],
    ids=["discovery", "hashing", "drawing"],
)
def test_a_fault_of_the_machine_is_named_and_holds_up_only_its_input(
    run, tmp_path, monkeypatch, place, error, cause
):
    def failing(*arguments):
        if any(isinstance(each, str | Path) and Path(each).name == "1.png" for each in arguments):
            raise error
        return real(*arguments)

    real, folder = getattr(*place), tmp_path / "in"
    for seed in range(3):
        run.write(folder / f"{seed}.png", seed)
    with monkeypatch.context() as patch:
        patch.setattr(*place, failing)
        assert run(folder) == 1
    assert f"pending: {folder / '1.png'}: {cause}" in run.messages
    assert run.statuses == [("0.png", "ok"), ("2.png", "ok")]
    assert (run.out / "report.html").read_text().count('1.png","status":"pending"') == 1
    assert not run.complete
    assert run(folder) == 0
    assert run.analysed == ["1.png"]
    assert run.complete


@pytest.mark.parametrize("width", [204, 205], ids=["refused memory", "killed"])
def test_a_worker_process_that_runs_out_of_memory_fails_no_input(classify, scans, faulty_decoder, width):
    Image.fromarray(scan(width=width)).save(scans / "z.png")
    assert classify(scans / "z.png", scans / "0.png", workers=1) == 1
    assert "memory" in classify.messages
    assert classify.statuses == [("0.png", "ok")]
    assert not classify.complete
    assert classify(scans / "z.png", scans / "0.png") == 0


@pytest.mark.parametrize("loss", ["pictures", "dicom", "power cut"])
def test_outputs_that_were_lost_are_made_again(run, tmp_path, loss):
    folder = run.write(tmp_path / "in" / "b.dcm", 0).parent
    run(folder, "--dicom")
    shutil.copy(folder / "b.dcm", folder / "a.dcm")
    run(folder, "--dicom")
    lines, written = run.lines, sorted(run.out.glob("*/*"))
    if loss == "power cut":
        written[-1].write_bytes(b"")
    else:
        shutil.rmtree(run.out / loss)
    assert run(folder, "--dicom") == 0
    assert run.lines == lines
    assert [file for file in sorted(run.out.glob("*/*")) if file.stat().st_size] == written
    assert run.complete


def test_a_header_is_parsed_once_to_discover_it_and_once_to_analyse_it(run, tmp_path, monkeypatch):
    def counting(path, **options):
        parsed[path.name] += 1
        return real(path, **options)

    real, parsed, folder = header.read_header, Counter(), run.write(tmp_path / "in" / "a.dcm", 0).parent
    (folder / "cut.dcm").write_bytes(run.write(tmp_path / "b.dcm", 1).read_bytes()[:200])
    shutil.copy(folder / "a.dcm", folder / "copy.dcm")
    monkeypatch.setattr(header, "read_header", counting)
    run(*sorted(folder.iterdir()), "--dicom")
    assert parsed == {"a.dcm": 2, "copy.dcm": 1, "cut.dcm": 1}


def test_inference_does_not_wait_for_the_hash(classify, scans, monkeypatch):
    real, drawn = worker.digest, threading.Event()
    before(monkeypatch, Writer, "add_picture", drawn.set)
    monkeypatch.setattr(worker, "digest", lambda *given: waits.append(drawn.wait(60)) or real(*given))
    waits = []
    assert classify(scans / "0.png") == 0
    assert waits == [True]


def test_a_declined_input_stands_like_a_result(toy, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "empty.txt").write_text(" ")
    assert toy(folder) == 1
    assert "1 declined: the note has no words" in toy.messages
    assert "No input got a verdict" in toy.messages
    os.utime(folder / "empty.txt", (1, 1))
    toy(folder)
    assert toy.analysed == []
    (tmp_path / "moved").mkdir()
    toy(moved := folder.rename(tmp_path / "moved" / "in"))  # A note's folder names its study.
    assert toy.analysed == []
    (row,) = toy.table("inputs.csv")
    assert row["status"] == "declined"
    assert row["reason"].startswith(f"{moved / 'empty.txt'}: the note has no words")
    shutil.rmtree(moved)
    toy(moved / "empty.txt")  # As on a disk that is not mounted.
    assert toy.statuses == [("empty.txt", "declined")]
