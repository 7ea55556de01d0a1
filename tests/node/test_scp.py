import errno
import os
import socket
import ssl
import tracemalloc

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from radedge.core.frames import PICTURE_MARK
from radedge.pacs.network import UnreachableError
from radedge.pacs.scp import Transfer
from radedge.system.tls import Tls
from support.dicom import PATIENT_NAME, picture, write_ultrasound
from support.nodes import Archive, associate, spooled, store, until
from support.programs import run, self_signed


def leftovers(parts):
    return [path for path in parts.spool.scratch.iterdir() if path.is_file()]


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.JPEGLSLossless])
def test_an_instance_is_synced_whole_and_private_before_it_is_acknowledged(parts, image, syntax, monkeypatch):
    synced, sync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), sync(file)))
    sent = image(syntax=syntax)
    assert store(parts.listen(), sent) == [0]
    (kept,) = parts.path.glob("waiting/*/*.dcm")
    assert {path.stat().st_ino for path in (kept, kept.parent, kept.parent.parent)} <= synced
    assert dcmread(kept) == dcmread(sent)
    assert dcmread(kept).file_meta.TransferSyntaxUID == syntax
    assert not [path for path in (parts.path, *parts.path.rglob("*")) if path.stat().st_mode & 0o077]


def test_a_repeat_is_ignored_and_a_different_image_overwrites_nothing(parts, image):
    port, same = parts.listen(), {"SOPInstanceUID": "1.2.3"}
    first = image("first", **same)
    edited = image("edited", syntax=uid.ImplicitVRLittleEndian, InstitutionName="Added on the way", **same)
    assert store(port, first, first, edited, image("other", seed=1, **same)) == [0, 0, 0, 0xC002]
    (kept,) = parts.path.rglob("*.dcm")
    assert dcmread(kept) == dcmread(first)
    # A corrected ID needs results of its own.
    assert store(port, image("corrected", PatientID="OTHER", **same)) == [0]
    assert spooled(parts.path) == ["waiting"] * 2
    assert not leftovers(parts)


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("keyword", ["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"])
def test_a_uid_that_is_a_path_is_refused_and_a_sloppy_one_is_not(parts, image, keyword, tmp_path):
    files = image("path", **{keyword: "../../escaped"}), image("sloppy", **{keyword: "1.02.003"})
    assert store(parts.listen(), *files) == [0xC000, 0]
    assert spooled(parts.path) == ["waiting"]
    assert not list(tmp_path.rglob("*escaped*"))


def test_what_no_bundle_analyses_is_acknowledged_and_dropped(parts, image, caplog):
    caplog.set_level("INFO", "radedge")
    capture = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ManufacturerModelName": PICTURE_MARK}
    files = image("ct", SOPClassUID=uid.CTImageStorage, Modality="CT"), image("own", **capture), image()
    assert store(parts.listen(commands=["screen"]), *files) == [0, 0, 0]
    assert not spooled(parts.path) + leftovers(parts)
    for cause in ("computed tomography", "own results", "ultrasound), which no bundle here analyses"):
        assert cause in caplog.text
    assert PATIENT_NAME not in caplog.text


def test_a_retired_ultrasound_class_is_taken(parts, image):
    assert store(parts.listen(), image(SOPClassUID="1.2.840.10008.5.1.4.1.1.6")) == [0]
    assert spooled(parts.path) == ["waiting"]


def test_the_senders_syntax_is_taken_unless_it_is_lossy_or_unreadable(parts):
    entity = AE()
    entity.add_requested_context(
        uid.UltrasoundImageStorage, [uid.JPEGBaseline8Bit, uid.ImplicitVRLittleEndian]
    )
    entity.add_requested_context(uid.BreastTomosynthesisImageStorage, [uid.JPEG2000Lossless, uid.RLELossless])
    entity.add_requested_context(uid.UltrasoundMultiFrameImageStorage, uid.DeflatedExplicitVRLittleEndian)
    entity.add_requested_context(Verification)
    association = entity.associate("127.0.0.1", parts.listen(), ae_title="RADEDGE")
    assert association.send_c_echo().Status == 0
    association.release()
    chosen = [context.transfer_syntax[0] for context in association.accepted_contexts]
    assert chosen[:2] == [uid.ImplicitVRLittleEndian, uid.JPEG2000Lossless]
    assert [each.abstract_syntax for each in association.rejected_contexts] == [
        uid.UltrasoundMultiFrameImageStorage
    ]


# JPEG 2000 Part 2, JPEG XL, MPEG-2, H.264 and HEVC, by the last part of their UIDs.
@pytest.mark.parametrize(
    ("number", "lossless"),
    [
        (92, True),
        (93, False),
        (110, True),
        (111, False),
        (112, False),
        (100, False),
        (102, False),
        (107, False),
    ],
)
def test_a_newer_syntax_is_taken_and_only_a_lossless_one_is_preferred(parts, number, lossless):
    syntax, entity = f"1.2.840.10008.1.2.4.{number}", AE()
    if syntax in uid.MPEGTransferSyntaxes:
        pytest.importorskip("av")
    entity.add_requested_context(uid.UltrasoundMultiFrameImageStorage, [syntax, uid.ExplicitVRLittleEndian])
    entity.add_requested_context(uid.UltrasoundMultiFrameImageStorage, syntax)
    association = entity.associate("127.0.0.1", parts.listen(), ae_title="RADEDGE")
    association.release()
    with_choice, alone = (context.transfer_syntax[0] for context in association.accepted_contexts)
    assert with_choice == (syntax if lossless else uid.ExplicitVRLittleEndian)
    assert alone == syntax


def test_no_room_and_too_large_have_their_statuses_and_the_association_goes_on(parts, image, tmp_path):
    large = write_ultrasound(tmp_path / "large.dcm", picture(400, 400))
    assert store(parts.listen(reserve=1 << 60), image()) == [0xA700]
    assert store(parts.listen(largest=100_000), large, image()) == [0xC001, 0]
    assert spooled(parts.path) == ["waiting"]
    assert not leftovers(parts)


@pytest.mark.parametrize("failing", range(7))
def test_a_disk_that_fills_at_any_step_refuses_the_instance_and_takes_it_later(
    parts, image, failing, monkeypatch
):
    port, calls, sync = parts.listen(), [], os.fsync

    def full(file):
        calls.append(file)
        if len(calls) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        if not failing:
            patch.setattr(Transfer, "_begin", lambda self: open("/dev/full", "wb", 0).write(b"x"))  # noqa: PTH123, SIM115
        statuses = store(port, image())
    assert statuses == [0xA700 if failing <= len(calls) else 0]
    assert store(port, image()) == [0]
    assert spooled(parts.path) == ["waiting"]
    assert not leftovers(parts)


def test_a_fault_of_the_machine_tells_the_sender_to_try_again(parts, image, monkeypatch):
    def exhausted(path):
        raise MemoryError

    port = parts.listen()
    with monkeypatch.context() as patch:
        patch.setattr("radedge.node.jobs.read_header", exhausted)
        assert store(port, image()) == [0xA700]
    assert store(port, image()) == [0]


def test_an_instance_is_not_held_in_memory(parts, tmp_path):
    cine = write_ultrasound(tmp_path / "cine.dcm", [np.zeros((1024, 1024), np.uint8)] * 48)
    port = parts.listen()
    tracemalloc.start()
    try:
        run("storescu", "-aec", "RADEDGE", "127.0.0.1", port, cine)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert spooled(parts.path) == ["waiting"]


def test_a_pdu_that_claims_gigabytes_is_not_waited_for(parts, image, caplog):
    port = parts.listen()
    with socket.create_connection(("127.0.0.1", port), timeout=20) as caller:
        caller.sendall(b"\1\0\xff\xff\xff\xff")
        assert not caller.recv(1)
    assert "limit of 64 MiB" in caplog.text
    assert store(port, image()) == [0]


def test_a_transfer_that_breaks_off_leaves_nothing(parts, tmp_path):
    cine = write_ultrasound(tmp_path / "cine.dcm", [picture(512, 512)] * 12)
    association = associate(parts.listen(), [dcmread(cine)])
    send, sent = association.dul.socket.send, []

    def breaking(data):
        sent.append(len(data))
        if len(sent) == 3:
            until(lambda: leftovers(parts))
            association.dul.socket.socket.shutdown(socket.SHUT_RDWR)
        send(data)

    association.dul.socket.send = breaking
    assert "Status" not in association.send_c_store(cine)
    until(lambda: not leftovers(parts))
    assert not spooled(parts.path)


def test_only_listed_callers_are_let_in_and_only_by_the_nodes_own_title(parts, image, caplog):
    assert store(parts.listen("SCANNER@192.0.2.0/24"), image()) is None
    port = parts.listen("OTHER@192.0.2.1", "SCANNER@127.0.0.0/8")
    assert store(port, image(), calling="OTHER") is None
    assert store(port, image(), called="SOMEONE") is None
    assert not spooled(parts.path)
    assert store(port, image()) == [0]
    until(lambda: caplog.text.count("Refused") == 3)


def test_tls_checks_both_ends_and_a_silent_caller_holds_up_nobody(parts, image, tmp_path):
    def identity(name):
        return Tls(*self_signed(tmp_path, name), tmp_path / "site.pem")

    site, stranger = identity("site"), identity("stranger")
    port = parts.listen(tls=site.context(server=True))
    with socket.create_connection(("127.0.0.1", port)):
        assert store(port, image()) is None
        assert store(port, image(), tls=stranger.context(server=False)) is None
        assert store(port, image(), tls=site.context(server=False)) == [0]
    assert parts.analyser().step()
    impostor = stranger.context(server=True)
    impostor.verify_mode = ssl.CERT_NONE
    with Archive(tls=impostor) as archive, pytest.raises(UnreachableError, match="certificate verify failed"):
        parts.scu(archive.port, tls=site.context(server=False)).step()
    with Archive(tls=site.context(server=True)) as archive:
        assert parts.scu(archive.port, tls=site.context(server=False)).step()
    assert len(archive.stored) == 3
