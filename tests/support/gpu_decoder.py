"""Stands in for nvImageCodec on the simulator."""

from contextlib import contextmanager

import imagecodecs
import numpy as np
import pytest

import radedge
from radedge.cuda.arrays import GpuImage
from radedge.dbt import model as dbt_model


class SimulatedDecoder:
    """Decodes into the simulator's memory. ``spoil`` may change the nth slice that it gives."""

    def __init__(self, device, spoil, sound):
        self.device, self.spoil, self.sound, self.addresses = device, spoil, sound, []

    def reproduces(self, codestream, expected):
        return self.sound and np.array_equal(imagecodecs.jpeg2k_decode(codestream), expected)

    def decode(self, codestreams):
        return [self._place(imagecodecs.jpeg2k_decode(data)[:, :, None]) for data in codestreams]

    def download(self, image):
        return self.device.view(image.owner, image.shape[:2], "u2").copy()

    def _place(self, values):
        with self.device.current():
            self.addresses.append(address := self.device.allocate(values.nbytes))
        if (values := self.spoil(len(self.addresses), values)) is None:
            return None
        self.device.view(address, values.shape, "u2")[...] = values
        return GpuImage(address, values.shape, values.strides, values.dtype, 1, address)


@contextmanager
def with_decoder(bundle, device, spoil=lambda number, values: values, sound=True, **options):
    decoder = SimulatedDecoder(device, spoil, sound)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dbt_model, "open_decoder", lambda ordinal: decoder)
        with radedge.load(bundle, "cuda", **options) as model:
            yield model, decoder
    with device.current():
        for address in decoder.addresses:
            device.free(address)
