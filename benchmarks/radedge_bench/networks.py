"""Ways to run a PyTorch function from host arrays to host arrays: as it comes, or at its best."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from radedge.engines.torch.engine import true_precision
from radedge_build.backbones import Branch

Array = NDArray[Any]
Function = Callable[..., Sequence[Tensor]]
Network = Callable[..., Sequence[Array]]
"""Its results last until the next call."""

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def eagerly(function: Function, device: str) -> Network:
    @torch.no_grad()
    def run(*arrays: Array) -> list[Array]:
        results = function(*(torch.from_numpy(array).to(device) for array in arrays))
        return [result.cpu().numpy() for result in results]

    return run


class Tuned:
    """Compiled if asked, and on a GPU replayed as a CUDA graph. Each shape is prepared on first use."""

    def __init__(self, function: Function, device: str, *, compiled: bool) -> None:
        self._device, self._graphs = device, dict[tuple[int, ...], Network]()
        # Freezing lets the CPU's convolutions keep packed weights, and take in what follows them.
        self._freezing = compiled and device == "cpu"
        self._function = torch.compile(function, fullgraph=True, dynamic=False) if compiled else function

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        if (shape := arrays[0].shape) not in self._graphs:
            self._graphs[shape] = self._prepare(arrays)
        return self._graphs[shape](*arrays)

    def _prepare(self, arrays: Sequence[Array]) -> Network:
        from torch._inductor import config

        with config.patch(freezing=self._freezing):
            if self._device != "cpu":
                with torch.no_grad(), true_precision(), torch.cuda.device(self._device):
                    return _Replay(self._function, arrays, self._device)
            (network := eagerly(self._function, "cpu"))(*arrays)
            return network


class _Replay:
    """Fixed tensors and a memory pool of its own, with pinned memory both ways and one wait."""

    def __init__(self, function: Function, arrays: Sequence[Array], device: str) -> None:
        self._stream, self._graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
        self._sent = [torch.tensor(array).pin_memory() for array in arrays]
        self._inputs = [tensor.to(device) for tensor in self._sent]
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for _ in range(2):  # Compiling and choosing algorithms cannot be captured.
                function(*self._inputs)
        torch.cuda.synchronize()
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._outputs = [tensor.contiguous() for tensor in function(*self._inputs)]
        self._received = [torch.empty(t.shape, dtype=t.dtype, pin_memory=True) for t in self._outputs]
        self._results = [tensor.numpy() for tensor in self._received]

    def __call__(self, *arrays: Array) -> list[Array]:
        with torch.cuda.stream(self._stream):
            for array, pinned, target in zip(arrays, self._sent, self._inputs, strict=True):
                pinned.numpy()[...] = array
                target.copy_(pinned, non_blocking=True)
            self._graph.replay()
            for pinned, source in zip(self._received, self._outputs, strict=True):
                pinned.copy_(source, non_blocking=True)
        self._stream.synchronize()
        return self._results


def channels_last(image: Tensor, dtype: torch.dtype) -> Tensor:
    return image.to(dtype).contiguous(memory_format=torch.channels_last)


def convert(module: nn.Module, device: str, dtype: torch.dtype) -> None:
    module.requires_grad_(False).to(device=device, dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def fold_norms(net: Branch, stem: nn.Conv2d) -> None:
    """``stem`` is the convolution before the first batch norm."""
    net.bn1 = _folded(stem, net.bn1)
    for block in net.blocks:
        block.units = [(conv, _folded(conv, norm)) for conv, norm in block.units]
        if block.downsample is not None:
            block.downsample[1] = _folded(*block.downsample)


def _folded(conv: Any, norm: Any) -> Any:
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
    return nn.Identity()
