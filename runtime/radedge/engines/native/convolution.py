"""A convolution, or a product with weights, as a launch of convolution.cuh."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.engines.native.loops import Kernel
from radedge.engines.native.values import SIZES, Buffer, Place, Value, ceiling
from radedge.engines.static import Sliding

_CHUNK = 16  # Bytes.
_SHARED = 96 << 10  # Every GPU since Ampere gives a block this much, and an H100 has room for two.
_LONG = 1 << 20  # Multiplications for each processor.


class Tile(NamedTuple):
    """A block's share. Its eight warps divide the pixels, the filters and then the depth."""

    pixels: int
    filters: int
    pixel_warps: int
    filter_warps: int
    chunks: int
    """The depth of one stage."""

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.filters) * self.chunks * _CHUNK

    @property
    def sum_bytes(self) -> int:
        return 8 // (self.pixel_warps * self.filter_warps) * self.pixels * (self.filters + 8) * 4


TILES = [
    Tile(128, 128, 2, 4, 8),
    Tile(128, 64, 4, 2, 8),
    Tile(64, 128, 2, 4, 8),
    Tile(128, 32, 4, 1, 8),
    Tile(64, 64, 2, 2, 8),
    Tile(64, 32, 2, 1, 16),
    Tile(32, 64, 1, 2, 16),
    Tile(32, 32, 2, 1, 16),
    Tile(16, 32, 1, 1, 32),
    Tile(16, 16, 1, 1, 32),
]


def choose_tile(pixels: int, filters: int, depth: int, kind: str, processors: int) -> Tile:
    """By a model and not by timing, so that the order of the sums, and so the answer, never varies."""
    # In a long layer, two blocks on a processor hide each other's waits. In a short one, the second place
    # is better left to the next layer, which fetches its weights there.
    places = processors * (2 if pixels * filters * depth > _LONG * processors else 1)

    def cycles(tile: Tile) -> float:
        blocks = ceiling(pixels, tile.pixels) * ceiling(filters, tile.filters)
        steps = ceiling(depth * SIZES[kind], tile.chunks * _CHUNK)
        loading = (min(tile.pixels, pixels) + tile.filters) * depth * SIZES[kind] / 40
        multiplying = tile.pixels * tile.filters * steps * tile.chunks / (8 * 4 if kind == "float" else 128)
        return ceiling(blocks, places) * (loading + multiplying + 40 * steps + tile.sum_bytes / 64 + 300)

    return min(TILES, key=cycles)


@dataclass(frozen=True)
class Convolution:
    """``source`` has its channels adjacent and padded. ``target`` and ``residual`` are also evenly spaced."""

    source: Value
    weight: NDArray[Any]
    bias: NDArray[Any]
    sliding: Sliding
    target: Value
    activation: str = "NONE"
    residual: Value | None = None
    residual_last: bool = False
    """Whether it is added after the activation, as in YOLO."""

    def kernel(self, processors: int) -> Kernel:
        kind, (_, channels, height, width) = self.source.type, self.source.shape
        images, filters, rows, columns = self.target.shape
        source, target, residual = map(_place_of, (self.source, self.target, self.residual or self.target))
        own_filters, own_channels, *window = self.weight.shape
        pixels, depth = images * rows * columns, channels * math.prod(window)
        tile = choose_tile(pixels, filters, depth, kind, processors)
        stages = min(
            _SHARED // tile.stage_bytes, 1 + (steps := ceiling(depth * SIZES[kind], tile.chunks * _CHUNK))
        )

        weight = np.zeros((filters, *window, channels), self.weight.dtype)
        weight[:own_filters, :, :, :own_channels] = self.weight.transpose(0, 2, 3, 1)
        bias = np.pad(self.bias.astype(np.float32), (0, filters - own_filters))
        constants = Buffer(kind, weight.size, content=weight), Buffer("float", filters, content=bias)

        numbers = {
            "Input": (height, width, channels, source.strides[0], *source.strides[2:]),
            "Output": (images, rows, columns, filters, target.strides[3], residual.strides[3]),
            "Window": (*window, *self.sliding.strides, *self.sliding.pads, *self.sliding.dilations),
            "Tile": (*tile, stages),
        }
        types = ", ".join(f"{name}<{', '.join(map(str, values))}>" for name, values in numbers.items())
        when = "NEVER" if self.residual is None else "AFTER" if self.residual_last else "BEFORE"
        definition = (
            f"({kind}* x, {kind}* weights, float* bias, {kind}* residual, {kind}* y) {{\n"
            f"convolve<{kind}, {types}, {self.activation}, {when}>"
            f"(x + {source.offset}, weights, bias, residual + {residual.offset}, y + {target.offset});\n}}"
        )
        return Kernel(
            f"convolve_{pixels}x{filters}x{depth}_in_{tile.pixels}x{tile.filters}",
            definition,
            [source.buffer, *constants, residual.buffer, target.buffer],
            ceiling(pixels, tile.pixels) * ceiling(filters, tile.filters),
            256,
            max(min(stages, steps) * tile.stage_bytes, tile.sum_bytes),
        )


def _place_of(value: Value) -> Place:
    assert value.place is not None
    return value.place
