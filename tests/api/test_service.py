"""Taking up bundles, the description, and the command with its C++ client."""

import hashlib
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPSConnection

import numpy as np
import pytest
from PIL import Image

from radedge.api.metrics import Metrics
from radedge.api.scratch import scratch_in
from radedge.api.server import Api
from radedge.bundle import Bundle
from radedge.pipelines.domain import SETTING
from radedge.web import Access
from support.programs import program, run, self_signed
from support.shared import ROOT
from support.variants import manifest_of

DEMO, TOKEN = ROOT / "engines/demo-ultrasound", "a-token-for-this-test"
LOAD = "/v2/repository/models/demo-ultrasound/load"


@pytest.fixture
def bundle(rig):
    """The server's folder, which is put back afterwards."""
    yield rig.bundle
    shutil.copytree(DEMO, rig.bundle, dirs_exist_ok=True)


def test_a_new_bundle_is_taken_up_with_no_dropped_call(rig, bundle, scans, png):
    old = rig.ultrasound.current
    (bundle / "manifest.json").write_text(json.dumps(manifest_of(bundle) | {"name": "second"}))
    with ThreadPoolExecutor() as pool:
        with rig.held(pool, scans[0]) as running:
            waiting = pool.submit(rig.infer, scans[1])
            rig.until_waiting(1)
            status, entry = rig.post(LOAD, "{}")
            assert (status, entry["version"]) == (200, "2")
            assert rig.infer(scans[0])[1]["parameters"]["hash"] == Bundle.open(bundle).hash
            assert rig.analyse(png.read_bytes())[0]["bundle"]["name"] == "second"
        for future in (running, waiting):
            assert future.result()[1]["parameters"]["bundle"] == "demo-ultrasound"
    rig.until(lambda: not os.path.exists(old.config.bundle))  # noqa: PTH110
    assert old._workers[0]._child.poll() is not None

    shutil.copy(DEMO / "manifest.json", bundle)
    assert rig.post(LOAD)[1]["version"] == "3"


def test_a_bundle_that_fails_its_known_answers_leaves_the_old_one_serving(rig, bundle, scans, png):
    before, manifest = rig.analyse(png.read_bytes()), manifest_of(bundle)
    name = manifest["graphs"]["global"]["answers"]
    answers = dict(np.load(bundle / name))
    np.savez(bundle / name, **{key: value if key == "image" else -value for key, value in answers.items()})
    manifest["files"][name] = hashlib.sha256((bundle / name).read_bytes()).hexdigest()
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    status, refusal = rig.post(LOAD)
    assert status == 400
    assert "known answers" in refusal["error"]
    assert rig.metric("radedge_reloads_total", outcome="refused") >= 1

    (worker := rig.ultrasound.current._workers[0]._child).kill()  # It starts again from the old files.
    worker.wait()
    assert rig.analyse(png.read_bytes()) == before
    assert rig.infer(scans[0])[0] == 200


def test_a_bundle_that_cannot_decline_or_is_of_another_kind_is_not_taken_up(rig, bundle):
    manifest = manifest_of(bundle)
    del manifest["settings"][SETTING]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert f"{bundle}: the bundle has no reference" in rig.post(LOAD)[1]["error"]
    shutil.copy(ROOT / "engines/demo-dbt/manifest.json", bundle)
    assert "now for tomosynthesis" in rig.post(LOAD)[1]["error"]
    assert "takes no parameters" in rig.post(LOAD, '{"parameters": {"config": "{}"}}')[1]["error"]


def test_a_further_name_is_known_even_behind_a_proxy():
    access = Access("127.0.0.1", TOKEN, ("Cart.example",))
    assert access.knows("cart.EXAMPLE:443")
    assert not access.knows("other.example")


def test_the_description_has_every_route(rig):
    described = json.loads(rig.request("GET", "/openapi.json")[1])["paths"]
    routes = Api([], rig.limits, rig.uploads, Metrics()).routes()
    assert {
        (path, method) for path, item in described.items() for method in item if method != "parameters"
    } == {(route.path, route.method.lower()) for route in routes}


def test_what_a_killed_server_left_is_deleted_but_not_what_a_running_one_has(tmp_path):
    with scratch_in(tmp_path) as running:
        left = shutil.copytree(running, f"{running}-killed")
        with scratch_in(tmp_path):
            assert running.exists()
            assert not os.path.exists(left)  # noqa: PTH110
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "so it needs a token"),
        (["--name", "cart.example"], "so it needs a token"),
        (["--tls-key", "key.pem"], "Give it with --tls-cert"),
        (["--tls-cert", "missing.pem"], "missing.pem: TLS cannot use them"),
        (["--scratch", "missing"], "missing: No such file or directory"),
        ([DEMO], "Two bundles have the same name"),
    ],
)
def test_wrong_options_are_refused(cli, options, message, monkeypatch):
    monkeypatch.delenv("RADEDGE_TOKEN", raising=False)
    status, output, errors = cli("api", DEMO, "--port=0", *options)
    assert (status, output) == (2, "")
    assert message in errors


def test_the_cpp_client_calls_the_command_over_tls_with_a_token(model, scans, png, tmp_path):
    headers = "#include <curl/curl.h>\n#include <nlohmann/json_fwd.hpp>\n"
    if subprocess.run(
        [program("c++"), "-E", "-xc++", "-"], input=headers.encode(), capture_output=True
    ).returncode:
        pytest.skip("needs two libraries: apt-get install libcurl4-openssl-dev nlohmann-json3-dev")
    client, (certificate, key) = tmp_path / "client", self_signed(tmp_path, "site")
    source = ROOT / "runtime/radedge/api/client.cpp"
    run("c++", "-std=c++17", "-Wall", "-Wextra", "-Werror", source, "-lcurl", "-o", client)
    Image.fromarray(scans[2]).save(frame := tmp_path / "frame.pgm")
    (scratch := tmp_path / "scratch").mkdir()

    environment = os.environ | {
        "RADEDGE_TOKEN": TOKEN,
        "CURL_CA_BUNDLE": str(certificate),
        "TMPDIR": str(scratch),
    }
    command = [sys.executable, "-m", "radedge", "api", DEMO, "--port=0", "--device=cpu", "--precision=fp32"]
    command += ["--words=3", "--batch=1", "--scratch", scratch, "--tls-cert", certificate, "--tls-key", key]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def call(*arguments, **variables):
        return subprocess.run(
            [client, address, *arguments], env=environment | variables, timeout=120, **pipes
        )

    with subprocess.Popen(command, env=environment, **pipes) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("https://127.0.0.1:"), server.stderr.read()
            of_file, of_frame = call(png), call(frame, "demo-ultrasound")
            assert "HTTP 401" in call(png, RADEDGE_TOKEN=TOKEN[:-1]).stderr
            context = ssl.create_default_context(cafile=certificate)
            with closing(HTTPSConnection(address.removeprefix("https://"), context=context)) as connection:
                for path, status in (("/v2/health/ready", 200), ("/metrics", 401), ("/v2", 401)):
                    connection.request("GET", path)
                    with connection.getresponse() as response:
                        assert response.status == status
                        response.read()
            server.send_signal(signal.SIGTERM)
            _, errors = server.communicate(timeout=120)
        finally:
            server.kill()
    expected = model(scans[2])
    assert json.loads(of_file.stdout)["roi"]["box"] == list(expected.roi.box)
    assert json.loads(of_frame.stdout) == {
        "label": expected.label,
        "probabilities": pytest.approx(expected.probabilities.tolist()),
        "roi": list(expected.roi.box),
        "words": [word.id for word in expected.words[:3]],
    }
    assert server.returncode == 0
    assert "not diagnosis" in errors
    assert not list(scratch.iterdir())


def test_the_benchmark_times_both_routes_on_both_sizes(capsys):
    from radedge_bench import api

    api.main(str(DEMO), runs=1, clients=2, device="cpu", precision="fp32")
    rows = [row.split() for row in capsys.readouterr().out.splitlines()[2:7]]
    assert [row[0] for row in rows] == ["/v2"] * 3 + ["/v1/analyse"] * 2
    for *_, python, http, _, added, _ in rows:
        assert float(added) == pytest.approx(float(http) - float(python), abs=0.02)
