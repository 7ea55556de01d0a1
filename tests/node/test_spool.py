import itertools
import json
import os
import shutil
import tarfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from pydicom import dcmread, uid
from pynetdicom.dimse import DIMSEServiceProvider

from radedge.errors import UsageError
from radedge.node.spool import Spool
from radedge.pacs.base import CLASSES
from radedge.pacs.network import UnreachableError
from support.nodes import Archive, current, free_port, spooled, text_of, until
from support.shared import ROOT
from support.volumes import breast, write_series


def drain(part):
    while part.step():
        pass


def test_work_waits_for_the_destination_and_is_delivered_once(parts, image):
    parts.admit(image())
    parts.analyse()
    with pytest.raises(UnreachableError, match="Connection refused"):
        parts.scu(free_port()).step()
    parts.restart()
    with Archive(syntax=uid.ImplicitVRLittleEndian) as archive:
        drain(parts.scu(archive.port))
        assert not spooled(parts.path)
        parts.restart()
        assert parts.admit(image()) == ["same"]
        assert not parts.analyser().step()
    assert archive.modalities == ["SC", "PR", "SR"]
    assert len(parts.worker.jobs) == 1


def test_a_refused_class_holds_back_nothing_else_and_is_not_lost(parts, image, caplog):
    parts.admit(image("a"), image("b"))
    parts.analyse()
    with Archive(classes=[CLASSES["sr"], CLASSES["sc"]]) as archive:
        drain(parts.scu(archive.port))
    assert archive.modalities == ["SC", "SR"] * 2
    assert [dcmread(path).Modality for path in parts.path.rglob("*.dcm")] == ["PR"] * 2
    assert "does not take Grayscale Softcopy Presentation State" in caplog.text
    parts.restart()
    with Archive() as archive:
        assert parts.scu(archive.port).step()
        assert parts.scu(archive.port, ["sr"]).step()
    assert archive.modalities == ["PR"]
    assert not list(parts.path.glob("outbox/*"))


def test_a_full_destination_is_tried_again_and_the_image_stays_until_then(parts, image):
    parts.admit(image())
    parts.analyse()
    with Archive() as archive:
        archive.status, scu = 0xA700, parts.scu(archive.port)
        assert scu.step()
        assert spooled(parts.path) == ["outbox"] * 4
        archive.status = 0
        until(scu.step)
    assert len(archive.stored) == 3
    assert not spooled(parts.path)


def test_a_response_is_not_lost_when_the_librarys_thread_misses_its_pause(parts, image, monkeypatch):
    def late(self, block=False):
        if block:  # Meanwhile the response comes, and the library's thread polls for it.
            self.assoc._reactor_checkpoint.set()
            time.sleep(0.1)
        return get_msg(self, block)

    parts.admit(image())
    parts.analyse()
    get_msg = DIMSEServiceProvider.get_msg
    monkeypatch.setattr(DIMSEServiceProvider, "get_msg", late)
    with Archive() as archive:
        assert parts.scu(archive.port, ["sr"]).step()
    assert not spooled(parts.path)


def test_slices_wait_to_settle_and_each_view_is_one_volume_in_order(parts, tmp_path, image):
    left = write_series(tmp_path / "left", breast(4), name="l", SeriesInstanceUID="1.2")
    right = write_series(tmp_path / "right", breast(3), name="r", SeriesInstanceUID="1.2", laterality="R")
    parts.restart(settle=3600)
    parts.admit(*left[::-1], *right)
    parts.analyse()
    assert not parts.worker.jobs
    parts.restart()
    parts.analyse()
    done = sorted((job.laterality, numbers) for job, numbers in parts.worker.jobs)
    assert done == [("L", [1, 2, 3, 4]), ("R", [1, 2, 3])]


def test_no_job_lists_a_folder_that_grows_with_the_backlog(parts, image, monkeypatch):
    listed = []

    def watch(name):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path: listed.append(path) or original(path))

    parts.worker.faults = [("failed", "it is blank.")]
    watch("scandir")
    watch("listdir")
    parts.admit(image("a"), image("b"))
    parts.analyse()
    with Archive() as archive:
        drain(parts.scu(archive.port))
    assert len(archive.stored) == 4
    assert not [path for path in listed if not isinstance(path, int) and Path(path).parent == parts.path]


class PowerCut(BaseException):
    pass


def test_a_crash_at_any_step_loses_nothing_and_reports_nothing_twice(parts, tmp_path, monkeypatch):
    first, second, third = write_series(tmp_path / "in", breast(3))
    files = first, third, second  # The series fails once on the way.
    for step in itertools.count():
        left = iter(range(step, -1, -1))

        def cut(file, left=left):
            if not next(left):
                raise PowerCut

        acknowledged = 0
        with monkeypatch.context() as patch, suppress(PowerCut):
            patch.setattr(os, "fsync", cut)
            for file in files:
                parts.admit(file)
                acknowledged += 1
                if acknowledged > 1:
                    parts.analyse()
            break
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda file: None)
            parts.restart()
            parts.admit(*files[acknowledged:])
            parts.analyse()
            reports = parts.reports()
            assert len(reports) <= 2, step
            assert [len(each.ImageComments.split()) for each in current(reports)] == [3], step
            assert [state for state in spooled(parts.path) if state != "outbox"] == ["kept"] * 3, step
            shutil.rmtree(parts.path)
            parts.restart()
    assert step > 30


def test_a_spool_is_one_nodes_alone_and_of_a_known_format(parts, tmp_path):
    with pytest.raises(UsageError, match="another node is using it"):
        Spool(parts.path, 0, 0)
    (other := tmp_path / "other").mkdir(mode=0o755)
    (other / "scratch").write_text("Someone's work.")
    with pytest.raises(UsageError, match="not a spool"):
        Spool(other, 0, 0)
    assert list(other.iterdir()) == [other / "scratch"]
    assert other.stat().st_mode & 0o777 == 0o755
    (other / "spool.json").write_text(json.dumps({"radedge_spool": 3}))
    with pytest.raises(UsageError, match="Upgrade radedge"):
        Spool(other, 0, 0)


def test_instances_are_forgotten_after_ninety_days(parts, image):
    parts.admit(image("old"), image("new"))
    parts.analyse()
    os.utime(parts.path / "seen" / parts.instance(image("old")).key, (0, 0))
    parts.spool.forget_old()
    assert parts.admit(image("old"), image("new")) == ["new", "same"]


def test_a_spool_of_format_1_is_finished_whole(parts, tmp_path, image):
    """tests/formats/record.py made it. Each Patient ID says what state the job was in."""
    shutil.rmtree(parts.path)
    with tarfile.open(ROOT / "tests/formats/0.5.0-spool.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    posted = {dcmread(file).SOPInstanceUID for file in parts.path.glob("outbox/*/results/*")}
    parts.restart()
    parts.restart()  # The upgrade is remembered.
    assert set(parts.admit(*sorted(tmp_path.glob("sent/reported/*"))[1::2])) == {"same"}
    assert set(parts.admit(*tmp_path.glob("sent/[whov]*.dcm"))) == {"same"}
    parts.analyse()
    assert parts.worker.options == [{"as_published": True, "any_image": True}] * 5
    with Archive() as archive:
        drain(parts.scu(archive.port))
    assert posted <= {each.SOPInstanceUID for each in archive.stored}
    reports = [each for each in archive.stored if each.Modality == "SR"]
    states = "half-delivered", "outbox", "blank", "gapped", "working", "waiting", "slices", "volume"
    assert Counter(each.PatientID for each in reports) == Counter(states)
    assert "is missing" in text_of(next(each for each in reports if each.PatientID == "gapped"))

    # What comes later is analysed with today's safeguards, and each series whole.
    parts.admit(image(), *tmp_path.glob("sent/gapped/*"), *tmp_path.glob("sent/reported/*"))
    parts.analyse()
    assert parts.worker.options[5:] == [{"as_published": False, "any_image": False}] * 3
    (_, gapped), (job, reported) = parts.worker.jobs[-2:]
    assert gapped == reported == [1, 2, 3, 4]
    assert "An earlier release" in job.notes[-1]
    assert not list(parts.path.glob("failed/*"))
