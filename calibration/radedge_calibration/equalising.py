"""Channel equalisation: faint channels are made stronger, and whatever reads them makes up for it.

A tensor has one scale for all its channels, so a faint one would get only a few of the 256 levels. A gain
passes unchanged through ReLU, sums and pooling, so it is folded into the convolutions on both sides, and
costs nothing to run. It cannot pass through SiLU.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from radedge.engines.graphs import Index
from radedge_calibration.graphs import attribute

LOSS = ".loss"  # Ends the name of the factors that undo a tensor's gains.

# A channel is raised by this power of its shortfall. Going only part of the way leaves the weights that read
# it their share of the levels, and leaves it room for images on which it is stronger.
_POWER = 0.5
_FAINTEST = 1 / 16  # A channel that calibration hardly saw is taken to be this strong.

_ROUNDED_READERS = ("Concat", "Conv", "Resize", "Slice", "Split")


def passes_gain(index: Index, node: NodeProto) -> list[str]:
    """The inputs whose channels' gains become those of the node's result."""
    if node.op_type == "Slice":
        axes = node.input[3:4]
        spatial = bool(axes) and axes[0] in index.stored and (index.array(axes[0]) % 4 > 1).all()
        return list(node.input[:1]) if spatial else []
    return list(node.input[: {"Add": 2, "MaxPool": 1, "Relu": 1}.get(node.op_type, 0)])


def takes_gain(index: Index, node: NodeProto) -> bool:
    """Whether it is a convolution into whose weights the gains of either side can be folded."""
    return node.op_type == "Conv" and index.is_weighted(node) and attribute(node, "group", 1) == 1


def groups_of(index: Index) -> list[set[str]]:
    """Tensors that must share their gains, and that only convolutions feed. A residual stream is one."""
    groups: dict[str, set[str]] = {}
    for node in index.nodes:
        if sources := passes_gain(index, node):
            group = {node.output[0]}.union(*(groups.get(name, {name}) for name in sources))
            groups.update(dict.fromkeys(group, group))

    def carries_gain(node: NodeProto) -> bool:
        return takes_gain(index, node) or bool(passes_gain(index, node))

    def may_gain(name: str) -> bool:
        # These may read it rounded. For any other reader, its gains can be undone.
        readers = [each for each in index.readers[name] if each.op_type in _ROUNDED_READERS]
        return name in index.maker and all(map(carries_gain, [index.maker[name], *readers]))

    return [group for name, group in groups.items() if name == min(group) and all(map(may_gain, group))]


def gains_for(group: Collection[str], peaks: Mapping[str, NDArray[np.float32]]) -> NDArray[np.float32]:
    """From each channel's ``peaks`` in those tensors that are rounded. No tensor's own peak grows."""
    shares = np.max([peaks[name] / (peaks[name].max() or 1) for name in group if name in peaks], axis=0)
    return np.asarray(np.maximum(shares, _FAINTEST) ** -_POWER, np.float32)
