"""Runs a program on the pipeline's buffers: on the CPU, or on its stream and into its CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.gpu import Gpu
from radedge.engines.torch.program import Program
from radedge.errors import DeviceError


def describe_torch(*, cuda: bool) -> str:
    if cuda and not torch.cuda.is_available():
        raise DeviceError(f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of PyTorch.")
    return f"PyTorch {torch.__version__}"


class HostTorchEngine:
    def __init__(self, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> None:
        self._program = Program(graph.path, torch.device("cpu"))
        self._buffers = {name: torch.from_numpy(buffers[name]) for name in _names(graph)}

    def __call__(self) -> None:
        self._program.run(self._buffers)


class CudaTorchEngine:
    def __init__(self, graph: GraphFile, buffers: Mapping[str, DeviceArray], gpu: Gpu) -> None:
        self._device = device = torch.device("cuda", gpu.device.ordinal)
        self._stream = torch.cuda.ExternalStream(gpu.stream, device)  # type: ignore[no-untyped-call]
        with torch.cuda.device(device):
            self._held: dict[str, Any] = {
                "program": Program(graph.path, device),
                "buffers": {name: torch.as_tensor(buffers[name], device=device) for name in _names(graph)},
                "pool": torch.cuda.MemPool(),
            }
            torch.cuda.current_stream().synchronize()  # The weights went up on PyTorch's own stream.
        gpu.resources.callback(_release, self._held)

    def __call__(self) -> None:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), true_precision():
            # A graph replays with the addresses that it recorded. PyTorch does not know of ours, so
            # its temporaries come from a pool that nothing else can use or empty.
            capturing = torch.cuda.is_current_stream_capturing()
            with torch.cuda.use_mem_pool(self._held["pool"]) if capturing else nullcontext():
                self._held["program"].run(self._held["buffers"])


@contextmanager
def true_precision() -> Iterator[None]:
    """No TF32, no FP16 accumulation, and timed cuDNN algorithms. The application's settings are put back."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    wanted = [
        (matmul, "allow_tf32", False),
        (matmul, "allow_fp16_reduced_precision_reduction", False),
        (cudnn, "allow_tf32", False),
        (cudnn, "benchmark", True),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    try:
        for owner, name, value in wanted:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


def _names(graph: GraphFile) -> list[str]:
    return [*graph.signature.inputs, *graph.signature.outputs]


def _release(held: dict[str, Any]) -> None:
    held.clear()
    torch.cuda.empty_cache()
