"""Winograd's F(4×4, 3×3) for OpenVINO, whose FP32 convolutions are all direct.

They already run near the CPU's peak rate, so only fewer multiplications make them faster. This
needs a quarter as many, and differs from the direct result by about 2e-6 of its size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

TILE, PATCH = 4, 6
_POINTS = (0, 1, -1, 2, -0.5)  # With infinity. They round less than the usual ±2.

# Measured: with fewer channels, or a wider map for them, the transforms cost what is saved. On a smaller map,
# reading four times the weights does. This leaves BagNet's largest layer and a ResNet's two middle stages.
_LEAST_CHANNELS, _CHANNELS_PER_SIDE, _LEAST_SIDE = 128, 4, 12


def transforms() -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Along one axis: of six inputs, of three weights, and from six products to four outputs."""

    def evaluate(terms: int) -> NDArray[Any]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluate(PATCH)).T, evaluate(3), evaluate(TILE).T


def apply_winograd(model: Any, opset: Any) -> int:
    """Rewrites the convolutions of a statically shaped model that gain from it. Returns how many."""
    suitable = [node for node in model.get_ops() if node.get_type_name() == "Convolution" and _gains(node)]
    for node in suitable:
        weight = node.input_value(1).get_node().get_data()
        node.output(0).replace(
            _convolve(opset, node.input_value(0), weight, node.get_pads_begin()[0]).output(0)
        )
    return len(suitable)


def _gains(node: Any) -> bool:
    weight, (_, channels, height, width) = node.input_value(1).get_node(), node.input_value(0).get_shape()
    return (
        weight.get_type_name() == "Constant"
        and weight.get_data().dtype == np.float32
        and weight.get_data().shape[2:] == (3, 3)
        and [*node.get_strides(), *node.get_dilations()] == [1] * 4
        and [*node.get_pads_begin(), *node.get_pads_end()] in ([0] * 4, [1] * 4)
        and height == width >= _LEAST_SIDE
        and channels >= max(_LEAST_CHANNELS, _CHANNELS_PER_SIDE * width)
    )


def _convolve(opset: Any, x: Any, weight: NDArray[np.float32], pad: int) -> Any:
    """Tiling and transforming an axis is one product with a banded matrix, so nothing is gathered."""
    batch, channels, side, _ = x.get_shape()
    filters, out = len(weight), side + 2 * pad - 2
    tiles = -(-out // TILE)
    spread = PATCH * tiles

    spreading, kernel, gathering = transforms()

    def constant(value: NDArray[Any], *shape: int) -> Any:
        return opset.constant(np.ascontiguousarray(value.reshape(shape), np.float32))

    def reshape(y: Any, *shape: int) -> Any:
        return opset.reshape(y, list(shape), False)

    def product(a: Any, b: Any) -> Any:
        return opset.matmul(a, b, False, False)

    into, back = np.zeros((PATCH, tiles, TILE * tiles + 2)), np.zeros((TILE * tiles, PATCH, tiles))
    for tile, start in enumerate(range(0, out, TILE)):
        into[:, tile, start : start + PATCH] = spreading
        back[start : start + TILE, :, tile] = gathering
    into, back = into[:, :, pad : pad + side], back[:out]  # Padding, and a last tile that is cut short.
    kernels = np.kron(kernel, kernel).astype(np.float32) @ weight.transpose(2, 3, 1, 0).reshape(9, -1)

    y = reshape(opset.transpose(x, [0, 2, 3, 1]), batch, side, side * channels)
    y = reshape(product(constant(into, spread, side), y), batch * spread, side, channels)
    y = reshape(product(constant(into, spread, side), y), batch, PATCH, tiles, PATCH, tiles * channels)
    y = reshape(opset.transpose(y, [1, 3, 0, 2, 4]), PATCH**2, batch * tiles**2, channels)
    y = product(y, constant(kernels, PATCH**2, channels, filters))
    y = opset.transpose(reshape(y, PATCH, PATCH, batch, tiles, tiles * filters), [2, 0, 3, 1, 4])
    y = product(constant(back, out, spread), reshape(y, batch * spread, spread, filters))
    y = product(constant(back, out, spread), reshape(y, batch, spread, out * filters))
    return opset.transpose(reshape(y, batch, out, out, filters), [0, 3, 1, 2])
