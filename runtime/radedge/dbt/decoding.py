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
from radedge.running.feed import feed
from radedge.volumes import DECODERS, Stored, Volume, usable_cores

log = logging.getLogger(__name__)

Decoded = Generator[tuple[int, Stored | GpuImage], None, None]

_GPU_BATCH = 8


def on_cpu(volume: Volume, indices: Sequence[int]) -> Decoded:
    slices = [volume[index] for index in indices]
    return feed(slices, lambda item, _: (item.index, np.asarray(item)), ahead=min(usable_cores(), DECODERS))


def on_gpu(volume: Volume, decoder: GpuDecoder) -> Decoded:
    """The first slice that shows anything comes from the CPU, and the GPU must reproduce it."""
    assert volume.codestreams is not None
    fetch = volume.codestreams.fetch
    for index in range(len(volume)):
        first = volume.decode(index)
        yield index, first
        if not is_blank(span_of(first)):
            break
    rest = range(index + 1, len(volume))
    if rest and not decoder.reproduces(fetch(index), first):
        log.warning(
            "%s: nvImageCodec does not reproduce frame %d, so the CPU decodes it all.", volume.source, index
        )
        with closing(on_cpu(volume, rest)) as slices:
            yield from slices
        return

    def decode(indices: range) -> list[tuple[int, Stored | GpuImage]]:
        images = decoder.decode([fetch(index) for index in indices])
        shapes = first.shape, (*first.shape, 1)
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
