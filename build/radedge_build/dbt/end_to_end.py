"""ONNX exports that pick their own boxes: NMS-free heads, and those with NMS inside.

How many boxes such a graph handles depends on the data, which no CUDA graph can hold. So it is cut where
it still has every cell, and the runtime picks the boxes by the same rule. Exporters write that rule in
many ways, so it is found by running the part that was cut off on made-up cells.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from radedge.bundle.answers import Tensors
from radedge.engines.graphs import Index
from radedge_calibration.graphs import OrtRunner

_PICKING = ("NonMaxSuppression", "TopK")
_STEPS, _DIGITS = 17, 4  # So many halvings fix a threshold to so many digits.


class Rule(NamedTuple):
    """How a graph picked its boxes."""

    corners: bool
    """Whether its cells have x0, y0, x1, y1, and not a centre and a size."""
    nms: str
    confidence: float | None
    nms_iou: float | None
    most: int
    """Boxes."""


def cells_of(model: onnx.ModelProto) -> str | None:
    """The value that joins every cell's box and confidences, or None if the graph picks no boxes."""
    index = Index(model)
    first = next((n for n, node in enumerate(index.nodes) if node.op_type in _PICKING), None)
    if first is None:
        return None
    for node in reversed(index.nodes[:first]):
        if node.op_type == "Concat" and len(node.input) == 2 and index.made_by(node.input[1], "Sigmoid"):
            return str(node.output[0])
    raise ValueError("it picks its own boxes, and not from a head like Ultralytics'")


def needed(nodes: list[onnx.NodeProto], used: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the values ``used`` depend on, and all the values that those read."""
    kept = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            used.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1], used


def runner_of(model: onnx.ModelProto) -> Callable[[Tensors], NDArray[Any]]:
    """It gives the first output, or raises ``ValueError``."""
    runner = OrtRunner(model.SerializeToString())

    def run(inputs: Tensors) -> NDArray[Any]:
        try:
            return next(iter(runner(inputs).values()))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            size = next(iter(inputs.values())).shape[2:]
            raise ValueError(f"it does not run on an input of {size} ({error})") from None

    return run


def before(model: onnx.ModelProto, cells: str) -> onnx.ModelProto:
    return _part(model, list(model.graph.node), [], cells)


def rule_of(model: onnx.ModelProto, cells: str, image: dict[str, NDArray[Any]], found: NDArray[Any]) -> Rule:
    """``found`` is the value of ``cells`` for ``image``. Raises ``ValueError`` if no rule fits."""
    rest = [node for node in model.graph.node if cells not in node.output]
    runner = runner_of(_part(model, rest, [cells], model.graph.output[0].name))
    # The right edges move across the image with the left ones, and widths do not.
    corners = bool(
        np.median(found[0, 2]) >= np.median(found[0, 0]) and (found[0, 2] >= found[0, 0]).mean() > 0.9
    )
    classes = found.shape[1] - 4

    def output(*boxes: tuple[float, float, int]) -> NDArray[Any]:
        """Each box is a height, a confidence and a class. Its IoU with a square one is its height."""
        given, rows = np.zeros_like(found), []
        for cell, (height, confidence, kind) in enumerate(boxes):
            rows.append((4, 6, 24, 6 + 20 * height, confidence, kind))
            given[0, :4, cell] = rows[-1][:4] if corners else (14, 6 + 10 * height, 20, 20 * height)
            given[0, 4 + kind, cell] = confidence
        picked = runner(image | {cells: given})
        if picked.ndim != 3 or picked.shape[2] != 6:
            raise ValueError(f"its output is {'×'.join(map(str, picked.shape))}, not 1×boxes×6")
        for row in picked[0, picked[0, :, 4] > 0]:
            if not np.isclose(row, rows, atol=1e-4).all(axis=1).any():
                raise ValueError("its rows are not a cell's x0, y0, x1, y1, confidence and class")
        return np.asarray(picked[0])

    def count(*boxes: tuple[float, float, int]) -> int:
        return int((output(*boxes)[:, 4] > 0).sum())

    best = 1.0, 1.0, classes - 1
    if count(best) != 1:
        raise ValueError("it does not keep a box that it is sure of")
    confidence = _threshold(lambda value: count((1, value, 0)) == 1)
    weaker, most = (1 + confidence) / 2, len(output(best))
    if count(best, (1, weaker, classes - 1)) == 2:
        return Rule(corners, "none", confidence or None, None, most)
    nms_iou = _threshold(lambda height: count(best, (height, weaker, classes - 1)) == 1)
    agnostic = classes > 1 and count(best, (1, weaker, 0)) == 1
    return Rule(corners, "agnostic" if agnostic else "by class", confidence or None, nms_iou, most)


def _threshold(passes: Callable[[float], bool]) -> float:
    low, high = 0.0, 1.0
    for _ in range(_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if passes(middle) else (middle, high)
    return round(low, _DIGITS)


def _part(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], inputs: list[str], output: str
) -> onnx.ModelProto:
    """With further ``inputs``."""
    nodes, used = needed(nodes, {output})
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    *added, last = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in (*inputs, output))
    own = [value for value in model.graph.input if value.name not in stored]
    tensors = [tensor for name, tensor in stored.items() if name in used]
    graph = helper.make_graph(nodes, model.graph.name, [*own, *added], [last], tensors)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
