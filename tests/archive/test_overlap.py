"""Several volumes in flight in one worker: the same results, and the blame where it belongs."""

import json
import os
from contextlib import closing
from types import SimpleNamespace

import numpy as np
from PIL import Image

from radedge.archive import cluster
from radedge.archive.jobs import RunConfig
from radedge.archive.pool import ProcessWorker
from radedge.archive.scheduler import Scheduler
from radedge.pipelines.base import Job
from radedge.pipelines.dbt import model as dbt_model
from support.detectors import phantom
from support.gpu_decoder import decoding_on
from support.volumes import write_volume

# In new processes, a worker with room for three volumes and no model. A source's name says what it does.
_WORKER = """
import ctypes, threading
from radedge.pipelines.dbt.pipeline import PIPELINE
from radedge.archive.worker import InlineWorker, Loaded
meeting, running = threading.Barrier(3), set()
def screen(model, jobs, writer, progress):
    source = jobs[0].source
    running.add(source)
    if source == "crash":
        ctypes.string_at(0)
    if source == "hang":
        threading.Event().wait()
    if source.startswith("meet"):
        meeting.wait()
    beside = len(running) - 1
    running.remove(source)
    yield [{"source": source, "status": "ok", "beside": beside}]
PIPELINE.run = screen
InlineWorker.load = lambda self, config: Loaded({}, {"device": "cpu"}, 3)
"""


def run(tmp_path, monkeypatch, sources, timeout):
    """Each job is added only once the one before it has been handed out, as in a slow walk."""
    (tmp_path / "sitecustomize.py").write_text(_WORKER)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    config = RunConfig(
        "screen", "", "", str(tmp_path), str(tmp_path), "cpu", "auto", None, {}, False, False, timeout
    )
    for source in sources:
        (tmp_path / source).touch()
    worker, lines, coming = ProcessWorker("worker", None), {}, list(range(len(sources)))
    site = SimpleNamespace(workers=lambda: [worker], close=worker.close)
    with closing(Scheduler(config, lambda: site, lambda count: None)) as scheduler:
        while coming or len(scheduler):
            if coming:
                scheduler.add(coming.pop(0))
            scheduler.dispatch(lambda number: Job(number, [sources[number]]))
            for done in scheduler.collect(0.05):
                assert sources[done.id] not in lines
                (lines[sources[done.id]],) = done.lines
    return lines


def test_a_busy_worker_takes_further_volumes_up_to_its_limit(tmp_path, monkeypatch):
    lines = run(tmp_path, monkeypatch, [f"meet {number}" for number in range(9)], 60)
    assert [line["status"] for line in lines.values()] == ["ok"] * 9
    assert max(line["beside"] for line in lines.values()) == 2


def test_a_volume_that_crashes_or_hangs_beside_others_costs_only_itself(tmp_path, monkeypatch):
    lines = run(tmp_path, monkeypatch, ["a", "hang", "b", "c", "d", "e", "crash", "f", "g"], 1.5)
    assert "no progress for 1.5 s" in lines.pop("hang")["reason"]
    assert "crashed (Segmentation fault)" in lines.pop("crash")["reason"]
    assert {source: line["status"] for source, line in lines.items()} == dict.fromkeys("abcdefg", "ok")


def test_a_task_on_a_cluster_has_several_volumes_only_for_a_gpu(monkeypatch):
    monkeypatch.setattr(cluster._ClusterWorker, "_call", lambda self, config, jobs: jobs)
    site, job = SimpleNamespace(in_flight={"gpu": 6, "cpu": 1}), Job(0, ["a"])
    sizes = [
        len(cluster._ClusterWorker(site, name, 1).run(None, [job], None, lambda: job))
        for name in ("gpu", "cpu")
    ]
    assert sizes == [24, 1]


def test_screen_on_a_gpu_writes_the_same_for_a_volume_alone_and_among_others(
    cli, dbt_bundle, simulator, tmp_path, monkeypatch
):
    def screen(source, name):
        assert cli("screen", dbt_bundle, source, "-o", tmp_path / name, "--workers", 0, "--dicom")[0] == 0
        return [json.loads(line) for line in (tmp_path / name / "results.jsonl").read_text().splitlines()]

    monkeypatch.setattr(dbt_model, "MAX_FINDINGS", 2)
    (folder := tmp_path / "in").mkdir()
    for seed in range(3):
        write_volume(folder / f"{seed}.dcm", np.stack([phantom(seed + n, (150, 42)) for n in range(2)]))
    with decoding_on(simulator) as codec:
        together, (alone,) = screen(folder, "all"), screen(folder / "1.dcm", "one")
    assert codec.decoded == 8
    assert together[1]["findings"] == alone["findings"] != []
    for ours, theirs in zip(together[1]["pictures"], alone["pictures"], strict=True):
        with Image.open(tmp_path / "all" / ours) as a, Image.open(tmp_path / "one" / theirs) as b:
            assert np.array_equal(a, b)
