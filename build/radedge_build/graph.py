"""A small writer of ONNX graphs.

Writing nodes directly, rather than tracing PyTorch, fixes the opset and the operators whatever
PyTorch's version, and lets a graph hold what no module does, such as its own gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from torch import Tensor, nn

from radedge._version import __version__
from radedge.engines.graphs import KEEP_FP32
from radedge_build.backbones import Block, DenseLayer, ResNet
from radedge_calibration.lint import OPSET

Axes = Sequence[int | str]  # A name is a free axis.


class Graph:
    """Values are referred to by name. Inputs and outputs are float32, with a free batch axis."""

    def __init__(self, name: str, module: nn.Module, inputs: Mapping[str, Axes]) -> None:
        self._model = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=9,  # The one that came with opset 19; older parsers refuse newer ones.
            producer_name="radedge",
            producer_version=__version__,
        )
        self._graph = self._model.graph
        self._graph.input.extend(declare(name, shape) for name, shape in inputs.items())
        self._keys = {
            id(parameter): key for key, parameter in module.named_parameters(remove_duplicate=False)
        }

    def weight(self, parameter: Tensor, value: Tensor | None = None, *, suffix: str = "") -> str:
        """Store a parameter, or a value derived from it, under the parameter's checkpoint key."""
        name = self._keys[id(parameter)] + suffix
        array = (parameter if value is None else value).detach().float().contiguous().numpy()
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def floats(self, value: ArrayLike) -> str:
        return self._constant(np.array(value, np.float32))

    def ints(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def keep_fp32(self, value: str) -> str:
        """Bar the node that makes ``value`` from every lower precision."""
        next(node for node in self._graph.node if node.name == value).doc_string = KEEP_FP32
        return value

    def reshape(self, x: str, *shape: int) -> str:
        """Reshape all but the batch axis."""
        return self.op("Reshape", x, self.ints(0, *shape))

    def transpose(self, x: str, *order: int) -> str:
        return self.op("Transpose", x, perm=order)

    def slice(self, x: str, axes: Sequence[int], start: int, stop: int, step: int = 1) -> str:
        starts, stops, steps = (self.ints(*[value] * len(axes)) for value in (start, stop, step))
        return self.op("Slice", x, starts, stops, self.ints(*axes), steps)

    def reduce(self, kind: str, x: str, *axes: int, keep: bool = True) -> str:
        return self.op(f"Reduce{kind}", x, self.ints(*axes), keepdims=int(keep))

    def finish(self, outputs: Mapping[str, str], shapes: Mapping[str, Axes]) -> onnx.ModelProto:
        """Give each output its public name and its shape."""
        renamed = {value: name for name, value in outputs.items()}
        for node in self._graph.node:
            node.input[:] = [renamed.get(value, value) for value in node.input]
            node.output[:] = [renamed.get(value, value) for value in node.output]
        self._graph.output.extend(declare(name, shape) for name, shape in shapes.items())
        return self._model

    def _constant(self, value: np.ndarray[Any, Any]) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name


def declare(name: str, shape: Axes) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])


def write_resnet(graph: Graph, x: str, net: ResNet, *, grey: bool = False) -> str:
    stem = for_grey(net.conv1) if grey else None
    x = graph.op("Relu", write_conv(graph, x, net.conv1, net.bn1, weight=stem))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in net.blocks:
        shortcut = x if block.downsample is None else write_conv(graph, x, *block.downsample)
        x = write_block(graph, x, shortcut, block)
    return x


def write_layers(graph: Graph, x: str, layers: nn.Sequential, *, grey: bool = False) -> str:
    """A VGG's or a DenseNet's. A batch norm or an average pooling joins the convolution before it."""
    pending = list(layers)
    while pending:
        match layer := pending.pop(0):
            case nn.Conv2d() if pending and isinstance(pending[0], nn.AvgPool2d):
                spread = layer.weight.double().repeat(1, 1, 2, 2) / 4
                x, _ = write_conv(graph, x, layer, None, weight=spread, stride=2), pending.pop(0)
            case nn.Conv2d():
                norm = pending.pop(0) if pending and isinstance(pending[0], nn.BatchNorm2d) else None
                x, grey = write_conv(graph, x, layer, norm, weight=for_grey(layer) if grey else None), False
            case nn.BatchNorm2d():
                scale, shift = (each.view(1, -1, 1, 1) for each in _affine(layer))
                x = graph.op("Mul", x, graph.weight(layer.weight, scale))
                x = graph.op("Add", x, graph.weight(layer.bias, shift))
            case nn.ReLU():
                x = graph.op("Relu", x)
            case nn.MaxPool2d(kernel_size=side, stride=step, padding=pad):
                x = graph.op("MaxPool", x, kernel_shape=[side] * 2, strides=[step] * 2, pads=[pad] * 4)
            case _:
                assert isinstance(layer, nn.Sequential)
                y = write_layers(graph, x, layer)
                x = graph.op("Concat", x, y, axis=1) if isinstance(layer, DenseLayer) else y
    return x


def _affine(norm: nn.Module) -> tuple[Tensor, Tensor]:
    """What a batch norm multiplies by, and then adds."""
    assert isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    return scale, norm.bias.double() - norm.running_mean.double() * scale


def for_grey(conv: nn.Conv2d) -> Tensor:
    """The weight that gives from one channel what ``conv`` gives from copies of it, padding included."""
    return conv.weight.double().sum(dim=1, keepdim=True)


def write_block(graph: Graph, x: str, shortcut: str, block: Block) -> str:
    for conv, norm in block.units[:-1]:
        x = graph.op("Relu", write_conv(graph, x, conv, norm))
    return graph.op("Relu", graph.op("Add", write_conv(graph, x, *block.units[-1]), shortcut))


def write_conv(
    graph: Graph,
    x: str,
    conv: nn.Module,
    norm: nn.Module | None,
    *,
    weight: Tensor | None = None,
    stride: int | None = None,
    part: tuple[int, int] | None = None,
) -> str:
    """``part``, such as (0, 2), writes only the first of two equal parts of the output's channels."""
    assert isinstance(conv, nn.Conv2d)
    weight = conv.weight.double() if weight is None else weight
    bias = torch.zeros(len(weight)) if conv.bias is None else conv.bias.double()
    owner = conv.bias
    if norm is not None:
        scale, shift = _affine(norm)
        weight, owner, bias = (
            weight * scale[:, None, None, None],
            norm.get_parameter("bias"),
            shift + bias * scale,
        )
    (index, parts), suffix = part or (0, 1), f"#{part[0]}" if part else ""
    return graph.op(
        "Conv",
        x,
        graph.weight(conv.weight, weight.chunk(parts)[index], suffix=suffix),
        graph.floats(bias.numpy())
        if owner is None
        else graph.weight(owner, bias.chunk(parts)[index], suffix=suffix),
        kernel_shape=weight.shape[2:],
        strides=[stride] * 2 if stride else conv.stride,
        pads=[*conv.padding] * 2,
        **({"dilations": conv.dilation} if max(conv.dilation) > 1 else {}),
        **({"group": conv.groups} if conv.groups > 1 else {}),
    )


def unfolded(model: onnx.ModelProto, eps: float = 1e-5) -> dict[str, Tensor]:
    """``eps`` is the batch norms'."""
    state: dict[str, Tensor] = {}
    for stored in model.graph.initializer:
        key, value = _key(stored.name), torch.tensor(numpy_helper.to_array(stored))
        if key.endswith((".weight", ".bias")):
            value = value.float()
            state[key] = torch.cat([state[key], value]) if key in state else value
    for node in model.graph.node:
        if node.op_type == "Conv" and (bias := state.get(_key(node.input[2]))) is not None:
            conv, norm = (name.rpartition(".")[0] for name in node.input[1:])
            if norm != conv:
                state[f"{norm}.weight"] = torch.ones_like(bias)
                state[f"{norm}.running_mean"] = torch.zeros_like(bias)
                state[f"{norm}.running_var"] = torch.full_like(bias, 1 - eps)
    return state


def _key(name: str) -> str:
    return name.partition("#")[0]  # A convolution may have been written in parts, or in half precision.
