import json
import shutil
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import radedge
from radedge.api.models import Loading
from radedge.api.server import Limits, Server
from radedge.cli.runs import config_of
from radedge.phantoms import breast, ultrasound
from radedge.web import Access
from support.shared import ROOT

PATIENCE = 120


class Rig:
    """A server of both demo bundles, in this process."""

    limits = Limits(size=16 << 20, queue=6)

    def __init__(self, server, models, folder):
        self.url, self.address = server.url.rstrip("/"), f"127.0.0.1:{server.server_address[1]}"
        self.ultrasound, self.dbt = models
        self.bundle, self.uploads = folder / "bundle", folder / "uploads"

    def request(self, method, path, body=None, **headers):
        with closing(HTTPConnection(self.address, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
            response = connection.getresponse()
            return response, response.read()

    def post(self, path, body=None, **headers):
        response, content = self.request("POST", path, body, **headers)
        return response.status, json.loads(content)

    def analyse(self, body, query="", **headers):
        status, lines = self.post(f"/v1/analyse?{query}", body, **headers)
        assert status == 200, lines
        return lines

    def infer(self, pixels, model="demo-ultrasound"):
        """A binary frame in, and JSON out."""
        frame = {"name": "frame", "datatype": "UINT8", "shape": pixels.shape}
        frame["parameters"] = {"binary_data_size": pixels.size}
        header = json.dumps({"inputs": [frame], "outputs": [{"name": "result"}]}).encode()
        body, length = header + pixels.tobytes(), str(len(header))
        return self.post(f"/v2/models/{model}/infer", body, Inference_Header_Content_Length=length)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("GET", "/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)

    def until_waiting(self, count):
        queue = self.ultrasound.current.requests
        self.until(lambda: len(queue._waiting) == count)

    @contextmanager
    def held(self, pool, pixels):
        """Keeps the ultrasound model busy with one frame, whose future it gives."""
        tensors, started, release = self.ultrasound.current.tensors, threading.Event(), threading.Event()

        def run(items):
            del tensors.run
            started.set()
            assert release.wait(PATIENCE)
            return tensors.run(items)

        tensors.run = run
        first = pool.submit(self.infer, pixels)
        try:
            assert started.wait(PATIENCE)
            yield first
        finally:
            release.set()


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    bundles = [
        shutil.copytree(ROOT / "engines/demo-ultrasound", folder / "bundle"),
        ROOT / "engines/demo-dbt",
    ]
    (uploads := folder / "uploads").mkdir()
    how = {"device": "cpu", "engine": "auto", "timeout": PATIENCE}
    loading = Loading(lambda bundle: config_of(bundle, None, uploads, how, "fp32"), folder)
    with Server(Access(), 0) as server, server.serving(bundles, loading, Rig.limits, uploads) as models:
        yield Rig(server, models, folder)


@pytest.fixture(scope="session")
def model():
    with radedge.load(ROOT / "engines/demo-ultrasound", "cpu", "fp32") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def scans():
    random = np.random.default_rng(0)
    return [ultrasound.sweep(random, label)[0][0] for label in ultrasound.LABELS * 2]


@pytest.fixture(scope="session")
def png(scans, tmp_path_factory):
    Image.fromarray(scans[2]).save(path := tmp_path_factory.mktemp("scan") / "scan.png")
    return path


@pytest.fixture(scope="session")
def slices():
    """Three slices through a lesion."""
    volume, (lesion,) = breast.volume(np.random.default_rng(0), ["cancer"], "L")
    return volume[lesion.slice - 1 : lesion.slice + 2]
