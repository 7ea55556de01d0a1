import json
import queue
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import numpy as np
import pytest

import radedge
from radedge.live.scans import ScanArea
from radedge.live.server import Server
from radedge.live.session import Session
from radedge.live.sources import Capture, Gap
from radedge.live.viewers import Viewers
from radedge.phantoms import ultrasound
from radedge.pipelines.domain import Reference
from radedge.web import Access
from support.camera import Camera
from support.shared import ROOT

PATIENCE = 30


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


@pytest.fixture
def until():
    return wait_until


@pytest.fixture(scope="session")
def model():
    """It declines what is no scan. It has no reference, by which it might decline phantoms."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reference, "of", lambda bundle: None)
        loaded = radedge.load(ROOT / "engines/demo-ultrasound", "cpu")
    with loaded:
        yield loaded


@pytest.fixture(scope="session")
def scans():
    """RGB phantoms of 400×480, by label."""
    random = np.random.default_rng(3)
    return {label: np.dstack([ultrasound.sweep(random, label)[0][0]] * 3) for label in ultrasound.LABELS}


@pytest.fixture
def camera():
    with Camera() as server:
        yield server


class Fed:
    """A source that gives what the test hands it."""

    name, title, recorded, panes, notes = "probe", "Test source", False, (), ()
    identity = name

    def __init__(self):
        self.items, self.count = queue.Queue(), 0

    def captures(self, stop):
        while not stop.is_set():
            with suppress(queue.Empty):
                yield self.items.get(timeout=0.02)
                self.items.task_done()

    def offer(self, item, age=0, skipped=0):
        if not isinstance(item, Gap):
            item, self.count = Capture(item, self.count, time.monotonic() - age, skipped), self.count + 1
        self.items.put(item)
        wait_until(lambda: not self.items.unfinished_tasks)


class Held:
    """A model that answers only while ``go`` is set."""

    def __init__(self, model):
        self.model, self.seen, self.go = model, [], threading.Event()
        self.go.set()

    def __call__(self, frame):
        self.seen.append(frame.index)
        assert self.go.wait(PATIENCE)
        return self.model(frame)


@pytest.fixture
def held(model):
    yield (held := Held(model))
    held.go.set()


@pytest.fixture(scope="session")
def sweeps():
    """By label, grey frames of a probe that sways over one scene."""
    random = np.random.default_rng(0)
    return {
        label: [pixels for pixels, _ in ultrasound.sweep(random, label, 12)] for label in ultrasound.LABELS
    }


class Rig:
    """A running session and its server."""

    def __init__(self, session, server, output):
        self.session, self.source, self.server, self.output = session, session.source, server, output
        self.port = server.server_address[1]

    @property
    def current(self):
        return self.session.watch(-1, 0)[1]

    def feed(self, item, **options):
        """Gives what the session made of it."""
        turn, _ = self.session.watch(-1, 0)
        self.source.offer(item, **options)
        later, current = self.session.watch(turn, PATIENCE)
        assert later != turn
        return current

    def request(self, method, path, body=None, **headers):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
            response = connection.getresponse()
            return response, response.read()

    def post(self, path, id="", tab="one", box=None, room=None, **headers):
        headers = {"Content_Type": "application/json"} | headers
        fields = {"tab": tab, "id": id, "box": box, "room": room}
        response, body = self.request("POST", path, json.dumps(fields), **headers)
        return response.status, json.loads(body)


@pytest.fixture
def start(model, tmp_path):
    """Verdicts last long unless a test says otherwise, so that a loaded machine expires none."""
    with ExitStack() as stack:

        def rig(source=None, classify=model, token=None, port=0, max_age=600, **options):
            source = source or Fed()
            session = Session(classify, source, ScanArea(source, tmp_path / "saved", **options), max_age)
            server = stack.enter_context(Server(Access(token=token), port))
            stack.enter_context(server.serving(Viewers(session, model.provenance, tmp_path / "saved")))
            (thread := threading.Thread(target=session.run, daemon=True)).start()
            stack.callback(thread.join, PATIENCE)
            stack.callback(session.stop)
            return Rig(session, server, tmp_path / "saved")

        yield rig
