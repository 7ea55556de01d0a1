"""Works out a detector's boxes only near the cells that pass its threshold.

The branches that give boxes are a tenth of YOLO's arithmetic, and nearly all of their boxes are
never read. They are convolutions, so a window of their input gives that window's boxes exactly.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.engines.openvino.compiling import Plan, Request, channels_last, compile_model, import_openvino

_TILE = 8  # Cells a side. An object's cells lie together, so a few tiles cover them.
_LOCAL = {"Add", "Clamp", "Convolution", "FakeQuantize", "Multiply", "Relu", "Sigmoid"}


class Branch(NamedTuple):
    first: Any
    """The convolution that reads the shared features."""
    end: Any
    reach: int
    """How many cells away an input still matters."""


def find_branches(model: Any, boxes: str, confidence: str) -> list[Branch]:
    """One for each grid, in the order of the cells. Empty unless the head is as radedge exports it."""
    sigmoid = model.output(confidence).get_node().input_value(0).get_node()
    if sigmoid.get_type_name() != "Sigmoid" or model.output(boxes).get_shape()[0] != 1:
        return []
    shared, branches = _ancestors(sigmoid), {}
    for node in model.get_ordered_ops():
        if (
            node.get_type_name() == "Convolution"
            and node not in shared
            and node.input_value(0).get_node() in shared
        ):
            end, reach = node, 0
            while end.get_type_name() in _LOCAL:
                if end.get_type_name() == "Convolution":
                    reach += max(end.get_pads_begin())
                readers = [each.get_node() for each in end.output(0).get_target_inputs()]
                # SiLU reads its input twice, and goes on from the product.
                last, end = end, min(readers, key=lambda n: n.get_type_name() in ("ShapeOf", "Sigmoid"))
            _, _, rows, columns = node.input_value(0).get_shape()
            if end.get_type_name() != "Reshape" or list(last.get_output_shape(0))[2:] != [rows, columns]:
                return []
            branches[rows * columns] = Branch(node, last.output(0), reach)
    sizes = [part.get_shape()[-1] for part in sigmoid.input_value(0).get_node().input_values()]
    return [branches[size] for size in sizes] if sorted(sizes) == sorted(branches) else []


def split_detector(model: Any, branches: list[Branch], boxes: str, dense: list[str]) -> Plan:
    """The parts are the trunk with the ``dense`` outputs, the decoding of boxes, and each branch
    on one window.
    """
    openvino = import_openvino()
    op = openvino.opset13
    for node in model.get_ordered_ops():
        if node.get_type_name() == "ShapeOf":  # It would tie the parts together.
            node.output(0).replace(op.constant(list(node.input_value(0).get_shape()), np.int64).output(0))
    features = [channels_last(branch.first.input_value(0)) for branch in branches]
    logits = [op.parameter(branch.end.get_shape(), np.float32) for branch in branches]
    for branch, parameter in zip(branches, logits, strict=True):
        branch.end.replace(parameter.output(0))
    windows = [compile_model(_on_a_window(branch), rewrite=False) for branch in branches]

    def source(name: str) -> Any:
        return model.output(name).get_node().input_value(0)

    trunk = compile_model(openvino.Model([*map(source, dense), *features], model.get_parameters()))
    decode = compile_model(openvino.Model([source(boxes)], logits))
    return Plan([trunk, decode, *windows], [branch.reach for branch in branches])


def _on_a_window(branch: Branch) -> Any:
    openvino = import_openvino()
    _, channels, *sides = branch.first.input_value(0).get_shape()
    window = [min(_TILE + 2 * branch.reach, side) for side in sides]
    parameter = openvino.opset13.parameter([1, *window, channels], np.float32)
    branch.first.input(0).replace_source_output(openvino.opset13.transpose(parameter, [0, 3, 1, 2]).output(0))
    model = openvino.Model([branch.end], [parameter])
    model.validate_nodes_and_infer_types()
    return model


class SparseBoxes:
    """Boxes whose confidence is not above ``floor`` may be left from an earlier image."""

    def __init__(self, plan: Plan, image: NDArray[Any], outputs: list[NDArray[Any]], floor: float) -> None:
        """``outputs`` are the boxes, the confidences, and any others that the trunk gives."""
        (trunk, decode, *windows), (boxes, *dense) = plan.parts, outputs
        self._confidence, self._floor = dense[0][0], np.float32(floor)
        self._grids = list(map(_Grid, windows, plan.reaches, trunk.outputs[len(dense) :], decode.inputs))
        self._trunk = Request(trunk, [image], [*dense, *(grid.features for grid in self._grids)])
        self._decode = Request(decode, [grid.logits for grid in self._grids], [boxes])

    def __call__(self) -> None:
        self._trunk()
        self._fill(self._confidence > self._floor)

    def complete(self) -> None:
        """Work out the last image's other boxes too."""
        self._fill(np.ones(self._confidence.shape, bool))

    def _fill(self, wanted: NDArray[np.bool_]) -> None:
        if wanted.any():
            for grid in self._grids:
                cells, wanted = np.split(wanted, [grid.logits[0, 0].size])
                grid.fill(cells.reshape(grid.logits.shape[2:]))
            self._decode()


class _Grid:
    def __init__(self, window: Any, reach: int, features: Any, logits: Any) -> None:
        """``features`` and ``logits`` are the ports between which the branch lies."""
        self.features, self.logits, self._input, self._output = (
            np.zeros(tuple(port.shape), np.float32)
            for port in (features, logits, window.input(), window.output())
        )
        self._window, self._reach = self._input.shape[1:3], reach
        self._run = Request(window, [self._input], [self._output])

    def fill(self, wanted: NDArray[np.bool_]) -> None:
        height, width = self._window
        for y, x in (np.unique(np.argwhere(wanted) // _TILE, axis=0) * _TILE).tolist():
            # At an edge the window is flush with it, so that its zero padding is the whole map's.
            top = min(max(y - self._reach, 0), wanted.shape[0] - height)
            left = min(max(x - self._reach, 0), wanted.shape[1] - width)
            self._input[...] = self.features[:, top : top + height, left : left + width]
            self._run()
            tile = self._output[..., y - top :, x - left :][..., :_TILE, :_TILE]
            self.logits[..., y : y + _TILE, x : x + _TILE] = tile


def _ancestors(node: Any) -> set[Any]:
    found, pending = set(), [node]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [value.get_node() for value in node.input_values()]
    return found
