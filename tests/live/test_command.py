import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import cv2
import pytest

from radedge.phantoms.dicom import write_cine
from radedge.pipelines.domain import Reference
from support.shared import ROOT


@pytest.fixture
def cine(tmp_path, scans, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cine(tmp_path / "cine.dcm", [scan[..., 0] for scan in scans.values()])
    return "cine.dcm"


def test_it_serves_until_stopped(tmp_path, scans, until):
    writer = cv2.VideoWriter(str(tmp_path / "scan.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 5, (480, 400))
    for scan in scans.values():
        writer.write(scan)
    writer.release()
    command = [sys.executable, "-m", "radedge", "live", "demo-ultrasound", "--port=0", "--device=cpu"]
    command += ["--region=40,0,440,400", "--max-age=10", "--words=3", "--any-image"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen(command, env=os.environ | {"RADEDGE_SOURCE": "scan.avi"}, **options) as run:
        try:
            address = urlsplit(run.stdout.readline().strip())
            assert address.hostname == "127.0.0.1"
            with closing(HTTPConnection(address.netloc, timeout=30)) as connection:

                def verdict():
                    connection.request(
                        "POST", "/next", '{"tab":"","id":""}', {"Content-Type": "application/json"}
                    )
                    return (message := json.load(connection.getresponse()))["state"] == "live" and message

                message = until(verdict)
                run.send_signal(signal.SIGTERM)
                _, errors = run.communicate(timeout=30)  # An open connection does not keep it.
        finally:
            run.kill()
    assert message["region"] == [40, 0, 440, 400]
    assert len(message["verdict"]["details"]["words"]) == 3
    assert message["about"]["any_image"]
    assert "not diagnosis" in errors
    assert run.returncode == 0
    assert "0 declined" in errors
    assert [path.name for path in tmp_path.iterdir()] == ["scan.avi"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--region", "1,2,3"], "--region 1,2,3: it is not a box"),
        (["--size", "large"], "--size large: it is not a frame's size"),
        (["--host", "0.0.0.0"], "so it needs a token. Set RADEDGE_TOKEN"),
        (["-o", "cine.dcm/saved"], "cine.dcm/saved: frames could not be saved there"),
    ],
)
def test_wrong_options_are_refused(cli, cine, options, message, monkeypatch):
    monkeypatch.delenv("RADEDGE_TOKEN", raising=False)
    status, output, errors = cli("live", "demo-ultrasound", cine, *options)
    assert (status, output) == (2, "")
    assert message in errors


def test_a_busy_port_is_refused(cli, cine):
    with socket.create_server(("127.0.0.1", 0)) as other:
        status, _, errors = cli("live", "demo-ultrasound", cine, "--port", other.getsockname()[1])
    assert status == 2
    assert "Address already in use. Choose another --port." in errors


def test_a_tomosynthesis_bundle_is_refused(cli, cine):
    status, _, errors = cli("live", ROOT / "engines/demo-dbt", cine, "--port", 0)
    assert status == 2
    assert "the bundle is for tomosynthesis" in errors


def test_a_bundle_with_no_reference_is_refused(cli, cine, monkeypatch):
    monkeypatch.setattr(Reference, "of", lambda bundle: None)
    status, _, errors = cli("live", ROOT / "engines/demo-ultrasound", cine, "--port", 0, "--device", "cpu")
    assert status == 2
    assert "--any-image" in errors


def test_an_address_in_the_place_of_the_bundle_is_not_quoted(cli, cine):
    for source in ("demo-ultrasound", cine):
        status, _, errors = cli("live", "rtsp://viewer:s3cret@127.0.0.1/scan", source, "--port", 0)
        assert status == 2
        assert "BUNDLE comes first" in errors
        assert "s3cret" not in errors


def test_the_benchmark_accounts_for_its_frames(capsys, monkeypatch):
    from radedge_bench import live

    monkeypatch.setattr(live, "WARM_UP", 1)
    monkeypatch.setattr(live, "SWEEP", 2)
    live.main(frames=5, viewers=0, device="cpu")
    _, pace, latency, memory = capsys.readouterr().out.splitlines()
    p50, p99, most = (float(word) for word in latency.split() if "." in word)
    assert pace.startswith("5 frames analysed at")
    assert 0 < p50 <= p99 <= most
    assert memory.endswith(" at 5")
