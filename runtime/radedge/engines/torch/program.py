"""An ONNX graph as a flat list of PyTorch calls, run on the CPU, or on a stream and into its CUDA graph.

Each of ``OPERATORS`` takes a node's attributes and gives a function of its inputs. Integer constants, such as
axes and shapes, arrive as Python lists, so that nothing is ever read back from the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from radedge.bundle import GraphFile
from radedge.bundle.manifest import Shape
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.gpu import Gpu
from radedge.engines.graphs import gpu_model
from radedge.engines.static import Attributes, Node, Sliding, StaticGraph, check_supported

Operation = Callable[..., Tensor]

Run = Callable[[Mapping[str, torch.Tensor]], None]
"""Reads a graph's inputs among the tensors, and writes its outputs."""

Compile = Callable[[GraphFile, Mapping[str, Any], torch.device], Run]
"""Takes a graph and its buffers. ``program_of`` is radedge's, and a benchmark's peer has its own."""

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


@dataclass
class Call:
    operation: Operation
    inputs: list[str]
    outputs: list[str]
    spent: list[str] = field(default_factory=list)
    """Values that nothing later reads. Dropping them lets the allocator reuse their memory."""

    def run(self, values: dict[str, Any]) -> None:
        result = self.operation(*(values[name] if name else None for name in self.inputs))
        values.update(zip(self.outputs, result if isinstance(result, tuple) else [result], strict=True))


class Program:
    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, Shape], device: torch.device) -> None:
        graph = StaticGraph(model, shapes)
        self._outputs = graph.outputs
        self.calls = _calls(graph)
        last_reader = {name: call for call in self.calls for name in call.inputs if name}
        scales = {name for node in graph.nodes if node.kind == "Resize" for name in node.inputs[1:]}
        self._constants = {
            name: _constant(value, device, name in scales)
            for name, value in graph.constants.items()
            if name in last_reader
        }
        for name, call in last_reader.items():
            if name not in self._outputs:
                call.spent.append(name)

    def run(self, buffers: Mapping[str, Tensor]) -> None:
        values = {**self._constants, **buffers}
        with torch.no_grad():
            for call in self.calls:
                call.run(values)
                for name in call.spent:
                    del values[name]
            for name in self._outputs:
                buffers[name].copy_(values[name])


def _constant(array: NDArray[Any], device: torch.device, on_host: bool) -> Any:
    if on_host or array.dtype.kind == "i":
        return array.tolist()
    if array.dtype.name == "bfloat16":  # NumPy has no such type of its own, so PyTorch does not take it.
        tensor = torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    else:
        tensor = torch.tensor(array, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _calls(graph: StaticGraph) -> list[Call]:
    """One call a node, but Conv → Relu, Conv → Add → Relu and x·sigmoid(x) each become one."""
    makers = {node.outputs[0]: node for node in graph.nodes}

    def private(name: str, kind: str, reader: Node) -> Node | None:
        node = makers.get(name)
        return node if node and node.kind == kind and graph.only_reader(name, reader.kind) else None

    calls: dict[str, Call] = {}
    for node in graph.nodes:
        check_supported(node, OPERATORS)
        call = Call(OPERATORS[node.kind](node.attributes), node.inputs, node.outputs)
        if node.kind == "Relu":
            add = private(node.inputs[0], "Add", node)
            main, *residual = add.inputs if add else node.inputs
            conv = private(main, "Conv", add or node)
            if conv and len(conv.inputs) == 3:
                for name in {main, node.inputs[0]}:
                    del calls[name]
                call.operation, call.inputs = conv_relu(conv.attributes), [*conv.inputs, *residual]
        elif (
            node.kind == "Mul"
            and (gate := private(node.inputs[1], "Sigmoid", node))
            and gate.inputs[0] == node.inputs[0]
        ):
            del calls[gate.outputs[0]]
            call.operation, call.inputs = functional.silu, [node.inputs[0]]
        if any(graph.readers[name] or name in graph.outputs for name in call.outputs):
            calls[node.outputs[0]] = call
    return list(calls.values())


def on_cpu(
    compile_graph: Compile, graph: GraphFile, buffers: Mapping[str, NDArray[Any]]
) -> Callable[[], None]:
    tensors = {name: torch.from_numpy(buffers[name]) for name in graph.signature.tensors}
    return partial(compile_graph(graph, buffers, torch.device("cpu")), tensors)


class OnGpu:
    def __init__(
        self, compile_graph: Compile, graph: GraphFile, buffers: Mapping[str, DeviceArray], gpu: Gpu
    ) -> None:
        self._device = device = torch.device("cuda", gpu.device.ordinal)
        self._stream = torch.cuda.ExternalStream(gpu.stream, device)  # type: ignore[no-untyped-call]
        with torch.cuda.device(device):
            self._held: dict[str, Any] = {
                "program": compile_graph(graph, buffers, device),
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


def program_of(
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
