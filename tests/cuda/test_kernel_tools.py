"""The kernels under NVRTC and the sanitizers, and proof that the fibers can catch a fault."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import radedge
from radedge.cuda import nvrtc
from radedge.errors import DeviceError
from support.kernels import compiler, library_of, run_kernel
from support.shared import ROOT

SOURCES = sorted(Path(radedge.__file__).parent.rglob("*.cu"))


@pytest.fixture
def _nvrtc():
    try:
        nvrtc.version()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("capability", [(8, 7), (9, 0), (11, 0), (12, 0)])
@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_nvrtc_compiles_every_kernel(source, capability):
    cubin = nvrtc.cubin_of(source, capability)
    assert cubin.startswith(b"\x7fELF")
    assert {"radformer": b"find_roi", "dbt": b"select_boxes", "upload": b"upload"}[source.stem] in cubin


@pytest.mark.usefixtures("_nvrtc")
def test_a_changed_header_is_compiled_again_and_its_error_shown(tmp_path):
    (tmp_path / "a.cu").write_text('#include "b.cuh"\n')
    (tmp_path / "b.cuh").write_text("__global__ void fine() {}\n")
    assert nvrtc.cubin_of(tmp_path / "a.cu", (8, 7))
    (tmp_path / "b.cuh").write_text("__global__ void broken() { missing_name; }\n")
    with pytest.raises(DeviceError, match="missing_name"):
        nvrtc.cubin_of(tmp_path / "a.cu", (8, 7))


def test_kernels_stay_in_bounds_under_the_sanitizers():
    libraries = [
        subprocess.check_output([compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("needs g++ with AddressSanitizer")
    extra = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "RADEDGE_TEST_ASAN": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "tests/radformer/test_steps.py",
        "tests/dbt/test_steps.py",
        "-k",
        "kernels-backwards",
    ]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | extra, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_the_fibers_catch_missing_and_divergent_barriers(tmp_path):
    (tmp_path / "faults.cu").write_text("""
        extern "C" __global__ void shift(int* out, int careful) {
            __shared__ int values[4];
            values[threadIdx.x] = -1;
            __syncthreads();
            values[threadIdx.x] = threadIdx.x;
            if (careful) __syncthreads();
            out[threadIdx.x] = values[max(int(threadIdx.x) - 1, 0)];
        }
        extern "C" __global__ void diverge(int first) { if (int(threadIdx.x) == first) __syncthreads(); }
    """)
    library, out = library_of(tmp_path / "faults.cu"), np.zeros(4, "i4")
    for careful, backwards, right in [(1, False, True), (1, True, True), (0, False, True), (0, True, False)]:
        run_kernel(library.launch_shift, (1, 1, 1), 4, [out.ctypes.data, careful], backwards)
        assert (out.tolist() == [0, 0, 1, 2]) == right
    for thread in (0, 2):
        with pytest.raises(AssertionError, match="different barriers"):
            run_kernel(library.launch_diverge, (1, 1, 1), 4, [thread])
