"""Runs over a real PACS. It cuts lists of studies and series at 4, and of instances at 5, without a word."""

import itertools
import json
import re
import shutil
import ssl
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, build_context, evt

from radedge.archive import fetch
from radedge.archive.worker import InlineWorker
from radedge.pacs.dimse import FIND, GET
from radedge.readers.dicom.header import read_header
from support.dicom import BIRTH_DATE, PATIENT_NAME, write_ultrasound
from support.gateway import Gateway
from support.models import scan
from support.nodes import Archive, free_port
from support.orthanc import DICOMWEB, running_orthanc
from support.programs import self_signed
from support.volumes import breast, item, write_volume

ENGINES = Path(__file__).parents[2] / "engines"
QUICK = "--any-image", "--no-pictures"
SECRET = "hunter2-secret"
YEARS = itertools.count(2001)


@pytest.fixture
def small_bundle():
    return ENGINES / "demo-ultrasound"


@pytest.fixture
def dbt_bundle():
    return ENGINES / "demo-dbt"


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    if not DICOMWEB.exists():
        pytest.skip("needs Orthanc's DICOMweb plugin: apt-get install orthanc-dicomweb")
    settings = {"Plugins": [str(DICOMWEB)], "LimitFindResults": 4, "LimitFindInstances": 5}
    with running_orthanc(tmp_path_factory.mktemp("pacs") / "orthanc", **settings) as pacs:
        pacs.listening = free_port()
        pacs.ask("modalities/radedge", ["RADEDGE", "127.0.0.1", pacs.listening], "PUT")
        yield pacs


@pytest.fixture
def gateway(orthanc):
    with Gateway(orthanc.web) as running:
        yield running


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("radedge.pacs.base._FIRST_PAUSE", 0.01)


@pytest.fixture
def year(orthanc, tmp_path):
    """Each test has the studies of a year to itself. A UID is 1.YEAR.STUDY.SERIES.INSTANCE."""

    class Year:
        number, folder = next(YEARS), tmp_path / "in"
        query = "--date", number, *QUICK

        def uid(self, *parts):
            return ".".join(map(str, (1, self.number, *parts)))

        def add(self, study, series, instance, write=write_ultrasound, pixels=None, **more):
            (folder := self.folder / f"{study}.{series}").mkdir(parents=True, exist_ok=True)
            names = {
                "PatientID": f"P{self.number}-{study}",
                "StudyInstanceUID": self.uid(study),
                "SeriesInstanceUID": self.uid(study, series),
                "SOPInstanceUID": self.uid(study, series, instance),
                "StudyDate": f"{self.number}03{1 + study // 6:02}",
                "StudyTime": f"{8 + study:02}1500.5",
            }
            path = folder / f"{names['SOPInstanceUID']}.dcm"
            write(path, scan(study + instance) if pixels is None else pixels, **names | more)
            orthanc.ask("instances", path.read_bytes())

        def add_slices(self, study, series, numbers, **more):
            for number in numbers:
                pixels = breast(1, 96, 80, seed=number)
                self.add(
                    study,
                    series,
                    number,
                    write_volume,
                    pixels,
                    depths=[number],
                    InstanceNumber=number,
                    **more,
                )

    return Year()


@pytest.fixture(params=["dicomweb", "get", "move"])
def address(request, orthanc):
    if request.param == "dicomweb":
        return (f"http://127.0.0.1:{orthanc.web}/dicom-web/",)
    return f"PACS@127.0.0.1:{orthanc.port}", *("--listen", f"127.0.0.1:{orthanc.listening}") * (
        request.param == "move"
    )


def verdicts(run):
    return {
        Path(row["source"]).name: (row["status"], row["label"], row["suspicion"])
        for row in run.table("inputs.csv")
    }


def everything(run):
    return run.messages.encode() + b"".join(
        file.read_bytes() for file in run.out.rglob("*") if file.is_file()
    )


def test_a_pacs_gives_what_its_files_give_though_it_cuts_its_replies(classify, year, address, monkeypatch):
    def spy(worker, config, jobs, *rest):
        syntaxes.update({Path(job.source).name: read_header(Path(job.source)).syntax for job in jobs})
        return run(worker, config, jobs, *rest)

    for study in range(7):  # Six of them on one day.
        year.add(
            study,
            1,
            1,
            syntax=[uid.JPEG2000Lossless, uid.JPEGBaseline8Bit, uid.ImplicitVRLittleEndian][study % 3],
        )
    for instance in range(2, 8):
        year.add(0, 1, instance)
    for series in range(2, 7):
        year.add(1, series, 1, Modality="CT", SOPClassUID=uid.CTImageStorage)
    syntaxes, run = {}, InlineWorker.run
    monkeypatch.setattr(InlineWorker, "run", spy)
    assert classify(*address, *year.query) == 0, classify.messages
    fetched, as_fetched = verdicts(classify), dict(syntaxes)
    assert classify.complete
    assert f"pacs:{year.uid(6)}/{year.uid(6, 1)}/{year.uid(6, 1, 1)}.dcm" in [
        line["source"] for line in classify.lines
    ]
    assert not list(classify.out.glob(".radedge*"))
    for private in (PATIENT_NAME, BIRTH_DATE, ".radedge-fetched"):
        assert private.encode() not in everything(classify)
    assert classify(*address, *year.query) == 0
    assert classify.analysed == []
    classify(*year.folder.glob("*.1"), *QUICK, "--force")
    assert len(fetched) == 13
    assert fetched == verdicts(classify)
    assert as_fetched == syntaxes


def test_only_what_is_new_is_fetched_and_a_series_that_grew_is_judged_again(screen, year, gateway):
    year.add(1, 1, 1, write_volume, breast(2, 96, 80), laterality="R")
    year.add_slices(1, 2, [1, 2, 3])
    year.add(1, 3, 1, write_volume, breast(2), SOPClassUID=uid.BreastProjectionXRayImageStorageForProcessing)
    assert screen(gateway.url, *year.query) == 0
    assert gateway.fetched() == [year.uid(1, 1, 1), *(year.uid(1, 2, number) for number in (1, 2, 3))]
    assert sorted(line.get("slices", 0) for line in screen.lines) == [0, 2, 3]
    screen(gateway.url, *year.query)
    assert gateway.fetched() == []
    year.add(1, 1, 2, write_volume, breast(2, 96, 80, seed=1), laterality="R", view="mlo")
    year.add_slices(1, 2, [4])
    screen(gateway.url, *year.query)
    assert gateway.fetched() == [year.uid(1, 1, 2), *(year.uid(1, 2, number) for number in (1, 2, 3, 4))]
    assert sorted(line.get("slices", 0) for line in screen.lines) == [0, 2, 2, 4]


@pytest.mark.parametrize("fault", ["missing", "cut", "another image", "a login page"])
def test_a_series_that_came_in_part_is_pending_and_never_judged(screen, year, gateway, fault):
    def tamper(path, status, headers, body):
        if not path.endswith(f"instances/{year.uid(1, 1, 4)}"):
            return status, headers, body
        return {
            "missing": (404, headers, PATIENT_NAME.encode()),
            "cut": (status, headers, body[:-200]),
            "another image": (
                status,
                headers,
                body.replace(year.uid(1, 1, 4).encode(), year.uid(1, 1, 9).encode()),
            ),
            "a login page": (200, {"Content-Type": "text/html"}, b"<html>"),
        }[fault]

    year.add_slices(1, 1, [1, 2, 3, 4], BodyPartThickness=4)
    for study in (1, 2):
        year.add(study, 2, 1, write_volume, breast(2, 96, 80), view="mlo")
    usual, gateway.tamper = gateway.tamper, tamper
    assert screen(gateway.url, *year.query) == 1
    assert "only 3 of 4 instances came" in screen.messages
    assert PATIENT_NAME not in screen.messages
    assert [line["slices"] for line in screen.lines] == [2, 2]
    statuses = {(row["study"], row["side"]): row["status"] for row in screen.table("studies.csv")[1:]}
    assert statuses == {
        (year.uid(1), "L"): "incomplete",
        (year.uid(1), ""): "pending",
        (year.uid(2), "L"): "ok",
    }
    gateway.tamper = usual
    assert screen(gateway.url, *year.query) == 0
    assert screen.analysed == [f"{year.uid(1, 1, 1)}.dcm"]
    assert screen.complete


def test_an_outage_is_waited_out_and_a_longer_one_leaves_the_rest_pending(classify, year, gateway):
    def fail(count):
        def tamper(path, *answer):
            if path.endswith(year.uid(2, 1, 1)) or failures:
                failures.append(path)
            return answer if not 0 < len(failures) <= count else (503, {}, b"") if len(failures) % 2 else None

        failures, gateway.tamper = [], tamper

    for study in (1, 2):
        year.add(study, 1, 1)
    fail(5)
    assert classify(gateway.url, *year.query) == 0
    assert "answers again" in classify.messages
    fail(10**6)
    assert classify(gateway.url, *year.query, "--force", "--patience", 0.1) == 1
    assert (year.uid(2), "pending") in [
        (row["study"], row["status"]) for row in classify.table("studies.csv")
    ]
    fail(0)
    assert classify(gateway.url, "--date", 1999, *QUICK) == 1
    assert "did not finish the query --modality US --date" in classify.messages
    assert not classify.complete
    assert classify(gateway.url, *year.query) == 0
    assert classify.complete


@pytest.mark.parametrize("offsets", ["heeded", "ignored"])
def test_short_pages_lose_nothing(classify, year, gateway, offsets):
    def tamper(path, status, headers, body):
        if "?" in path:
            key = re.sub(r"offset=\d+&?", "", path) if offsets == "ignored" else path
            body = pages.setdefault(key, json.dumps(json.loads(body or "[]")[:2]).encode())
        return status, headers, body

    for study, instance in itertools.product((1, 2, 3), repeat=2):
        year.add(study, 1, instance)
    pages, gateway.tamper = {}, tamper
    assert classify(gateway.url, *year.query) == 0
    assert len(classify.lines) == 9


def test_an_old_peer_that_breaks_off_and_lists_no_instances_is_outlasted(classify, tmp_path):
    def find(event):
        if event.identifier.QueryRetrieveLevel == "IMAGE":
            yield 0xC000, None
        elif event.identifier.StudyInstanceUID != "2.25.1":
            yield 0xFF00, item(NumberOfSeriesRelatedInstances=2, **names)

    def get(event):
        gets.append(event)
        yield 2
        yield 0xFF00, images[0]
        if len(gets) == 1:
            event.assoc.abort()
        yield 0xFF00, images[1]

    names, gets = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}, []
    images = [dcmread(write_ultrasound(tmp_path / f"{seed}.dcm", scan(seed), **names)) for seed in range(2)]
    (entity := AE("PACS")).add_supported_context(FIND)
    entity.add_supported_context(uid.UltrasoundImageStorage, scu_role=True, scp_role=True)
    server = entity.start_server(
        ("127.0.0.1", 0), False, None, [(evt.EVT_C_FIND, find), (evt.EVT_C_GET, get)]
    )
    try:
        peer = f"PACS@127.0.0.1:{server.server_address[1]}"
        assert classify(peer, *QUICK) == 1
        assert "Add --listen, to use C-MOVE" in classify.messages
        server.contexts.append(build_context(GET))
        for _ in range(2):
            assert classify(peer, *QUICK) == 0
            assert len(gets) == 2
    finally:
        server.shutdown()
    assert len(classify.lines) == 2


def test_scratch_space_is_bounded(classify, year, gateway, tmp_path, monkeypatch):
    def add(scratch, *arguments):
        added = real(scratch, *arguments)
        counts.append(len(list(tmp_path.glob("scratch/*/*/*/*.dcm"))))
        return added

    for instance in range(1, 6):
        year.add(1, 1, instance, pixels=np.tile(scan(instance), (8, 8))[:800, :800])
    real, counts = fetch.Scratch.add, []
    monkeypatch.setattr(fetch.Scratch, "add", add)
    (tmp_path / "scratch").mkdir()
    assert classify(gateway.url, *year.query, "--fetch-ahead", 1, "--scratch", tmp_path / "scratch") == 0
    assert len(counts) == 5
    assert max(counts) == 2
    assert list((tmp_path / "scratch").iterdir()) == []


def test_results_are_stored_back_once_and_never_fetched(classify, year, orthanc, gateway):
    def posts():
        return [method for method, _ in gateway.requests].count("POST")

    for study in (1, 2):
        year.add(study, 1, 1)
    command = gateway.url, *year.query, "--to", gateway.url, "--modality", "US,OT,SR"
    usual = gateway.tamper
    gateway.tamper = lambda path, *answer: (
        (409, {}, b"") if path.endswith("studies") and posts() == 1 else answer
    )
    assert classify(*command) == 1
    assert "1 not stored" in classify.messages
    gateway.tamper = usual
    for _ in range(2):
        assert classify(*command) == 0
        assert posts() == 5
    assert gateway.fetched() == [year.uid(1, 1, 1), year.uid(2, 1, 1)]
    query = {"Level": "Instance", "Query": {"StudyInstanceUID": year.uid(1)}}
    assert len(orthanc.ask("tools/find", query)) == 3


def test_a_folders_results_go_to_a_dicom_peer_also_after_it_refused_them(classify, tmp_path):
    image = write_ultrasound(tmp_path / "a.dcm", scan())
    with Archive() as archive:
        command = image, *QUICK, "--to", f"PACS@127.0.0.1:{archive.port}", "--send", "sr"
        archive.status = 0xA700
        assert classify(*command) == 1
        archive.status = 0
        assert classify(*command) == 0
        shutil.rmtree(classify.out / "dicom")
        assert classify(*command) == 0
        assert archive.modalities == ["SR"]


def test_a_list_names_its_studies_and_one_that_is_not_there_fails(classify, year, address, tmp_path):
    for study in (1, 2):
        year.add(study, 1, 1)
    year.add(4, 1, 1, Modality="CT", SOPClassUID=uid.CTImageStorage)
    year.add(5, 1, 1, SOPClassUID=uid.EncapsulatedPDFStorage)
    rows = "".join(f"x;{year.uid(study)}\n" for study in (2, 3, 4, 5))
    (table := tmp_path / "list.csv").write_text(f"Note;Study Instance UID\n{rows}")
    assert classify(*address, "--studies", table, *QUICK) == 1
    statuses = {row["study"]: row["status"] for row in classify.table("studies.csv")}
    assert statuses == {
        year.uid(2): "ok",
        year.uid(3): "failed",
        year.uid(4): "failed",
        year.uid(5): "skipped",
    }
    table.write_text(f"{year.uid(2)}\n{year.uid(1)}\n")
    assert classify(*address, "--studies", table, *QUICK) == 0
    assert sorted(line["study"] for line in classify.lines) == [year.uid(1), year.uid(2), year.uid(5)]


def test_credentials_go_to_the_pacs_and_nowhere_else(classify, year, orthanc, tmp_path, monkeypatch):
    year.add(1, 1, 1)
    certificate, key = self_signed(tmp_path, "site")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    monkeypatch.setenv("RADEDGE_PACS_TOKEN", SECRET)
    with Gateway(orthanc.web, tls) as pacs, Gateway(orthanc.web, tls) as other:
        command = pacs.url, *year.query, "--tls-ca", certificate
        assert classify(pacs.url, *year.query) == 2
        assert "certificate is not trusted" in classify.messages
        assert classify(*command, "--to", other.url) == 0
        assert pacs.credentials == {f"Bearer {SECRET}"}
        assert other.credentials == {None}
        assert SECRET.encode() not in everything(classify)

        monkeypatch.setenv("RADEDGE_TO_TOKEN", "its-own")
        other.tamper = lambda *_: (401, {}, b"")
        assert classify(year.folder, *QUICK, "--tls-ca", certificate, "--to", other.url) == 2
        assert other.credentials == {None, "Bearer its-own"}

        other.requests.clear()
        pacs.tamper = lambda path, *_: (302, {"Location": f"{other.url}?key={SECRET}"}, b"")
        assert classify(*command) == 2
        assert f"redirects to {other.url.removesuffix('/dicom-web')}." in classify.messages
        assert other.requests == []
        moved = lambda path, *answer: (307, {"Location": path.replace("/old/", "/dicom-web/")}, b"")  # noqa: E731
        pacs.tamper = lambda path, *answer: moved(path) if "/old/" in path else answer
        assert classify(pacs.url.replace("dicom-web", "old"), *command[1:], "--force") == 0
        pacs.tamper = lambda *_: (401, {}, SECRET.encode())
        assert classify(*command, "--force") == 2
        assert "refused the credentials" in classify.messages
        assert SECRET not in classify.messages
    assert len(classify.lines) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"http://me:{SECRET}@HERE/dicom-web"], "RADEDGE_PACS_PASSWORD"),
        ([f"HTTPS://HERE/dicom-web?token={SECRET}"], "RADEDGE_PACS_TOKEN"),
        ([f"me:{SECRET}@HERE"], "has no password"),
        ([".", "--to", f"me:{SECRET}@HERE/dicom-web"], "has no password"),
        ([".", f"http://me:{SECRET}@HERE"], "the only input"),
        (["http://HERE"], "cannot be reached (Connection refused)"),
        (["PACS@HERE"], "Connection refused"),
        (["PACS@HERE", "--date", "03/04/2024"], "no date or range"),
        ([".", "--date", "2024"], "are for a PACS"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_made(classify, arguments, message):
    assert classify(*(each.replace("HERE", f"127.0.0.1:{free_port()}") for each in arguments)) == 2
    assert message in classify.messages
    assert SECRET not in classify.messages
    assert not classify.out.exists()


def test_a_move_that_goes_astray_leaves_its_series_pending(classify, year, orthanc):
    year.add(1, 1, 1)
    orthanc.ask("modalities/elsewhere", ["LOST", "127.0.0.1", free_port()], "PUT")
    listen = "--listen", f"127.0.0.1:{orthanc.listening}"
    assert classify(f"PACS@127.0.0.1:{orthanc.port}", *year.query, *listen, "--title", "LOST") == 1
    assert "may not reach --listen" in classify.messages
    assert not classify.complete
