import csv
import json
import os
from pathlib import Path

import pytest
from PIL import Image

from support.models import scan

# A decoder that really crashes or hangs, in every process, on pictures of a certain width.
_FAULTY_DECODER = """
import ctypes, os, PIL.ImageFile
load = PIL.ImageFile.ImageFile.load
def faulty(image):
    if image.width == 201:
        ctypes.string_at(0)
    if image.width == 202:
        ctypes.PyDLL(None).sleep(600)  # Holding the interpreter's lock.
    while image.width == 203 and os.path.exists(os.environ["BRAKE"]):
        open(os.environ["BRAKE"] + f".{os.getppid()}.{os.getpid()}", "w").close()
        ctypes.CDLL(None).usleep(20000)
    if image.width == 204:
        bytearray(1 << 60)
    if image.width == 205:
        os.kill(os.getpid(), 9)
    return load(image)
PIL.ImageFile.ImageFile.load = faulty
"""


@pytest.fixture
def faulty_decoder(tmp_path, monkeypatch):
    """New processes crash on a width of 201, hang on 202, and wait on 203 while the file given is there.

    On 204 they are refused memory, and on 205 killed as if for the lack of it.
    """
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(_FAULTY_DECODER)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("BRAKE", str(site / "brake"))
    return site / "brake"


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for seed in range(4):
        Image.fromarray(scan(seed)).save(folder / f"{seed}.png")
    return folder


class Runs:
    """Runs a command in this process, and records which inputs reached the model."""

    def __init__(self, cli, command, bundle, out, analysed):
        self._cli, self._start, self.out, self.analysed = cli, (command, bundle), out, analysed

    def __call__(self, *arguments, workers=0):
        self.analysed.clear()
        options = "-o", self.out, "--device", "cpu", *(() if workers is None else ("--workers", workers))
        status, _, self.messages = self._cli(*self._start, *arguments, *options)
        return status

    @property
    def lines(self):
        return [json.loads(line) for line in (self.out / "results.jsonl").read_text().splitlines()]

    @property
    def statuses(self):
        return [(os.path.basename(line["source"]), line["status"]) for line in self.lines]  # noqa: PTH119

    @property
    def complete(self):
        return json.loads((self.out / "run.json").read_text())["complete"]

    @property
    def worklist_is_complete(self):
        return '"complete":true' in (self.out / "report.html").read_text()

    def table(self, name):
        return list(csv.DictReader((self.out / name).read_text("utf-8-sig").splitlines()))

    def pictures_are_whole(self):
        named = {n for line in self.lines for n in [line.get("picture"), *line.get("pictures", ())] if n}
        return named == {f"pictures/{path.name}" for path in self.out.glob("pictures/*")}


@pytest.fixture
def analysed(monkeypatch):
    from radedge.archive.worker import InlineWorker

    names, run = [], InlineWorker.run

    def spy(worker, config, jobs, *rest):
        names.extend(os.path.basename(job.files[0]) for job in jobs)  # noqa: PTH119
        return run(worker, config, jobs, *rest)

    monkeypatch.setattr(InlineWorker, "run", spy)
    return names


@pytest.fixture
def classify(cli, small_bundle, tmp_path, analysed):
    return Runs(cli, "classify", small_bundle, tmp_path / "out", analysed)


@pytest.fixture
def screen(cli, dbt_bundle, tmp_path, analysed):
    return Runs(cli, "screen", dbt_bundle, tmp_path / "out", analysed)


@pytest.fixture
def toy(cli, tmp_path, analysed, monkeypatch):
    from support import toy

    bundle = toy.install(packages := tmp_path / "packages")
    monkeypatch.syspath_prepend(packages)
    paths = packages, Path(toy.__file__).parents[1], os.environ.get("PYTHONPATH")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, paths))))
    return Runs(cli, "tally", bundle, tmp_path / "out", analysed)
