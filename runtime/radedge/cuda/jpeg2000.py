"""Lossless JPEG 2000 on the GPU, through nvImageCodec."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from radedge.cuda.arrays import GpuImage
from radedge.volumes import Stored

log = logging.getLogger(__name__)


def open_decoder(ordinal: int) -> GpuDecoder | None:
    """None if nvImageCodec is not installed or, with a warning, does not work."""
    try:
        library = import_module("nvidia.nvimgcodec")
        # Its own CPU decoders are left out: they would only be slower than ours, and unchecked.
        kinds = library.BackendKind.GPU_ONLY, library.BackendKind.HYBRID_CPU_GPU
        decoder = library.Decoder(device_id=ordinal, backends=[library.Backend(kind) for kind in kinds])
        return GpuDecoder(library, decoder)
    except ModuleNotFoundError:
        log.info("Slices are decoded on the CPU. To use the GPU, run: pip install 'radedge[nvimgcodec]'")
    except Exception as error:
        log.warning("Slices are decoded on the CPU, as nvImageCodec does not start: %s", error)
    return None


class GpuDecoder:
    """One thread at a time may decode."""

    def __init__(self, library: Any, decoder: Any) -> None:
        self._library, self._decoder = library, decoder
        self._parameters = library.DecodeParams(allow_any_depth=True, color_spec=library.ColorSpec.UNCHANGED)

    def reproduces(self, codestream: bytes, expected: Stored) -> bool:
        """It has been known to return zeros silently, so each volume must pass this first."""
        (image,) = self._decode([codestream])
        found = None if image is None else np.asarray(image.cpu())
        return found is not None and found.dtype == np.uint16 and np.array_equal(found.squeeze(), expected)

    def decode(self, codestreams: Sequence[bytes]) -> list[GpuImage | None]:
        """None for each that it cannot decode."""
        return [
            None if image is None else GpuImage.from_interface(image.__cuda_array_interface__, owner=image)
            for image in self._decode(codestreams)
        ]

    def download(self, image: GpuImage) -> Stored:
        """A slice that ``decode`` gave, as it is stored."""
        owner: Any = image.owner
        return np.asarray(owner.cpu()).reshape(image.shape[:2])

    def _decode(self, codestreams: Sequence[bytes]) -> list[Any]:
        try:
            sources = [self._library.CodeStream(data) for data in codestreams]
            return list(self._decoder.decode(sources, params=self._parameters))
        except RuntimeError:  # The CPU's decoder then says which frame is at fault.
            return [None] * len(codestreams)
