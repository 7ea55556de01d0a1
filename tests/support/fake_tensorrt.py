"""The part of TensorRT's API that radedge uses, with ONNX Runtime doing the work on the simulator.

tests/engines/test_real_apis.py holds every public name here to the real bindings. Slots make a
misspelt attribute an error.
"""

import enum
import json
from functools import cache
from pathlib import Path

import numpy as np

from radedge_calibration.reference import ReferenceRunner

__version__ = "11.4.0"


class _World:
    """What a test can see and change."""

    def __init__(self, device=None):
        self.device = device
        self.builds = []  # The timing cache that each build started from.
        self.driver = 1  # Changing it makes older plans stale.
        self.tamper = lambda outputs: None


_world = _World()


@cache
def _runner(path):
    if Path(path).parent.name not in ("fp32", "fp16"):  # BF16 runs only as an emulation, which is slower.
        import onnx

        return ReferenceRunner.of(onnx.load(path))
    return ReferenceRunner(path)


NetworkDefinitionCreationFlag = enum.Enum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
BuilderFlag = enum.Enum("BuilderFlag", ["TF32"])
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
NetworkDefinitionCreationFlag.__int__ = lambda self: self.value


class ILogger:
    Severity = enum.IntEnum("Severity", {"ERROR": 1})


class IProgressMonitor:
    pass


class INetworkDefinition:
    __slots__ = ("_path",)


class OnnxParser:
    __slots__ = ("_network",)
    num_errors = 0

    def __init__(self, network, logger, /):
        self._network = network

    def parse_from_file(self, model, /):
        assert isinstance(model, str)
        self._network._path = model
        return True

    def get_error(self, index, /):
        raise IndexError(index)


class IOptimizationProfile:
    __slots__ = ("_range",)

    def set_shape(self, name, least, best, most, /):
        assert all(a <= b <= c for a, b, c in zip(least, best, most, strict=True))
        self._range = {**getattr(self, "_range", {}), name: (least, most)}


class ITimingCache:
    __slots__ = ("_content",)

    def serialize(self):
        return memoryview(self._content + b"timed;")


class IBuilderConfig:
    __slots__ = ("_cleared", "_profile", "_timings", "max_aux_streams", "progress_monitor")

    def add_optimization_profile(self, profile, /):
        self._profile = profile

    def clear_flag(self, flag, /):
        self._cleared = flag

    def create_timing_cache(self, content, /):
        timings = ITimingCache()
        timings._content = content
        return timings

    def set_timing_cache(self, timings, /, ignore_mismatch):
        self._timings = timings
        return True

    def get_timing_cache(self):
        return self._timings


class Builder:
    __slots__ = ()

    def __init__(self, logger, /):
        assert isinstance(logger, ILogger)

    def create_network(self, flags, /):
        assert flags == 1 << int(NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config, /):
        assert config._cleared is BuilderFlag.TF32
        config.progress_monitor.phase_start("Building", None, 1)
        assert config.progress_monitor.step_complete("Building", 0)
        config.progress_monitor.phase_finish("Building")
        _world.builds.append(config._timings._content)
        return memoryview(json.dumps([network._path, config._profile._range, _world.driver]).encode())


class Runtime:
    __slots__ = ("_logger",)

    def __init__(self, logger, /):
        self._logger = logger

    def deserialize_cuda_engine(self, plan, /):
        engine = ICudaEngine()
        engine._path, engine._range, driver = json.loads(plan)
        if driver != _world.driver:
            self._logger.log(ILogger.Severity.ERROR, "The plan is from another driver.")
            return None
        return engine


class ICudaEngine:
    __slots__ = ("_path", "_range")
    device_memory_size_v2 = 1024

    def create_execution_context(self, strategy, /):
        context = IExecutionContext()
        context._engine, context._addresses, context._warm = self, {}, False
        context._shapes = {}
        return context


class IExecutionContext:
    __slots__ = ("_addresses", "_engine", "_scratch", "_shapes", "_warm")

    def set_device_memory(self, memory, size, /):
        assert size >= self._engine.device_memory_size_v2
        self._scratch = memory, size

    def set_input_shape(self, name, shape, /):
        self._shapes[name] = tuple(shape)
        return all(a <= b <= c for a, c, b in zip(*self._engine._range[name], shape, strict=True))

    def get_tensor_shape(self, name, /):
        if name not in self._shapes:
            runner = _runner(self._engine._path)
            (output,) = (item for item in runner._session.get_outputs() if item.name == name)
            shape = (next(iter(self._shapes.values()))[0], *output.shape[1:])
            if not all(isinstance(size, int) for size in shape):
                shape = runner({key: np.zeros(self._shapes[key], "f4") for key in self._engine._range})[
                    name
                ].shape
            self._shapes[name] = shape
        return self._shapes[name]

    def set_tensor_address(self, name, memory, /):
        self._addresses[name] = memory
        return memory % 256 == 0

    def execute_async_v3(self, stream, /):
        world, runner, addresses = _world, _runner(self._engine._path), dict(self._addresses)
        shapes = {name: self.get_tensor_shape(name) for name in addresses}
        if not self._warm:  # The real one allocates on first use, which a capture forbids.
            world.device.free(world.device.allocate(1))
            self._warm = True

        def run():
            world.device.view(self._scratch[0], self._scratch[1], "u1")[:] = 0
            views = {name: world.device.view(address, shapes[name]) for name, address in addresses.items()}
            outputs = runner({item.name: views[item.name] for item in runner._session.get_inputs()})
            world.tamper(outputs)
            for name, value in outputs.items():
                views[name][...] = value

        world.device.enqueue(stream, run)
        return True
