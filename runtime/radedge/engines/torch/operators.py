"""The ONNX operators that radedge's graphs use, in PyTorch.

Each entry takes a node's attributes and gives a function of its inputs. Integer constants, such as
axes and shapes, arrive as Python lists, so that nothing is ever read back from the device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from radedge.engines.graphs import Attributes, Sliding

Operation = Callable[..., Tensor]

_DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
}


def _conv(attributes: Attributes) -> Operation:
    geometry = Sliding.of(attributes)
    return lambda x, weight, bias=None: functional.conv2d(_channels_last(x), weight, bias, *geometry)


def conv_relu(attributes: Attributes) -> Operation:
    """Convolution, bias, an optional residual and ReLU: one cuDNN call on a GPU."""
    geometry, conv = Sliding.of(attributes), _conv(attributes)

    def run(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        if not x.is_cuda:
            y = conv(x, weight, bias)
            return (y if residual is None else y.add_(residual)).relu_()
        x = _channels_last(x)
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, weight, _channels_last(residual), 1.0, bias, *geometry)

    return run


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _max_pool(attributes: Attributes) -> Operation:
    strides, pads, dilations, _ = Sliding.of(attributes)
    return lambda x: functional.max_pool2d(x, attributes["kernel_shape"], strides, pads, dilations)


def _resize(x: Tensor, _: None, scales: list[float], sizes: list[int] | None = None) -> Tensor:
    return functional.interpolate(x, sizes[2:] if sizes else None, None if sizes else scales[2:])


def _split(attributes: Attributes) -> Callable[..., Any]:
    axis = attributes.get("axis", 0)
    return lambda x, sizes=None: x.split(sizes, axis) if sizes else x.chunk(attributes["num_outputs"], axis)


def _slice(
    x: Tensor,
    starts: list[int],
    stops: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    index = [slice(None)] * x.ndim
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        index[axis] = slice(start, stop, step)
    return x[tuple(index)]


def _reshape(x: Tensor, shape: list[int]) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _reduce(function: Operation) -> Callable[[Attributes], Operation]:
    return lambda attributes: lambda x, axes: function(x, axes, bool(attributes.get("keepdims", 1)))


def _plain(function: Operation) -> Callable[[Attributes], Operation]:
    return lambda attributes: function


OPERATORS: dict[str, Callable[[Attributes], Operation]] = {
    "Add": _plain(torch.add),
    "Cast": lambda attributes: lambda x: x.to(_DTYPES[attributes["to"]]),
    "Concat": lambda attributes: lambda *parts: torch.cat(parts, attributes["axis"]),
    "Conv": _conv,
    "Div": _plain(torch.div),
    "Flatten": lambda attributes: lambda x: x.reshape(x.shape[: attributes.get("axis", 1)].numel(), -1),
    "Gemm": _plain(functional.linear),
    "Identity": _plain(lambda x: x),
    "Log": _plain(torch.log),
    "MatMul": _plain(torch.matmul),
    "Max": _plain(torch.maximum),
    "MaxPool": _max_pool,
    "Mul": _plain(torch.mul),
    "Neg": _plain(torch.neg),
    "Pow": _plain(torch.pow),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "Relu": _plain(torch.relu),
    "Reshape": _plain(_reshape),
    "Resize": _plain(_resize),
    "Sigmoid": _plain(torch.sigmoid),
    "Sign": _plain(torch.sign),
    "Slice": _plain(_slice),
    "Softmax": lambda attributes: lambda x: x.softmax(attributes.get("axis", -1)),
    "Split": _split,
    "Sqrt": _plain(torch.sqrt),
    "Squeeze": _plain(torch.squeeze),
    "Sub": _plain(torch.sub),
    "Transpose": lambda attributes: lambda x: x.permute(attributes["perm"]),
    "Unsqueeze": _plain(lambda x, axes: x.unsqueeze(*axes)),
}
