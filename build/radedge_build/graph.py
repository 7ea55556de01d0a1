"""A small writer of ONNX graphs.

Writing nodes directly, rather than tracing PyTorch, fixes the opset and the operators whatever
PyTorch's version, and lets a graph hold what no module does, such as its own gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from torch import Tensor, nn

from radedge._version import __version__
from radedge.engines.graphs import KEEP_FP32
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
