"""Rounds a convolution's weights so that its outputs change least, and no CPU's sums overflow.

A CPU without VNNI adds the products of two neighbouring channels in 16 bits, with saturation. The usual cure
is to give up a bit of every weight. But only two large neighbours of one sign can overflow, and they are
rare. So their sum is bounded instead, which costs a fraction of a bit, and every device gets the same sums.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

TOP = 127
PAIR_TOP = 128  # Times an activation of 255, it still fits 16 bits.

_BLOCK = 128  # Columns whose errors are passed on to the rest in one product.
# Added to the covariance's diagonal, as a share of its mean. With few patches for each weight, it must be
# more, or the rounding would fit their chance correlations.
_DAMPING, _SPARSE_DAMPING = 0.01, 0.1

Rounded = tuple[NDArray[np.int8], NDArray[np.float32]]  # Whole numbers, and scales that broadcast to them.


def step_for(largest: Any, top: int = TOP) -> NDArray[np.float32]:
    # TensorRT refuses a scale of zero, which a dead channel would have.
    return np.asarray(np.maximum(largest, 1e-9) / top, np.float32)


def nearest(weight: NDArray[Any], axis: int, top: int = TOP) -> Rounded:
    """With a scale for each index of ``axis``."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scale = step_for(np.abs(weight).max(axis=others, keepdims=True), top)
    return np.rint(weight / scale).astype(np.int8), scale


def largest_pair(weight: NDArray[Any]) -> NDArray[Any]:
    """For each filter, the largest sum of two weights whose products a CPU adds in 16 bits."""
    wide = weight.astype(np.float32)
    if weight.shape[1] % 2:  # Then the pairs depend on the kernel, so any two may meet.
        return np.asarray(2 * np.abs(wide).max(axis=(1, 2, 3)))
    return np.asarray(np.abs(wide[:, ::2] + wide[:, 1::2]).max(axis=(1, 2, 3)))


def round_filters(weight: NDArray[np.float32], patches: NDArray[np.float32], *, bounded: bool) -> Rounded:
    """By GPTQ's method: each weight takes up the errors of those before it whose inputs move with its own.

    ``patches`` are inputs of the convolution, and are changed. Pairs are ``bounded`` for inputs of 8 bits.
    """
    filters, channels, *window = weight.shape
    grouped = patches.shape[1] != weight[0].size
    paired = bounded and not (grouped or channels % 2)
    top = PAIR_TOP // 2 if bounded and not paired else TOP
    plain, scale = nearest(weight, 0, top)
    if grouped:
        return plain, scale
    if paired:
        scale = np.maximum(scale, step_for(largest_pair(weight), PAIR_TOP).reshape(scale.shape))
    order, feedback = _feedback(patches)
    exact = np.ascontiguousarray((weight / scale).reshape(filters, -1).T[order])
    channel, tap = np.divmod(order, window[0] * window[1])
    partners = np.argsort(order)[(channel ^ paired) * window[0] * window[1] + tap]  # Or each is its own.
    whole, errors = np.zeros_like(exact), np.zeros_like(exact)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[block] + feedback[block, :start] @ errors[:start]
        for row, value in enumerate(wanted, start):
            value = np.rint(value + feedback[row, start:row] @ errors[start:row]).clip(-top, top)
            if partners[row] < row:
                value = value.clip(-PAIR_TOP - whole[partners[row]], PAIR_TOP - whole[partners[row]])
            whole[row], errors[row] = value, exact[row] - value
    return whole[np.argsort(order)].T.reshape(weight.shape).astype(np.int8), scale


def _feedback(patches: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The order to round in, busiest input first. In it, each weight's share of every earlier one's error."""
    count, depth = patches.shape
    patches -= patches.mean(axis=0)  # The bias takes back the mean error.
    patches /= np.abs(patches).max() or 1
    covariance = patches.T @ patches
    spread = covariance.diagonal().copy()
    damping = (_DAMPING + _SPARSE_DAMPING * depth / count) * spread.mean()
    covariance[np.diag_indices(depth)] += damping or 1
    backwards = np.argsort(spread, kind="stable")
    factor = np.linalg.cholesky(covariance[np.ix_(backwards, backwards)])
    return backwards[::-1], np.ascontiguousarray((factor / factor.diagonal())[::-1, ::-1].T)
