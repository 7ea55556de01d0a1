import io
import signal
import socket
import tarfile
from collections import Counter

import numpy as np
import pytest
from pydicom import dcmread

from radedge.phantoms import breast
from radedge.phantoms.dicom import write_volume
from support.bare import radedge
from support.dicom import PATIENT_NAME, write_ultrasound
from support.nodes import Archive, free_port, running_node, spooled, store, until
from support.orthanc import running_orthanc
from support.programs import run
from support.shared import ROOT, shared

ULTRASOUND, DBT = ROOT / "engines/demo-ultrasound", ROOT / "engines/demo-dbt"


def test_a_study_goes_into_orthanc_and_its_report_appears_in_that_study(tmp_path):
    cine, spool = shared("data/dicom/us_cine_ybr422_jpeg_sonosite.dcm"), tmp_path / "spool"
    slices, lesions = breast.volume(np.random.default_rng(1), ["cancer"], "L")
    write_volume(volume := tmp_path / "volume.dcm", slices[lesions[0].slice - 2 :][:5], "L")
    with (
        running_orthanc(tmp_path / "pacs", routing=True) as pacs,
        running_node(spool, pacs.port, ULTRASOUND, DBT, "--any-image", "--allow", "127.0.0.1") as node,
    ):
        pacs.ask("modalities/radedge", ["RADEDGE", "127.0.0.1", node.port], "PUT")
        run("echoscu", "-aec", "RADEDGE", "127.0.0.1", node.port)
        run("storescu", "-xv", "-R", "-aec", "PACS", "127.0.0.1", pacs.port, volume)
        # The scanner sends this one to both, so the node gets it twice.
        for title, port in ("RADEDGE", node.port), ("PACS", pacs.port):
            run("storescu", "-xy", "-aec", title, "127.0.0.1", port, cine)
        node.says(r"(?s)delivered.*delivered")
        results = len(pacs.ask("instances")) - 2
        until(lambda: node.log.count("own results") == results and "came before" in node.log)
        for source, expected in (cine, {"US", "SR", "OT"}), (volume, {"MG", "SR", "OT", "PR"}):
            header = dcmread(source)
            query = {"Level": "Study", "Query": {"StudyInstanceUID": header.StudyInstanceUID}}
            (study,) = pacs.ask("tools/find", query)
            own = [each["ID"] for each in pacs.ask(f"studies/{study}/instances")]
            objects = [dcmread(io.BytesIO(pacs.ask(f"instances/{each}/file"))) for each in own]
            assert {each.Modality for each in objects} == expected
            (report,) = (each for each in objects if each.Modality == "SR")
            assert header.SOPInstanceUID in str(report.ContentSequence[-1])
            capture = own[[each.Modality for each in objects].index("OT")]
            assert pacs.ask(f"instances/{capture}/preview").startswith(b"\x89PNG")
        assert len(pacs.ask("patients")) == 2
        assert not spooled(spool)
        assert node.log.count("analysed") == 2


def test_after_kill_9_and_an_outage_each_result_comes_once_and_sigterm_ends_it_well(tmp_path, image):
    spool, port = tmp_path / "spool", free_port()
    blank = write_ultrasound(tmp_path / "blank.dcm", np.zeros((64, 64), np.uint8))
    images = [image(f"{seed}", seed) for seed in range(4)]
    with running_node(spool, port, ULTRASOUND, "--any-image") as node:
        assert store(node.port, images[0]) == [0]
        node.says("cannot be reached")
        assert store(node.port, blank, *images[1:]) == [0] * 4
        log = node.log
    with Archive(port) as archive, running_node(spool, port, ULTRASOUND, "--any-image") as node:
        assert store(node.port, *images) == [0] * 4
        until(lambda: spooled(spool) == ["failed"])
        with socket.create_connection(("127.0.0.1", node.port)) as stalled:
            stalled.sendall(b"\1\0\0\0\0\xff")  # The start of a request.
            assert store(node.port, images[0]) == [0]
            node.process.send_signal(signal.SIGTERM)
            assert node.process.wait(50) == 0  # Sooner than the stalled caller would be given up.
    assert Counter(archive.modalities) == {"SR": 5, "OT": 4}
    assert len({each.SOPInstanceUID for each in archive.stored}) == 9
    assert "blank" in next(spool.glob("failed/*/reason.txt")).read_text()
    assert not [word for word in (PATIENT_NAME, "Traceback") if word in log + node.log]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "192.0.2.1"], "Name its callers with --allow"),
        (["--host", "pacs"], "is no IP address"),
        (["--allow", "PACS"], "has no IP address"),
        (["--to", "127.0.0.1:104"], "TITLE@HOST:PORT"),
        (["--title", "SEVENTEEN-LETTERS"], "is no AE title"),
        (["--send", "sr,seg"], "any of sr,sc,pr"),
        (["--tls-ca", "ca.pem"], "--tls-cert"),
        (["--tls-cert", "missing.pem"], "missing.pem: TLS cannot use them"),
        ([ULTRASOUND], "same kind of image"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_made(cli, tmp_path, arguments, message):
    options = "--to", "PACS@127.0.0.1:1", "--spool", tmp_path / "spool", "--any-image"
    status, _, errors = cli("serve", ULTRASOUND, *options, *arguments)
    assert status == 2
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_a_bundle_with_no_reference_is_refused(cli, tmp_path):
    with tarfile.open(ROOT / "tests/formats/0.2.0.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    status, _, errors = cli(
        "serve", tmp_path / "dbt", "--to", "PACS@127.0.0.1:1", "--spool", tmp_path / "spool"
    )
    assert status == 2
    assert "has no reference" in errors
    assert not (tmp_path / "spool").exists()


def test_without_the_dicom_libraries_their_commands_say_what_to_install(tmp_path, image):
    without = "highdicom pynetdicom"
    done = radedge(without, "serve", ULTRASOUND, "--to", "PACS@127.0.0.1:1", "--spool", tmp_path / "spool")
    assert done.returncode == 2
    assert "pip install pynetdicom" in done.stderr
    classify = "classify", ULTRASOUND, image(), "-o", tmp_path / "out", "--workers", 0
    done = radedge(without, *classify, "--dicom")
    assert done.returncode == 2
    assert "pip install highdicom" in done.stderr
    assert radedge(without, *classify, "--any-image").returncode == 0
