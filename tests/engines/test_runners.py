"""The cache of runners, short batches, and processes that are forked."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import radedge
from radedge.acceptance.suites import ULTRASOUND
from radedge.bundle import Bundle
from radedge.engines.selection import choose
from radedge.errors import UsageError
from radedge.execution.model import Runners
from radedge.execution.stream import run_many
from radedge.pipelines.base import graphs_of
from support.models import scan


@pytest.fixture
def parts(small_bundle):
    """A function that opens a cache on a device, one that makes a sequence, and three pictures."""
    bundle = Bundle.open(small_bundle)
    pictures = ULTRASOUND.cases(bundle, bundle.graphs("fp32"))[0].pictures

    def runners(device, observer=None):
        return closing(Runners(choose(device, "auto"), partial(graphs_of, bundle), observer))

    return runners, lambda graphs: ULTRASOUND.cases(bundle, graphs)[0].sequence, [*pictures[:2], pictures[3]]


def test_two_variants_are_open_side_by_side_and_each_is_made_once(parts):
    open_runners, make, pictures = parts
    with open_runners("cpu") as runners:
        full, half = (runners.get(precision, "frames", 1, make) for precision in ("fp32", "fp16"))
        assert {graph.precision for graph in half.sequence.graphs.values()} == {"fp16"}
        assert runners.get("fp32", "frames", 1, make) is full
        assert len(run_many(full, pictures)) == len(run_many(half, pictures)) == 3
    with pytest.raises(UsageError, match="closed"):
        runners.get("fp32", "frames", 1, make)


def test_only_the_shapes_used_last_stay_open(parts):
    open_runners, make, pictures = parts
    with open_runners("cpu") as runners:
        lasting = runners.get("fp32", "lasting", 1, make)
        a, b, _, _ = (runners.get("fp32", shape, 1, make, keep=2) for shape in "abac")
        assert run_many(a, pictures[:1])
        assert run_many(lasting, pictures[:1])
        with pytest.raises(UsageError, match="closed"):
            run_many(b, pictures[:1])


def test_pictures_give_the_same_outputs_row_by_row_and_in_padded_batches(parts):
    open_runners, make, pictures = parts
    rows = []
    with open_runners("cpu", lambda buffers: rows.append(len(buffers["logits"]))) as runners:
        alone = run_many(runners.get("fp32", "frames", 1, make), pictures)
        assert sum(rows) == 3
        padded = run_many(runners.get("fp32", "frames", 2, make), pictures)
    np.testing.assert_allclose(*([each["logits"] for each in both] for both in (alone, padded)), atol=1e-4)


def test_a_gpu_runs_a_short_batch_in_one_launch(simulator, parts):
    open_runners, make, pictures = parts
    with open_runners("cuda") as runners:
        runner = runners.get("fp32", "frames", 4, make)
        simulator.calls.clear()
        assert len(run_many(runner, pictures)) == 3
        assert simulator.calls["replay"] == 1


def test_an_observer_sees_no_run_on_the_known_answers(small_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("RADEDGE_CACHE", str(tmp_path))
    seen = []
    with radedge.load(small_bundle, "cpu", observer=seen.append, as_published=True, any_image=True) as model:
        assert not seen
        model(scan())
    assert len(seen) == 1


_FORKING = """
import multiprocessing, sys
import numpy as np
import radedge

def load():
    return radedge.load(sys.argv[1], "cpu", as_published=True, any_image=True)

def call(inherited):
    try:
        with model if inherited else load() as own:
            return own(np.arange(90000).astype("u1").reshape(300, 300)).status
    except radedge.RadedgeError as error:
        return str(error)

def in_a_fork(inherited):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(call, [inherited]).get(120))

in_a_fork(False)
call(False)
in_a_fork(False)
model = load()
in_a_fork(True)
"""


def test_a_fork_works_before_any_load_and_is_refused_after_one(small_bundle):
    done = subprocess.run([sys.executable, "-c", _FORKING, small_bundle], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after_closing, inherited = done.stdout.splitlines()
    assert before == "ok"
    assert "get_context('spawn')" in after_closing
    assert "get_context('spawn')" in inherited
