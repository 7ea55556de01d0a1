"""Our calls against NVIDIA's real Python bindings, with do-nothing libraries beneath them.

`make test` installs the bindings that cannot share an environment into folders of their own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.kernels import compile_library
from support.shared import ROOT

_TENSORRT_SYMBOLS = [
    *(f"createInfer{name}_INTERNAL" for name in ("Builder", "Refitter", "Runtime")),
    *(f"createNvOnnx{name}_INTERNAL" for name in ("Parser", "ParserRefitter")),
    *("getBuilderPluginRegistry", "getNvOnnxParserVersion", "getPluginRegistry", "initLibNvInferPlugins"),
]

# The bindings look every function up by name. Those not listed succeed and give a handle of 0.
_LIBCUDA = r"""
#include <cstdio>
#include <cstring>
static int succeed() { return 0; }
static int count(int* out) { return *out = 1, 0; }
static int name(char* out, int size, int) { return std::snprintf(out, size, "Stub GPU"), 0; }
static int attribute(int* out, int which, int) { return *out = which == 75 ? 8 : which == 76 ? 7 : 1, 0; }
static int version(int* out) { return *out = 12060, 0; }
static int total(size_t* out, int) { return *out = 8ul << 30, 0; }
static int bus(char* out, int size, int) { return std::snprintf(out, size, "0000:3B:00.0"), 0; }
static int allocate(void** out, size_t n) { return *out = (void*)0x7000'0000'0000, n > 1 << 30 ? 2 : 0; }
static int owner(int* out, int, size_t address) { return *out = 0, address ? 0 : 1; }
struct Config { int x, y, z, threads, unused[2], shared; void* stream; int* attribute; int attributes; };
static int launch(Config* c, void* f, void** p, void**) {
    std::printf("launch %p %d %d %d %d %p", f, c->x, c->y, c->z, c->threads, c->stream);
    std::printf(" %p %d\n", *(void**)p[0], *(int*)p[1]);
    if (c->attributes)
        std::printf("shared %d, attribute %d = %d\n", c->shared, c->attribute[0], c->attribute[2]);
    return 0;
}
extern "C" int cuGetProcAddress_v2(const char* symbol, void** out, int, long long, int*) {
    struct { const char* symbol; void* function; } table[] = {
        {"cuDeviceGetCount", (void*)count}, {"cuDeviceGetName", (void*)name}, {"cuMemAlloc", (void*)allocate},
        {"cuDeviceGetAttribute", (void*)attribute}, {"cuPointerGetAttribute", (void*)owner},
        {"cuDriverGetVersion", (void*)version}, {"cuDeviceTotalMem", (void*)total},
        {"cuDeviceGetPCIBusId", (void*)bus}, {"cuLaunchKernelEx", (void*)launch}};
    *out = (void*)succeed;
    for (auto& entry : table) if (!std::strcmp(symbol, entry.symbol)) *out = entry.function;
    return 0;
}
"""


def bindings(name):
    folder = Path(sys.prefix, "api-check", name)
    if not folder.is_dir():
        pytest.skip(f"needs the {name} bindings, which `make test` installs")
    return folder


def run_check(name, libraries, *folders):
    paths = os.pathsep.join(map(str, [*folders, ROOT / "tests", ROOT / "runtime", ROOT / "calibration"]))
    done = subprocess.run(
        [sys.executable, "-m", f"support.{name}"],
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("version", ["10.3", "11"])
def test_tensorrt_has_all_that_we_call(version, tmp_path):
    folder = bindings(f"tensorrt-{version}")
    text = "".join(f'extern "C" void* {name}() {{ return nullptr; }}\n' for name in _TENSORRT_SYMBOLS)
    for name in ("libnvinfer", "libnvonnxparser", "libnvinfer_plugin"):
        compile_library(text, tmp_path / f"{name}.so.{version[:2]}")
    assert f"tensorrt_bindings {version}" in run_check("check_tensorrt", tmp_path, folder)


def test_tensorrt_rtx_has_all_that_we_call_at_run_time(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert "tensorrt_rtx" in run_check("check_tensorrt", tmp_path)


@pytest.mark.parametrize("version", ["12", "13"])
def test_cuda_bindings_accept_every_driver_call(version, tmp_path):
    pytest.importorskip("cuda.bindings")
    compile_library(_LIBCUDA, tmp_path / "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
    printed = run_check("check_driver", tmp_path, *([bindings("cuda-12")] if version == "12" else []))
    assert f"cuda-bindings {version}." in printed
    assert "launch 0x50 4 3 2 256 0x60 0x700000000000 -1" in printed
    assert "shared 64, attribute 6 = 1" in printed
