import gzip
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from support.models import save, small_radformer
from support.places import simulated
from support.shared import shared

# Tests share few cores, so an idle thread must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _no_skip((yield), allowed=item.get_closest_marker("gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip((yield), allowed=False)


def _no_skip(report, allowed):
    if report.skipped and not allowed and os.environ.get("RADEDGE_NO_SKIP"):
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip here: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RADEDGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _plain_logging():
    """The command line takes over the loggers; give them back to ``caplog``."""
    for name in ("radedge", "radedge_build", "radedge_calibration", "radedge_bench"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [], True


@pytest.fixture
def simulator(tmp_path, monkeypatch):
    monkeypatch.setenv("RADEDGE_CACHE", str(tmp_path / "cache"))
    with simulated() as device:
        yield device


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    return save(small_radformer(), tmp_path_factory.mktemp("small") / "small.safetensors")


@pytest.fixture(scope="session")
def small_bundle(small_checkpoint):
    from radedge_build.radformer.build import build_radformer

    return build_radformer(small_checkpoint, small_checkpoint.with_name("small")).path


@pytest.fixture(scope="session")
def paper_bundle(small_checkpoint):
    from radedge_build.radformer.build import build_radformer

    return build_radformer(small_checkpoint, small_checkpoint.with_name("paper"), crop="paper").path


@pytest.fixture(scope="session")
def full_bundle(tmp_path_factory):
    """The full-size model behind the reference vectors."""
    from radedge_build.radformer.build import build_radformer

    if built := os.environ.get("RADEDGE_FULL_BUNDLE"):
        yield built
        return
    folder = tmp_path_factory.mktemp("full")
    checkpoint, layout = folder / "radformer.safetensors", shared("vectors/radformer_state_dict.tsv")
    overrides = "--overrides", shared("vectors/radformer_overrides.npz")
    subprocess.run(
        [sys.executable, shared("tools/seeded_weights.py"), layout, checkpoint, *overrides], check=True
    )
    yield build_radformer(checkpoint, folder / "gbc").path
    shutil.rmtree(folder)  # 1.4 GB, and pytest keeps its last three runs.


@pytest.fixture(scope="session")
def dbt_parts(tmp_path_factory):
    """Two narrow detectors for an input of 320, and a narrow ProtoPNet."""
    from support.detectors import make_yolo, phantom, small_protopnet

    folder, shapes = tmp_path_factory.mktemp("dbt"), [(307, 250), (150, 122), (1228, 998), (180, 333)]
    slices = [phantom(seed, shape, side) for seed, shape in enumerate(shapes) for side in "LR"]
    detectors = [
        make_yolo(name, folder / f"{name[4:]}.pt", slices, 320, width=0.0625)
        for name in ("yolov5n", "yolov8n")
    ]
    return detectors, save(small_protopnet(), folder / "protopnet.safetensors")


@pytest.fixture(scope="session")
def dbt_bundle(dbt_parts):
    from radedge_build.dbt.build import build_dbt

    return build_dbt(*dbt_parts, dbt_parts[1].with_name("dbt"), size=320).path


@pytest.fixture(scope="session")
def authors_protopnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("protopnet") / "10push0.7000.pth"
    path.write_bytes(gzip.decompress(shared("vectors/protopnet_upstream.pth.gz").read_bytes()))
    return path


@pytest.fixture(scope="session")
def authors_bundle(dbt_parts, authors_protopnet):
    """The classifier behind the reference vectors, with its prototypes' pictures."""
    from radedge_build.dbt.build import build_dbt

    pictures, target = shared("vectors/protopnet_img/epoch-10"), authors_protopnet.with_name("bundle")
    return build_dbt(dbt_parts[0], authors_protopnet, target, prototypes=pictures, size=320).path


@pytest.fixture
def empty_pictures(monkeypatch):
    """For ``screen --workers 0``. Random detectors find dozens of things, and drawing them takes seconds."""
    from PIL import Image

    monkeypatch.setattr("radedge.pipelines.dbt.review.draw_finding", lambda *_: Image.new("RGB", (8, 8)))


@pytest.fixture
def cli(capsys):
    """Runs ``radedge`` in this process. Gives its exit status, stdout and stderr."""
    from radedge.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def quick_bench(monkeypatch):
    """Contenders are threads, which import nothing anew and see the simulator. Peak rates are given."""
    from radedge_bench import benchmark, contender

    def start(*arguments):
        thread = threading.Thread(target=contender.serve, args=arguments)
        thread.kill = lambda: None
        thread.start()
        return thread

    monkeypatch.setattr(contender, "_start", start)
    monkeypatch.setattr(benchmark, "peak_rates", lambda _, names: dict.fromkeys(["bytes", *names], 1e10))
