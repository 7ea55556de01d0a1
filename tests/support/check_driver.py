"""Run as a program, over a stub libcuda: makes every call of ``Device`` through the real cuda-bindings."""

import cuda.bindings
import pytest

from radedge.cuda.driver import Device, open_device
from radedge.errors import DeviceError

ADDRESS, HANDLE, STREAM = 0x7000_0000_0000, 0x50, 0x60
CALLS = {
    "allocate": [64],
    "free": [ADDRESS],
    "allocate_pinned": [64],
    "mapped": [ADDRESS],
    "free_pinned": [ADDRESS],
    "owner_of": [ADDRESS],
    "upload": [ADDRESS, ADDRESS, 64, STREAM],
    "download": [ADDRESS, ADDRESS, 64, STREAM],
    "copy": [ADDRESS, ADDRESS, 64, STREAM],
    "create_stream": [],
    "destroy_stream": [STREAM],
    "synchronize": [STREAM],
    "create_event": [],
    "destroy_event": [HANDLE],
    "record": [HANDLE, 1],
    "wait_for": [STREAM, HANDLE],
    "wait": [HANDLE],
    "create_timer": [],
    "stamp": [HANDLE, STREAM],
    "elapsed": [HANDLE, HANDLE],
    "free_memory": [],
    "load_module": [b"\x7fELF"],
    "unload_module": [HANDLE],
    "function": [HANDLE, "upload", 64],
    "launch": [HANDLE, (4, 3, 2), 256, [ADDRESS, -1], STREAM],
    "begin_capture": [STREAM],
    "end_capture": [STREAM],
    "replay": [HANDLE, STREAM],
    "destroy_graph": [HANDLE],
}

if __name__ == "__main__":
    assert {name for name in vars(Device) if not name.startswith("_")} == {"bus", "current", *CALLS}
    device = open_device(0)
    assert (device.name, device.capability, device.integrated) == ("Stub GPU", (8, 7), True)
    assert (device.cuda_version, device.memory_bytes, device.bus) == ((12, 6), 8 << 30, "0000:3B:00.0")
    with device.current():
        results = {name: getattr(device, name)(*arguments) for name, arguments in CALLS.items()}
        assert all(value is None or type(value) is int for value in results.values())
        assert (results["allocate"], results["owner_of"], device.owner_of(0)) == (ADDRESS, 0, None)
        device.capability = 9, 0
        device.launch(*CALLS["launch"], 64, True)
        with pytest.raises(DeviceError, match=r"OUT_OF_MEMORY.*smaller batch"):
            device.allocate(1 << 40)
    with pytest.raises(DeviceError, match="no GPU 1"):
        open_device(1)
    print("cuda-bindings", cuda.bindings.__version__)
