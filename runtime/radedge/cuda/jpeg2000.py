"""Lossless JPEG 2000 on the GPU, through nvImageCodec."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from typing import Any

import numpy as np

from radedge.core.volumes import Stored
from radedge.cuda import driver
from radedge.cuda.arrays import DeviceArray
from radedge.cuda.gpu import Gpu

log = logging.getLogger(__name__)


def open_decoder(ordinal: int) -> GpuDecoder | None:
    """None if nvImageCodec is not installed or, with a warning, does not work."""
    try:
        library, device = import_module("nvidia.nvimgcodec"), driver.open_device(ordinal)
        # Its own CPU decoders are left out: they would only be slower than ours, and unchecked.
        kinds = library.BackendKind.GPU_ONLY, library.BackendKind.HYBRID_CPU_GPU
        with device.current():
            decoder = library.Decoder(device_id=ordinal, backends=[library.Backend(kind) for kind in kinds])
        return GpuDecoder(library, decoder, device)
    except ModuleNotFoundError:
        log.info("Slices are decoded on the CPU. `radedge doctor` names the package that uses the GPU.")
    except Exception as error:
        log.warning("Slices are decoded on the CPU, as nvImageCodec does not start: %s", error)
    return None


class GpuDecoder:
    """Any thread may decode. The library has been known to return zeros silently, so check what it gives."""

    def __init__(self, library: Any, decoder: Any, device: driver.Device) -> None:
        self._library, self._decoder, self._device = library, decoder, device
        self._parameters = library.DecodeParams(allow_any_depth=True, color_spec=library.ColorSpec.UNCHANGED)
        self._lock, self._warned = threading.Lock(), False

    def decode(self, codestreams: Sequence[bytes], targets: Sequence[DeviceArray], stream: int) -> list[bool]:
        """Queue each on ``stream``, into its target of H×W×1 uint16. False for each that it cannot decode.

        The caller keeps the codestreams until the stream has been waited for.
        """
        library = self._library
        # The library works on the calling thread's device, whichever one the decoder was made for.
        with self._device.current():
            try:
                sources = [library.CodeStream(data) for data in codestreams]
                images = [library.as_image(target, cuda_stream=stream) for target in targets]
                with self._lock:
                    decoded = self._decoder.decode(
                        sources, images=images, params=self._parameters, cuda_stream=stream
                    )
                return [
                    image is not None and (tuple(image.shape), image.dtype) == (target.shape, target.dtype)
                    for image, target in zip(decoded, targets, strict=True)
                ]
            except Exception as error:  # The CPU takes over, and names the frame if one is at fault.
                if not self._warned:
                    self._warned = True
                    log.warning("nvImageCodec failed: %s. Check it with `radedge doctor --test`.", error)
                return [False] * len(targets)

    def close(self) -> None:
        """Frees the library's memory."""
        with self._lock, self._device.current():
            self._decoder = None

    def reproduces(self, codestream: bytes, expected: Stored) -> bool:
        """A test of the decoder on one image. It allocates and waits, so it is for set-up only."""
        with closing(Gpu(self._device)) as gpu, gpu.in_use():
            target = gpu.array((*expected.shape, 1), np.uint16)
            gpu.write(target, ~expected)
            (decoded,) = self.decode([codestream], [target], gpu.stream)
            return decoded and np.array_equal(gpu.read(target)[:, :, 0], expected)
