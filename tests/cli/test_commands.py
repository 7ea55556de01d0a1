import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from radedge_calibration.timing import interleave
from support.bare import has_namespaces, python, radedge
from support.models import scan

_BUILD_STAGE = "torch onnx onnxruntime safetensors"


@pytest.fixture
def image(tmp_path):
    Image.fromarray(scan()).save(tmp_path / "scan.png")
    return tmp_path / "scan.png"


def test_a_bare_run_notices_a_childs_silent_attempt_on_the_network():
    """Every other test that uses ``support.bare`` relies on it."""
    if not has_namespaces():
        pytest.skip("needs `unshare` and user namespaces")
    with socket.create_server(("127.0.0.1", 0)) as own:
        child = f"import socket; socket.socket().connect_ex({own.getsockname()})"
        with pytest.raises(AssertionError, match="NETWORK: counted"):
            python("import subprocess; subprocess.run([sys.executable, '-c', sys.argv[1]])", "", child)


def test_the_base_install_classifies_and_loads_no_telemetry(small_bundle, image, tmp_path):
    done = radedge(f"{_BUILD_STAGE} cuda", "classify", small_bundle, image, "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert not [name for name in done.stdout.split() if "telemetry" in name and "/" not in name]


def test_tensorrt_engines_are_built_without_pytorch_and_threads_exit_cleanly(small_bundle):
    code = """
import threading, radedge
from support.models import scan
from support.places import simulated
simulation = simulated()
simulation.__enter__()
models = []
loading = threading.Thread(target=lambda: models.append(radedge.load(sys.argv[1], "cuda")))
loading.start(), loading.join()
for _ in range(2):
    threading.Thread(target=lambda: sys.stdout.write(models[0](scan()).provenance.engine + " ")).start()
"""
    done = python(code, "torch openvino", small_bundle)
    assert (done.returncode, done.stdout.split()) == (0, ["tensorrt"] * 2)


def test_build_classify_and_bench_need_neither_openvino_nor_pydicom(small_checkpoint, image, tmp_path):
    without, bundle = "openvino pydicom imagecodecs", tmp_path / "bundle"
    assert radedge(without, "build", "radformer", small_checkpoint, "-o", bundle).returncode == 0
    assert radedge(without, "classify", bundle, image, "-o", tmp_path / "out").returncode == 0
    few = "--runs", 1, "--batch", 1, "--only", "eager", "--start-up", "none"
    assert radedge(without, "bench", bundle, image, *few).returncode == 0


@pytest.mark.parametrize(
    "command",
    [("build", "radformer", "a.pkl", "-o", "b"), ("bench", "a", "b"), ("train", "radformer", "a", "-o", "b")],
)
def test_a_missing_extra_gives_its_install_command(command):
    done = radedge(_BUILD_STAGE, *command)
    assert done.returncode == 2
    assert f"pip install 'radedge[{command[0]}]'" in done.stderr


def test_a_closed_pipe_does_not_stop_a_run(small_bundle, image, tmp_path):
    command = [sys.executable, "-m", "radedge", "classify", small_bundle, image, "-o", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert json.loads((tmp_path / "out/run.json").read_text())["complete"]


def test_help_imports_nothing_heavy():
    words = radedge("", "--help").stdout.split()
    assert {"classify", "compile", "doctor", "build", "bench"} < set(words)
    assert not {"numpy", "radedge_build", "radedge_bench"} & set(words)


def test_doctor_says_what_to_install():
    done = radedge(f"{_BUILD_STAGE} cuda", "doctor")
    assert done.returncode == 0
    for text in ("radedge[cuda13]", "radedge[torch]", "default: openvino on cpu"):
        assert text in done.stdout


def test_doctor_finds_a_gpu(simulator, cli):
    status, report, _ = cli("doctor")
    assert status == 0
    for text in ("cuda:0: Simulated GPU, sm_87", "kernels   ok", "default: tensorrt on cuda:0"):
        assert text in report


def test_wrong_files_exit_2_with_one_line(cli, image, tmp_path):
    for command in (
        ("build", "radformer", image, "-o", tmp_path / "b"),
        ("classify", tmp_path, image, "-o", tmp_path / "o"),
    ):
        status, _, messages = cli(*command)
        assert (status, messages.count("\n")) == (2, 1)
        assert messages.startswith(f"error: {tmp_path}")


def test_contenders_take_turns_and_warm_up_is_not_counted():
    order, ticks = [], iter(np.arange(100.0))
    contenders = {name: lambda item, name=name: order.append(name) or item for name in "ab"}
    laps = interleave(contenders, [10, 20], runs=3, warm_up=1, clock=ticks.__next__)
    assert "".join(order) == "baabbaab"
    assert (laps["a"].answers, laps["b"].seconds) == ([10, 20, 10], [1, 1, 1])
