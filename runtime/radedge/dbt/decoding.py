"""A volume's slices, decoded ahead of the detectors: on all cores, or on the GPU."""

from __future__ import annotations

import logging
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from radedge.contrast import is_blank, span_of
from radedge.cuda.arrays import GpuImage
from radedge.cuda.jpeg2000 import GpuDecoder
from radedge.geometry import Size
from radedge.running.feed import feed
from radedge.volumes import DECODERS, Stored, Volume, usable_cores

log = logging.getLogger(__name__)

Decoded = Generator[tuple[int, Stored | GpuImage], None, None]

_GPU_BATCH = 16  # A slice takes an H100 over 20 ms, but fills little of it.


def on_cpu(volume: Volume, indices: Sequence[int]) -> Decoded:
    slices = [volume[index] for index in indices]
    return feed(slices, lambda item, _: (item.index, np.asarray(item)), ahead=min(usable_cores(), DECODERS))


def opening_on_cpu(volume: Volume, indices: Sequence[int]) -> Decoded:
    """Every slice up to the first that shows anything, then the rest of ``indices``, which must rise."""
    with closing(on_cpu(volume, indices)) as slices:
        for index in range(len(volume)):
            _, values = next(slices) if index in indices else (index, volume.decode(index))
            yield index, values
            if not is_blank(span_of(np.asarray(values))):
                break
        yield from slices


def opening_on_gpu(volume: Volume, indices: Sequence[int], decoder: GpuDecoder) -> Decoded:
    """The same slices. The first that shows anything comes from the CPU, and the GPU must reproduce it."""
    assert volume.codestreams is not None
    for index in range(len(volume)):
        first = volume.decode(index)
        yield index, first
        if not is_blank(span_of(first)):
            break
    rest = [later for later in indices if later > index]
    if rest and not decoder.reproduces(volume.codestreams.fetch(index), first):
        log.warning(
            "%s: nvImageCodec does not reproduce frame %d, so the CPU decodes it all.", volume.source, index
        )
        yield from on_cpu(volume, rest)
    else:
        yield from on_gpu(volume, rest, decoder, first.shape[:2])


def on_gpu(volume: Volume, rest: Sequence[int], decoder: GpuDecoder, shape: Size) -> Decoded:
    """For a decoder that has reproduced one of this volume's slices."""
    assert volume.codestreams is not None
    fetch = volume.codestreams.fetch

    def decode(indices: Sequence[int]) -> list[tuple[int, Stored | GpuImage]]:
        images = decoder.decode([fetch(index) for index in indices])
        shapes = shape, (*shape, 1)
        return [
            (
                index,
                image
                if image and image.shape in shapes and image.dtype == np.uint16
                else volume.decode(index),
            )
            for index, image in zip(indices, images, strict=True)
        ]

    with ThreadPoolExecutor(1, "radedge-decode") as pool:
        ready = None
        for start in range(0, len(rest), _GPU_BATCH):
            coming = pool.submit(decode, rest[start : start + _GPU_BATCH])
            yield from ready.result() if ready else ()
            ready = coming
        yield from ready.result() if ready else ()
