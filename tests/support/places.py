"""The places where tests run the CUDA path: the simulator always, and a real GPU if there is one."""

import sys
from contextlib import contextmanager

import pytest

from radedge.cuda import driver, nvrtc
from radedge.engines import selection
from radedge.engines.selection import ENGINES
from radedge.errors import DeviceError


def on_gpu(*names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


CUDA_PLACES = ["simulator", *on_gpu("gpu-tensorrt", "gpu-native", "gpu-torch")]
PLACES = ["openvino", "torch", *CUDA_PLACES]


def real_gpu(engine=None):
    try:
        device = driver.open_device(0)
        if engine:
            ENGINES[engine].describe(device)
    except DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
    return device


@contextmanager
def simulated(backwards=False):
    """Inside, ``cuda`` is the simulator and ``tensorrt`` the fake. Nothing may be left allocated.

    On it ``auto`` tries only the fake, as native kernels take long to compile and to simulate.
    """
    from support import fake_tensorrt
    from support.simulator import SimulatedDevice

    device = SimulatedDevice(backwards)
    device.tensorrt = fake_tensorrt._World(device)

    def open_device(ordinal):
        if ordinal:
            raise DeviceError(f"there is no GPU {ordinal}.")
        return device

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "open_device", open_device)
        patch.setattr(selection, "GPU_ENGINES", ("tensorrt",))
        patch.setattr(nvrtc, "version", lambda: (13, 0))
        patch.setattr(nvrtc, "cubin_of", lambda source, capability: str(source).encode())
        patch.setattr(nvrtc, "compiled", lambda source, text, capability: bytes(source) + b"\n" + text)
        patch.setattr(fake_tensorrt, "_world", device.tensorrt)
        patch.setitem(sys.modules, "tensorrt", fake_tensorrt)
        patch.setitem(sys.modules, "nvidia.nvimgcodec", None)  # It would look for the real driver.
        yield device
    assert device.leaks == 0


@contextmanager
def options_for(place):
    """The arguments with which ``radedge.load`` runs at one of ``PLACES``."""
    if place.startswith("simulator"):
        with simulated():
            yield {"device": "cuda", "engine": place[10:] or "tensorrt"}
    elif place.startswith("gpu-"):
        real_gpu(place[4:])
        yield {"device": "cuda", "engine": place[4:]}
    else:
        yield {"device": "cpu", "engine": place}
