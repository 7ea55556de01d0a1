"""A convolution as a launch of convolution.cuh."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radedge.engines.native.loops import Kernel
from radedge.engines.native.plan import GpuSpec
from radedge.engines.native.values import Buffer, Value, ceiling
from radedge.engines.static import Sliding

_CHUNK = 16  # Bytes.
_RESERVED = 1024  # Of shared memory, by the driver, for each block.
_RESIDENT = 2  # Blocks that a processor should have room for.
_LONG = 1 << 20  # Multiplications for each processor.


class Layer(NamedTuple):
    """A convolution as a product, with the size of an element of its input."""

    pixels: int
    filters: int
    depth: int
    size: int


class Tile(NamedTuple):
    """A block's share. Its eight warps divide the pixels, the filters and then the depth."""

    pixels: int
    filters: int
    pixel_warps: int
    filter_warps: int
    chunks: int
    """The depth of one stage."""
    warpgroups: bool = False
    """Whether it uses Hopper's instructions for four warps at once."""

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.filters) * self.chunks * _CHUNK

    @property
    def sum_bytes(self) -> int:
        """Warps that divide the depth meet in shared memory."""
        parts = 8 // (self.pixel_warps * self.filter_warps)
        return parts * self.pixels * self.filters * 4 * (parts > 1)

    @property
    def term_bytes(self) -> int:
        return 8 * self.filters + _CHUNK

    def blocks(self, layer: Layer) -> int:
        return ceiling(layer.pixels, self.pixels) * ceiling(layer.filters, self.filters)

    def steps(self, layer: Layer) -> int:
        return ceiling(layer.depth * layer.size, self.chunks * _CHUNK)

    def stages(self, layer: Layer, target: GpuSpec) -> int:
        """As many as leave a processor room for two blocks, but two at least."""
        room = target.shared_bytes // _RESIDENT - _RESERVED - self.term_bytes
        return min(max(room // self.stage_bytes, 2), 1 + self.steps(layer))

    def shared_bytes(self, layer: Layer, target: GpuSpec) -> int:
        used = min(self.stages(layer, target), self.steps(layer))
        return max(used * self.stage_bytes, self.sum_bytes) + self.term_bytes


TILES = [
    Tile(128, 128, 8, 1, 8, warpgroups=True),
    Tile(256, 64, 8, 1, 8, warpgroups=True),
    Tile(128, 64, 8, 1, 8, warpgroups=True),
    Tile(64, 128, 4, 2, 8, warpgroups=True),
    Tile(64, 64, 4, 1, 8, warpgroups=True),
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


def tiles_for(layer: Layer, target: GpuSpec) -> list[Tile]:
    hopper = target.capability == (9, 0) and layer.size < 4
    return [tile for tile in TILES if hopper or not tile.warpgroups]


def choose_tile(layer: Layer, target: GpuSpec) -> Tile:
    """By a model and not by timing, so that the order of the sums, and so the answer, never varies."""
    pixels, filters, depth, size = layer
    # In a long layer, two blocks on a processor hide each other's waits. In a short one, the second place
    # is better left to the next layer, which fetches its weights there.
    long = pixels * filters * depth > _LONG * target.processors

    def cycles(tile: Tile) -> float:
        fit = target.shared_bytes // (tile.shared_bytes(layer, target) + _RESERVED)
        places, steps = target.processors * (min(fit, _RESIDENT) if long else 1), tile.steps(layer)
        loading = (min(tile.pixels, pixels) + tile.filters) * depth * size / 40
        rate = 32 if size == 4 else 256 if tile.warpgroups else 128
        multiplying = tile.pixels * tile.filters * steps * tile.chunks / rate
        ending = tile.sum_bytes / 64 + tile.pixels * tile.filters / 32
        return ceiling(tile.blocks(layer), places) * (loading + multiplying + 40 * steps + ending + 300)

    return min(tiles_for(layer, target), key=cycles)


@dataclass(frozen=True)
class Convolution:
    """``source`` has its channels adjacent and padded. ``target`` and ``residual`` are also evenly spaced."""

    source: Value
    weight: NDArray[Any]
    weight_steps: NDArray[np.float32] | None
    """For INT8, by filter."""
    bias: NDArray[Any]
    sliding: Sliding
    target: Value
    activation: str = "NONE"
    residual: Value | None = None
    residual_last: bool = False
    """Whether it is added after the activation, as in YOLO."""
    flags: Value | None = None
    """By frame, for an overflow that rounding to INT8 would hide."""
    beside: bool = False
    """Whether it runs beside the step before it, as a block's first layer does beside its shortcut."""

    def may_run_beside(self, other: Convolution) -> bool:
        """A residual is read through the L1 cache, which may be stale until a kernel has waited."""
        apart = self.source.stored_at.buffer is not other.target.stored_at.buffer
        others = (other.source, other.residual or other.source)
        harmless = all(each.stored_at.buffer is not self.target.stored_at.buffer for each in others)
        return apart and harmless and self.residual is None and not other.beside

    @property
    def layer(self) -> Layer:
        images, filters, rows, columns = self.target.shape
        depth = self.source.shape[1] * math.prod(self.weight.shape[2:])
        return Layer(images * rows * columns, filters, depth, self.weight.itemsize)

    def kernel(self, gpu: GpuSpec) -> Kernel:
        layer, (_, channels, height, width) = self.layer, self.source.shape
        images, filters, rows, columns = self.target.shape
        source, target = self.source.stored_at, self.target.stored_at
        residual = (self.residual or self.target).stored_at
        own_filters, own_channels, *window = self.weight.shape
        tile = choose_tile(layer, gpu)
        shared = tile.shared_bytes(layer, gpu)

        weight = np.zeros((filters, *window, channels), self.weight.dtype)
        weight[:own_filters, :, :, :own_channels] = self.weight.transpose(0, 2, 3, 1)
        terms = np.zeros((2, filters), np.float32)  # struct Terms.
        terms[0, :own_filters] = self.bias
        if self.weight_steps is not None:
            terms[1, :own_filters] = self.weight_steps.ravel() * np.float32(source.buffer.type.step)
        steps = np.array([residual.buffer.type.step, target.buffer.type.per_step], np.float32)
        buffers = {
            "x": source.buffer,
            "weights": Buffer.of(weight),
            "terms": Buffer.of(np.append(terms, steps)),
            "residual": residual.buffer,
            **({"flags": self.flags.stored_at.buffer} if self.flags else {}),
            "y": target.buffer,
        }

        numbers = {
            "Input": (height, width, channels, source.strides[0], *source.strides[2:]),
            "Output": (images, rows, columns, filters, target.strides[3], residual.strides[3]),
            "Window": (*window, *self.sliding.strides, *self.sliding.pads, *self.sliding.dilations),
            "Tile": (*map(int, tile), tile.stages(layer, gpu), shared - tile.term_bytes),
        }
        types = ", ".join(f"{name}<{', '.join(map(str, values))}>" for name, values in numbers.items())
        when = "NEVER" if self.residual is None else "AFTER" if self.residual_last else "BEFORE"
        parameters = ", ".join(f"{buffer.type.name}* {name}" for name, buffer in buffers.items())
        definition = (
            f"({parameters}) {{\nconvolve<{types}, {self.activation}, {when}, {int(self.beside)}>"
            f"(x + {source.offset}, weights, terms, residual + {residual.offset}, "
            f"{'flags' if self.flags else 'nullptr'}, y + {target.offset});\n}}"
        )
        label = f"convolve_{layer.pixels}x{filters}x{layer.depth}_in_{tile.pixels}x{tile.filters}"
        return Kernel(
            label,
            definition,
            [*buffers.values()],
            tile.blocks(layer),
            256,
            shared,
            _RESIDENT,
            self.beside,
        )
