"""The part of TensorRT's API that radedge uses, with ONNX Runtime doing the work on the simulator.

tests/engines/test_real_apis.py holds every public name here to the real bindings. Slots make a
misspelt attribute an error.
"""

import enum
import hashlib
import json
import math

import numpy as np

from radedge_calibration.graphs import OrtRunner

__version__ = "11.4.0"


class _World:
    """What a test can see and change."""

    def __init__(self, device=None):
        self.device = device
        self.builds = []  # The timing cache that each build started from.
        self.driver = 1  # Changing it makes older plans stale.
        self.tamper = lambda outputs: None
        self.loads = 0  # Of plans onto the GPU.
        self.compilations = 0  # Of kernels at run time, as TensorRT-RTX makes them.
        self.runners = {}


_world = _World()


def _is_rtx():
    """A test makes it so by renaming this module."""
    return "rtx" in __name__


def _gpu():
    return [_world.device.name, _world.device.processors]


NetworkDefinitionCreationFlag = enum.Enum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
BuilderFlag = enum.Enum("BuilderFlag", ["TF32", "STRICT_NANS", "REQUIRE_USER_ALLOCATION"])
MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
ComputeCapability = enum.Enum("ComputeCapability", "CURRENT SM75 SM80 SM86 SM89 SM120 SM121")
DynamicShapesKernelSpecializationStrategy = enum.Enum("DynamicShapesKernelSpecializationStrategy", ["EAGER"])
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
NetworkDefinitionCreationFlag.__int__ = lambda self: self.value


class ILogger:
    Severity = enum.IntEnum("Severity", {"ERROR": 1})


class IProgressMonitor:
    pass


class INetworkDefinition:
    __slots__ = ("_bf16", "_model")


class OnnxParser:
    __slots__ = ("_network",)
    num_errors = 0

    def __init__(self, network, logger, /):
        self._network = network

    def parse(self, model, /):
        import onnx

        graph = onnx.load_from_string(model).graph
        casts = {node.output[0] for node in graph.node if node.op_type == "Cast"}
        weights = {node.input[1] for node in graph.node if node.op_type == "Conv"}
        assert not casts & weights, "a cast makes a convolution's weights dynamic"
        rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
        rounded |= {
            node.output[0]
            for node in graph.node
            if node.op_type in ("Cast", "Transpose") and node.input[0] in rounded
        }
        products = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
        assert _is_rtx() or not rounded & products, "only TensorRT-RTX has products with INT8 weights alone"
        self._network._model = model
        self._network._bf16 = any(each.data_type == onnx.TensorProto.BFLOAT16 for each in graph.initializer)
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
    __slots__ = (
        "_flags",
        "_profile",
        "_timings",
        "_workspace",
        "max_aux_streams",
        "num_compute_capabilities",
        "progress_monitor",
    )

    def add_optimization_profile(self, profile, /):
        self._profile = profile

    def clear_flag(self, flag, /):
        self._flags.remove(flag.name)

    def set_flag(self, flag, /):
        self._flags.add(flag.name)

    def set_memory_pool_limit(self, pool, size, /):
        self._workspace = size

    def set_compute_capability(self, capability, index, /):
        assert index < self.num_compute_capabilities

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
    __slots__ = ("_logger",)

    def __init__(self, logger, /):
        assert isinstance(logger, ILogger)
        self._logger = logger

    def create_network(self, flags, /):
        assert flags == 1 << int(NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return INetworkDefinition()

    def create_builder_config(self):
        config = IBuilderConfig()
        config._flags, config._workspace = {"TF32"}, _world.device.memory_bytes
        return config

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config, /):
        device = _world.device
        assert "TF32" not in config._flags
        assert "STRICT_NANS" in config._flags or not hasattr(BuilderFlag, "STRICT_NANS")
        assert ("REQUIRE_USER_ALLOCATION" in config._flags) == _is_rtx()
        assert config._workspace <= device.memory_bytes / 2, "a layer may take all of the memory"
        if network._bf16 and device.integrated and device.capability == (8, 7):
            self._logger.log(ILogger.Severity.ERROR, "Orin has no BF16.")
            return None
        config.progress_monitor.phase_start("Building", None, 1)
        assert config.progress_monitor.step_complete("Building", 0)
        config.progress_monitor.phase_finish("Building")
        _world.builds.append(None if _is_rtx() else config._timings._content)
        header = json.dumps([config._profile._range, _world.driver, _gpu()])
        return memoryview(header.encode() + b"\n" + network._model)


class Runtime:
    __slots__ = ("_logger",)

    def __init__(self, logger, /):
        self._logger = logger

    def deserialize_cuda_engine(self, plan, /):
        engine, (header, _, model) = ICudaEngine(), plan.partition(b"\n")
        engine._range, driver, gpu = json.loads(header)
        if driver != _world.driver:
            self._logger.log(ILogger.Severity.ERROR, "The plan is from another driver.")
            return None
        assert gpu == _gpu(), "the plan is for another GPU, of which TensorRT only warns"
        if (key := hashlib.sha256(model).digest()) not in _world.runners:
            _world.runners[key] = _runner(model)
        engine._runner = _world.runners[key]
        _world.loads += 1
        return engine


def _runner(model):
    import onnx

    return OrtRunner.of(onnx.load_from_string(model))  # It really rounds, and so overflows.


def _scratch_for(shapes):
    return 4 * sum(map(math.prod, shapes))


class IRuntimeCache:
    __slots__ = ("_compiled",)

    def deserialize(self, blob, /):
        self._compiled = json.loads(blob)
        return True

    def serialize(self):
        return memoryview(json.dumps(self._compiled).encode())


class IRuntimeConfig:
    __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def set_execution_context_allocation_strategy(self, strategy, /):
        self._strategy = strategy

    def create_runtime_cache(self):
        cache = IRuntimeCache()
        cache._compiled = []
        return cache

    def set_runtime_cache(self, cache, /):
        self._cache = cache
        return True


class ICudaEngine:
    __slots__ = ("_range", "_runner")

    @property
    def device_memory_size_v2(self):
        return _scratch_for(most for _, most in self._range.values())

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy, /):
        context = IExecutionContext()
        context._engine, context._addresses, context._warm = self, {}, False
        context._shapes, context._needed = {}, self.device_memory_size_v2
        if _is_rtx():
            eager = DynamicShapesKernelSpecializationStrategy.EAGER
            assert strategy.dynamic_shapes_kernel_specialization_strategy is eager, (
                "it would specialise lazily"
            )
            context._cache, strategy = strategy._cache, strategy._strategy
        assert strategy is ExecutionContextAllocationStrategy.USER_MANAGED
        return context


class IExecutionContext:
    __slots__ = ("_addresses", "_cache", "_engine", "_needed", "_scratch", "_shapes", "_warm")

    def update_device_memory_size_for_shapes(self):
        self._needed = _scratch_for(self._shapes[name] for name in self._engine._range)
        return self._needed

    def set_device_memory(self, memory, size, /):
        assert size >= self._needed
        self._scratch = memory, size

    def set_input_shape(self, name, shape, /):
        self._shapes[name] = tuple(shape)
        return all(a <= b <= c for a, c, b in zip(*self._engine._range[name], shape, strict=True))

    def get_tensor_shape(self, name, /):
        if name not in self._shapes:
            runner = self._engine._runner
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
        world, runner, addresses = _world, self._engine._runner, dict(self._addresses)
        shapes = {name: self.get_tensor_shape(name) for name in addresses}
        if not self._warm:  # The real one allocates on first use, which a capture forbids.
            world.device.free(world.device.allocate(1))
            self._warm = True
            if _is_rtx() and str(shapes) not in self._cache._compiled:
                self._cache._compiled.append(str(shapes))
                world.compilations += 1

        def run():
            world.device.view(self._scratch[0], self._scratch[1], "u1")[:] = 0
            views = {name: world.device.view(address, shapes[name]) for name, address in addresses.items()}
            outputs = runner({item.name: views[item.name] for item in runner._session.get_inputs()})
            world.tamper(outputs)
            for name, value in outputs.items():
                views[name][...] = value

        world.device.enqueue(stream, run)
        return True
