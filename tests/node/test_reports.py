"""What the destination is told of each image and series."""

import os

import numpy as np
import pytest
from pydicom import dcmread, uid

from radedge.archive.jobs import WorkerLostError
from radedge.errors import DeviceError, MachineError
from support.dicom import PATIENT_NAME, picture, write_ultrasound
from support.nodes import current, instances_in, predecessors, spooled, text_of
from support.programs import dciodvfy_errors
from support.volumes import breast, write_series, write_volume

EVIDENCE = "CurrentRequestedProcedureEvidenceSequence"


def uids(files):
    return [dcmread(file).SOPInstanceUID for file in files]


def expire(parts):
    for folder in *parts.path.glob("kept/*"), *parts.path.glob("failed/*"):
        os.utime(folder, (0, 0))
    parts.spool.delete_old_slices()


@pytest.mark.parametrize(
    ("faults", "summary", "stays"),
    [
        ([("failed", "frame 0: it is blank.")], "NOT ANALYSED (failed): frame 1: it is blank.", True),
        ([("declined", "it shows a heart.")], "NOT ANALYSED (declined): it shows a heart.", False),
        ([WorkerLostError("crashed (Aborted)")] * 2, "NOT ANALYSED (failed): the worker crashed", True),
    ],
)
def test_an_image_with_no_result_gets_a_valid_report_that_says_why(parts, image, faults, summary, stays):
    sent = image()
    parts.worker.faults = list(faults)
    parts.admit(sent)
    parts.analyse()
    (file,), (report,) = parts.report_files(), parts.reports()
    assert summary in text_of(report)
    assert report.CompletionFlag == "PARTIAL"
    assert report.SeriesDescription.startswith("radedge NO RESULT")
    assert (report.PatientName, report.StudyInstanceUID) == (PATIENT_NAME, dcmread(sent).StudyInstanceUID)
    assert instances_in(report, EVIDENCE) == uids([sent])
    assert b".dcm" not in file.read_bytes()
    assert ("failed" in spooled(parts.path)) == stays

    parts.worker.faults = list(faults)
    parts.admit(sent)
    parts.analyse()
    assert parts.report_files() == [file]
    assert not dciodvfy_errors(file)


def test_a_reason_names_slices_by_their_uids(parts, tmp_path):
    files = write_series(tmp_path / "in", breast(3))
    twin = write_volume(
        tmp_path / "twin.dcm", breast(1), depths=[1], SeriesInstanceUID=dcmread(files[0]).SeriesInstanceUID
    )
    parts.admit(*files, twin)
    parts.analyse()
    (report,) = parts.reports()
    assert f"instance {uids([twin])[0]}" in text_of(report)
    assert str(tmp_path) not in text_of(report)


@pytest.mark.parametrize("attributes", [{"Rows": None}, {"PhotometricInterpretation": "HSV"}])
def test_a_header_that_no_reader_takes_still_gets_its_report(parts, tmp_path, attributes):
    parts.admit(write_ultrasound(tmp_path / "a.dcm", picture(), **attributes))
    parts.worker.faults = [("failed", "the file is corrupt.")]
    parts.analyse()
    assert "NOT ANALYSED (failed)" in text_of(parts.reports()[0])


def test_tomosynthesis_in_a_private_format_is_reported_as_not_analysed(parts, tmp_path):
    capture = uid.SecondaryCaptureImageStorage
    header = dcmread(write_volume(file := tmp_path / "a.dcm", breast(1), SOPClassUID=capture))
    header.add_new(0x7E010010, "LO", "HOLOGIC, Inc.")
    header.save_as(file)
    parts.admit(file)
    parts.analyse()
    assert "Hologic's private SCO format" in text_of(parts.reports()[0])


def test_a_mended_image_replaces_the_report_of_its_failure(parts, image):
    parts.worker.faults = [("failed", "it is cut.")]
    parts.admit(image("a"))
    parts.analyse()
    (reason,) = parts.path.glob("failed/*/reason.txt")
    assert "it is cut." in reason.read_text()
    assert parts.admit(image("a", seed=1)) == ["new"]
    parts.analyse()
    failure, result = parts.reports()
    assert predecessors(result) == [failure.SOPInstanceUID]
    parts.spool.retry_failed()
    assert not parts.analyser().step()
    assert reason.exists()


def test_a_failed_image_is_tried_again_on_request_and_a_lost_device_fails_none(parts, image):
    parts.admit(image())
    parts.worker.faults = [WorkerLostError("crashed")] * 2 + [DeviceError("The GPU is gone.")]
    parts.analyse()
    parts.spool.retry_failed()
    analyser = parts.analyser()
    with pytest.raises(DeviceError):
        analyser.step()
    assert analyser.step()
    assert current(parts.reports()) == parts.reports()[1:]
    assert "failed" not in spooled(parts.path)


def test_a_lasting_fault_of_the_machine_is_reported_as_that_and_fails_nothing(parts, image):
    parts.admit(image())
    parts.worker.faults = [MachineError("out of memory")] * 3
    analyser = parts.analyser()
    for _ in range(2):
        with pytest.raises(MachineError):
            analyser.step()
    assert not parts.reports()
    assert analyser.step()
    assert "NOT ANALYSED (delayed): the node's machine" in text_of(parts.reports()[0])
    assert spooled(parts.path) == ["outbox", "waiting"]
    assert not analyser.step()
    parts.restart()
    parts.analyse()
    delay, result = parts.reports()
    assert predecessors(result) == [delay.SOPInstanceUID]


@pytest.mark.parametrize("series", [False, True])
def test_what_was_declined_gets_a_result_when_it_is_sent_to_a_wider_bundle(parts, image, tmp_path, series):
    files = write_series(tmp_path / "in", breast(3)) if series else [image()]
    parts.worker.faults = [("declined", "it is from another scanner.")]
    for _ in range(3):
        parts.admit(*files)
        parts.analyse()
    declined, result = parts.reports()
    assert predecessors(result) == [declined.SOPInstanceUID]
    assert len(parts.worker.jobs) == 2


def test_declined_images_are_logged_and_counted(parts, image, caplog):
    caplog.set_level("INFO", "radedge")
    parts.worker.faults = [("declined", "it shows a heart.")] * 2
    parts.admit(image("a"), image("b"), image("c"))
    parts.analyse()
    assert caplog.text.count("it shows a heart.") == 2
    assert "Reports on ultrasound since the start: 2 declined, 1 ok" in caplog.text


def test_a_failure_leaves_the_result_of_a_part_standing_until_the_whole_is_analysed(parts, tmp_path):
    files = write_series(tmp_path / "in", breast(8))
    for part in files[:3], files[4:6], files[6:]:
        parts.admit(*part)
        parts.analyse()
    result, failure, later = parts.reports()
    assert "frame 4 of the series is missing" in text_of(later)
    assert predecessors(later) == [failure.SOPInstanceUID]
    assert current(parts.reports()) == [result, later]
    parts.admit(files[3])
    parts.analyse()
    (whole,) = current(parts.reports())
    assert whole.ImageComments.split() == uids(files)
    assert not dciodvfy_errors(parts.report_files()[2])


def test_a_second_view_leaves_the_first_ones_report_alone(parts, tmp_path):
    for side in "LR":
        options = {"name": side, "SeriesInstanceUID": "1.2", "laterality": side}
        parts.admit(*write_series(tmp_path / side, breast(3), **options))
        parts.analyse()
    assert [job.laterality for job, _ in parts.worker.jobs] == ["L", "R"]
    assert len(current(parts.reports())) == 2


def test_slices_that_could_be_mammograms_wait_for_more(parts, tmp_path):
    plain = {"SOPClassUID": uid.DigitalMammographyXRayImageStorageForPresentation, "ImageType": ["DERIVED"]}
    files = write_series(tmp_path / "in", breast(4), **plain)
    parts.admit(*files[:2])
    parts.analyse()
    assert not parts.reports()
    parts.admit(*files[2:])
    parts.analyse()
    assert parts.worker.jobs[0][1] == [1, 2, 3, 4]


def test_slices_are_deleted_in_time_and_later_ones_replace_only_what_they_cover(parts, tmp_path, image):
    files = write_series(tmp_path / "in", breast(8))
    parts.worker.faults = [("failed", "it is blank.")]
    parts.admit(image(), *write_series(tmp_path / "gap", breast(3), name="gap")[::2], *files[:5])
    parts.analyse()
    parts.spool.delete_old_slices()
    assert [state for state in spooled(parts.path) if state != "outbox"] == ["failed"] * 3 + ["kept"] * 5
    expire(parts)
    assert [state for state in spooled(parts.path) if state != "outbox"] == ["failed"]  # The ultrasound.

    parts.admit(*files[5:])
    parts.analyse()
    assert [len(each.ImageComments.split()) for each in current(parts.reports()[2:])] == [5, 3]
    expire(parts)
    parts.admit(*files)
    parts.analyse()
    (whole,) = current(parts.reports()[2:])
    assert whole.ImageComments.split() == uids(files)


@pytest.mark.parametrize("seed", range(12))
def test_a_series_sent_in_any_parts_ends_with_one_current_report_on_the_whole(
    parts, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    random = np.random.default_rng(seed)
    count = int(random.integers(3, 9))
    total = {"ImagesInAcquisition": count} if seed % 3 == 0 else {}
    files = write_series(tmp_path / "in", breast(count, 8, 8, seed), positions=bool(seed % 4), **total)
    order = [*range(count), *random.integers(count, size=count)]
    order = random.permutation(order) if seed % 2 else [*range(random.integers(1, count)), *order]
    for index in order:
        parts.admit(files[index])
        if random.random() < 0.3:  # A pause.
            parts.analyse()
        if random.random() < 0.2:  # The node dies, perhaps at work.
            random.random() < 0.5 and parts.spool.take("screen")
            parts.restart()
    parts.analyse()
    reports = parts.reports()
    (whole,) = current(reports)
    assert whole.ImageComments.split() == uids(files)
    assert len({each.SOPInstanceUID for each in reports}) == len(reports)

    for again in files, files[1:], files:  # The last two find the slices deleted.
        parts.admit(*again)
        parts.analyse()
        expire(parts)
    assert parts.reports() == reports
