"""Real processes, which crash, hang and get killed: on this machine, and in a Dask cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from radedge.archive import pool
from radedge.archive.jobs import Done, RunConfig
from radedge.archive.scheduler import Scheduler
from radedge.cli import progress
from radedge.errors import DeviceError
from radedge.pipelines.base import Job
from support.detectors import phantom
from support.models import scan
from support.variants import contents

CONFIG = RunConfig("screen", "", "", "", "", "auto", "auto", None, {}, False, False, 1)


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_gone(pid):
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat") as status:  # noqa: PTH123
        return status.read().rpartition(") ")[2].startswith("Z")
    return True


def held_by(brake):
    """Waits for a worker to stop at the brake. Gives its parent's process ID, and its own."""
    mark = until(lambda: next(brake.parent.glob("brake.*"), None))
    return [int(part) for part in mark.name.split(".")[1:]]


@pytest.fixture
def spawn():
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", *map(str, arguments)]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            return process

        yield start


def test_a_file_that_crashes_or_hangs_a_decoder_costs_only_itself(classify, scans, faulty_decoder):
    Image.fromarray(scan(width=201)).save(scans / "1-crash.png")
    Image.fromarray(scan(width=202)).save(scans / "2-hang.png")
    assert classify(scans, "--timeout", 3, workers=2) == 1
    failed = {
        line["source"][len(str(scans)) + 1 :]: line["reason"] for line in classify.lines if "reason" in line
    }
    assert list(failed) == ["1-crash.png", "2-hang.png"]
    assert len(classify.lines) == 6
    assert "crashed (Segmentation fault)" in failed["1-crash.png"]
    assert "no progress for 3 s" in failed["2-hang.png"]
    assert classify.complete
    assert classify.pictures_are_whole()


def without_id(folder):
    """Its files. Each new run has its own id, so that a reader's marks stay with it."""
    own = json.loads((folder / "run.json").read_text())["id"].encode()
    return {name: data and data.replace(own, b"") for name, data in contents(folder).items()}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_and_a_live_one_keeps_its_folder(
    classify, small_bundle, scans, faulty_decoder, spawn, stop
):
    for seed in range(4, 20):
        Image.fromarray(scan(seed)).save(scans / f"{seed}.png")
    Image.fromarray(scan(width=203)).save(scans / "z.png")
    faulty_decoder.touch()
    run = spawn("radedge", "classify", small_bundle, scans, "-o", classify.out, "--device", "cpu")
    _, worker = held_by(faulty_decoder)
    finished = until(lambda: (classify.out / "results.jsonl").read_text().count("\n"))
    for extra in ([], ["--force"]):
        assert classify(scans, *extra) == 2
        assert "another run is using it" in classify.messages
    run.send_signal(stop)
    messages = run.communicate()[1]
    until(lambda: is_gone(worker))
    assert run.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[stop]
    assert not classify.complete
    assert "Traceback" not in messages
    assert stop == signal.SIGKILL or ("to resume" in messages and (classify.out / "report.html").exists())

    assert classify(scans) == 0
    assert "z.png" in classify.analysed
    assert len(classify.analysed) <= 21 - finished
    resumed = without_id(classify.out)
    classify(scans, "--force")
    assert all(
        resumed[name] == data for name, data in without_id(classify.out).items() if name.suffix != ".sqlite"
    )
    assert resumed.keys() == without_id(classify.out).keys()


def test_a_cluster_that_loses_a_worker_gives_the_single_process_results(
    screen, dbt_bundle, tmp_path, faulty_decoder, spawn
):
    distributed = pytest.importorskip("distributed")
    (folder := tmp_path / "in").mkdir()
    for seed in range(8):
        Image.fromarray(phantom(seed, (250, 203 if seed == 3 else 206))).save(folder / f"{seed}.png")
    Image.fromarray(np.zeros((250, 206), "u1")).save(folder / "blank.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RADEDGE_THREADS", "1")  # As the workers have. Another number changes the last digits.
        assert screen(folder) == 1
    expected = without_id(screen.out)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    spawn("distributed.cli.dask_scheduler", *local, "--port", address.rpartition(":")[2])
    options = "--no-nanny", "--nthreads", 1, "--local-directory", tmp_path / "dask"
    workers = {spawn("distributed.cli.dask_worker", address, *local, *options).pid for _ in range(2)}
    with distributed.Client(address, timeout=60, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
    faulty_decoder.touch()
    run = spawn(
        "radedge",
        "screen",
        dbt_bundle,
        folder,
        "-o",
        screen.out,
        "--scheduler",
        address,
        "--device",
        "cpu",
        "--force",
    )
    victim, child = held_by(faulty_decoder)
    assert victim in workers
    os.kill(victim, signal.SIGKILL)
    until(lambda: is_gone(child))
    faulty_decoder.unlink()
    messages = run.communicate()[1]
    assert run.returncode == 1, messages
    assert "left the cluster" in messages, messages
    assert "Traceback" not in messages, messages
    found = without_id(screen.out)
    assert found.keys() == expected.keys()
    assert [name for name in found if found[name] != expected[name] and name.suffix != ".sqlite"] == []


def test_a_machine_has_a_worker_for_each_gpu_or_every_four_cores(simulator, monkeypatch):
    def scheduler(wanted=None, most=99, **changes):
        return [
            (w._device, w._threads)
            for w in pool.LocalPool(replace(CONFIG, **changes), wanted, most).workers()
        ]

    monkeypatch.setenv("RADEDGE_THREADS", "10")
    monkeypatch.setattr(pool, "_memory", lambda: 64 << 30)
    assert scheduler() == [("auto", None)]
    monkeypatch.setattr(pool, "_gpus", lambda: ["cuda:0", "cuda:1"])
    assert scheduler() == [("cuda:0", 5), ("cuda:1", 5)]
    assert scheduler(device="cuda:0") == [("cuda:0", None)]
    assert scheduler(3) == [("cuda:0", 4), ("cuda:1", 3), ("cuda:0", 3)]
    assert scheduler(device="cpu") == [("cpu", 5)] * 2
    assert scheduler(most=1, device="cpu") == [("cpu", None)]
    monkeypatch.setattr(pool, "_memory", lambda: 2 << 30)
    assert scheduler(device="cpu") == [("cpu", None)]


@pytest.mark.parametrize("sound", [True, False])
def test_a_broken_device_fails_no_input(sound, caplog):
    class Worker:
        def __init__(self, name, works):
            self.name, self._works = name, works

        def run(self, config, jobs, beat, more=None):
            if not self._works:
                raise DeviceError("It is out of memory.")
            return [Done(job.id, [{"status": "ok"}]) for job in jobs]

        def load(self, config):
            return self.run(config, [], None)

    class WorkerPool:
        def workers(self):
            return [Worker("first", False), Worker("second", sound)]

    def drain():
        scheduler = Scheduler(CONFIG, WorkerPool, None)
        for number in range(5):
            scheduler.add(number)
        while len(scheduler):
            scheduler.dispatch(lambda number: Job(number, ["file"]))
            yield from scheduler.collect(0.1)

    if sound:
        assert sorted(drain()) == [Done(number, [{"status": "ok"}]) for number in range(5)]
        assert "Going on without first" in caplog.text
        assert Scheduler(CONFIG, WorkerPool, None).load() == []
    else:
        with pytest.raises(DeviceError, match="out of memory"):
            list(drain())


def test_a_log_has_plain_lines_with_the_rate_and_the_time_left(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.Progress("volumes", "slices", None) as bar:
        for clock[0], done, left, walking in [(20, 1, 3, True), (40, 2, 8, True), (80, 4, 96, False)]:
            bar.update(done, left, walking=walking)
    assert [line[20:] for line in capsys.readouterr().err.splitlines()] == [
        "2 of 10+ volumes, 180 volumes an hour, at least 0:02:40 left",
        "4 of 100 volumes, 180 volumes an hour, 0:32:00 left",
    ]
