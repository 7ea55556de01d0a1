"""Runs a program on the pipeline's buffers: on the CPU, or on its stream and into its CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from numpy.typing import NDArray

from radedge.bundle import GraphFile
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines import HostEngine
from radedge.engines.graphs import gpu_model
from radedge.engines.torch.program import Program
from radedge.errors import UnavailableError

Run = Callable[[Mapping[str, torch.Tensor]], None]
"""Reads a graph's inputs among the tensors, and writes its outputs."""


def describe_torch(gpu: Device | None) -> str:
    if gpu and not torch.cuda.is_available():
        raise UnavailableError(
            f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of PyTorch."
        )
    return f"PyTorch {torch.__version__}"


class HostTorchEngine(HostEngine):
    def __init__(self, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]) -> None:
        program = _program(graph, buffers, torch.device("cpu"))
        tensors = {name: torch.from_numpy(buffers[name]) for name in graph.signature.tensors}
        super().__init__(lambda: program(tensors))


class CudaTorchEngine:
    """``prepare`` gives other PyTorch code to run in place of the graph's own, as a benchmark's peer does."""

    def __init__(
        self,
        graph: GraphFile,
        buffers: Mapping[str, DeviceArray],
        gpu: Gpu,
        prepare: Callable[..., Run] | None = None,
    ) -> None:
        self._device = device = torch.device("cuda", gpu.device.ordinal)
        self._stream = torch.cuda.ExternalStream(gpu.stream, device)  # type: ignore[no-untyped-call]
        with torch.cuda.device(device):
            self._held: dict[str, Any] = {
                "program": (prepare or _program)(graph, buffers, device),
                "buffers": {
                    name: torch.as_tensor(buffers[name], device=device) for name in graph.signature.tensors
                },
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
                self._held["program"](self._held["buffers"])


@contextmanager
def true_precision() -> Iterator[None]:
    """No TF32, no FP16 accumulation, and timed cuDNN algorithms. The application's settings are put back."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as undo:

        def swap(owner: object, name: str, value: object) -> None:
            if (before := getattr(owner, name, value)) != value:
                setattr(owner, name, value)
                undo.callback(setattr, owner, name, before)

        # PyTorch has old and new switches for TF32. The old ones raise once the new are in use.
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, before)
        with suppress(RuntimeError):
            swap(cudnn, "allow_tf32", False)
        for owner in (matmul, getattr(cudnn, "conv", None)):
            if getattr(owner, "fp32_precision", None) == "tf32":
                swap(owner, "fp32_precision", "ieee")
        swap(matmul, "allow_fp16_reduced_precision_reduction", False)
        swap(matmul, "allow_bf16_reduced_precision_reduction", False)
        swap(matmul, "allow_fp16_accumulation", False)
        swap(cudnn, "benchmark", True)
        yield


def _program(
    graph: GraphFile, buffers: Mapping[str, NDArray[Any] | DeviceArray], device: torch.device
) -> Run:
    program = Program(
        gpu_model(graph), {name: buffers[name].shape for name in graph.signature.inputs}, device
    )
    graph.confirm()
    return program.run


def _release(held: dict[str, Any]) -> None:
    held.clear()
    torch.cuda.empty_cache()
