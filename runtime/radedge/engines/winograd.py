"""Winograd's F(4×4, 3×3) for OpenVINO, whose FP32 convolutions are all direct.

They already run near the CPU's peak rate, so only fewer multiplications make them faster. This
needs a quarter as many, and differs from the direct result by about 2e-6 of its size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_TILE, _PATCH = 4, 6
_POINTS = (0, 1, -1, 2, -0.5)  # With infinity. They round less than the usual ±2.

# Measured: with fewer channels the transforms cost what is saved, and on a smaller map reading
# four times the weights does. Of RadFormer's layers this leaves the largest, in BagNet's last stage.
_LEAST_CHANNELS, _LEAST_SIDE = 384, 20


def apply_winograd(model: Any, opset: Any) -> int:
    """Rewrites the convolutions of a statically shaped model that gain from it. Returns how many."""
    suitable = [node for node in model.get_ops() if node.get_type_name() == "Convolution" and _gains(node)]
    for node in suitable:
        weight = node.input_value(1).get_node().get_data()
        node.output(0).replace(_convolve(opset, node.input_value(0), weight).output(0))
    return len(suitable)


def _gains(node: Any) -> bool:
    weight, (_, channels, height, width) = node.input_value(1).get_node(), node.input_value(0).get_shape()
    return (
        weight.get_type_name() == "Constant"
        and weight.get_data().dtype == np.float32
        and weight.get_data().shape[2:] == (3, 3)
        and [*node.get_strides(), *node.get_dilations()] == [1] * 4
        and [*node.get_pads_begin(), *node.get_pads_end()] == [0] * 4
        and channels >= _LEAST_CHANNELS
        and height == width >= _LEAST_SIDE
        and (width - 2) % _TILE == 0
    )


def _convolve(opset: Any, x: Any, weight: NDArray[np.float32]) -> Any:
    """Tiling and transforming an axis is one product with a banded matrix, so nothing is gathered."""
    batch, channels, side, _ = x.get_shape()
    filters, out = len(weight), side - 2
    tiles = out // _TILE
    spread = _PATCH * tiles

    def evaluate(terms: int) -> NDArray[Any]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    def constant(value: NDArray[Any], *shape: int) -> Any:
        return opset.constant(np.ascontiguousarray(value.reshape(shape), np.float32))

    def reshape(y: Any, *shape: int) -> Any:
        return opset.reshape(y, list(shape), False)

    def product(a: Any, b: Any) -> Any:
        return opset.matmul(a, b, False, False)

    into, back = np.zeros((_PATCH, tiles, side)), np.zeros((out, _PATCH, tiles))
    for tile, start in enumerate(range(0, out, _TILE)):
        into[:, tile, start : start + _PATCH] = np.linalg.inv(evaluate(_PATCH)).T
        back[start : start + _TILE, :, tile] = evaluate(_TILE).T
    kernels = np.kron(evaluate(3), evaluate(3)).astype(np.float32) @ weight.transpose(2, 3, 1, 0).reshape(
        9, -1
    )

    y = reshape(opset.transpose(x, [0, 2, 3, 1]), batch, side, side * channels)
    y = reshape(product(constant(into, spread, side), y), batch * spread, side, channels)
    y = reshape(product(constant(into, spread, side), y), batch, _PATCH, tiles, _PATCH, tiles * channels)
    y = reshape(opset.transpose(y, [1, 3, 0, 2, 4]), _PATCH**2, batch * tiles**2, channels)
    y = product(y, constant(kernels, _PATCH**2, channels, filters))
    y = opset.transpose(reshape(y, _PATCH, _PATCH, batch, tiles, tiles * filters), [2, 0, 3, 1, 4])
    y = product(constant(back, out, spread), reshape(y, batch * spread, spread, filters))
    y = product(constant(back, out, spread), reshape(y, batch, spread, out * filters))
    return opset.transpose(reshape(y, batch, out, out, filters), [0, 3, 1, 2])
