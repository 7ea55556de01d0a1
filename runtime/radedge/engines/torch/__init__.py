"""The torch engine: ONNX graphs on cuDNN and cuBLAS, or on the CPU. Only program.py imports PyTorch."""

from __future__ import annotations

from radedge.bundle import GraphFile
from radedge.cuda.driver import Device
from radedge.cuda.gpu import Gpu
from radedge.engines.base import Engine, Enqueue, Executable, GpuBuffers, HostBuffers
from radedge.errors import UnavailableError


class Torch(Engine):
    name, install = "torch", "radedge[torch]"
    on_cpu = on_gpu = last_resort = True

    def _describe(self, gpu: Device | None) -> str:
        import torch

        if gpu and not torch.cuda.is_available():
            raise UnavailableError(
                f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of PyTorch."
            )
        return f"PyTorch {torch.__version__}"

    def _load_on_cpu(self, graph: GraphFile, buffers: HostBuffers) -> Executable:
        from radedge.engines.torch.program import on_cpu, program_of

        return Executable(on_cpu(program_of, graph, buffers))

    def _load_on_gpu(self, graph: GraphFile, buffers: GpuBuffers, gpu: Gpu) -> Enqueue:
        from radedge.engines.torch.program import OnGpu, program_of

        return OnGpu(program_of, graph, buffers, gpu)
