"""Compiles kernels for the GPU at hand. It needs no GPU and no CUDA toolkit."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from radedge.errors import DeviceError, UnavailableError
from radedge.system import cache

HEADERS = Path(__file__).parent / "kernels"

# Without contraction, a kernel rounds exactly where its host twin does.
_OPTIONS = ("--std=c++17", "--fmad=false")


def version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise UnavailableError(
            "NVRTC is not installed. Run: pip install 'radedge[cuda13]' (cuda12 on JetPack 6)."
        ) from None
    return major, minor


def cubin_of(source: Path, capability: tuple[int, int]) -> bytes:
    """Machine code for a ``.cu`` file, which may include the headers beside it and the shared ones."""
    text = source.read_bytes()
    key = cache.key_of(text, _headers(source), _OPTIONS, capability, version())
    entry = cache.Entry("kernels", f"{source.stem}-{key}.cubin")
    cubin = entry.read()
    if cubin is None:
        cubin = compiled(source, text, capability)
        entry.write(cubin)
    return cubin


def _headers(source: Path) -> dict[bytes, bytes]:
    return {
        path.name.encode(): path.read_bytes()
        for folder in (HEADERS, source.parent)
        for path in sorted(folder.glob("*.cuh"))
    }


def compiled(source: Path, text: bytes, capability: tuple[int, int]) -> bytes:
    """Machine code for ``text``, as if it were in that file. It is not cached."""
    from cuda.bindings import nvrtc

    name, headers = source.name, _headers(source)
    suffix = "a" if capability == (9, 0) else ""  # With the instructions that only Hopper has.
    options = [*_OPTIONS, "--gpu-architecture=sm_{}{}{}".format(*capability, suffix)]

    def call(function: Any, *arguments: object) -> Any:
        status, *values = function(*arguments)
        if status:
            raise DeviceError(f"NVRTC: {status.name}. Run `radedge doctor`.")
        return values[0] if values else None

    program = call(
        nvrtc.nvrtcCreateProgram, text, name.encode(), len(headers), [*headers.values()], [*headers]
    )
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if failed:
            log = bytes(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            cause = log.rstrip(b"\0\n").decode(errors="replace")
            raise DeviceError(f"NVRTC cannot compile {name}: {cause}. Install an NVRTC that knows this GPU.")
        cubin = bytes(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
