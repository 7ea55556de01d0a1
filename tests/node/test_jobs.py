import itertools
import json
import os
import shutil
from contextlib import suppress

import pytest
from pydicom import dcmread, uid

from radedge.archive.jobs import WorkerLostError
from radedge.errors import DeviceError, UsageError
from radedge.node.courier import CLASSES, UnreachableError
from radedge.node.instances import Instance
from radedge.node.spool import Spool
from support.nodes import Archive, free_port, spooled, until
from support.volumes import breast, write_series


def admit(parts, *files):
    copies = (shutil.copy(file, parts.spool.scratch / "arrived") for file in files)
    return [parts.spool.admit(copy, Instance.read(copy)) for copy in copies]


def drain(part):
    while part.step():
        pass


def test_work_waits_for_the_destination_and_is_delivered_once(parts, image):
    admit(parts, image())
    drain(parts.desk())
    with pytest.raises(UnreachableError, match="Connection refused"):
        parts.courier(free_port()).step()
    parts.restart()
    with Archive(syntax=uid.ImplicitVRLittleEndian) as archive:
        drain(parts.courier(archive.port))
        assert not spooled(parts.path)
        parts.restart()
        assert admit(parts, image()) == ["same"]
        assert not parts.desk().step()
    assert (archive.modalities, len(parts.worker.jobs)) == (["SR", "SC", "PR"], 1)


def test_a_refused_class_holds_back_nothing_else_and_is_not_lost(parts, image, caplog):
    admit(parts, image("a"), image("b"))
    drain(parts.desk())
    with Archive(classes=[CLASSES["sr"], CLASSES["sc"]]) as archive:
        drain(parts.courier(archive.port))
    assert archive.modalities == ["SR", "SC"] * 2
    assert [dcmread(path).Modality for path in parts.path.rglob("*.dcm")] == ["PR"] * 2
    assert "does not take Grayscale Softcopy Presentation State" in caplog.text
    with Archive() as archive:
        assert parts.courier(archive.port).step()
        assert parts.courier(archive.port, ["sr"]).step()
    assert (archive.modalities, spooled(parts.path), parts.spool.outbox()) == (["PR"], [], [])


def test_a_full_destination_is_tried_again_and_the_image_stays_until_then(parts, image):
    admit(parts, image())
    drain(parts.desk())
    with Archive() as archive:
        archive.status, courier = 0xA700, parts.courier(archive.port)
        assert courier.step()
        assert spooled(parts.path) == ["outbox"] * 4
        archive.status = 0
        until(courier.step)
    assert (len(archive.stored), spooled(parts.path)) == (3, [])


def test_an_image_that_kills_its_worker_twice_is_kept_aside_and_others_go_on(parts, image):
    admit(parts, image("deadly"))
    parts.worker.faults = [WorkerLostError("crashed (Segmentation fault)")] * 3
    drain(parts.desk())
    admit(parts, image("unlucky", seed=1))
    drain(parts.desk())
    (failed,) = parts.spool.failed()
    assert "the worker crashed" in (failed / "reason.txt").read_text()
    assert spooled(parts.path) == ["failed", *["outbox"] * 4]
    # A repaired image under its UID is welcome, and does not replace the first.
    assert admit(parts, image("deadly", seed=2)) == ["new"]
    drain(parts.desk())
    parts.spool.retry_failed()
    assert spooled(parts.path) == ["failed", *["outbox"] * 8]


def test_a_failed_image_is_tried_again_on_request_and_a_lost_device_fails_none(parts, image):
    admit(parts, image())
    parts.worker.faults = [WorkerLostError("crashed")] * 2 + [DeviceError("The GPU is gone.")]
    desk = parts.desk()
    drain(desk)
    parts.spool.retry_failed()
    with pytest.raises(DeviceError):
        desk.step()
    drain(desk)
    assert (spooled(parts.path), parts.spool.failed()) == (["outbox"] * 4, [])


def test_slices_wait_to_settle_and_each_view_is_one_volume_in_order(parts, tmp_path):
    left = write_series(tmp_path / "left", breast(4), name="l", SeriesInstanceUID="1.2")
    right = write_series(tmp_path / "right", breast(3), name="r", SeriesInstanceUID="1.2", laterality="R")
    admit(parts, *left[::-1], *right)
    assert not parts.desk("screen", settle=3600).step()
    assert not parts.desk("classify").step()
    drain(parts.desk("screen"))
    done = sorted((job.laterality, numbers) for job, numbers in parts.worker.jobs)
    assert done == [("L", [1, 2, 3, 4]), ("R", [1, 2, 3])]


def test_a_series_with_a_gap_gets_no_report_until_the_slice_comes(parts, tmp_path):
    files = write_series(tmp_path / "in", breast(12))
    admit(parts, *files[:2], *files[3:6])
    drain(parts.desk("screen"))
    assert (parts.worker.jobs, spooled(parts.path)) == ([], ["failed"] * 5)
    admit(parts, *files[1:3])
    drain(parts.desk("screen"))
    admit(parts, *files[6:])
    drain(parts.desk("screen"))
    (whole, numbers), (late, _) = parts.worker.jobs
    assert (numbers, parts.spool.failed()) == ([1, 2, 3, 4, 5, 6], [])
    assert ["came earlier" in job.notes[-1] for job in (whole, late)] == [False, True]


class PowerCut(BaseException):
    pass


def test_a_crash_at_any_step_loses_nothing_and_analyses_nothing_that_was_posted(parts, tmp_path, monkeypatch):
    files = write_series(tmp_path / "in", breast(3))
    for step in itertools.count():
        left = iter(range(step, -1, -1))

        def cut(file, left=left):
            if not next(left):
                raise PowerCut

        acknowledged = 0
        with monkeypatch.context() as patch, suppress(PowerCut):
            patch.setattr(os, "fsync", cut)
            for file in files[0], files[2], files[1]:  # The series fails once on the way.
                admit(parts, file)
                acknowledged += 1
                if acknowledged > 1:
                    drain(parts.desk("screen"))
            break
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda file: None)
            parts.restart()
            admit(parts, *[files[0], files[2], files[1]][acknowledged:])
            drain(parts.desk("screen"))
            assert spooled(parts.path) == ["outbox"] * 6, step
            assert (parts.worker.jobs[-1][1], len(list(parts.path.glob("outbox/*/results/*")))) == (
                [1, 2, 3],
                3,
            )
            shutil.rmtree(parts.path)
            parts.restart()
    assert step > 30


def test_a_spool_is_one_nodes_alone_and_of_a_known_format(parts, tmp_path):
    with pytest.raises(UsageError, match="another node is using it"):
        Spool(parts.path)
    (other := tmp_path / "other").mkdir(mode=0o755)
    (other / "scratch").write_text("Someone's work.")
    with pytest.raises(UsageError, match="not a spool"):
        Spool(other)
    assert (os.listdir(other), other.stat().st_mode & 0o777) == (["scratch"], 0o755)  # noqa: PTH208
    (other / "spool.json").write_text(json.dumps({"radedge_spool": 2}))
    with pytest.raises(UsageError, match="Upgrade radedge"):
        Spool(other)


def test_instances_are_forgotten_after_ninety_days(parts, image):
    admit(parts, image("old"), image("new"))
    drain(parts.desk())
    os.utime(parts.path / "seen" / Instance.read(image("old")).key, (0, 0))
    parts.spool.forget_old()
    assert admit(parts, image("old"), image("new")) == ["new", "same"]
