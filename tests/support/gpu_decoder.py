"""Stands in for nvImageCodec on the simulator. It needs a current context, and only queues its work."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import imagecodecs
import pytest

import radedge


class SimulatedCodec:
    """``spoil`` may change the nth slice that it gives. None is a failure, and ... a silent one."""

    BackendKind = SimpleNamespace(GPU_ONLY=0, HYBRID_CPU_GPU=1)
    ColorSpec = SimpleNamespace(UNCHANGED=0)
    Backend, CodeStream, DecodeParams = int, bytes, dict

    def __init__(self, device, spoil=lambda number, values: values):
        self.device, self.spoil, self.decoded = device, spoil, 0

    def Decoder(self, device_id, **options):
        assert self.device.owner_of(0) is None  # Like every call to the driver, it needs a context.
        assert device_id == self.device.ordinal
        return self

    def as_image(self, source, cuda_stream):
        assert self.device.owner_of(source.address) == self.device.ordinal
        return source

    def decode(self, sources, *, images, params, cuda_stream):
        return [self._queue(data, image, cuda_stream) for data, image in zip(sources, images, strict=True)]

    def _queue(self, data, image, stream):
        assert self.device.owner_of(image.address) == self.device.ordinal
        self.decoded += 1
        values = self.spoil(self.decoded, imagecodecs.jpeg2k_decode(data)[:, :, None])
        if values is None:
            return None
        if values is ...:
            return image
        target = self.device.view(image.address, values.shape, values.dtype)
        self.device.enqueue(stream, lambda: target.__setitem__(..., values))
        return values


@contextmanager
def decoding_on(device, **faults):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "nvidia.nvimgcodec", codec := SimulatedCodec(device, **faults))
        yield codec


@contextmanager
def with_decoder(bundle, device, spoil=lambda number, values: values, **options):
    with decoding_on(device, spoil=spoil) as codec, radedge.load(bundle, "cuda", **options) as model:
        yield model, codec
