"""The product's unchanged .cu files, compiled by g++ and run on the CPU."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from radedge.cuda.nvrtc import HEADERS

SANITIZE = bool(os.environ.get("RADEDGE_TEST_ASAN"))

_one_at_a_time = threading.Lock()  # Fibers and shared memory are globals.


def compiler():
    found = shutil.which(os.environ.get("CXX", "c++"))
    if not found:
        pytest.skip("needs a C++ compiler")
    return found


def compile_library(text, target, *options):
    command = [compiler(), "-shared", "-fPIC", *options, "-x", "c++", "-", "-o", str(target)]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


@cache
def library_of(source):
    """``source`` is a file's path, and then on further lines any text to take in place of the file's."""
    path, _, generated = str(source).partition("\n")
    source = Path(path)
    own = generated or source.read_text()
    headers = [*HEADERS.glob("*.cuh"), *source.parent.glob("*.cuh")]
    texts = [own] + [path.read_text() for path in headers if f'"{path.name}"' in own]
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", "".join(texts))
    text = f'#include "hardware.h"\n{own}' if generated else f'#include "fibers.h"\n#include "{source}"\n'
    text += "".join(f"EXPORT({name})\n" for name in names)
    options = [
        "-std=c++17",
        "-O1" if generated else "-O2",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-Wall",
        "-Werror",
        "-Wno-unknown-pragmas",
    ]
    options += ["-Wno-unused-function", f"-I{source.parent}"] if generated else []
    options += ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZE else []
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "kernels.so")
        compile_library(text, target, *options, f"-I{Path(__file__).parent}", f"-I{HEADERS}")
        return ctypes.CDLL(str(target))


def run_kernel(function, grid, threads, arguments, backwards=False, shared=0):
    values = np.array(arguments, np.int64)
    pointers = (ctypes.c_void_p * len(values))(*(values.ctypes.data + 8 * i for i in range(len(values))))
    memory = np.full(shared + 2048, 0xFF, np.uint8)
    memory = memory[-memory.ctypes.data % 1024 :]
    with _one_at_a_time:
        if shared:
            ctypes.c_void_p.in_dll(function.library, "dynamic_shared").value = memory.ctypes.data
        status = function((ctypes.c_uint * 3)(*grid), threads, pointers, len(values), int(backwards))
    assert (memory[shared:] == 0xFF).all(), "wrote past its shared memory"
    assert status == 0, ("wrong number of arguments", "threads stopped at different barriers")[status - 1]
